//! The time to compile a wide program: many small MLPs that read one input.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use zmlc::{PlatformKind, PlatformOptions, nn::Linear, prelude::*};

use crate::protocol::{self, number};

const BATCH: usize = 8;
const NARROW: usize = 16;
const WIDE: usize = 32;

#[derive(Module)]
struct Ensemble {
    members: Vec<Mlp>,
}

#[derive(Module)]
struct Mlp {
    up: Linear,
    down: Linear,
}

impl Ensemble {
    fn forward(&self, x: Tensor) -> Tensor {
        let member = |mlp: &Mlp| mlp.down.forward(mlp.up.forward(x).relu()).relu();
        self.members.iter().map(member).reduce(|sum, y| sum + y).unwrap_or(x)
    }
}

fn filled(shape: Shape, value: usize) -> Result<Array> {
    let values = vec![value as f32; shape.len()];
    Ok(Array::new(shape, &values)?)
}

/// For an input of ones, member `n` gives `NARROW * WIDE + n` everywhere, so the sum is exact.
fn weights(count: usize) -> Result<Weights> {
    let mut arrays = Vec::new();
    for n in 0..count {
        for (name, shape, value) in [
            ("up.weight", shape![WIDE, NARROW; f32], 1),
            ("up.bias", shape![WIDE; f32], 0),
            ("down.weight", shape![NARROW, WIDE; f32], 1),
            ("down.bias", shape![NARROW; f32], n),
        ] {
            arrays.push((format!("members.{n}.{name}"), filled(shape, value)?));
        }
    }
    Ok(Weights::from_arrays(arrays))
}

/// Times the way from tracing to a loaded executable, without the compile cache.
pub fn serve() -> Result<()> {
    let platform = Platform::new(&PlatformOptions::default().kind(PlatformKind::Cpu).cache(false))?;
    let input = filled(shape![b = BATCH, d = NARROW; f32], 1)?;
    protocol::serve(|case, args| {
        let ("compile", [count]) = (case, args) else { bail!("unknown case {case}") };
        let count = number(count)?;
        let weights = weights(count)?;
        let model = Ensemble::from_weights(&weights)?;

        let start = Instant::now();
        let program = trace(&model, Ensemble::forward, input.shape().clone())?;
        let executable = program.compile(&platform)?;
        let seconds = start.elapsed().as_secs_f64();

        let sums = executable.bind(&platform.upload(&weights)?)?.call(&input)?.to_vec::<f32>()?;
        let expected = (0..count).map(|n| NARROW * WIDE + n).sum::<usize>() as f32;
        ensure!(sums == [expected; BATCH * NARROW], "{count} MLPs gave {sums:?}, not {expected}");
        Ok(json!({ "seconds": seconds }))
    })
}
