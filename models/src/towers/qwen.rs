//! The tower of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5, which takes an image at about its own size.

use serde_json::json;
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{Attention, Embedding, LayerNorm, Linear, RmsNorm, Rope, RopeScaling},
    prelude::*,
};
use zmlc_text::{ImageSettings, Sizing};

use super::{Processor, is_described, patches};
use crate::{
    Folder, Json, ModelOptions,
    blocks::{
        self, GATED, Heads, Layers, Mlp, MultiHead, activation, look_up, rope, unfuse,
        with_parts_renamed,
    },
};

#[derive(Debug, Clone)]
struct Config {
    layers: usize,
    heads: usize,
    base: f64,
    /// The patches along a side of a cell.
    across: usize,
    mlp: Layers,
    /// Qwen2.5-VL's layers that see all of the image. Its others see a window, and its norms do not centre.
    global: Option<Vec<usize>>,
    /// The layers whose results Qwen3-VL also hands to the decoder.
    tapped: Vec<usize>,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Tower {
    /// It has a filter for each of some frames, which in an image are all alike.
    #[module(rename = "patch_embed.proj.weight")]
    filters: Tensor,
    #[module(rename = "patch_embed.proj.bias")]
    bias: Option<Tensor>,
    pos_embed: Option<Embedding>,
    #[module(len = config.layers)]
    blocks: Vec<Block>,
    merger: Merger,
    #[module(len = config.tapped.len())]
    deepstack_merger_list: Vec<Merger>,
    #[module(value = config.clone())]
    config: Config,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Block {
    norm1: Norm,
    #[module(config = Heads(["query", "key", "value", "proj"], config.heads))]
    attn: MultiHead,
    norm2: Norm,
    #[module(config = config.mlp)]
    mlp: Mlp,
}

#[derive(Debug, Module)]
#[module(config = Config)]
struct Merger {
    norm: Norm,
    #[module(flatten, config = Layers(&["linear_fc1", "linear_fc2"], Tensor::gelu))]
    mlp: Mlp,
}

#[derive(Debug, Module)]
#[module(config = Config)]
enum Norm {
    #[module(when = config.global.is_some())]
    Rms(RmsNorm),
    Layer(#[module(map = |norm| norm.with_eps(1e-6))] LayerNorm),
}

impl Norm {
    fn forward(&self, x: Tensor) -> Tensor {
        match self {
            Norm::Rms(norm) => norm.forward(x),
            Norm::Layer(norm) => norm.forward(x),
        }
    }
}

impl Tower {
    fn forward(&self, pixels: Tensor, places: Tensor) -> Tensor {
        let Config { heads, base, across, ref global, ref tapped, .. } = self.config;
        let ([rows, at], each) = (
            patches([pixels, places], across, ["c", "y", "x"]),
            pixels.dim("cell") * across * across,
        );
        let filters =
            self.filters.convert(DType::F32).sum(2).reshape([self.filters.dim(0), rows.dim("d")]);
        let mut x = Linear::new(filters, self.bias).forward(rows);
        if let Some(table) = &self.pos_embed {
            x += interpolated(table, at);
        }
        // Half of the pairs turn with the row and half with the column, at the same frequencies.
        let half = x.dim("d") / heads / 4;
        let factors = (0..2 * half).map(|pair| {
            base.powf((pair % half) as f64 / half as f64 - pair as f64 / (2 * half) as f64)
        });
        let rope = Rope::new(base)
            .scaling(RopeScaling::PerFrequency(factors.collect()))
            .coordinates((0..2 * half).map(|pair| pair / half));
        let (real, mut more) = (at.at("axis", 0).ge(0), Vec::new());
        for (index, block) in self.blocks.iter().enumerate() {
            let is_local = global.as_ref().is_some_and(|it| !it.contains(&index));
            let seen = |it: Tensor| {
                if is_local { it.split_axis("s", [("b", None), ("s", Some(each))]) } else { it }
            };
            let attention =
                global.iter().fold(Attention::new(), |it, _| it.mask(seen(real).rename("s", "k")));
            let mix = |[queries, keys, values]: [Tensor; 3]| {
                let mixed = attention.forward(
                    seen(rope.apply_at(queries, at)),
                    seen(rope.apply_at(keys, at)),
                    seen(values),
                );
                (if is_local { mixed.merge(["b", "s"], "s") } else { mixed }, ())
            };
            x = x + block.attn.between(block.norm1.forward(x), mix).0;
            x = x + block.mlp.forward(block.norm2.forward(x));
            more.extend(
                tapped
                    .iter()
                    .position(|&it| it == index)
                    .map(|at| (&self.deepstack_merger_list[at], x)),
            );
        }
        let joined = |x: Tensor| {
            x.split_axis("s", [("s", None), ("patch", Some(across * across))])
                .merge(["patch", "d"], "d")
        };
        let more =
            more.into_iter().map(|(merger, x)| merger.mlp.forward(merger.norm.forward(joined(x))));
        Tensor::concat(
            [self.merger.mlp.forward(joined(self.merger.norm.forward(x)))].into_iter().chain(more),
            "d",
        )
    }
}

/// The rows of a square `table`, stretched over the patches' grid so that the corners meet.
fn interpolated(table: &Embedding, places: Tensor) -> Tensor {
    let (side, places) = (table.weight.dim("vocab").isqrt(), places.convert(DType::F32));
    let at = places * (side - 1) / places.max("s").maximum(1);
    let (low, share) = (at.floor(), at - at.floor());
    let ends = [(low, 1 - share), ((low + 1).minimum(side - 1), share)]
        .map(|(index, weight)| (index.convert(DType::I32), weight));
    let corner = |[row, column]: [usize; 2]| {
        let index = ends[row].0.at("axis", 0) * side + ends[column].0.at("axis", 1);
        look_up(table, index) * (ends[row].1.at("axis", 0) * ends[column].1.at("axis", 1))
    };
    corner([0, 0]) + corner([0, 1]) + corner([1, 0]) + corner([1, 1])
}

/// Has a decoder turn its pairs by time, row and column. The `usual` sections say how many go to each, in runs or `in_turn`.
pub(crate) fn rotate_by_grid(
    json: &Json,
    config: &mut blocks::Config,
    usual: [usize; 3],
    in_turn: bool,
) -> Result<()> {
    let rotation = rope::parameters(json, 1e4)?;
    let sections: [usize; 3] = rotation.or("mrope_section", usual)?;
    let first = &config.layers[0];
    let pairs = first.rope.as_ref().and_then(Rope::rotated).unwrap_or(first.head_dim) / 2;
    if !in_turn && sections.iter().try_fold(0usize, |all, &it| all.checked_add(it)) != Some(pairs) {
        return Err(
            rotation.unsupported("mrope_section", &format!("sections that add up to {pairs}"))
        );
    }
    let axis = |pair: usize| match in_turn {
        true => {
            if pair / 3 < sections[pair % 3] {
                pair % 3
            } else {
                0
            }
        }
        false => usize::from(pair >= sections[0]) + usize::from(pair >= sections[0] + sections[1]),
    };
    config.each(|_, layer| layer.change_rope(|it| it.coordinates((0..pairs).map(axis))));
    Ok(())
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    (files, options): (&Folder, &ModelOptions),
    context: usize,
) -> Result<Option<ImageSettings>> {
    if !is_described(files)? {
        return Ok(None);
    }
    let whole = files.config()?;
    let (json, family) = (whole.object("vision_config")?, whole.get::<String>("model_type")?);
    let (mlp, function, [layers, patch, token]): (&[&str], _, _) = match family.as_str() {
        "qwen2_vl" => (&["fc1", "fc2"], "quick_gelu", [32, 14, 151655]),
        "qwen2_5_vl" => (GATED, "silu", [32, 14, 151655]),
        _ => (
            &["linear_fc1", "linear_fc2"],
            "gelu_pytorch_tanh",
            [27, 16, if family.starts_with("qwen3_5") { 248056 } else { 151655 }],
        ),
    };
    let config = Config {
        layers: json.layers("depth", Some(layers))?,
        heads: json.size("num_heads", Some(16))?,
        base: json.object("rope_parameters")?.or("rope_theta", 1e4)?,
        across: json.layers("spatial_merge_size", Some(2))?,
        mlp: Layers(mlp, activation(&json, "hidden_act", function)?),
        global: (family == "qwen2_5_vl")
            .then(|| json.or("fullatt_block_indexes", vec![7, 15, 23, 31]))
            .transpose()?,
        tapped: if family.starts_with("qwen3_vl") {
            json.or("deepstack_visual_indexes", vec![8, 16, 24])?
        } else {
            Vec::new()
        },
    };
    let processor = Processor::read(
        files,
        json!({ "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711] }),
    )?;
    let (patch, stated) = (json.layers("patch_size", Some(patch))?, &processor.json);
    stated.expect("patch_size", patch).and(stated.expect("merge_size", config.across))?;
    let bound =
        |key, edge, usual| stated.size(key, Some(stated.object("size")?.size(edge, Some(usual))?));
    let (cell, least, most) = (
        patch * config.across,
        bound("min_pixels", "shortest_edge", 56 * 56)?,
        bound("max_pixels", "longest_edge", 28 * 28 * 1280)?,
    );
    let mut settings = processor.settings(
        whole.or("image_token_id", token as u32)?,
        cell,
        Sizing::Area { least, most },
    )?;
    settings.has_grid = true;
    if config.global.is_some() {
        settings.window = (json.layers("window_size", Some(112))? / cell).max(1);
    }
    // A thin image keeps a whole cell across, and a small one is rounded up.
    let cells = (most / cell.pow(2))
        .max(2 * least / cell.pow(2) + 2 * (200 * least).isqrt() / cell)
        .max((200 * most).isqrt() / cell)
        .clamp(2, context);
    let windows = (1..=cells.isqrt()).map(|rows| {
        rows.div_ceil(settings.window)
            * (cells / rows).min(200 * (rows + 1)).div_ceil(settings.window)
    });
    let windows = windows.max().unwrap_or(1).max(cells.div_ceil(settings.window.pow(2))).max(2);

    let names = [("ln_q", "norm"), ("mlp.0", "linear_fc1"), ("mlp.2", "linear_fc2")];
    let weights = with_parts_renamed(&super::weights(files, options, &["visual"])?, &names)?;
    let weights = unfuse(weights, "qkv", &[("query", None), ("key", None), ("value", None)])?;
    processor.add(
        builder,
        (&Tower::load(&weights.at("visual"), &config)?, &weights),
        (settings, windows),
        Tower::forward,
    )
}
