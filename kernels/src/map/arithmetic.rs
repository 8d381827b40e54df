//! Each instruction's loop over a tile.
//!
//! # Safety
//! In every unsafe function here, each [`Rows`] must cover `sides`, and nothing else may use `to` meanwhile.

#![allow(clippy::missing_safety_doc)]

use std::f32::consts::E;

use zmlc_kernel_abi::{BinaryInstruction, Fold, UnaryInstruction};

use crate::{
    Activation,
    activation::{abs, activate, clamp, tanh},
    simd::{Integers, Simd, WIDEST, vectorized},
};

/// Evenly spaced runs of neighbours.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Rows {
    pub start: *mut f32,
    pub stride: isize,
    /// 1, or 0 if a row is one value, which fills just one vector.
    pub step: usize,
}

impl Rows {
    pub const NOWHERE: Rows = Rows { start: std::ptr::null_mut(), stride: 0, step: 1 };

    /// What changes nothing as this operand of [`affine`].
    #[inline(always)]
    pub fn neutral(slot: usize) -> Rows {
        static ALL: [[f32; WIDEST]; 4] = [[0.0; _], [0.0; _], [1.0; _], [-0.0; _]];
        Rows { start: ALL[slot].as_ptr().cast_mut(), stride: 0, step: 0 }
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> *mut f32 {
        self.start.wrapping_offset(self.stride * row as isize)
    }
}

/// Fills `$to` with a function of the vectors of some rows.
macro_rules! each {
    ($s:ident, $from:expr, $to:expr, $sides:expr, |$vectors:pat_param| $value:expr) => {
        // SAFETY: the caller's promise.
        vectorized!($s, unsafe {
            sweep(
                $s,
                $from,
                $to,
                $sides,
                #[inline(always)]
                |$vectors| $value,
            )
        })
    };
}

#[inline(always)]
unsafe fn sweep<S: Simd, const N: usize>(
    s: S,
    from: [Rows; N],
    to: Rows,
    [rows, columns]: [usize; 2],
    function: impl Fn([S::F; N]) -> S::F,
) {
    let whole = columns / S::LANES * S::LANES;
    for row in 0..rows {
        let mut vectors = [s.zero(); N];
        // SAFETY: the caller's promise.
        unsafe {
            let mut at = 0;
            while at < whole {
                for n in 0..N {
                    vectors[n] = s.load(from[n].row(row).add(at * from[n].step));
                }
                s.store(to.row(row).add(at), function(vectors));
                at += S::LANES;
            }
            if whole < columns {
                for n in 0..N {
                    vectors[n] =
                        s.load_first(from[n].row(row).add(whole * from[n].step), columns - whole);
                }
                s.store_first(to.row(row).add(whole), columns - whole, function(vectors));
            }
        }
    }
}

pub(super) unsafe fn fill<S: Simd>(s: S, value: f32, to: Rows, sides: [usize; 2]) {
    each!(s, [], to, sides, |[]| s.splat(value));
}

pub(super) unsafe fn copy<S: Simd>(s: S, from: Rows, to: Rows, sides: [usize; 2]) {
    each!(s, [from], to, sides, |[x]| x);
}

pub(super) unsafe fn unary<S: Integers>(
    s: S,
    function: UnaryInstruction,
    from: Rows,
    to: Rows,
    sides: [usize; 2],
) {
    use UnaryInstruction as U;
    match function {
        U::Abs => each!(s, [from], to, sides, |[x]| abs(s, x)),
        U::Sqrt => each!(s, [from], to, sides, |[x]| s.sqrt(x)),
        U::Exp => each!(s, [from], to, sides, |[x]| exp(s, x)),
        U::Tanh => each!(s, [from], to, sides, |[x]| tanh(s, x)),
        U::Round => each!(s, [from], to, sides, |[x]| s.round_ties_even(x)),
        U::Floor => each!(s, [from], to, sides, |[x]| {
            let nearest = s.round_ties_even(x);
            s.if_less(x, nearest, s.sub(nearest, s.splat(1.0)), nearest)
        }),
        U::Activation(Activation::Clamp(low, high)) => {
            each!(s, [from], to, sides, |[x]| clamp(s, x, [low, high].map(f32::from_bits)))
        }
        U::Activation(other) => each!(s, [from], to, sides, |[x]| activate(s, other, x)),
    }
}

pub(super) unsafe fn binary<S: Integers>(
    s: S,
    function: BinaryInstruction,
    from: [Rows; 2],
    to: Rows,
    sides: [usize; 2],
) {
    use BinaryInstruction as B;
    match function {
        B::Add => each!(s, from, to, sides, |[a, b]| s.add(a, b)),
        B::Subtract => each!(s, from, to, sides, |[a, b]| s.sub(a, b)),
        B::Multiply => each!(s, from, to, sides, |[a, b]| s.mul(a, b)),
        B::Divide => each!(s, from, to, sides, |[a, b]| s.div(a, b)),
        B::Maximum => each!(s, from, to, sides, |[a, b]| s.greatest(a, b)),
        B::Minimum => each!(s, from, to, sides, |[a, b]| s.or(s.min(a, b), s.min(b, a))),
        B::Quantize(low, high) => each!(s, from, to, sides, |[a, b]| {
            let steps = clamp(s, s.add(s.round_ties_even(a), b), [low.into(), high.into()]);
            s.if_less(steps, s.splat(f32::INFINITY), steps, s.zero())
        }),
        B::Less => each!(s, from, to, sides, |[a, b]| s.if_less(a, b, s.splat(1.0), s.zero())),
        B::LessOrEqual => each!(s, from, to, sides, |[a, b]| at_most(s, a, b)),
        B::Equal => each!(s, from, to, sides, |[a, b]| s.if_less(a, b, s.zero(), at_most(s, a, b))),
    }
}

#[inline(always)]
pub(super) unsafe fn affine<S: Simd>(
    s: S,
    (from, limits): ([Rows; 4], Option<[f32; 2]>),
    to: Rows,
    sides: [usize; 2],
) {
    let limits = limits.unwrap_or([f32::NEG_INFINITY, f32::INFINITY]);
    each!(s, from, to, sides, |[x, a, b, c]| clamp(s, s.add(s.mul(s.sub(x, a), b), c), limits))
}

pub(super) unsafe fn select<S: Simd>(s: S, from: [Rows; 3], to: Rows, sides: [usize; 2]) {
    each!(s, from, to, sides, |[holds, yes, no]| s.if_less(s.zero(), holds, yes, no))
}

pub(super) fn identity(fold: Fold) -> f32 {
    match fold {
        Fold::Sum => 0.0,
        Fold::Max => f32::NEG_INFINITY,
        Fold::Min => f32::INFINITY,
    }
}

#[inline(always)]
pub(super) fn fold_two(fold: Fold, a: f32, b: f32) -> f32 {
    match fold {
        Fold::Sum => a + b,
        Fold::Max if a > b => a,
        Fold::Min if a < b => a,
        _ if a.is_nan() => a,
        _ => b,
    }
}

pub(super) unsafe fn accumulate<S: Integers>(
    s: S,
    fold: Fold,
    from: Rows,
    to: Rows,
    sides: [usize; 2],
) {
    let function = match fold {
        Fold::Sum => BinaryInstruction::Add,
        Fold::Max => BinaryInstruction::Maximum,
        Fold::Min => BinaryInstruction::Minimum,
    };
    // SAFETY: the caller's promise.
    unsafe { binary(s, function, [to, from], to, sides) };
}

/// Folds a tile into its first row, its first column or both, a half at a time.
pub(super) unsafe fn collapse<S: Integers>(
    s: S,
    fold: Fold,
    to: Rows,
    mut sides: [usize; 2],
    folds: [bool; 2],
) {
    for side in (0..2).filter(|&side| folds[side]) {
        while sides[side] > 1 {
            let (kept, mut moved) = (sides[side].div_ceil(2), sides);
            (moved[side], sides[side]) = (sides[side] - kept, kept);
            let start = if side == 0 { to.row(kept) } else { to.start.wrapping_add(kept) };
            // SAFETY: the caller's promise, for the two halves.
            unsafe { accumulate(s, fold, Rows { start, ..to }, to, moved) };
        }
    }
}

/// Up to both ends of an f32's range, where [`Simd::exp`] stops a little short.
#[inline(always)]
fn exp<S: Simd>(s: S, x: S::F) -> S::F {
    let far = |above: f32, near: f32, below: f32| {
        let rest = s.if_less(x, s.splat(-64.0), s.splat(below), s.splat(near));
        s.if_less(s.splat(64.0), x, s.splat(above), rest)
    };
    s.mul(s.exp(s.add(x, far(-1.0, 0.0, 1.0))), far(E, 1.0, 1.0 / E))
}

#[inline(always)]
fn at_most<S: Simd>(s: S, a: S::F, b: S::F) -> S::F {
    let (one, greatest) = (s.splat(1.0), s.greatest(a, b));
    let is_number = s.if_less(s.zero(), greatest, one, s.if_less(greatest, one, one, s.zero()));
    s.if_less(b, a, s.zero(), is_number)
}
