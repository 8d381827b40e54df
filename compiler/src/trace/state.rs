//! The trace that this thread is recording, and the way that ops write to it.
//!
//! No borrow of the state is held while user code runs.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind},
    sync::atomic::{AtomicU64, Ordering},
};

use zmlc_runtime::{Shape, custom::RequiredOp, shapes::Escaped};

use super::taps::TapState;
use crate::{
    Tensor, TraceError,
    error::{Fault, ensure, refuse},
    intern,
    ir::{Attribute, Block, Composite, Function, Kind, Node, Region, ValueId},
    ops::blocks::decoded,
    tensor::Origin,
};

thread_local! {
    static CURRENT: RefCell<Option<Trace>> = const { RefCell::new(None) };
    /// A mistake made outside a trace that left no tensor to carry it. The next trace reports it.
    static DEFERRED: Cell<Option<TraceError>> = const { Cell::new(None) };
}

const EARLIER_FAILURE: &str = "it is the result of an op that failed in another trace";

#[derive(Default)]
pub(crate) struct Trace {
    /// The blocks under construction, outermost first.
    frames: Vec<Frame>,
    pub functions: Vec<Function>,
    pub function_index: HashMap<Block, usize>,
    /// The captures of the outermost block, in order.
    pub weights: Vec<(&'static str, &'static Shape)>,
    weight_values: HashMap<&'static str, ValueId>,
    pub custom_ops: Vec<RequiredOp>,
    /// `None` unless taps are on.
    pub taps: Option<TapState>,
    /// The op that the user called. Ops that it is made of report as it.
    site: Option<Site>,
    error: Option<TraceError>,
}

#[derive(Default)]
struct Frame {
    serial: u64,
    block: Block,
    captured: Vec<ValueId>,
    /// From the enclosing block's values to this one's.
    imported: HashMap<ValueId, ValueId>,
    /// The quantized weights that this block has decoded.
    decoded: HashMap<&'static str, Tensor>,
}

struct Site {
    op: &'static str,
    operands: Vec<Tensor>,
    location: &'static Location<'static>,
}

impl Frame {
    fn tensor(&mut self, shape: Shape) -> Result<(ValueId, Tensor), Fault> {
        shape.validate()?;
        let shape = intern::shape(shape);
        let id = self.block.value(shape);
        Ok((id, Tensor { shape, origin: Origin::Value { frame: self.serial, id } }))
    }

    fn capture(&mut self, shape: &'static Shape) -> ValueId {
        let id = self.block.value(shape);
        self.block.captures.push(id);
        id
    }
}

impl Trace {
    /// The tensor's value in the innermost block, captured through every block in between.
    fn resolve(&mut self, tensor: Tensor) -> Result<ValueId, Fault> {
        let (depth, mut id) = match tensor.origin {
            Origin::Weight(name) => (0, self.weight(name, tensor.shape)?),
            Origin::Value { frame, id } => {
                match self.frames.iter().rposition(|open| open.serial == frame) {
                    Some(depth) => (depth, id),
                    None => refuse!(
                        "a tensor is used outside the trace, loop body or call that made it\n\
                     return it from there, or compute it again here"
                    ),
                }
            }
            Origin::Placeholder { .. } => refuse!(
                "a placeholder has no value\nuse the input that the traced function receives"
            ),
            Origin::Failed(reason) => refuse!("an operand has no value: {reason}"),
            Origin::Blocks(name, _) => refuse!("weight `{}` was not decoded", Escaped(name)),
        };
        for frame in &mut self.frames[depth + 1..] {
            id = frame.imported.get(&id).copied().unwrap_or_else(|| {
                let inner = frame.capture(tensor.shape);
                frame.captured.push(id);
                frame.imported.insert(id, inner);
                inner
            });
        }
        Ok(id)
    }

    fn weight(&mut self, name: &'static str, shape: &'static Shape) -> Result<ValueId, Fault> {
        let main = self.frames.first_mut().ok_or_else(no_trace)?;
        if let Some(&id) = self.weight_values.get(name) {
            let first = main.block.types[id];
            ensure!(
                first.same_type(shape),
                "weight `{}` is used as both {first} and {shape}",
                Escaped(name)
            );
            return Ok(id);
        }
        shape.validate()?;
        let id = main.capture(shape);
        self.weights.push((name, shape));
        self.weight_values.insert(name, id);
        Ok(id)
    }

    /// The values of the innermost block that `region` uses, as tensors that a deeper block can use too.
    pub fn captured(&self, region: &Region) -> Result<Vec<Tensor>, Fault> {
        let frame = self.frames.last().ok_or_else(no_trace)?;
        let tensor = |&id: &ValueId| Tensor {
            shape: frame.block.types[id],
            origin: Origin::Value { frame: frame.serial, id },
        };
        Ok(region.captured.iter().map(tensor).collect())
    }

