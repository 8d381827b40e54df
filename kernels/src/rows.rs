//! Kernels that only move rows: looking them up in a table, and writing them into a cache.

use crate::{
    Cpu, Matrix, Misfit, Out, WriteLayout, fits,
    matrix::{GROUP, Values, blocks, group_size},
    scratch::{Scratch, Use},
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
        let (&Matrix { rows, columns, values, .. }, out) = (table, out.into().slots());
        fits(!matches!(values, Values::Packed(_) | Values::PackedBF16(_)), "matrix")?;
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
                Values::Packed(_) | Values::PackedBF16(_) => {}
                Values::Interleaved { bytes, encoding } => {
                    let (size, mut scratch) =
                        (group_size(encoding, columns), Scratch::take(Use::Task));
                    let values = scratch.slice(columns);
                    blocks(encoding).decode_lane(
                        &bytes[row / GROUP * size..][..size],
                        row % GROUP,
                        values,
                    );
                    out.write_copy_of_slice(values);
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
