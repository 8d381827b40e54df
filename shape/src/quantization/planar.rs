//! One order for the bytes of every format's block, in which a vector of rows is unpacked with shifts alone.
//!
//! A block has its f16 scales, then its small scales as GGML packs them, then each run of 32 codes.
//! A run of 8-bit codes is its bytes. Any other has 16 bytes with the low four bits of codes `i` and
//! `i + 16` in the halves of byte `i`, then a word for each further bit. Byte `j` of those words,
//! taken in turn from their lowest bits, holds the further bits of codes `j`, `j + 4` and so on.

use super::{Quantization, decode, formats::Format};

/// The parts of a format's block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Planes {
    /// The number of f16 scales.
    pub halves: usize,
    /// The bytes of small scales.
    pub scales: usize,
    /// The bits in a code.
    pub bits: usize,
    /// What a code stands for.
    pub steps: Steps,
}

/// How a block's scales make values of its codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Steps {
    /// The one f16 is the step, and codes count from their middle. Those of 8 bits are signed.
    One,
    /// The first f16 is the step, and the second is added.
    Shifted,
    /// Each 16 codes count from their middle, in steps of the f16 times a signed byte.
    Halved,
    /// Each run has a step, and a minimum that is subtracted. Each is its own f16 times a small number.
    ///
    /// For both, and for each four runs, these fields together give a word that has their numbers as its bytes.
    WithMinima([[&'static [Field]; 2]; 2]),
}

/// `byte >> shift & mask`, for each byte of one word of the small scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Field {
    pub word: usize,
    pub shift: usize,
    pub mask: u8,
}

impl Quantization {
    /// `None` unless the format can be [interleaved](Self::interleave).
    #[doc(hidden)]
    pub const fn planes(self) -> Option<Planes> {
        let planes = self.format().planes;
        if matches!(planes.steps, Steps::Shifted) { None } else { Some(planes) }
    }
}

impl Planes {
    /// The bytes before the codes.
    pub const fn header(self) -> usize {
        2 * self.halves + self.scales
    }

    /// Whether GGML's block is in this order already.
    const fn is_ggmls(self) -> bool {
        self.scales == 0 && self.bits.is_multiple_of(4)
    }

    /// The word and the bit at which the further bits of codes `4 * four` to `4 * four + 3` start in each byte.
    pub const fn further(self, four: usize) -> (usize, usize) {
        let at = four * (self.bits - 4);
        (4 + at / 8, at % 8)
    }
}

/// `room` has the block's size.
pub(super) fn from_ggml<'a>(format: &Format, block: &'a [u8], room: &'a mut [u8]) -> &'a [u8] {
    let planes = format.planes;
    if planes.is_ggmls() {
        return block;
    }
    let (header, runs) = room.split_at_mut(planes.header());
    let (halves, scales) = header.split_at_mut(2 * planes.halves);
    for (part, start) in [halves, scales].into_iter().zip(format.starts) {
        part.copy_from_slice(&block[start..][..part.len()]);
    }
    for (index, run) in runs.chunks_exact_mut(4 * planes.bits).enumerate() {
        let (codes, mut words) = ((format.codes)(block, index), [0u32; 6]);
        for (four, codes) in codes.as_chunks().0.iter().enumerate() {
            let (codes, (word, bit)) = (u32::from_le_bytes(*codes), planes.further(four));
            words[four % 4] |= (codes & 0x0f0f_0f0f) << (four / 4 * 4);
            words[word] |= (codes >> 4 & 0x0303_0303) << bit;
        }
        run.as_chunks_mut().0.iter_mut().zip(words).for_each(|(to, word)| *to = word.to_le_bytes());
    }
    room
}

pub(super) fn decode(format: &Format, block: &[u8], out: &mut [f32]) {
    let planes = format.planes;
    if planes.is_ggmls() {
        return decode::block(format, block, out);
    }
    let (header, runs) = block.split_at(planes.header());
    let (halves, scales) = header.split_at(2 * planes.halves);
    let mask = (1 << (planes.bits - 4)) - 1;
    for (index, (run, out)) in
        runs.chunks_exact(4 * planes.bits).zip(out.chunks_mut(32)).enumerate()
    {
        let codes = std::array::from_fn(|i| {
            let (word, bit) = planes.further(i / 4);
            let further = run.get(4 * word + i % 4).map_or(0, |bits| bits >> bit & mask);
            run[i % 16] >> (i / 16 * 4) & 15 | further << 4
        });
        decode::scaled(planes, [halves, scales], index, codes, out);
    }
}
