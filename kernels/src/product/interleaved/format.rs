//! A block format as a type, so that its loops are unrolled, and the unpacking of its scales.

use zmlc_shape::{Field, Planes, Quantization, Steps};

use crate::{
    matrix::{GROUP, RUN},
    simd::Integers,
};

/// The most runs in a block.
pub(super) const RUNS: usize = 8;

pub(super) trait Format {
    const BLOCKS: Quantization;
    /// Whether each half of a run has a step of its own, with codes that count from their middle.
    const HALVED: bool = Self::PLANES.is_halved();

    const PLANES: Planes = Self::BLOCKS.planes();
    const RUNS: usize = Self::BLOCKS.block_len() / RUN;
    /// The bytes in one block of a group of rows.
    const SIZE: usize = GROUP * Self::BLOCKS.planar_size();

    /// For each run of a vector of rows, the step between codes, and what is added to `step * code`.
    /// If it is [halved](Self::HALVED), they are the two steps.
    ///
    /// # Safety
    /// A whole block must lie at the pointer, aligned for f16, and the vector within its group.
    #[inline(always)]
    unsafe fn scales<S: Integers>(
        s: S,
        block: *const u8,
        lane: usize,
        out: &mut [[S::F; 2]; RUNS],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match Self::PLANES.steps {
                Steps::WithMinima(sides) => {
                    steps_and_minima::<S, Self>(s, sides, (block, lane), out)
                }
                Steps::Signed => signed_scales::<S, Self>(s, block, lane, out),
                _ => {
                    let step = half(s, block, 0, lane);
                    out[0] = [step, s.mul(step, s.splat(-((1 << (Self::PLANES.bits - 1)) as f32)))];
                }
            }
        }
    }
}

/// One of the f16 scales.
///
/// # Safety
/// As for [`Format::scales`].
#[inline(always)]
unsafe fn half<S: Integers>(s: S, block: *const u8, index: usize, lane: usize) -> S::F {
    // SAFETY: the caller's promise.
    unsafe { s.load_f16(block.add(2 * (index * GROUP + lane)).cast()) }
}

/// One of the words after the f16 scales.
///
/// # Safety
/// As for [`Format::scales`], and a row's block must have that word.
#[inline(always)]
unsafe fn word<S: Integers, F: Format + ?Sized>(
    s: S,
    block: *const u8,
    index: usize,
    lane: usize,
) -> S::I {
    // SAFETY: the caller's promise.
    unsafe {
        s.load_i32(block.add(2 * GROUP * F::PLANES.halves + 4 * (index * GROUP + lane)).cast())
    }
}

macro_rules! formats {
    ($($name:ident)*) => {$(
        pub(super) struct $name;

        impl Format for $name {
            const BLOCKS: Quantization = Quantization::$name;
        }
    )*};
}
pub(super) use formats;

/// # Safety
/// As for [`Format::scales`].
#[inline(always)]
unsafe fn steps_and_minima<S: Integers, F: Format + ?Sized>(
    s: S,
    sides: [[&[Field]; 2]; 2],
    (block, lane): (*const u8, usize),
    out: &mut [[S::F; 2]; RUNS],
) {
    for side in 0..2 {
        // SAFETY: the caller's promise.
        let scale = unsafe { half(s, block, side, lane) };
        let scale = if side == 0 { scale } else { s.sub(s.zero(), scale) };
        for four in 0..2 {
            let mut bytes = s.splat_i32(0);
            for field in sides[side][four] {
                // SAFETY: the caller's promise, and a format's fields lie in its blocks.
                let word = unsafe { word::<S, F>(s, block, field.word, lane) };
                bytes = s
                    .or_i32(bytes, s.field(word, field.shift, i32::from_le_bytes([field.mask; 4])));
            }
            for at in 0..4 {
                out[4 * four + at][side] = s.mul(s.to_floats(s.field(bytes, 8 * at, 255)), scale);
            }
        }
    }
}

/// Four words hold sixteen steps.
///
/// # Safety
/// As for [`Format::scales`].
#[inline(always)]
unsafe fn signed_scales<S: Integers, F: Format + ?Sized>(
    s: S,
    block: *const u8,
    lane: usize,
    out: &mut [[S::F; 2]; RUNS],
) {
    // A byte at the top of a lane has its sign, and is 2^24 times too large.
    // SAFETY: the caller's promise.
    let scale = s.mul(unsafe { half(s, block, 0, lane) }, s.splat(1.0 / 16_777_216.0));
    for (index, steps) in out.as_flattened_mut().chunks_exact_mut(4).enumerate() {
        // SAFETY: the caller's promise.
        let bytes = unsafe { word::<S, F>(s, block, index, lane) };
        for at in 0..4 {
            let top = s.field(s.shift_left(bytes, 24 - 8 * at), 0, -1 << 24);
            steps[at] = s.mul(s.to_floats(top), scale);
        }
    }
}
