//! The most f32 arithmetic that this processor can do: fused multiply-adds that stay in registers.

use std::{
    arch::x86_64::{
        _mm256_cvtss_f32, _mm256_fmadd_ps, _mm256_set1_ps, _mm512_cvtss_f32, _mm512_fmadd_ps,
        _mm512_set1_ps,
    },
    hint::black_box,
};

use anyhow::{Result, bail, ensure};
use serde_json::json;

use crate::protocol::{self, measure};

/// Independent sums: more than two units with a latency of five need, and few enough that they and
/// their operand fit in AVX2's 16 registers.
const SUMS: usize = 12;

/// Few enough that an f32 counts them exactly.
const STEPS: usize = 1 << 16;

/// Defines a loop in which sum `n` starts at `n` and gains 1 with each step.
macro_rules! fma_loop {
    ($name:ident, $features:literal, $splat:ident, $fma:ident, $first:ident) => {
        #[target_feature(enable = $features)]
        fn $name() -> [f32; SUMS] {
            // Whole vectors are hidden, both ways, or the compiler could work on one lane alone.
            let one = black_box($splat(1.0));
            let mut sums: [_; SUMS] = black_box(std::array::from_fn(|n| $splat(n as f32)));
            for _ in 0..STEPS {
                for sum in &mut sums {
                    *sum = $fma(one, one, *sum);
                }
            }
            black_box(sums).map(|sum| $first(sum))
        }
    };
}
fma_loop!(loop_256, "avx2,fma", _mm256_set1_ps, _mm256_fmadd_ps, _mm256_cvtss_f32);
fma_loop!(loop_512, "avx512f", _mm512_set1_ps, _mm512_fmadd_ps, _mm512_cvtss_f32);

/// Times are in seconds for each operation, of which a multiply-add is two in each lane.
pub fn serve(bits: usize, threads: usize) -> Result<()> {
    let run: unsafe fn() -> [f32; SUMS] = match bits {
        256 if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") => loop_256,
        512 if is_x86_feature_detected!("avx512f") => loop_512,
        _ => bail!("this processor has no multiply-add on vectors of {bits} bits"),
    };
    let expected: [f32; SUMS] = std::array::from_fn(|n| (n + STEPS) as f32);
    let rate = || {
        let seconds = measure(|| {
            // SAFETY: the processor has the loop's features.
            ensure!(unsafe { run() } == expected, "the loop gave wrong sums");
            Ok(())
        })?;
        anyhow::Ok((2 * (bits / 32) * SUMS * STEPS) as f64 / seconds)
    };
    protocol::serve(|case, _| {
        ensure!(case == "peak", "unknown case {case}");
        let total = std::thread::scope(|scope| {
            let loops: Vec<_> = (0..threads).map(|_| scope.spawn(rate)).collect();
            loops.into_iter().map(|it| it.join().expect("a loop panicked")).sum::<Result<f64>>()
        })?;
        Ok(json!({ "seconds": 1.0 / total }))
    })
}
