//! timm's folders, whose config names an architecture and says how an image is prepared.

use regex::Regex;
use serde_json::{Map, json};
use zmlc_compiler::{ArtifactBuilder, Error, Result, nn::Linear, prelude::*};

use super::{
    FILTERS, LONGEST, Vision, check,
    convnext::ConvNext,
    efficientnet::{self, EfficientNet},
    resnet::{self, Trunk},
    vit::{self, Vit},
};
use crate::{
    Folder, Json, ModelOptions,
    blocks::{unfuse, with_parts_renamed},
    files::ONNX_ROUTE,
};

/// Others with such names differ in ways that the weights do not show.
const ARCHITECTURES: [&str; 4] = [
    r"(wide_|se)?(resnet|resnext)\d+[cdst]?(_2|_\d+x\d+d)?",
    r"(tf_)?efficientnet(_(b\d|l2|lite\d)|v2_(s|m|l|xl|b\d|rw_[tsm]))",
    r"convnext(v2)?_(atto|femto|pico|nano|tiny|small|base|large|xlarge|huge)",
    r"(vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+",
];

/// The arguments that only set sizes, or that only training reads.
const PLAIN: [&str; 16] = [
    "depth",
    "depths",
    "dims",
    "embed_dim",
    "num_heads",
    "mlp_ratio",
    "img_size",
    "patch_size",
    "layers",
    "channels",
    "channel_multiplier",
    "depth_multiplier",
    "in_chans",
    "num_classes",
    "drop_rate",
    "drop_path_rate",
];

fn vision(config: &Json, options: &ModelOptions) -> Result<Vision> {
    let json = config.object("pretrained_cfg")?;
    let ([channels, height, width], share): ([usize; 3], f64) =
        (json.or("input_size", [3, 224, 224])?, json.or("crop_pct", 0.875)?);
    if !(0.01..=100.0).contains(&share)
        || ![height, width].iter().all(|it| (1..=LONGEST).contains(it))
    {
        return Err(json.unsupported(
            "input_size",
            &format!("sides from 1 to {LONGEST}, with a `crop_pct` above 0"),
        ));
    }
    let scaled = [height, width].map(|it| ((it as f64 / share) as usize).clamp(1, LONGEST));
    let resize = match json.or("crop_mode", "center".to_owned())?.as_str() {
        "center" if height == width => &scaled[..1],
        "squash" => &scaled[..],
        _ => return Err(json.unsupported("crop_mode", "squash, and center for squares")),
    };
    let filter = json.or("interpolation", "bicubic".to_owned())?;
    if !FILTERS.contains(&filter.as_str()) {
        return Err(json.unsupported("interpolation", &FILTERS.join(", ")));
    }
    let (mean, std): (Vec<f64>, Vec<f64>) =
        (json.or("mean", vec![0.485, 0.456, 0.406])?, json.or("std", vec![0.229, 0.224, 0.225])?);
    let image = json!({ "resize": resize, "crops": true, "filter": filter, "scale": 1.0 / 255.0, "is_pillows": true });
    let names = config.or("label_names", json.or("label_names", Vec::<String>::new())?)?;
    let labels = Map::from_iter(
        names.into_iter().enumerate().map(|(at, name)| (at.to_string(), name.into())),
    );
    Ok(Vision {
        embedder: "embed",
        config: config.with_defaults(&json!({ "id2label": labels })),
        sizes: [channels, height, width],
        classifies: !options.shapes.embeds && config.or("num_classes", 1)? > 0,
        settings: json!({ "side": height, "crop": share, "mean": mean, "std": std, "image": image }),
    })
}

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    check(options, "timm")?;
    let (name, arguments): (String, _) = (json.get("architecture")?, json.object("model_args")?);
    let Some(family) = ARCHITECTURES
        .iter()
        .position(|it| Regex::new(&format!("^{it}$")).is_ok_and(|it| it.is_match(&name)))
    else {
        let refusal = json.unsupported(
            "architecture",
            "the plain models of ResNet, ResNeXt, EfficientNet, ConvNeXt, ViT and DeiT",
        );
        return Err(Error::Invalid(format!("{refusal}\n  {ONNX_ROUTE}")));
    };
    let others = arguments.without(&PLAIN).without(&["global_pool"]);
    others.fields.keys().try_for_each(|key| arguments.forbid(key))?;
    for json in [&json, &arguments] {
        json.expect("global_pool", if family == 3 { "token" } else { "avg" })?;
    }
    let vision = vision(&json, options)?;

    let head = ["fc", "classifier", "head.fc", "head"][family];
    let weights = files.weights_renamed(|it| {
        let it = it.strip_prefix("timm_model.").unwrap_or(it);
        (!it.ends_with("num_batches_tracked")
            && (vision.classifies || !it.starts_with(&format!("{head}."))))
        .then(|| it.into())
    })?;
    let weights = options.store(&match family {
        0 => {
            let kinds = [
                weights.contains("conv1.0.weight"),
                weights.iter().any(|it| it.0.contains(".downsample.2.")),
            ];
            weights.renamed(|it| Some(resnet::from_timm(it, kinds)))?
        }
        3 => {
            let names = [
                ("blocks", "layers"),
                ("attn.proj", "attn.o_proj"),
                ("attn", "attention"),
                ("norm", "layernorm"),
                ("patch_embed.proj", "embeddings.patch_embeddings.projection"),
                ("pos_embed", "embeddings.position_embeddings"),
                ("embeddings.cls_token", "cls_token"),
                ("cls_token", "embeddings.cls_token"),
            ];
            unfuse(
                with_parts_renamed(&weights, &names)?,
                "qkv",
                &[("q_proj", None), ("k_proj", None), ("v_proj", None)],
            )?
        }
        _ => weights,
    })?;
    let head = vision.classifies.then(|| Linear::from_weights(&weights.at(head))).transpose()?;
    match family {
        0 => vision.add_pooled(
            builder,
            (&Trunk::load(&weights, &resnet::Config::default())?, &weights),
            options,
            head,
            |it, pixels| it.forward(pixels).mean(["h", "w"]),
        ),
        1 => {
            let activation =
                if name.contains("lite") { |x: Tensor| x.clamp(0, 6) } else { Tensor::silu };
            let config = efficientnet::Config { is_ported: name.starts_with("tf_"), activation };
            vision.add_pooled(
                builder,
                (&EfficientNet::load(&weights, &config)?, &weights),
                options,
                head,
                EfficientNet::forward,
            )
        }
        2 => vision.add_pooled(
            builder,
            (&ConvNext::from_weights(&weights)?, &weights),
            options,
            head,
            ConvNext::forward,
        ),
        _ => {
            let heads = [("tiny", 3), ("small", 6), ("base", 12)]
                .into_iter()
                .find(|it| name.contains(it.0))
                .map_or(16, |it| it.1);
            let layers = (0..).take_while(|at| !weights.at("layers").at(at).is_empty()).count();
            let config = vit::Config {
                layers,
                heads: arguments.size("num_heads", Some(heads))?,
                eps: 1e-6,
                mlp: (&["fc1", "fc2"], Tensor::gelu),
            };
            vision.add_pooled(
                builder,
                (&Vit::load(&weights, &config)?, &weights),
                options,
                head,
                |it, pixels| it.forward(pixels).at("s", 0),
            )
        }
    }
}
