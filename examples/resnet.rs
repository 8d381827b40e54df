//! Classifies a PNG or JPEG with a ResNet: `resnet IMAGE [MODEL]`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use image::{DynamicImage, ImageDecoder, ImageReader, imageops::FilterType};
use serde::Deserialize;
use zmlc::{
    PlatformKind,
    models::{ModelOptions, add_model},
    prelude::*,
    runtime::shapes::Escaped,
};

/// Prints the five likeliest classes of an image.
#[derive(Parser)]
struct Args {
    /// A PNG or JPEG file
    image: PathBuf,
    /// An artifact from `zmlc compile`, a model folder, or hf://org/name
    #[arg(default_value = "hf://microsoft/resnet-50")]
    model: PathBuf,
}

/// The artifact's asset `classify.json`.
#[derive(Deserialize)]
struct Settings {
    labels: Option<std::collections::HashMap<usize, String>>,
    side: u32,
    crop: f64,
    mean: [f32; 3],
    std: [f32; 3],
}

/// Found by content, and turned upright as its EXIF data says.
fn open(path: &Path) -> Result<DynamicImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// The central square that the model was evaluated on, normalized, as `[1, 3, side, side]`.
fn pixels(image: &DynamicImage, settings: &Settings) -> Result<Array> {
    let kept = ((f64::from(image.width().min(image.height())) * settings.crop.min(1.0)).round()
        as u32)
        .max(1);
    let square =
        image.crop_imm((image.width() - kept) / 2, (image.height() - kept) / 2, kept, kept);
    let rgb =
        &square.resize_exact(settings.side, settings.side, FilterType::CatmullRom).into_rgb8();
    let plane = |c: usize| {
        rgb.pixels()
            .map(move |pixel| (f32::from(pixel[c]) / 255.0 - settings.mean[c]) / settings.std[c])
    };
    let side = settings.side as usize;
    Ok(Array::new(shape![1, 3, side, side; f32], &(0..3).flat_map(plane).collect::<Vec<_>>())?)
}

fn run(Args { image, model }: Args) -> Result<()> {
    let picture =
        open(&image).with_context(|| format!("cannot read the image {}", image.display()))?;
    zmlc::ensure_plugin(PlatformKind::Cpu)?;
    let artifact = if model.is_file() {
        Artifact::open(model)?
    } else {
        let mut builder = Artifact::builder();
        add_model(&mut builder, model, &ModelOptions::default())?;
        builder.build()?
    };
    let settings: Settings = serde_json::from_slice(&artifact.asset("classify.json")?)?;
    let input = pixels(&picture, &settings)?;
    let classify =
        artifact.load(&Platform::auto()?).entry_for("classify", &[input.shape().clone()])?;

    let mut ranked: Vec<(usize, f32)> =
        classify.call(input)?.to_vec()?.into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total: f32 = ranked.iter().map(|(_, logit)| (logit - ranked[0].1).exp()).sum();
    for &(class, logit) in ranked.iter().take(5) {
        let label = settings
            .labels
            .as_ref()
            .and_then(|labels| labels.get(&class).cloned())
            .unwrap_or(class.to_string());
        println!("{:5.1}%  {}", 100.0 * (logit - ranked[0].1).exp() / total, Escaped(&label));
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    let failure = run(Args::parse()).inspect_err(|error| eprintln!("error: {error:#}"));
    u8::from(failure.is_err()).into()
}
