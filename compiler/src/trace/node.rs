//! Adding nodes and regions to the current trace.

use zmlc_runtime::Shape;

use super::state::with;
use crate::{
    Tensor,
    error::Fault,
    ir::{Composite, Op, Region},
};

/// `tensors`, with the ops that decode each quantized weight recorded in its place.
fn decoded(tensors: &[Tensor]) -> Vec<Tensor> {
    let decode = with(|trace| Ok(trace.decode)).ok().flatten();
    tensors.iter().map(|&tensor| decode.map_or(tensor, |decode| decode(tensor))).collect()
}

/// Records `body` as a block with arguments of these shapes. It gives the block's results, and
/// anything else that the caller wants out of it.
pub(crate) fn region<X>(
    arguments: impl IntoIterator<Item = Shape>,
    body: impl FnOnce(Vec<Tensor>) -> Result<(Vec<Tensor>, X), Fault>,
) -> Result<(Region, X), Fault> {
    let arguments = arguments.into_iter().collect();
    match body(with(|trace| trace.open(arguments))?) {
        Ok((results, extra)) => {
            let results = decoded(&results);
            Ok((with(|trace| trace.close(&results))?, extra))
        }
        Err(fault) => with(|trace| trace.close(&[])).and(Err(fault)),
    }
}

/// One node, on its way into the trace.
pub(crate) struct Emit<'a> {
    op: Op,
    operands: &'a [Tensor],
    regions: Vec<Region>,
}

pub(crate) fn emit(op: Op, operands: &[Tensor]) -> Emit<'_> {
    Emit { op, operands, regions: Vec::new() }
}

impl Emit<'_> {
    pub fn region(mut self, region: Region) -> Self {
        self.regions.push(region);
        self
    }

    pub fn result(self, shape: Shape) -> Result<Tensor, Fault> {
        Ok(self.results([shape])?[0])
    }

    pub fn results(self, shapes: impl IntoIterator<Item = Shape>) -> Result<Vec<Tensor>, Fault> {
        let (shapes, operands) = (shapes.into_iter().collect(), decoded(self.operands));
        with(|trace| trace.push(self.op, &operands, self.regions, shapes))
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
        emit(Op::Composite(composite), &operands).result(self.shape.clone())
    }
}
