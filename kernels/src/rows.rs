//! Kernels that only move rows: looking them up in a table, and writing them into a cache.

use std::ops::Range;

use crate::{
    Cpu, Matrix, Misfit, Out, WriteLayout, fits,
    matrix::{GROUP, Values, blocks, group_size},
    panel::part,
    reach,
    scratch::{Scratch, Use},
    simd::{dispatch_floats, vectorized},
    volume,
};

/// The floats in one task.
const TASK: usize = 2048;

/// An array that holds the numbers of rows.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Ids<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

/// Rows of a table. A negative id counts from the back, and one that is still outside the table reads its nearest end.
#[allow(missing_docs)]
pub struct LookUp<'a> {
    pub table: Matrix<'a>,
    pub ids: Ids<'a>,
    /// Where the first id lies, their count, and the distance between them.
    pub places: [usize; 3],
    pub out: Out<'a>,
}

impl<'a> LookUp<'a> {
    /// Of all these ids.
    pub fn new(table: Matrix<'a>, ids: &'a [i32], out: impl Into<Out<'a>>) -> LookUp<'a> {
        LookUp { table, ids: Ids::I32(ids), places: [0, ids.len(), 1], out: out.into() }
    }

    fn check(&self) -> Result<(), Misfit> {
        let ([start, count, stride], Matrix { columns, values, .. }) = (self.places, self.table);
        let len = match self.ids {
            Ids::I32(ids) => ids.len(),
            Ids::I64(ids) => ids.len(),
        };
        fits(!matches!(values, Values::Packed(_) | Values::PackedBF16(_)), "matrix")?;
        fits(start.saturating_add(reach([count], [stride], 1)) <= len, "list of ids")?;
        fits(self.out.len() == volume([count, columns]), "output")
    }

    /// # Safety
    /// It must have been checked, and nothing else may use these rows of its output meanwhile.
    unsafe fn copy(&self, cpu: &Cpu, indices: Range<usize>) {
        let Matrix { rows, columns, values, .. } = self.table;
        for index in indices {
            let at = self.places[0] + index * self.places[2];
            let id = match self.ids {
                Ids::I32(ids) => ids[at].into(),
                Ids::I64(ids) => ids[at],
            };
            let row =
                (if id < 0 { id + rows as i64 } else { id }).clamp(0, rows as i64 - 1) as usize;
            // SAFETY: the caller's promise.
            let out = unsafe { self.out.part(index * columns, columns) };
            match values {
                Values::Dense(floats) => {
                    dispatch_floats!(cpu.level, |s| vectorized!(
                        s,
                        floats.widen(s, row * columns, out)
                    ))
                }
                Values::Packed(_) | Values::PackedBF16(_) => {}
                Values::Interleaved { bytes, encoding } => {
                    let (size, mut scratch) =
                        (group_size(encoding, columns), Scratch::take(Use::Task));
                    let (group, values) =
                        (&bytes[row / GROUP * size..][..size], scratch.slice(columns));
                    blocks(encoding).decode_lane(group, row % GROUP, values);
                    out.write_copy_of_slice(values);
                }
            }
        }
    }
}

impl Cpu {
    /// Does them all in one job.
    pub fn look_up(&self, all: &[LookUp<'_>]) -> Result<(), Misfit> {
        all.iter().try_for_each(LookUp::check)?;
        let longest = all.iter().map(|it| it.out.len().div_ceil(TASK).min(it.places[1]));
        let (cuts, floats) =
            (longest.fold(1, usize::max), all.iter().map(|it| it.out.len()).sum::<usize>());
        self.pool.for_each(all.len() * cuts, 8 * floats, |task| {
            let own = &all[task / cuts];
            // SAFETY: it was checked, and no other task has these rows.
            unsafe { own.copy(self, part(own.places[1], cuts, task % cuts)) };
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
