//! One order for the bytes of every format's block, in which a vector of rows is unpacked with shifts alone.
//!
//! A block has its 16-bit scales, then its small scales, then each run of 32 codes. A run of 8-bit codes is its bytes.
//! Any other has a [`Plane`] for four of each code's bits, for two and for one, as far as it needs them, the lowest bits first.

use super::{Quantization, decode, formats::Format};

/// The parts of a format's block. A value is a step times the number of a code, less any minimum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Planes {
    /// The number of 16-bit scales.
    pub halves: usize,
    /// The bytes of small scales, which are whole words.
    pub scales: usize,
    /// The bits in a code.
    pub bits: usize,
    /// What number a code stands for.
    pub codes: Codes,
    /// Where the steps and the minima come from.
    pub steps: Steps,
}

/// What number a code stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Codes {
    /// Itself.
    Unsigned,
    /// Its distance from the middle of all codes.
    Centred,
    /// It is a signed byte.
    Signed,
    /// Its entry here.
    Table(&'static [i8; 16]),
    /// It is an 8-bit float with three bits of fraction.
    Fp8,
}

/// How a block's scales give its steps and its minima.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Steps {
    /// The one f16 is the step.
    One,
    /// The one bf16 is.
    Wide,
    /// The one word is, as an f32.
    Word,
    /// Likewise without its low byte, which is the number that stands for zero.
    Zeroed,
    /// The first f16 is the step, and the second is added.
    Shifted,
    /// Signed bytes share the codes evenly, and each times the f16 is a step.
    Signed,
    /// Each 16 codes have a byte. Its low half times the first f16 is their step, and its high half times the second their minimum.
    Nibbles,
    /// Each run has a step, and a minimum. Each is its own f16 times a small number.
    ///
    /// For both, and for each four runs, these fields together give a word that has their numbers as its bytes.
    WithMinima([[&'static [Field]; 2]; 2]),
}

/// `byte >> shift & mask`, for each byte of one word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Field {
    pub word: usize,
    pub shift: usize,
    pub mask: u8,
}

/// Some bits of each of a run's codes, in as many words. Byte `j` of a word is for codes `j`, `j + 4` and so on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Plane {
    /// How many, which is 0 for a plane that the format lacks.
    pub bits: usize,
    /// How many come before them in a code, which is also the number of their first word.
    pub up: usize,
}

impl Plane {
    /// Where codes `4 * four` to `4 * four + 3` have these bits.
    #[inline(always)]
    pub const fn field(self, four: usize) -> Field {
        let (word, shift) = match self.bits {
            4 => (four % 4, four / 4 * 4),
            bits => (self.up + four * bits / 8, four * bits % 8),
        };
        Field { word, shift, mask: ((1usize << self.bits) - 1) as u8 }
    }
}

impl Quantization {
    /// How it lies when it is [interleaved](Self::interleave).
    #[doc(hidden)]
    pub const fn planes(self) -> Planes {
        self.format().planes
    }

    /// The bytes in one row's block then.
    #[doc(hidden)]
    pub const fn planar_size(self) -> usize {
        self.planes().header() + self.block_len() * self.planes().bits / 8
    }
}

impl Planes {
    /// The bytes before the codes.
    #[inline(always)]
    pub const fn header(self) -> usize {
        2 * self.halves + self.scales
    }

    /// The planes of codes of so many bits. The second may have none.
    #[inline(always)]
    pub const fn of_codes(bits: usize) -> [Plane; 2] {
        let low = 1 << bits.ilog2();
        [Plane { bits: low, up: 0 }, Plane { bits: bits - low, up: low }]
    }

    /// Those that it has.
    pub fn each(self) -> impl Iterator<Item = Plane> {
        Planes::of_codes(self.bits).into_iter().filter(|it| it.bits > 0)
    }

    /// Whether each half of a run has a step of its own.
    #[inline(always)]
    pub const fn is_halved(self) -> bool {
        self.scales == 16
    }

    /// Writes one run's codes.
    pub(super) fn write(self, codes: &[u8; 32], run: &mut [u8]) {
        let mut words = [0u32; 8];
        for plane in self.each() {
            for (four, codes) in codes.as_chunks().0.iter().enumerate() {
                let Field { word, shift, mask } = plane.field(four);
                words[word] |= (u32::from_le_bytes(*codes) >> plane.up
                    & u32::from_le_bytes([mask; 4]))
                    << shift;
            }
        }
        run.as_chunks_mut().0.iter_mut().zip(words).for_each(|(to, word)| *to = word.to_le_bytes());
    }

    /// Reads them.
    pub(super) fn read(self, run: &[u8]) -> [u8; 32] {
        let (words, mut codes) = (run.as_chunks().0, [0u32; 8]);
        for plane in self.each() {
            for (four, codes) in codes.iter_mut().enumerate() {
                let Field { word, shift, mask } = plane.field(four);
                *codes |= (u32::from_le_bytes(words[word]) >> shift
                    & u32::from_le_bytes([mask; 4]))
                    << plane.up;
            }
        }
        bytemuck::cast(codes.map(u32::to_le_bytes))
    }
}

/// A block as a file stores it, in this order. `room` has its size then.
pub(super) fn from_stored<'a>(format: &Format, block: &'a [u8], room: &'a mut [u8]) -> &'a [u8] {
    let Some(stored) = &format.stored else { return block };
    let (header, runs) = room.split_at_mut(format.planes.header());
    (stored.header)(block, header);
    for (index, run) in runs.chunks_exact_mut(4 * format.planes.bits).enumerate() {
        format.planes.write(&(stored.codes)(block, index), run);
    }
    room
}

pub(super) fn decode(planes: Planes, block: &[u8], out: &mut [f32]) {
    let (header, runs) = block.split_at(planes.header());
    for (index, (run, out)) in
        runs.chunks_exact(4 * planes.bits).zip(out.chunks_mut(32)).enumerate()
    {
        decode::run(planes, header, index, planes.read(run), out);
    }
}
