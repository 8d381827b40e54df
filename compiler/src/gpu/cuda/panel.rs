//! Sixteen rows of a matrix, as a warp reads them and multiplies them on the tensor cores.
//!
//! Lane `4 * pair + quarter` has the rows `2 * pair` and `2 * pair + 1`, and a quarter of each run of 32 columns.

use std::ops::Range;

use zmlc_kernel_abi::{Encoding, Float, MatrixCall};
use zmlc_runtime::shapes::{Codes, Field, Planes, Quantization, Steps};

use super::ptx::{Address, Global, Int, Real, multiply};

pub(super) const ROWS: usize = Quantization::INTERLEAVED_ROWS;
pub(super) const RUN: usize = 32;
/// The runs that a warp loads at once. They are a block of the K-quants.
pub(super) const RUNS: usize = 8;

/// The bytes in one word of each of the interleaved rows.
const WORD: usize = 4 * ROWS;
/// Under this byte, a code of seven bits is a bf16 that is 128 greater.
const EXPONENT: usize = 0x4343_4343;

/// Something for each of a lane's two rows.
type Both<T> = [T; 2];

#[derive(Clone, Copy)]
pub(super) struct Panel {
    layout: Layout,
    runs: usize,
    quarter: Int,
}

#[derive(Clone, Copy)]
enum Layout {
    Dense(Float, Both<Global>),
    /// The group's first block, and the lane's pair of rows.
    Blocks(Quantization, Global, Int),
}

/// What a lane has loaded of one run.
pub(super) enum Run {
    Dense(Float, Both<[Int; 4]>),
    Blocks {
        format: Quantization,
        /// Which of the block's runs it is.
        index: usize,
        header: Header,
        /// For each plane, the word with its first 16 codes and that with the others, which may be the same.
        words: Vec<[Both<Int>; 2]>,
    },
}

#[derive(Clone)]
pub(super) struct Header {
    /// Each word has an f16 for both rows.
    halves: Vec<Int>,
    small: Vec<Both<Int>>,
}

/// How far apart a lane's two sets of four columns are in a run, and how far apart the quarters.
pub(super) fn spacing(is_interleaved: bool) -> [usize; 2] {
    if is_interleaved { [16, 4] } else { [4, 8] }
}

impl Panel {
    /// Group `group` of the matrix `layer` of those at `base`.
    pub fn new(matrix: MatrixCall, base: Global, [layer, group, lane]: [Int; 3]) -> Panel {
        let [rows, columns] = matrix.sizes;
        let (pair, quarter) = (lane >> 2, lane & 3);
        let layout = match (matrix.encoding, matrix.encoding.blocks()) {
            (_, Some(format)) => {
                let bytes = columns / format.block_len() * block_bytes(format);
                Layout::Blocks(format, base.at(layer * rows.div_ceil(ROWS) + group, bytes), pair)
            }
            (Encoding::Dense(float) | Encoding::Packed(float), None) => {
                let row = |at: usize| layer * rows + (group * ROWS + pair * 2 + at).min(rows - 1);
                Layout::Dense(float, [0, 1].map(|at| base.at(row(at), 2 * columns).at(quarter, 16)))
            }
            _ => unreachable!("any other encoding has a format"),
        };
        Panel { layout, runs: columns / RUN, quarter }
    }

    /// Some of the [`RUNS`] from `first` on. Those past the end repeat the last block.
    pub fn load(&self, first: Int, wanted: Range<usize>) -> Vec<Run> {
        let find = |base: Global, stride: usize, within: usize| -> Vec<Global> {
            let (start, last) = (base.at(first, stride), self.runs - within);
            let run = |at: usize| match self.runs % RUNS {
                rest if rest > 0 && at >= rest => base.at((first + at).min(last), stride),
                _ => start.plus(at * stride),
            };
            (0..RUNS).map(run).collect()
        };
        let (format, base, pair) = match self.layout {
            Layout::Dense(float, rows) => {
                let [upper, lower] = rows.map(|row| find(row, 2 * RUN, 1));
                return wanted
                    .map(|at| Run::Dense(float, [upper[at].words(), lower[at].words()]))
                    .collect();
            }
            Layout::Blocks(format, base, pair) => (format, base, pair),
        };
        let planes = format.planes();
        let (within, words) = (format.block_len() / RUN, base.at(pair, 8));
        let [halves, words, own] = [base.at(pair, 4), words, words.at(self.quarter, WORD)]
            .map(|it| find(it, block_bytes(format) / within, within));
        let mut runs = Vec::new();
        for block in (wanted.start / within * within..wanted.end).step_by(within) {
            let half = |at: usize| halves[block].plus(2 * ROWS * at).words::<1>()[0];
            let small = |at: usize| words[block].plus(2 * ROWS * planes.halves + WORD * at).words();
            let header = Header {
                halves: (0..planes.halves).map(half).collect(),
                small: (0..planes.scales / 4).map(small).collect(),
            };
            for index in (0..within).filter(|index| wanted.contains(&(block + index))) {
                let word = |of: &[Global], at: usize| -> Both<Int> {
                    of[block]
                        .plus(ROWS * planes.header() + WORD * (index * planes.bits + at))
                        .words()
                };
                let each = planes.each().map(|plane| {
                    let (places, [early, late]) = (
                        if plane.bits >= 4 { &own } else { &words },
                        [0, 4].map(|four| plane.field(four)),
                    );
                    let first = word(places, early.word);
                    let both = [
                        first,
                        if late.word == early.word { first } else { word(places, late.word) },
                    ];
                    match plane.bits {
                        4.. => both,
                        bits => [(both[0], early), (both[1], late)].map(|(rows, it)| {
                            rows.map(|row| row >> (self.quarter * bits + it.shift))
                        }),
                    }
                });
                runs.push(Run::Blocks {
                    format,
                    index,
                    header: header.clone(),
                    words: each.collect(),
                });
            }
        }
        runs
    }
}

