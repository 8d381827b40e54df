//! One order for the bytes of every format's block, in which a vector of rows is unpacked with shifts alone.
//!
//! A block has its f16 scales, then its small scales as GGML packs them, then each run of 32 codes.
//! A run of 8-bit codes is its bytes. Any other has 16 bytes with the low four bits of codes `i` and
//! `i + 16` in the halves of byte `i`, then a word for each further bit. Byte `j` of those words,
//! taken in turn from their lowest bits, holds the further bits of codes `j`, `j + 4` and so on.

use super::{Quantization, decode};

/// The parts of a format's block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Planes {
    /// The number of f16 scales.
    pub halves: usize,
    /// The bytes of small scales.
    pub scales: usize,
    /// The bits in a code.
    pub bits: usize,
}

impl Quantization {
    /// `None` unless the format can be [interleaved](Self::interleave).
    #[doc(hidden)]
    pub const fn planes(self) -> Option<Planes> {
        let (halves, scales, bits) = match self {
            Self::Q4_0 => (1, 0, 4),
            Self::Q5_0 => (1, 0, 5),
            Self::Q8_0 => (1, 0, 8),
            Self::Q4K => (2, 12, 4),
            Self::Q5K => (2, 12, 5),
            Self::Q6K => (1, 16, 6),
            Self::Q4_1 | Self::Q5_1 => return None,
        };
        Some(Planes { halves, scales, bits })
    }
}

impl Planes {
    /// The bytes before the codes.
    pub const fn header(self) -> usize {
        2 * self.halves + self.scales
    }

    /// The word and the bit at which the further bits of codes `4 * four` to `4 * four + 3` start in each byte.
    pub const fn further(self, four: usize) -> (usize, usize) {
        let at = four * (self.bits - 4);
        (4 + at / 8, at % 8)
    }
}

/// `room` has the block's size.
pub(super) fn from_ggml<'a>(
    format: Quantization,
    planes: Planes,
    block: &'a [u8],
    room: &'a mut [u8],
) -> &'a [u8] {
    let (header, runs) = room.split_at_mut(planes.header());
    match format {
        Quantization::Q4_0 | Quantization::Q8_0 => return block,
        Quantization::Q6K => {
            header[..2].copy_from_slice(&block[208..]);
            header[2..].copy_from_slice(&block[192..208]);
        }
        _ => header.copy_from_slice(&block[..header.len()]),
    }
    for (index, run) in runs.chunks_exact_mut(4 * planes.bits).enumerate() {
        let (codes, mut words) = (decode::codes(format, block, index), [0u32; 6]);
        for (four, codes) in codes.as_chunks().0.iter().enumerate() {
            let (codes, (word, bit)) = (u32::from_le_bytes(*codes), planes.further(four));
            words[four % 4] |= (codes & 0x0f0f_0f0f) << (four / 4 * 4);
            words[word] |= (codes >> 4 & 0x0303_0303) << bit;
        }
        run.as_chunks_mut().0.iter_mut().zip(words).for_each(|(to, word)| *to = word.to_le_bytes());
    }
    room
}

pub(super) fn decode(format: Quantization, planes: Planes, block: &[u8], out: &mut [f32]) {
    if matches!(format, Quantization::Q4_0 | Quantization::Q8_0) {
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
        decode::scaled(format, [halves, scales], index, codes, out);
    }
}
