//! Classifies an image with a ResNet: `resnet IMAGE [MODEL]`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use zmlc::{
    PlatformKind,
    media::{Image, ImageClassifier},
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

fn run(Args { image, model }: Args) -> Result<()> {
    let image = Image::open(image)?;
    zmlc::ensure_plugin(PlatformKind::Cpu)?;
    let artifact = if model.is_file() {
        Artifact::open(model)?
    } else {
        let mut builder = Artifact::builder();
        add_model(&mut builder, model, &ModelOptions::default())?;
        builder.build()?
    };
    let classifier = ImageClassifier::new(&artifact.load(&Platform::auto()?))?;
    for class in classifier.classify([&image])?[0].iter().take(5) {
        println!("{:5.1}%  {}", 100.0 * class.score, Escaped(&class.label));
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    let failure = run(Args::parse()).inspect_err(|error| eprintln!("error: {error:#}"));
    u8::from(failure.is_err()).into()
}
