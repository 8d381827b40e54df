//! Evaluating, while tracing, what follows from constants alone.

use std::collections::{BTreeSet, HashMap};

use zmlc_runtime::Array;

use super::state;
use crate::{
    Tensor,
    ir::{Block, ValueId, evaluate},
};

/// The most elements in any step of a computation that is evaluated.
const LARGEST: usize = 1 << 16;

/// The values of one block that follow from constants.
#[derive(Default)]
pub(super) struct Constants {
    /// How many of the block's nodes have been looked at.
    seen: usize,
    values: HashMap<ValueId, Progress>,
}

enum Progress {
    /// With the index of the node that makes it.
    Waiting(usize),
    Done(Option<Array>),
}

impl Constants {
    /// Each node is looked at once and evaluated at most once, however often this is called.
    pub fn value(&mut self, block: &Block, wanted: ValueId) -> Option<Array> {
        for (index, node) in block.nodes.iter().enumerate().skip(self.seen) {
            if let [result] = node.results[..]
                && !block.types[result].varies()
                && block.types[result].len() <= LARGEST
                && node.reads().all(|id| self.values.contains_key(&id))
            {
                self.values.insert(result, Progress::Waiting(index));
            }
        }
        self.seen = block.nodes.len();

        let (mut needed, mut pending) = (BTreeSet::new(), vec![wanted]);
        while let Some(id) = pending.pop() {
            if let &Progress::Waiting(index) = self.values.get(&id)?
                && needed.insert(index)
            {
                pending.extend(&block.nodes[index].operands);
            }
        }
        for node in needed.into_iter().map(|index| &block.nodes[index]) {
            let operands: Option<Vec<_>> = node.operands.iter().map(|&id| self.done(id)).collect();
            let result = node.results[0];
            let value =
                operands.and_then(|operands| evaluate(node, &operands, block.types[result]));
            self.values.insert(result, Progress::Done(value));
        }
        self.done(wanted)
    }

    fn done(&self, id: ValueId) -> Option<Array> {
        match self.values.get(&id)? {
            Progress::Done(value) => value.clone(),
            Progress::Waiting(_) => None,
        }
    }
}

impl Tensor {
    /// Its value now, while tracing, if that is the same on every call, as a computed shape often is.
    ///
    /// Arithmetic, comparisons, layout ops, indexing and sums are evaluated, on up to 65,536
    /// elements. Anything else gives `None`. Ops whose results end up unused are left out of the program.
    ///
    /// ```
    /// use zmlc_compiler::prelude::*;
    ///
    /// trace_fn(|x| {
    ///     let size = Tensor::new([2, 3]).product(0).constant_value().unwrap();
    ///     assert_eq!((size.item::<i32>().unwrap(), x.constant_value()), (6, None));
    ///     x
    /// }, shape![; f32])?;
    /// # Ok::<(), zmlc_compiler::Error>(())
    /// ```
    pub fn constant_value(self) -> Option<Array> {
        let value = state::with(|trace| Ok(trace.constant_value(self))).ok()??;
        value.reshape(self.shape.dims()).ok()
    }
}
