//! Loops and branches that are decided when the program runs.

use super::sizes::agreed;
use zmlc_runtime::{Axis, DType, Shape};

use super::{
    align::{broadcast_together, line_up},
    axes::spliced,
    reduce::scalar_region,
};
use crate::{
    Cell, Tensor, Tree,
    error::{Fault, ensure},
    ir::{Composite, Op, Region},
    trace::{
        call::{Callee, Once, shapes},
        node::{emit, region},
        site::{as_user, op, op_or},
        taps, turns,
    },
    tree::rebuild,
};

/// Makes `tensors` have exactly the `wanted` shapes. Named axes may come in another order.
fn conform(what: &str, tensors: Vec<Tensor>, wanted: &[Shape]) -> Result<Vec<Tensor>, Fault> {
    ensure!(
        tensors.len() == wanted.len(),
        "{what} gives {} tensors instead of {}",
        tensors.len(),
        wanted.len()
    );
    let conform = |(index, (tensor, wanted)): (usize, (Tensor, &Shape))| {
        let order = line_up(wanted, tensor.shape).ok().filter(|order| order.len() == tensor.rank());
        let ordered = order
            .map(|order| tensor.permuted(&order))
            .transpose()?
            .filter(|ordered| ordered.dtype() == wanted.dtype());
        let problem = || format!("{what} gives {tensor} as tensor {index}, instead of {wanted}");
        let ordered = ordered.ok_or_else(|| Fault(problem()))?;
        ordered
            .shape
            .extents()
            .zip(wanted.extents())
            .try_for_each(|(a, b)| agreed(a, b, problem).map(drop))?;
        ordered.reshaped(wanted.clone())
    };
    tensors.into_iter().zip(wanted).enumerate().map(conform).collect()
}

fn predicate(value: Tensor) -> Result<Tensor, Fault> {
    ensure!(
        *value.shape == Shape::scalar(DType::Bool),
        "the condition must be bool[], but is {value}"
    );
    Ok(value)
}

fn repeat(
    initial: &[Tensor],
    condition: impl FnOnce(Vec<Tensor>) -> Tensor,
    body: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>, Fault>,
) -> Result<Vec<Tensor>, Fault> {
    ensure!(!initial.is_empty(), "a loop needs at least one tensor of state");
    let state = shapes(initial);
    let (mut condition, asks) = region(state.clone(), |now| {
        turns::begin()?;
        Ok((vec![predicate(condition(now))?], turns::current(false)?.is_some()))
    })?;
    let (body, counts) = region(state.clone(), |now| {
        turns::begin()?;
        let (mut next, turn) = (conform("the body", body(now)?, &state)?, turns::current(asks)?);
        next.extend(turn.map(|turn| turn + 1));
        Ok((next, turn.is_some()))
    })?;
    let operands = Vec::from_iter(initial.iter().copied().chain(counts.then(|| Tensor::new(0))));
    if counts && !asks {
        let unused = condition.block.value(operands[initial.len()].shape);
        condition.block.arguments.push(unused);
    }
    let mut last =
        emit(Op::While, &operands).region(condition).region(body).results(shapes(&operands))?;
    last.truncate(initial.len());
    Ok(last)
}

/// Applies `body` to the state for as long as `condition` gives true. The state keeps its shapes.
/// Each closure is traced once, and may use tensors from outside.
#[doc = example!(while_loop(Tensor::new(1), |x| x.lt(100), |x| x * 3) => "243")]
#[track_caller]
pub fn while_loop<T: Tree>(
    initial: T,
    condition: impl FnOnce(T) -> Tensor,
    body: impl FnOnce(T) -> T,
) -> T {
    let (tensors, _scope) = (initial.tensors(), taps::enter_loop());
    let condition = |now| as_user(|| condition(rebuild(&initial, now)));
    let body = |now| Ok(as_user(|| body(rebuild(&initial, now))).tensors());
    rebuild(
        &initial,
        op_or("while_loop", &tensors, |_| Vec::new(), || repeat(&tensors, condition, body)),
    )
}

