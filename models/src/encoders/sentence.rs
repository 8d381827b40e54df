//! From a text's token features to one vector, as a sentence-transformers folder states it.

use std::collections::BTreeMap;

use serde_json::json;
use zmlc_compiler::{ArtifactBuilder, Error, Result, nn::Linear, prelude::*};

use crate::{
    Folder, Json, ModelOptions,
    blocks::Activation,
    encoders::{self, Texts},
    files::{TOKENIZER, unused},
};

/// Takes the features, whether each position counts, and each text's length.
type Mode = fn(Tensor, Tensor, Tensor) -> Tensor;

/// The sum of the features times `weights`, and the sum of those.
fn sums(x: Tensor, weights: Tensor) -> (Tensor, Tensor) {
    let weights = weights.convert(DType::F32);
    (weights.gt(0).select(x * weights, 0).sum("s"), weights.sum("s").maximum(1e-9))
}

pub(super) fn mean(x: Tensor, weights: Tensor) -> Tensor {
    let (sum, count) = sums(x, weights);
    sum / count
}

/// Each mode's name, its older flag, and itself, in the order that their results are joined.
const MODES: [(&str, &str, Mode); 6] = [
    ("cls", "pooling_mode_cls_token", |x, counts, _| {
        x.take("s", counts.convert(DType::I32).argmax("s"))
    }),
    ("max", "pooling_mode_max_tokens", |x, counts, _| counts.select(x, f32::MIN).max("s")),
    ("mean", "pooling_mode_mean_tokens", |x, counts, _| mean(x, counts)),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", |x, counts, _| {
        let (sum, count) = sums(x, counts);
        sum / count.sqrt()
    }),
    ("weightedmean", "pooling_mode_weightedmean_tokens", |x, counts, _| {
        mean(x, counts.select(Tensor::arange(("s", x.dim("s")), DType::I32) + 1, 0))
    }),
    ("lasttoken", "pooling_mode_lasttoken", |x, _, len| x.take("s", len - 1)),
];

/// A module after the pooling.
enum Stage {
    Normalize,
    Dense { path: String, activation: Activation, residual: bool },
}

#[derive(Module)]
struct Dense {
    linear: Linear,
    /// For a residual of another width.
    residual: Option<Linear>,
}

pub(crate) struct Sentence {
    /// Empty if the folder has no pooling, which then is the plain mean, as in sentence-transformers.
    modes: Vec<Mode>,
    pools_prompt: bool,
    stages: Vec<Stage>,
}

/// The items of a folder's `modules.json`.
pub(crate) fn modules(files: &Folder) -> Result<Vec<Json>> {
    let (origin, text) =
        (files.path("modules.json"), files.text("modules.json")?.unwrap_or("[]".into()));
    let modules = serde_json::from_value::<Vec<_>>(Json::parse_any(&text, &origin)?)
        .map_err(|error| Error::Invalid(format!("cannot read {origin}: {error}")))?;
    Ok(modules.into_iter().map(|fields| Json { origin: origin.clone(), fields }).collect())
}

impl Sentence {
    pub fn read(files: &Folder) -> Result<Sentence> {
        let mut sentence = Sentence { modes: Vec::new(), pools_prompt: true, stages: Vec::new() };
        for module in modules(files)? {
            let config =
                || files.required(&format!("{}/config.json", module.get::<String>("path")?));
            match module.get::<String>("type")?.rsplit('.').next() {
                Some("Transformer") => module.expect("path", "")?,
                Some("Pooling") if sentence.stages.is_empty() => {
                    (sentence.modes, sentence.pools_prompt) =
                        (modes(&config()?)?, config()?.or("include_prompt", true)?);
                }
                Some("Dense") => sentence.stages.push(dense(module.get("path")?, &config()?)?),
                Some("Normalize") => sentence.stages.push(Stage::Normalize),
                Some("Dropout") => {}
                _ => {
                    return Err(module.unsupported(
                        "type",
                        "Transformer, then Pooling, then Dense and Normalize",
                    ));
                }
            }
        }
        Ok(sentence)
    }

    /// Whether the folder is that of an embedding model, whatever its config's class.
    pub fn pools(&self) -> bool {
        !self.modes.is_empty()
    }

    /// The encoder's `weights`, and those of the later modules.
    pub fn with_weights(&self, files: &Folder, weights: Weights) -> Result<Weights> {
        self.stages.iter().enumerate().try_fold(weights, |weights, (index, stage)| match stage {
            Stage::Dense { path, .. } => {
                files.with_weights_of(weights, path, &format!("sentence.{index}"))
            }
            Stage::Normalize => Ok(weights),
        })
    }

