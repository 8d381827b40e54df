//! Calls whose sizes are known only when they are made.
//!
//! Such a call's buffers have the sizes of their bounds, and hold their elements from the start on, with no gaps.

#![allow(missing_docs)]

use serde::{Deserialize, Serialize};

use crate::{
    Access, ByteWindow, Call, ConvLayout, Description, Instruction, LinkedInput, MapCall,
    PoolLayout, Slide, Walk,
};

/// A size, a stride or an offset of `COMPUTED + n` stands for the value of step `n`.
pub const COMPUTED: usize = 1 << 56;

/// Since version 6. The ends of the description's `parts` may be computed too.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SizedCall {
    pub call: Call,
    pub steps: Vec<SizeStep>,
    /// The bytes that it fills of each output.
    pub outputs: Vec<usize>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum SizeStep {
    Number(i64),
    /// The i64 in the buffer at this place, kept from 0 to a bound.
    Given(u8, usize),
    /// Of earlier steps, like the next.
    Add([usize; 2]),
    Multiply([usize; 2]),
}

/// Since version 6. Copies runs of bytes from its operand to its output, and may leave gaps in that.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CopyCall {
    /// Each loop's turns, and its strides in the operand and in the output. The last is the innermost.
    pub loops: Vec<[usize; 3]>,
    pub run: usize,
}

/// Since version 6. It takes f32 rows, each tree's first node and depth, each node's first child and twice its feature, each node's
/// threshold, and each node's values. A row goes to the second child if its feature is above the threshold, or is NaN and the
/// doubled feature has 1 added. Tree `t` adds its leaf's values to the row's outputs from `t % period * width` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TreesCall {
    pub features: usize,
    pub width: usize,
    pub period: usize,
}

/// The values of a call's steps.
struct Values {
    all: Vec<i64>,
    has_empty_axis: bool,
}

impl Values {
    fn of(&self, number: usize) -> i64 {
        number
            .checked_sub(COMPUTED)
            .and_then(|step| self.all.get(step))
            .copied()
            .unwrap_or(number as i64)
    }

