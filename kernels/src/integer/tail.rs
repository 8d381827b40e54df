//! The elementwise steps between a window's or a product's f32 values and its result.

use crate::{
    Activation, Misfit,
    activation::activate,
    fits,
    output::Room,
    simd::{Integers, vectorized},
};
use zmlc_kernel_abi::Byte;

use super::Quantize;

/// A byte stands for its distance from `zero`, times `scale`.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Scaling {
    pub byte: Byte,
    pub zero: u8,
    pub scale: f32,
}

impl Scaling {
    /// What makes its bytes unsigned.
    fn flip(self) -> u8 {
        if self.byte == Byte::I8 { 0x80 } else { 0 }
    }

    /// The values of as many of `count` bytes as there are lanes.
    ///
    /// # Safety
    /// Those must lie at the pointer.
    #[inline(always)]
    pub(crate) unsafe fn load<S: Integers>(self, s: S, from: *const u8, count: usize) -> S::F {
        // SAFETY: the caller's promise.
        s.mul(unsafe { self.steps(s, from, count) }, s.splat(self.scale))
    }

    /// Likewise, without the scale.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    pub(crate) unsafe fn steps<S: Integers>(self, s: S, from: *const u8, count: usize) -> S::F {
        // SAFETY: the caller's promise.
        let unsigned = unsafe { s.load_some_u8(from, count, self.flip()) };
        s.sub(unsigned, s.splat((self.zero ^ self.flip()).into()))
    }

    /// Likewise, of bytes that are held as floats.
    #[inline(always)]
    fn of<S: Integers>(self, s: S, steps: S::F) -> S::F {
        let zero = f32::from(self.zero ^ self.flip()) - f32::from(self.flip());
        s.mul(s.sub(steps, s.splat(zero)), s.splat(self.scale))
    }
}

/// What is added lies as the result does.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Step<'a> {
    Activate(Activation),
    /// To bytes, and back. It keeps NaN.
    Round(Quantize, Scaling),
    Add(&'a [f32]),
    AddBytes(&'a [u8], Scaling),
}

/// Steps, and how their result is stored.
#[derive(Debug, Clone, Default)]
pub struct Tail<'a> {
    steps: Vec<Step<'a>>,
    quantize: Option<Quantize>,
    table: Option<&'a [u8; 256]>,
}

/// Rows of values that are on their way to a result. Each is padded to whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub values: *mut f32,
    /// How many there are, and the values in each.
    pub sides: [usize; 2],
    /// The first's place in the result.
    pub first: usize,
    /// From one to the next, here and in the result.
    pub strides: [usize; 2],
}

impl Rows {
    /// One row, in memory that goes on to the end of a vector.
    pub fn line(values: &mut [f32], first: usize) -> Rows {
        Rows { values: values.as_mut_ptr(), sides: [1, values.len()], first, strides: [0; 2] }
    }
}

impl<'a> Tail<'a> {
    /// The result is bytes if there is a `quantize`, and else f32.
    pub fn new(mut steps: Vec<Step<'a>>, quantize: Option<Quantize>) -> Tail<'a> {
        let limits = match steps.last() {
            Some(Step::Activate(Activation::Relu)) => Some([0.0, f32::INFINITY]),
            Some(&Step::Activate(Activation::Clamp(low, high))) => {
                Some([low, high].map(f32::from_bits))
            }
            _ => None,
        };
        let clamping = quantize.zip(limits).and_then(|(it, limits)| it.after_clamping(limits));
        steps.truncate(steps.len() - usize::from(clamping.is_some()));
        Tail { steps, quantize: clamping.or(quantize), table: None }
    }

    /// Has each byte of its result replaced by its entry.
    pub fn with_table(self, table: &'a [u8]) -> Result<Tail<'a>, Misfit> {
        let table = table.try_into().ok().filter(|_| self.quantize.is_some());
        Ok(Tail { table: Some(table.ok_or(Misfit("table"))?), ..self })
    }

    /// The bytes of one result.
    pub(crate) fn size(&self) -> usize {
        if self.quantize.is_some() { 1 } else { 4 }
    }

    pub(crate) fn check(&self, len: usize) -> Result<(), Misfit> {
        let lens = self.steps.iter().map(|step| match step {
            Step::Add(added) => added.len(),
            Step::AddBytes(added, _) => added.len(),
            _ => len,
        });
        fits(lens.into_iter().all(|it| it == len), "residual")
    }

    /// The first array that is added, and the size of its elements.
    pub(crate) fn added(&self) -> Option<(*const u8, usize)> {
        self.steps.iter().find_map(|step| match step {
            Step::Add(added) => Some((added.as_ptr().cast(), 4)),
            Step::AddBytes(added, _) => Some((added.as_ptr(), 1)),
            _ => None,
        })
    }

    /// Each step is a short loop over the rows, in which the processor overlaps many vectors.
    ///
    /// # Safety
    /// It must have been checked for a result that has these rows, and nothing else may use them meanwhile.
    pub(crate) unsafe fn finish<S: Integers>(&self, s: S, rows: Rows, room: &Room<'_>) {
        // Rows that follow each other are one.
        let rows = match rows {
            Rows { sides: [height, len], strides, .. } if strides == [len; 2] => {
                Rows { sides: [1, height * len], ..rows }
            }
            _ => rows,
        };
        macro_rules! each {
            (|$vector:ident, $at:pat_param, $count:pat_param| $body:expr) => {{
                let Rows { values, sides: [height, len], first, strides } = rows;
                macro_rules! one {
                    ($row:expr, $column:expr, $lanes:expr) => {
                        let $vector = values.add($row * strides[0] + $column);
                        let ($at, $count) = (first + $row * strides[1] + $column, $lanes);
                        $body;
                    };
                }
                let whole = len - len % S::LANES;
                for row in 0..height {
                    let mut column = 0;
                    while column < whole {
                        one!(row, column, S::LANES);
                        column += S::LANES;
                    }
                    if whole < len {
                        one!(row, whole, len - whole);
                    }
                }
            }};
        }
        macro_rules! change {
            (|$y:ident, $at:pat_param, $count:pat_param| $value:expr) => {
                each!(|vector, $at, $count| {
                    let $y = s.load(vector);
                    s.store(vector, $value)
                })
            };
        }
        // SAFETY: the caller's promise.
        vectorized!(s, unsafe {
            let out = room.0;
            for &step in &self.steps {
                match step {
                    Step::Activate(Activation::Gelu) => {
                        change!(|y, _, _| activate(s, Activation::Gelu, y))
                    }
                    Step::Activate(other) => change!(|y, _, _| activate(s, other, y)),
                    Step::Round(there, back) => change!(|y, _, _| back.of(s, there.steps(s, y))),
                    Step::Add(added) => {
                        change!(|y, at, count| s.add(y, s.load_some(added.as_ptr().add(at), count)))
                    }
                    Step::AddBytes(added, scaling) => change!(|y, at, count| {
                        s.add(y, scaling.load(s, added.as_ptr().add(at), count))
                    }),
                }
            }
            match self.quantize {
                Some(quantize) if let Some(table) = self.table => each!(|vector, at, count| {
                    let entries = s.look_up(table, quantize.steps(s, s.load(vector)));
                    s.store_some_u8(out.add(at), count, entries)
                }),
                Some(quantize) => each!(|vector, at, count| {
                    s.store_some_u8(out.add(at), count, quantize.steps(s, s.load(vector)))
                }),
                None => each!(|vector, at, count| {
                    s.store_some(out.cast::<f32>().add(at), count, s.load(vector))
                }),
            }
        })
    }
}
