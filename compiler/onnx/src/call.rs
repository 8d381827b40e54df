//! One node, as an operator sees it: its inputs, and its attributes by type.

use zmlc_compiler::Tensor;
use zmlc_runtime::{Array, Shape, shapes::Escaped};

use crate::{
    fault::{Fault, Result, ensure, fault, refuse},
    proto::{Attribute, Graph, Node},
    setting::{Item, Key, MAX_ITEMS, Setting, items},
    value::Value,
    walk::Scope,
};

pub(crate) struct Call<'s, 'm> {
    pub scope: &'s Scope<'s, 'm>,
    pub node: &'m Node,
    pub inputs: Vec<Value>,
    pub attributes: Vec<(&'m str, &'m Attribute)>,
    /// How many of the first inputs are given as f32, if they are narrower floats.
    pub widened: usize,
}

impl<'m> Call<'_, 'm> {
    /// The opset.
    pub fn version(&self) -> i64 {
        self.scope.version
    }

    /// Whether PyTorch's answer is wanted where ONNX Runtime has another. `zmlc.compile` marks a module's nodes so.
    pub fn is_pytorchs(&self) -> Result<bool> {
        Ok(self.get("_source")? == Some("pytorch"))
    }

    pub fn value(&self, index: usize) -> &Value {
        self.inputs.get(index).unwrap_or(&Value::Nothing)
    }

    pub fn has(&self, index: usize) -> bool {
        !matches!(self.value(index), Value::Nothing)
    }

    /// Whether the node names this output.
    pub fn wants(&self, index: usize) -> bool {
        self.node.outputs.get(index).is_some_and(|name| !name.is_empty())
    }

    pub fn shape(&self, index: usize) -> Result<&Shape> {
        self.value(index).shape().map_err(|fault| Key::from(index).blame(fault))
    }

    pub fn input(&self, index: usize) -> Result<Tensor> {
        let value = self.value(index);
        let tensor = if index < self.widened { value.wide_tensor() } else { value.tensor() };
        tensor.map_err(|fault| Key::from(index).blame(fault))
    }

    pub fn optional(&self, index: usize) -> Result<Option<Tensor>> {
        self.has(index).then(|| self.input(index)).transpose()
    }

    /// The first `N` inputs.
    pub fn first<const N: usize>(&self) -> Result<[Tensor; N]> {
        let tensors = (0..N).map(|index| self.input(index)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| tensors[index]))
    }

    /// Every input. There is at least one.
    pub fn all(&self) -> Result<Vec<Tensor>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// Refuses the node if it has any of these inputs, each given with its name.
    pub fn without(&self, inputs: &[(usize, &str)]) -> Result<()> {
        match inputs.iter().find(|input| self.has(input.0)) {
            Some((_, name)) => refuse!("its input `{name}` is not supported"),
            None => Ok(()),
        }
    }

    /// An input's value, if it is the same on every call.
    pub fn constant(&self, index: usize) -> Option<Array> {
        match self.value(index).declared() {
            Value::Known(array) => Some(array.clone()),
            Value::Traced(tensor) => match tensor.weight_name() {
                Some(name) => self.scope.walk.arrays.borrow().weights.get(name).cloned(),
                None => tensor.constant_value(),
            },
            _ => None,
        }
    }

    /// An input's value, which must be known now.
    pub fn known(&self, index: usize) -> Result<Array> {
        self.shape(index)?;
        self.constant(index).ok_or_else(|| self.depends_on_data(&self.node.inputs[index]))
    }

    /// The error for a node whose shape needs the value of this name.
    pub fn depends_on_data(&self, name: &str) -> Fault {
        let sources =
            self.scope.sources(name).into_iter().map(|name| format!("`{}`", Escaped(name)));
        let (sources, name) = (sources.collect::<Vec<_>>().join(", "), Escaped(name));
        match sources.is_empty() {
            true => {
                fault!("its shape depends on `{name}`, which cannot be evaluated while importing")
            }
            false => fault!(
                "its shape depends on the data in `{name}`\n  \
                 help: if these inputs never change, give their values with --fix: {sources}"
            ),
        }
    }

    pub fn attribute(&self, name: &str) -> Option<&'m Attribute> {
        self.attributes.iter().find(|attribute| attribute.0 == name).map(|attribute| attribute.1)
    }

    pub fn graph(&self, name: &str) -> Result<&'m Graph> {
        let graph = self.attribute(name).and_then(|attribute| attribute.graph.as_ref());
        graph.map(|graph| &***graph).ok_or_else(|| fault!("it has no graph `{name}`"))
    }

    /// An attribute by its name, a constant input by its index, or whichever of the two is there.
    /// Sizes need not be constant.
    pub fn get<T: Setting<'m>>(&self, key: impl Into<Key>) -> Result<Option<T>> {
        let key = key.into();
        let items = match (key.attribute.and_then(|name| self.attribute(name)), key.input) {
            (Some(attribute), _) => items(attribute).map_err(|fault| key.blame(fault))?,
            (None, Some(index))
                if self.has(index) && T::VARIES && self.constant(index).is_none() =>
            {
                self.input(index)?.to_sizes().into_iter().map(Item::Size).collect()
            }
            (None, Some(index)) if self.has(index) => {
                let array = self.known(index)?;
                ensure!(array.shape().len() <= MAX_ITEMS, "{key} is too long: {}", array.shape());
                array.scalars().map(Item::Number).collect()
            }
            _ => return Ok(None),
        };
        T::read(&items).map(Some).map_err(|fault| key.blame(fault))
    }

    pub fn or<T: Setting<'m>>(&self, key: impl Into<Key>, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn need<T: Setting<'m>>(&self, key: impl Into<Key>) -> Result<T> {
        let key = key.into();
        self.get(key)?.ok_or_else(|| fault!("{key} is missing"))
    }

    /// A count of at least 1.
    pub fn positive(&self, key: impl Into<Key>, default: Option<usize>) -> Result<usize> {
        let key = key.into();
        let count = default.map_or_else(|| self.need(key), |default| self.or(key, default))?;
        ensure!(count > 0, "{key} must be at least 1");
        Ok(count)
    }

    pub fn flag(&self, name: &'static str) -> Result<bool> {
        self.or(name, false)
    }

    /// The attribute `axis`, for a tensor of this rank.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis(self.or("axis", default)?, rank)
    }

    /// What `choices` has for the attribute's text. The first is the default.
    pub fn choice<T: Copy>(&self, name: &'static str, choices: &[(&'static str, T)]) -> Result<T> {
        let text = self.or(name, choices[0].0)?;
        let found = choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1);
        found.ok_or_else(|| fault!("the {name} `{}` is not supported", Escaped(text)))
    }
}

/// A position that may count from the end.
pub(crate) fn axis(position: i64, rank: usize) -> Result<usize> {
    let count = rank as i64;
    ensure!((-count..count).contains(&position), "there is no axis {position} among {rank}");
    Ok(position.rem_euclid(count) as usize)
}

pub(crate) fn axes(positions: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for &position in positions {
        let axis = axis(position, rank)?;
        ensure!(!axes.contains(&axis), "axis {axis} is given twice");
        axes.push(axis);
    }
    Ok(axes)
}
