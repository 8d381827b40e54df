//! All that sets one block format apart from another. The host's decoding, the kernels and every lowering work from this.

use std::array::from_fn;

use super::{Codes, Field, Planes, Quantization, Steps};

pub(super) struct Format {
    pub name: &'static str,
    /// Its number among the types of a GGUF file.
    pub number: Option<u32>,
    /// The values in a block.
    pub len: usize,
    pub planes: Planes,
    /// How a file has a block, unless that is in planes already.
    pub stored: Option<Stored>,
}

pub(super) struct Stored {
    pub size: usize,
    /// Writes the block's scales as its planes have them.
    pub header: fn(&[u8], &mut [u8]),
    /// The codes of one run of 32 values.
    pub codes: fn(&[u8], usize) -> [u8; 32],
}

/// Levels that lie closer together near zero.
const UNEVEN: Codes =
    Codes::Table(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice the 4-bit floats.
const FP4: Codes = Codes::Table(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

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

/// Of so many codes of so many bits.
const fn format(
    name: &'static str,
    number: Option<u32>,
    [len, bits]: [usize; 2],
    codes: Codes,
    steps: Steps,
) -> Format {
    let (halves, scales) = match steps {
        Steps::One | Steps::Wide => (1, 0),
        Steps::Word | Steps::Zeroed => (0, 4),
        Steps::Shifted => (2, 0),
        Steps::Signed if matches!(codes, Codes::Table(_)) => (1, 8),
        Steps::Signed => (1, 16),
        Steps::Nibbles => (2, 16),
        Steps::WithMinima(_) => (2, 12),
    };
    Format {
        name,
        number,
        len,
        planes: Planes { halves, scales, bits, codes, steps },
        stored: None,
    }
}

impl Format {
    const fn stored(
        self,
        size: usize,
        header: fn(&[u8], &mut [u8]),
        codes: fn(&[u8], usize) -> [u8; 32],
    ) -> Format {
        Format { stored: Some(Stored { size, header, codes }), ..self }
    }
}

/// In the order of the enum's variants.
static FORMATS: [Format; Quantization::ALL.len()] = {
    use {
        Codes::*,
        Steps::{Nibbles, One, Shifted, Wide, Word, Zeroed},
    };
    [
        format("q4_0", Some(2), [32, 4], Centred, One),
        format("q4_1", Some(3), [32, 4], Unsigned, Shifted),
        format("q5_0", Some(6), [32, 5], Centred, One).stored(22, leading, |it, _| fives(it, 2)),
        format("q5_1", Some(7), [32, 5], Unsigned, Shifted)
            .stored(24, leading, |it, _| fives(it, 4)),
        format("q8_0", Some(8), [32, 8], Signed, One),
        format("q4_k", Some(12), [256, 4], Unsigned, SIX_BITS)
            .stored(144, leading, |it, run| bytes(it, 16 + run / 2 * 32, run % 2 * 4, 15)),
        format("q5_k", Some(13), [256, 5], Unsigned, SIX_BITS).stored(176, leading, |it, run| {
            joined(bytes(it, 48 + run / 2 * 32, run % 2 * 4, 15), bytes(it, 16, run, 1), 4)
        }),
        format("q6_k", Some(14), [256, 6], Centred, Steps::Signed).stored(
            210,
            |it, to| trailing(it, 192, to),
            |it, run| {
                let (side, run) = (run / 4, run % 4);
                joined(
                    bytes(it, side * 64 + run % 2 * 32, run / 2 * 4, 15),
                    bytes(it, 128 + side * 32, run * 2, 3),
                    4,
                )
            },
        ),
        format("q2_k", Some(10), [256, 2], Unsigned, Nibbles).stored(
            84,
            |it, to| trailing(it, 0, to),
            |it, run| bytes(it, 16 + run / 4 * 32, run % 4 * 2, 3),
        ),
        format("q3_k", Some(11), [256, 3], Centred, Steps::Signed).stored(
            110,
            |it, to| {
                six_bits(&it[108..], to, |at| {
                    [it[96 + at % 8] >> (at / 8 * 4), it[104 + at % 4] >> (at / 4 * 2)]
                })
            },
            |it, run| joined(bytes(it, 32 + run / 4 * 32, run % 4 * 2, 3), bytes(it, 0, run, 1), 2),
        ),
        format("iq4_nl", Some(20), [32, 4], UNEVEN, One),
        format("iq4_xs", Some(23), [256, 4], UNEVEN, Steps::Signed).stored(
            136,
            |it, to| {
                six_bits(it, to, |at| {
                    [it[4 + at / 2] >> (at % 2 * 4), it[2 + at / 4] >> (at % 4 * 2)]
                })
            },
            |it, run| nibbles(it, 8 + 16 * run),
        ),
        format("mxfp4", Some(39), [32, 4], FP4, Wide)
            .stored(17, half_a_power, |it, _| nibbles(it, 1)),
        format("int4_g32", None, [32, 4], Unsigned, Zeroed),
        format("int4_g64", None, [64, 4], Unsigned, Zeroed),
        format("int4_g128", None, [128, 4], Unsigned, Zeroed),
        format("int8_g32", None, [32, 8], Unsigned, Zeroed),
        format("int8_g128", None, [128, 8], Unsigned, Zeroed),
        format("fp8_g32", None, [32, 8], Fp8, Word),
        format("fp8_g128", None, [128, 8], Fp8, Word),
    ]
};

impl Quantization {
    pub(super) const fn format(self) -> &'static Format {
        &FORMATS[self as usize]
    }
}

fn leading(block: &[u8], header: &mut [u8]) {
    header.copy_from_slice(&block[..header.len()]);
}

/// Sixteen small scales from `at`, in a block that ends with its f16 ones.
fn trailing(block: &[u8], at: usize, header: &mut [u8]) {
    let (halves, small) = header.split_at_mut(header.len() - 16);
    halves.copy_from_slice(&block[block.len() - halves.len()..]);
    small.copy_from_slice(&block[at..at + 16]);
}

/// An f16, and small scales that count from 32. `parts` ends with the low four bits of one, and with its other two.
fn six_bits(scale: &[u8], header: &mut [u8], parts: impl Fn(usize) -> [u8; 2]) {
    header[..2].copy_from_slice(&scale[..2]);
    for (at, small) in header[2..].iter_mut().enumerate() {
        let [low, high] = parts(at);
        *small = (low & 15 | (high & 3) << 4).wrapping_sub(32);
    }
}

/// Half of the power of two whose biased exponent is the first byte, as a bf16.
fn half_a_power(block: &[u8], header: &mut [u8]) {
    let exponent = u16::from(block[0]);
    header.copy_from_slice(
        &if exponent < 2 { 32 << exponent } else { (exponent - 1) << 7 }.to_le_bytes(),
    );
}

/// The low halves of 16 bytes, then the high ones.
fn nibbles(block: &[u8], at: usize) -> [u8; 32] {
    from_fn(|i| block[at + i % 16] >> (i / 16 * 4) & 15)
}

/// A word of fifth bits, then nibbles.
fn fives(block: &[u8], at: usize) -> [u8; 32] {
    joined(nibbles(block, at + 4), from_fn(|i| block[at + i / 8] >> (i % 8) & 1), 4)
}

/// Some bits of each of 32 bytes.
fn bytes(block: &[u8], at: usize, shift: usize, mask: u8) -> [u8; 32] {
    let bytes = &block[at..at + 32];
    from_fn(|i| bytes[i] >> shift & mask)
}

fn joined(low: [u8; 32], high: [u8; 32], up: usize) -> [u8; 32] {
    from_fn(|i| low[i] | high[i] << up)
}
