//! The axes of each kind of kernel call.

use zmlc_kernel_abi::{
    AffineCall, AttentionCall, BranchCall, ByteStep, ByteWindow, BytesCall, Call, ConvCall,
    ConvLayout, DotLayout, Encoding, Feeder, IntegerCall, LinkedCall, LinkedInput, Method,
    NormCall, PoolLayout, RecurrentCall, Slide,
};

use super::axes::Axes;
use crate::{
    ir::{Digit, WindowAxis},
    sizes::frames::Frame,
};

/// Counts through a call's operands.
struct Cursor(usize);

impl Cursor {
    /// Passes over so many, and gives the first.
    fn skip(&mut self, count: usize) -> usize {
        self.0 += count;
        self.0 - count
    }

    fn optional(&mut self, is_there: bool) -> Option<usize> {
        is_there.then(|| self.skip(1))
    }

    fn norm(&mut self, norm: &Option<NormCall>) {
        self.skip(norm.map_or(0, |it| 1 + usize::from(it.bias.is_some())));
    }

    fn affine(&mut self, call: &AffineCall) {
        self.skip(1 + usize::from(call.matrix.layer.is_none()) + usize::from(call.bias.is_some()));
    }

    /// Gives the residual.
    fn branch(&mut self, call: &BranchCall) -> Option<usize> {
        [call.affine].iter().chain(&call.factor).for_each(|it| self.affine(it));
        self.optional(call.residual)
    }

    /// Likewise.
    fn stage(&mut self, call: &ConvCall) -> Option<usize> {
        self.skip(1 + usize::from(call.bias));
        self.optional(call.residual.is_some())
    }
}

/// The strides of an array of these sizes with no gaps.
fn dense<const N: usize>(sizes: [usize; N]) -> [usize; N] {
    std::array::from_fn(|axis| sizes[axis + 1..].iter().product())
}

impl Axes {
    /// Puts formulas in the place of the call's numbers. `None` if it cannot take the sizes of its operands.
    pub(super) fn describe(&mut self, call: &mut Call, feeders: &[Feeder]) -> Option<()> {
        let out = self.result(0);
        match call {
            Call::Project { norm, branches } => self.project(feeders, norm, branches),
            Call::Norm(_) | Call::Widen(_) => self.rows(&[(0, 1), (out, 1)]),
            Call::Range => self.rows(&[(0, 1)]),
            Call::Blocks(call) => self.rows(&[(0, call.sizes[1]), (out, call.sizes[0])]),
            Call::Trees(call) => self.rows(&[(0, call.features), (out, call.width * call.period)]),
            Call::LookUp(table) => self.rows(&[(0, 1), (out, table.sizes[1])]),
            Call::LookUps(calls) => calls.iter_mut().enumerate().try_for_each(|(at, call)| {
                let [start, count, stride] = &mut call.ids;
                self.arrays[2 * at].is_strided = true;
                self.axis(count, &[(2 * at, *stride), (out + at, call.table.sizes[1])])?;
                self.strides(2 * at, [start, stride])
            }),
            // The result's length is left as it is, since only what the count says is read.
            Call::Positions => self.rows(&[(0, 1)]),
            Call::Largest([rows, len, count]) => {
                self.axis(rows, &[(0, *len), (out, *count)])?;
                self.axis(len, &[(0, 1)])
            }
            Call::Suppress([groups, boxes]) => {
                self.axis(groups, &[(0, *boxes), (1, 4 * *boxes)])?;
                self.axis(boxes, &[(0, 1), (1, 4)])
            }
            Call::Rope(layout) => {
                let (row, positions) =
                    (layout.run * layout.width, self.arrays[1].len / layout.pairs);
                self.rows(&[(0, positions * row), (out, positions * row)])?;
                self.axis(
                    &mut { positions },
                    &[(0, row), (out, row), (1, layout.pairs), (2, layout.pairs)],
                )?;
                self.axis(&mut layout.run, &[(0, layout.width), (out, layout.width)])
            }
            Call::Attention(call) | Call::NarrowAttention(call) => self.attention(call),
            Call::Dot(layout) => self.dot(layout),
            Call::Conv(call) => {
                let residual = Cursor(1).stage(call);
                self.conv(&mut call.layout, (0, 1), &[Some((out, 1)), residual.map(|it| (it, 1))])
            }
            Call::Convs(calls) => {
                let (mut cursor, mut input, count) = (Cursor(1), 0, calls.len());
                for (at, call) in calls.iter_mut().enumerate() {
                    let made = if at + 1 == count {
                        out
                    } else {
                        self.between(call.layout.output_sizes().iter().product())
                    };
                    let residual = cursor.stage(call);
                    self.conv(
                        &mut call.layout,
                        (input, 1),
                        &[Some((made, 1)), residual.map(|it| (it, 1))],
                    )?;
                    input = made;
                }
                Some(())
            }
            Call::Linked(call) => self.linked(call),
            Call::Pool(layout) => self.pool(layout, &[out]),
            Call::Integer(call) => self.integer(call),
            Call::Bytes(call) => self.bytes(call),
            Call::Map(map) | Call::MapToBytes(map) => self.map(map, out),
            Call::Recurrent(call) => self.recurrent(call),
            _ => None,
        }
    }

