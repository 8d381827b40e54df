//! Copying a tile between rows of f32 and wherever an access has it.

use zmlc_kernel_abi::{Access, Walk};

use super::{
    Elements,
    arithmetic::{self, Rows},
    tiling::{TILE, Tile},
};
use crate::{
    Floats,
    simd::{Integers, Simd, WIDEST, vectorized},
};

/// A tile's elements in one array.
pub(super) struct Window<'a> {
    pub outer: i64,
    /// Down and across.
    pub walks: [&'a Walk; 2],
    pub corner: [usize; 2],
    pub sides: [usize; 2],
}

impl<'a> Window<'a> {
    #[inline(always)]
    pub fn new(access: &'a Access, tile: &Tile, sides: [usize; 2]) -> Window<'a> {
        let (rank, outer) = (access.walks.len(), tile.outer(access));
        let walks = [&access.walks[rank - 2], &access.walks[rank - 1]];
        Window { outer, walks, corner: tile.corner(), sides }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> usize {
        let [down, across] = self.walks;
        (self.outer + down.at(self.corner[0] + row) + across.at(self.corner[1] + column)) as usize
    }

    /// Its rows in this array, if they are evenly spaced runs of neighbours.
    #[inline(always)]
    pub fn rows(&self, array: *mut f32) -> Option<Rows> {
        let [&Walk::Stride(stride), &Walk::UNIT] = self.walks else { return None };
        Some(Rows { start: array.wrapping_add(self.at(0, 0)), stride: stride as isize, step: 1 })
    }

    /// From one column to the next, if each is a run of neighbours.
    #[inline(always)]
    fn turned(&self) -> Option<usize> {
        let [&Walk::UNIT, &Walk::Stride(stride @ 2..)] = self.walks else { return None };
        Some(stride as usize)
    }

    /// Calls `visit` with each column of a row, and its element.
    #[inline(always)]
    fn each(&self, row: usize, mut visit: impl FnMut(usize, usize)) {
        let (first, columns) = (self.at(row, 0) as i64, 0..self.sides[1]);
        match self.walks[1] {
            &Walk::UNIT => columns.for_each(|it| visit(it, first as usize + it)),
            Walk::Stride(by) => columns.for_each(|it| visit(it, (first + by * it as i64) as usize)),
            Walk::Table(offsets) => {
                let offsets = &offsets[self.corner[1]..][..self.sides[1]];
                let first = first - offsets[0];
                columns.zip(offsets).for_each(|(it, offset)| visit(it, (first + offset) as usize));
            }
        }
    }
}

/// # Safety
/// The window must lie in `elements`, and `to` must have room for it.
pub(super) unsafe fn load<S: Simd>(s: S, elements: Elements<'_>, window: &Window<'_>, to: Rows) {
    let [rows, columns] = window.sides;
    macro_rules! widen {
        ($array:expr, $to_f32:expr) => {
            for row in 0..rows {
                let (array, to) = ($array.as_ptr(), to.row(row));
                if *window.walks[1] == Walk::STILL {
                    let value = s.splat($to_f32(*array.add(window.at(row, 0))));
                    for at in (0..columns).step_by(S::LANES) {
                        s.store_some(to.add(at), columns - at, value);
                    }
                } else {
                    window.each(
                        row,
                        #[inline(always)]
                        |it, at| *to.add(it) = $to_f32(*array.add(at)),
                    );
                }
            }
        };
    }
    // SAFETY: the caller's promise.
    vectorized!(s, unsafe {
        match (elements, window.turned()) {
            (Elements::Floats(Floats::F32(array)), Some(stride)) if to.stride > 0 => {
                let from = array.as_ptr().add(window.at(0, 0));
                s.transpose_at((from, stride), (to.start, to.stride as usize), [columns, rows]);
            }
            (Elements::Floats(floats), _) if *window.walks[1] == Walk::UNIT => {
                for row in 0..rows {
                    let to = to.row(row).cast::<std::mem::MaybeUninit<f32>>();
                    floats.widen(s, window.at(row, 0), std::slice::from_raw_parts_mut(to, columns));
                }
            }
            (Elements::Floats(Floats::F32(array)), _) => widen!(array, std::convert::identity),
            (Elements::Floats(Floats::F16(array)), _) => widen!(array, f32::from),
            (Elements::Floats(Floats::BF16(array)), _) => widen!(array, f32::from),
            (Elements::Unsigned(array), _) => widen!(array, f32::from),
            (Elements::Signed(array), _) => widen!(array, f32::from),
            (Elements::Bools(array), _) => widen!(array, |byte: u8| f32::from(byte.min(1))),
        }
    })
}

/// # Safety
/// `from` must cover the window, which must lie in `array`, where nothing else may use it meanwhile.
pub(super) unsafe fn store<S: Simd>(s: S, from: Rows, window: &Window<'_>, array: *mut f32) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(to) = window.rows(array) {
            arithmetic::copy(s, from, to, window.sides);
            return;
        }
        vectorized!(s, {
            match window.turned().zip(usize::try_from(from.stride).ok()) {
                Some((stride, own)) => {
                    let to = (array.add(window.at(0, 0)), stride);
                    s.transpose_at((from.start, own), to, window.sides);
                }
                None => (0..window.sides[0]).for_each(|row| {
                    let from = from.row(row);
                    window.each(row, |column, at| *array.add(at) = *from.add(column));
                }),
            }
        })
    }
}

/// # Safety
/// As for [`store`].
pub(super) unsafe fn store_bytes<S: Integers>(
    s: S,
    from: Rows,
    window: &Window<'_>,
    array: *mut u8,
) {
    let ([rows, columns], is_dense) = (window.sides, *window.walks[1] == Walk::UNIT);
    let mut line = std::mem::MaybeUninit::<[u8; TILE + WIDEST]>::uninit();
    let line = line.as_mut_ptr().cast::<u8>();
    // SAFETY: the caller's promise, and the line holds a row of any tile.
    vectorized!(s, unsafe {
        for row in 0..rows {
            let to = if is_dense { array.add(window.at(row, 0)) } else { line };
            for at in (0..columns).step_by(S::LANES) {
                let values = s.load_some(from.row(row).add(at), columns - at);
                s.store_some_u8(to.add(at), columns - at, values);
            }
            if !is_dense {
                window.each(row, |column, at| *array.add(at) = *line.add(column));
            }
        }
    })
}
