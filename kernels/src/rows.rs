//! Kernels that only move rows: looking them up in a table, and writing them into a cache.

use std::mem::MaybeUninit;

use half::f16;

use crate::{
    Cpu, Matrix, Misfit, Out, WriteLayout, fits,
    matrix::{BLOCK, GROUP, Values, group_size},
    simd::{dispatch_floats, vectorized},
    volume,
};

impl Cpu {
    /// The rows of `table` with these numbers. A negative one counts from the back, and one that is
    /// still outside the table reads its nearest end.
    pub fn look_up<'a>(
        &self,
        table: &Matrix<'_>,
        ids: &[i32],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (&Matrix { rows, columns, values }, out) = (table, out.into().slots());
        fits(!matches!(values, Values::Packed(_)), "matrix")?;
        fits(out.len() == volume([ids.len(), columns]), "output")?;
        self.pool.for_chunks(out, columns, 8 * out.len(), |index, out| {
            let id = i64::from(ids[index]);
            let row =
                (if id < 0 { id + rows as i64 } else { id }).clamp(0, rows as i64 - 1) as usize;
            match values {
                Values::Dense(floats) => {
                    dispatch_floats!(self.level, |s| vectorized!(
                        s,
                        floats.widen(s, row * columns, out)
                    ))
                }
                Values::Packed(_) => {}
                Values::Interleaved { bytes, q8 } => {
                    let blocks =
                        bytes.chunks_exact(group_size(q8)).skip(row / GROUP * columns / BLOCK);
                    for (group, out) in blocks.zip(out.as_chunks_mut().0) {
                        decode(group, q8, row % GROUP, out);
                    }
                }
            }
        });
        Ok(())
    }

    /// Writes `new` into `cache` from position `start`, which is moved to where the rows fit.
    pub fn write_rows(
        &self,
        layout: &WriteLayout,
        start: i32,
        new: &[u8],
        cache: &mut [u8],
    ) -> Result<(), Misfit> {
        let &WriteLayout { lanes: [outer, inner], capacity, len, row, strides } = layout;
        fits(len <= capacity && cache.len() == volume([outer, inner, capacity, row]), "cache")?;
        fits(crate::reach([outer, inner, len], strides, row) <= new.len(), "update")?;
        let start = usize::try_from(start).unwrap_or(0).min(capacity - len);
        self.pool.for_chunks(cache, capacity * row, 2 * new.len(), |lane, cache| {
            let first = lane / inner * strides[0] + lane % inner * strides[1];
            for (position, out) in cache[start * row..].chunks_exact_mut(row).take(len).enumerate()
            {
                out.copy_from_slice(&new[first + position * strides[2]..][..row]);
            }
        });
        Ok(())
    }
}

fn decode(group: &[u8], q8: bool, lane: usize, out: &mut [MaybeUninit<f32>; BLOCK]) {
    let scale = f16::from_le_bytes([group[2 * lane], group[2 * lane + 1]]).to_f32();
    let lines = group[2 * GROUP..].chunks_exact(4 * GROUP);
    for (index, &byte) in lines.flat_map(|line| &line[4 * lane..][..4]).enumerate() {
        if q8 {
            out[index].write(f32::from(byte.cast_signed()) * scale);
        } else {
            out[index].write((f32::from(byte & 15) - 8.0) * scale);
            out[index + BLOCK / 2].write((f32::from(byte >> 4) - 8.0) * scale);
        }
    }
}
