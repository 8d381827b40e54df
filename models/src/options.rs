use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use zmlc_compiler::{
    Error, Result, Weights,
    prelude::{DType, Shape},
    runtime::{shapes::Quantization, weights::Storage},
};

use crate::blocks::Rows;

/// How [`add_model`](crate::add_model) stores a model, and which shapes it compiles.
///
/// Activations are `f32`. An option that does not apply to the model is an error.
#[derive(Debug, Clone, Default)]
pub struct ModelOptions {
    dtype: Option<DType>,
    quantization: Option<Quantization>,
    pub(crate) shapes: Shapes,
}

/// The options that an artifact's weights do not show.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Shapes {
    pub context: Option<usize>,
    pub lengths: Option<Vec<usize>>,
    pub batches: Option<Vec<usize>>,
    pub tensor_parallel: Option<usize>,
    pub cache_dtype: Option<DType>,
    pub cache_tokens: Option<usize>,
    pub embeds: bool,
    #[serde(default)]
    pub reranks: bool,
    pub ignored: Vec<String>,
}

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

impl ModelOptions {
    /// Stores float weights as `f32`, `f16` or `bf16`. By default they stay as the file has them.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Stores matrices whose rows are a multiple of 32 long as Q8_0 or Q4_0 blocks, and stacks of experts too. A router stays in floats.
    pub fn quantize(self, quantization: Quantization) -> Self {
        Self { quantization: Some(quantization), ..self }
    }

    /// The most tokens that the model takes. A generator's default is its own limit; an embedding model's is the length that its folder states.
    pub fn context(self, tokens: usize) -> Self {
        Self { shapes: Shapes { context: Some(tokens), ..self.shapes }, ..self }
    }

    /// The token counts to compile for: a generator's prompt chunks, or an embedding model's padded lengths.
    pub fn lengths(self, lengths: impl IntoIterator<Item = usize>) -> Self {
        Self {
            shapes: Shapes { lengths: Some(lengths.into_iter().collect()), ..self.shapes },
            ..self
        }
    }

    /// The batch sizes to compile for. For a generator they count sequences, and 1 alone leaves out its batched entry.
    pub fn batches(self, batches: impl IntoIterator<Item = usize>) -> Self {
        Self {
            shapes: Shapes { batches: Some(batches.into_iter().collect()), ..self.shapes },
            ..self
        }
    }

    /// Splits a generator's matrices and cache over this many devices, which must divide its heads.
    pub fn tensor_parallel(self, devices: usize) -> Self {
        Self { shapes: Shapes { tensor_parallel: Some(devices), ..self.shapes }, ..self }
    }

    /// Holds a generator's keys and values as `f32`, `f16`, `bf16` or a decoder's as `f8e4m3fn`. The default is `f32`, but for a built-in
    /// model with narrower matrices, which gets `f16` if its weights show that no text can overflow that.
    pub fn cache_dtype(self, dtype: DType) -> Self {
        Self { shapes: Shapes { cache_dtype: Some(dtype), ..self.shapes }, ..self }
    }

