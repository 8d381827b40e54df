//! All that sets one block format apart from another. The host's decoding, the kernels and every lowering work from this.

use std::array::from_fn;

use super::{Field, Planes, Quantization, Steps};

/// A format, as GGML stores it.
pub(super) struct Format {
    pub name: &'static str,
    /// Its number among the types of a GGUF file.
    pub number: u32,
    /// The values in a block.
    pub len: usize,
    pub planes: Planes,
    /// Where its f16 scales start in a block, and its small ones.
    pub starts: [usize; 2],
    /// The codes of one run of 32 values.
    pub codes: fn(&[u8], usize) -> [u8; 32],
}

/// Eight steps and eight minima of six bits. The later four of each borrow the earlier ones' top bits.
const SIX_BITS: Steps = {
    const fn field(word: usize, shift: usize, mask: u8) -> Field {
        Field { word, shift, mask }
    }
    Steps::WithMinima([
        [&[field(0, 0, 0x3f)], &[field(2, 0, 0x0f), field(0, 2, 0x30)]],
        [&[field(1, 0, 0x3f)], &[field(2, 4, 0x0f), field(1, 2, 0x30)]],
    ])
};

impl Quantization {
    pub(super) const fn format(self) -> Format {
        const fn short(name: &'static str, number: u32, bits: usize, steps: Steps) -> Format {
            let halves = if matches!(steps, Steps::Shifted) { 2 } else { 1 };
            let planes = Planes { halves, scales: 0, bits, steps };
            Format {
                name,
                number,
                len: 32,
                planes,
                starts: [0; 2],
                codes: |block, _| bytes(block, 2, 0, 255),
            }
        }
        match self {
            Self::Q4_0 => {
                Format { codes: |it, _| nibbles(it, 2), ..short("q4_0", 2, 4, Steps::One) }
            }
            Self::Q4_1 => {
                Format { codes: |it, _| nibbles(it, 4), ..short("q4_1", 3, 4, Steps::Shifted) }
            }
            Self::Q5_0 => Format { codes: |it, _| fives(it, 2), ..short("q5_0", 6, 5, Steps::One) },
            Self::Q5_1 => {
                Format { codes: |it, _| fives(it, 4), ..short("q5_1", 7, 5, Steps::Shifted) }
            }
            Self::Q8_0 => short("q8_0", 8, 8, Steps::One),
            Self::Q4K => Format {
                name: "q4_k",
                number: 12,
                len: 256,
                planes: Planes { halves: 2, scales: 12, bits: 4, steps: SIX_BITS },
                starts: [0, 4],
                codes: |it, run| bytes(it, 16 + run / 2 * 32, run % 2 * 4, 15),
            },
            Self::Q5K => Format {
                name: "q5_k",
                number: 13,
                len: 256,
                planes: Planes { halves: 2, scales: 12, bits: 5, steps: SIX_BITS },
                starts: [0, 4],
                codes: |it, run| {
                    joined(bytes(it, 48 + run / 2 * 32, run % 2 * 4, 15), bytes(it, 16, run, 1))
                },
            },
            Self::Q6K => Format {
                name: "q6_k",
                number: 14,
                len: 256,
                planes: Planes { halves: 1, scales: 16, bits: 6, steps: Steps::Halved },
                starts: [208, 192],
                codes: |it, run| {
                    let (side, run) = (run / 4, run % 4);
                    let low = bytes(it, side * 64 + run % 2 * 32, run / 2 * 4, 15);
                    joined(low, bytes(it, 128 + side * 32, run * 2, 3))
                },
            },
        }
    }
}

/// The low halves of 16 bytes, then the high ones.
fn nibbles(block: &[u8], at: usize) -> [u8; 32] {
    from_fn(|i| block[at + i % 16] >> (i / 16 * 4) & 15)
}

/// A word of fifth bits, then nibbles.
fn fives(block: &[u8], at: usize) -> [u8; 32] {
    joined(nibbles(block, at + 4), from_fn(|i| block[at + i / 8] >> (i % 8) & 1))
}

/// Some bits of each of 32 bytes.
fn bytes(block: &[u8], at: usize, shift: usize, mask: u8) -> [u8; 32] {
    let bytes = &block[at..at + 32];
    from_fn(|i| bytes[i] >> shift & mask)
}

fn joined(low: [u8; 32], high: [u8; 32]) -> [u8; 32] {
    from_fn(|i| low[i] | high[i] << 4)
}