/// Records one branch. The first sets the shapes that the others must have.
fn branch(
    first: Option<&[Shape]>,
    body: impl FnOnce() -> Vec<Tensor>,
) -> Result<(Region, Vec<Shape>), Fault> {
    region([], |_| {
        let tensors = body();
        let tensors = if let Some(first) = first {
            conform("a later branch", tensors, first)?
        } else {
            tensors
        };
        let shapes = shapes(&tensors);
        Ok((tensors, shapes))
    })
}

/// Runs one of two branches, by a `bool[]`. Both are traced, and must give the same shapes.
#[doc = example!(cond(Tensor::new(2).gt(1), || Tensor::new(10), || Tensor::new(20)) => "10")]
#[track_caller]
pub fn cond<T: Tree>(
    condition: Tensor,
    on_true: impl FnOnce() -> T,
    on_false: impl FnOnce() -> T,
) -> T {
    let on_true = Once::new(on_true);
    let build = || {
        let condition = predicate(condition)?;
        let (yes, results) = branch(None, || on_true.run(|body| body()))?;
        let (no, _) = branch(Some(&results), || as_user(on_false).tensors())?;
        emit(Op::If, &[condition]).region(yes).region(no).results(results)
    };
    let outputs = op_or("cond", &[condition], |_| Vec::new(), build);
    on_true.finish(|body| body(), outputs)
}

/// Runs `branches(index)` for an `i32[]` index. One outside `0..count` runs the last branch.
#[doc = example!(switch(Tensor::new(1), 3, |i| Tensor::scalar(i * 10, DType::I32)) => "10")]
#[track_caller]
pub fn switch<T: Tree>(index: Tensor, count: usize, branches: impl Fn(usize) -> T) -> T {
    let first = Once::new(&branches);
    let build = || {
        ensure!(*index.shape == Shape::scalar(DType::I32), "the index must be i32[]");
        ensure!(count > 0, "it needs at least one branch");
        let (region, results) = branch(None, || first.run(|body| body(0)))?;
        let operands = [index];
        let mut case = emit(Op::Case, &operands).region(region);
        for later in 1..count {
            case = case.region(branch(Some(&results), || as_user(|| branches(later)).tensors())?.0);
        }
        case.results(results)
    };
    let outputs = op_or("switch", &[index], |_| Vec::new(), build);
    first.finish(|body| body(0), outputs)
}

