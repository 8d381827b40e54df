//! What is known of the positions that some operators give, which spares their readers a check or a second search.

use std::collections::HashMap;

use zmlc_runtime::Size;

use crate::{proto::Node, value::Value};

/// Those of one scope.
#[derive(Default)]
pub(crate) struct Positions<'m> {
    /// By a value's name, a size that it stays below. It is not negative either.
    ends: HashMap<&'m str, Size>,
    /// By its input's name, what `NonZero` gave. PyTorch has one for each use of a mask.
    found: HashMap<&'m str, Value>,
}

impl<'m> Positions<'m> {
    pub fn are_below(&self, name: &str, size: Size) -> bool {
        self.ends.get(name).is_some_and(|end| end.is_at_most(size))
    }

    /// The result of a node, if an earlier one gave it.
    pub fn repeated(&self, node: &Node) -> Option<Value> {
        self.found.get(&**node.inputs.first()?).filter(|_| node.operator == "NonZero").cloned()
    }

    /// Takes note of an operator's node, with its first input and its first result.
    pub fn note(&mut self, node: &'m Node, input: &Value, result: &Value) -> Option<()> {
        let (name, shape) = (&**node.inputs.first()?, input.shape().ok()?);
        let (output, end) = match &*node.operator {
            "NonZero" => {
                self.found.insert(name, result.clone());
                (0, shape.extents().reduce(Size::maximum)?)
            }
            "TopK" => (1, shape.extents().reduce(Size::maximum)?),
            "Identity" | "Reshape" | "Squeeze" | "Transpose" | "Unsqueeze" => {
                (0, *self.ends.get(name)?)
            }
            _ => return None,
        };
        self.ends.insert(node.outputs.get(output)?, end);
        Some(())
    }
}
