//! Classifies handwritten digits, with a model that it traces here or loads from an artifact.

mod idx;
mod model;
mod templates;

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Instant,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use model::Mnist;
use templates::{PIXELS, SIDE};
use zmlc::{PlatformKind, PlatformOptions, prelude::*};

const BATCH: usize = 1000;

/// Classifies handwritten digits.
#[derive(Parser)]
struct Args {
    /// A PyTorch or safetensors file, or an artifact from --export; the default is built from drawn templates
    weights: Option<PathBuf>,
    /// An IDX file of images, gzipped or not; the default is one drawn digit
    images: Option<PathBuf>,
    /// An IDX file of labels; with it, every image is classified and scored
    labels: Option<PathBuf>,
    /// Print the StableHLO of the single-image program
    #[arg(long)]
    show_mlir: bool,
    /// Write the model and its weights as an artifact
    #[arg(long, value_name = "FILE.zmlc")]
    export: Option<PathBuf>,
    /// Write the predicted digit of every image, as one line
    #[arg(long, value_name = "FILE", requires = "images")]
    digits: Option<PathBuf>,
}

struct Classifier {
    one: Executable,
    batch: Executable,
}

fn main() -> ExitCode {
    match run(&Args::parse(), &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args, out: &mut impl Write) -> Result<()> {
    let images =
        args.images.as_deref().map(|path| idx::read(path, "images", &[SIDE, SIDE])).transpose()?;
    let labels = args.labels.as_deref().map(|path| idx::read(path, "labels", &[])).transpose()?;
    if let (Some(images), Some(labels)) = (&images, &labels) {
        ensure!(
            images.len() / PIXELS == labels.len(),
            "there are {} images but {} labels",
            images.len() / PIXELS,
            labels.len()
        );
    }

    let mut survey = Platform::survey(&PlatformOptions::default())?;
    if !survey.platforms().iter().any(|it| it.selected) {
        zmlc::ensure_plugin(PlatformKind::Cpu)?;
        survey = Platform::survey(&PlatformOptions::default())?;
    }
    write!(out, "platforms:\n{survey}")?;
    let platform = survey.into_selected()?;
    let classifier = match args.weights.as_deref() {
        Some(path) if is_artifact(path) => load(path, &platform, args, out)?,
        Some(path) => compile(&Weights::open(path)?, &platform, args, out)?,
        None => {
            writeln!(
                out,
                "no weights were given: using untrained ones, built from digit templates that this example draws"
            )?;
            compile(&templates::weights()?, &platform, args, out)?
        }
    };

    let (image, caption) = match &images {
        Some(images) => {
            let index = fastrand::usize(..images.len() / PIXELS);
            (images[index * PIXELS..][..PIXELS].to_vec(), format!("image {index}"))
        }
        None => {
            let (digit, nudge) = (fastrand::usize(..10), || 2.0 * fastrand::f32() - 1.0);
            (templates::draw(digit, (nudge(), nudge())), format!("a drawn {digit}"))
        }
    };
    writeln!(out, "{caption}:")?;
    for row in image.chunks(SIDE) {
        writeln!(
            out,
            "{}",
            row.iter()
                .map(|&ink| ["  ", "..", "++", "##"][usize::from(ink / 64)])
                .collect::<String>()
                .trim_end()
        )?;
    }
    let digit: u8 = classifier.one.call(Array::new(shape![SIDE, SIDE; u8], &image)?)?.item()?;
    writeln!(out, "answer: {digit}")?;

    if let Some(images) = images.filter(|_| labels.is_some() || args.digits.is_some()) {
        let digits = classify_all(&classifier.batch, &images)?;
        if let Some(path) = &args.digits {
            let line: String = digits.iter().map(u8::to_string).collect();
            std::fs::write(path, line + "\n")
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        if let Some(labels) = labels {
            let right = digits.iter().zip(&labels).filter(|(digit, label)| digit == label).count();
            writeln!(out, "correct: {right}/{}", labels.len())?;
        }
    }
    Ok(())
}

fn is_artifact(path: &Path) -> bool {
    let mut head = [0; 8];
    let read =
        std::fs::File::open(path).and_then(|mut file| io::Read::read_exact(&mut file, &mut head));
    read.is_ok() && Artifact::recognizes(&head)
}

fn compile(
    weights: &Weights,
    platform: &Platform,
    args: &Args,
    out: &mut impl Write,
) -> Result<Classifier> {
    let model = Mnist::from_weights(weights)?;
    for name in model.unused_weights(weights) {
        eprintln!("warning: unused weight {name:?}");
    }
    let one = trace(&model, Mnist::forward, shape![h = SIDE, w = SIDE; u8])?;
    let batch = trace(&model, Mnist::forward, shape![b = BATCH, h = SIDE, w = SIDE; u8])?;
    if args.show_mlir {
        writeln!(out, "{}", one.stablehlo()?)?;
    }

    let (params, compiled, elapsed) = std::thread::scope(|scope| {
        let upload = scope.spawn(|| platform.upload(weights));
        let start = Instant::now();
        let compiled = [one.compile(platform), batch.compile(platform)];
        let elapsed = start.elapsed();
        (upload.join(), compiled, elapsed)
    });
    let (params, [compiled_one, compiled_batch]) =
        (params.map_err(|_| anyhow!("the upload panicked"))??, compiled);
    let classifier =
        Classifier { one: compiled_one?.bind(&params)?, batch: compiled_batch?.bind(&params)? };
    let cached = if classifier.one.was_compiled() { "" } else { " (from the compile cache)" };
    writeln!(out, "compile time: {elapsed:.1?}{cached}")?;

    if let Some(path) = &args.export {
        Artifact::builder()
            .entry("classify", &one)
            .entry("classify_batch", &batch)
            .weights(weights)
            .platform(platform)
            .target(if platform.kind() == PlatformKind::Cpu { "cpu" } else { "portable" })?
            .write(path)?;
        writeln!(out, "wrote {}", path.display())?;
    }
    Ok(classifier)
}

fn load(path: &Path, platform: &Platform, args: &Args, out: &mut impl Write) -> Result<Classifier> {
    ensure!(args.export.is_none(), "{} is already an artifact", path.display());
    let start = Instant::now();
    let model = Artifact::open(path)?.load(platform);
    let classifier =
        Classifier { one: model.entry("classify")?, batch: model.entry("classify_batch")? };
    writeln!(out, "loaded {} in {:.1?}", path.display(), start.elapsed())?;
    for bucket in model.artifact().entry("classify")?.buckets().filter(|_| args.show_mlir) {
        out.write_all(&bucket.stablehlo()?)?;
    }
    Ok(classifier)
}

fn classify_all(batch: &Executable, images: &[u8]) -> Result<Vec<u8>> {
    let mut digits = Vec::new();
    for chunk in images.chunks(BATCH * PIXELS) {
        let mut padded = chunk.to_vec();
        padded.resize(BATCH * PIXELS, 0);
        let answers: Vec<u8> =
            batch.call(Array::new(shape![BATCH, SIDE, SIDE; u8], &padded)?)?.to_vec()?;
        digits.extend(&answers[..chunk.len() / PIXELS]);
    }
    Ok(digits)
}
