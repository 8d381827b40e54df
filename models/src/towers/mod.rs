//! The networks with which a language model sees an image.
//!
//! Each is the entry `see`, which takes an image as square cells of bytes and gives the features of its tokens.

pub(crate) mod gemma4;
pub(crate) mod qwen;
pub(crate) mod siglip;

use serde_json::{Value, json};
use zmlc_compiler::{ArtifactBuilder, Result, prelude::*};
use zmlc_text::{ImageSettings, Sizing};

use crate::{Folder, Json, ModelOptions, files::unused, vision::filter};

/// Whether a folder has a tower, and says how images are prepared for it.
pub(crate) fn is_described(files: &Folder) -> Result<bool> {
    Ok(files.config()?.value("vision_config").is_some()
        && !files.preprocessor("image_processor")?.fields.is_empty())
}

/// A folder's image processor.
struct Processor {
    json: Json,
    /// For each channel, what multiplies a byte, and what is then added.
    affine: [Vec<f64>; 2],
}

impl Processor {
    /// `defaults` are those of the family's class.
    fn read(files: &Folder, defaults: Value) -> Result<Processor> {
        let mut json = files.preprocessor("image_processor")?;
        json.fields.retain(|_, value| !value.is_null());
        let json = json
            .with_defaults(&defaults)
            .with_defaults(&json!({ "image_mean": 0.5, "image_std": 0.5, "resample": 3 }));
        json.expect("do_resize", true)?;
        let scale = if json.or("do_rescale", true)? {
            json.or("rescale_factor", 1.0 / 255.0)?
        } else {
            1.0
        };
        let each = |key, neutral: f64| -> Result<Vec<f64>> {
            let values =
                if json.or("do_normalize", true)? { json.list(key)? } else { vec![neutral] };
            Ok(values.into_iter().cycle().take(3).collect())
        };
        let (mean, std) = (each("image_mean", 0.0)?, each("image_std", 1.0)?);
        let affine = [
            std.iter().map(|it| scale / it).collect(),
            mean.iter().zip(&std).map(|(mean, std)| -mean / std).collect(),
        ];
        Ok(Processor { json, affine })
    }

    /// For a tower that takes cells of this side.
    fn settings(&self, token: u32, cell: usize, sizing: Sizing) -> Result<ImageSettings> {
        let mut settings = ImageSettings::new(token, cell, sizing);
        settings.filter = filter(&self.json)?.into();
        Ok(settings)
    }

    /// Adds `see`, for up to so many `windows` of cells. `forward` takes their pixels `[n, cell, y, x, c]` and their places `[n, cell, axis]`.
    fn add<M: Tree>(
        &self,
        builder: &mut ArtifactBuilder,
        (model, weights): (&M, &Weights),
        (mut settings, windows): (ImageSettings, usize),
        forward: impl Fn(&M, Tensor, Tensor) -> Tensor,
    ) -> Result<Option<ImageSettings>> {
        let (side, cells) = (settings.cell, settings.window.pow(2));
        let inputs = match windows {
            1 => (
                shape![n = 1, cell = cells, y = side, x = side, c = 3; u8],
                shape![n = 1, cell = cells, axis = 2; i32],
            ),
            _ => (
                shape![n = 1..=windows, cell = cells, y = side, x = side, c = 3; u8],
                shape![n = 1..=windows, cell = cells, axis = 2; i32],
            ),
        };
        let [factors, terms] = [0, 1].map(|at| {
            Array::from_scalars(
                shape![c = self.affine[at].len(); f32],
                self.affine[at].iter().copied(),
            )
        });
        let (factors, terms) = (factors?, terms?);
        let see = |model: &M, (bytes, places): (Tensor, Tensor)| {
            forward(
                model,
                bytes.convert(DType::F32) * Tensor::constant(&factors) + Tensor::constant(&terms),
                places,
            )
        };
        let program = trace(model, see, inputs)?
            .with_input_names(["cells", "places"])?
            .with_output_names(["features"])?;
        unused::refuse(weights, [&program])?;
        settings.features = program.signature().outputs()[0].shape.dim(-1)?;
        builder.entry("see", &program).weights(weights);
        Ok(Some(settings))
    }
}

/// The folder's tensors in these modules, which stay floats unless the checkpoint has them quantized.
fn weights(files: &Folder, options: &ModelOptions, modules: &[&str]) -> Result<Weights> {
    options.store_floats(&files.weights()?.renamed(|name| {
        let name = name.strip_prefix("model.").unwrap_or(name);
        modules.contains(&name.split('.').next()?).then(|| name.into())
    })?)
}

/// Divides each cell into `across` by `across` patches. Gives them as `[s, d]`, with their pixels in this `order`, and their rows and columns as `[s, axis]`.
fn patches([pixels, places]: [Tensor; 2], across: usize, order: [&'static str; 3]) -> [Tensor; 2] {
    let apart = pixels
        .split_axis("y", [("row", Some(across)), ("y", None)])
        .split_axis("x", [("column", Some(across)), ("x", None)]);
    let rows = apart
        .transpose(["n", "cell", "row", "column", order[0], order[1], order[2]])
        .merge(order, "d")
        .merge(["n", "cell", "row", "column"], "s");
    let within = Tensor::arange(("patch", across * across), DType::I32);
    let within = Tensor::stack([within / across, within % across], 1, "axis");
    [
        rows,
        (places.expand(2, ("patch", across * across)) * across + within)
            .merge(["n", "cell", "patch"], "s"),
    ]
}
