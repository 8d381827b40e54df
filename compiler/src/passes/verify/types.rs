//! The types that each op takes and gives.

use zmlc_runtime::{DType, Shape};

use super::same_types;
use crate::{
    error::{Fault, ensure},
    ir::{
        Addressing, Binary, Block, Collective, Composite, Conv, Dot, Fft, Function, Node, Op,
        Unary, WindowAxis, others,
    },
};

pub(super) fn check(block: &Block, node: &Node, functions: &[Function]) -> Result<(), Fault> {
    let (operands, results) = (block.shapes(&node.operands), block.shapes(&node.results));
    let fits = match (&node.op, &results[..]) {
        (op, &[result]) if op.is_elementwise() => elementwise(op, &operands, result),
        (op, _) => fits(op, &operands, &results, functions) == Some(true),
    };
    ensure!(fits, "it cannot make {results:?} of {operands:?}");

    let signature = |block: &Block| [&block.arguments, &block.results].map(|ids| block.shapes(ids));
    let found: Vec<_> = node.regions.iter().map(|region| signature(&region.block)).collect();
    let wanted = regions(node, &operands, &results);
    let same =
        |(found, wanted): (&Vec<&Shape>, &Vec<Shape>)| same_types(found, &Vec::from_iter(wanted));
    ensure!(
        found.len() == wanted.len()
            && found.as_flattened().iter().zip(wanted.as_flattened()).all(same),
        "its regions have the types {found:?} instead of {wanted:?}"
    );
    Ok(())
}

fn sizes(shape: &Shape) -> Vec<usize> {
    shape.sizes().collect()
}

/// The sizes of these axes, if the shape has them and none comes twice.
fn picked(shape: &Shape, axes: &[usize]) -> Option<Vec<usize>> {
    let size = |(at, axis): (usize, &usize)| {
        Some(shape.dims().get(*axis).filter(|_| !axes[..at].contains(axis))?.size())
    };
    axes.iter().enumerate().map(size).collect()
}

/// Likewise, if they are all its axes.
fn ordered(shape: &Shape, axes: &[usize]) -> Option<Vec<usize>> {
    picked(shape, axes).filter(|_| axes.len() == shape.rank())
}

/// The sizes of the other axes.
fn rest(shape: &Shape, axes: &[usize]) -> Option<Vec<usize>> {
    picked(shape, axes).and(picked(shape, &others(shape, axes)))
}

fn is(shape: &Shape, dtype: DType, sizes: &[usize]) -> bool {
    shape.dtype() == dtype && shape.sizes().eq(sizes.iter().copied())
}

fn elementwise(op: &Op, operands: &[&Shape], result: &Shape) -> bool {
    let (dtypes, out) = (Vec::from_iter(operands.iter().map(|it| it.dtype())), result.dtype());
    operands.iter().all(|operand| operand.sizes().eq(result.sizes()))
        && match (op, &dtypes[..]) {
            (Op::Unary(Unary::IsFinite), &[x]) => x.is_float() && out == DType::Bool,
            (Op::Unary(Unary::Abs | Unary::Real | Unary::Imag), &[x]) => out == x.real(),
            (Op::Unary(_) | Op::ReducePrecision { .. }, &[x]) => out == x,
            (Op::Binary(Binary::Complex), &[a, b]) => out.is_complex() && [a, b] == [out.real(); 2],
            (Op::Binary(_), &[a, b]) => [a, b] == [out; 2],
            (Op::Compare(_), &[a, b]) => a == b && out == DType::Bool,
            (Op::Select, all) => all == [DType::Bool, out, out],
            (Op::Clamp, all) => all == [out; 3],
            (Op::Convert, [_]) | (Op::Map, [_, ..]) => true,
            _ => false,
        }
}

