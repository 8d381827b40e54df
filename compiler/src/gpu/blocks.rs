//! Decoding interleaved blocks where they lie, so that XLA fuses it into whatever reads the values.
//!
//! XLA writes out whatever changes the width of an element by a bitcast, or the order of the codes, and whatever is used
//! many times. So none of that happens to a code here, and each of its factors is applied on its own.

use zmlc_runtime::{
    DType, shape,
    shapes::{Codes, Field, Quantization, Steps},
};

use crate::{
    Tensor,
    ops::blocks::{joined, numbers},
};

const ROWS: usize = Quantization::INTERLEAVED_ROWS;
/// About as many sums of a group of rows as keep a large GPU busy.
const BUSY: usize = 1024;

/// A value is its code times its `steps`, less the product of its `minima`, if there are any.
///
/// All are `f32[group, copy, block, run, word, row, byte]`, or broadcast to that. Pairs are for the first and the last 16 codes of a run.
struct Parts {
    codes: [Tensor; 2],
    steps: [Vec<Tensor>; 2],
    minima: [Vec<Tensor>; 2],
}

/// Each row of `tokens` times each row of the matrix, its padding included, as a product and a sum.
pub(super) fn times(tokens: Tensor, interleaved: Tensor, format: Quantization) -> Tensor {
    let count = tokens.dim(0);
    let Parts { codes, steps, minima } = Parts::of(interleaved, format, count);
    let [groups, blocks, runs] = [0, 2, 3].map(|axis| codes[0].dim(axis));
    let inputs = tokens.reshape([1, count, blocks, runs, 2, 4, 1, 4]);
    let inputs = [0, 1].map(|half| inputs.at(4, half));
    let [low, high] = [0, 1].map(|half| codes[half] * inputs[half]);
    let terms = match format.planes().is_halved() {
        true => scaled(low, &steps[0]) + scaled(high, &steps[1]),
        false => scaled(low + high, &steps[0]),
    };
    // If the sums are few, or very short, XLA would rather write their terms out.
    let words = blocks * runs * 4;
    let fewest = if matches!(format.planes().codes, Codes::Table(_)) { 8 } else { 32 };
    let most = 1 << words.trailing_zeros().min((words / fewest).max(1).ilog2());
    let spread = (BUSY / (groups * count)).next_power_of_two().min(most);
    let lanes = terms.reshape([groups, count, words / spread, spread * ROWS * 4]).sum(2);
    // The barrier keeps XLA from making one sum of the two.
    let mut sums = Tensor::barrier(lanes).reshape([groups, count, spread, ROWS, 4]).sum([2, 4]);
    // A sum of their own, since with them among the terms XLA may write those out.
    if !minima[0].is_empty() {
        let totals = inputs.map(|it| it.sum([4, 6]).reshape([1, count, blocks, runs, 1, 1, 1]));
        let less = match format.planes().is_halved() {
            true => scaled(totals[0], &minima[0]) + scaled(totals[1], &minima[1]),
            false => scaled(totals[0] + totals[1], &minima[0]),
        };
        sums -= less.sum([2, 3, 4, 6]);
    }
    sums.swap_axes(0, 1).reshape([count, groups * ROWS])
}

/// The matrix in bf16, its padding included.
pub(super) fn expanded(interleaved: Tensor, format: Quantization) -> Tensor {
    let Parts { codes, steps, minima } = Parts::of(interleaved, format, 1);
    let halves = [0, 1].map(|half| {
        let minimum = minima[half].iter().copied().reduce(|a, b| a * b);
        let values = minimum.into_iter().fold(scaled(codes[half], &steps[half]), |a, b| a - b);
        values.squeeze(1).convert(DType::BF16)
    });
    let rows = Tensor::stack(halves, 3, "_").move_axis(5, 1);
    rows.reshape([rows.dim(0) * ROWS, rows.dim(2) * format.block_len()])
}

fn scaled(values: Tensor, factors: &[Tensor]) -> Tensor {
    factors.iter().fold(values, |values, &factor| values * factor)
}

