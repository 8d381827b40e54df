//! `zmlc bench`.

mod caller;
mod report;
mod trace;

use anyhow::Context;
use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};
use zmlc_runtime::{Error, artifact::Entry};

use anyhow::{Result, bail, ensure};
use serde_json::json;
use zmlc_runtime::{
    Array, Artifact, Executable, LoadOptions, LoadedArtifact, Platform, PlatformKind, Signature,
    Weights, shapes::Escaped,
};

use self::{caller::Caller, report::Report};
use super::{
    console::{say, say_json},
    inputs,
    run::{pick_entry, platform_for},
};

/// Every call's time is kept, at 16 bytes each.
const MAX_RUNS: u32 = 10_000_000;
/// The fewest calls that `--time` settles for.
const MIN_RUNS: usize = 3;
/// The most calls that `--ops` adds.
const PROFILED_RUNS: usize = 100;

/// Measure the load time, latency and memory of an artifact's entries
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc bench model.zmlc --entry decode --time 5")]
pub(super) struct Args {
    /// The artifact
    #[arg(value_parser = super::stdin::or_path())]
    file: PathBuf,
    /// The entry to measure; the default is all of them
    #[arg(long, value_name = "NAME")]
    entry: Option<String>,
    /// The inputs, as for `zmlc run`, which pick the buckets of one entry; the default is zeros
    #[arg(short, long, value_name = "IN", value_parser = super::stdin::or_path())]
    input: Option<PathBuf>,
    /// The weights, for an artifact that stores none
    #[arg(long, value_name = "FILE", value_parser = super::stdin::or_path())]
    weights: Option<PathBuf>,
    /// How long to keep calling each bucket
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    time: Duration,
    /// Time exactly this many calls of each bucket instead
    #[arg(long, value_name = "N", conflicts_with = "time")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RUNS)))]
    runs: Option<u32>,
    /// Also show where the time goes, op by op, from further calls
    #[arg(long)]
    ops: bool,
    /// Also record further calls with an accelerator's profiler, for XProf or TensorBoard
    #[arg(long, value_name = "FILE.xplane.pb")]
    trace: Option<PathBuf>,
    /// Fail instead of compiling if there is no native code for this machine
    #[arg(long)]
    strict: bool,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("it must be a number of seconds above 0")
}

pub(super) fn run(args: &Args) -> Result<()> {
    let artifact = Artifact::open(&args.file)?;
    let mut entries = select(args, &artifact)?;
    let platform = platform_for(&artifact)?;
    if args.trace.is_some() {
        // A plugin that cannot record should say so before the measuring, not after it.
        drop(platform.start_device_trace()?);
    }
    let (device, threads, kernels) =
        (platform.default_device(), platform.threads(), platform.kernel_isa());
    if !args.json {
        let kernels = kernels.unwrap_or("none");
        say!("device: {device}, CPU threads: {threads}, kernels: {kernels}")?;
    }

    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for (name, cases) in &mut entries {
        let mut buckets = Vec::new();
        for case in cases {
            let outcome = measure_with_room(args, &platform, artifact.entry(name)?, case);
            let title = format!("{}{}", Escaped(name), case.signature);
            let mut row = match outcome {
                Ok(report) => {
                    if !args.json {
                        report.print(&title)?;
                    }
                    report.json()
                }
                Err(error) => {
                    failures.push(format!("cannot measure {title}: {error:#}"));
                    json!({ "error": format!("{error:#}") })
                }
            };
            row["inputs"] = json!(case.signature.inputs().collect::<Vec<_>>());
            buckets.push(row);
        }
        rows.push(json!({ "name": name, "buckets": buckets }));
    }
    if args.json {
        say_json(
            &json!({ "device": device.to_string(), "threads": threads, "kernels": kernels, "entries": rows }),
        )?;
    }
    ensure!(failures.is_empty(), "{}", failures.join("\nerror: "));
    args.trace.as_ref().map_or(Ok(()), |path| trace::record(args, &platform, &entries, path))
}

/// One bucket to measure.
struct Case<'a> {
    signature: &'a Signature,
    /// From `--input`, by name. An input that is not here is zeros.
    arrays: Vec<(String, Array)>,
}

