//! Products of any two float matrices, which are rearranged a piece at a time as they are needed.

use std::ops::Range;

use zmlc_kernel_abi::DotLayout;

use crate::{
    Cpu, Floats, Misfit, Out, fits,
    floats::typed,
    gather::Strided,
    panel::{
        BAND, cuts, part, rows_at,
        tile::{Pass, ROWS, Run, Start},
    },
    product::dense::{Rows, dots},
    reach,
    scratch::{Scratch, Use},
    simd::{Simd, dispatch_floats},
    volume,
};

/// Up to this many rows, each is multiplied by columns that lie along the sum without rearranging them.
const MOST_UNPACKED_ROWS: usize = 3;
/// The columns of one task on that path.
const STRETCH: usize = 64;
/// The most lines in one pass, for which a copy of both operands stays in the cache.
const LINES: usize = 256;

impl Cpu {
    /// Multiplies each matrix of `left` by its own of `right`.
    pub fn dot<'a>(
        &self,
        layout: &DotLayout,
        operands: [Floats<'_>; 2],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (DotLayout { batch, sizes: [rows, columns, depth], strides, .. }, out) =
            (layout, &out.into());
        let count = batch.iter().map(|axis| axis[0]).fold(1, usize::saturating_mul);
        let work = volume([count, *rows, *columns, *depth]);
        fits(work > 0, "layout")?;
        fits(out.len() == volume([count, *rows, *columns]), "output")?;
        for (side, lines) in [*rows, *columns].into_iter().enumerate() {
            let spans = batch.iter().map(|axis| volume([axis[0] - 1, axis[1 + side]]));
            let end = spans.fold(reach([lines, *depth], strides[side], 1), usize::saturating_add);
            fits(end <= operands[side].len(), ["left operand", "right operand"][side])?;
        }
        dispatch_floats!(self.level, |s| Dots { layout, operands, out }.run(s, self, count, work));
        Ok(())
    }
}

struct Dots<'a> {
    layout: &'a DotLayout,
    operands: [Floats<'a>; 2],
    out: &'a Out<'a>,
}

impl Dots<'_> {
    fn run<S: Simd>(&self, s: S, cpu: &Cpu, count: usize, work: usize) {
        let ([rows, columns, _], [left, right]) = (self.layout.sizes, self.layout.strides);
        let long = match (left[1], right[1]) {
            (_, 1) if rows <= MOST_UNPACKED_ROWS => Some(1),
            (1, _) if columns == 1 => Some(0),
            _ => None,
        };
        if let Some(long) = long {
            let len = self.layout.sizes[long];
            let parts = len.div_ceil(STRETCH);
            return cpu.pool.for_each(count * parts, 4 * work, |task| {
                self.vectors(s, task / parts, long, part(len, parts, task % parts));
            });
        }
        let (bands, panels) = (rows.div_ceil(BAND), columns.div_ceil(S::PANEL));
        let cuts = cuts(&cpu.pool, count * bands, panels).max(panels.div_ceil(512 / S::PANEL));
        cpu.pool.for_each(count * bands * cuts, work, |task| {
            let (item, band) = (task / cuts / bands, task / cuts % bands);
            self.tiles(s, item, part(rows, bands, band), part(panels, cuts, task % cuts));
        });
    }

    /// The two matrices of one item, each with a row for each row or column of the result.
    fn matrices(&self, mut item: usize) -> [Strided<'_>; 2] {
        let mut starts = [0; 2];
        for &[size, left, right] in self.layout.batch.iter().rev() {
            starts = [starts[0] + item % size * left, starts[1] + item % size * right];
            item /= size;
        }
        [0, 1].map(|side| Strided {
            values: self.operands[side],
            start: starts[side],
            strides: self.layout.strides[side],
        })
    }

    /// Some lines of the `long` side, times each of the few lines of the other.
    fn vectors<S: Simd>(&self, s: S, item: usize, long: usize, lines: Range<usize>) {
        let (sizes @ [rows, columns, depth], sides) = (self.layout.sizes, self.matrices(item));
        let (mut scratch, matrix) = (Scratch::take(Use::Task), sides[long].from([lines.start, 0]));
        let x = scratch.slice(depth);
        for line in 0..sizes[1 - long] {
            sides[1 - long].from([line, 0]).gather(s, [1, depth], x, depth);
            // SAFETY: no other task has these lines of this item.
            let out =
                unsafe { self.out.part((item * rows + line) * columns + lines.start, lines.len()) };
            typed!(matrix.values, |all| {
                let (values, stride) = (&all[matrix.start..], matrix.strides[0]);
                dots(s, Rows { values, count: lines.len(), depth, stride }, x, (out, 0));
            });
        }
    }

    fn tiles<S: Simd>(&self, s: S, item: usize, rows: Range<usize>, panels: Range<usize>) {
        let ([height, width, depth], [left, right]) = (self.layout.sizes, self.matrices(item));
        let passes = depth.div_ceil(LINES);
        // Rows a power of two apart would share the sets of the cache.
        let pitch = depth.div_ceil(passes).next_multiple_of(16) | 16;
        let (mut scratch, mut room) = (Scratch::take(Use::Task), [[0; 2]; BAND]);
        let [staged, packed] = scratch.floats([rows.len() * pitch, pitch * S::PANEL]);
        for terms in (0..passes).map(|pass| part(depth, passes, pass)) {
            let left = left.from([rows.start, terms.start]);
            let (input, stride) = match (left.values, left.strides) {
                (Floats::F32(all), [stride, 1]) => (&all[left.start..], stride),
                _ => {
                    left.gather(s, [rows.len(), terms.len()], staged, pitch);
                    (&*staged, pitch)
                }
            };
            let places = rows_at(&mut room, 0..rows.len(), [stride, width]);
            let runs = [Run { input: 0, line: 0, len: terms.len() }];
            for first in panels.clone().map(|index| index * S::PANEL) {
                let (columns, right) =
                    (S::PANEL.min(width - first), right.from([first, terms.start]));
                let panel = match (right.values, right.strides) {
                    // What is read only once or twice is not worth copying.
                    (Floats::F32(all), [1, stride])
                        if rows.len() <= 2 * ROWS && columns.is_multiple_of(S::LANES) =>
                    {
                        (&all[right.start..], stride)
                    }
                    _ => {
                        let stride = columns.next_multiple_of(S::LANES);
                        right.transposed().gather(s, [terms.len(), columns], packed, stride);
                        (&*packed, stride)
                    }
                };
                let pass = Pass {
                    column: (item * height + rows.start) * width + first,
                    start: if terms.start == 0 { Start::Zero } else { Start::Resume },
                    ..Pass::new((input, &runs), panel, (self.out, columns))
                };
                // SAFETY: no other task has both these rows and these panels of this item, and only later passes resume.
                unsafe { pass.run(s, places, None) };
            }
        }
    }
}
