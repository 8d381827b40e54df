//! A LoRA adapter as PEFT saves it, which is merged into its base's weights as they are read.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use ndarray::{Array2, ArrayView2, Axis, linalg::general_mat_mul};
use regex::Regex;
use serde_json::Value;
use zmlc_compiler::{
    Error, Result,
    prelude::*,
    runtime::{
        shapes::Escaped,
        weights::{LazyArray, ModelFiles, Storage},
    },
};

use super::{Json, quantized::in_order};

pub(super) const CONFIG: &str = "adapter_config.json";

/// These make it something else than a sum of matrices.
const REFUSED: [&str; 10] = [
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "megatron_config",
    "monteclora_config",
];

/// A class adds these before its modules' names, and its checkpoints may not.
const WRAPPERS: [&str; 9] = [
    "base_model",
    "model",
    "language_model",
    "vision_model",
    "transformer",
    "bert",
    "roberta",
    "distilbert",
    "mpnet",
];

pub(super) struct Adapter {
    pub files: ModelFiles,
    json: Json,
    /// What a module's name may end in, with its alpha.
    alphas: Vec<(Regex, f64)>,
}

impl Adapter {
    pub fn new(files: ModelFiles, json: Json) -> Result<Adapter> {
        json.expect("peft_type", "LORA")?;
        let is_set = |it: &Value| {
            *it != false
                && it.as_array().is_none_or(|it| !it.is_empty())
                && it.as_object().is_none_or(|it| !it.is_empty())
        };
        REFUSED
            .iter()
            .filter(|key| json.value(key).is_some_and(is_set))
            .try_for_each(|key| json.forbid(key))?;
        if json
            .value("init_lora_weights")
            .and_then(Value::as_str)
            .is_some_and(|it| !["gaussian", "eva", "orthogonal"].contains(&it))
        {
            return Err(json.unsupported(
                "init_lora_weights",
                "the ways that leave the base's weights as they are",
            ));
        }
        let patterns = json.object("alpha_pattern")?;
        let alpha = |key: &String| {
            let pattern = Regex::new(&format!(r"^(.*\.)?({key})$"))
                .map_err(|_| patterns.unsupported(key, "plain regular expressions"))?;
            Ok((pattern, patterns.get(key)?))
        };
        Ok(Adapter {
            alphas: patterns.fields.keys().map(alpha).collect::<Result<_>>()?,
            files,
            json,
        })
    }

    /// The model that it names. Only one in a folder may name another folder.
    pub fn base(&self) -> Result<ModelFiles> {
        let (name, origin): (String, _) =
            (self.json.get("base_model_name_or_path")?, self.files.origin());
        let places = [Path::new(&name).to_owned(), Path::new(origin).join(&name)];
        let local = places
            .into_iter()
            .find(|it| !origin.starts_with("hf://") && it.join("config.json").is_file());
        let revision =
            self.json.find::<String>("revision")?.map_or(String::new(), |it| format!("@{it}"));
        ModelFiles::open(local.unwrap_or_else(|| format!("hf://{name}{revision}").into())).map_err(|error| {
            Error::Invalid(format!("cannot open `{}`, the base of the adapter {origin}: {error}\n  help: put the adapter's files into the base's folder", Escaped(&name)))
        })
    }

