//! Each op of an open graph, as a bounded one has it.
//!
//! Tracing spells whatever moves elements along an axis that varies as a gather, so slices, padding and reversal here have static axes.

use zmlc_runtime::{DType, Shape, Size};

use super::{Bounder, again, as_given, laid_out};
use crate::{
    Tensor,
    error::{Fault, ensure, refuse},
    ir::{Addressing, Block, Composite, Node, Op, WindowAxis, others},
    passes::permuted,
    sizes::layout::{Held, Kind, Layout, Part, bound, is_alike, padded},
    trace::node::{emit, region},
};

impl Bounder<'_> {
    /// `operands` has all that the node reads.
    pub(super) fn node(
        &mut self,
        block: &Block,
        node: &Node,
        mut operands: Vec<Held>,
    ) -> Result<Vec<Held>, Fault> {
        let (from, to) = (block.shapes(&node.operands), block.shapes(&node.results));
        if let Op::Size(op) = &node.op {
            let made = self.size_op(op, &operands, node.location)?;
            return Ok(Vec::from_iter(
                made.map(|it| as_given(it, &Vec::from_iter(it.shape.extents()))),
            ));
        } else if !from.iter().chain(&to).any(|it| it.varies()) {
            return self.as_static(block, node, &operands);
        }
        let (sizes, mut op) = (to.first().map_or(Vec::new(), |it| self.sizes(it)), node.op.clone());
        let fresh =
            |kind: Kind| Vec::from_iter(sizes.iter().map(|&size| vec![Part::of(size, kind)]));
        let mut ends = Vec::new();
        let axes = match &mut op {
            Op::Reshape => return Ok(vec![self.symbols.reshaped(&operands[0], &sizes)?]),
            Op::Composite(mark) => return self.marked(block, node, mark, operands),
            Op::Gather(addressing) => return self.gather(block, node, addressing, operands),
            Op::Custom(_) | Op::Foreign(_) => {
                refuse!("a custom op or a tap cannot take or give an axis whose size varies")
            }
            &mut Op::Iota { axis } => {
                let mut axes = fresh(Kind::Uniform);
                axes[axis][0].kind = Kind::Free;
                axes
            }
            Op::Broadcast { places } => {
                let mut axes = fresh(Kind::Uniform);
                for (layout, &place) in
                    operands[0].axes.iter().zip(&*places).filter(|it| bound(it.0) != 1)
                {
                    axes[place].clone_from(layout);
                }
                axes
            }
            Op::Transpose { order } => {
                order.iter().map(|&axis| operands[0].axes[axis].clone()).collect()
            }
            op if op.is_elementwise() => self.all_aligned(&mut operands, None)?,
            &mut Op::Concat { axis }
                if from.iter().all(|it| it.dims()[axis].extent().fixed().is_some()) =>
            {
                let mut axes = self.all_aligned(&mut operands, Some(axis))?;
                axes[axis] = fresh(Kind::Free).swap_remove(axis);
                axes
            }
            &mut Op::Concat { axis } => return self.concat(block, node, axis, &operands),
            Op::Slice { .. } | Op::Pad { .. } | Op::Reverse { .. } => {
                let mut axes = fresh(Kind::Free);
                if let Op::Slice { starts, limits, .. } = &mut op {
                    // Only its end varies.
                    for axis in (0..axes.len()).filter(|&it| {
                        from[0].dims()[it].extent().fixed().is_some()
                            && to[0].dims()[it].extent().fixed().is_none()
                    }) {
                        limits[axis] = limits[axis].min(starts[axis] + axes[axis][0].bound);
                        let (own, wanted) = (limits[axis] - starts[axis], axes[axis][0]);
                        axes[axis] = vec![Part::fixed(own)];
                        ends.push((axis, wanted));
                    }
                }
                for axis in
                    (0..axes.len()).filter(|&it| from[0].dims()[it].extent().fixed().is_none())
                {
                    axes[axis].clone_from(&operands[0].axes[axis]);
                    if let Op::Slice { limits, .. } = &mut op {
                        limits[axis] = bound(&axes[axis]);
                    }
                }
                axes
            }
            Op::Reduce { axes: reduced } => {
                let axes = self.exactly(&mut operands[..to.len()], reduced)?;
                others(from[0], reduced).into_iter().map(|axis| axes[axis].clone()).collect()
            }
            Op::Dot(dot) => {
                let mut axes = Vec::new();
                for (&left, &right) in dot.batch[0].iter().zip(&dot.batch[1]) {
                    axes.push(self.symbols.aligned(&mut operands, &[left, right])?);
                }
                for (&left, &right) in dot.summed[0].iter().zip(&dot.summed[1]) {
                    if !is_known(&self.symbols.aligned(&mut operands, &[left, right])?) {
                        operands[0] = self.symbols.declared(&operands[0])?;
                    }
                }
                for (at, &left) in dot.batch[0].iter().enumerate() {
                    axes[at] = self.symbols.aligned(&mut operands, &[left, dot.batch[1][at]])?;
                }
                for side in 0..2 {
                    let kept =
                        others(from[side], &[&dot.batch[side][..], &dot.summed[side]].concat());
                    axes.extend(kept.into_iter().map(|axis| operands[side].axes[axis].clone()));
                }
                axes
            }
            Op::Conv(conv) => {
                ensure!(!from[1].varies(), "a filter's size cannot vary");
                let mut axes = fresh(Kind::Free);
                for (at, &axis) in conv.input[2..].iter().enumerate() {
                    let window = conv.window(at, from[1].dims()[conv.filter[2 + at]].size());
                    axes[conv.output[2 + at]] = self.slid(
                        &mut operands[..1],
                        (from[0], axis),
                        &window,
                        sizes[conv.output[2 + at]],
                    )?;
                }
                axes[conv.output[0]].clone_from(&operands[0].axes[conv.input[0]]);
                axes
            }
            Op::ReduceWindow(windows) => {
                let arrays = &mut operands[..to.len()];
                let mut slid = Vec::new();
                for (axis, window) in
                    windows.iter_mut().enumerate().filter(|it| *it.1 != WindowAxis::STILL)
                {
                    if *window == WindowAxis::RUNNING {
                        let size = self.single(arrays, (from[0], axis))?.bound;
                        *window =
                            WindowAxis { size, padding: [size as i64 - 1, 0], ..WindowAxis::STILL };
                    }
                    slid.push((axis, self.slid(arrays, (from[0], axis), window, sizes[axis])?));
                }
                let mut axes = self.all_aligned(arrays, None)?;
                slid.into_iter().for_each(|(axis, layout)| axes[axis] = layout);
                axes
            }
            Op::Scatter(addressing) => return self.scatter(block, node, addressing, &operands),
            &mut Op::Sort { axis } => return self.sort(block, node, axis, &operands),
            Op::TopK => {
                let keys = self.plain(&operands[0], from[0])?;
                // Of equal keys the first comes first, so padding comes after any that count.
                let keys =
                    self.counts(keys, from[0], &[keys.rank() - 1])?.select(keys, f32::NEG_INFINITY);
                return self.with_plain_results(block, node, |_, shapes| {
                    let more = shapes[0].dim(-1)?.saturating_sub(keys.dim(-1)) as isize;
                    emit(
                        Op::TopK,
                        &[if more > 0 { keys.pad(-1, 0, more, f32::NEG_INFINITY) } else { keys }],
                    )
                    .results(shapes)
                });
            }
            _ => return self.as_static(block, node, &operands),
        };
        let mut results = laid_out(block, node, op, &operands, axes)?;
        for &(axis, part) in &ends {
            results[0] = self.symbols.laid(&results[0], axis, &[part])?;
            results[0].axes[axis] = vec![part];
        }
        if ends.is_empty() { Ok(results) } else { Ok(vec![self.symbols.declared(&results[0])?]) }
    }

    fn all_aligned(
        &mut self,
        values: &mut [Held],
        except: Option<usize>,
    ) -> Result<Vec<Layout>, Fault> {
        let (axes, count) = (0..values[0].axes.len(), values.len());
        let each = |values: &mut [Held]| -> Result<Vec<Layout>, Fault> {
            axes.clone()
                .map(|axis| {
                    if Some(axis) == except {
                        Ok(Layout::new())
                    } else {
                        self.symbols.aligned(values, &vec![axis; count])
                    }
                })
                .collect()
        };
        // Moving one axis may declare others, which the second round takes in.
        each(values).and_then(|_| each(values))
    }

    /// Aligns arrays that are combined along these axes, whose sizes the graph must then know.
    fn exactly(&mut self, arrays: &mut [Held], combined: &[usize]) -> Result<Vec<Layout>, Fault> {
        let axes = self.all_aligned(arrays, None)?;
        if !combined.iter().all(|&axis| is_known(&axes[axis])) {
            arrays[0] = self.symbols.declared(&arrays[0])?;
        }
        self.all_aligned(arrays, None)
    }

    /// Closes one axis up, and gives it.
    fn single(
        &mut self,
        arrays: &mut [Held],
        (shape, axis): (&Shape, usize),
    ) -> Result<Part, Fault> {
        let size = self.size(shape.dims()[axis].extent());
        for held in arrays.iter_mut() {
            *held = self.symbols.closed_up(held, axis, size)?;
        }
        Ok(self.exactly(arrays, &[axis])?[axis][0])
    }

    /// Readies an axis for a window, and gives that of the result, whose size is given.
    fn slid(
        &mut self,
        arrays: &mut [Held],
        place: (&Shape, usize),
        window: &WindowAxis,
        size: Size,
    ) -> Result<Layout, Fault> {
        let mut part = self.single(arrays, place)?;
        let count = |bound: usize| window.outputs(bound.into()).most().max(0) as usize;
        if !part.is_open() {
            return Ok(vec![Part::fixed(count(part.bound))]);
        } else if count(part.bound) < 2 {
            part.bound = (part.bound..).find(|&it| count(it) >= 2).unwrap_or(part.bound);
            for held in arrays.iter_mut() {
                *held = self.symbols.laid(held, place.1, &[part])?;
            }
            self.exactly(arrays, &[place.1])?;
        }
        // A size that is fixed in this bucket is settled by the caller.
        let size = if size.fixed().is_some() { window.outputs(part.size) } else { size };
        Ok(vec![match size.fixed() {
            Some(_) => Part { bound: count(part.bound), size: part.size, kind: Kind::Declared },
            None => Part { bound: count(part.bound), size, kind: Kind::Declared },
        }])
    }

    /// For a plain array whose first axes are those of `shape`: whether each element counts, as far as these axes go.
    fn counts(&mut self, array: Tensor, shape: &Shape, axes: &[usize]) -> Result<Tensor, Fault> {
        let mut counts = Tensor::ones(array.shape.with_dtype(DType::Bool));
        for &axis in axes {
            let size = self.size(shape.dims()[axis].extent());
            if size.fixed().is_none() {
                counts &= array.positions(axis)?.lt(self.symbols.value(size, DType::I32)?);
            }
        }
        Ok(counts)
    }

    /// A mark stays where a kernel would find its operands laid out as the mark's own ops have them.
    fn marked(
        &mut self,
        block: &Block,
        node: &Node,
        mark: &Composite,
        mut operands: Vec<Held>,
    ) -> Result<Vec<Held>, Fault> {
        let last = operands.len() - 1;
        let is_plain = |held: &Held| {
            held.axes.iter().all(|it| matches!(it[..], [part] if part.bound == Part::of(part.size, Kind::Free).bound))
        };
        let known =
            |count: usize| operands[..count].iter().flat_map(|it| &it.axes).all(|it| is_known(it));
        let rows = || operands[0].axes.iter().zip(&operands[last].axes);
        let stays = match mark {
            Composite::Check { .. } => {
                operands[0] = self.symbols.declared(&operands[0])?;
                true
            }
            Composite::Activation(_) | Composite::Norm { .. } | Composite::LookUp { .. } => {
                rows().all(|(a, b)| a == b)
            }
            Composite::IntegerProduct => {
                rows().rev().skip(1).all(|(a, b)| a == b) && !block.types[node.operands[1]].varies()
            }
            Composite::Attention { .. } => operands.iter().all(is_plain) && known(3),
            Composite::Recurrent(_) => operands.iter().all(is_plain) && known(1),
            Composite::Positions
            | Composite::Largest
            | Composite::Suppression
            | Composite::Trees(_) => operands.iter().all(is_plain) && known(last),
            _ => false,
        };
        let axes = operands[last].axes.clone();
        match stays && operands.iter().all(|it| !it.tensor.shape.is_empty()) {
            true => laid_out(block, node, node.op.clone(), &operands, axes),
            false => Ok(operands.split_off(last)),
        }
    }

    fn gather(
        &mut self,
        block: &Block,
        node: &Node,
        addressing: &mut Addressing,
        mut operands: Vec<Held>,
    ) -> Result<Vec<Held>, Fault> {
        let (shape, indices) = (block.types[node.operands[0]], block.types[node.operands[1]]);
        let Addressing { addressed, collapsed, batch, extents } = addressing;
        for &axis in &*addressed {
            let size = self.size(shape.dims()[axis].extent());
            operands[0] = self.symbols.closed_up(&operands[0], axis, size)?;
        }
        let varies = |held: &Held, axis: usize| held.axes[axis].iter().any(Part::is_open);
        let moves =
            addressed.iter().any(|&axis| varies(&operands[0], axis)) || varies(&operands[1], 0);
        if operands.iter().any(|it| it.tensor.shape.is_empty()) {
            return self.with_plain_results(block, node, |_, shapes| {
                Ok(vec![Tensor::splat(shapes[0].clone(), 0)?])
            });
        } else if let (&[axis], true) = (
            &addressed[..],
            moves && addressed == collapsed && batch[0].is_empty() && indices.rank() <= 2,
        ) {
            let Held { tensor, axes } = &operands[1];
            let tensor =
                tensor.squeeze(-1).clamp(0, operands[0].tensor.dim(axis) - 1).convert(DType::I32);
            let Held { tensor, mut axes } = self.symbols.taken(
                &operands[0],
                axis,
                &Held { tensor, axes: axes[..axes.len() - 1].into() },
            )?;
            if indices.rank() == 1 {
                return Ok(vec![Held { tensor, axes }]);
            }
            axes[..=axis].rotate_right(1);
            return Ok(vec![Held { tensor: tensor.move_axis(axis, 0), axes }]);
        }
        // No pass may take such a gather for a view.
        let declared =
            Vec::from_iter(operands[0].axes.iter().map(|it| it.iter().any(Part::is_declared)));
        operands[0] = self
            .symbols
            .declaring(&operands[0], |axis| declared[axis] && !addressed.contains(&axis))?;
        let mut paired = Vec::new();
        for (&ours, &theirs) in batch[0].iter().zip(&batch[1]) {
            paired.push((theirs, self.symbols.aligned(&mut operands, &[ours, theirs])?));
        }
        let mut axes = operands[1].axes[..indices.rank() - 1].to_vec();
        paired.into_iter().for_each(|(axis, layout)| axes[axis] = layout);
        for axis in others(shape, &[&collapsed[..], &batch[0]].concat()) {
            axes.push(if addressed.contains(&axis) {
                vec![Part::fixed(extents[axis])]
            } else {
                operands[0].axes[axis].clone()
            });
            extents[axis] = bound(&axes[axes.len() - 1]);
            ensure!(
                extents[axis] <= operands[0].tensor.dim(axis),
                "a window is longer than its axis"
            );
        }
        laid_out(block, node, Op::Gather(addressing.clone().into()), &operands, axes)
    }

    /// The updates in the padding get an index that is dropped.
    fn scatter(
        &mut self,
        block: &Block,
        node: &Node,
        addressing: &mut Addressing,
        operands: &[Held],
    ) -> Result<Vec<Held>, Fault> {
        let shapes = block.shapes(&node.operands);
        let (array, indices) =
            (self.plain(&operands[0], shapes[0])?, self.plain(&operands[1], shapes[1])?);
        let leading = Vec::from_iter(0..indices.rank() - 1);
        let indices = self.counts(indices, shapes[1], &leading)?.select(indices, -1);
        let Addressing { addressed, collapsed, batch, extents } = addressing;
        let kept = others(shapes[0], &[&collapsed[..], &batch[0]].concat());
        kept.iter()
            .filter(|it| !addressed.contains(it))
            .for_each(|&axis| extents[axis] = array.dim(axis));
        // Sizes that a requirement has made equal may have different bounds.
        let fitted = |x: Tensor, (axis, len): (usize, usize), fill: i32| {
            if x.dim(axis) == len {
                x
            } else {
                x.pad(axis, 0, len as isize - x.dim(axis) as isize, fill)
            }
        };
        let indices = batch[0]
            .iter()
            .zip(&batch[1])
            .fold(indices, |x, (&ours, &theirs)| fitted(x, (theirs, array.dim(ours)), -1));
        let wanted = leading.iter().map(|&axis| indices.dim(axis)).chain(permuted(extents, &kept));
        let updates = wanted
            .enumerate()
            .fold(self.plain(&operands[2], shapes[2])?, |x, axis| fitted(x, axis, 0));
        let op = Op::Scatter(addressing.clone().into());
        self.with_plain_results(block, node, |_, shapes| match updates.shape.is_empty() {
            true => Ok(vec![array]),
            false => again(node, op, &[array, indices, updates], shapes),
        })
    }

    /// Padding sorts last.
    fn sort(
        &mut self,
        block: &Block,
        node: &Node,
        axis: usize,
        operands: &[Held],
    ) -> Result<Vec<Held>, Fault> {
        let shape = block.types[node.operands[0]];
        let mut arrays =
            operands.iter().map(|it| self.plain(it, shape)).collect::<Result<Vec<_>, _>>()?;
        arrays.push(self.counts(arrays[0], shape, &[axis])?);
        let compare = |pairs: Vec<Tensor>| {
            let [own @ .., first, second] = &pairs[..] else { refuse!("a comparison takes pairs") };
            let precedes = self.block(
                &node.regions[0].block,
                &Vec::from_iter(own.iter().map(|&it| as_given(it, &[]))),
            )?[0];
            Ok((vec![*first & (precedes | !*second)], ()))
        };
        let comparator = region(
            arrays.iter().flat_map(|it| [Shape::scalar(it.dtype()), Shape::scalar(it.dtype())]),
            compare,
        )?
        .0;
        let sorted = emit(Op::Sort { axis }, &arrays)
            .region(comparator)
            .results(arrays.iter().map(|it| it.shape.clone()))?;
        self.with_plain_results(block, node, |_, _| Ok(sorted))
    }

    /// Each part is written where the one before it ends, over that one's padding.
    fn concat(
        &mut self,
        block: &Block,
        node: &Node,
        axis: usize,
        operands: &[Held],
    ) -> Result<Vec<Held>, Fault> {
        let mut sizes = self.sizes(block.types[node.results[0]]);
        let (total, mut start, mut parts) = (sizes[axis], Size::from(0), Vec::new());
        for (held, &id) in operands.iter().zip(&node.operands) {
            sizes[axis] = self.size(block.types[id].dims()[axis].extent());
            parts.push((self.symbols.plain(held, &sizes)?.tensor, start));
            start = start + sizes[axis];
        }
        sizes[axis] = total;
        let mut joined = as_given(parts[0].0, &sizes);
        joined.axes[axis][0].bound = parts.iter().map(|it| it.0.dim(axis)).sum::<usize>().max(2);
        joined.tensor = Tensor::zeros(padded(parts[0].0.dtype(), &joined.axes));
        for (part, start) in parts {
            joined.tensor = joined
                .tensor
                .dynamic_update(part, [(axis, self.symbols.value(start, DType::I32)?)]);
        }
        let plain = [Part::of(total, Kind::Free)];
        if !is_alike(&joined.axes[axis], &plain) {
            joined = self.symbols.laid(&joined, axis, &plain)?;
        }
        Ok(vec![self.symbols.declared(&joined)?])
    }
}

/// Whether the graph says how much of an axis counts.
fn is_known(layout: &[Part]) -> bool {
    layout.iter().all(|it| it.is_declared() || !it.is_open())
}
