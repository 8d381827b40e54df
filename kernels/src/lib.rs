//! SIMD kernels over slices, and the threads that run them. Start at [`Cpu`].
//!
//! This crate serves `zmlc-runtime`, through which programs get the kernels. Its own interface is
//! not public API: it may change in any release.

#![allow(unsafe_code)]
// Counted loops over small arrays unroll into registers, and keep the intrinsics inlined.
#![allow(clippy::needless_range_loop)]

mod activation;
mod attention;
mod blocks;
mod conv;
mod cpu;
mod dot;
mod finish;
mod floats;
mod gather;
mod integer;
mod map;
mod matrix;
mod norm;
mod output;
mod pack;
mod panel;
mod pool;
mod prefetch;
mod product;
mod recurrent;
mod rope;
mod rows;
mod scratch;
mod simd;
mod slides;
mod stateful;
mod suppress;
#[cfg(test)]
mod tests;
mod trees;

pub use attention::{Attention, Caches, Causal, Mask, Scoring, Sequences};
pub use blocks::Blocks;
pub use conv::{FloatWindow, Image, Stage};
pub use cpu::{Cpu, Isa};
pub use finish::Finish;
pub use floats::Floats;
pub use integer::{IntegerBranch, IntegerInput, Quantize, Rescale, Scaling, Step, Tail};
pub use map::Elements;
pub use matrix::Matrix;
pub use norm::Norm;
pub use output::{Out, OutBytes};
pub use pool::rehearsal::{Rehearsed, rehearse};
pub use product::{Affine, Branch};
pub use recurrent::Recurrence;
pub use rows::{Ids, LookUp};
pub use stateful::Slots;
pub use suppress::largest;
pub use trees::Trees;
pub use zmlc_kernel_abi::{
    Activation, AttentionLayout, Encoding, Float, RopeLayout, StepLayout, WriteLayout,
};

/// Whether this build has the kernels of [`Isa::Portable`]. Without them, a [`Cpu`] of that set panics.
pub const HAS_PORTABLE: bool = cfg!(any(test, feature = "portable"));

/// An operand does not have the size or the alignment that the others imply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("its {0} does not fit the other operands")]
pub struct Misfit(pub &'static str);

fn fits(condition: bool, operand: &'static str) -> Result<(), Misfit> {
    if condition { Ok(()) } else { Err(Misfit(operand)) }
}

/// The product of `sizes`, or a size that no slice has.
fn volume<const N: usize>(sizes: [usize; N]) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

/// The length of a slice that holds a strided array whose items are runs of `run` values.
fn reach<const N: usize>(sizes: [usize; N], strides: [usize; N], run: usize) -> usize {
    if sizes.contains(&0) {
        return 0;
    }
    let spans = sizes.into_iter().zip(strides).map(|(size, stride)| volume([size - 1, stride]));
    spans.fold(run, usize::saturating_add)
}