    fn project(
        &mut self,
        feeders: &[Feeder],
        norm: &Option<NormCall>,
        branches: &mut [BranchCall],
    ) -> Option<()> {
        let mut cursor = Cursor(1);
        let [rows, columns] =
            feeders.first().map_or(&branches[0], |it| &it.branch).affine.matrix.sizes;
        if let ([branch], true) = (
            &mut *branches,
            feeders.is_empty() && norm.is_none() && !self.arrays[1].storage.frame.is_whole(),
        ) {
            // The matrix is an activation.
            let matrix = branch.affine.matrix;
            (matches!(matrix.encoding, Encoding::Dense(_))
                && self.arrays[1].len == rows * columns
                && branch.factor.is_none()
                && matrix.layer.is_some())
            .then_some(())?;
            let (bias, residual) = (branch.affine.bias.map(|_| 2), cursor.branch(branch));
            let results = Vec::from_iter([self.result(0)].into_iter().chain(residual));
            self.rows(&Vec::from_iter(
                [(0, columns)].into_iter().chain(results.iter().map(|&it| (it, rows))),
            ))?;
            let [own_rows, own_columns] = &mut branch.affine.matrix.sizes;
            self.axis(
                own_rows,
                &Vec::from_iter(
                    results.into_iter().chain(bias).map(|it| (it, 1)).chain([(1, columns)]),
                ),
            )?;
            return self.axis(own_columns, &[(0, 1), (1, 1)]);
        }
        // All steps have the same tokens, unless a reshape lies between two.
        let (mut widths, mut width) = (vec![(0, columns)], columns);
        for Feeder { norm, branch } in feeders {
            let [rows, columns] = branch.affine.matrix.sizes;
            (columns == width).then_some(())?;
            cursor.norm(norm);
            widths.extend(cursor.branch(branch).map(|it| (it, rows)));
            width = rows;
        }
        cursor.norm(norm);
        for (at, branch) in branches.iter().enumerate() {
            let [rows, columns] = branch.affine.matrix.sizes;
            (columns == width).then_some(())?;
            widths.extend(
                cursor.branch(branch).into_iter().chain([self.result(at)]).map(|it| (it, rows)),
            );
        }
        self.rows(&widths)
    }

    fn attention(
        &mut self,
        AttentionCall { layout, window, mask, .. }: &mut AttentionCall,
    ) -> Option<()> {
        let (mut cursor, out, [q, k, v]) = (Cursor(3), self.result(0), layout.strides);
        let starts = cursor.optional(window.is_some()).filter(|&it| self.arrays[it].len > 1);
        let masked = cursor.optional(mask.is_some()).zip(mask.map(|it| it.strides));
        (0..3).chain(masked.map(|it| it.0)).for_each(|at| self.arrays[at].is_strided = true);
        let ([_, heads, len], width) = (layout.queries, layout.widths[1]);
        let own = if layout.heads_inside {
            [len * heads * width, width, heads * width]
        } else {
            [heads * len * width, len * width, width]
        };
        let with_mask = |through: &[(usize, usize)], axis: usize| {
            Vec::from_iter(through.iter().copied().chain(masked.map(|it| (it.0, it.1[axis]))))
        };
        let all = |axis: usize| {
            with_mask(&[(0, q[axis]), (1, k[axis]), (2, v[axis]), (out, own[axis])], axis)
        };
        self.axis(
            &mut layout.queries[0],
            &[all(0), Vec::from_iter(starts.map(|it| (it, 1)))].concat(),
        )?;
        if layout.keys[0] == heads {
            self.axis(&mut layout.queries[1], &all(1))?;
            layout.keys[0] = layout.queries[1];
        }
        self.axis(&mut layout.queries[2], &with_mask(&[(0, q[2]), (out, own[2])], 2))?;
        self.axis(&mut layout.keys[1], &with_mask(&[(1, k[2]), (2, v[2])], 3))?;
        layout
            .strides
            .iter_mut()
            .enumerate()
            .try_for_each(|(at, strides)| self.strides(at, strides))?;
        masked
            .zip(mask.as_mut())
            .map_or(Some(()), |((at, _), mask)| self.strides(at, &mut mask.strides))
    }

