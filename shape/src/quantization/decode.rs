//! Expands one block. The order of the float operations is GGML's, so the bits match.

use std::array::from_fn;

use super::{Codes, Planes, Steps, formats::Format, planar};
use crate::{bf16, f16};

/// One as a file stores it.
pub(super) fn block(format: &Format, block: &[u8], out: &mut [f32]) {
    let Some(stored) = &format.stored else { return planar::decode(format.planes, block, out) };
    let header = &mut [0; 20][..format.planes.header()];
    (stored.header)(block, header);
    for (index, out) in out.chunks_exact_mut(32).enumerate() {
        run(format.planes, header, index, (stored.codes)(block, index), out);
    }
}

/// The values of the codes of the run with this `index`, given the block's scales.
pub(super) fn run(planes: Planes, header: &[u8], index: usize, codes: [u8; 32], out: &mut [f32]) {
    let (halves, small) = header.split_at(2 * planes.halves);
    let half = |at: usize| f16::from_le_bytes([halves[2 * at], halves[2 * at + 1]]).to_f32();
    let word = |mask: u32| f32::from_bits(u32::from_le_bytes(from_fn(|at| small[at])) & mask);
    let numbers = match planes.codes {
        Codes::Unsigned => codes.map(f32::from),
        Codes::Centred => codes.map(|it| f32::from(it) - f32::from(1u8 << (planes.bits - 1))),
        Codes::Signed => codes.map(|it| it.cast_signed().into()),
        Codes::Table(table) => codes.map(|it| table[usize::from(it & 15)].into()),
        // An f16 with the same bits is 256 times too small.
        Codes::Fp8 => codes.map(|it| {
            f16::from_bits(u16::from(it & 128) << 8 | u16::from(it & 127) << 7).to_f32() * 256.0
        }),
    };
    for (side, (numbers, out)) in numbers.chunks(16).zip(out.chunks_exact_mut(16)).enumerate() {
        let own = if planes.is_halved() { 2 * index + side } else { index };
        let [step, minimum] = match planes.steps {
            Steps::One => [half(0), 0.0],
            Steps::Wide => [bf16::from_le_bytes([halves[0], halves[1]]).to_f32(), 0.0],
            Steps::Word => [word(!0), 0.0],
            Steps::Zeroed => [word(!255), word(!255) * f32::from(small[0])],
            Steps::Shifted => [half(0), -half(1)],
            Steps::Signed => [half(0) * f32::from(small[own].cast_signed()), 0.0],
            Steps::Nibbles => {
                [half(0) * f32::from(small[own] & 15), half(1) * f32::from(small[own] >> 4)]
            }
            Steps::WithMinima(sides) => [0, 1].map(|at| {
                let parts = sides[at][own / 4]
                    .iter()
                    .map(|it| small[4 * it.word + own % 4] >> it.shift & it.mask);
                half(at) * f32::from(parts.fold(0, |all, part| all | part))
            }),
        };
        out.iter_mut().zip(numbers).for_each(|(out, number)| *out = step * number - minimum);
    }
}