impl Parts {
    /// With the copies inside the groups, those that read the same bytes run at the same time.
    fn of(interleaved: Tensor, format: Quantization, copies: usize) -> Parts {
        let planes = format.planes();
        let ([groups, blocks], runs) =
            ([0, 1].map(|axis| interleaved.dim(axis)), format.block_len() / 32);
        let with = |it: Tensor, inner: &[usize]| it.reshape([&[groups, 1, blocks], inner].concat());
        let [halves, header] = [2 * planes.halves, planes.header()].map(|bytes| bytes * ROWS);

        let mut words = with(interleaved.slice(2, header..), &[runs, planes.bits, ROWS, 4]);
        if copies > 1 {
            // Zeros that XLA cannot see through, or it would decode once for all the copies.
            words |= Tensor::barrier(Tensor::zeros(shape![copies, 1, 1, 1, 1, 1; u8]));
        }
        let codes = [0, 1].map(|half: usize| {
            let bits = planes.each().map(|plane| {
                let Field { word, shift, mask } = plane.field(4 * half);
                match plane.bits {
                    8 => words.slice(4, word..word + 4),
                    4 if half == 0 => words.slice(4, ..4) & 15,
                    4 => words.slice(4, ..4) >> 4,
                    bits => {
                        let shifts =
                            (Tensor::arange(4, DType::U8) * bits + shift).reshape([4, 1, 1]);
                        ((words.slice(4, word..word + 1) >> shifts) & mask) << plane.up
                    }
                }
            });
            numbers(planes, bits.reduce(|low, high| low | high).expect("a code has some bits"))
        });

        // A scale of so many bytes, without those before `first`.
        let float = |[start, first]: [usize; 2], dtype: DType| {
            let (size, bits) =
                (dtype.size(), if dtype == DType::F32 { DType::U32 } else { DType::U16 });
            let bytes = with(interleaved.slice(2, start..start + size * ROWS), &[ROWS, size]);
            let parts = (first..size).map(|at| bytes.at(-1, at as isize).convert(bits) << (8 * at));
            let whole = parts.reduce(|low, high| low | high).expect("a scale has some bytes");
            with(whole.bitcast(dtype).convert(DType::F32), &[1, 1, ROWS, 1])
        };
        let scale = |index: usize| float([2 * ROWS * index, 0], DType::F16);
        let small = || with(interleaved.slice(2, halves..header), &[planes.scales / 4, ROWS, 4]);
        // From `[.., runs, row, runs within those]`. That must be written out, and so stays in bytes.
        let by_run = |it: Tensor| {
            with(Tensor::barrier(it.swap_axes(-2, -1)), &[runs, 1, ROWS, 1]).convert(DType::F32)
        };
        let of_half = |bytes: Tensor, half: isize| match planes.is_halved() {
            true => by_run(with(bytes, &[4, ROWS, 2, 2]).at(-1, half)),
            false => by_run(bytes),
        };
        let factors = |half: isize| match planes.steps {
            Steps::One => [vec![scale(0)], Vec::new()],
            Steps::Wide => [vec![float([0, 0], DType::BF16)], Vec::new()],
            Steps::Word => [vec![float([0, 0], DType::F32)], Vec::new()],
            Steps::Zeroed => {
                let (step, zero) =
                    (float([0, 1], DType::F32), small().slice(-1, ..1).convert(DType::F32));
                [vec![step], vec![step, with(zero, &[1, 1, ROWS, 1])]]
            }
            Steps::Shifted => [vec![scale(0)], vec![-scale(1)]],
            Steps::Signed => {
                [vec![of_half(small().bitcast(DType::I8), half), scale(0)], Vec::new()]
            }
            Steps::Nibbles => [
                vec![of_half(small() & 15, half), scale(0)],
                vec![of_half(small() >> 4, half), scale(1)],
            ],
            Steps::WithMinima(sides) => [0, 1].map(|side: usize| {
                let fours = sides[side].map(|it| joined(it, |at| small().slice(3, at..at + 1)));
                vec![by_run(Tensor::concat(fours, 3)), scale(side)]
            }),
        };
        let first = factors(0);
        let ([later_step, later_minimum], [step, minimum]) =
            (if planes.is_halved() { factors(1) } else { first.clone() }, first);
        Parts { codes, steps: [step, later_step], minima: [minimum, later_minimum] }
    }
}
