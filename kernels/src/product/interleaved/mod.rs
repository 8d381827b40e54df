//! Inner loops for interleaved blocks.
//!
//! The lanes of a vector are rows, so nothing is ever summed across lanes. The activations are
//! rounded to bytes, and each run of 32 is multiplied in integers.

mod format;
mod fp8;
mod tiles;
mod unpacked;

use std::mem::MaybeUninit;

use bytemuck::Zeroable;

use crate::{
    Encoding,
    matrix::{GROUP, RUN},
    simd::{Integers, Rounded, Simd, vectorized},
};

/// Whole groups of rows, and tokens of `runs` runs each.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub weights: &'a [u8],
    pub x: &'a [Rounded],
    pub runs: usize,
}

/// Whether products with this encoding read the sums that [`Rounded::sum_up`] adds.
pub(crate) fn needs_sums(encoding: Encoding) -> bool {
    !matches!(encoding, Encoding::Q4 | Encoding::Q8)
}

#[inline(always)]
pub(crate) fn round<S: Simd>(s: S, values: &[f32], out: &mut [Rounded]) {
    for (run, out) in values.as_chunks::<RUN>().0.iter().zip(out) {
        *out = s.round(run);
    }
}

/// Fills `out[token * stride + row]`.
#[inline(always)]
pub(crate) fn multiply<S: Integers>(
    s: S,
    encoding: Encoding,
    operands: Operands<'_>,
    out: (&mut [MaybeUninit<f32>], usize),
) {
    match encoding {
        Encoding::Q4 => tiles::multiply::<S, false>(s, operands, out),
        Encoding::Q8 => tiles::multiply::<S, true>(s, operands, out),
        _ => unpacked::multiply(s, crate::matrix::blocks(encoding), operands, out),
    }
}

/// The most columns that [`small`] takes.
pub(crate) const SMALL: usize = 8 * RUN;

/// Rounds one short token and multiplies it by Q8_0 or else Q4_0 blocks, with no scratch memory and no further call.
#[inline(always)]
pub(crate) fn small<S: Integers>(
    s: S,
    (weights, q8): (&[u8], bool),
    x: &[f32],
    out: &mut [MaybeUninit<f32>],
) {
    #[inline(always)]
    fn of<S: Integers, const Q8: bool>(
        s: S,
        weights: &[u8],
        x: &[f32],
        out: &mut [MaybeUninit<f32>],
    ) {
        vectorized!(s, {
            let rounded = &mut [Rounded::zeroed(); SMALL / RUN][..x.len() / RUN];
            round(s, x, rounded);
            tiles::single::<S, Q8>(s, weights, rounded, out);
        })
    }
    debug_assert!(out.len().is_multiple_of(GROUP));
    match q8 {
        true => of::<S, true>(s, weights, x, out),
        false => of::<S, false>(s, weights, x, out),
    }
}
