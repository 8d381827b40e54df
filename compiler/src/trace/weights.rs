//! The weights that a trace uses, and their names in its signature.

use std::collections::HashMap;

use zmlc_runtime::{Parameter, Role, Shape, internal::WeightSource, shapes::Escaped};

use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::ValueId,
    tensor::Weight,
};

/// The name of one of several weights that have the same name in their files.
pub(crate) fn numbered(name: &str, index: usize) -> String {
    format!("{name}#{}", index + 1)
}

/// The captures of the outermost block, in order.
#[derive(Default)]
pub(super) struct UsedWeights {
    all: Vec<(Weight, &'static Shape, ValueId)>,
    /// The places in `all` of those that have a name.
    named: HashMap<&'static str, Vec<usize>>,
}

impl UsedWeights {
    /// The value of a weight, which `capture` makes when it is first used.
    pub fn value(
        &mut self,
        weight: Weight,
        shape: &'static Shape,
        capture: impl FnOnce() -> ValueId,
    ) -> Result<ValueId, Fault> {
        let (name, places) = (Escaped(weight.name), self.named.entry(weight.name).or_default());
        ensure!(
            weight.id.is_some() || places.len() < 2,
            "the weight `{name}` could be that of any of several files\nload it from its file, with `FromWeights`"
        );
        if let Some(&at) = places.iter().find(|&&at| self.all[at].0.may_be(weight)) {
            let (known, first, value) = &mut self.all[at];
            ensure!(first.same_type(shape), "weight `{name}` is used as both {first} and {shape}");
            known.id = known.id.or(weight.id);
            return Ok(*value);
        }
        shape.validate()?;
        places.push(self.all.len());
        let value = capture();
        self.all.push((weight, shape, value));
        Ok(value)
    }

    /// `model` has the tensors of the traced model.
    pub fn parameters(&self, model: &[Tensor]) -> Vec<Parameter> {
        // Layers rename a weight's axes as they use it. The signature has those that the model declares.
        let mut declared: HashMap<&str, Vec<(Weight, &Shape)>> = HashMap::new();
        for &tensor in model {
            let stored = tensor.blocks().ok().flatten().map_or(tensor, |(bytes, _)| bytes);
            if let Some(weight) = tensor.as_weight() {
                declared.entry(weight.name).or_default().push((weight, stored.shape));
            }
        }
        let parameter = |(at, &(weight, used, _)): (usize, &(Weight, &Shape, ValueId))| {
            let own =
                declared.get(weight.name).into_iter().flatten().find(|it| it.0.may_be(weight));
            let shape = own.map(|it| it.1).filter(|shape| shape.same_type(used)).unwrap_or(used);
            let name = match &self.named[weight.name][..] {
                [_] => weight.name.to_owned(),
                places => numbered(weight.name, places.partition_point(|&place| place < at)),
            };
            let split = own
                .and_then(|it| it.0.split)
                .or(weight.split)
                .map(usize::from)
                .filter(|&it| it < shape.rank());
            let source = weight.id.map(|id| WeightSource { name: weight.name.into(), id, split });
            let mut parameter =
                Parameter::new(name, shape.clone(), Role::Weight).with_source(source);
            parameter.blocks = weight.blocks.map(|it| it.name().into());
            parameter
        };
        self.all.iter().enumerate().map(parameter).collect()
    }
}
