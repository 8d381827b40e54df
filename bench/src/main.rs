//! zmlc's side of the benchmarks. `run.py` starts it in a folder of inputs and names a case on each
//! line of stdin; it answers with the seconds that one call takes and the call's result.

#[path = "../../examples/mnist/model.rs"]
mod model;

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use model::Mnist;
use zmlc::prelude::*;

/// Equal to `WINDOW` in `jax_peer.py`.
const WINDOW: Duration = Duration::from_millis(250);

/// The mean over one window, reading the clock rarely enough that it does not count.
fn measure(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let (start, mut calls) = (Instant::now(), 0);
    while start.elapsed() < WINDOW {
        let batch = 1 + calls / 8;
        (0..batch).try_for_each(|_| work())?;
        calls += batch;
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(calls))
}

/// Times calls that wait for their result, on an input that is already on the device.
fn calls(executable: &Executable, input: &Buffer) -> Result<(f64, Vec<f64>)> {
    let result =
        executable.call(input)?.to_array()?.scalars().map(|value| value.to_f64()).collect();
    Ok((measure(|| Ok(executable.call(input).map(drop)?))?, result))
}

/// Times tracing and lowering a chain of about `count` ops.
fn tracing(count: usize) -> Result<(f64, Vec<f64>)> {
    let chain = |x: Tensor| (0..count / 5).fold(x, |y, i| (y * i + x).tanh());
    Ok((
        measure(|| Ok(trace_fn(chain, shape![b = 8, d = 64; f32])?.stablehlo().map(drop)?))?,
        Vec::new(),
    ))
}

/// Times opening and uploading a checkpoint, and samples the process's private memory meanwhile.
fn load(index: &str) -> Result<()> {
    let private_bytes = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let kilobytes = status.split_once("RssAnon:")?.1.split_whitespace().next()?;
        Some(1024 * kilobytes.parse::<u64>().ok()?)
    };
    let platform = Platform::cpu()?;
    std::thread::scope(|scope| {
        let loading = scope.spawn(|| {
            let start = Instant::now();
            anyhow::Ok((platform.upload(&Weights::open(index)?)?, start.elapsed().as_secs_f64()))
        });
        let mut peak = None;
        while !loading.is_finished() {
            std::thread::sleep(Duration::from_millis(2));
            peak = peak.max(private_bytes());
        }
        let (params, seconds) = loading.join().expect("loading panicked")?;
        let peak = peak.max(private_bytes());
        let last = |(_, buffer): (&str, &Buffer)| Ok(buffer.to_vec::<f32>()?.pop());
        let result: Vec<_> = params.iter().map(last).collect::<Result<_>>()?;
        println!(
            "{}",
            serde_json::json!({ "seconds": seconds, "result": result, "private_bytes": peak })
        );
        Ok(())
    })
}

fn main() -> Result<()> {
    if let [_, flag, index] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == "--load"
    {
        return load(index);
    }
    let (weights, inputs) =
        (Weights::open("weights.safetensors")?, Weights::open("inputs.safetensors")?);
    let model = Mnist::from_weights(&weights)?;
    Artifact::builder()
        .entry("tiny", &trace_fn(|x| x + 1, shape![4; f32])?)
        .entry("one", &trace(&model, Mnist::forward, shape![h = 28, w = 28; u8])?)
        .entry("batch", &trace(&model, Mnist::forward, shape![b = 1000, h = 28, w = 28; u8])?)
        .weights(&weights)
        .write("bench.zmlc")?;

    let platform = Platform::cpu()?;
    let loaded = Artifact::open("bench.zmlc")?.load(&platform);
    for line in std::io::stdin().lines() {
        let (seconds, result) = match line?.as_str() {
            case @ ("tiny" | "one" | "batch") => {
                calls(&loaded.entry(case)?, &platform.upload(&inputs.read(case)?)?)?
            }
            "trace_small" => tracing(1_000)?,
            "trace_large" => tracing(10_000)?,
            other => bail!("unknown case {other}"),
        };
        println!("{}", serde_json::json!({ "seconds": seconds, "result": result }));
    }
    Ok(())
}
