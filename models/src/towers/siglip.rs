//! The towers of Gemma 3 and SmolVLM: SigLIP on a square of a fixed size, whose patches are then joined into fewer tokens.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Linear, RmsNorm},
    prelude::*,
};
use zmlc_text::{ImageSettings, Sizing};

use super::{Processor, is_described};
use crate::{
    Folder, ModelOptions,
    blocks::with_parts_renamed,
    files::tokenizer::special_tokens,
    vision::clip::{self, Seer},
};

/// The patches of each token, which has `across` by `across` of them, along the axis `patch`.
fn grouped(x: Tensor, across: usize) -> Tensor {
    let (x, tokens) = (x.squeeze("b"), x.dim("s").isqrt() / across);
    let apart =
        x.split_axis("s", [("row", tokens), ("y", across), ("column", tokens), ("x", across)]);
    apart
        .transpose(["row", "column", "y", "x", "d"])
        .merge(["y", "x"], "patch")
        .merge(["row", "column"], "s")
}

fn image(pixels: Tensor) -> Tensor {
    pixels.squeeze("cell").named(["b", "h", "w", "c"])
}

/// Gemma 3's, which averages them.
pub(crate) fn add_pooled(
    builder: &mut ArtifactBuilder,
    (files, options): (&Folder, &ModelOptions),
) -> Result<Option<ImageSettings>> {
    if !is_described(files)? {
        return Ok(None);
    }
    let whole = files.config()?;
    let (json, processor) =
        (whole.object("vision_config")?, Processor::read(files, json!({ "resample": 2 }))?);
    let (config, side, tokens) = (
        clip::Config::read(&json, true)?,
        json.layers("image_size", Some(224))?,
        whole.layers("mm_tokens_per_image", Some(256))?,
    );
    processor.json.expect("do_pan_and_scan", false)?;
    ["height", "width"]
        .iter()
        .try_for_each(|key| processor.json.object("size")?.expect(key, side))?;
    let token = whole.or("image_token_index", whole.or("image_token_id", 262144)?)?;
    let (mut settings, names) =
        (processor.settings(token, side, Sizing::Square)?, special_tokens(files)?);
    let name = |key: &str, usual: &str| names.get(key).map_or(usual, String::as_str).to_owned();
    let start = name("boi_token", "<start_of_image>");
    settings.around = [format!("\n\n{start}"), name("eoi_token", "<end_of_image>") + "\n\n"];
    (settings.marker, settings.cell_tokens, settings.whole) = (Some(start), tokens, Some(tokens));

    let weights = super::weights(files, options, &["vision_tower", "multi_modal_projector"])?;
    let weights = with_parts_renamed(&weights, &[("vision_tower.vision_model", "vision_tower")])?;
    let (seer, projector) =
        (Seer::load(&weights.at("vision_tower"), &config)?, weights.at("multi_modal_projector"));
    let (norm, matrix) = (
        RmsNorm::from_weights(&projector.at("mm_soft_emb_norm"))?,
        Tensor::load(&projector.at("mm_input_projection_weight"), &())?,
    );
    processor.add(builder, (&seer, &weights), (settings, 1), |seer, pixels, _| {
        let x = seer.post_layernorm.forward(seer.forward(image(pixels), None));
        let x = grouped(x, x.dim("s").isqrt() / tokens.isqrt()).mean("patch");
        RmsNorm::new(norm.weight.convert(DType::F32) + 1)
            .with_eps(config.eps)
            .forward(x)
            .unnamed()
            .matmul(matrix.convert(DType::F32))
    })
}

/// The row of the position embedding that transformers' rounding gives each of `side` patches.
fn bucketed(side: usize) -> impl Iterator<Item = usize> + Clone {
    let bound = move |at: usize| (1.0 / side as f64 + (at - 1) as f64 * (1.0 / side as f64)) as f32;
    (0..side).map(move |at| at - usize::from(at > 0 && at as f32 * (1.0 / side as f32) < bound(at)))
}

/// SmolVLM's, which puts them side by side. It sees tiles of the image, and then all of it.
pub(crate) fn add_tiled(
    builder: &mut ArtifactBuilder,
    (files, options): (&Folder, &ModelOptions),
) -> Result<Option<ImageSettings>> {
    if !is_described(files)? {
        return Ok(None);
    }
    let whole = files.config()?;
    let (json, processor) = (
        whole.object("vision_config")?.with_defaults(&json!({ "num_attention_heads": 16 })),
        Processor::read(files, json!({ "resample": 1 }))?,
    );
    let (config, side, across) = (
        clip::Config::read(&json, true)?,
        json.layers("image_size", Some(224))?,
        whole.layers("scale_factor", Some(2))?,
    );
    let patches = side / json.size("patch_size", Some(32))?;
    processor
        .json
        .object("max_image_size")?
        .with_defaults(&json!({ "longest_edge": 364 }))
        .expect("longest_edge", side)?;
    let longest = processor.json.object("size")?.size("longest_edge", Some(4 * 364))?;
    let label = processor
        .json
        .or("do_image_splitting", true)?
        .then(|| "<fake_token_around_image><row_{row}_col_{column}>".into());
    let mut settings = processor.settings(
        whole.or("image_token_id", 128257)?,
        side,
        Sizing::Tiles { longest, label },
    )?;
    settings.around =
        ["<fake_token_around_image><global-img>".into(), "<fake_token_around_image>".into()];
    (settings.cell_tokens, settings.needs_parts) = ((patches / across).pow(2), true);

    let weights = super::weights(files, options, &["vision_model", "connector"])?;
    let (seer, projection) = (
        Seer::load(&weights.at("vision_model"), &config)?,
        Linear::from_weights(&weights.at("connector.modality_projection.proj"))?,
    );
    let places = Array::from_scalars(
        shape![s = patches * patches; i32],
        bucketed(patches).flat_map(|row| bucketed(patches).map(move |it| row * patches + it)),
    )?;
    processor.add(builder, (&seer, &weights), (settings, 1), |seer, pixels, _| {
        let x = seer
            .post_layernorm
            .forward(seer.forward(image(pixels), Some(Tensor::constant(&places))));
        projection.forward(grouped(x, across).merge(["patch", "d"], "d"))
    })
}