fn block_bytes(format: Quantization) -> usize {
    ROWS * format.planar_size()
}

/// What multiplies a half of a run's codes, and what is then taken from them.
struct Scaling {
    step: Both<Real>,
    minimum: Option<Both<Real>>,
}

/// The left factor of a product, given a lane's four columns of both its rows.
pub(super) fn fragment([upper, lower]: Both<[Int; 2]>) -> [Int; 4] {
    [upper[0], lower[0], upper[1], lower[1]]
}

impl Run {
    /// `sums`, plus its products with the tokens, of which the lane has eight bf16 columns. Sums are for both rows, and two tokens of each.
    ///
    /// The codes are multiplied as they are, and the sums are scaled, so no weight is rounded.
    pub fn times(&self, tokens: [Int; 4], sums: [Real; 4]) -> [Real; 4] {
        let product = |left: Both<[Int; 2]>, half: usize, sums: [Real; 4]| {
            multiply(Float::BF16, fragment(left), [tokens[2 * half], tokens[2 * half + 1]], sums)
        };
        let whole =
            |of: &dyn Fn(usize) -> Both<[Int; 2]>, sums| product(of(1), 1, product(of(0), 0, sums));
        let add = |sums: [Real; 4], terms: [Real; 4], factors: Both<Real>| {
            std::array::from_fn(|at| terms[at].times_plus(factors[at / 2], sums[at]))
        };
        let (zeros, values) = ([Real::from(0.0); 4], |half| self.values(half));
        let minus_ones = || [[Int::from(0xbf80_bf80).variable(); 2]; 2];
        match &self.scalings()[..] {
            [] => whole(&values, sums),
            [Scaling { step, minimum }] => {
                let sums = add(sums, whole(&values, zeros), *step);
                minimum.map_or(sums, |minimum| add(sums, whole(&|_| minus_ones(), zeros), minimum))
            }
            halves => (0..2).fold(sums, |sums, half| {
                let Scaling { step, minimum } = halves[half];
                let sums = add(sums, product(values(half), half, zeros), step);
                minimum
                    .map_or(sums, |minimum| add(sums, product(minus_ones(), half, zeros), minimum))
            }),
        }
    }

    /// Its weights in bf16, as the left factors of its two halves.
    pub fn weights(&self) -> [[Int; 4]; 2] {
        let twice = |it: Real| it.narrowed(it, Float::BF16);
        let pairs = Vec::from_iter(self.scalings().iter().map(|Scaling { step, minimum }| {
            [step.map(twice), minimum.map_or([0.into(); 2], |both| both.map(|it| twice(it * -1.0)))]
        }));
        [0, 1].map(|half| {
            let values = self.values(half);
            fragment(pairs.get(half).or(pairs.first()).map_or(values, |[step, offset]| {
                [0, 1].map(|row| values[row].map(|it| it.pair_times_plus(step[row], offset[row])))
            }))
        })
    }

    /// The lane's four codes or floats in one half of it, in bf16.
    fn values(&self, half: usize) -> Both<[Int; 2]> {
        match *self {
            Run::Dense(Float::BF16, rows) => rows.map(|row| [row[2 * half], row[2 * half + 1]]),
            Run::Dense(float, rows) => rows.map(|row| {
                [0, 1]
                    .map(|at| row[2 * half + at].widened(float))
                    .map(|it| it[0].narrowed(it[1], Float::BF16))
            }),
            Run::Blocks { format, ref header, ref words, .. } => [0, 1].map(|row| {
                let planes = format.planes();
                let codes = planes.each().zip(words).map(|(plane, words)| {
                    match (plane.bits, words[half][row]) {
                        (8, word) => word,
                        (4, word) => word >> (4 * half) & 0x0f0f_0f0f,
                        (bits, word) => (word & (0x0101_0101 * ((1 << bits) - 1))) << plane.up,
                    }
                });
                let pairs = numbers(
                    planes,
                    codes.reduce(|low, high| low | high).expect("a code has some bits"),
                );
                if planes.steps != Steps::Zeroed {
                    return pairs;
                }
                let zero = (header.small[0][row] & 255).to_real() * -1.0;
                let zeros = zero.narrowed(zero, Float::BF16);
                pairs.map(|it| it.plus_pair(zeros))
            }),
        }
    }