/// `None` is as false.
fn fits(op: &Op, operands: &[&Shape], results: &[&Shape], functions: &[Function]) -> Option<bool> {
    Some(match (op, operands, results) {
        (Op::Constant(array), [], [out]) => array.shape().same_type(out),
        (Op::Iota { axis }, [], [out]) => *axis < out.rank(),
        (Op::Bitcast, [x], [out]) => {
            let [narrow, wide] =
                if x.dtype().bits() < out.dtype().bits() { [x, out] } else { [out, x] };
            let pieces = Some(wide.dtype().bits() / narrow.dtype().bits()).filter(|&it| it > 1);
            narrow.sizes().eq(wide.sizes().chain(pieces))
        }
        (Op::Reshape, [x], [out]) => x.dtype() == out.dtype() && x.len() == out.len(),
        (Op::Transpose { order }, [x], [out]) => is(out, x.dtype(), &ordered(x, order)?),
        (Op::Broadcast { places }, [x], [out]) => {
            (x.dtype(), x.rank()) == (out.dtype(), places.len())
                && x.sizes().zip(picked(out, places)?).all(|(old, new)| old == new || old == 1)
        }
        (Op::Slice { starts, limits, steps }, [x], [out]) => {
            [starts, limits, steps].iter().all(|list| list.len() == x.rank()).then_some(())?;
            let size = |(axis, size): (usize, usize)| {
                let span =
                    Some(limits[axis]).filter(|&it| it <= size)?.checked_sub(starts[axis])?;
                (steps[axis] > 0).then(|| span.div_ceil(steps[axis]))
            };
            is(out, x.dtype(), &x.sizes().enumerate().map(size).collect::<Option<Vec<_>>>()?)
        }
        (Op::DynamicSlice, [x, starts @ ..], [out]) => is_part(out, x, starts),
        (Op::DynamicUpdate, [x, update, starts @ ..], [out]) => {
            is_part(update, x, starts) && x.same_type(out)
        }
        (Op::Pad { low, high, interior }, [x, value], [out]) => {
            ([low.len(), high.len(), interior.len()] == [x.rank(); 3]).then_some(())?;
            let size = |(axis, size): (usize, usize)| {
                padded(size, interior[axis] as i128 + 1, [low[axis], high[axis]])
            };
            is(value, x.dtype(), &[])
                && out.dtype() == x.dtype()
                && out.sizes().map(|size| size as i128).eq(x.sizes().enumerate().map(size))
        }
        (Op::Reverse { axes }, [x], [out]) => picked(x, axes).is_some() && x.same_type(out),
        (&Op::Concat { axis }, [_, ..], [out]) => {
            let across = Some(rest(out, &[axis])?);
            operands.iter().all(|part| part.dtype() == out.dtype() && rest(part, &[axis]) == across)
                && operands.iter().map(|part| part.dims()[axis].size()).sum::<usize>()
                    == out.dims()[axis].size()
        }
        (Op::Gather(addressing), [x, indices], [out]) => {
            is(out, x.dtype(), &slices(addressing, x, indices)?)
        }
        (Op::Scatter(addressing), [x, ..], _) => {
            let (arrays, rest) = operands.split_at_checked(results.len())?;
            let (indices, updates) = rest.split_first()?;
            let slices = slices(addressing, x, indices)?;
            same_types(arrays, results)
                && updates.len() == arrays.len()
                && updates.iter().zip(arrays).all(|(new, old)| is(new, old.dtype(), &slices))
        }
        (Op::Dot(it), [left, right], [out]) => {
            left.dtype() == right.dtype() && dot(it, left, right)? == sizes(out)
        }
        (Op::Conv(it), [x, filter], [out]) => {
            x.dtype() == filter.dtype() && conv(it, x, filter)? == ordered(out, &it.output)?
        }
        (Op::Reduce { axes }, [x, ..], _) => reduces(operands, results, &rest(x, axes)?),
        (Op::ReduceWindow(axes), [x, ..], _) => reduces(operands, results, &windows(axes, x)?),
        (Op::SelectAndScatter(axes), [x, source, initial], [out]) => {
            is(source, x.dtype(), &windows(axes, x)?)
                && is(initial, x.dtype(), &[])
                && x.same_type(out)
        }
        (Op::Sort { axis }, [x, ..], _) => {
            *axis < x.rank()
                && same_types(operands, results)
                && operands.iter().all(|other| other.sizes().eq(x.sizes()))
        }
        (Op::TopK, [x], [values, positions]) => {
            let (all, top) = (sizes(x), sizes(values));
            let ((len, outer), (k, kept)) = (all.split_last()?, top.split_last()?);
            k <= len
                && outer == kept
                && values.dtype() == x.dtype()
                && is(positions, DType::I32, &top)
        }
        (Op::Fft { kind, lengths }, [x], [out]) => {
            let [signal, spectrum] = if *kind == Fft::RealInverse { [out, x] } else { [x, out] };
            let (real, mut expected) =
                (matches!(kind, Fft::RealForward | Fft::RealInverse), sizes(signal));
            (expected.ends_with(lengths) && spectrum.dtype().is_complex()).then_some(())?;
            let last = expected.last_mut()?;
            *last = if real { *last / 2 + 1 } else { *last };
            signal.dtype() == if real { spectrum.dtype().real() } else { spectrum.dtype() }
                && sizes(spectrum) == expected
        }
        (Op::Cholesky, [x], [out]) => {
            matches!(sizes(x)[..], [.., rows, columns] if rows == columns) && x.same_type(out)
        }
        (Op::TriangularSolve { left, .. }, [a, b], [out]) => {
            let all = sizes(b);
            let (batch, &[rows, columns]) = all.split_last_chunk()?;
            let size = if *left { rows } else { columns };
            is(a, b.dtype(), &[batch, &[size, size]].concat()) && b.same_type(out)
        }
        (Op::RandomBits, [state], [next, bits]) => {
            state.same_type(next) && bits.dtype().is_integer()
        }
        (Op::While | Op::Barrier, ..) => same_types(operands, results),
        (Op::If, [condition], _) => is(condition, DType::Bool, &[]),
        (Op::Case, [index], _) => is(index, DType::I32, &[]),
        (Op::Call { function }, ..) => {
            let body = &functions.get(*function)?.body;
            same_types(operands, &body.shapes(&[&body.arguments[..], &body.captures].concat()))
                && same_types(results, &body.shapes(&body.results))
        }
        (Op::Composite(_), [.., value], [out]) => value.same_type(out),
        (Op::Collective(_) | Op::Custom(_) | Op::Foreign(_) | Op::Grouped(_) | Op::Size(_), ..) => {
            true
        }
        (Op::Kernel(_), _, [_, ..]) => results.iter().all(|result| !result.is_empty()),
        _ => false,
    })
}