    /// Fixes how many tokens the cache of a decoder's batched sequences holds. By default that is chosen when it is loaded.
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self { shapes: Shapes { cache_tokens: Some(tokens), ..self.shapes }, ..self }
    }

    /// Leaves out the head of a text or image encoder, so that it gives embeddings. One that has no classifier always does.
    pub fn embed(self, embeds: bool) -> Self {
        Self { shapes: Shapes { embeds, ..self.shapes }, ..self }
    }

    /// Reads a `generation_config.json` as if it lacked this key, such as `num_beams`, which is refused otherwise. May be repeated.
    pub fn ignore_setting(mut self, key: impl Into<String>) -> Self {
        self.shapes.ignored.push(key.into());
        self
    }

    pub(crate) fn converts(&self) -> bool {
        self.dtype.is_some() || self.quantization.is_some()
    }

    /// Has a Qwen3 language model score documents for a query, by its logits for `yes` and `no`. One that its folder describes so always does.
    pub fn rerank(self, reranks: bool) -> Self {
        Self { shapes: Shapes { reranks, ..self.shapes }, ..self }
    }

    /// Refuses those that a model without a batched cache has no use for, and with `generates` false, any for generating.
    pub(crate) fn check_for(&self, model: &str, generates: bool) -> Result<()> {
        not_for(&self.shapes.tensor_parallel, "tensor parallelism", model)?;
        not_for(&self.shapes.cache_tokens, "a cache's size", model)?;
        not_for(&self.shapes.cache_dtype.filter(|_| !generates), "a cache's dtype", model)?;
        not_for(&self.shapes.ignored.first().filter(|_| !generates), "ignoring a setting", model)
    }

    /// As [`cache_dtype_for`](Self::cache_dtype_for), for an encoder-decoder.
    pub(crate) fn memory_dtype_for(&self, weights: &Weights, rows: &[Rows]) -> Result<DType> {
        not_for(
            &self.shapes.cache_dtype.filter(|&it| it == DType::F8E4M3FN),
            "a cache in fp8",
            "an encoder-decoder",
        )?;
        self.cache_dtype_for(weights, rows)
    }

    /// The numbers of sequences, above 1, that an encoder-decoder's step is compiled for.
    pub(crate) fn row_counts(&self) -> Result<Vec<usize>> {
        let all = bucket_sizes("batch sizes", self.shapes.batches.as_deref(), &[2, 4], 16)?;
        Ok(all.into_iter().filter(|&it| it > 1).collect())
    }

    /// `rows` are all that the model's attention takes, or none if that is not known.
    pub(crate) fn cache_dtype_for(&self, weights: &Weights, rows: &[Rows]) -> Result<DType> {
        let is_wide = |(name, shape): (&str, &Shape)| {
            let is_plain = weights.quantization(name).is_ok_and(|blocks| blocks.is_none());
            shape.rank() < 2 || shape.dtype() == DType::F32 && is_plain
        };
        match self.shapes.cache_dtype {
            Some(dtype) if FLOATS.contains(&dtype) || dtype == DType::F8E4M3FN => Ok(dtype),
            Some(dtype) => Err(Error::Invalid(format!(
                "a cache cannot hold {dtype}; choose f32, f16, bf16 or fp8"
            ))),
            None if self.dtype == Some(DType::F32) || weights.iter().all(is_wide) => Ok(DType::F32),
            None => {
                let suits = rows.iter().try_fold(!rows.is_empty(), |so_far, it| -> Result<bool> {
                    Ok(so_far && it.suit_f16(weights)?)
                });
                Ok(if suits? { DType::F16 } else { DType::F32 })
            }
        }
    }

    /// These, with `earlier` wherever they say nothing.
    pub(crate) fn or(&self, earlier: Shapes) -> ModelOptions {
        let own = self.shapes.clone();
        let shapes = Shapes {
            context: own.context.or(earlier.context),
            lengths: own.lengths.or(earlier.lengths),
            batches: own.batches.or(earlier.batches),
            tensor_parallel: own.tensor_parallel.or(earlier.tensor_parallel),
            cache_dtype: own.cache_dtype.or(earlier.cache_dtype),
            cache_tokens: own.cache_tokens.or(earlier.cache_tokens),
            embeds: own.embeds || earlier.embeds,
            reranks: own.reranks || earlier.reranks,
            ignored: BTreeSet::from_iter([own.ignored, earlier.ignored].concat())
                .into_iter()
                .collect(),
        };
        ModelOptions { shapes, ..*self }
    }

    /// `weights` in the storage that [`dtype`](Self::dtype) and [`quantize`](Self::quantize) ask for.
    pub fn store(&self, weights: &Weights) -> Result<Weights> {
        if let Some(dtype) = self.dtype.filter(|dtype| !FLOATS.contains(dtype)) {
            return Err(Error::Invalid(format!(
                "weights cannot be stored as {dtype}; choose f32, f16 or bf16"
            )));
        }
        if let Some(blocks) = self
            .quantization
            .filter(|blocks| ![Quantization::Q8_0, Quantization::Q4_0].contains(blocks))
        {
            return Err(Error::Invalid(format!(
                "weights cannot be quantized to {blocks}; choose q8_0 or q4_0"
            )));
        }
        let mut quantized = 0;
        let stored = weights.stored_as(|name, shape: &Shape, _| {
            let is_matrices = shape.rank() == 2 || shape.rank() == 3 && name.contains("experts.");
            let is_delicate = [
                "mlp.gate.weight",
                "router.weight",
                "router.proj.weight",
                "_gate.weight",
                "_proj_bias",
                "conv.weight",
                "conv1d.weight",
                "relative_attention_bias.weight",
            ]
            .iter()
            .any(|it| name.ends_with(it));
            let fits = |blocks: &Quantization| {
                is_matrices && !is_delicate && blocks.storage_shape(shape).is_ok()
            };
            match (self.quantization.filter(fits), self.dtype) {
                // These choose experts or set a decay, which rounding would change far more than a product.
                _ if !shape.dtype().is_float()
                    || ["e_score_correction_bias", "A_log", "dt_bias"]
                        .iter()
                        .any(|it| name.ends_with(it)) =>
                {
                    None
                }
                (Some(blocks), ..) => {
                    quantized += 1;
                    Some(Storage::Blocks(blocks))
                }
                (None, dtype) => dtype.map(Storage::Dense),
            }
        })?;
        if self.quantization.is_some() && quantized == 0 {
            tracing::warn!(
                "nothing was quantized: no matrix has rows that are a multiple of 32 long"
            );
        }
        Ok(stored)
    }

    /// Likewise without quantizing.
    pub(crate) fn store_floats(&self, weights: &Weights) -> Result<Weights> {
        ModelOptions { quantization: None, ..self.clone() }.store(weights)
    }
}

/// Sorted and distinct. Sizes that were given must lie within `limit`; default ones are dropped if they do not.
pub(crate) fn bucket_sizes(
    what: &str,
    given: Option<&[usize]>,
    default: &[usize],
    limit: usize,
) -> Result<Vec<usize>> {
    if let Some(given) = given
        .filter(|given| given.is_empty() || given.iter().any(|size| !(1..=limit).contains(size)))
    {
        return Err(Error::Invalid(format!(
            "the {what} are {given:?}, but each must be from 1 to {limit}"
        )));
    }
    let mut sizes: Vec<usize> =
        given.unwrap_or(default).iter().copied().filter(|&size| size <= limit).collect();
    sizes.sort_unstable();
    sizes.dedup();
    Ok(sizes)
}

pub(crate) fn context_within(given: Option<usize>, default: usize, limit: usize) -> Result<usize> {
    match given.unwrap_or(default.min(limit)) {
        context if (2..=limit).contains(&context) => Ok(context),
        context => Err(Error::Invalid(format!(
            "the context is {context}, but this model takes from 2 to {limit} tokens"
        ))),
    }
}

pub(crate) fn not_for<T>(option: &Option<T>, name: &str, model: &str) -> Result<()> {
    option
        .as_ref()
        .map_or(Ok(()), |_| Err(Error::Invalid(format!("{name} does not apply to {model}"))))
}