    fn dot(&mut self, DotLayout { batch, sizes, strides, .. }: &mut DotLayout) -> Option<()> {
        let (out, [left, right]) = (self.result(0), *strides);
        let [rows, columns, depth] = sizes;
        self.arrays[..2].iter_mut().for_each(|it| it.is_strided = true);
        let mut stride = *rows * *columns;
        self.axis(rows, &[(0, left[0]), (out, *columns)])?;
        self.axis(columns, &[(1, right[0]), (out, 1)])?;
        self.axis(depth, &[(0, left[1]), (1, right[1])])?;
        for [size, left, right] in batch.iter_mut().rev() {
            let own = stride;
            stride *= *size;
            self.axis(size, &[(0, *left), (1, *right), (out, own)])?;
        }
        (0..2).try_for_each(|side| {
            self.strides(
                side,
                strides[side].iter_mut().chain(batch.iter_mut().map(|it| &mut it[1 + side])),
            )
        })
    }

    /// A window over `input`, which has these strides along the images, down and across. So has each of `results`.
    fn slide(
        &mut self,
        (images, slides): (&mut usize, &mut [Slide; 2]),
        (input, strides): (usize, [usize; 3]),
        results: &[(usize, [usize; 3])],
    ) -> Option<()> {
        let through = |axis: usize| Vec::from_iter(results.iter().map(|it| (it.0, it.1[axis])));
        self.axis(images, &[through(0), vec![(input, strides[0])]].concat())?;
        for (slide, axis) in slides.iter_mut().zip(1..) {
            let window = WindowAxis {
                size: slide.taps,
                stride: slide.stride,
                padding: [slide.pad, slide.after],
                dilation: slide.dilation,
                spread: slide.spread,
            };
            let mut read = vec![(input, strides[axis])];
            read.extend(through(axis).into_iter().filter(|_| window == WindowAxis::STILL));
            let frame = self.found(slide.inputs, &read)?;
            let slid = frame.slid([slide.inputs, slide.outputs], &window)?;
            self.impose(&mut slide.inputs, &frame, &read[..1]);
            self.impose(&mut slide.outputs, &slid, &through(axis));
        }
        Some(())
    }

    /// Each array comes with the number of channels that one of its elements holds.
    fn conv(
        &mut self,
        layout: &mut ConvLayout,
        (input, packing): (usize, usize),
        results: &[Option<(usize, usize)>],
    ) -> Option<()> {
        let [image, down, across, _] = dense(layout.output_sizes());
        let results = Vec::from_iter(
            results
                .iter()
                .flatten()
                .map(|&(array, packing)| (array, [image, down, across].map(|it| it / packing))),
        );
        let is_dense = layout.is_dense();
        self.arrays[input].is_strided = !is_dense && layout.filter.method == Method::Direct;
        if is_dense {
            layout.strides = dense(layout.input_sizes());
        }
        let mut strides = [0, 1, 2].map(|axis| layout.strides[axis] / packing);
        self.slide((&mut layout.images, &mut layout.slides), (input, strides), &results)?;
        let storage = self.arrays[input].wanted()?;
        for (own, stride) in layout.strides.iter_mut().zip(&mut strides) {
            let size = self.formulas.offset(&storage, *stride as i64) * packing;
            *own = self.formulas.code(size);
        }
        if is_dense { Some(()) } else { self.strides(input, [&mut layout.strides[3]]) }
    }

