//! Integers that stand for floats, in the forms that quantized models hold them in.

use zmlc_runtime::DType;

use super::{Dot, axes::resized, dot::share_batch, kinds::same_dtype};
use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::Composite,
    trace::site::op,
};

impl Tensor {
    /// The exact i32 [`matmul`](Tensor::matmul) of two tensors of u8 or i8, each less its zero point.
    ///
    /// A zero point has its operand's dtype, and broadcasts against it with one value along the sum:
    /// one for all, for each row on the left, or for each column on the right. The result has no names.
    #[doc = example!(Tensor::new([[130u8, 255]]).matmul_integer(Tensor::new([[1i8], [-2]]), [Some(Tensor::new(128u8)), None]) => "[[-252]]")]
    #[track_caller]
    pub fn matmul_integer(self, right: Tensor, zeros: [Option<Tensor>; 2]) -> Tensor {
        op("matmul_integer", &[self, right], || {
            ensure!(self.rank() > 0 && right.rank() > 0, "both operands need at least one axis");
            let [a, b] = [self, right].map(Tensor::unnamed);
            let [a_zero, b_zero] = [(a, zeros[0]), (b, zeros[1])].map(|(x, zero)| {
                zero.map_or_else(|| Tensor::scalar(0, x.dtype()), Tensor::unnamed)
            });
            let rows = if a.rank() == 1 { a.unsqueeze(0) } else { a };
            let columns = if b.rank() == 1 { b.unsqueeze(1) } else { b };
            let mut sums = centred_product([(rows, a_zero), (columns, b_zero)])?;
            if a_zero.shape.extents().all(|it| it == 1) && columns.rank() == 2 {
                sums =
                    sums.stands_for(Composite::IntegerProduct, &[rows, columns, a_zero, b_zero])?;
            }
            let sums = if a.rank() == 1 { sums.squeeze(-2) } else { sums };
            Ok(if b.rank() == 1 { sums.squeeze(-1) } else { sums })
        })
    }

    /// The f32 matrix whose values are `(code - zero) * scale`, from u8 `[rows, blocks, bytes]` that
    /// hold codes of 2, 4 or 8 `bits`, each byte's lowest first.
    ///
    /// `scales` are floats `[rows, blocks]`. So are `zeros`, or else they are u8 `[rows, bytes]` that
    /// hold codes. Without them, each is half the count of codes.
    #[doc = example!(Tensor::new([[[0xa7u8]]]).dequantize_blocks(4, Tensor::new([[0.5]]), None) => "[[-0.5, 1]]")]
    #[track_caller]
    pub fn dequantize_blocks(self, bits: usize, scales: Tensor, zeros: Option<Tensor>) -> Tensor {
        op("dequantize_blocks", &[self, scales], || {
            ensure!([2, 4, 8].contains(&bits), "a code must have 2, 4 or 8 bits, not {bits}");
            ensure!(
                self.dtype() == DType::U8 && self.rank() == 3,
                "the codes must be u8 with three axes"
            );
            let [rows, blocks] = [0, 1].map(|axis| self.dim(axis));
            let is_per_block =
                |x: Tensor| x.dtype().is_float() && x.shape.sizes().eq([rows, blocks]);
            ensure!(is_per_block(scales), "the scales must be floats, {rows} by {blocks}");
            let bytes = (blocks * bits).div_ceil(8);
            let zero = match zeros {
                None => scales.full_like(1 << (bits - 1)),
                Some(zeros) if is_per_block(zeros) => zeros,
                Some(zeros) => {
                    ensure!(
                        zeros.dtype() == DType::U8 && zeros.shape.sizes().eq([rows, bytes]),
                        "the zero points must be floats, {rows} by {blocks}, or u8, {rows} by {bytes}, not {zeros}"
                    );
                    unpacked(zeros, bits).slice(1, ..blocks)
                }
            };
            let wide = |x: Tensor| x.unnamed().convert(DType::F32).unsqueeze(2);
            let values = (unpacked(self, bits).convert(DType::F32) - wide(zero)) * wide(scales);
            let inputs = Vec::from_iter([self, scales].into_iter().chain(zeros));
            values
                .reshape([rows, blocks * values.dim(2)])
                .stands_for(Composite::Blocks { bits: bits as u8 }, &inputs)
        })
    }
}

/// Devices multiply signed bytes fast, so the zero points are taken out of the sums afterwards.
fn centred_product([left, right]: [(Tensor, Tensor); 2]) -> Result<Tensor, Fault> {
    let [(a, a_zero), (b, b_zero)] = [signed(left, 1)?, signed(right, 2)?];
    let dot = Dot::new().contract(-1, -2).accumulate(DType::I32);
    let product = match b.rank() {
        2 => a.dot_general(b, dot),
        _ => {
            let ([a, b], batch) = share_batch([a, b], 2)?;
            a.dot_general(b, (0..batch.len()).fold(dot, |dot, axis| dot.batch(axis, axis)))
        }
    };
    let rows = a.convert(DType::I32).sum(-1).unsqueeze(-1) - a_zero * a.size(-1);
    Ok(product - a_zero * b.convert(DType::I32).sum(-2).unsqueeze(-2) - rows * b_zero)
}

/// The same differences, from i8 values and i32 zero points. The sum is `from_end` axes from the end.
fn signed((x, zero): (Tensor, Tensor), from_end: usize) -> Result<(Tensor, Tensor), Fault> {
    ensure!(matches!(x.dtype(), DType::I8 | DType::U8), "it takes u8 and i8, not {}", x.dtype());
    same_dtype(&[x, zero])?;
    let shape = resized(x.shape, x.rank() - from_end, 1);
    let zero = zero.broadcast_to(&shape).convert(DType::I32);
    Ok(if x.dtype() == DType::U8 { ((x ^ 128).bitcast(DType::I8), zero - 128) } else { (x, zero) })
}

/// The codes in the bytes along the last axis.
fn unpacked(bytes: Tensor, bits: usize) -> Tensor {
    let shifts = Tensor::arange(8 / bits, DType::U8) * bits;
    let codes = (bytes.unnamed().unsqueeze(-1) >> shifts) & ((1 << bits) - 1);
    let outer = bytes.shape.sizes().take(bytes.rank() - 1);
    codes.reshape(outer.chain([bytes.dim(-1) * (8 / bits)]))
}
