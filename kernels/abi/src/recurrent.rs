//! Recurrent layers. All are since version 6.

use serde::{Deserialize, Serialize};

use crate::{Filter, Method};

/// What a step makes of its gates. Each gate is its part of the step's input, plus its part of `hidden * matrix + bias`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cell {
    /// The `tanh` of its one gate.
    Plain,
    /// Of the gates that update, reset and propose. The reset multiplies the last one's product and bias.
    Gru,
    /// Of the gates that admit, output, forget and propose.
    Lstm,
}

impl Cell {
    /// How many it has.
    pub const fn gates(self) -> usize {
        match self {
            Cell::Plain => 1,
            Cell::Gru => 3,
            Cell::Lstm => 4,
        }
    }

    /// The states that it has besides the hidden one.
    pub const fn memories(self) -> usize {
        matches!(self, Cell::Lstm) as usize
    }
}

/// All steps of a layer, in f32. Its result is the hidden state after each step, and then any last memory.
///
/// It takes the inputs as `[steps, batch, gates, width]`, the [packed](Self::filter) matrix, the bias, and each first state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RecurrentCall {
    pub cell: Cell,
    /// The steps, the batch and the width.
    pub sizes: [usize; 3],
    /// [`Method::Direct`] or [`Method::BF16`].
    pub method: Method,
}

impl RecurrentCall {
    /// Its matrix, with a group for each gate.
    pub const fn filter(&self) -> Filter {
        let (width, groups) = (self.sizes[2], self.cell.gates());
        Filter { sizes: [width.saturating_mul(groups), width, 1, 1], groups, method: self.method }
    }
}