/// Whether `part` fits into `whole`, and `starts` can say where.
fn is_part(part: &Shape, whole: &Shape, starts: &[&Shape]) -> bool {
    (part.dtype(), part.rank(), starts.len()) == (whole.dtype(), whole.rank(), whole.rank())
        && part.sizes().zip(whole.sizes()).all(|(part, whole)| part <= whole)
        && starts
            .iter()
            .all(|start| start.dtype().is_integer() && is(start, starts[0].dtype(), &[]))
}

/// The length of `size` elements that lie `spread` apart, with padding around them.
fn padded(size: usize, spread: i128, [low, high]: [i64; 2]) -> i128 {
    ((size as i128 - 1) * spread + 1).max(0) + i128::from(low) + i128::from(high)
}

/// How many places a window has along an axis of `size`.
fn places(axis: &WindowAxis, size: usize) -> Option<usize> {
    (![axis.size, axis.stride, axis.dilation, axis.spread].contains(&0)).then_some(())?;
    let room = padded(size, axis.spread as i128, axis.padding)
        - padded(axis.size, axis.dilation as i128, [0; 2]);
    Some(if room < 0 { 0 } else { (room / axis.stride as i128) as usize + 1 })
}

fn windows(axes: &[WindowAxis], input: &Shape) -> Option<Vec<usize>> {
    (axes.len() == input.rank()).then_some(())?;
    axes.iter().zip(input.sizes()).map(|(axis, size)| places(axis, size)).collect()
}

/// Whether each result has these sizes, an input and an initial value.
fn reduces(operands: &[&Shape], results: &[&Shape], kept: &[usize]) -> bool {
    operands.len() == 2 * results.len()
        && results.iter().enumerate().all(|(at, out)| {
            let dtype = out.dtype();
            is(operands[at], dtype, &sizes(operands[0]))
                && is(operands[results.len() + at], dtype, &[])
                && is(out, dtype, kept)
        })
}

