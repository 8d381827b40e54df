//! `zmlc run`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::json;
use zmlc_runtime::{
    Arg, Array, Artifact, LoadOptions, LoadedEntry, PlatformOptions, Scalar, Signature, Weights,
    artifact::Entry, shapes::Escaped,
};

use super::{
    compile::same_file,
    console::{say, say_json},
    inputs, plugin,
};

/// Run one entry of an artifact
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  zmlc run model.zmlc --input in.safetensors --output out.safetensors\n  zmlc run model.zmlc --input image.npy --output out.npz"
)]
pub(super) struct Args {
    /// The artifact
    #[arg(value_parser = super::stdin::or_path())]
    file: PathBuf,
    /// The entry to run; the default is the only one, `main` or `generate`
    #[arg(long, value_name = "NAME")]
    entry: Option<String>,
    /// The inputs, by name, in a safetensors or .npz file; or a lone input as .npy
    #[arg(short, long, value_name = "IN", value_parser = super::stdin::or_path())]
    input: Option<PathBuf>,
    /// Write the results to this file instead of printing them: .npz, .npy for a lone result, or else safetensors
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// The weights, for an artifact that stores none
    #[arg(long, value_name = "FILE", value_parser = super::stdin::or_path())]
    weights: Option<PathBuf>,
    /// Fail instead of compiling if there is no native code for this machine
    #[arg(long)]
    strict: bool,
    /// Makes the model's random operators repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Print the results in full, as one JSON value
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    if let Some(output) = &args.output {
        let overwrites = [Some(&args.file), args.weights.as_ref()]
            .into_iter()
            .flatten()
            .any(|input| same_file(input, output));
        ensure!(!overwrites, "the output {} would replace the model", output.display());
    }
    let artifact = Artifact::open(&args.file)?;
    let entry = pick_entry(&artifact, args.entry.as_deref())?;
    let (signature, inputs) = inputs::read(entry, args.input.as_deref())?;

    let options = load_options(&artifact, &args.file, signature, args.weights.as_deref())?;
    let options = args.seed.into_iter().fold(options, LoadOptions::seed);
    let loaded = artifact.load_with(&platform_for(&artifact)?, options.strict(args.strict));
    let outputs = call(&loaded.entry_point(entry.name())?, signature, &inputs)?;
    if let Some(path) = &args.output {
        Weights::from_arrays(outputs.clone()).save(path)?;
    }
    if args.json {
        return say_json(
            &outputs.iter().map(|(name, array)| (name.clone(), to_json(array))).collect(),
        );
    }
    for (name, array) in outputs.iter().filter(|_| args.output.is_none()) {
        let separator = if array.shape().rank() > 1 { '\n' } else { ' ' };
        say!("{}: {} ={separator}{array:#}", Escaped(name), array.shape())?;
    }
    Ok(())
}

/// With the file of `--weights`, which an artifact that stores none needs.
pub(super) fn load_options(
    artifact: &Artifact,
    file: &Path,
    signature: &Signature,
    weights: Option<&Path>,
) -> Result<LoadOptions> {
    match weights {
        Some(path) => Ok(LoadOptions::default().weights(&Weights::open(path)?)),
        None if artifact.weights().len() == 0 && signature.weights().next().is_some() => {
            bail!("{} stores no weights\n  help: add --weights FILE", file.display())
        }
        None => Ok(LoadOptions::default()),
    }
}

/// Inputs and outputs are in the order of `signature`.
pub(super) fn call(
    entry: &LoadedEntry,
    signature: &Signature,
    inputs: &[Array],
) -> Result<Vec<(String, Array)>> {
    let results = entry.call(Arg::named(signature.inputs().map(|it| &it.name).zip(inputs)))?;
    let download = |name: &str| Ok((name.to_owned(), results.get(name)?.to_array()?));
    signature.outputs().iter().map(|output| download(&output.name)).collect()
}

/// The selected platform. If that is the CPU, it has as many devices as the artifact is sharded over.
pub(super) fn platform_for(artifact: &Artifact) -> Result<zmlc_runtime::Platform> {
    plugin::platform(&PlatformOptions::default().cpu_devices(artifact.device_count()))
}

pub(super) fn pick_entry<'a>(artifact: &'a Artifact, name: Option<&str>) -> Result<Entry<'a>> {
    let entries: Vec<Entry<'_>> = artifact.entries().collect();
    match (name, &entries[..]) {
        (Some(name), _) => Ok(artifact.entry(name)?),
        (None, [only]) => Ok(*only),
        (None, _) => artifact.entry("main").or(artifact.entry("generate")).or_else(|_| {
            let names: Vec<String> =
                entries.iter().map(|entry| format!("`{}`", Escaped(entry.name()))).collect();
            bail!(
                "the artifact has several entries: {}\n  help: pick one with --entry",
                names.join(", ")
            )
        }),
    }
}

fn to_json(array: &Array) -> serde_json::Value {
    // JSON has no NaN or infinity, so those become strings.
    let float =
        |value: f64| if value.is_finite() { json!(value) } else { json!(value.to_string()) };
    let value = |scalar| match scalar {
        Scalar::Bool(value) => json!(value),
        Scalar::Int(value) => json!(value),
        Scalar::Complex(value) => json!([float(value.re), float(value.im)]),
        other => float(other.to_f64()),
    };
    let (dims, values): (Vec<_>, Vec<_>) =
        (array.shape().sizes().collect(), array.scalars().map(value).collect());
    json!({ "dtype": array.dtype(), "dims": dims, "values": values })
}
