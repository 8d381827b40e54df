//! The way from a decoder's files to its entries.

use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};

use super::{Config, Layer, Mixer, Rows, Stack, stacked, tie, unfuse};
use crate::{
    Decoder, Folder, ModelOptions, TextAssets, decoders::add_checked, options::context_within,
};

/// What a model that also sees or hears has beside its language model.
const OTHERS: [&str; 9] = [
    "visual",
    "vision_tower",
    "vision_model",
    "multi_modal_projector",
    "connector",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "mtp",
];

/// A decoder's weights with transformers' names, and its text assets.
#[derive(Debug)]
#[non_exhaustive]
pub struct Checkpoint<'a> {
    /// A family may rename or rearrange them.
    pub weights: Weights,
    /// The tokenizer and the settings.
    pub text: TextAssets,
    /// How it is to be compiled.
    pub options: &'a ModelOptions,
}

impl<'a> Checkpoint<'a> {
    /// Reads those of a folder's language model. The weights are downloaded last.
    pub fn read(
        files: &Folder,
        config: &Config,
        options: &'a ModelOptions,
    ) -> Result<Checkpoint<'a>> {
        Checkpoint::seeing(files, (config, options), |_| Ok(None))
    }

    /// Likewise for a model whose `tower` may add the entry `see`, given the context.
    pub fn seeing(
        files: &Folder,
        (config, options): (&Config, &'a ModelOptions),
        tower: impl FnOnce(usize) -> Result<Option<zmlc_text::ImageSettings>>,
    ) -> Result<Checkpoint<'a>> {
        let mut text = TextAssets::read(files, options)?;
        text.settings.images =
            tower(context_within(options.shapes.context, config.max_context, config.max_context)?)?;
        Ok(Checkpoint { weights: Checkpoint::language_model(files, config)?, text, options })
    }

    pub(crate) fn language_model(files: &Folder, config: &Config) -> Result<Weights> {
        let is_optional =
            |end: &str| end.ends_with(".bias") || ["q_norm.weight", "k_norm.weight"].contains(&end);
        Ok(files.weights()?.renamed(|name| {
            let name = ["model.", "language_model.", "text_model.", "model."]
                .iter()
                .fold(name, |name, it| name.strip_prefix(it).unwrap_or(name));
            let (first, end) = (
                name.split('.').next()?,
                name.rmatch_indices('.').nth(1).map_or(name, |it| &name[it.0 + 1..]),
            );
            // Any other bias is refused later, unless a layer reads it.
            let is_known =
                end.contains("_proj") || end.contains("_norm.weight") || first == "lm_head";
            let is_left = OTHERS.contains(&first)
                || end.ends_with("inv_freq")
                || is_optional(end) && is_known && !config.optional.contains(&end);
            (!is_left).then(|| {
                if ["lm_head", "score", "sentence"].contains(&first) {
                    name.into()
                } else {
                    format!("model.{name}")
                }
            })
        })?)
    }

    /// Divides fused layers, stacks the experts, settles `config.tied`, and stores the weights as the options ask.
    pub fn settle(&mut self, config: &mut Config) -> Result<()> {
        self.weights = self.options.store(&settled(self.weights.clone(), config)?)?;
        let ropes = config.layers.iter().filter_map(|it| it.rope.as_ref()?.original_context());
        (self.text.settings.original_context, self.text.settings.rereads) =
            (ropes.min(), config.rereads);
        Ok(())
    }

    /// Adds a `model` that was loaded from the [settled](Self::settle) weights, and whose attention takes `rows`. Unlike
    /// [`add_decoder`](crate::add_decoder), it refuses a tensor that lies in one of the model's layers and is not read.
    pub fn add(
        &self,
        builder: &mut ArtifactBuilder,
        model: &impl Decoder,
        rows: Option<Vec<Rows>>,
    ) -> Result<()> {
        add_checked(
            builder,
            (model, &rows.unwrap_or_default()),
            &self.weights,
            &self.text,
            self.options,
        )
    }

    /// Settles the weights, and adds the [`Stack`] whose layers have the mixers that `mixer` loads.
    pub fn add_stack<M: Mixer>(
        mut self,
        builder: &mut ArtifactBuilder,
        mut config: Config,
        mixer: impl Fn(&Weights, &Layer) -> Result<M>,
    ) -> Result<()> {
        self.settle(&mut config)?;
        let model = Stack::load(&self.weights, &config, mixer)?;
        self.add(builder, &model, model.rows())
    }
}

pub(crate) fn settled(weights: Weights, config: &mut Config) -> Result<Weights> {
    let Layer { heads, kv_heads, head_dim, .. } = config.layers[0];
    let [queries, keys] = [heads, kv_heads].map(|heads| Some(heads * head_dim));
    let mut weights =
        unfuse(weights, "qkv_proj", &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)])?;
    for (name, _) in weights.iter().filter(|_| config.optional.contains(&"q_norm.weight")) {
        if name.ends_with(".q_proj.weight") || name.ends_with(".k_proj.weight") {
            weights.shape(&name.replace("_proj.", "_norm."))?;
        }
    }
    (weights, config.tied) =
        tie(stacked(weights)?, ["model.embed_tokens.weight", "lm_head.weight"], config.tied)?;
    Ok(weights)
}