    /// None for floats, and else one for both halves or for each.
    fn scalings(&self) -> Vec<Scaling> {
        let &Run::Blocks { format, index, ref header, .. } = self else { return Vec::new() };
        let scale = |at: usize| header.halves[at].widened(Float::F16);
        let scaled = |at: usize, small: &dyn Fn(usize) -> Int| {
            let scale = scale(at);
            [0, 1].map(|row| scale[row] * small(row).to_real())
        };
        let planes = format.planes();
        let (plain, both) =
            (|step| vec![Scaling { step, minimum: None }], |it: Vec<Real>| [it[0], it[1]]);
        let stretches =
            if planes.is_halved() { 2 * index..2 * index + 2 } else { index..index + 1 };
        match planes.steps {
            Steps::One => plain(both(scale(0))),
            Steps::Wide => plain(both(header.halves[0].widened(Float::BF16))),
            Steps::Word => plain(header.small[0].map(Real)),
            Steps::Zeroed => plain(header.small[0].map(|it| Real(it & 0xffff_ff00))),
            Steps::Shifted => vec![Scaling {
                step: both(scale(0)),
                minimum: Some(both(scale(1)).map(|it| it * -1.0)),
            }],
            Steps::Signed => Vec::from_iter(stretches.map(|at| {
                let step = scaled(0, &|row| {
                    header.small[at / 4][row].bytes(0, 0x8880 + 0x1111 * (at % 4))
                });
                Scaling { step, minimum: None }
            })),
            Steps::Nibbles => Vec::from_iter(stretches.map(|at| {
                let [step, minimum] = [0, 1].map(|side: usize| {
                    scaled(side, &|row| header.small[at / 4][row] >> (8 * (at % 4) + 4 * side) & 15)
                });
                Scaling { step, minimum: Some(minimum) }
            })),
            Steps::WithMinima(sides) => {
                let [step, minimum] = [0, 1].map(|side: usize| {
                    scaled(side, &|row| {
                        let part = |&Field { word, shift, mask }: &Field| {
                            header.small[word][row] >> (8 * (index % 4) + shift) & usize::from(mask)
                        };
                        let parts = sides[side][index / 4].iter().map(part);
                        parts.reduce(|all, part| all | part).expect("a number has some bits")
                    })
                });
                vec![Scaling { step, minimum: Some(minimum) }]
            }
        }
    }
}

/// What four codes stand for, as two pairs of bf16, which hold that exactly.
fn numbers(planes: Planes, codes: Int) -> [Int; 2] {
    let pairs = |codes: Int, exponent: usize| [0x4140, 0x4342].map(|it| codes.bytes(exponent, it));
    let signed = |codes: Int| {
        // The top bit doubles the -128 that is added.
        let (low, top) =
            (pairs(codes & 0x7f7f_7f7f, EXPONENT), pairs(codes & 0x8080_8080, 0xc3c3_c3c3));
        [0, 1].map(|at| low[at].plus_pair(top[at]))
    };
    let less = |middle: usize| {
        pairs(codes, EXPONENT).map(|pair| pair.plus_pair(((0xc300 + middle) * 0x1_0001).into()))
    };
    match planes.codes {
        Codes::Unsigned if planes.bits == 8 => {
            signed(codes ^ 0x8080_8080).map(|it| it.plus_pair(0x4300_4300.into()))
        }
        Codes::Unsigned => less(0),
        Codes::Centred => less(1 << (planes.bits - 1)),
        Codes::Signed => signed(codes),
        Codes::Table(table) => {
            let word = |at: usize| {
                Int::from(u32::from_le_bytes(std::array::from_fn(|i| {
                    table[4 * at + i].cast_unsigned()
                })) as usize)
            };
            let digits = (codes | codes >> 4).bytes(0, 0x4420);
            let [low, high] =
                [0, 2].map(|at| word(at).variable().bytes(word(at + 1), digits & 0x7777));
            signed(low.bytes(high, digits >> 1 & 0x4444 | 0x3210))
        }
        // A bf16 with the same bits is 2^120 times too small.
        Codes::Fp8 => pairs(codes, 0).map(|it| {
            (it << 8 & 0x8000_8000 | it << 4 & 0x07f0_07f0)
                .pair_times_plus(0x7b80_7b80.into(), 0.into())
        }),
    }
}
