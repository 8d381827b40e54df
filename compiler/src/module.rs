//! Models as structs, and filling them from weights.

use std::collections::HashSet;

use zmlc_runtime::{Dim, Shape, Weights, internal};

use crate::{
    Error, Result, Tensor, Tree, intern,
    tensor::{Origin, Weight},
    trace::{call, taps},
};

/// A model or a part of one: a struct of weights and sub-modules. Derive it.
///
/// Each field is loaded from the weights under its own name, so `fc1: Layer` with `weight: Tensor`
/// reads `fc1.weight`. A `Vec` or an array numbers its items, and an `Option` is `None` if nothing
/// lies under its name.
///
/// | On a field | Effect |
/// |---|---|
/// | `#[axes(out, d = 784, _)]` | names the axes, and checks their number and any size that is given |
/// | `#[module(rename = "attn.c_proj")]` | reads another path |
/// | `#[module(flatten)]` | adds nothing to the path |
/// | `#[module(tied = "embed.weight")]` | reads that path of this struct if the field's own is absent |
/// | `#[module(len = 12)]` | loads exactly that many items of a `Vec` |
/// | `#[module(each = config.layers)]` | loads an item of a `Vec` for each of these configs |
/// | `#[module(config = config.vision)]` | hands another config to the field |
/// | `#[module(map = function)]` | passes the loaded field through a function or closure |
/// | `#[module(split = "out")]` | declares the axis along which its weights are [sharded](crate::Sharding::split_declared) |
/// | `#[module(value = config.eps)]` | not a weight: takes this value |
/// | `#[module(skip)]` | not a weight: takes its default |
///
/// | On the struct | Effect |
/// |---|---|
/// | `#[module(config = Type)]` | needs a config of this type; without it, any that its fields accept |
/// | `#[module(custom_load)]` | leaves [`FromWeights`] to be written by hand |
///
/// An enum loads its first variant whose `#[module(when = condition)]` holds, or else its last. A variant's fields are loaded as a
/// struct's, but a lone one without a name adds nothing to the path.
///
/// Every value in these attributes is an expression, which may use `config` and `weights`.
///
/// ```
/// use zmlc_compiler::prelude::*;
///
/// struct Config { width: usize, gain: f64 }
///
/// #[derive(Module)]
/// #[module(config = Config)]
/// struct Scale {
///     #[axes(d = config.width)] weight: Tensor,
///     #[module(value = config.gain)] gain: f64,
/// }
///
/// let weights = Weights::from_arrays([("scale.weight", Array::zeros(shape![4; f32])?)]);
/// let scale = Scale::from_weights_with(&weights.at("scale"), &Config { width: 4, gain: 2.0 })?;
/// assert_eq!(scale.weight.to_string(), "f32[d=4] (scale.weight)");
/// # Ok::<(), zmlc_compiler::Error>(())
/// ```
pub trait Module: Tree {
    /// Describes the model from the names and shapes of `weights`. No tensor data is read.
    fn from_weights(weights: &Weights) -> Result<Self>
    where
        Self: FromWeights,
    {
        Self::load(weights, &())
    }

    /// Like [`from_weights`](Module::from_weights), handing `config` down to every level.
    fn from_weights_with<C>(weights: &Weights, config: &C) -> Result<Self>
    where
        Self: FromWeights<C>,
    {
        Self::load(weights, config)
    }

    /// The full names of the tensors under the prefix of `weights` that no field holds.
    fn unused_weights(&self, weights: &Weights) -> Vec<String> {
        unused(weights, self.tensors().into_iter().filter_map(Tensor::weight_name))
    }

    /// Runs `forward` as a function of the program. Calls that do the same thing with weights of
    /// the same shapes, as a transformer's layers do, share one function.
    #[track_caller]
    fn call<A: Tree, R: Tree>(&self, forward: impl FnOnce(&Self, A) -> R, args: A) -> R {
        call::call(self, forward, args)
    }

    /// Like [`Tensor::tap`], under this module's own path however it was reached. An empty `name`
    /// gives the path alone, which is how a PyTorch hook names a module's output.
    #[track_caller]
    fn tap(&self, name: &str, value: Tensor) -> Tensor {
        let _scope = taps::enter(self);
        value.tap(name)
    }
}

pub(crate) fn unused<'a>(weights: &Weights, used: impl Iterator<Item = &'a str>) -> Vec<String> {
    let used: HashSet<&str> = used.collect();
    weights
        .iter()
        .map(|(name, _)| weights.full_name(name))
        .filter(|name| !used.contains(name.as_str()))
        .collect()
}

