//! Decoding interleaved blocks where they lie, so that XLA can fuse it into whatever reads the values.
//!
//! Nothing here changes the width of an element by a bitcast, or the order of the codes: either makes XLA write them out.

use zmlc_runtime::{DType, shapes::Quantization};

use crate::Tensor;

const ROWS: usize = Quantization::INTERLEAVED_ROWS;

/// Each row of `tokens` times each row of the matrix, its padding included, as a product and a sum.
pub(super) fn times(tokens: Tensor, woven: Tensor, format: Quantization) -> Tensor {
    let (halves, count) = (halves(woven, format), tokens.dim(0));
    let [groups, blocks, runs] = [0, 1, 2].map(|axis| halves[0].dim(axis));
    let inputs = tokens.reshape([count, blocks, runs, 2, 4, 1, 4]);
    // With the tokens inside the groups, those that read the same bytes run at the same time.
    let [low, high] =
        [0, 1].map(|at| halves[at].unsqueeze(1) * inputs.at(3, at as isize).unsqueeze(0));
    let lanes = (low + high).reshape([groups, count, blocks * runs * 4, ROWS * 4]).sum(2);
    let sums = lanes.reshape([groups, count, ROWS, 4]).sum(-1);
    sums.swap_axes(0, 1).reshape([count, groups * ROWS])
}

/// The matrix in bf16, its padding included.
pub(super) fn expanded(woven: Tensor, format: Quantization) -> Tensor {
    let halves = halves(woven, format).map(|half| half.convert(DType::BF16));
    let rows = Tensor::stack(halves, 3, "_").move_axis(5, 1);
    rows.reshape([rows.dim(0) * ROWS, rows.dim(2) * format.block_len()])
}

/// The first and the last 16 values of every run of 32, each as `f32[group, block, run, word, row, byte]`.
fn halves(woven: Tensor, format: Quantization) -> [Tensor; 2] {
    let planes = format.planes().expect("only formats that have planes are decoded");
    let ([groups, blocks], runs) = ([0, 1].map(|axis| woven.dim(axis)), format.block_len() / 32);
    let with = |it: Tensor, inner: &[usize]| it.reshape([&[groups, blocks], inner].concat());
    let [scaled, coded] = [2 * planes.halves, planes.header()].map(|bytes| bytes * ROWS);

    let scale = |index: usize| {
        let pairs = with(woven.slice(2, 2 * ROWS * index..2 * ROWS * (index + 1)), &[ROWS, 2]);
        let [low, high] = [0, 1].map(|at| pairs.at(-1, at).convert(DType::U16));
        with((low | high << 8).bitcast(DType::F16).convert(DType::F32), &[1, 1, ROWS, 1])
    };
    let small = || with(woven.slice(2, scaled..coded), &[planes.scales / 4, ROWS, 4]);
    // From `[group, block, runs, row, runs within those]`.
    let by_run = |it: Tensor| with(it.swap_axes(3, 4).convert(DType::F32), &[runs, 1, ROWS, 1]);
    let words = with(woven.slice(2, coded..), &[runs, planes.bits, ROWS, 4]);

    [0, 1].map(|half: usize| {
        if planes.bits == 8 {
            let codes = words.slice(3, 4 * half..4 * half + 4);
            return codes.bitcast(DType::I8).convert(DType::F32) * scale(0);
        }
        let mut codes = if half == 0 { words.slice(3, ..4) & 15 } else { words.slice(3, ..4) >> 4 };
        if planes.bits > 4 {
            let ((word, bit), more) = (planes.further(4 * half), planes.bits - 4);
            let shifts = (Tensor::arange(4, DType::U8) * more + bit).reshape([4, 1, 1]);
            codes = codes | ((words.slice(3, word..word + 1) >> shifts) & ((1 << more) - 1)) << 4;
        }
        let codes = codes.convert(DType::F32);
        match format {
            Quantization::Q6K => {
                let steps =
                    with(small().bitcast(DType::I8), &[4, ROWS, 2, 2]).at(-1, half as isize);
                scale(0) * by_run(steps) * (codes - 32)
            }
            Quantization::Q4K | Quantization::Q5K => {
                // Six bits each. The later four borrow the earlier ones' top bits.
                let [steps, minima] = [0, 1].map(|side: usize| {
                    let (early, shared) = (small().slice(2, side..side + 1), small().slice(2, 2..));
                    let late = (shared >> (4 * side)) & 15 | (early >> 6) << 4;
                    scale(side) * by_run(Tensor::concat([early & 63, late], 2))
                });
                steps * codes - minima
            }
            _ => (codes - (1 << (planes.bits - 1))) * scale(0),
        }
    })
}