    /// The end of the class's name, if it gives its base another head.
    pub fn head(&self) -> Result<Option<&'static str>> {
        Ok(match self.json.or("task_type", String::new())?.as_str() {
            "SEQ_CLS" => Some("ForSequenceClassification"),
            "TOKEN_CLS" => Some("ForTokenClassification"),
            "QUESTION_ANS" => Some("ForQuestionAnswering"),
            _ => None,
        })
    }

    /// `base` has the names that `rename` gives. A merged matrix is `f32` if it `is_converted` later, and else has its base's dtype.
    pub fn merge(
        &self,
        mut base: Weights,
        rename: &dyn Fn(&str) -> Option<String>,
        is_converted: bool,
    ) -> Result<Weights> {
        let file = ["adapter_model.safetensors", "adapter_model.bin"]
            .iter()
            .find_map(|it| self.files.file(it).transpose());
        let own = Weights::open(file.ok_or_else(|| {
            Error::Invalid(format!("{} has no adapter_model.safetensors", self.files.origin()))
        })??)?;
        // What it does to one of two tied matrices leaves the other alone.
        let embedding = base
            .iter()
            .map(|it| it.0)
            .find(|it| ["embed_tokens.weight", "wte.weight"].contains(&plain(it).as_str()))
            .map(|it| base.lazy(it));
        let touches =
            |module: &str| own.iter().any(|it| it.0.split('.').any(|part| part == module));
        let is_untied = touches("lm_head")
            || (touches("embed_tokens") || touches("wte"))
                && !self.json.or("ensure_weight_tying", false)?;
        if let Some(embedding) =
            embedding.filter(|_| is_untied && base.iter().all(|it| plain(it.0) != "lm_head.weight"))
        {
            base = base.with([("lm_head.weight", embedding?)]);
        }
        let known =
            BTreeMap::from_iter(base.iter().map(|(name, _)| (plain(name), name.to_owned())));
        let place = |name: &str| {
            let name = rename(name.strip_prefix("base_model.model.").unwrap_or(name))?;
            Some(known.get(&plain(&name)).cloned().unwrap_or(name))
        };

        let (mut modules, mut saved) = (BTreeSet::new(), Vec::new());
        for (name, _) in own.iter() {
            match name.split_once(".lora_") {
                Some((module, _)) => drop(modules.insert(module)),
                None => saved.extend(
                    place(&name.replace(".base_layer.", ".")).map(|it| (it, own.lazy(name))),
                ),
            }
        }
        let saved = saved
            .into_iter()
            .map(|(name, array)| Ok((name, array?)))
            .collect::<Result<Vec<_>>>()?;
        let (mut changed, base) =
            (Vec::from_iter(saved.iter().map(|it| it.0.clone())), base.with(saved));
        let mut made = Vec::new();
        for module in modules {
            let Some(name) = place(&format!("{module}.weight")) else { continue };
            if !base.contains(&name) {
                return Err(Error::Invalid(format!(
                    "{} adapts `{}`, which its base {} does not have",
                    self.files.origin(),
                    Escaped(module),
                    base.origin()
                )));
            }
            made.extend(self.merged((&own.at(module), module), (&base, &name), is_converted)?);
            changed.push(name);
        }
        let orders = BTreeSet::from_iter(
            changed
                .iter()
                .filter_map(|it| Some(format!("{}column_order", it.strip_suffix("weight")?))),
        );
        Ok(base.renamed(|name| (!orders.contains(name)).then(|| name.into()))?.with(made))
    }

    /// The matrix `name` of `base` with the update in `own`, and its bias if that changes too.
    fn merged(
        &self,
        (own, module): (&Weights, &str),
        (base, name): (&Weights, &str),
        is_converted: bool,
    ) -> Result<Vec<(String, LazyArray)>> {
        let (floats, is_table) = (Storage::Dense(DType::F32), own.contains("lora_embedding_A"));
        let parts = if is_table {
            ["lora_embedding_A", "lora_embedding_B"]
        } else {
            ["lora_A.weight", "lora_B.weight"]
        };
        let magnitude = ["lora_magnitude_vector", "lora_magnitude_vector.weight"]
            .into_iter()
            .find(|it| own.contains(it));
        if let Some((stray, _)) = own.iter().find(|it| {
            it.0.starts_with("lora_")
                && !parts.contains(&it.0)
                && Some(it.0) != magnitude
                && it.0 != "lora_B.bias"
        }) {
            return Err(Error::Invalid(format!(
                "{} has the tensor `{}`, which zmlc does not implement",
                own.origin(),
                Escaped(&own.full_name(stray))
            )));
        }
        let (old, [down, up]) = (base.shape(name)?, [own.shape(parts[0])?, own.shape(parts[1])?]);
        // Whether the base has a column for each output.
        let is_turned =
            is_table || name.contains(".c_") && self.json.or("fan_in_fan_out", false)?;
        let (rank, outputs) = (down.dim(0)?.max(1), up.dim(0)?.max(1));
        if old.rank() < 2
            || old.dim(usize::from(is_turned))? != outputs
            || down.len() * outputs != old.len() * rank
            || up.len() != outputs * rank
            || magnitude.is_some_and(|it| own.shape(it).is_ok_and(|it| it.len() != outputs))
        {
            let (origin, name) = (own.origin(), Escaped(name));
            return Err(Error::Invalid(format!(
                "{origin} has {up} times {down} for `{name}`, which is {old}\n  help: check that it was trained on this base"
            )));
        }
        let path = module.strip_prefix("base_model.model.").unwrap_or(module);
        let alpha = self
            .alphas
            .iter()
            .find(|it| it.0.is_match(path))
            .map_or_else(|| self.json.or("lora_alpha", 8.0), |it| Ok(it.1))?;
        let scale = (alpha
            / if self.json.or("use_rslora", false)? { (rank as f64).sqrt() } else { rank as f64 })
            as f32;

        let (sizes, inputs) = (Vec::from_iter(old.sizes()), old.len() / outputs);
        let compute = move |arrays: &[Array]| -> Result<Array, Box<dyn std::error::Error>> {
            let shape = if is_turned { (inputs, outputs) } else { (outputs, inputs) };
            let mut all = Array2::from_shape_vec(shape, arrays[0].to_vec::<f32>()?)?;
            let mut rows = if is_turned { all.view_mut().reversed_axes() } else { all.view_mut() };
            let [down, up] = [
                ArrayView2::from_shape((rank, inputs), arrays[1].as_slice::<f32>()?)?,
                ArrayView2::from_shape((outputs, rank), arrays[2].as_slice()?)?,
            ];
            general_mat_mul(scale, &up, &down, 1.0, &mut rows);
            // DoRA gives each output's weights a length of their own.
            for (mut row, length) in rows
                .axis_iter_mut(Axis(0))
                .zip(arrays.get(3).map_or(Ok(&[][..]), Array::as_slice::<f32>)?)
            {
                let factor = length / row.dot(&row).sqrt();
                row *= factor;
            }
            Ok(Array::new(arrays[0].shape().clone(), &all.into_raw_vec_and_offset().0)?)
        };
        let others = parts
            .into_iter()
            .chain(magnitude)
            .map(|it| own.lazy(it)?.stored_as(floats))
            .collect::<Result<Vec<_>, _>>()?;
        let key = (&sizes[..], floats, (scale.to_bits(), is_turned));
        let merged =
            in_order(base, name)?
                .stored_as(floats)?
                .computed(&others, key, move |it| compute(it).map_err(|it| it.to_string()))?;
        let dtype = if is_converted {
            DType::F32
        } else {
            base.quantization(name)?.map_or(old.dtype(), |_| DType::F16)
        };
        let mut made = vec![(name.to_owned(), merged.stored_as(Storage::Dense(dtype))?)];
        if let Ok(more) = own.lazy("lora_B.bias") {
            let name = name.replace(".weight", ".bias");
            let sum = move |arrays: &[Array]| {
                let each = arrays[0]
                    .scalars()
                    .zip(arrays[1].scalars())
                    .map(|(old, more)| old.to_f64() + f64::from(scale) * more.to_f64());
                Array::from_scalars(shape![outputs; f32], each).map_err(|it| it.to_string())
            };
            made.push((
                name.clone(),
                base.lazy(&name)?.computed(&[more], (&[outputs], floats, scale.to_bits()), sum)?,
            ));
        }
        Ok(made)
    }
}

/// A name without its wrappers.
fn plain(name: &str) -> String {
    Vec::from_iter(name.split('.').filter(|part| !WRAPPERS.contains(part))).join(".")
}
