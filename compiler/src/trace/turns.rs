//! Counting the turns of a loop, for the loops whose bodies ask.

use zmlc_runtime::{DType, Shape};

use super::state::{Trace, with};
use crate::{Tensor, error::Fault};

/// What a block is to the loop that it belongs to.
#[derive(Clone, Copy, Default)]
pub(super) enum Turn {
    /// It is no loop's condition or body.
    #[default]
    None,
    Uncounted,
    /// With the number of the turn, an `i32[]` from 0, which is the block's last argument.
    Counted(Tensor),
}

/// Says that the innermost block runs once for each turn of a loop. Its caller must give it the
/// number of the turn if it ends with one argument more than it was opened with.
pub(crate) fn begin() -> Result<(), Fault> {
    with(|trace| trace.innermost().map(|frame| frame.turn = Turn::Uncounted))
}

/// The number of the turn of the innermost block, if it has been asked for or is `wanted`.
pub(crate) fn current(wanted: bool) -> Result<Option<Tensor>, Fault> {
    with(|trace| match trace.innermost()?.turn {
        Turn::Uncounted if !wanted => Ok(None),
        _ => trace.turn_at(trace.frames.len() - 1),
    })
}

/// The number of the turn of each loop that has begun since `tensor` was made.
pub(crate) fn since(tensor: Tensor) -> Result<Vec<Tensor>, Fault> {
    with(|trace| {
        let inner = trace.first_inside(tensor)..trace.frames.len();
        inner.filter_map(|depth| trace.turn_at(depth).transpose()).collect()
    })
}

/// Records `body` in the block that made `tensor`, ahead of the loops, branches and calls that have begun since.
pub(crate) fn beside<R>(
    tensor: Tensor,
    body: impl FnOnce() -> Result<R, Fault>,
) -> Result<R, Fault> {
    let inner = with(|trace| Ok(trace.frames.split_off(trace.first_inside(tensor))))?;
    let result = body();
    with(|trace| {
        trace.frames.extend(inner);
        result
    })
}

impl Trace {
    fn first_inside(&self, tensor: Tensor) -> usize {
        self.depth_of(tensor).map_or(self.frames.len(), |depth| depth + 1)
    }

    fn turn_at(&mut self, depth: usize) -> Result<Option<Tensor>, Fault> {
        let frame = &mut self.frames[depth];
        if let Turn::Uncounted = frame.turn {
            let (id, turn) = frame.tensor(Shape::scalar(DType::I32))?;
            frame.block.arguments.push(id);
            frame.turn = Turn::Counted(turn);
        }
        Ok(if let Turn::Counted(turn) = frame.turn { Some(turn) } else { None })
    }
}
