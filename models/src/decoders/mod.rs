//! Language models, and the packaging of any one for `zmlc-text`.

mod caches;
pub(crate) mod gemma;
pub(crate) mod gguf;
pub(crate) mod gpt2;
pub(crate) mod llama;
mod sampling;
pub(crate) mod t5;

use zmlc_compiler::{
    ArtifactBuilder, Error, Result, Sharding,
    nn::{KvCache, Step},
    prelude::*,
    runtime::{CompileOptions, MeantFor, Signature},
};
use zmlc_text::CacheKind;

pub use self::caches::CacheSpec;
use self::caches::{Caches, PAGE};
use crate::{
    ModelOptions, TextAssets,
    cache::Rows,
    files::unused,
    options::{bucket_sizes, context_within, not_for},
};

/// A language model that continues text. [`add_decoder`] gives one its entries, and with them batching,
/// prefix reuse and speculation.
pub trait Decoder: Module {
    /// The longest context that it was trained for.
    fn max_context(&self) -> usize;

    /// For each layer that has a cache, its number of key heads and the features of each. A model whose layers
    /// do not all attend to the whole text implements [`caches`](Self::caches) instead.
    fn cache_sizes(&self) -> Vec<[usize; 2]> {
        Vec::new()
    }

    /// What each layer that has a cache remembers.
    fn caches(&self) -> Vec<CacheSpec> {
        self.cache_sizes()
            .into_iter()
            .map(|[heads, features]| CacheSpec::attention(heads, features))
            .collect()
    }

    /// Reads `ids`, which lie along `s`. Gives the updated caches, and `f32` logits for the tokens that
    /// [`Step::last`] picks, with the vocabulary as their last axis.
    ///
    /// The tokens may be those of several sequences, so they must meet only in [`Step::attend`] and [`Step::recur`]. [`add_decoder`] checks that.
    fn forward(&self, ids: Tensor, step: &Step, caches: Vec<KvCache>) -> (Tensor, Vec<KvCache>);

    /// How to split one of its programs for [`ModelOptions::tensor_parallel`]. By default that is refused.
    fn sharding(&self, signature: &Signature, devices: usize) -> Result<Sharding> {
        let _ = (signature, devices);
        Err(Error::Invalid("tensor parallelism does not apply to this model".into()))
    }
}

/// Adds a language model: the entries `generate`, `generate_batch` and `sample`, its weights and its assets.
///
/// `weights` are those that `model` was loaded from, after [`ModelOptions::store`].
pub fn add_decoder<D: Decoder>(
    builder: &mut ArtifactBuilder,
    model: &D,
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    check_tokens_stay_apart(model)?;
    let dtype = options.cache_dtype_for(weights, &[])?;
    add_entries(builder, (model, dtype), weights, text, options).map(drop)
}

/// Otherwise a text would depend on how its prompt is cut, and on the other sequences of its batch.
fn check_tokens_stay_apart<D: Decoder>(model: &D) -> Result<()> {
    const TOKENS: usize = 7;
    let forward = |model: &D, (ids, start, len, caches)| {
        model.forward(ids, &Step::single(TOKENS, start, len), caches)
    };
    let caches = Caches::new(model.caches(), DType::F32, PAGE)?.whole(PAGE);
    let inputs = (shape![s = TOKENS; i32], shape![; i32], shape![; i32], donated(caches));
    match trace(model, forward, inputs)?.where_tokens_meet(0, 2) {
        None => Ok(()),
        Some(place) => Err(Error::Invalid(format!(
            "a decoder's tokens must meet only in `Step::attend` and `Step::recur`, since a call may hold a part of a text, or several texts, but they meet at {place}"
        ))),
    }
}

