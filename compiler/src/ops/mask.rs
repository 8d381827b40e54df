//! Making and applying masks.

use super::sizes::agreed;
use zmlc_runtime::Size;
use zmlc_runtime::{Axis, DType, Dim, Shape};

use super::{Axes, Operand, axes::resized};
use crate::{
    Tensor,
    error::{Fault, ensure},
    trace::site::op,
};

impl Tensor {
    /// `value` where `mask` is true, and the tensor elsewhere.
    #[doc = example!(Tensor::new([1, 2]).masked_fill(Tensor::new([true, false]), -1) => "[-1, 2]")]
    #[track_caller]
    pub fn masked_fill(self, mask: Tensor, value: impl Into<Operand>) -> Tensor {
        op("masked_fill", &[self, mask], || Ok((!mask.fit(self.shape)?).select(self, value)))
    }

    /// True where a query may see a key. The last query sees every key, and each earlier one sees one fewer.
    #[doc = example!(Tensor::causal_mask(("q", 2), ("k", 3)) => "[[true, true, false], [true, true, true]]")]
    #[track_caller]
    pub fn causal_mask(queries: impl Into<Dim>, keys: impl Into<Dim>) -> Tensor {
        let (queries, keys): (Dim, Dim) = (queries.into(), keys.into());
        let offset = keys.extent() - queries.extent();
        op("causal_mask", &[], || {
            Ok(Tensor::ones(Shape::new(DType::Bool, [queries, keys])).tril([0, 1], offset))
        })
    }

    /// For a tensor of lengths, adds a last axis that is true at the positions below each length.
    #[doc = example!(Tensor::new([1, 2]).length_mask(("s", 2)) => "[[true, false], [true, true]]")]
    #[track_caller]
    pub fn length_mask(self, positions: impl Into<Dim>) -> Tensor {
        op("length_mask", &[self], || {
            let lengths = self.signed_index()?.expand(-1, positions);
            Ok(Tensor::iota(lengths.shape.clone(), -1).lt(lengths))
        })
    }

    /// Zeros above a diagonal of the matrices in two axes, rows first. `offset` moves that diagonal up.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).tril([0, 1], 0) => "[[1, 0], [3, 4]]")]
    #[track_caller]
    pub fn tril<'a>(self, axes: impl Into<Axes<'a>>, offset: impl Into<Size>) -> Tensor {
        op("tril", &[self], || Ok(self.diagonals(&axes.into())?.le(offset.into()).select(self, 0)))
    }

    /// Zeros below that diagonal.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).triu([0, 1], 1) => "[[0, 2], [0, 0]]")]
    #[track_caller]
    pub fn triu<'a>(self, axes: impl Into<Axes<'a>>, offset: impl Into<Size>) -> Tensor {
        op("triu", &[self], || Ok(self.diagonals(&axes.into())?.ge(offset.into()).select(self, 0)))
    }

    /// Each element's column less its row.
    fn diagonals(self, axes: &Axes<'_>) -> Result<Tensor, Fault> {
        let axes = axes.resolve(self.shape)?;
        ensure!(axes.len() == 2, "it takes two axes, rows and then columns");
        Ok(self.positions(axes[1])? - self.positions(axes[0])?)
    }

    /// The elements whose positions along two axes of one size are equal. The second axis goes away.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).diagonal(0, 1) => "[1, 4]")]
    #[track_caller]
    pub fn diagonal<'a>(self, kept: impl Into<Axis<'a>>, dropped: impl Into<Axis<'a>>) -> Tensor {
        op("diagonal", &[self], || {
            let axes = Axes::from([kept.into(), dropped.into()]).resolve(self.shape)?;
            agreed(self.size(axes[0]), self.size(axes[1]), || {
                "the two axes must have the same size".into()
            })?;
            let positions =
                Tensor::iota(resized(self.shape, axes[1], 1).with_dtype(DType::I32), axes[0]);
            Ok(self.take_along(axes[1], positions).squeeze(axes[1]))
        })
    }
}