    /// The quantized weights that the innermost block has decoded, by name.
    pub fn decoded(&mut self) -> Result<&mut HashMap<&'static str, Tensor>, Fault> {
        Ok(&mut self.frames.last_mut().ok_or_else(no_trace)?.decoded)
    }

    pub fn resolve_all(&mut self, tensors: &[Tensor]) -> Result<Vec<ValueId>, Fault> {
        tensors.iter().map(|&tensor| self.resolve(tensor)).collect()
    }

    pub fn push(
        &mut self,
        kind: Kind,
        operands: Vec<ValueId>,
        shapes: Vec<Shape>,
    ) -> Result<Vec<Tensor>, Fault> {
        let (Some(site), Some(frame)) = (&self.site, self.frames.last_mut()) else {
            return Err(no_trace());
        };
        let (results, tensors) =
            shapes.into_iter().map(|shape| frame.tensor(shape)).collect::<Result<_, _>>()?;
        frame.block.nodes.push(Node { kind, operands, results, location: site.location });
        Ok(tensors)
    }

    fn fail(&mut self, Fault(problem): Fault) {
        if let (None, Some(site)) = (&self.error, &self.site) {
            let operands = site.operands.iter().map(Tensor::to_string).collect();
            self.error =
                Some(TraceError { op: site.op, problem, operands, location: site.location });
        }
    }
}

fn no_trace() -> Fault {
    Fault("no trace is being recorded on this thread".into())
}

pub(crate) fn with<R>(f: impl FnOnce(&mut Trace) -> Result<R, Fault>) -> Result<R, Fault> {
    CURRENT.with_borrow_mut(|current| f(current.as_mut().ok_or_else(no_trace)?))
}

/// Runs `body` with a fresh trace, setting aside any that is already being recorded. `body` gives
/// `None` only after an op has failed.
pub(crate) fn record<R>(
    taps: Option<TapState>,
    body: impl FnOnce() -> Option<R>,
) -> Result<(R, Trace), TraceError> {
    let outer = CURRENT.replace(Some(Trace { taps, error: DEFERRED.take(), ..Trace::default() }));
    let outcome = catch_unwind(AssertUnwindSafe(body));
    let mut trace = CURRENT.replace(outer).unwrap_or_default();
    match (trace.error.take(), outcome) {
        // After a mistake shapes are meaningless, so a panic that follows is only its symptom.
        (Some(error), _) => Err(error),
        (None, Err(panic)) => resume_unwind(panic),
        (None, Ok(result)) => Ok((result.expect("a failed op leaves an error"), trace)),
    }
}

/// Fails the current trace, or else this thread's next one.
#[track_caller]
pub(crate) fn report(name: &'static str, operand: Tensor, fault: Fault) {
    if CURRENT.with_borrow(Option::is_some) {
        return op_or(name, &[operand], drop, || Err(fault));
    }
    let error = TraceError {
        op: name,
        problem: fault.0,
        operands: vec![operand.to_string()],
        location: Location::caller(),
    };
    DEFERRED.set(DEFERRED.take().or(Some(error)));
}

/// Runs an op that gives one tensor. See [`op_or`].
#[track_caller]
pub(crate) fn op(
    name: &'static str,
    operands: &[Tensor],
    build: impl FnOnce() -> Result<Tensor, Fault>,
) -> Tensor {
    op_or(name, operands, |failed| failed, build)
}

/// Runs `build` as the op `name` at the caller's line. If that or anything before it failed,
/// `fallback` makes a result out of a stand-in tensor, and the trace keeps the first error.
#[track_caller]
pub(crate) fn op_or<R>(
    name: &'static str,
    operands: &[Tensor],
    fallback: impl FnOnce(Tensor) -> R,
    build: impl FnOnce() -> Result<R, Fault>,
) -> R {
    op_at(Location::caller(), name, operands, fallback, build)
}

/// [`op_or`] with an explicit line, for use inside closures, which `#[track_caller]` cannot see through.
pub(crate) fn op_at<R>(
    location: &'static Location<'static>,
    name: &'static str,
    operands: &[Tensor],
    fallback: impl FnOnce(Tensor) -> R,
    build: impl FnOnce() -> Result<R, Fault>,
) -> R {
    let outermost = match enter(name, operands, location) {
        Ok(outermost) => outermost,
        Err(stand_in) => return fallback(stand_in),
    };
    let outcome = operands.iter().try_for_each(|&operand| usable(operand)).and_then(|()| build());
    leave(outermost, outcome).unwrap_or_else(|| fallback(Tensor::failed(EARLIER_FAILURE)))
}

