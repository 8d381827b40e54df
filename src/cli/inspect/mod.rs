//! `zmlc inspect`.

mod heavy_ops;

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use zmlc_runtime::{
    Artifact, PlatformKind, Shape, Weights,
    artifact::{Bucket, Declaration, Dimension, Entry},
    shapes::{Escaped, Quantization},
};

use self::heavy_ops::HeavyOp;
use super::{
    compile::peek,
    console::{bytes, say, say_json},
};

/// The most kinds of op without a kernel that are printed for one program.
const SHOWN_OPS: usize = 8;
/// The most inputs, and outputs, that are printed for one dimension.
const SHOWN_PLACES: usize = 8;

/// Describe an artifact or a weights file
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc inspect model.zmlc --json")]
pub(super) struct Args {
    /// An artifact or a weights file
    #[arg(value_parser = super::stdin::or_path())]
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
    if !Artifact::recognizes(&peek(path))
        && !args.stablehlo
        && path.extension().is_none_or(|extension| extension != "zmlc")
    {
        return describe_weights(&Weights::open(path)?, args.json);
    }
    let artifact = Artifact::browse(path)?;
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

/// A tensor's name, its logical shape, and its block format if it is quantized.
struct Listed<'a>(&'a str, &'a Shape, Option<Quantization>);

impl Listed<'_> {
    fn bytes(&self) -> usize {
        self.2
            .and_then(|blocks| blocks.storage_shape(self.1).ok())
            .as_ref()
            .unwrap_or(self.1)
            .byte_size()
    }

    fn json(&self) -> Value {
        let (Listed(name, shape, blocks), dims) = (self, self.1.sizes().collect::<Vec<_>>());
        json!({ "name": name, "dtype": shape.dtype(), "dims": dims, "quantization": blocks.map(Quantization::name), "bytes": self.bytes() })
    }
}

fn stored_weights(artifact: &Artifact) -> Vec<Listed<'_>> {
    artifact
        .weights()
        .map(|(name, shape)| Listed(name, shape, artifact.quantization(name)))
        .collect()
}

/// The heavy ops that the CPU leaves to XLA. It is `None` for bytecode, and for damage, which is logged.
fn without_kernel(bucket: Bucket<'_>) -> Option<Vec<(HeavyOp, u64)>> {
    let lowered = bucket.lowered_stablehlo(PlatformKind::Cpu).transpose();
    let code = lowered.unwrap_or_else(|| bucket.stablehlo());
    let code = code.inspect_err(|error| tracing::warn!("{error}")).ok()?;
    str::from_utf8(&code).ok().map(heavy_ops::find)
}

fn print_without_kernel(bucket: Bucket<'_>) -> io::Result<()> {
    let line = |text: String| say!("    no CPU kernel: {text}");
    let Some(ops) = without_kernel(bucket) else {
        return line("unknown, as the program is bytecode or damaged".into());
    };
    ops.iter().take(SHOWN_OPS).try_for_each(|(op, count)| line(format!("{count} x {op}")))?;
    match ops.len().saturating_sub(SHOWN_OPS) {
        0 => Ok(()),
        more => line(format!("{more} more kind(s), which --json lists")),
    }
}

fn print_dimension(dimension: &Dimension) -> io::Result<()> {
    let [inputs, outputs] = [&dimension.inputs, &dimension.outputs].map(|places| {
        let shown = places.iter().take(SHOWN_PLACES);
        let shown = shown.map(|(array, axis)| format!("{}:{axis}", Escaped(array)));
        let more = places.len().saturating_sub(SHOWN_PLACES);
        shown.chain((more > 0).then(|| format!("and {more} more"))).collect::<Vec<_>>().join(", ")
    });
    let sizes: Vec<String> = dimension.sizes.iter().map(usize::to_string).collect();
    let others = match dimension.declared {
        Declaration::Pad => "padded",
        Declaration::Batch => "padded or split",
        _ => "refused",
    };
    let (name, sizes) = (Escaped(&dimension.name), sizes.join(", "));
    say!("  {name} = {sizes} on ({inputs}) -> ({outputs}); other sizes are {others}")
}

