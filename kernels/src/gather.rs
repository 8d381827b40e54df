//! Copying a matrix of any floats, at any strides, into rows of f32.

use crate::{
    Floats,
    floats::typed,
    simd::{Simd, vectorized},
};

/// A matrix inside a slice.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a> {
    pub values: Floats<'a>,
    pub start: usize,
    /// From one row to the next, and from one column to the next.
    pub strides: [usize; 2],
}

impl Strided<'_> {
    /// The part from this row and column on.
    pub fn from(self, [row, column]: [usize; 2]) -> Self {
        Strided { start: self.start + row * self.strides[0] + column * self.strides[1], ..self }
    }

    pub fn transposed(self) -> Self {
        Strided { strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// Copies its first rows and columns to rows that lie `stride` apart.
    pub fn gather<S: Simd>(self, s: S, [rows, columns]: [usize; 2], to: &mut [f32], stride: usize) {
        const SIDE: usize = 32;
        let Strided { values, start, strides: [down, across] } = self;
        vectorized!(
            s,
            match values {
                _ if across == 1 || columns == 1 => {
                    for row in 0..rows {
                        values.widen(s, start + row * down, &mut to[row * stride..][..columns]);
                    }
                }
                // The planes of a colour image.
                Floats::F32(all) if [down, columns, stride] == [1, 3, 3] => {
                    let [red, green, blue] =
                        [0, 1, 2].map(|plane| &all[start + plane * across..][..rows]);
                    for (row, pixel) in to[..3 * rows].as_chunks_mut::<3>().0.iter_mut().enumerate()
                    {
                        *pixel = [red[row], green[row], blue[row]];
                    }
                }
                Floats::F32(all) if down == 1 => {
                    s.transpose((&all[start..], across), (to, stride), [columns, rows]);
                }
                _ if down == 1 => {
                    let mut wide = [0.0; SIDE * SIDE];
                    for column in (0..columns).step_by(SIDE) {
                        for row in (0..rows).step_by(SIDE) {
                            let sizes = [SIDE.min(columns - column), SIDE.min(rows - row)];
                            for (at, line) in wide.chunks_mut(SIDE).take(sizes[0]).enumerate() {
                                let first = start + (column + at) * across + row;
                                values.widen(s, first, &mut line[..sizes[1]]);
                            }
                            s.transpose(
                                (&wide, SIDE),
                                (&mut to[row * stride + column..], stride),
                                sizes,
                            );
                        }
                    }
                }
                _ => typed!(values, |all| {
                    for row in 0..rows {
                        for (column, to) in to[row * stride..][..columns].iter_mut().enumerate() {
                            #[allow(clippy::useless_conversion)]
                            let value = f32::from(all[start + row * down + column * across]);
                            *to = value;
                        }
                    }
                }),
            }
        )
    }
}