fn usable(operand: Tensor) -> Result<(), Fault> {
    match operand.origin {
        Origin::Failed(reason) => refuse!("an operand has no value: {reason}"),
        _ => Ok(()),
    }
}

fn enter(
    op: &'static str,
    operands: &[Tensor],
    location: &'static Location<'static>,
) -> Result<bool, Tensor> {
    CURRENT.with_borrow_mut(|current| match current {
        None => Err(operands.iter().copied().find(|&operand| usable(operand).is_err()).unwrap_or_else(|| {
            let reason = format!("`{op}` ran outside a trace, at {location}\nops work only inside the traced function, on its thread");
            Tensor::failed(intern::text(reason))
        })),
        Some(Trace { error: Some(_), .. }) => Err(Tensor::failed(EARLIER_FAILURE)),
        Some(Trace { site: Some(_), .. }) => Ok(false),
        Some(Trace { site, .. }) => {
            *site = Some(Site { op, operands: operands.to_vec(), location });
            Ok(true)
        }
    })
}

fn leave<R>(outermost: bool, outcome: Result<R, Fault>) -> Option<R> {
    CURRENT.with_borrow_mut(|current| {
        let trace = current.as_mut()?;
        let result = outcome.map_err(|fault| trace.fail(fault)).ok();
        if outermost {
            trace.site = None;
        }
        result
    })
}

/// Runs user code from inside an op, so that its own ops report their own names and lines.
pub(crate) fn as_user<R>(body: impl FnOnce() -> R) -> R {
    let site = with(|trace| Ok(trace.site.take())).ok().flatten();
    let result = body();
    let _ = with(|trace| Ok(std::mem::replace(&mut trace.site, site)));
    result
}

/// Records `body` as a block with arguments of these shapes. It gives the block's results, and
/// anything else that the caller wants out of it.
pub(crate) fn region<X>(
    arguments: impl IntoIterator<Item = Shape>,
    body: impl FnOnce(Vec<Tensor>) -> Result<(Vec<Tensor>, X), Fault>,
) -> Result<(Region, X), Fault> {
    static SERIALS: AtomicU64 = AtomicU64::new(0);

    let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
    let mut frame = Frame { serial, ..Frame::default() };
    let tensors;
    (frame.block.arguments, tensors) =
        arguments.into_iter().map(|shape| frame.tensor(shape)).collect::<Result<_, _>>()?;
    with(|trace| {
        trace.frames.push(frame);
        Ok(())
    })?;
    let outcome = body(tensors).map(|(results, extra)| (decoded(&results), extra));
    with(|trace| {
        let resolved =
            outcome.and_then(|(results, extra)| Ok((trace.resolve_all(&results)?, extra)));
        let Frame { mut block, captured, .. } = trace.frames.pop().ok_or_else(no_trace)?;
        let extra;
        (block.results, extra) = resolved?;
        Ok((Region { block, captured }, extra))
    })
}

/// One MLIR operation, on its way into the trace.
pub(crate) struct Emit<'a> {
    name: &'static str,
    operands: &'a [Tensor],
    attributes: Vec<(&'static str, Attribute)>,
    regions: Vec<Region>,
}

pub(crate) fn emit<'a>(name: &'static str, operands: &'a [Tensor]) -> Emit<'a> {
    Emit { name, operands, attributes: Vec::new(), regions: Vec::new() }
}

impl Emit<'_> {
    pub fn attribute(mut self, name: &'static str, value: Attribute) -> Self {
        self.attributes.push((name, value));
        self
    }

    pub fn region(mut self, region: Region) -> Self {
        self.regions.push(region);
        self
    }

    pub fn result(self, shape: Shape) -> Result<Tensor, Fault> {
        Ok(self.results([shape])?[0])
    }

    pub fn results(self, shapes: impl IntoIterator<Item = Shape>) -> Result<Vec<Tensor>, Fault> {
        let Emit { name, operands, attributes, regions } = self;
        let (shapes, operands) = (shapes.into_iter().collect(), decoded(operands));
        with(|trace| {
            let operands = trace.resolve_all(&operands)?;
            trace.push(Kind::Op { name, attributes, regions }, operands, shapes)
        })
    }
}

impl Tensor {
    /// The same value, known to be `composite` of `inputs`. It must depend on nothing else.
    pub(crate) fn stands_for(
        self,
        composite: Composite,
        inputs: &[Tensor],
    ) -> Result<Tensor, Fault> {
        let operands = [inputs, &[self]].concat();
        if operands.iter().any(|operand| operand.shape.is_empty()) {
            return Ok(self);
        }
        let operands = decoded(&operands);
        with(|trace| {
            let operands = trace.resolve_all(&operands)?;
            Ok(trace.push(Kind::Composite(composite), operands, vec![self.shape.clone()])?[0])
        })
    }
}
