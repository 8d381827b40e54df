//! Replacing inputs with constants.

use zmlc_runtime::{Array, Role, Weights, shapes::Escaped};

use super::{Program, forms::Body};
use crate::{
    Error, Result,
    ir::{Node, Op},
};

impl Program {
    /// The same program without the inputs that `arrays` names. An imported module stays the user's
    /// file, so it takes them as weights of the same names, which are returned too.
    pub(crate) fn with_fixed(&self, arrays: &Weights) -> Result<(Program, Vec<(String, Array)>)> {
        // Each with its position among the inputs.
        let mut fixed: Vec<(usize, &str, Array)> = Vec::new();
        for (at, input) in self.signature.inputs().enumerate() {
            if !arrays.contains(&input.name) {
                continue;
            }
            let array = arrays.read(&input.name)?;
            let problem = if input.role == Role::Donated {
                "it is donated".to_owned()
            } else if !input.shape.accepts(array.shape()) {
                format!(
                    "it is {}, but the array in {} is {}",
                    input.shape,
                    arrays.origin(),
                    array.shape()
                )
            } else {
                fixed.push((at, &input.name, array));
                continue;
            };
            let name = Escaped(&input.name);
            return Err(Error::Invalid(format!("cannot fix input `{name}`: {problem}")));
        }
        let (Body::Traced(_) | Body::Open(_), false) = (&self.body, fixed.is_empty()) else {
            let program =
                self.clone().with_weights(fixed.iter().map(|&(_, name, _)| (name, name)))?;
            let weights = fixed.into_iter().map(|(_, name, array)| (name.to_owned(), array));
            return Ok((program, weights.collect()));
        };

        // An input that became a weight is still an argument of the graph.
        let mut parameters = self.signature.parameters().to_vec();
        let positions: Vec<usize> =
            (0..parameters.len()).filter(|&at| parameters[at].role != Role::Weight).collect();
        let mut graph = self.graph().clone();
        let mut constants = Vec::new();
        for (at, _, array) in fixed.into_iter().rev() {
            parameters.remove(positions[at]);
            graph.aliases.remove(positions[at]);
            let value = graph.main.arguments.remove(positions[at]);
            constants.push(Node::new(Op::Constant(array), Vec::new(), vec![value], graph.location));
        }
        graph.main.nodes.splice(..0, constants);
        let signature = self.resigned(parameters, self.signature.outputs().to_vec())?.signature;
        Ok((
            Program::traced(graph.into(), signature)
                .with_options(self.options.clone())
                .with_limit(self.limit),
            Vec::new(),
        ))
    }
}