fn slices(addressing: &Addressing, array: &Shape, indices: &Shape) -> Option<Vec<usize>> {
    let Addressing { addressed, collapsed, batch: [ours, theirs], extents } = addressing;
    let (mut leading, dropped) = (sizes(indices), [&collapsed[..], ours].concat());
    let sound = indices.dtype().is_integer()
        && leading.pop() == Some(picked(array, addressed)?.len())
        && picked(array, ours)? == picked(indices, theirs)?
        && extents.len() == array.rank()
        && extents.iter().zip(array.sizes()).all(|(&extent, size)| extent <= size)
        && dropped.iter().all(|&axis| extents.get(axis) == Some(&1));
    sound.then(|| {
        leading
            .into_iter()
            .chain(others(array, &dropped).into_iter().map(|axis| extents[axis]))
            .collect()
    })
}

fn dot(Dot { batch, summed, .. }: &Dot, left: &Shape, right: &Shape) -> Option<Vec<usize>> {
    let shared = picked(left, &batch[0])?;
    let paired = shared == picked(right, &batch[1])?
        && picked(left, &summed[0])? == picked(right, &summed[1])?;
    let free = |shape, side: usize| rest(shape, &[&batch[side][..], &summed[side]].concat());
    paired.then_some([shared, free(left, 0)?, free(right, 1)?].concat())
}

/// The result's images, features and spatial sizes.
fn conv(conv: &Conv, input: &Shape, filter: &Shape) -> Option<Vec<usize>> {
    let (input, filter) = (ordered(input, &conv.input)?, ordered(filter, &conv.filter)?);
    let ((&[images, features], spatial), (&[outputs, inputs], taps)) =
        (input.split_first_chunk()?, filter.split_first_chunk()?);
    let counts = [
        taps.len(),
        conv.strides.len(),
        conv.padding.len(),
        conv.spread.len(),
        conv.dilation.len(),
    ];
    let sound = counts == [spatial.len(); 5]
        && inputs.checked_mul(conv.groups) == Some(features)
        && outputs.checked_rem(conv.groups) == Some(0);
    sound.then_some(())?;
    let size = |at: usize| {
        let axis = WindowAxis {
            size: taps[at],
            stride: conv.strides[at],
            padding: conv.padding[at],
            dilation: conv.dilation[at],
            spread: conv.spread[at],
        };
        places(&axis, spatial[at])
    };
    [Some(images), Some(outputs)].into_iter().chain((0..spatial.len()).map(size)).collect()
}

/// The arguments and results of each region that the node must have.
fn regions(node: &Node, operands: &[&Shape], results: &[&Shape]) -> Vec<[Vec<Shape>; 2]> {
    let whole = |shapes: &[&Shape]| shapes.iter().map(|&shape| shape.clone()).collect::<Vec<_>>();
    let scalars =
        |shapes: &[&Shape]| Vec::from_iter(shapes.iter().map(|it| Shape::scalar(it.dtype())));
    let (decision, twice) = (|| vec![Shape::scalar(DType::Bool)], || scalars(&results.repeat(2)));
    match node.op {
        Op::Map => vec![[scalars(operands), scalars(results)]],
        Op::Scatter(_)
        | Op::Reduce { .. }
        | Op::ReduceWindow(_)
        | Op::Collective(Collective::Sum(_)) => {
            vec![[twice(), scalars(results)]]
        }
        Op::SelectAndScatter(_) => vec![[twice(), decision()], [twice(), scalars(results)]],
        Op::Sort { .. } => {
            let pairs = operands.iter().flat_map(|operand| scalars(&[operand, operand]));
            vec![[pairs.collect(), decision()]]
        }
        Op::While => vec![[whole(operands), decision()], [whole(operands), whole(results)]],
        Op::Composite(Composite::Experts | Composite::Optional) => {
            vec![[whole(&operands[..operands.len() - 1]), whole(results)]]
        }
        Op::If => vec![[Vec::new(), whole(results)]; 2],
        Op::Case => vec![[Vec::new(), whole(results)]; node.regions.len().max(1)],
        _ => Vec::new(),
    }
}
