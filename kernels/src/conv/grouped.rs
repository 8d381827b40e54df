//! Convolutions whose groups are narrower than a vector. The lanes are the outputs of several groups, and a
//! permutation brings each its own group's input.

use zmlc_kernel_abi::{Filter, PACKED_CHANNELS};

use super::channelwise::{Channelwise, Pixels};
use crate::{
    finish,
    simd::{Integers, WIDEST, vectorized},
};

/// Computes some pixels of a job with a filter of [`Method::Grouped`](zmlc_kernel_abi::Method::Grouped).
///
/// # Safety
/// Every tap of every pixel must lie in the input and the weights, and the pixels in the output, where nothing else
/// may use them meanwhile.
pub(super) unsafe fn mix<S: Integers>(
    s: S,
    job: &Channelwise<'_>,
    pixels: &Pixels<'_>,
    filter: (&Filter, &[f32]),
) {
    const TALL: usize = 6;
    let Filter { sizes: [outputs, inputs, ..], groups, .. } = *filter.0;
    let firsts: [i32; WIDEST] =
        std::array::from_fn(|lane| (lane / (outputs / groups) * inputs) as i32);
    // SAFETY: the caller's promise, for pixels that there are.
    vectorized!(s, unsafe {
        let firsts = s.load_i32(firsts.as_ptr());
        for pixel in (0..pixels.count).step_by(if pixels.count < TALL { 1 } else { TALL }) {
            match pixels.count.checked_sub(TALL) {
                // The last tile moves back, and makes some values again.
                Some(last) => tile::<S, TALL>(s, job, (pixels, pixel.min(last)), filter, firsts),
                None => tile::<S, 1>(s, job, (pixels, pixel), filter, firsts),
            }
        }
    })
}

/// All channels of `P` pixels. `firsts` has each lane's first input, counted from that of lane 0.
///
/// # Safety
/// As for [`mix`], and the tile must lie within the pixels.
#[inline(always)]
unsafe fn tile<S: Integers, const P: usize>(
    s: S,
    job: &Channelwise<'_>,
    (&Pixels { taps, first, steps, .. }, pixel): (&Pixels<'_>, usize),
    (&Filter { sizes: [outputs, inputs, ..], groups, .. }, weights): (&Filter, &[f32]),
    firsts: S::I,
) {
    let (pitch, (cheap, _)) = (outputs.next_multiple_of(PACKED_CHANNELS), job.finish.split());
    let advance = S::LANES / (outputs / groups) * inputs;
    for (vector, channel) in (0..outputs).step_by(S::LANES).enumerate() {
        let bias = if let Some(bias) = job.finish.bias { bias.read(s, channel) } else { s.zero() };
        let (mut sums, left) = ([bias; P], groups * inputs - vector * advance);
        // SAFETY: the caller's promise. A line of weights holds whole vectors, and no lane's input lies past the vector.
        unsafe {
            let input = job.input.as_ptr().wrapping_add(pixel * steps[0] + vector * advance);
            for &[from, line] in taps {
                let (mut values, mut indices) = ([s.zero(); P], firsts);
                for p in 0..P {
                    values[p] = s.load_some(input.add(from + p * steps[0]), left);
                }
                for input in 0..inputs {
                    let weight = s.load(weights.as_ptr().add(line + input * pitch + channel));
                    for p in 0..P {
                        sums[p] = s.fma(s.permute(values[p], indices), weight, sums[p]);
                    }
                    indices = s.add_i32(indices, s.splat_i32(1));
                }
            }
            for p in 0..P {
                let at = first + (pixel + p) * steps[1] + channel;
                finish::store(s, cheap, sums[p], job.out, [at, outputs - channel]);
            }
        }
    }
}
