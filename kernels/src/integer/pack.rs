//! Matrices of bytes in panels, with the sums and norms that products need of them.

use zmlc_kernel_abi::{Byte, IntegerMatrices};

use super::{LINES, WIDTH};
use crate::{
    Cpu, Misfit, Out, fits, reach,
    simd::{Simd, dispatch_floats, vectorized},
    volume,
};

/// [`Simd::PANEL`] outputs of a matrix, padded with zeros. Each part but the last has a word for each
/// of them, in rows.
pub(super) struct Panel<'a> {
    /// Four signed weights to a word.
    pub lines: &'a [i32],
    /// For each span, the sums of the weights in each half of its words.
    pub span_sums: &'a [i32],
    /// The sums of all weights.
    pub sums: &'a [i32],
    /// For each span, the greatest sum of the squares of the weights in one half.
    pub energies: &'a [i32],
}

/// The lengths of a panel's parts, and the distance between panels.
fn parts<S: Simd>(depth: usize) -> ([usize; 4], usize) {
    let spans = depth.div_ceil(4 * LINES);
    let stride = IntegerMatrices::packed_len([1, WIDTH, depth]) / WIDTH * S::PANEL;
    ([spans * LINES * S::PANEL, spans * S::PANEL, S::PANEL, spans], stride)
}

impl<'a> Panel<'a> {
    pub fn of<S: Simd>(
        packed: &'a [i32],
        [outputs, depth]: [usize; 2],
        [matrix, index]: [usize; 2],
    ) -> Panel<'a> {
        let (lens, stride) = parts::<S>(depth);
        let panels = outputs.next_multiple_of(WIDTH) / S::PANEL;
        let mut rest = &packed[(matrix * panels + index) * stride..];
        let [lines, span_sums, sums, energies] = lens.map(|len| {
            let part;
            (part, rest) = rest.split_at(len);
            part
        });
        Panel { lines, span_sums, sums, energies }
    }
}

impl Cpu {
    /// Lays out matrices for [`multiply_integers`](Cpu::multiply_integers).
    pub fn pack_integers(
        &self,
        matrices: &IntegerMatrices,
        bytes: &[u8],
        out: Out<'_>,
    ) -> Result<(), Misfit> {
        let &IntegerMatrices { sizes, strides, .. } = matrices;
        fits(!sizes.contains(&0) && reach(sizes, strides, 1) <= bytes.len(), "matrix")?;
        fits(out.len() == IntegerMatrices::packed_len(sizes), "output")?;
        let out = bytemuck::cast_slice_mut(out.zeroed());
        dispatch_floats!(self.level, |s| pack(s, self, matrices, bytes, out));
        Ok(())
    }
}

fn pack<S: Simd>(s: S, cpu: &Cpu, matrices: &IntegerMatrices, bytes: &[u8], out: &mut [i32]) {
    let &IntegerMatrices { byte, sizes: sizes @ [_, outputs, depth], strides } = matrices;
    let ((lens, stride), panels) = (parts::<S>(depth), outputs.next_multiple_of(WIDTH) / S::PANEL);
    cpu.pool.for_chunks(out, stride, volume(sizes).saturating_mul(32), |index, out| {
        let (matrix, first) = (index / panels, index % panels * S::PANEL);
        if first >= outputs {
            return;
        }
        let bytes = &bytes[matrix * strides[0] + first * strides[1]..];
        let (lines, rest) = out.split_at_mut(lens[0]);
        vectorized!(s, {
            let sizes = [S::PANEL.min(outputs - first), depth];
            interleave::<S>((bytes, byte), sizes, [strides[1], strides[2]], lines);
            summarize::<S>(lines, rest);
        })
    });
}

#[inline(always)]
fn interleave<S: Simd>(
    (bytes, byte): (&[u8], Byte),
    [columns, depth]: [usize; 2],
    [across, down]: [usize; 2],
    lines: &mut [i32],
) {
    let flip: u8 = if byte == Byte::U8 { 0x80 } else { 0 };
    for (term, line) in (0..depth).step_by(4).zip(lines.chunks_exact_mut(S::PANEL)) {
        let (line, count) = (&mut line[..columns], (depth - term).min(4));
        if down == 1 && count == 4 {
            for (column, word) in line.iter_mut().enumerate() {
                let four = &bytes[column * across + term..][..4];
                *word = i32::from_le_bytes([0, 1, 2, 3].map(|at| four[at] ^ flip));
            }
            continue;
        }
        for at in 0..count {
            let row = &bytes[(term + at) * down..];
            let put =
                |(word, weight): (&mut i32, &u8)| *word |= i32::from(weight ^ flip) << (8 * at);
            match across {
                1 => line.iter_mut().zip(row).for_each(put),
                _ => line.iter_mut().zip((0..).map(|column| &row[column * across])).for_each(put),
            }
        }
    }
}

/// Fills the parts of a panel that follow its lines.
#[inline(always)]
fn summarize<S: Simd>(lines: &[i32], rest: &mut [i32]) {
    let (span_sums, rest) = rest.split_at_mut(lines.len() / LINES);
    let (sums, energies) = rest.split_at_mut(S::PANEL);
    let spans = lines.chunks_exact(LINES * S::PANEL).zip(span_sums.chunks_exact_mut(S::PANEL));
    for ((span, span_sums), energy) in spans.zip(energies) {
        let (mut halves, mut squares) = ([0i16; 2 * WIDTH], [0i32; 2 * WIDTH]);
        for line in span.chunks_exact(S::PANEL) {
            let pairs: &[i16] = bytemuck::cast_slice(line);
            for at in 0..2 * S::PANEL {
                let (low, high) = (pairs[at] << 8 >> 8, pairs[at] >> 8);
                let square = low.wrapping_mul(low).wrapping_add(high.wrapping_mul(high));
                halves[at] = halves[at].wrapping_add(low.wrapping_add(high));
                squares[at] = squares[at].wrapping_add(i32::from(square.cast_unsigned()));
            }
        }
        bytemuck::cast_slice_mut(span_sums).copy_from_slice(&halves[..2 * S::PANEL]);
        for (sum, both) in sums.iter_mut().zip(span_sums) {
            *sum = sum.wrapping_add(*both << 16 >> 16).wrapping_add(*both >> 16);
        }
        *energy = squares.into_iter().fold(0, i32::max);
    }
}
