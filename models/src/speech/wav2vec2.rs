//! wav2vec 2.0 with a head that gives a letter, or none, for every 20 ms.

use std::collections::BTreeMap;

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Attention, Conv, LayerNorm, Linear},
    ops::Convolution,
    prelude::*,
    runtime::weights::Storage,
};

use crate::{
    Folder, ModelOptions,
    blocks::{Activation, Heads, Layers, Mlp, MultiHead, activation, with_parts_renamed},
    files::{tokenizer::special_tokens, unused},
    options::not_for,
};

/// The most seconds that it hears at once.
const WINDOW: usize = 60;

#[derive(Debug, Clone)]
struct Config {
    strides: Vec<usize>,
    /// Whether the first convolution's channels are normalized over time, and not every one's frames over their channels.
    norms_over_time: bool,
    /// Whether each layer normalizes its input, and not its result.
    is_stable: bool,
    layers: usize,
    heads: usize,
    eps: f64,
    /// That of the convolutions, and that of the layers.
    activations: [Activation; 2],
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Wav2Vec2 {
    #[module(rename = "feature_extractor.conv_layers", len = config.strides.len())]
    filters: Vec<Filter>,
    #[module(rename = "feature_projection.layer_norm", map = |norm| norm.with_eps(config.eps))]
    feature_norm: LayerNorm,
    #[module(rename = "feature_projection.projection")]
    projection: Linear,
    #[module(rename = "encoder.pos_conv_embed.conv")]
    positions: Conv,
    #[module(rename = "encoder.layer_norm", map = |norm| norm.with_eps(config.eps))]
    norm: LayerNorm,
    #[module(rename = "encoder.layers", len = config.layers)]
    layers: Vec<Layer>,
    lm_head: Linear,
    #[module(value = config.clone())]
    config: Config,
}

#[derive(Debug, Module)]
struct Filter {
    conv: Conv,
    layer_norm: Option<LayerNorm>,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Layer {
    #[module(config = Heads(["q_proj", "k_proj", "v_proj", "out_proj"], config.heads))]
    attention: MultiHead,
    #[module(map = |norm| norm.with_eps(config.eps))]
    layer_norm: LayerNorm,
    #[module(config = Layers(&["intermediate_dense", "output_dense"], config.activations[1]))]
    feed_forward: Mlp,
    #[module(map = |norm| norm.with_eps(config.eps))]
    final_layer_norm: LayerNorm,
}

impl Wav2Vec2 {
    fn forward(&self, samples: Tensor) -> Tensor {
        let (&Config { norms_over_time, is_stable, activations: [activation, _], .. }, along) =
            (&self.config, || Convolution::new().axes("d", ["s"]));
        let mut x = samples.rename(0, "s").expand(1, ("d", 1));
        for (Filter { conv, layer_norm }, &stride) in self.filters.iter().zip(&self.config.strides)
        {
            x = activation(layer_norm.iter().fold(
                conv.clone().with(along().stride(stride)).forward(x),
                |x, norm| match norms_over_time {
                    true => norm.bias.iter().fold(
                        x.standardize("s", 1e-5) * norm.weight.convert(DType::F32).named(["d"]),
                        |x, it| x + it.convert(DType::F32).named(["d"]),
                    ),
                    false => norm.forward(x),
                },
            ));
        }
        let (x, [inputs, taps]) = (
            self.projection.forward(self.feature_norm.forward(x)),
            [1, 2].map(|axis| self.positions.weight.dim(axis)),
        );
        let x = x + activation(
            self.positions
                .clone()
                .with(along().groups(x.dim("d") / inputs).pad_unevenly(taps / 2, (taps - 1) / 2))
                .forward(x),
        );
        let x =
            self.layers.iter().fold(if is_stable { x } else { self.norm.forward(x) }, |x, it| {
                it.forward(x, is_stable)
            });
        self.lm_head.forward(if is_stable { self.norm.forward(x) } else { x })
    }
}

impl Layer {
    fn forward(&self, x: Tensor, is_stable: bool) -> Tensor {
        let added = |x: Tensor, norm: &LayerNorm, part: &dyn Fn(Tensor) -> Tensor| {
            if is_stable { x + part(norm.forward(x)) } else { norm.forward(x + part(x)) }
        };
        let x = added(x, &self.layer_norm, &|x| self.attention.forward(x, &Attention::new()));
        added(x, &self.final_layer_norm, &|x| self.feed_forward.forward(x))
    }
}

/// The filter that gives the positions is saved as a direction, and a length for each tap.
fn with_filter(weights: Weights) -> Result<Weights> {
    let weights = with_parts_renamed(
        &weights,
        &[
            ("parametrizations.weight.original0", "weight_g"),
            ("parametrizations.weight.original1", "weight_v"),
        ],
    )?;
    let [name, lengths, directions] =
        ["", "_g", "_v"].map(|it| format!("encoder.pos_conv_embed.conv.weight{it}"));
    let Ok(direction) = weights.lazy(&directions) else { return Ok(weights) };
    let compute = |arrays: &[Array]| {
        let [values, lengths] =
            [0, 1].map(|at| Vec::from_iter(arrays[at].scalars().map(|it| it.to_f64())));
        let norms = Vec::from_iter((0..lengths.len()).map(|tap| {
            values.iter().skip(tap).step_by(lengths.len()).map(|it| it * it).sum::<f64>().sqrt()
        }));
        let scaled = values
            .iter()
            .zip(lengths.iter().zip(&norms).cycle())
            .map(|(value, (length, norm))| value * length / norm);
        Array::from_scalars(shape![values.len(); f32], scaled).map_err(|it| it.to_string())
    };
    let filter = direction.computed(
        &[weights.lazy(&lengths)?],
        (&Vec::from_iter(direction.shape().sizes()), Storage::Dense(DType::F32), "weight norm"),
        compute,
    )?;
    Ok(weights
        .renamed(|it| (it != lengths && it != directions).then(|| it.into()))?
        .with([(name, filter)]))
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let (json, extractor, tokenizer) = (
        files.config()?,
        files.preprocessor("feature_extractor")?,
        files.json("tokenizer_config.json")?,
    );
    options.check_for("a wav2vec2 model", false)?;
    let shapes = [
        (options.shapes.context.is_some(), "a context"),
        (options.shapes.lengths.is_some(), "a length"),
        (options.shapes.batches.is_some(), "a batch size"),
        (options.shapes.embeds, "embedding"),
    ];
    shapes.iter().try_for_each(|(is_given, name)| {
        not_for(&is_given.then_some(()), name, "a wav2vec2 model")
    })?;
    json.expect_architecture(&["ForCTC"])?;
    json.expect("add_adapter", false)?;
    json.forbid("adapter_attn_dim")?;
    tokenizer
        .expect("tokenizer_class", "Wav2Vec2CTCTokenizer")
        .or(tokenizer.expect("tokenizer_class", "Wav2Vec2Tokenizer"))?;
    let config = Config {
        strides: json.or("conv_stride", vec![5, 2, 2, 2, 2, 2, 2])?,
        norms_over_time: json.or("feat_extract_norm", "group".to_owned())? == "group",
        is_stable: json.or("do_stable_layer_norm", false)?,
        layers: json.layers("num_hidden_layers", Some(12))?,
        heads: json.size("num_attention_heads", Some(12))?,
        eps: json.or("layer_norm_eps", 1e-5)?,
        activations: [
            activation(&json, "feat_extract_activation", "gelu")?,
            activation(&json, "hidden_act", "gelu")?,
        ],
    };
    let (vocabulary, added, rate) = (
        files.required("vocab.json")?,
        files.json("added_tokens.json")?,
        extractor.size("sampling_rate", Some(16_000))?,
    );
    let (blank, space) = (
        special_tokens(files)?.remove("pad_token").unwrap_or("<pad>".into()),
        special_tokens(files)?.remove("word_delimiter_token").unwrap_or("|".into()),
    );
    let mut letters = BTreeMap::<u32, String>::new();
    for (source, letter) in [&vocabulary, &added]
        .into_iter()
        .flat_map(|it| it.fields.keys().map(move |letter| (it, letter)))
    {
        let text = if *letter == blank {
            ""
        } else if *letter == space {
            " "
        } else {
            letter
        };
        letters.insert(
            source.get(letter)?,
            if tokenizer.or("do_lower_case", false)? { text.to_lowercase() } else { text.into() },
        );
    }

    let weights = files
        .weights_renamed(|name| Some(name.strip_prefix("wav2vec2.").unwrap_or(name).into()))?;
    let weights = options.store(&with_filter(weights)?)?;
    let model = Wav2Vec2::load(&weights, &config)?;
    // The samples that one frame takes, and those between two.
    let (shortest, hop) = model.filters.iter().zip(&config.strides).fold(
        (1usize, 1usize),
        |(len, hop), (it, &stride)| {
            (
                len.saturating_add(it.conv.weight.dim(-1).saturating_sub(1).saturating_mul(hop)),
                hop.saturating_mul(stride),
            )
        },
    );
    let longest = (WINDOW * rate).next_multiple_of(hop.max(1)).max(shortest);
    let program = trace(&model, Wav2Vec2::forward, shape![samples = shortest..=longest; f32])?
        .with_input_names(["samples"])?
        .with_output_names(["logits"])?;
    unused::refuse(&weights, [&program])?;
    let settings = json!({ "rate": rate, "hop": hop, "samples": [shortest, longest], "normalizes": extractor.or("do_normalize", true)?, "letters": letters });
    builder.entry("spell", &program).weights(&weights).asset("spell.json", settings.to_string());
    Ok(())
}