/// Builds a value from the weights under a prefix and a config of type `C`.
///
/// `#[derive(Module)]` implements it, unless the struct has `#[module(custom_load)]`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be loaded from weights with a config of type `{C}`",
    note = "a module with `#[module(config = T)]` needs `from_weights_with(&weights, &T)`",
    note = "a field that is not a weight needs `#[module(skip)]` or `#[module(value = ...)]`"
)]
pub trait FromWeights<C = ()>: Sized {
    /// `weights` is scoped to the value's own path.
    fn load(weights: &Weights, config: &C) -> Result<Self>;
}

impl<C> FromWeights<C> for Tensor {
    fn load(weights: &Weights, _: &C) -> Result<Tensor> {
        let (shape, id) = (weights.shape("")?.unnamed(), weights.id("").inspect(|id| id.hold()));
        let weight =
            Weight { name: intern::text(weights.prefix().into()), id, split: None, blocks: None };
        let blocks = internal::device_blocks(weights, "", None)?;
        let origin = blocks.map_or(Origin::Weight(weight), |it| Origin::Blocks(weight, it));
        Ok(Tensor::described(shape, origin))
    }
}

impl<C, T: FromWeights<C>> FromWeights<C> for Option<T> {
    fn load(weights: &Weights, config: &C) -> Result<Self> {
        (!weights.is_empty()).then(|| T::load(weights, config)).transpose()
    }
}

impl<C, T: FromWeights<C>> FromWeights<C> for Box<T> {
    fn load(weights: &Weights, config: &C) -> Result<Self> {
        T::load(weights, config).map(Box::new)
    }
}

/// Loads up to the highest number in the file. No items at all is an error, since it usually
/// means a wrong prefix; `Option<Vec<T>>` allows it.
impl<C, T: FromWeights<C>> FromWeights<C> for Vec<T> {
    fn load(weights: &Weights, config: &C) -> Result<Self> {
        let numbers =
            weights.iter().filter_map(|(name, _)| name.split('.').next()?.parse::<u16>().ok());
        load_vec(weights, config, usize::from(numbers.max().unwrap_or(0)) + 1)
    }
}

impl<C, T: FromWeights<C>, const N: usize> FromWeights<C> for [T; N] {
    fn load(weights: &Weights, config: &C) -> Result<Self> {
        load_vec(weights, config, N)?
            .try_into()
            .map_err(|_| Error::Invalid(format!("expected {N} items")))
    }
}

/// `#[module(len = ...)]`.
pub fn load_vec<C, T: FromWeights<C>>(weights: &Weights, config: &C, len: usize) -> Result<Vec<T>> {
    (0..len).map(|index| T::load(&weights.at(index), config)).collect()
}

/// `#[module(each = ...)]`.
pub fn load_each<C, T: FromWeights<C>>(weights: &Weights, configs: &[C]) -> Result<Vec<T>> {
    configs.iter().enumerate().map(|(index, config)| T::load(&weights.at(index), config)).collect()
}

/// `#[module(tied = ...)]`.
pub fn own_or_tied(own: Weights, tied: Weights) -> Weights {
    if own.is_empty() { tied } else { own }
}

/// `#[module(map = ...)]`. Being a function, it tells a closure the type of its parameter.
pub fn apply<T>(value: T, map: impl FnOnce(T) -> T) -> T {
    map(value)
}

/// `#[axes(...)]`: an optional name and an optional size for each axis of each tensor in `value`.
pub fn with_axes<T: Tree>(
    value: T,
    weights: &Weights,
    axes: &[(Option<&str>, Option<usize>)],
) -> Result<T> {
    let fits = |shape: &Shape| {
        shape.rank() == axes.len()
            && shape
                .sizes()
                .zip(axes)
                .all(|(size, axis)| axis.1.is_none_or(|wanted| wanted == size))
    };
    if let Some(misfit) = value.tensors().into_iter().find(|tensor| !fits(tensor.shape)) {
        let describe = |&(name, size): &(Option<&str>, Option<usize>)| match (name, size) {
            (Some(name), Some(size)) => format!("{name}={size}"),
            (None, Some(size)) => size.to_string(),
            (name, None) => name.unwrap_or("_").to_owned(),
        };
        let expected = format!("[{}]", axes.iter().map(describe).collect::<Vec<_>>().join(", "));
        return Err(weights
            .root()
            .misshapen(misfit.weight_name().unwrap_or_default(), expected)
            .into());
    }
    Ok(value.map_each(|tensor| {
        let dims =
            tensor.shape.sizes().zip(axes).map(|(size, axis)| Dim::from(size).with_name(axis.0));
        tensor.relabelled(Shape::new(tensor.dtype(), dims))
    }))
}
