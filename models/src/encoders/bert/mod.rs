//! BERT, RoBERTa, XLM-RoBERTa, DistilBERT and MPNet, for embeddings and with their classification heads.

mod model;

use model::Bert;
use zmlc_compiler::{ArtifactBuilder, Result, nn::Linear, prelude::*};

use crate::{
    Folder, Json, ModelOptions,
    blocks::{Activation, activation},
    encoders::{self, Head, Texts, sentence::Sentence},
};

/// What the weights of a BERT model do not say.
#[derive(Debug, Clone)]
struct Config {
    /// The number of layers.
    pub layers: usize,
    /// The number of attention heads.
    pub heads: usize,
    /// The norms' epsilon.
    pub eps: f64,
    /// The activation between the two feed-forward layers.
    pub activation: fn(Tensor) -> Tensor,
    names: Names,
    /// The padding token, if positions count from it.
    padding: Option<usize>,
}

/// What a family calls its parts.
#[derive(Debug, Clone)]
struct Names {
    layers: &'static str,
    attention: [&'static str; 4],
    mlp: &'static [&'static str],
    norms: [&'static str; 2],
    /// The two layers of the head for whole texts, and the activation between them.
    head: ([&'static str; 2], Activation),
    /// What only this family has, and must not lack.
    own: &'static [&'static str],
}

const BERT: Names = Names {
    layers: "encoder.layer",
    attention: ["self.query", "self.key", "self.value", "output.dense"],
    mlp: &["intermediate.dense", "output.dense"],
    norms: ["attention.output.LayerNorm", "output.LayerNorm"],
    head: (["pooler.dense", "classifier"], Tensor::tanh),
    own: &["embeddings.token_type_embeddings.weight"],
};
const ROBERTA: Names =
    Names { head: (["classifier.dense", "classifier.out_proj"], Tensor::tanh), ..BERT };
const MPNET: Names = Names {
    attention: ["attn.q", "attn.k", "attn.v", "attn.o"],
    norms: ["attention.LayerNorm", "output.LayerNorm"],
    own: &["encoder.relative_attention_bias.weight"],
    ..ROBERTA
};
const DISTILBERT: Names = Names {
    layers: "transformer.layer",
    attention: ["q_lin", "k_lin", "v_lin", "out_lin"],
    mlp: &["ffn.lin1", "ffn.lin2"],
    norms: ["sa_layer_norm", "output_layer_norm"],
    head: (["pre_classifier", "classifier"], Tensor::relu),
    own: &[],
};

impl Config {
    fn new(json: &Json) -> Result<Config> {
        json.expect("position_embedding_type", "absolute")?;
        json.expect("is_decoder", false)?;
        json.expect("add_cross_attention", false)?;
        let usual = ["num_hidden_layers", "num_attention_heads", "hidden_act"];
        let (names, padding, [layers, heads, function]) =
            match json.or("model_type", String::new())?.as_str() {
                "roberta" | "xlm-roberta" => {
                    (ROBERTA, Some(json.or::<u16>("pad_token_id", 1)?.into()), usual)
                }
                "mpnet" => (MPNET, Some(1), usual),
                "distilbert" => (DISTILBERT, None, ["n_layers", "n_heads", "activation"]),
                _ => (BERT, None, usual),
            };
        let is_distilled = layers == "n_layers";
        Ok(Config {
            layers: json.layers(layers, Some(if is_distilled { 6 } else { 12 }))?,
            heads: json.size(heads, Some(12))?,
            eps: if is_distilled { 1e-12 } else { json.or("layer_norm_eps", 1e-12)? },
            activation: activation(json, function, "gelu")?,
            names,
            padding,
        })
    }
}

/// Keeps the encoder and the layers of `head`, and modernizes old names.
fn rename(name: &str, head: &[&str]) -> Option<String> {
    let name = ["bert.", "roberta.", "distilbert.", "mpnet."]
        .iter()
        .find_map(|it| name.strip_prefix(it))
        .unwrap_or(name);
    let parts = ["embeddings.", "encoder.", "transformer.", "sentence."];
    (parts.iter().chain(head).any(|start| name.starts_with(start)) && !name.ends_with("_ids")).then(
        || {
            name.replace("LayerNorm.gamma", "LayerNorm.weight")
                .replace("LayerNorm.beta", "LayerNorm.bias")
        },
    )
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let (json, sentence) = (files.config()?, Sentence::read(files)?);
    options.check_for(&format!("a {} model", json.get::<String>("model_type")?), false)?;
    let head = Head::of(&json, options, &sentence)?;
    let config = Config::new(&json)?;
    // Before any weights are downloaded.
    files.tokenizer()?;
    let (pooled, between) = &config.names.head;
    let names: &[&str] = match head {
        Head::None => &[],
        Head::Text => pooled,
        Head::Tokens => &["classifier"],
    };
    let weights =
        sentence.with_weights(files, files.weights_renamed(|name| rename(name, names))?)?;
    let weights = options.store(&weights)?;
    config.names.own.iter().try_for_each(|name| weights.shape(name).map(drop))?;
    let model = Bert::from_weights_with(&weights, &config)?;
    let layers: Vec<Linear> =
        names.iter().map(|name| Linear::from_weights(&weights.at(name))).collect::<Result<_>>()?;
    let Some((last, first)) = layers.split_last() else {
        let encode = |model: &Bert, texts: Texts| model.forward(texts.ids, texts.real, None);
        return sentence.add(builder, (files, options), (&model, &weights, model.sizes()), encode);
    };

    let classify = |model: &Bert, texts: Texts| {
        let x = model.forward(texts.ids, texts.real, texts.later);
        last.forward(first.iter().fold(x, |x, layer| between(layer.forward(x.at("s", 0)))))
    };
    encoders::add_classifier(
        builder,
        (files, options),
        (&model, &weights, model.sizes()),
        head == Head::Text,
        classify,
    )
}
