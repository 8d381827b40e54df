//! `zmlc inspect`.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use zmlc_runtime::{
    Artifact, Shape, Weights,
    artifact::{Bucket, Entry},
    shapes::Escaped,
    weights::file,
};

use super::console::{bytes, say, say_json};

/// Describe an artifact or a weights file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc inspect model.zmlc --json")]
pub(super) struct Args {
    /// An artifact or a weights file
    file: PathBuf,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
    /// Print the portable StableHLO of the artifact's entries
    #[arg(long, conflicts_with = "json")]
    stablehlo: bool,
    /// With --stablehlo, print only this entry
    #[arg(long, value_name = "NAME", requires = "stablehlo")]
    entry: Option<String>,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let path = &args.file;
    let content = file::map(path).with_context(|| format!("cannot open {}", path.display()))?;
    if !Artifact::recognizes(&content)
        && !args.stablehlo
        && path.extension().is_none_or(|extension| extension != "zmlc")
    {
        return describe_weights(&Weights::open(path)?, args.json);
    }
    let artifact = Artifact::open(path)?;
    if args.stablehlo {
        print_stablehlo(&artifact, args.entry.as_deref())
    } else if args.json {
        say_json(&artifact_json(&artifact))
    } else {
        describe_artifact(&artifact)
    }
}

fn print_stablehlo(artifact: &Artifact, only: Option<&str>) -> Result<()> {
    let entries = only.map_or_else(
        || Ok(artifact.entries().collect()),
        |name| artifact.entry(name).map(|entry| vec![entry]),
    )?;
    let programs: Vec<(Entry<'_>, Bucket<'_>)> = entries
        .iter()
        .flat_map(|&entry| entry.buckets().map(move |bucket| (entry, bucket)))
        .collect();
    for (index, (entry, bucket)) in programs.iter().enumerate() {
        let (code, name) = (bucket.stablehlo()?, Escaped(entry.name()));
        ensure!(
            str::from_utf8(&code).is_ok() || (programs.len() == 1 && !io::stdout().is_terminal()),
            "entry `{name}` holds bytecode\n  help: redirect it, alone, to a file"
        );
        if programs.len() > 1 {
            // MLIR's tools split their input at this marker.
            say!("{}// {name}{}", if index > 0 { "// -----\n" } else { "" }, bucket.signature())?;
        }
        io::stdout().write_all(&code)?;
    }
    Ok(io::stdout().flush()?)
}

fn tensor_json((name, shape): (&str, &Shape)) -> Value {
    json!({ "name": name, "dtype": shape.dtype(), "dims": shape.sizes().collect::<Vec<_>>(), "bytes": shape.byte_size() })
}

fn artifact_json(artifact: &Artifact) -> Value {
    let bucket = |bucket: Bucket<'_>| {
        let native = bucket.native_code().map(|code| {
            let features: Vec<_> = code.features().collect();
            json!({
                "target": code.target(), "plugin": code.plugin(), "device": code.device(),
                "features": features, "memory": code.memory_needs(),
            })
        });
        let signature = bucket.signature();
        json!({
            "inputs": signature.inputs().collect::<Vec<_>>(),
            "outputs": signature.outputs(),
            "weights": signature.weights().collect::<Vec<_>>(),
            "custom_ops": signature.custom_ops(),
            "native": native.collect::<Vec<_>>(),
        })
    };
    let entry = |entry: Entry<'_>| json!({ "name": entry.name(), "buckets": entry.buckets().map(bucket).collect::<Vec<_>>() });
    json!({
        "format": "zmlc",
        "format_version": artifact.format_version(),
        "producer": artifact.producer(),
        "bytes": artifact.size(),
        "entries": artifact.entries().map(entry).collect::<Vec<_>>(),
        "targets": artifact.targets().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
        "weights": artifact.weights().map(tensor_json).collect::<Vec<_>>(),
        "assets": artifact.assets().map(|(name, size)| json!({ "name": name, "bytes": size })).collect::<Vec<_>>(),
    })
}

fn describe_artifact(artifact: &Artifact) -> Result<()> {
    let (version, producer) = (artifact.format_version(), Escaped(artifact.producer()));
    say!("zmlc artifact, format {version}, {}, written by {producer}", bytes(artifact.size()))?;
    say!("targets: {}", Escaped(&artifact.targets().collect::<Vec<_>>().join(", ")))?;
    say!("entries:")?;
    for (entry, bucket) in
        artifact.entries().flat_map(|entry| entry.buckets().map(move |bucket| (entry, bucket)))
    {
        say!("  {}{}", Escaped(entry.name()), bucket.signature())?;
        for op in bucket.signature().custom_ops() {
            let version =
                op.version.map(|version| format!(", version {version}")).unwrap_or_default();
            say!("    needs the custom op {}{version}", Escaped(&op.name))?;
        }
        for code in bucket.native_code() {
            let memory = code.memory_needs();
            let [arguments, results, temporaries] =
                [memory.arguments, memory.results, memory.temporaries].map(bytes);
            say!(
                "    {}: arguments {arguments}, results {results}, temporaries {temporaries}",
                Escaped(code.target())
            )?;
        }
    }
    if artifact.weights().len() > 0 {
        print_tensors("weights", artifact.weights().collect())?;
    } else if artifact
        .entries()
        .flat_map(Entry::buckets)
        .any(|bucket| bucket.signature().weights().next().is_some())
    {
        say!("weights: not stored; they are bound after loading")?;
    }
    for (name, size) in artifact.assets() {
        say!("asset: {} ({})", Escaped(name), bytes(size as u64))?;
    }
    Ok(())
}

fn describe_weights(weights: &Weights, json: bool) -> Result<()> {
    let format = weights.format().map(|format| format.to_string()).unwrap_or_default();
    if json {
        return say_json(
            &json!({ "format": format, "tensors": weights.iter().map(tensor_json).collect::<Vec<_>>() }),
        );
    }
    print_tensors(&format, weights.iter().collect())
}

fn print_tensors(title: &str, tensors: Vec<(&str, &Shape)>) -> Result<()> {
    let total = |measure: fn(&Shape) -> usize| {
        tensors.iter().map(|(_, shape)| measure(shape) as u64).fold(0, u64::saturating_add)
    };
    say!(
        "{title}: {} tensors, {} elements, {}",
        tensors.len(),
        total(Shape::len),
        bytes(total(Shape::byte_size))
    )?;
    let width = tensors.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0).min(80);
    for (name, shape) in tensors {
        say!("  {:width$}  {shape}", Escaped(name))?;
    }
    Ok(())
}
