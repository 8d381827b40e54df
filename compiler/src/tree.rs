//! Structures of tensors: tuples, collections and derived structs.

use std::collections::BTreeMap;

use zmlc_runtime::shapes::Quantization;

use crate::{Tensor, tensor::Origin};

/// A structure of tensors, such as a program's inputs or results.
///
/// Tensors, tuples, arrays, `Vec`, `Option`, `Box` and string-keyed `BTreeMap` are trees, and
/// `#[derive(Tree)]` makes one of a struct or an enum. On a field, `#[tree(rename = "name")]` changes its name
/// in paths, `#[tree(flatten)]` drops that name, and `#[tree(skip)]` marks one that holds no
/// tensors, which is cloned.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tensor or a structure of tensors",
    note = "derive `Module` or `Tree` for it, or mark a plain field `#[module(skip)]`, `#[module(value = ...)]` or `#[tree(skip)]`"
)]
pub trait Tree: Sized {
    /// Rebuilds `self` from what `walk` gives for each of its parts, always in the same order.
    fn map_tensors(&self, walk: &mut Walk<'_>) -> Self;

    /// A copy with `f` applied to every tensor.
    fn map_each(&self, mut f: impl FnMut(Tensor) -> Tensor) -> Self {
        self.map_tensors(&mut Walk::new(&mut |_, tensor| f(tensor)))
    }

    /// Declares that each of its weights that has this axis is to be split along it, by [`Sharding::split_declared`](crate::Sharding::split_declared).
    /// On a field, `#[module(split = "out")]` does this.
    fn split_along(&self, axis: &str) -> Self {
        self.map_each(|mut tensor| {
            // Blocks are split by whole groups of rows.
            let is_padded = |at: usize| {
                at + 2 == tensor.shape.rank()
                    && tensor.shape.dims()[at].size() % Quantization::INTERLEAVED_ROWS > 0
            };
            let at = tensor
                .shape
                .position(axis)
                .filter(|&at| !matches!(tensor.origin, Origin::Blocks(..)) || !is_padded(at));
            if let (Origin::Weight(weight) | Origin::Blocks(weight, _), Some(at)) =
                (&mut tensor.origin, at)
            {
                weight.split = at.try_into().ok();
            }
            tensor
        })
    }

    /// Every tensor, in order.
    fn tensors(&self) -> Vec<Tensor> {
        self.named_tensors().into_iter().map(|(_, tensor)| tensor).collect()
    }

    /// Every tensor with its dotted path, in order.
    fn named_tensors(&self) -> Vec<(String, Tensor)> {
        let mut found = Vec::new();
        let leaf = &mut |path: &str, tensor| {
            found.push((path.to_owned(), tensor));
            tensor
        };
        self.map_tensors(&mut Walk { collects: true, ..Walk::new(leaf) });
        found
    }
}

/// A pass over a [`Tree`]. Only hand-written implementations of that trait meet it.
pub struct Walk<'a> {
    path: String,
    leaf: &'a mut dyn FnMut(&str, Tensor) -> Tensor,
    parts: Option<&'a mut Vec<(Place, String)>>,
    /// Whether the tensors are being taken out to be used, and not replaced.
    pub(crate) collects: bool,
}

/// Tells one part of a model from the others while the model is borrowed. A struct and its first
/// field may share an address, but not a type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Place(usize, &'static str);

impl Place {
    pub fn of<T>(value: &T) -> Place {
        Place(std::ptr::from_ref(value).addr(), std::any::type_name::<T>())
    }
}

/// Where `tree` and each of its parts lie, with their paths below `path`.
pub(crate) fn places<T: Tree>(tree: &T, path: &str) -> Vec<(Place, String)> {
    let mut parts = Vec::new();
    Walk { parts: Some(&mut parts), ..Walk::new(&mut |_, tensor| tensor) }.field(path, tree);
    parts
}

impl<'a> Walk<'a> {
    fn new(leaf: &'a mut dyn FnMut(&str, Tensor) -> Tensor) -> Self {
        Walk { path: String::new(), leaf, parts: None, collects: false }
    }

    /// Visits a part called `name`. An empty name adds nothing to the path.
    pub fn field<T: Tree>(&mut self, name: &str, value: &T) -> T {
        let outer = self.path.len();
        if outer > 0 && !name.is_empty() {
            self.path.push('.');
        }
        self.path.push_str(name);
        if let Some(parts) = &mut self.parts {
            parts.push((Place::of(value), self.path.clone()));
        }
        let mapped = value.map_tensors(self);
        self.path.truncate(outer);
        mapped
    }

    /// Visits the part at a position.
    pub fn item<T: Tree>(&mut self, index: usize, value: &T) -> T {
        self.field(&index.to_string(), value)
    }
}

/// `like`, with its tensors replaced in order by `tensors`, for as long as those last.
pub(crate) fn rebuild<T: Tree>(like: &T, tensors: impl IntoIterator<Item = Tensor>) -> T {
    let mut tensors = tensors.into_iter();
    like.map_each(|old| tensors.next().unwrap_or(old))
}

impl Tree for Tensor {
    fn map_tensors(&self, walk: &mut Walk<'_>) -> Self {
        (walk.leaf)(&walk.path, *self)
    }
}

impl<T: Tree> Tree for Option<T> {
    fn map_tensors(&self, walk: &mut Walk<'_>) -> Self {
        self.as_ref().map(|value| walk.field("", value))
    }
}

impl<T: Tree> Tree for Box<T> {
    fn map_tensors(&self, walk: &mut Walk<'_>) -> Self {
        Box::new(walk.field("", &**self))
    }
}

impl<T: Tree> Tree for Vec<T> {
    fn map_tensors(&self, walk: &mut Walk<'_>) -> Self {
        self.iter().enumerate().map(|(i, value)| walk.item(i, value)).collect()
    }
}

impl<T: Tree, const N: usize> Tree for [T; N] {
    fn map_tensors(&self, walk: &mut Walk<'_>) -> Self {
        std::array::from_fn(|i| walk.item(i, &self[i]))
    }
}

impl<T: Tree> Tree for BTreeMap<String, T> {
    fn map_tensors(&self, walk: &mut Walk<'_>) -> Self {
        self.iter().map(|(name, value)| (name.clone(), walk.field(name, value))).collect()
    }
}

/// Calls `$implement!` for tuples of up to nine items.
macro_rules! for_tuples {
    ($implement:ident) => {
        $implement!();
        $implement!(A 0);
        $implement!(A 0, B 1);
        $implement!(A 0, B 1, C 2);
        $implement!(A 0, B 1, C 2, D 3);
        $implement!(A 0, B 1, C 2, D 3, E 4);
        $implement!(A 0, B 1, C 2, D 3, E 4, F 5);
        $implement!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);
        $implement!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7);
        $implement!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7, I 8);
    };
}
pub(crate) use for_tuples;

macro_rules! tuple_tree {
    ($($item:ident $index:tt),*) => {
        #[allow(unused_variables, clippy::unused_unit)]
        impl<$($item: Tree),*> Tree for ($($item,)*) {
            fn map_tensors(&self, walk: &mut Walk<'_>) -> Self {
                ($(walk.item($index, &self.$index),)*)
            }
        }
    };
}
for_tuples!(tuple_tree);
