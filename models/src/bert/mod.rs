//! BERT, for sentence embeddings.

mod model;
mod pooling;

use std::collections::BTreeSet;

pub use model::Bert;
use serde_json::json;
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use self::pooling::Pooling;
use crate::{
    ModelOptions,
    folder::Folder,
    json::{self, Json},
    options::{bucket_sizes, context_within},
};

/// What the weights of a BERT model do not say.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// The number of layers.
    pub layers: usize,
    /// The number of attention heads.
    pub heads: usize,
    /// The norms' epsilon.
    pub eps: f64,
    /// The activation between the two feed-forward layers.
    pub activation: fn(Tensor) -> Tensor,
}

impl Config {
    /// Reads the `config.json` of a model folder or of `hf://org/name`.
    pub fn open(source: impl AsRef<std::path::Path>) -> Result<Config> {
        Config::new(&Json::required(&Folder::open(source)?, "config.json")?)
    }

    fn new(json: &Json) -> Result<Config> {
        json.expect_architecture(&["BertModel", "ForMaskedLM", "ForPreTraining"])?;
        json.expect("position_embedding_type", "absolute")?;
        json.expect("is_decoder", false)?;
        json.expect("add_cross_attention", false)?;
        let activation = match json.or("hidden_act", "gelu".to_owned())?.as_str() {
            "gelu" => Tensor::gelu,
            "gelu_new" | "gelu_pytorch_tanh" => Tensor::gelu_tanh,
            "relu" => Tensor::relu,
            "silu" | "swish" => Tensor::silu,
            _ => return Err(json.unsupported("hidden_act", "gelu, gelu_new, relu and silu")),
        };
        let (layers, heads) = (
            json.size("num_hidden_layers", Some(12))?,
            json.size("num_attention_heads", Some(12))?,
        );
        Ok(Config { layers, heads, eps: json.or("layer_norm_eps", 1e-12)?, activation })
    }
}

/// Drops the heads and constants that embedding does not use, and modernizes old names.
fn rename(name: &str) -> Option<String> {
    let name = name.strip_prefix("bert.").unwrap_or(name);
    let unused =
        ["pooler.", "cls.", "embeddings.position_ids"].iter().any(|start| name.starts_with(start));
    (!unused).then(|| {
        name.replace("LayerNorm.gamma", "LayerNorm.weight")
            .replace("LayerNorm.beta", "LayerNorm.bias")
    })
}

/// The batch size and the length of each bucket.
fn buckets(options: &ModelOptions, longest: usize) -> Result<BTreeSet<[usize; 2]>> {
    let mut lengths = bucket_sizes("lengths", options.lengths.as_deref(), &[16, 64], longest)?;
    // Whatever buckets were chosen, a text is cut where the model says.
    lengths.push(longest);
    let batches = bucket_sizes("batch sizes", options.batches.as_deref(), &[1, 8], 4096)?;
    let pairs =
        batches.iter().flat_map(|&batch| lengths.iter().map(move |&length| [batch, length]));
    let mut buckets: BTreeSet<[usize; 2]> = pairs.collect();
    if options.lengths.is_none() && options.batches.is_none() {
        // Four lengths to each doubling keep padding under a tenth. Short texts come in larger batches.
        let steps = (0..6).flat_map(|doubling| [16, 20, 24, 28].map(|length| length << doubling));
        let full =
            [8, 12].into_iter().chain(steps).map(|length: usize| [(512 / length).max(8), length]);
        buckets.extend(full.chain([[1, 32], [1, 128]]).filter(|&[_, length]| length < longest));
    }
    Ok(buckets)
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    json: &Json,
    options: &ModelOptions,
) -> Result<()> {
    let (config, pooling, tokenizer) =
        (Config::new(json)?, Pooling::read(files)?, json::tokenizer(files)?);
    let sentence = Json::optional(files, "sentence_bert_config.json")?;
    let overall = Json::optional(files, "config_sentence_transformers.json")?;
    overall.forbid("default_prompt_name")?;
    overall.forbid("truncate_dim")?;
    let weights = options.store(&files.weights()?.renamed(rename)?)?;
    let model = Bert::from_weights_with(&weights, &config)?;

    // A tokenizer with no limit states a huge float.
    let tokenizer_limit =
        Json::optional(files, "tokenizer_config.json")?.or("model_max_length", f64::MAX)? as usize;
    let longest = context_within(
        options.context,
        sentence.or("max_seq_length", tokenizer_limit)?,
        model.positions(),
    )?;
    let embed = |model: &Bert, (ids, lengths): (Tensor, Tensor)| {
        let real = lengths.length_mask(("s", ids.dim("s")));
        pooling.apply(model.forward((ids, real)), real, lengths)
    };
    let mut programs = Vec::new();
    for [batch, length] in buckets(options, longest)? {
        let program =
            trace(&model, embed, (shape![b = batch, s = length; i32], shape![b = batch; i32]))?;
        programs
            .push(program.with_input_names(["ids", "lengths"])?.with_output_names(["embeddings"])?);
    }
    let settings = json!({ "vocabulary": model.vocabulary(), "lowercase": sentence.or("do_lower_case", false)? });
    builder
        .buckets("embed", &programs)
        .weights(&weights)
        .asset("tokenizer.json", tokenizer)
        .asset("embed.json", settings.to_string());
    Ok(())
}
