//! Sixteen rows of a matrix that ONNX stores as blocks of codes, as a warp reads them. The lanes share them as they do [floats](super::panel).

use std::ops::Range;

use zmlc_kernel_abi::Float;

use super::{
    panel::{ROWS, RUN, fragment},
    ptx::{Address, Global, Int, Real},
};

/// Under this exponent, a code is an f32 that is [`OFFSET`] greater.
const EXPONENT: usize = 0x4b00_0000;
const OFFSET: f32 = (1 << 23) as f32;

/// It takes the codes, the scales, and any zero points.
#[derive(Clone, Copy)]
pub(super) struct Codes {
    pub bits: usize,
    /// The codes that have one scale, which are a multiple of 8.
    pub block: usize,
    pub scales: Float,
    /// Floats, or else codes.
    pub zeros: Option<Option<Float>>,
}

/// What a lane has loaded of one run of one row.
#[derive(Clone, Copy)]
pub(super) struct Loaded {
    words: [Int; 2],
    scale: Real,
    zero: Real,
}

impl Codes {
    pub fn operands(self) -> usize {
        2 + usize::from(self.zeros.is_some())
    }

    /// Some of the runs of a group from `first` on. Those past the end repeat the last.
    pub fn load(
        self,
        bases: &[Global],
        [rows, columns]: [usize; 2],
        [group, lane, first]: [Int; 3],
        wanted: Range<usize>,
    ) -> Vec<[Loaded; 2]> {
        let (Codes { bits, .. }, blocks) = (self, columns / self.block);
        let rows = [0, 1].map(|at| (group * ROWS + lane / 4 * 2 + at).min(rows - 1));
        let load = |row: Int, column: Int| {
            let codes = bases[0].at(row, columns * bits / 8).at(column / 8, bits);
            let block = column / self.block;
            let of_block = |at: usize, float: Float| {
                bases[at].at(row, blocks * float.size()).at(block, float.size()).real(float)
            };
            let zero = match self.zeros {
                None => Real::from((1 << (bits - 1)) as f32),
                Some(Some(float)) => of_block(2, float),
                Some(None) => {
                    let byte =
                        bases[2].at(row, (blocks * bits).div_ceil(8)).at(block * bits / 8, 1);
                    (byte.unsigned(1) >> (block * bits % 8) & ((1 << bits) - 1)).to_real()
                }
            };
            let words = if bits == 8 { codes.words() } else { [codes.unsigned(bits); 2] };
            Loaded { words, scale: of_block(1, self.scales), zero }
        };
        let columns = wanted.map(|at| (first + at).min(columns / RUN - 1) * RUN + lane % 4 * 8);
        columns.map(|column| rows.map(|row| load(row, column))).collect()
    }

    /// A run's weights in bf16, as the left factors of its two halves.
    pub fn weights(self, run: [Loaded; 2]) -> [[Int; 4]; 2] {
        let offsets = run.map(|it| it.zero * it.scale * -1.0);
        let weight = |row: usize, at: usize| {
            let (word, shift) = (run[row].words[at * self.bits / 32], at * self.bits % 32);
            let code = Real(word >> shift & ((1 << self.bits) - 1) | EXPONENT) - OFFSET;
            code.times_plus(run[row].scale, offsets[row])
        };
        let pair =
            |row: usize, at: usize| weight(row, at).narrowed(weight(row, at + 1), Float::BF16);
        [0, 4].map(|first| fragment([0, 1].map(|row| [0, 2].map(|at| pair(row, first + at)))))
    }
}