/// Each entry's name, with its cases.
fn select<'a>(args: &Args, artifact: &'a Artifact) -> Result<Vec<(&'a str, Vec<Case<'a>>)>> {
    if let Some(path) = &args.input {
        let entry = pick_entry(artifact, args.entry.as_deref())?;
        let (signature, inputs) = inputs::read(entry, Some(path))?;
        let cases = entry.runs_for(signature, &inputs)?.into_iter().map(|(bucket, arrays)| {
            let names = signature.inputs().map(|input| input.name.clone());
            Case { signature: bucket.signature(), arrays: names.zip(arrays).collect() }
        });
        return Ok(vec![(entry.name(), cases.collect())]);
    }
    let entries = match &args.entry {
        Some(name) => vec![artifact.entry(name)?],
        None => artifact.entries().collect(),
    };
    let case = |signature| Case { signature, arrays: Vec::new() };
    Ok(entries
        .into_iter()
        .map(|entry| {
            (entry.name(), entry.buckets().map(|bucket| case(bucket.signature())).collect())
        })
        .collect())
}

/// Moves on to a larger bucket where a size that follows the given inputs needs one.
fn measure_with_room<'a>(
    args: &Args,
    platform: &Platform,
    entry: Entry<'a>,
    case: &mut Case<'a>,
) -> Result<Report> {
    loop {
        let outcome = measure(args, platform, entry.name(), case);
        let Some(&Error::Limit { size, .. }) =
            outcome.as_ref().err().and_then(|it| it.downcast_ref())
        else {
            return outcome;
        };
        match entry
            .ranged(&Vec::from_iter(case.arrays.iter().map(|it| it.1.shape())), size as usize)
        {
            Ok(larger) if larger.signature() != case.signature => {
                case.signature = larger.signature()
            }
            _ => return outcome,
        }
    }
}

fn measure(args: &Args, platform: &Platform, entry: &str, case: &Case<'_>) -> Result<Report> {
    let device = platform.default_device();
    device.reset_peak_memory();
    let start = Instant::now();
    // The file is opened anew, so that no bucket's figures depend on what was measured before it.
    let executable = Loader::new(args, platform)?.load(entry, case.signature)?;
    let load = start.elapsed();
    // The zeros that stand in for inputs may be divisors.
    let executable = if args.input.is_some() { executable } else { executable.unchecked() };
    let weights = device.memory_stats().in_use;

    let mut caller = Caller::new(&executable, &case.arrays)?;
    let first_call = caller.call(None)?;
    let start = Instant::now();
    let enough = |runs: usize| match args.runs {
        Some(wanted) => runs >= wanted as usize,
        None => runs >= MAX_RUNS as usize || (runs >= MIN_RUNS && start.elapsed() >= args.time),
    };
    let mut calls = Vec::new();
    while !enough(calls.len()) {
        calls.push(caller.call(None)?);
    }
    calls.sort_unstable();
    let mut profiler = args.ops.then(|| executable.profiler()).transpose()?;
    if let Some(profiler) = &mut profiler {
        (0..calls.len().min(PROFILED_RUNS))
            .try_for_each(|_| caller.call(Some(profiler)).map(drop))?;
    }

    Ok(Report {
        form: executable.form().map(|form| form.to_string()).unwrap_or_default(),
        compiled: executable.was_compiled(),
        load,
        first_call,
        calls,
        profiler,
        peak: device.memory_stats().peak,
        allocator: device.allocator_stats(),
        weights,
        temporaries: executable.memory_needs().map_or(0, |needs| needs.temporaries),
    })
}

/// Loads buckets of the artifact, which share the weights that it stores.
struct Loader<'a> {
    file: &'a Path,
    artifact: LoadedArtifact,
    stores_weights: bool,
    /// From `--weights`.
    weights: Option<Weights>,
}

impl<'a> Loader<'a> {
    fn new(args: &'a Args, platform: &Platform) -> Result<Loader<'a>> {
        let artifact = Artifact::open(&args.file)?;
        let options = LoadOptions::default().strict(args.strict).bind_later();
        Ok(Loader {
            file: &args.file,
            artifact: artifact.load_with(platform, options),
            stores_weights: artifact.weights().len() != 0,
            weights: args.weights.as_ref().map(Weights::open).transpose()?,
        })
    }

    fn load(&self, entry: &str, signature: &Signature) -> Result<Executable> {
        if !self.stores_weights && self.weights.is_none() && signature.weights().next().is_some() {
            bail!("{} stores no weights\n  help: add --weights FILE", self.file.display());
        }
        let own =
            self.artifact.artifact().entry(entry)?.buckets().find(|it| it.signature() == signature);
        let executable = self.artifact.bucket(own.context("the artifact has changed")?)?;
        // The CPU has nothing to wait for, and asking would upload the sources of its derived weights.
        if self.artifact.platform().kind() != PlatformKind::Cpu {
            self.artifact.params().iter().try_for_each(|(_, weight)| weight.wait())?;
        }
        Ok(match &self.weights {
            Some(weights) => executable.bind(&executable.upload_weights(weights)?)?,
            None => executable,
        })
    }
}
