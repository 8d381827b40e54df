//! A kernel call as axes, each of which runs through some of its arrays with a stride. From those follow its true sizes and strides.

use zmlc_runtime::{Shape, Size};

use super::{Formulas, Sizer, Storage, place};
use crate::{
    ir::{Node, Op, ValueId},
    passes::Builder,
    sizes::frames::Frame,
};

/// One that a call reads, writes, or keeps to itself.
pub(super) struct Array {
    pub len: usize,
    /// As it is given.
    pub storage: Storage,
    /// The digits of the axes that run through it.
    pub needed: Vec<Frame>,
    /// Whether the call takes strides for it, so that it may have gaps.
    pub is_strided: bool,
    /// Whether some axis needs it closed up all the same.
    must_close: bool,
}

/// The arrays of a call are its operands, in the kernel's order, then its results, and then any of its own.
pub(super) struct Axes {
    pub arrays: Vec<Array>,
    pub operands: usize,
    pub formulas: Formulas,
}

impl Array {
    fn new(len: usize, storage: Storage) -> Array {
        Array { len, storage, needed: Vec::new(), is_strided: false, must_close: false }
    }

    /// With all digits that it has, or gets from the call.
    pub fn frame(&self) -> Option<Frame> {
        Frame::joined([&self.storage.frame].into_iter().chain(&self.needed))
    }

    /// That in which the call finds it.
    pub fn wanted(&self) -> Option<Storage> {
        match self.is_strided && !self.must_close {
            true => Some(self.storage.clone()),
            false => Some(Storage { frame: self.frame()?, is_closed_up: true }),
        }
    }
}

impl Axes {
    /// The index of a result among the arrays.
    pub fn result(&self, at: usize) -> usize {
        self.operands + at
    }

    /// Adds an array that lies between two steps of the call.
    pub fn between(&mut self, len: usize) -> usize {
        self.arrays.push(Array::new(len, Storage::default()));
        self.arrays.len() - 1
    }

    /// The digits that these arrays have along an axis, each with its stride.
    pub fn found(&self, size: usize, through: &[(usize, usize)]) -> Option<Frame> {
        let own = through
            .iter()
            .filter(|it| it.1 > 0)
            .map(|&(array, stride)| self.arrays[array].frame()?.along(size, stride));
        Frame::joined(&own.collect::<Option<Vec<_>>>()?)
    }

    /// Gives these arrays an axis with these digits, and replaces its size with the true one.
    pub fn impose(&mut self, size: &mut usize, frame: &Frame, through: &[(usize, usize)]) {
        for &(array, stride) in through.iter().filter(|it| it.1 > 0) {
            let array = &mut self.arrays[array];
            let has_all = array.storage.is_closed_up
                && array
                    .storage
                    .frame
                    .along(*size, stride)
                    .is_some_and(|it| it.digits().len() == frame.digits().len());
            array.must_close |= !frame.is_prefix(*size) && !has_all;
            array.needed.push(frame.scaled(stride));
        }
        let count = self.formulas.count(frame, *size);
        *size = self.formulas.code(count);
    }

    /// Both in one step.
    pub fn axis(&mut self, size: &mut usize, through: &[(usize, usize)]) -> Option<()> {
        let frame = self.found(*size, through)?;
        self.impose(size, &frame, through);
        Some(())
    }

    /// Arrays that each have as many rows, of these widths.
    pub fn rows(&mut self, widths: &[(usize, usize)]) -> Option<()> {
        self.axis(&mut self.arrays[widths[0].0].len.checked_div(widths[0].1)?, widths)
    }

    /// Replaces strides in an array with the true ones. All its axes must have been given.
    pub fn strides<'a>(
        &mut self,
        array: usize,
        strides: impl IntoIterator<Item = &'a mut usize>,
    ) -> Option<()> {
        let storage = self.arrays[array].wanted()?;
        for stride in strides {
            let own = self.formulas.offset(&storage, *stride as i64);
            *stride = self.formulas.code(own);
        }
        Some(())
    }
}

impl Sizer {
    pub(super) fn kernel(&mut self, build: &mut Builder<'_>, mut node: Node) -> Option<()> {
        let values = node.kernel()?.1;
        let Op::Kernel(kernel) = &mut node.op else { return None };
        let description = &mut kernel.description;
        if node.operands.iter().all(|&id| self.masker.frame(id).is_whole())
            && !super::maps::takes(&description.call)
        {
            build.nodes.push(node);
            return Some(());
        }
        kernel.in_place.is_empty().then_some(())?;
        let array = |&id: &ValueId| Array::new(build.types[id].len(), self.storage(id));
        let arrays = values.iter().chain(&node.results).map(array).collect();
        let mut axes = Axes { arrays, operands: values.len(), formulas: Formulas::default() };
        description.parts.resize(values.len(), None);
        // Joined weights are parts of one array of bytes.
        for (at, part) in description
            .parts
            .iter()
            .enumerate()
            .filter(|it| self.masker.frame(values[it.0]).is_whole())
        {
            axes.arrays[at].len = part.as_ref().map_or(axes.arrays[at].len, |it| it.len() / 4);
        }
        axes.describe(&mut description.call, &description.feeders)?;

        let Axes { arrays, mut formulas, .. } = axes;
        let bytes = |formulas: &mut Formulas, shape: &Shape, storage: &Storage, offset: usize| {
            let size: Size = formulas.offset(storage, (offset / shape.dtype().size()) as i64)
                * shape.dtype().size();
            formulas.code(size)
        };
        let mut operands = Vec::new();
        for (at, (array, &value)) in arrays.iter().zip(&values).enumerate() {
            // A digit that no axis runs through would have its padding read.
            let needed = Frame::joined(&array.needed)?;
            array
                .storage
                .frame
                .digits()
                .iter()
                .all(|own| needed.digits().iter().any(|it| it.span() == own.span()))
                .then_some(())?;
            let (wanted, shape, part) =
                (array.wanted()?, build.types[value], &mut description.parts[at]);
            (part.is_none()
                || !array.storage.frame.is_whole()
                || wanted.frame.is_prefix(array.len))
            .then_some(())?;
            let stored = if array.storage.frame.is_whole() && part.is_some() {
                value
            } else {
                self.stored(build, value, &wanted)?
            };
            description.buffers[at] = place(&mut operands, stored)?;
            if array.is_strided {
                part.iter_mut()
                    .filter(|_| !wanted.frame.is_whole())
                    .for_each(|it| it.start = bytes(&mut formulas, shape, &wanted, it.start));
            } else if !wanted.frame.is_whole() {
                let (start, len) =
                    part.as_ref().map_or((0, shape.dtype().size()), |it| (it.start, 4));
                let end = formulas.count(&wanted.frame, array.len) * len + start;
                *part = Some(start..formulas.code(end));
            }
        }
        let mut outputs = Vec::new();
        for (array, &id) in arrays[values.len()..].iter().zip(&node.results) {
            let (storage, shape) = (
                Storage {
                    frame: Frame::new(array.frame()?.digits().iter().copied())?,
                    is_closed_up: true,
                },
                build.types[id],
            );
            outputs.push(bytes(
                &mut formulas,
                shape,
                &Storage { frame: array.frame()?, is_closed_up: true },
                shape.byte_size(),
            ));
            self.set_storage(build, id, storage);
        }
        self.emit(build, Node { operands, ..node }, formulas, outputs)
    }
}