    fn offsets<'a>(&self, numbers: impl IntoIterator<Item = &'a mut usize>) {
        numbers.into_iter().for_each(|it| *it = self.of(*it) as usize);
    }

    fn sizes<'a>(&mut self, numbers: impl IntoIterator<Item = &'a mut usize>) {
        for number in numbers {
            *number = self.of(*number) as usize;
            self.has_empty_axis |= *number == 0;
        }
    }

    fn slides(&mut self, images: &mut usize, slides: &mut [Slide; 2]) {
        self.sizes(
            slides.iter_mut().flat_map(|it| [&mut it.inputs, &mut it.outputs]).chain([images]),
        );
    }

    fn conv(&mut self, ConvLayout { images, slides, strides, .. }: &mut ConvLayout) {
        self.slides(images, slides);
        self.offsets(strides);
    }

    fn pool(&mut self, PoolLayout { images, slides, channels, .. }: &mut PoolLayout) {
        self.slides(images, slides);
        self.sizes([channels]);
    }

    fn access(&self, Access { start, walks }: &mut Access) {
        let each = walks.iter_mut().flat_map(|walk| match walk {
            Walk::Stride(stride) => std::slice::from_mut(stride),
            Walk::Table(offsets) => offsets,
        });
        each.chain([start]).filter(|it| **it > 0).for_each(|it| *it = self.of(*it as usize));
    }

    fn map(&mut self, map: &mut MapCall) {
        for nest in &mut map.nests {
            self.offsets(&mut nest.sizes);
            nest.accesses_mut().for_each(|access| self.access(access));
            for instruction in &mut nest.code {
                if let Instruction::Take(take) = instruction {
                    self.offsets([&mut take.stride, &mut take.rows]);
                }
            }
        }
        map.nests.retain(|nest| nest.turns() > 0);
        self.has_empty_axis |= map.nests.is_empty();
    }

    fn call(&mut self, call: &mut Call) {
        match call {
            Call::Project { branches, .. } => {
                branches.iter_mut().for_each(|it| self.sizes(&mut it.affine.matrix.sizes))
            }
            Call::Attention(call) | Call::NarrowAttention(call) => {
                self.sizes(call.layout.queries.iter_mut().chain(&mut call.layout.keys));
                self.offsets(
                    call.layout
                        .strides
                        .as_flattened_mut()
                        .iter_mut()
                        .chain(call.mask.iter_mut().flat_map(|it| &mut it.strides)),
                );
            }
            Call::Rope(layout) => self.sizes([&mut layout.run]),
            Call::Dot(layout) => {
                for [size, strides @ ..] in &mut layout.batch {
                    self.sizes([size]);
                    self.offsets(strides);
                }
                self.sizes(&mut layout.sizes);
                self.offsets(layout.strides.as_flattened_mut());
            }
            Call::Conv(call) => self.conv(&mut call.layout),
            Call::Convs(calls) => calls.iter_mut().for_each(|it| self.conv(&mut it.layout)),
            Call::Linked(call) => {
                if let LinkedInput::Mapped(map) = &mut call.input {
                    self.map(map);
                }
                self.conv(&mut call.conv.layout);
            }
            Call::Pool(layout) => self.pool(layout),
            Call::Bytes(call) => match &mut call.window {
                ByteWindow::Integers(layout, _) => self.conv(layout),
                ByteWindow::Floats(conv) => self.conv(&mut conv.layout),
                ByteWindow::Pool(layout) => self.pool(layout),
            },
            Call::Integer(call) => self.sizes(&mut call.sizes),
            Call::Map(map) | Call::MapToBytes(map) => self.map(map),
            Call::Recurrent(call) => self.sizes(&mut call.sizes),
            Call::LookUps(calls) => calls.iter_mut().for_each(|it| self.offsets(&mut it.ids)),
            Call::Copy(call) => {
                self.offsets(call.loops.as_flattened_mut().iter_mut().chain([&mut call.run]))
            }
            Call::Suppress(sizes) => self.sizes(sizes),
            Call::Largest(sizes) => self.sizes(sizes),
            _ => {}
        }
    }
}

/// A [`SizedCall`] at the sizes of one call.
pub struct Resolved {
    pub description: Description,
    pub outputs: Vec<usize>,
    /// Such a call has nothing to compute its outputs from, if it has any.
    pub has_empty_axis: bool,
}

impl SizedCall {
    /// `own` is its description, and `given` reads the i64 at a place. `None` if that fails, or a step takes a later one.
    pub fn resolved(
        &self,
        own: &Description,
        given: &dyn Fn(u8) -> Option<i64>,
    ) -> Option<Resolved> {
        let mut values =
            Values { all: Vec::with_capacity(self.steps.len()), has_empty_axis: false };
        for step in &self.steps {
            let of = |at: usize| values.all.get(at).copied();
            values.all.push(match *step {
                SizeStep::Number(number) => number,
                SizeStep::Given(place, bound) => given(place)?.min(bound as i64).max(0),
                SizeStep::Add([a, b]) => of(a)?.saturating_add(of(b)?),
                SizeStep::Multiply([a, b]) => of(a)?.saturating_mul(of(b)?),
            });
        }
        let mut description =
            Description::new(own.buffers.clone(), own.feeders.clone(), self.call.clone());
        let mut outputs = self.outputs.clone();
        description.parts.clone_from(&own.parts);
        values.offsets(
            description
                .parts
                .iter_mut()
                .flatten()
                .flat_map(|it| [&mut it.start, &mut it.end])
                .chain(&mut outputs),
        );
        values.call(&mut description.call);
        Some(Resolved { description, outputs, has_empty_axis: values.has_empty_axis })
    }
}