/// Loops along `axis` of every tensor in `items`, which may be a module of stacked layers.
///
/// `body` is traced once. It gets the carry and one slice of `items`, and gives the next carry and
/// an output, which may be `()`. The result is the last carry, and the outputs stacked along a new first axis.
#[doc = example!(scan(Tensor::new(0), &Tensor::new([1, 2, 3]), 0, |total, &x| (total + x, total + x)).1 => "[1, 3, 6]")]
#[track_caller]
pub fn scan<'a, C: Tree, X: Tree, Y: Tree>(
    initial: C,
    items: &X,
    axis: impl Into<Axis<'a>>,
    body: impl FnOnce(C, &X) -> (C, Y),
) -> (C, Y) {
    let (axis, carry, stacked, body, _scope) =
        (axis.into(), initial.tensors(), items.tensors(), Once::new(body), taps::enter_loop());
    let build = || {
        ensure!(!stacked.is_empty(), "there is nothing to loop over");
        let axes =
            stacked.iter().map(|item| item.shape.axis(axis)).collect::<Result<Vec<_>, _>>()?;
        let steps = &stacked[0].shape.dims()[axes[0]];
        for (item, &at) in stacked.iter().zip(&axes) {
            let (ours, theirs) = (steps.extent(), item.size(at));
            agreed(ours, theirs, || {
                format!("axis `{axis}` is {ours} in {} but {theirs} in {item}", stacked[0])
            })?;
        }
        let slices =
            stacked.iter().zip(&axes).map(|(item, &at)| spliced(item.shape, at..at + 1, []));
        let step = Callee::record(
            "scan",
            shapes(&carry).into_iter().chain(slices).collect(),
            |mut arguments| {
                turns::begin()?;
                let slice = rebuild(items, arguments.split_off(carry.len()));
                let _scope = taps::enter_step(items, &slice);
                let mut carried = 0;
                let mut results = body.run(|body| {
                    let (next, output) = body(rebuild(&initial, arguments), &slice);
                    carried = next.tensors().len();
                    (next, output)
                });
                let outputs = results.split_off(carried);
                Ok([conform("the body's carry", results, &shapes(&carry))?, outputs].concat())
            },
        )?;
        let empty = step.results[carry.len()..]
            .iter()
            .map(|output| Tensor::zeros(spliced(output, 0..0, [steps.clone()])));
        let state: Vec<Tensor> = carry.iter().copied().chain(empty).collect();
        if steps.extent() == 0 {
            return Ok(state);
        }
        let advance = |now: Vec<Tensor>| {
            let (index, (carried, stacks)) = (now[0], now[1..].split_at(carry.len()));
            let slices = stacked
                .iter()
                .zip(&axes)
                .map(|(item, &at)| item.dynamic_slice(at, index, 1).squeeze(at));
            // The step takes its number too, if it has asked for that.
            let given = carried.iter().copied().chain(slices).chain([index]).take(step.arguments);
            let mut next = step.call(&given.collect::<Vec<_>>())?;
            for (output, stack) in next[carry.len()..].iter_mut().zip(stacks) {
                *output = stack.dynamic_update(output.unnamed().unsqueeze(0), [(0, index)]);
            }
            Ok([vec![index + 1], next].concat())
        };
        Ok(repeat(
            &[vec![Tensor::new(0)], state].concat(),
            |now| now[0].lt(steps.extent()),
            advance,
        )?
        .split_off(1))
    };
    let outputs = op_or("scan", &[], |_| Vec::new(), build);
    body.finish(|body| body(initial, items), outputs)
}

impl Tensor {
    /// The same f32 states, known to be what a recurrent kernel makes of these operands, whose matrix has a row for each gate's output.
    #[doc(hidden)]
    #[track_caller]
    pub fn states_of(self, cell: Cell, operands: &[Tensor]) -> Tensor {
        op("states_of", &[self], || self.stands_for(Composite::Recurrent(cell), operands))
    }

    /// Applies a function of scalars to each position of a tensor, or of a tuple of them.
    #[doc = example!(Tensor::map((Tensor::new([1, 2]), Tensor::new([3, 4])), |(a, b)| a * b + 1) => "[4, 9]")]
    #[track_caller]
    pub fn map<T: Tree>(inputs: T, function: impl FnOnce(T) -> Tensor) -> Tensor {
        let mut operands = inputs.tensors();
        op("map", &operands.clone(), || {
            ensure!(!operands.is_empty(), "it needs at least one input");
            broadcast_together(&mut operands)?;
            let dtypes = operands.iter().map(|operand| operand.dtype());
            let (region, results) = scalar_region(dtypes, None, |elements| {
                vec![as_user(|| function(rebuild(&inputs, elements)))]
            })?;
            emit(Op::Map, &operands).region(region).result(operands[0].shape.with_dtype(results[0]))
        })
    }

    /// Gives the tensors back unchanged, and stops XLA from moving or fusing work across this point.
    #[doc = example!(Tensor::barrier(Tensor::new([1, 2])) => "[1, 2]")]
    #[track_caller]
    pub fn barrier<T: Tree>(values: T) -> T {
        let tensors = values.tensors();
        let build = || emit(Op::Barrier, &tensors).results(shapes(&tensors));
        rebuild(
            &values,
            if tensors.is_empty() {
                Vec::new()
            } else {
                op_or("barrier", &tensors, |_| Vec::new(), build)
            },
        )
    }
}
