//! Times the upload, the sum and the download of f16 vectors, and prints a Markdown table.

use std::{
    io::{self, Write},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Parser;
use zmlc::{PlatformKind, prelude::*, runtime::f16};

const ROUNDS: usize = 10;
const MI: usize = 1 << 20;

/// Adds two f16 vectors of each size from 1 element up, and prints the best of 10 times.
#[derive(Parser)]
struct Args {
    /// The largest number of elements
    #[arg(default_value_t = 64 << 20, value_parser = clap::value_parser!(u32).range(1..=1 << 30))]
    largest: u32,
}

struct Row {
    /// Of the upload, the sum and the download.
    times: [Duration; 3],
    /// Whether the device used the host's memory instead of copying it.
    shared: bool,
    peak: u64,
}

/// The whole numbers from 1 to `period`, over and over, which f16 holds and adds exactly.
fn sawtooth(len: usize, period: usize) -> Result<Array> {
    let tooth: Vec<f16> = (1..=period).map(|value| f16::from_f32(value as f32)).collect();
    Ok(Array::new(shape![len; f16], &tooth.repeat(len.div_ceil(period))[..len])?)
}

fn timed<T>(best: &mut Duration, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let outcome = work()?;
    *best = start.elapsed().min(*best);
    Ok(outcome)
}

fn measure(platform: &Platform, len: usize) -> Result<Row> {
    let (device, shape) = (platform.default_device(), shape![len; f16]);
    // The sum goes into a donated buffer, so that its time is not that of allocating one.
    let add = trace_fn(|(a, b, _)| a + b, (shape.clone(), shape.clone(), donated(shape.clone())))?
        .compile(platform)?;
    let (a, b) = (sawtooth(len, 251)?, sawtooth(len, 509)?);
    let pairs = a.as_slice::<f16>()?.iter().zip(b.as_slice::<f16>()?);
    let expected = Array::new(shape, &pairs.map(|(a, b)| a + b).collect::<Vec<_>>())?;

    device.reset_peak_memory();
    let [mut upload, mut compute, mut download] = [Duration::MAX; 3];
    let (mut sum, mut shared) = (add.zeros("arg2")?, false);
    for _ in 0..ROUNDS {
        let (x, y) = timed(&mut upload, || Ok((device.upload(&a)?, device.upload(&b)?)))?;
        shared = x.address().is_ok_and(|address| address == a.bytes().as_ptr().addr());
        sum = timed(&mut compute, || Ok(add.call((&x, &y, sum))?))?;
        let got = timed(&mut download, || Ok(sum.to_array()?))?;
        ensure!(got == expected, "the sum of {len} elements is wrong");
    }
    Ok(Row { times: [upload, compute, download], shared, peak: device.memory_stats().peak })
}

/// `4 Ki`, if the count is a whole number of that unit.
fn count(count: usize) -> String {
    match count {
        _ if count.is_multiple_of(MI) => format!("{} Mi", count / MI),
        _ if count.is_multiple_of(1024) => format!("{} Ki", count / 1024),
        _ => count.to_string(),
    }
}

fn run(args: Args, out: &mut impl Write) -> Result<()> {
    let platform = Platform::auto().or_else(|_| {
        zmlc::ensure_plugin(PlatformKind::Cpu)?;
        anyhow::Ok(Platform::auto()?)
    })?;
    let largest = args.largest as usize;
    writeln!(out, "f16 vector add on {}, best of {ROUNDS}\n", platform.default_device())?;
    writeln!(
        out,
        "| Elements | Upload | GB/s | Compute | GB/s | Download | GB/s | Peak device memory |"
    )?;
    writeln!(out, "|---:|---:|---:|---:|---:|---:|---:|---:|")?;

    let smaller = (0..).map(|power| 4usize.pow(power)).take_while(|&len| len < largest);
    let mut any_shared = false;
    for len in smaller.chain([largest]) {
        let Row { times: [upload, compute, download], shared, peak } = measure(&platform, len)?;
        let rate = |vectors: usize, time: Duration| {
            format!("{:.2}", (vectors * len * size_of::<f16>()) as f64 / time.as_secs_f64() / 1e9)
        };
        let upload_rate = if shared { "shared".into() } else { rate(2, upload) };
        writeln!(
            out,
            "| {} | {upload:.1?} | {upload_rate} | {compute:.1?} | {} | {download:.1?} | {} | {} |",
            count(len),
            rate(3, compute),
            rate(1, download),
            indicatif::BinaryBytes(peak)
        )?;
        any_shared |= shared;
    }

    writeln!(
        out,
        "\nAn upload moves two vectors, the sum reads two and writes one, and a download"
    )?;
    writeln!(out, "copies one into new memory. Every result was checked.")?;
    if any_shared {
        writeln!(
            out,
            "`shared`: the device uses the host's memory in place, so nothing is copied."
        )?;
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    let failure =
        run(Args::parse(), &mut io::stdout()).inspect_err(|error| eprintln!("error: {error:#}"));
    u8::from(failure.is_err()).into()
}
