//! Loads every tensor of a weights file, sharded index, folder or hub model onto the device.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::Instant,
};

use clap::Parser;
use zmlc::{Params, PlatformKind, PlatformOptions, prelude::*, runtime::shapes::Escaped};

/// Loads weights onto the device and prints the rate.
#[derive(Parser)]
struct Args {
    /// Anything that `zmlc inspect` reads as weights
    file: PathBuf,
}

fn run(Args { file }: Args, out: &mut impl Write) -> anyhow::Result<()> {
    let weights = Weights::open(file)?;
    zmlc::ensure_plugin(PlatformKind::Cpu)?;
    let survey = Platform::survey(&PlatformOptions::default())?;
    write!(out, "{survey}")?;
    let platform = survey.into_selected()?;

    let (start, total, mut params, mut bytes) =
        (Instant::now(), weights.len(), Params::default(), 0);
    for (index, (name, shape)) in weights.iter().enumerate() {
        let buffer = platform.upload(&weights.read_stored(name)?)?;
        bytes += buffer.shape().byte_size();
        params.insert(name, buffer);
        writeln!(out, "[{}/{total}] {} {shape}", index + 1, Escaped(name))?;
    }
    let (megabytes, seconds) = (bytes as f64 / 1e6, start.elapsed().as_secs_f64());
    Ok(writeln!(
        out,
        "loaded {total} tensors, {megabytes:.1} MB, in {seconds:.3} s: {:.0} MB/s",
        megabytes / seconds
    )?)
}

fn main() -> std::process::ExitCode {
    let failure =
        run(Args::parse(), &mut io::stdout()).inspect_err(|error| eprintln!("error: {error:#}"));
    u8::from(failure.is_err()).into()
}
