//! Converts RGB pixels to grey in a stateful Rust callback, from inside a compiled program.
//! On an NVIDIA GPU the callback launches a kernel of its own. ROCm and TPU refuse the op by name.
//!
//! `--export FILE.zmlc` also writes the program as an artifact, and `--load FILE.zmlc` runs that instead of tracing.

#[allow(unsafe_code)]
mod cuda;
mod grey;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

use clap::Parser;
use zmlc::{PlatformKind, prelude::*};

use self::grey::Grey;

const PIXELS: usize = 12;

fn to_grey(rgb: Tensor) -> Tensor {
    Grey::apply(rgb.print("input"), shape![pixel = rgb.dim("pixel"); u8], &[299, 587, 114])
}

#[derive(Parser)]
struct Args {
    /// Write the program as an artifact
    #[arg(long, value_name = "FILE.zmlc")]
    export: Option<PathBuf>,
    /// Run an artifact instead of tracing
    #[arg(long, value_name = "FILE.zmlc", conflicts_with = "export")]
    load: Option<PathBuf>,
}

fn main() -> anyhow::Result<()> {
    let Args { export, load } = Args::parse();
    let platform = Platform::auto().or_else(|_| {
        zmlc::ensure_plugin(PlatformKind::Cpu)?;
        anyhow::Ok(Platform::auto()?)
    })?;
    let executable = if let Some(path) = load {
        Artifact::open(path)?.load(&platform).entry("grey")?
    } else {
        let program = trace_fn(to_grey, shape![pixel = PIXELS, rgb = 3; u8])?;
        if let Some(path) = export {
            let target = if platform.kind() == PlatformKind::Cpu { "cpu" } else { "portable" };
            Artifact::builder().entry("grey", &program).target(target)?.write(path)?;
        }
        program.compile(&platform)?
    };

    let state = Arc::new(Grey::default());
    let rgb = Array::new(shape![PIXELS, 3; u8], &[0xFFu8, 0xAA, 0x00].repeat(PIXELS))?;
    let grey = executable.bind_op(state.clone())?.call(rgb)?.to_array()?;
    println!("grey: {grey}");
    println!("pixels converted: {}", state.converted.load(Ordering::Relaxed));
    Ok(())
}
