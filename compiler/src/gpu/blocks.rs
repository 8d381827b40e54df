//! Decoding interleaved blocks where they lie, so that XLA fuses it into whatever reads the values.
//!
//! XLA writes out whatever changes the width of an element by a bitcast, or the order of the codes, and whatever is used
//! many times. So none of that happens to a code here, and each of its factors is applied on its own.

use zmlc_runtime::{
    DType, shape,
    shapes::{Quantization, Steps},
};

use crate::{Tensor, ops::blocks::joined};

const ROWS: usize = Quantization::INTERLEAVED_ROWS;
/// About as many sums of a group of rows as keep a large GPU busy.
const BUSY: usize = 1024;

/// A value is its code times its `steps`, less the product of its `minima`, if there are any.
///
/// All are `f32[group, copy, block, run, word, row, byte]`, or broadcast to that. Pairs are for the first and the last 16 codes of a run.
struct Parts {
    codes: [Tensor; 2],
    steps: [Vec<Tensor>; 2],
    minima: Vec<Tensor>,
}

/// Each row of `tokens` times each row of the matrix, its padding included, as a product and a sum.
pub(super) fn times(tokens: Tensor, interleaved: Tensor, format: Quantization) -> Tensor {
    let count = tokens.dim(0);
    let Parts { codes, steps, minima } = Parts::of(interleaved, format, count);
    let [groups, blocks, runs] = [0, 2, 3].map(|axis| codes[0].dim(axis));
    let inputs = tokens.reshape([1, count, blocks, runs, 2, 4, 1, 4]);
    let inputs = [0, 1].map(|half| inputs.at(4, half));
    let [low, high] = [0, 1].map(|half| codes[half] * inputs[half]);
    let mut terms = match format.planes().map(|it| it.steps) {
        Some(Steps::Halved) => scaled(low, &steps[0]) + scaled(high, &steps[1]),
        _ => scaled(low + high, &steps[0]),
    };
    if !minima.is_empty() {
        terms -= scaled(inputs[0] + inputs[1], &minima);
    }
    // If the sums are few, or very short, XLA would rather write their terms out.
    let words = blocks * runs * 4;
    let most = 1 << words.trailing_zeros().min((words / 32).max(1).ilog2());
    let spread = (BUSY / (groups * count)).next_power_of_two().min(most);
    let lanes = terms.reshape([groups, count, words / spread, spread * ROWS * 4]).sum(2);
    let sums = lanes.reshape([groups, count, spread, ROWS, 4]).sum([2, 4]);
    sums.swap_axes(0, 1).reshape([count, groups * ROWS])
}

/// The matrix in bf16, its padding included.
pub(super) fn expanded(interleaved: Tensor, format: Quantization) -> Tensor {
    let Parts { codes, steps, minima } = Parts::of(interleaved, format, 1);
    let minimum = minima.into_iter().reduce(|a, b| a * b);
    let halves = [0, 1].map(|half| {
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
        let planes = format.planes().expect("only formats that have planes are decoded");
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
            if planes.bits == 8 {
                return words
                    .slice(4, 4 * half..4 * half + 4)
                    .bitcast(DType::I8)
                    .convert(DType::F32);
            }
            let mut codes =
                if half == 0 { words.slice(4, ..4) & 15 } else { words.slice(4, ..4) >> 4 };
            if planes.bits > 4 {
                let ((word, bit), more) = (planes.further(4 * half), planes.bits - 4);
                let shifts = (Tensor::arange(4, DType::U8) * more + bit).reshape([4, 1, 1]);
                codes |= ((words.slice(4, word..word + 1) >> shifts) & ((1 << more) - 1)) << 4;
            }
            match planes.halves {
                1 => codes.convert(DType::F32) - (1 << (planes.bits - 1)),
                _ => codes.convert(DType::F32),
            }
        });

        let scale = |index: usize| {
            let pairs =
                with(interleaved.slice(2, 2 * ROWS * index..2 * ROWS * (index + 1)), &[ROWS, 2]);
            let [low, high] = [0, 1].map(|at| pairs.at(-1, at).convert(DType::U16));
            with((low | high << 8).bitcast(DType::F16).convert(DType::F32), &[1, 1, ROWS, 1])
        };
        let small = || with(interleaved.slice(2, halves..header), &[planes.scales / 4, ROWS, 4]);
        // From `[.., runs, row, runs within those]`. That must be written out, and so stays in bytes.
        let by_run = |it: Tensor| {
            with(Tensor::barrier(it.swap_axes(-2, -1)), &[runs, 1, ROWS, 1]).convert(DType::F32)
        };
        let (steps, minima) = match planes.steps {
            Steps::Halved => {
                let pairs = with(small().bitcast(DType::I8), &[4, ROWS, 2, 2]);
                ([0, 1].map(|half| vec![by_run(pairs.at(-1, half)), scale(0)]), Vec::new())
            }
            Steps::WithMinima(sides) => {
                let [steps, minima] = [0, 1].map(|side: usize| {
                    let fours = sides[side].map(|it| joined(it, |at| small().slice(3, at..at + 1)));
                    vec![by_run(Tensor::concat(fours, 3)), scale(side)]
                });
                ([steps.clone(), steps], minima)
            }
            _ => ([scale(0); 2].map(|it| vec![it]), Vec::new()),
        };
        Parts { codes, steps, minima }
    }
}