/// Likewise for a built-in family, whose attention takes `rows`, and which must account for its checkpoint's tensors.
pub(crate) fn add_built_in<D: Decoder>(
    builder: &mut ArtifactBuilder,
    (model, rows): (&D, &[Rows]),
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<()> {
    let dtype = options.cache_dtype_for(weights, rows)?;
    unused::refuse(weights, &add_entries(builder, (model, dtype), weights, text, options)?)
}

/// `dtype` is the cache's. Gives the programs of `generate`.
fn add_entries<D: Decoder>(
    builder: &mut ArtifactBuilder,
    (model, dtype): (&D, DType),
    weights: &Weights,
    text: &TextAssets,
    options: &ModelOptions,
) -> Result<Vec<Program>> {
    not_for(&options.shapes.embeds.then_some(()), "embedding", "a decoder")?;
    let specs = model.caches();
    let context =
        context_within(options.shapes.context, Caches::most_cells(&specs), model.max_context())?;
    let mut chunks =
        bucket_sizes("lengths", options.shapes.lengths.as_deref(), &[16, 128], context)?;
    chunks.extend((!chunks.contains(&1)).then_some(1));
    let batches =
        bucket_sizes("batch sizes", options.shapes.batches.as_deref(), &[1, 2, 4, 8, 16], 256)?;
    let (caches, mut text) = (Caches::new(specs, dtype, context)?, text.clone());
    text.settings.original_context.take_if(|&mut original| context <= original);
    let has_long = text.settings.original_context.is_some();
    text.settings.rereads &= has_long;
    let is_whole = options.shapes.tensor_parallel.is_none_or(|devices| devices == 1);
    let finish = |program: Program, (inputs, has_tables): (&[&str], bool), rows: &[usize]| {
        let more = has_long.then_some("long").into_iter().chain(has_tables.then_some("tables"));
        let program = program
            .with_input_names(inputs.iter().copied().chain(more))?
            .with_output_names(["logits", "cache"])?;
        let logits = &program.signature().outputs()[0].shape;
        if logits.dtype() != DType::F32 || !logits.sizes().rev().skip(1).eq(rows.iter().copied()) {
            return Err(Error::Invalid(format!(
                "a decoder's logits must be f32, for the tokens that `Step::last` picks, but are {logits}"
            )));
        }
        match options.shapes.tensor_parallel {
            None | Some(1) => Ok(program),
            Some(devices) => program.sharded(&model.sharding(program.signature(), devices)?),
        }
    };

    let single = |&chunk: &usize| {
        let forward = |model: &D, (ids, start, len, arrays, long): (_, _, _, _, Option<Tensor>)| {
            let step = long.into_iter().fold(Step::single(chunk, start, len), Step::long);
            model.forward(ids, &step, caches.described(arrays, &[]))
        };
        let one = || shape![; i32];
        let inputs = (
            shape![s = chunk; i32],
            one(),
            one(),
            donated(caches.whole(context)),
            has_long.then(one),
        );
        finish(trace(model, forward, inputs)?, (&["ids", "start", "len", "cache"], false), &[])
    };
    let singles: Vec<Program> = chunks.iter().map(single).collect::<Result<_>>()?;

    // With twice the largest batch, a short prompt is read while all the others go on.
    let most = batches[batches.len() - 1];
    let mut longer: Vec<usize> =
        chunks.into_iter().chain([2 * most]).filter(|&it| it > most).collect();
    longer.sort_unstable();
    longer.dedup();
    let chunk = longer[longer.len() - 1];
    let buckets = batches.iter().map(|&b| (b, b)).chain(longer.iter().map(|&it| (it, most)));
    let batched = |(tokens, b): (usize, usize), (size, meant_for): (usize, MeantFor)| {
        let forward = |model: &D, (ids, starts, counts, pages, arrays, long, tables): Batch| {
            let step =
                long.into_iter().fold(Step::paged(tokens, starts, counts, pages, PAGE), Step::long);
            model.forward(ids, &step, caches.described(arrays, &tables))
        };
        let cells = |kind: CacheKind| {
            kind.units(size, [PAGE, most, chunk])
                * if kind == CacheKind::Recurrent { 1 } else { PAGE }
        };
        let (each, row) = (|| shape![b = b; i32], context.min(caches.longest(size)).div_ceil(PAGE));
        let (pages, tables) = (shape![b = b, page = row; i32], caches.tables(b, row));
        let names = (&["ids", "starts", "counts", "pages", "cache"][..], !tables.is_empty());
        let inputs = (
            shape![s = tokens; i32],
            each(),
            each(),
            pages,
            donated(caches.placeholders(cells)),
            has_long.then(each),
            tables,
        );
        let program = trace(model, forward, inputs)?
            .with_options(CompileOptions::default().meant_for(meant_for));
        finish(program, names, &[b])
    };
    let sizes = match options.shapes.cache_tokens {
        Some(tokens) => caches.given_size(tokens, most)?,
        None => caches.sizes([context, most, chunk], is_whole),
    };
    let all = sizes.into_iter().flat_map(|size| buckets.clone().map(move |bucket| (bucket, size)));
    let programs: Vec<Program> =
        all.filter(|_| most > 1).map(|it| batched(it.0, it.1)).collect::<Result<_>>()?;

    builder.buckets("generate", &singles).weights(weights);
    if most > 1 {
        builder.buckets("generate_batch", &programs);
    }
    // A sharded program's logits lie on all its devices.
    if is_whole {
        let used = singles[..1].iter().chain(programs.iter().take(batches.len()));
        let samplers = used.map(|it| sampling::program(&it.signature().outputs()[0].shape));
        builder.buckets("sample", &samplers.collect::<Result<Vec<_>>>()?);
    }
    (text.settings.context, text.settings.page_len) = (context, (most > 1).then_some(PAGE));
    text.settings.caches = caches.groups();
    text.add_to(builder);
    Ok(singles)
}

/// The inputs of the entry `generate_batch`.
type Batch = (Tensor, Tensor, Tensor, Tensor, Vec<KvCache>, Option<Tensor>, Vec<Tensor>);
