//! Lifting loops and branches. HLO passes them all that they read, and the graph's regions capture it.

use zmlc_runtime::DType;

use super::lift::{Site, Value};
use crate::{
    error::{Fault, ensure, refuse},
    ir::{Block, Op, Region, ValueId},
    passes::{liveness, prune},
};

impl Site<'_> {
    /// What the body passes on unchanged is not carried, so that a weight stays one within the loop.
    pub fn repeat(&mut self) -> Result<Value, Fault> {
        let ([initial], &[body, condition]) = (&self.operands[..], &self.instruction.callees[..])
        else {
            refuse!("a loop should have one operand, a body and a condition");
        };
        let (initial, given) = (initial.clone(), initial.arrays());
        let (condition, mut body) = (self.lifter.function(condition)?, self.lifter.function(body)?);
        let counts = [&condition.arguments, &body.arguments, &body.results].map(Vec::len);
        ensure!(counts == [given.len(); 3], "a loop's body does not fit its operand");
        let is_carried: Vec<bool> =
            body.arguments.iter().zip(&body.results).map(|(old, new)| old != new).collect();
        let carried = |ids: &[ValueId]| -> Vec<ValueId> {
            ids.iter().zip(&is_carried).filter(|it| *it.1).map(|it| *it.0).collect()
        };
        body.results = carried(&body.results);
        let regions = [condition, body].map(|block| capturing(block, &given, &is_carried));

        let mut changes = is_carried.iter();
        let value = initial.map(&mut |id| match changes.next() {
            Some(true) => self.block.value(self.block.types[id]),
            _ => id,
        });
        self.push(Op::While, carried(&given), carried(&value.arrays()), regions.into());
        Ok(value)
    }

    pub fn branch(&mut self) -> Result<Value, Fault> {
        let [Value::Array(selector), ref operands @ ..] = self.operands[..] else {
            refuse!("a conditional has no selector");
        };
        ensure!(operands.len() == self.instruction.callees.len(), "a branch has no operand");
        let mut regions = Vec::new();
        for (operand, &callee) in operands.iter().zip(&self.instruction.callees) {
            let (block, given) = (self.lifter.function(callee)?, operand.arrays());
            ensure!(block.arguments.len() == given.len(), "a branch does not fit its operand");
            regions.push(capturing(block, &given, &vec![false; given.len()]));
        }
        let op = if self.block.types[selector].dtype() == DType::Bool { Op::If } else { Op::Case };
        let value = Value::declare(self.block, &self.instruction.shape)?;
        self.push(op, vec![selector], value.arrays(), regions);
        Ok(value)
    }
}

/// The block with only the arguments that `stay`. It captures the `given` value of any other that it reads.
fn capturing(mut block: Block, given: &[ValueId], stay: &[bool]) -> Region {
    prune(&mut block);
    let (uses, mut captured) = (liveness(&block, |node| &node.operands).1, Vec::new());
    for (at, argument) in std::mem::take(&mut block.arguments).into_iter().enumerate() {
        if stay[at] {
            block.arguments.push(argument);
        } else if uses[argument] > 0 {
            block.captures.push(argument);
            captured.push(given[at]);
        }
    }
    Region { block, captured }
}