    /// Adds the entry `embed` for a model of this `vocabulary` and so many `positions`.
    pub fn add<M: Tree>(
        &self,
        builder: &mut ArtifactBuilder,
        (files, options): (&Folder, &ModelOptions),
        (model, weights, [vocabulary, positions]): (&M, &Weights, [usize; 2]),
        encode: impl Fn(&M, Texts) -> Tensor,
    ) -> Result<()> {
        // That would put each text into the chat template.
        files.json("sentence_bert_config.json")?.object("modality_config")?.forbid("message")?;
        let overall = files.json("config_sentence_transformers.json")?;
        let (prompts, default): (BTreeMap<String, String>, Option<String>) =
            (overall.or("prompts", BTreeMap::new())?, overall.find("default_prompt_name")?);
        if default.as_ref().is_some_and(|name| !prompts.contains_key(name)) {
            return Err(overall.unsupported("default_prompt_name", "the names of its `prompts`"));
        }
        let kept = overall
            .value("truncate_dim")
            .map(|_| overall.size("truncate_dim", None))
            .transpose()?;
        let load = |(index, stage): (usize, &Stage)| match stage {
            Stage::Dense { .. } => Dense::from_weights(&weights.at("sentence").at(index)).map(Some),
            Stage::Normalize => Ok(None),
        };
        let layers: Vec<Option<Dense>> =
            self.stages.iter().enumerate().map(load).collect::<Result<_>>()?;

        let embed = |model: &M, texts: Texts| {
            let (x, counts) =
                (encode(model, texts), texts.later.map_or(texts.real, |later| later & texts.real));
            let modes = if self.pools() { &self.modes[..] } else { &[MODES[2].2] };
            let pooled =
                Tensor::concat(modes.iter().map(|mode| mode(x, counts, texts.lengths)), "d");
            let x = self.stages.iter().zip(&layers).fold(pooled, |x, stage| match stage {
                (Stage::Dense { activation, residual: false, .. }, Some(dense)) => {
                    activation(dense.linear.forward(x))
                }
                (Stage::Dense { activation, .. }, Some(dense)) => {
                    activation(dense.linear.forward(x))
                        + dense.residual.as_ref().map_or(x, |it| it.forward(x))
                }
                _ => x.normalize("d", 1e-12),
            });
            kept.map_or(x, |kept| x.slice("d", ..kept.min(x.dim("d"))))
        };
        let shapes = (options, encoders::longest(files, options, positions)?);
        let programs =
            encoders::programs(model, shapes, ("embeddings", !self.pools_prompt), embed)?;
        unused::refuse(weights, &programs)?;
        let lowercase = files.json("sentence_bert_config.json")?.or("do_lower_case", false)?;
        let settings = json!({ "vocabulary": vocabulary, "lowercase": lowercase, "prompts": prompts, "default_prompt": default });
        let tokenizer = files.tokenizer()?;
        builder
            .buckets("embed", &programs)
            .weights(weights)
            .asset(TOKENIZER, tokenizer)
            .asset("embed.json", settings.to_string());
        Ok(())
    }
}

fn modes(json: &Json) -> Result<Vec<Mode>> {
    let named = |name: &String| {
        let found = MODES.iter().find(|mode| *name == mode.0).map(|mode| mode.2);
        found.ok_or_else(|| json.unsupported("pooling_mode", &MODES.map(|mode| mode.0).join(", ")))
    };
    let mut modes: Vec<Mode> =
        json.list("pooling_mode")?.iter().map(named).collect::<Result<_>>()?;
    for &(_, flag, mode) in MODES.iter().filter(|_| json.value("pooling_mode").is_none()) {
        modes.extend(json.or(flag, false)?.then_some(mode));
    }
    Ok(if modes.is_empty() { vec![MODES[2].2] } else { modes })
}

fn dense(path: String, json: &Json) -> Result<Stage> {
    json.expect("module_input_name", "sentence_embedding")?;
    json.expect("module_output_name", "sentence_embedding")?;
    let activation: Activation =
        match json.or("activation_function", "Tanh".to_owned())?.rsplit('.').next() {
            Some("Identity") => |x| x,
            Some("Tanh") => Tensor::tanh,
            Some("ReLU") => Tensor::relu,
            Some("GELU") => Tensor::gelu,
            Some("SiLU") => Tensor::silu,
            Some("Sigmoid") => Tensor::sigmoid,
            _ => {
                return Err(json.unsupported(
                    "activation_function",
                    "Identity, Tanh, ReLU, GELU, SiLU and Sigmoid",
                ));
            }
        };
    Ok(Stage::Dense { path, activation, residual: json.or("use_residual", false)? })
}
