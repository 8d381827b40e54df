use crate::ops::sizes::agreed;
use zmlc_runtime::{Axis, DType, internal::Rule};

use crate::{
    Module, Tensor,
    error::{Fault, ensure},
    ir::Composite,
    ops::{
        Dot,
        axes::{label, resized},
        example,
    },
    trace::site::op,
};

/// `x` times the transpose of `weight`, plus `bias`.
#[doc = example!(nn::Linear::new(Tensor::new([[1.0, 2.0]]), Some(Tensor::new([0.5]))).forward(Tensor::new([10.0, 1.0])) => "[12.5]")]
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Linear {
    /// Outputs by inputs.
    #[axes(out, d)]
    pub weight: Tensor,
    /// One for each output.
    #[axes(out)]
    pub bias: Option<Tensor>,
    /// For each column of the weight, the input that it takes, if they are out of order as GPTQ leaves them.
    #[axes(_)]
    pub column_order: Option<Tensor>,
}

impl Linear {
    /// A layer with these weights.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Linear {
        Linear { weight, bias, column_order: None }
    }

    /// Transforms the last axis, which keeps its name. It fails if another axis of that size is
    /// called `d`, since either could be meant.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        self.forward_along(with_features_last("Linear", x), -1)
    }

    /// Transforms the given axis, which keeps its name and place.
    #[track_caller]
    pub fn forward_along<'a>(&self, x: Tensor, axis: impl Into<Axis<'a>>) -> Tensor {
        op("Linear", &[x, self.weight], || {
            let axis = x.shape.axis(axis)?;
            let ordered =
                |order: Tensor| x.unnamed().take(axis, order.unnamed()).reshaped(x.shape.clone());
            let y = project(self.column_order.map_or(Ok(x), ordered)?, axis, self.weight)?;
            self.bias.map_or(Ok(y), |bias| Ok(y + y.per_channel(axis, bias.convert(y.dtype()))?))
        })
    }
}

/// `x`, for a layer that takes its last axis for the features, unless its names say that another is.
#[track_caller]
pub(super) fn with_features_last(layer: &'static str, x: Tensor) -> Tensor {
    op(layer, &[x], || {
        let named = x.shape.position("d").filter(|&at| at + 1 < x.rank());
        ensure!(
            named.is_none_or(|at| x.size(at) != x.size(-1)),
            "it takes the last axis for the features, but axis `d` has the same size\n\
             say which is meant with `forward_along`, or move it to the end"
        );
        Ok(x)
    })
}

/// Contracts an axis of `x` with the columns of `weight`, whose rows take that axis's place.
fn project(x: Tensor, axis: usize, weight: Tensor) -> Result<Tensor, Fault> {
    ensure!(weight.rank() == 2, "the weight must have two axes");
    ensure!(
        x.dtype().is_float() || x.dtype() == weight.dtype(),
        "the input must be floats, or have the weight's dtype"
    );
    let (given, taken) = (x.size(axis), weight.size(1));
    agreed(taken, given, || {
        format!("axis {} is {given}, but the weight takes {taken}", label(x.shape, axis))
    })?;
    let product = x.dot_general(weight.unnamed().convert(x.dtype()), Dot::new().contract(axis, 1));
    product.move_axis(-1, axis).reshaped(resized(x.shape, axis, weight.size(0)))
}

/// A table with one row for each token.
#[doc = example!(nn::Embedding::new(Tensor::new([[1.0, 2.0], [3.0, 4.0]])).forward(Tensor::new([1])) => "[[3, 4]]")]
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Embedding {
    /// Tokens by features.
    #[axes(vocab, d)]
    pub weight: Tensor,
}

impl Embedding {
    /// A layer with this table.
    pub fn new(weight: Tensor) -> Embedding {
        Embedding { weight }
    }

    /// Looks up integer `ids`, adding a last axis `d` in the table's dtype. A negative id counts from the
    /// back, and one that is still outside the table fails the call.
    #[track_caller]
    pub fn forward(&self, ids: Tensor) -> Tensor {
        self.checked_rows(ids, true)
    }

    /// [`forward`](Self::forward) in which a negative id fails the call too, as in PyTorch.
    #[track_caller]
    pub fn forward_nonnegative(&self, ids: Tensor) -> Tensor {
        self.checked_rows(ids, false)
    }

    #[track_caller]
    fn checked_rows(&self, ids: Tensor, from_end: bool) -> Tensor {
        op("Embedding", &[ids, self.weight], || {
            ensure!(ids.dtype().is_integer(), "indices must be integers, not {}", ids.dtype());
            let size = self.weight.shape.dim(0)? as u64;
            Ok(self.rows(ids.check(Rule::Index { size, from_end })))
        })
    }

    /// [`forward`](Self::forward) that treats its ids as [`Tensor::take`] does, and never fails.
    #[doc(hidden)]
    #[track_caller]
    pub fn rows(&self, ids: Tensor) -> Tensor {
        op("Embedding", &[ids, self.weight], || {
            let table = self.weight.named(["_", "d"]);
            let (sizes, ids) = ([table.shape.dim(0)?, table.shape.dim(1)?], ids.signed_index()?);
            let within = || {
                ensure!(sizes[0] > 0, "the table has no rows");
                Ok(ids.lt(0).select(ids + sizes[0], ids).clamp(0, sizes[0] - 1).convert(DType::I32))
            };
            let (rows, stored, blocks) = match table.blocks()? {
                Some((bytes, format)) => {
                    (table.take_rows(bytes, format, within()?)?, bytes, Some(format))
                }
                None => (table.take(0, ids), table, None),
            };
            // Ids with an axis `d` pick single features, which is no lookup of rows.
            if rows.rank() != ids.rank() + 1 {
                return Ok(rows);
            }
            let ids = if matches!(ids.dtype(), DType::I32 | DType::I64) { ids } else { within()? };
            rows.stands_for(Composite::LookUp { sizes, blocks }, &[ids, stored])
        })
    }

    /// Scores the last axis of `x` against every row, as a tied output layer does. That axis becomes `vocab`.
    #[track_caller]
    pub fn unembed(&self, x: Tensor) -> Tensor {
        op("Embedding", &[x, self.weight], || {
            let x = with_features_last("Embedding", x);
            Ok(project(x, x.shape.axis(-1)?, self.weight)?.rename(-1, "vocab"))
        })
    }
}
