//! `zmlc check`.

mod difference;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use difference::{Difference, Precision};
use serde_json::json;
use zmlc_runtime::{
    Array, Artifact, LoadOptions, LoadedEntry, PlatformKind, PlatformOptions, Role, Scalar,
    Signature, Weights, artifact::Entry, shapes::Escaped, weights::Format,
};

use super::{
    console::{say, say_json},
    inputs, plugin,
    run::{call, load_options, pick_entry, platform_for},
};

/// Compare an artifact's results with expected ones, or with those of its plain form
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  zmlc check model.zmlc\n  zmlc check model.zmlc --input in.npz --expect out.npz"
)]
pub(super) struct Args {
    /// The artifact
    #[arg(value_parser = super::stdin::or_path())]
    file: PathBuf,
    /// The entry to check; the default is the only one, `main` or `generate`
    #[arg(long, value_name = "NAME")]
    entry: Option<String>,
    /// The inputs, as for `zmlc run`; by default, seeded ones for the smallest and the largest bucket
    #[arg(short, long, value_name = "IN", value_parser = super::stdin::or_path())]
    input: Option<PathBuf>,
    /// The right results, by name, in a safetensors or .npz file; or a lone one as .npy
    #[arg(long, value_name = "OUT", value_parser = super::stdin::or_path())]
    expect: Option<PathBuf>,
    /// How far a value may be off, as a share of its own size plus a typical value's; the default follows the artifact's precision
    #[arg(long, value_name = "SHARE", value_parser = share)]
    tolerance: Option<f64>,
    /// The weights, for an artifact that stores none
    #[arg(long, value_name = "FILE", value_parser = super::stdin::or_path())]
    weights: Option<PathBuf>,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
    number.ok_or("it must be a number that is not negative")
}

type Outputs = Vec<(String, Array)>;

pub(super) fn run(args: &Args) -> Result<()> {
    let artifact = Artifact::open(&args.file)?;
    let entry = pick_entry(&artifact, args.entry.as_deref())?;
    let given = (args.input.is_some() || args.expect.is_some())
        .then(|| inputs::read(entry, args.input.as_deref()))
        .transpose()?;
    let signatures = given.as_ref().map_or_else(|| extremes(entry), |it| vec![it.0]);
    let options =
        load_options(&artifact, &args.file, signatures[0], args.weights.as_deref())?.seed(0);
    let platform = platform_for(&artifact)?;
    let model = artifact.load_with(&platform, options.clone()).entry_point(entry.name())?;
    let plain = args.expect.is_none().then(|| plain_form(&artifact, entry, options)).transpose()?;

    let (mut rows, mut wrong) = (Vec::new(), Vec::new());
    for signature in signatures {
        let (inputs, expected) = match (&given, &plain, &args.expect) {
            (Some((_, inputs)), _, Some(path)) => {
                (inputs.clone(), read_expected(&Weights::open(path)?, signature)?)
            }
            (Some((_, inputs)), Some(plain), _) => {
                (inputs.clone(), call(plain, signature, inputs)?)
            }
            (None, Some(plain), _) => probe(plain, signature)?,
            _ => unreachable!("--expect comes with inputs, and its absence with a plain form"),
        };
        let precision = Precision::of(&artifact, entry, signature, platform.kind());
        let tolerance = args.tolerance.unwrap_or(precision.tolerance());
        let shown = signature.inputs().zip(&inputs).filter(|it| it.0.role != Role::Donated);
        let shapes = Vec::from_iter(shown.map(|it| it.1.shape().to_string()));
        if !args.json {
            let (name, shapes) = (Escaped(entry.name()), shapes.join(", "));
            say!("{name}({shapes}) in {precision}, with a tolerance of {tolerance}")?;
        }
        let results = call(&model, signature, &inputs)?;
        for (name, expected) in &expected {
            let (_, result) = results.iter().find(|it| it.0 == *name).expect("it is an output");
            let difference = Difference::between(result, expected, tolerance)
                .with_context(|| format!("output `{}` differs", Escaped(name)))?;
            let Difference { largest, beyond, len } = difference;
            if !args.json {
                say!("  {}: {difference}", Escaped(name))?;
            }
            let largest = if largest.is_finite() { json!(largest) } else { json!("inf") };
            rows.push(json!({ "name": name, "inputs": shapes, "largest_difference": largest, "tolerance": tolerance, "values": len, "values_past_tolerance": beyond }));
            let name = format!("`{}`", Escaped(name));
            wrong.extend((beyond > 0 && !wrong.contains(&name)).then_some(name));
        }
    }
    if args.json {
        say_json(&json!({ "ok": wrong.is_empty(), "outputs": rows }))?;
    }
    let reference = args.expect.as_ref().map_or("its plain form".into(), |it| it.to_string_lossy());
    let (file, names) = (args.file.display(), wrong.join(", "));
    ensure!(wrong.is_empty(), "{file} differs from {reference} in {names}");
    Ok(())
}

