//! What is done to a block's sums before they are stored.

use crate::{output::Room, simd::Integers};
use std::ops::Range;

use zmlc_kernel_abi::Byte;

use super::{IntegerBranch, Rows, Tail, WIDTH, pack::Panel, tile::Touched, tokens::Tokens};

/// `tail(sum * factor * scale + bias)`.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Rescale<'a> {
    /// One for each of some equal runs of tokens.
    pub factors: &'a [f32],
    pub scales: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub tail: &'a Tail<'a>,
}

/// A branch's vectors, for the columns of one panel.
pub(super) struct Columns<'a> {
    branch: &'a IntegerBranch<'a>,
    columns: Range<usize>,
    /// With the correction for the input's zero point.
    offsets: [i32; WIDTH],
    /// The negated zero points of the signed weights, if any of the call's is not 0.
    zeros: Option<[i32; WIDTH]>,
    scales: [f32; WIDTH],
    bias: [f32; WIDTH],
}

/// Some columns of a vector that may have one value for all. Any others are 0.
#[inline(always)]
fn spread<T: Copy + Default>(vector: Option<&[T]>, columns: &Range<usize>) -> [T; WIDTH] {
    let mut values = [T::default(); WIDTH];
    match vector {
        None => {}
        Some(&[value]) => values[..columns.len()].fill(value),
        Some(vector) => values[..columns.len()].copy_from_slice(&vector[columns.clone()]),
    }
    values
}

impl<'a> Columns<'a> {
    #[inline(always)]
    pub fn new<S: Integers>(
        branch: &'a IntegerBranch<'a>,
        panel: &Panel<'_>,
        tokens: &Tokens<'_>,
        columns: Range<usize>,
    ) -> Columns<'a> {
        let (columns, shift) =
            (columns.start..columns.end.min(columns.start + S::PANEL), tokens.shift());
        let mut offsets = spread(branch.offsets, &columns);
        for (offset, sum) in offsets.iter_mut().zip(panel.sums) {
            *offset = offset.wrapping_add(sum.wrapping_mul(shift));
        }
        let flip = if branch.zeros.0 == Byte::U8 { 0x80 } else { 0 };
        let negated = |bits: u8| i32::from((bits ^ flip).cast_signed()).wrapping_neg();
        let zeros = tokens.has_zeros.then(|| spread(Some(branch.zeros.1), &columns).map(negated));
        let mut scales = spread(branch.rescale.map(|it| it.scales), &columns);
        if let Some(Rescale { factors: &[factor], .. }) = branch.rescale {
            scales.iter_mut().for_each(|scale| *scale *= factor);
        }
        Columns {
            offsets,
            zeros,
            scales,
            // Adding -0 changes nothing.
            bias: spread(branch.rescale.map(|it| it.bias.unwrap_or(&[-0.0])), &columns),
            branch,
            columns,
        }
    }

    /// The memory that finishing a tile from `row` on will touch.
    #[inline(always)]
    pub fn touched(&self, room: &Room<'_>, row: usize) -> Touched {
        let (outputs, first) =
            (self.branch.outputs, row * self.branch.outputs + self.columns.start);
        let part =
            |(start, size): (*const u8, _)| (start.wrapping_add(first * size), outputs * size);
        let out = (room.0.cast_const(), self.branch.size());
        [out, self.branch.rescale.and_then(|it| it.tail.added()).unwrap_or(out)].map(part)
    }

    pub fn len(&self) -> usize {
        self.columns.len()
    }

    /// # Safety
    /// The branch must have been checked, and nothing else may use these rows of these columns of
    /// its room meanwhile.
    #[inline(always)]
    pub unsafe fn finish<S: Integers>(
        &self,
        s: S,
        (tokens, rows): (&Tokens<'_>, Range<usize>),
        sums: &mut [[i32; WIDTH]],
        room: &Room<'_>,
    ) {
        let (top, height, len) = (rows.start, rows.len(), self.columns.len());
        let sums = sums[..height].as_mut_ptr().cast::<i32>();
        // SAFETY: the arrays hold a panel's columns, and the caller's promise covers the rest.
        unsafe {
            macro_rules! each {
                (|$row:pat_param, $column:ident, $vector:ident| $body:expr) => {
                    for $column in (0..len).step_by(S::LANES) {
                        for at in 0..height {
                            let ($row, $vector) = (top + at, sums.add(at * WIDTH + $column));
                            $body;
                        }
                    }
                };
            }
            macro_rules! sum {
                ($column:ident, $vector:ident) => {
                    s.add_i32(s.load_i32($vector), s.load_i32(self.offsets.as_ptr().add($column)))
                };
            }
            let first =
                |row: usize| row.wrapping_mul(self.branch.outputs).wrapping_add(self.columns.start);
            if let Some(zeros) = &self.zeros {
                each!(|row, column, vector| {
                    let correction = s.mul_i32(
                        s.load_i32(zeros.as_ptr().add(column)),
                        s.splat_i32(tokens.sum(row)),
                    );
                    s.store_i32(vector, s.add_i32(s.load_i32(vector), correction))
                });
            }
            let Some(Rescale { factors, tail, .. }) = self.branch.rescale else {
                each!(|row, column, vector| {
                    let to = room.0.cast::<f32>().add(first(row)).add(column);
                    s.store_some(to, len - column, s.as_floats(sum!(column, vector)));
                });
                return;
            };
            macro_rules! rescale {
                (|$row:pat_param, $sum:ident| $scaled:expr) => {
                    for column in (0..len).step_by(S::LANES) {
                        let offsets = s.load_i32(self.offsets.as_ptr().add(column));
                        let (scales, bias) =
                            (s.read(&self.scales[column..]), s.read(&self.bias[column..]));
                        for at in 0..height {
                            let ($row, vector) = (top + at, sums.add(at * WIDTH + column));
                            let $sum = s.to_floats(s.add_i32(s.load_i32(vector), offsets));
                            s.store(vector.cast(), s.add(s.mul($scaled, scales), bias));
                        }
                    }
                };
            }
            if factors.len() == 1 {
                rescale!(|_, sum| sum);
            } else {
                let run = tokens.count / factors.len();
                rescale!(|row, sum| s.mul(sum, s.splat(factors[row / run])));
            }
            let (values, strides) = (sums.cast(), [WIDTH, self.branch.outputs]);
            let rows = Rows { values, sides: [rows.len(), len], first: first(rows.start), strides };
            tail.finish(s.floats(), rows, room);
        }
    }
}
