//! Describing the inputs of a trace.

use zmlc_runtime::Shape;

use crate::{Tensor, Tree, tensor::Origin, tree::for_tuples};

/// The shapes of a program's inputs, in the structure that the traced function takes.
///
/// A [`Shape`] stands for a tensor. Tuples, arrays, `Vec` and `Option` of specs are specs, and so
/// is a derived struct whose tensors are [`Tensor::placeholder`]s. [`donated`] wraps any of these.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not describe a program's inputs",
    note = "give a `shape![...]`, a tuple of them, or a derived struct of `Tensor::placeholder`s"
)]
pub trait Spec {
    /// What the traced function receives.
    type Traced: Tree;

    /// That structure, with a placeholder for each input.
    fn placeholders(self) -> Self::Traced;
}

/// See [`donated`].
#[derive(Debug, Clone)]
pub struct Donated<S>(S);

/// Marks inputs that each call consumes, so that results of the same shape can reuse their memory.
pub fn donated<S: Spec>(spec: S) -> Donated<S> {
    Donated(spec)
}

impl<S: Spec> Spec for Donated<S> {
    type Traced = S::Traced;

    fn placeholders(self) -> S::Traced {
        self.0
            .placeholders()
            .map_each(|tensor| Tensor { origin: Origin::Placeholder { donated: true }, ..tensor })
    }
}

impl Spec for Shape {
    type Traced = Tensor;

    fn placeholders(self) -> Tensor {
        Tensor::placeholder(self)
    }
}

impl Spec for &Shape {
    type Traced = Tensor;

    fn placeholders(self) -> Tensor {
        Tensor::placeholder(self.clone())
    }
}

impl Spec for Tensor {
    type Traced = Tensor;

    fn placeholders(self) -> Tensor {
        self
    }
}

impl<S: Spec> Spec for Option<S> {
    type Traced = Option<S::Traced>;

    fn placeholders(self) -> Self::Traced {
        self.map(S::placeholders)
    }
}

impl<S: Spec> Spec for Vec<S> {
    type Traced = Vec<S::Traced>;

    fn placeholders(self) -> Self::Traced {
        self.into_iter().map(S::placeholders).collect()
    }
}

impl<S: Spec, const N: usize> Spec for [S; N] {
    type Traced = [S::Traced; N];

    fn placeholders(self) -> Self::Traced {
        self.map(S::placeholders)
    }
}

macro_rules! tuple_spec {
    ($($item:ident $index:tt),*) => {
        #[allow(clippy::unused_unit)]
        impl<$($item: Spec),*> Spec for ($($item,)*) {
            type Traced = ($($item::Traced,)*);

            fn placeholders(self) -> Self::Traced {
                ($(self.$index.placeholders(),)*)
            }
        }
    };
}
for_tuples!(tuple_spec);
