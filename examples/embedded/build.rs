//! Traces a model and compiles it into `OUT_DIR`, where the program finds it.

use std::{env, error::Error, f64::consts::TAU, path::PathBuf};

use zmlc_compiler::prelude::*;
use zmlc_runtime::{PlatformKind, plugins};

const SAMPLES: usize = 256;
const TONES: usize = 64;

/// Finds the strongest tone in a signal. Its weights are a cosine and a sine for each tone.
#[derive(Module)]
struct ToneFinder {
    cosines: nn::Linear,
    sines: nn::Linear,
}

impl ToneFinder {
    fn forward(&self, signal: Tensor) -> Tensor {
        let [real, imaginary] = [&self.cosines, &self.sines].map(|waves| waves.forward(signal));
        (real * real + imaginary * imaginary).argmax(-1).convert(DType::I32)
    }
}

fn waves(wave: fn(f64) -> f64) -> Result<Array, Box<dyn Error>> {
    let angle = |at: usize| TAU * (at / SAMPLES * (at % SAMPLES)) as f64 / SAMPLES as f64;
    Ok(Array::from_scalars(shape![TONES, SAMPLES; f32], (0..TONES * SAMPLES).map(angle).map(wave))?)
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=ZMLC_CPU_PLUGIN");
    // Rust's linker for this target can merge the functions that have the same code.
    if env::var("TARGET")? == "x86_64-unknown-linux-gnu" {
        println!("cargo::rustc-link-arg-bins=-Wl,--icf=all,-O2");
    }
    if plugins::locate(PlatformKind::Cpu).is_err() {
        plugins::Installer::new(PlatformKind::Cpu).install(|_| {})?;
    }
    let weights = Weights::from_arrays([
        ("cosines.weight", waves(f64::cos)?),
        ("sines.weight", waves(f64::sin)?),
    ]);
    let model = ToneFinder::from_weights(&weights)?;
    let program = trace(&model, ToneFinder::forward, shape![t = SAMPLES; f32])?;
    let path = PathBuf::from(env::var("OUT_DIR")?).join("model.zmlc");
    Artifact::builder().entry("strongest_tone", &program).weights(&weights).write(path)?;
    Ok(())
}