    fn linked(&mut self, LinkedCall { input, conv, narrows }: &mut LinkedCall) -> Option<()> {
        let (first, input) = match input {
            LinkedInput::Wide => (1, (0, 1)),
            LinkedInput::Narrow => (1, (0, 2)),
            LinkedInput::Mapped(map) => {
                let made = self.between(conv.layout.input_sizes().iter().product());
                self.map(map, made)?;
                (map.operands.len(), (made, 1))
            }
        };
        let (before, residual) = (self.arrays[input.0].frame()?, Cursor(first).stage(conv));
        self.conv(
            &mut conv.layout,
            input,
            &[Some((self.result(0), 1 + usize::from(*narrows))), residual.map(|it| (it, 1))],
        )?;
        // The map has been sized, so it can get no further digit.
        (input.0 == 0 || self.arrays[input.0].frame()?.digits().len() == before.digits().len())
            .then_some(())
    }

    fn pool(
        &mut self,
        PoolLayout { images, slides, channels, .. }: &mut PoolLayout,
        results: &[usize],
    ) -> Option<()> {
        let [from, to] = [slides.map(|it| it.inputs), slides.map(|it| it.outputs)]
            .map(|[down, across]| [down * across * *channels, across * *channels, *channels]);
        self.slide(
            (images, slides),
            (0, from),
            &Vec::from_iter(results.iter().map(|&it| (it, to))),
        )?;
        self.axis(channels, &Vec::from_iter([0].iter().chain(results).map(|&it| (it, 1))))
    }

    fn integer(&mut self, call: &mut IntegerCall) -> Option<()> {
        let (mut cursor, [1, tokens, depth]) =
            (Cursor(2 + 2 * usize::from(call.quantize.is_some())), &mut call.sizes)
        else {
            return None;
        };
        let mut widths = vec![(0, *depth)];
        for (at, branch) in call.branches.iter().enumerate() {
            cursor.skip(2 + usize::from(branch.offsets));
            if let Some(rescale) = branch.rescale {
                cursor.skip(1 + usize::from(rescale.bias));
                widths.extend(cursor.optional(rescale.residual).map(|it| (it, branch.outputs)));
                cursor.skip(2 * usize::from(rescale.quantize.is_some()));
            }
            widths.push((self.result(at), branch.outputs));
        }
        self.axis(tokens, &widths)
    }

    fn bytes(&mut self, call: &mut BytesCall) -> Option<()> {
        let (mut cursor, mut results) = (Cursor(3), vec![self.result(0)]);
        match &call.window {
            ByteWindow::Integers(..) => _ = cursor.skip(4),
            ByteWindow::Floats(conv) => _ = cursor.stage(conv),
            ByteWindow::Pool(_) => {}
        }
        for step in &call.steps {
            match step {
                ByteStep::Activate(_) => {}
                ByteStep::Round(..) => _ = cursor.skip(4),
                ByteStep::Add => results.push(cursor.skip(1)),
                ByteStep::AddBytes(_) => results.push(cursor.skip(3)),
            }
        }
        let layout = match &mut call.window {
            ByteWindow::Integers(layout, _) | ByteWindow::Floats(ConvCall { layout, .. }) => layout,
            ByteWindow::Pool(layout) => return self.pool(layout, &results),
        };
        // Each image may have a scale of its own.
        if self.arrays[2].len > 1 {
            self.axis(&mut { layout.images }, &[(0, dense(layout.input_sizes())[0]), (2, 1)])?;
        }
        self.conv(layout, (0, 1), &Vec::from_iter(results.into_iter().map(|it| Some((it, 1)))))
    }

    fn recurrent(
        &mut self,
        RecurrentCall { cell, sizes: [steps, batch, width], .. }: &mut RecurrentCall,
    ) -> Option<()> {
        let (out, row, all) = (self.result(0), cell.gates() * *width, *steps + cell.memories());
        let frame = self.found(*steps, &[(0, *batch * row)]).filter(|it| it.is_prefix(*steps))?;
        // A last memory follows the last step's state.
        let size = frame.closed_up(*steps, &mut |it| it.size) + cell.memories();
        let states =
            Frame::new((!frame.is_whole()).then_some(Digit { stride: 1, bound: all, size }))?;
        self.impose(steps, &frame, &[(0, *batch * row)]);
        self.impose(&mut { all }, &states, &[(out, *batch * *width)]);
        let first = (3..4 + cell.memories()).map(|it| (it, *width));
        self.axis(batch, &Vec::from_iter([(0, row), (out, *width)].into_iter().chain(first)))
    }
}
