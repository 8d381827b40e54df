//! The trace that this thread is recording: its open blocks and their values.
//!
//! No borrow of the state is held while user code runs.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    panic::Location,
    sync::atomic::{AtomicU64, Ordering},
};

use zmlc_runtime::{
    Array, Shape, Size,
    custom::RequiredOp,
    shapes::{Escaped, Symbol},
};

use super::{
    fold::Constants, symbolic::Followed, taps::TapState, turns::Turn, weights::UsedWeights,
};
use crate::{
    Tensor, TraceError,
    error::{Fault, refuse},
    intern,
    ir::{Block, Function, Node, Op, Place, Region, ValueId},
    tensor::{Origin, Weight},
};

thread_local! {
    pub(super) static CURRENT: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub(crate) struct Trace {
    /// The blocks under construction, outermost first.
    pub(super) frames: Vec<Frame>,
    pub functions: Vec<Function>,
    pub function_index: HashMap<Block, usize>,
    pub(super) weights: UsedWeights,
    pub custom_ops: Vec<RequiredOp>,
    /// `None` unless taps are on.
    pub taps: Option<TapState>,
    /// Records the ops that give a quantized weight its values. They are ordinary ops, which are
    /// built on this module.
    pub(super) decode: Option<fn(Tensor) -> Tensor>,
    /// The op that the user called. Ops that it is made of report as it.
    pub(super) site: Option<Site>,
    /// What stands in for the lines of the ops that are being recorded.
    pub(super) label: Option<&'static str>,
    /// Whether values were evaluated, which leaves the ops that made them unused.
    pub(super) has_folded: bool,
    pub(super) error: Option<TraceError>,
    /// Whether a size that varies has become a value.
    pub(super) varies: bool,
    /// The symbols that no size has needed yet, each with the tensor and the element that holds its value.
    pub(super) undefined: HashMap<Symbol, (Tensor, usize)>,
    serials: usize,
}

#[derive(Default)]
pub(crate) struct Frame {
    serial: u64,
    pub block: Block,
    pub(super) turn: Turn,
    captured: Vec<ValueId>,
    /// From the enclosing block's values to this one's.
    imported: HashMap<ValueId, ValueId>,
    /// The quantized weights that this block has decoded.
    decoded: HashMap<Weight, Tensor>,
    constants: Constants,
    pub(super) followed: Followed,
    /// What it requires not to be negative.
    required: HashSet<Size>,
    /// The sizes without a bound that it has limited, with the symbol for each.
    pub limited: HashMap<Size, Size>,
}

pub(super) struct Site {
    pub op: &'static str,
    pub operands: Vec<Tensor>,
    pub location: &'static Location<'static>,
}

impl Frame {
    pub fn tensor(&mut self, shape: Shape) -> Result<(ValueId, Tensor), Fault> {
        shape.validate()?;
        let shape = intern::shape(shape);
        let id = self.block.value(shape);
        Ok((id, Tensor { shape, origin: Origin::Value { frame: self.serial, id } }))
    }

    pub(super) fn value(&self, id: ValueId) -> Tensor {
        Tensor { shape: self.block.types[id], origin: Origin::Value { frame: self.serial, id } }
    }

    /// The enclosing block's value, for one that is captured from there.
    pub(super) fn outer(&self, id: ValueId) -> Option<ValueId> {
        self.captured.get(self.block.captures.binary_search(&id).ok()?).copied()
    }

    fn capture(&mut self, shape: &'static Shape) -> ValueId {
        let id = self.block.value(shape);
        self.block.captures.push(id);
        id
    }
}

impl Trace {
    pub fn new(taps: Option<TapState>, decode: fn(Tensor) -> Tensor) -> Trace {
        Trace { taps, decode: Some(decode), ..Trace::default() }
    }

    /// Starts a block with arguments of these shapes, and gives them.
    pub fn open(&mut self, arguments: Vec<Shape>) -> Result<Vec<Tensor>, Fault> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);

        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        let mut frame = Frame { serial, ..Frame::default() };
        let tensors;
        (frame.block.arguments, tensors) =
            arguments.into_iter().map(|shape| frame.tensor(shape)).collect::<Result<_, _>>()?;
        self.frames.push(frame);
        Ok(tensors)
    }

    /// Ends the innermost block, even if its results cannot be used.
    pub fn close(&mut self, results: &[Tensor]) -> Result<Region, Fault> {
        let results = self.resolve_all(results);
        let Frame { block, captured, .. } = self.frames.pop().ok_or_else(no_trace)?;
        Ok(Region { block: Block { results: results?, ..block }, captured })
    }

    /// The tensor's value in the innermost block, captured through every block in between.
    fn resolve(&mut self, tensor: Tensor) -> Result<ValueId, Fault> {
        let (depth, mut id) = match tensor.origin {
            Origin::Weight(weight) => {
                let main = self.frames.first_mut().ok_or_else(no_trace)?;
                (0, self.weights.value(weight, tensor.shape, || main.capture(tensor.shape))?)
            }
            Origin::Value { id, .. } => match self.depth_of(tensor) {
                Some(depth) => (depth, id),
                None => refuse!(
                    "a tensor is used outside the trace, loop body or call that made it\n\
                     return it from there, or compute it again here"
                ),
            },
            Origin::Placeholder { .. } => refuse!(
                "a placeholder has no value\nuse the input that the traced function receives"
            ),
            Origin::Failed(reason) => refuse!("an operand has no value: {reason}"),
            Origin::Blocks(it, _) => refuse!("weight `{}` was not decoded", Escaped(it.name)),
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

    /// How many blocks lie outside the one that made `tensor`, if that is open.
    pub(super) fn depth_of(&self, tensor: Tensor) -> Option<usize> {
        let Origin::Value { frame, .. } = tensor.origin else { return None };
        self.frames.iter().rposition(|open| open.serial == frame)
    }

    pub fn innermost(&mut self) -> Result<&mut Frame, Fault> {
        self.frames.last_mut().ok_or_else(no_trace)
    }

    /// The values of the innermost block that `region` uses, as tensors that a deeper block can use too.
    pub fn captured(&self, region: &Region) -> Result<Vec<Tensor>, Fault> {
        let frame = self.frames.last().ok_or_else(no_trace)?;
        Ok(region.captured.iter().map(|&id| frame.value(id)).collect())
    }

    /// The quantized weights that the innermost block has decoded.
    pub fn decoded(&mut self) -> Result<&mut HashMap<Weight, Tensor>, Fault> {
        Ok(&mut self.innermost()?.decoded)
    }

    pub(super) fn constant_value(&mut self, tensor: Tensor) -> Option<Array> {
        let Origin::Value { frame, id } = tensor.origin else { return None };
        self.has_folded = true;
        let frame = self.frames.iter_mut().rfind(|open| open.serial == frame)?;
        frame.constants.value(&frame.block, id).or_else(|| self.fixed_value(tensor))
    }

    pub fn next_serial(&mut self) -> usize {
        self.serials += 1;
        self.serials
    }

    /// Notes that `slack` must not be negative, unless an open block requires that already.
    pub fn is_new_requirement(&mut self, slack: Size) -> Result<bool, Fault> {
        Ok(self.frames.iter().all(|it| !it.required.contains(&slack))
            && self.innermost()?.required.insert(slack))
    }

    pub fn limited(&self, size: Size) -> Option<Size> {
        self.frames.iter().find_map(|it| it.limited.get(&size).copied())
    }

    fn resolve_all(&mut self, tensors: &[Tensor]) -> Result<Vec<ValueId>, Fault> {
        tensors.iter().map(|&tensor| self.resolve(tensor)).collect()
    }

    pub fn push(
        &mut self,
        op: Op,
        operands: &[Tensor],
        regions: Vec<Region>,
        shapes: Vec<Shape>,
    ) -> Result<Vec<Tensor>, Fault> {
        self.varies |= matches!(op, Op::Size(_));
        let operands = self.resolve_all(operands)?;
        let (Some(site), Some(frame)) = (&self.site, self.frames.last_mut()) else {
            return Err(no_trace());
        };
        let (results, tensors) =
            shapes.into_iter().map(|shape| frame.tensor(shape)).collect::<Result<_, _>>()?;
        let location = self.label.map_or(Place::Line(site.location), Place::Label);
        frame.block.nodes.push(Node { op, operands, results, regions, location });
        Ok(tensors)
    }
}

fn no_trace() -> Fault {
    Fault("no trace is being recorded on this thread".into())
}

pub(crate) fn with<R>(f: impl FnOnce(&mut Trace) -> Result<R, Fault>) -> Result<R, Fault> {
    CURRENT.with_borrow_mut(|current| f(current.as_mut().ok_or_else(no_trace)?))
}
