//! Panels of bf16.
//!
//! A processor that multiplies pairs of bf16 has each pair in the place of one f32, in the panel and in the input
//! alike, so that the loops need only another instruction. Any other has plain lines of bf16, and widens them as it goes.

use half::bf16;

use crate::{
    output::Slot,
    simd::{Simd, vectorized},
};

/// How a panel's lines are stored.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lines {
    Wide,
    /// Two terms of the sum share a line. So they do a value of the input.
    Paired,
    Narrow,
}

impl Lines {
    pub fn new<S: Simd>(s: S, is_bf16: bool) -> Lines {
        match (is_bf16, s.multiplies_pairs()) {
            (false, _) => Lines::Wide,
            (true, true) => Lines::Paired,
            (true, false) => Lines::Narrow,
        }
    }

    /// The lines that hold so many terms, and the values of the input.
    pub fn count(self, terms: usize) -> usize {
        if self == Lines::Paired { terms / 2 } else { terms }
    }

    /// Rounds an even number of lines of f32, which lie `stride` apart, into half the room.
    pub fn narrow(self, lines: &[f32], stride: usize, out: &mut [f32]) {
        let out: &mut [bf16] = bytemuck::cast_slice_mut(out);
        for (two, out) in lines.chunks(2 * stride).zip(out.chunks_mut(2 * stride)) {
            for (line, values) in two.chunks(stride).enumerate() {
                let (first, step) =
                    if self == Lines::Paired { (line, 2) } else { (line * stride, 1) };
                let places = out[first..].iter_mut().step_by(step);
                places.zip(values).for_each(|(to, &value)| *to = bf16::from_f32(value));
            }
        }
    }
}

/// Rounds an even number of values to pairs.
pub(crate) fn pair_up<S: Simd>(s: S, values: &[f32], pairs: &mut [f32]) {
    vectorized!(s, write_pairs(s, values, pairs))
}

#[inline(always)]
pub(crate) fn write_pairs<S: Simd, T: Slot>(s: S, values: &[f32], pairs: &mut [T]) {
    if !s.multiplies_pairs() {
        for (two, pair) in values.as_chunks::<2>().0.iter().zip(pairs) {
            *pair = T::of(bytemuck::cast(two.map(bf16::from_f32)));
        }
        return;
    }
    let (whole, out) = (values.chunks_exact(2 * S::LANES), pairs.chunks_exact_mut(S::LANES));
    let rest = whole.remainder();
    for (two, out) in whole.zip(out) {
        s.write(out, s.round_to_pairs(s.read(two), s.read(&two[S::LANES..])));
    }
    if !rest.is_empty() {
        let (first, second) = rest.split_at(rest.len().min(S::LANES));
        let out = &mut pairs[(values.len() - rest.len()) / 2..values.len() / 2];
        s.write(out, s.round_to_pairs(s.read(first), s.read(second)));
    }
}