fn artifact_json(artifact: &Artifact) -> Value {
    let bucket = |bucket: Bucket<'_>| {
        let native = bucket.native_code().map(|code| {
            let features: Vec<_> = code.features().collect();
            json!({
                "target": code.target(), "plugin": code.plugin(), "device": code.device(),
                "features": features, "memory": code.memory_needs(),
                "collectives": Value::from_iter(code.collectives()),
                "custom_calls": Value::from_iter(code.custom_calls()),
                "bytes_accessed": code.bytes_accessed(),
            })
        });
        let (signature, left) = (bucket.signature(), without_kernel(bucket));
        json!({
            "inputs": signature.inputs().collect::<Vec<_>>(),
            "outputs": signature.outputs(),
            "weights": signature.weights().collect::<Vec<_>>(),
            "ranges": signature.ranges(), "limit": signature.varying().and_then(|it| it.limit), "custom_ops": signature.custom_ops(),
            "mesh": signature.mesh(),
            "meant_for": bucket.meant_for(),
            "native": native.collect::<Vec<_>>(),
            "without_kernel": left.map(|ops| Value::from_iter(ops.iter().map(|(op, count)| op.json(*count)))),
        })
    };
    let dimension = |dimension: &Dimension| {
        let mut fields = json!(dimension);
        fields["sizes"] = json!(dimension.sizes);
        fields
    };
    let entry = |entry: Entry<'_>| {
        json!({
            "name": entry.name(),
            "dimensions": entry.dimensions().iter().map(dimension).collect::<Vec<_>>(),
            "buckets": entry.buckets().map(bucket).collect::<Vec<_>>(),
        })
    };
    json!({
        "format": "zmlc",
        "format_version": artifact.format_version(),
        "producer": artifact.producer(),
        "bytes": artifact.size(),
        "entries": artifact.entries().map(entry).collect::<Vec<_>>(),
        "targets": artifact.targets().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
        "weights": stored_weights(artifact).iter().map(Listed::json).collect::<Vec<_>>(),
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
        if let Some(limit) = bucket.signature().varying().and_then(|it| it.limit) {
            say!("    sizes that follow the data reach up to {limit}")?;
        }
        for op in bucket.signature().custom_ops() {
            let version =
                op.version.map(|version| format!(", version {version}")).unwrap_or_default();
            say!("    needs the custom op {}{version}", Escaped(&op.name))?;
        }
        if let Some(mesh) = bucket.signature().mesh() {
            let split =
                bucket.signature().weights().filter(|weight| !weight.split.is_empty()).count();
            say!(
                "    sharded over {mesh}, with {split} weight(s) split; memory is for each device"
            )?;
        }
        for code in bucket.native_code() {
            let collectives =
                code.collectives().map(|(name, count)| format!(", {count} {}", Escaped(name)));
            let memory = code.memory_needs();
            let [arguments, results, temporaries] =
                [memory.arguments, memory.results, memory.temporaries].map(bytes);
            say!(
                "    {}: arguments {arguments}, results {results}, temporaries {temporaries}{}",
                Escaped(code.target()),
                collectives.collect::<String>()
            )?;
        }
        print_without_kernel(bucket)?;
    }
    for entry in artifact.entries().filter(|entry| !entry.dimensions().is_empty()) {
        say!("dimensions of {}:", Escaped(entry.name()))?;
        entry.dimensions().iter().try_for_each(print_dimension)?;
    }
    if artifact.weights().len() > 0 {
        print_tensors("weights", &stored_weights(artifact))?;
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
    let tensors: Vec<Listed<'_>> = weights
        .iter()
        .map(|(name, shape)| Ok(Listed(name, shape, weights.quantization(name)?)))
        .collect::<Result<_>>()?;
    if json {
        let tensors: Vec<Value> = tensors.iter().map(Listed::json).collect();
        return say_json(
            &json!({ "format": format, "metadata": weights.metadata(), "tensors": tensors }),
        );
    }
    for (key, value) in weights.metadata() {
        let text = value
            .as_array()
            .filter(|items| items.len() > 8)
            .map_or_else(|| value.to_string(), |items| format!("({} items)", items.len()));
        say!("{} = {}", Escaped(key), Escaped(&text[..text.floor_char_boundary(100)]))?;
    }
    print_tensors(&format, &tensors)
}

fn print_tensors(title: &str, tensors: &[Listed<'_>]) -> Result<()> {
    let total = |measure: fn(&Listed<'_>) -> usize| {
        tensors.iter().map(|tensor| measure(tensor) as u64).fold(0, u64::saturating_add)
    };
    let (elements, size) = (total(|tensor| tensor.1.len()), bytes(total(|tensor| tensor.bytes())));
    say!("{title}: {} tensors, {elements} elements, {size}", tensors.len())?;
    let width = tensors.iter().map(|tensor| tensor.0.chars().count()).max().unwrap_or(0).min(80);
    for Listed(name, shape, blocks) in tensors {
        say!(
            "  {:width$}  {shape}{}",
            Escaped(name),
            blocks.map(|blocks| format!(" as {blocks}")).unwrap_or_default()
        )?;
    }
    Ok(())
}