/// The portable form has no kernels, and the CPU does not round the factors of its products.
fn plain_form(artifact: &Artifact, entry: Entry<'_>, options: LoadOptions) -> Result<LoadedEntry> {
    let cpu = PlatformOptions::default().kind(PlatformKind::Cpu);
    let cpu = plugin::platform(&cpu.cpu_devices(artifact.device_count()))?;
    Ok(artifact
        .load_with(&cpu, zmlc_runtime::internal::only_portable(options))
        .entry_point(entry.name())?)
}

/// The signatures of the smallest and the largest bucket.
fn extremes(entry: Entry<'_>) -> Vec<&Signature> {
    let mut all = Vec::from_iter(entry.buckets().map(|bucket| bucket.signature()));
    all.sort_by_key(|it| it.inputs().map(|input| input.shape.len()).sum::<usize>());
    all.drain(1..(all.len() - 1).max(1));
    all
}

/// Seeded inputs, and the plain form's results for them.
///
/// An integer may be an index, a mask or a length. So it is 1, or 0 here and there after the start of a matrix's row, or else
/// always 0 if the program refuses that. State starts as zeros.
fn probe(plain: &LoadedEntry, signature: &Signature) -> Result<(Vec<Array>, Outputs)> {
    let attempt = |most: i128| {
        let mut rng = fastrand::Rng::with_seed(0);
        let inputs = signature.inputs().zip(signature.usual_shapes()).map(|(input, shape)| {
            let dtype = shape.dtype();
            let row = shape.sizes().skip(1).last().unwrap_or(1);
            let draw = |at: usize| match dtype.is_float() || dtype.is_complex() {
                true => Scalar::Float(2.0 * rng.f64() - 1.0),
                false if at.is_multiple_of(row) => Scalar::Int(most),
                false => Scalar::Int(rng.i128(0..=most)),
            };
            match input.role {
                Role::Donated => Array::zeros(shape),
                _ => Array::from_scalars(shape.clone(), (0..shape.len()).map(draw)),
            }
        });
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        call(plain, signature, &inputs).map(|outputs| (inputs, outputs))
    };
    attempt(1).or_else(|_| attempt(0))
}

/// An output answers to its name, or to `arr_N` as `numpy.savez` counts. Each array of the file must be one's.
fn read_expected(file: &Weights, signature: &Signature) -> Result<Outputs> {
    let outputs = signature.outputs();
    ensure!(!file.is_empty(), "{} holds no array, so there is nothing to compare", file.origin());
    let is_lone = file.format() == Some(Format::NumPy) && (file.len(), outputs.len()) == (1, 1);
    let read = |(key, _): (&str, _)| {
        let place = key.strip_prefix("arr_").and_then(|it| it.parse().ok());
        let by_place = || outputs.get(place.or(is_lone.then_some(0))?);
        let Some(output) = outputs.iter().find(|it| it.name == key).or_else(by_place) else {
            let (origin, key) = (file.origin(), Escaped(key));
            bail!("{origin} holds `{key}`, which is no output\n  the program is: {signature}");
        };
        Ok((output.name.clone(), file.read(key)?))
    };
    let expected: Outputs = file.iter().map(read).collect::<Result<_>>()?;
    for output in outputs.iter().filter(|it| expected.iter().all(|(name, _)| *name != it.name)) {
        let name = Escaped(&output.name);
        tracing::warn!("{} lacks the output `{name}`, which is not compared", file.origin());
    }
    Ok(expected)
}
