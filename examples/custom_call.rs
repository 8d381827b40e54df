//! Converts RGB pixels to grey in a stateful Rust callback, from inside a compiled program.
//!
//! `--export FILE.zmlc` also writes the program as an artifact, and `--load FILE.zmlc` runs that instead of tracing.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use clap::Parser;
use zmlc::{
    custom::{CustomOp, In, OpError, Out},
    prelude::*,
};

const PIXELS: usize = 12;

/// The op's state: how many pixels it has converted.
#[derive(Default)]
struct Grey {
    converted: AtomicUsize,
}

impl CustomOp for Grey {
    const NAME: &'static str = "example.grey";
    type Inputs<'a> = In<'a, u8>;
    type Outputs<'a> = Out<'a, u8>;
    /// The weights of red, green and blue, in thousandths.
    type Attributes = [u32; 3];

    fn cpu(
        &self,
        rgb: In<'_, u8>,
        mut grey: Out<'_, u8>,
        weights: [u32; 3],
    ) -> Result<(), OpError> {
        if rgb.len() != 3 * grey.len() {
            return Err(format!("{:?} bytes are not {:?} pixels", rgb.dims(), grey.dims()).into());
        }
        for (grey, pixel) in grey.iter_mut().zip(rgb.chunks_exact(3)) {
            let sum: u32 = pixel
                .iter()
                .zip(weights)
                .map(|(&channel, weight)| u32::from(channel) * weight)
                .sum();
            *grey = u8::try_from(sum / 1000)?;
        }
        self.converted.fetch_add(grey.len(), Ordering::Relaxed);
        Ok(())
    }
}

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
    zmlc::ensure_plugin(zmlc::PlatformKind::Cpu)?;
    // The op has no GPU body.
    let platform = Platform::cpu()?;
    let executable = if let Some(path) = load {
        Artifact::open(path)?.load(&platform).entry("grey")?
    } else {
        let program = trace_fn(to_grey, shape![pixel = PIXELS, rgb = 3; u8])?;
        if let Some(path) = export {
            Artifact::builder().entry("grey", &program).write(path)?;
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
