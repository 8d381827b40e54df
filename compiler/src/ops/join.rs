//! Joining tensors, and cutting or repeating one.

use super::sizes::agreed;
use zmlc_runtime::{Axis, Dim, Shape};
use zmlc_runtime::{DType, Size};

use super::{
    align::line_up,
    axes::{label, resized, spliced},
    kinds::same_dtype,
};
use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::Op,
    trace::{
        node::emit,
        site::{op, op_or},
    },
};

/// Gives every part the axis order of the first. Sizes must agree, except along `free`.
fn in_one_order(parts: &[Tensor], free: Option<usize>) -> Result<Vec<Tensor>, Fault> {
    same_dtype(parts)?;
    let first = parts[0].shape;
    let ordered = |part: &Tensor| {
        ensure!(part.rank() == first.rank(), "{first} and {part} have different numbers of axes");
        let part = part.permuted(&line_up(first, part.shape)?)?;
        for (axis, (ours, theirs)) in
            first.extents().zip(part.shape.extents()).enumerate().filter(|it| free != Some(it.0))
        {
            agreed(ours, theirs, || {
                format!("axis {} has the sizes {ours} and {theirs}", label(first, axis))
            })?;
        }
        Ok(part)
    };
    parts.iter().map(ordered).collect()
}

/// Up to this many parts whose sizes vary are joined by reading each at every position, which is one pass.
const MOST_PICKED: usize = 3;

fn picked(parts: &[Tensor], axis: usize, size: Size) -> Result<Tensor, Fault> {
    let (mut joined, mut start) = (parts[0], parts[0].size(axis));
    if parts.len() > 1 {
        joined = joined.taken_at(axis, size, |at| at)?;
    }
    for part in &parts[1..] {
        let is_own = joined.along_axis(axis, Tensor::arange(size, DType::I32).ge(start))?;
        joined = is_own.select(part.unnamed().taken_at(axis, size, |at| at - start)?, joined);
        start = start + part.size(axis);
    }
    Ok(joined)
}

impl Tensor {
    /// Joins tensors along an axis that they have. The result has the first one's axis order.
    #[doc = example!(Tensor::concat([Tensor::new([1, 2]), Tensor::new([3])], 0) => "[1, 2, 3]")]
    #[track_caller]
    pub fn concat<'a>(
        parts: impl IntoIterator<Item = Tensor>,
        axis: impl Into<Axis<'a>>,
    ) -> Tensor {
        let parts: Vec<Tensor> = parts.into_iter().collect();
        op("concat", &parts, || {
            ensure!(!parts.is_empty(), "there is nothing to join");
            let axis = parts[0].shape.axis(axis)?;
            let parts = in_one_order(&parts, Some(axis))?;
            let size: Size = parts.iter().map(|part| part.size(axis)).sum();
            let parts = Vec::from_iter(
                parts.iter().copied().filter(|it| size.fixed().is_some() || it.size(axis) != 0),
            );
            if size.fixed().is_none() && parts.len() <= MOST_PICKED {
                return picked(&parts, axis, size);
            }
            emit(Op::Concat { axis }, &parts).result(resized(parts[0].shape, axis, size))
        })
    }

    /// Joins tensors along a new axis, which has `position` in the result, and `name` unless that is `"_"`.
    #[doc = example!(Tensor::stack([Tensor::new([1, 2]), Tensor::new([3, 4])], -1, "pair") => "[[1, 3], [2, 4]]")]
    #[track_caller]
    pub fn stack(parts: impl IntoIterator<Item = Tensor>, position: isize, name: &str) -> Tensor {
        let parts: Vec<Tensor> = parts.into_iter().collect();
        op("stack", &parts, || {
            ensure!(!parts.is_empty(), "there is nothing to join");
            let (at, dim) = (
                parts[0].insertion_point(position)?,
                Dim::from(1).with_name((name != "_").then_some(name)),
            );
            let shape = spliced(parts[0].shape, at..at, [dim]);
            let parts =
                in_one_order(&parts, None)?.into_iter().map(|part| part.reshape(shape.dims()));
            Ok(Tensor::concat(parts, at))
        })
    }

    /// Cuts an axis into parts of these sizes, which must add up to it.
    #[doc = example!(Tensor::new([1, 2, 3]).split(0, [1, 2])[1] => "[2, 3]")]
    #[track_caller]
    pub fn split<'a, const N: usize>(
        self,
        axis: impl Into<Axis<'a>>,
        sizes: [usize; N],
    ) -> [Tensor; N] {
        let build = || {
            let axis = self.shape.axis(axis)?;
            let total = sizes.into_iter().fold(0, usize::saturating_add);
            let size = self.size(axis);
            agreed(total, size, || {
                format!(
                    "{sizes:?} does not add up to axis {}, which is {size}",
                    label(self.shape, axis)
                )
            })?;
            let mut end = 0;
            Ok(sizes.map(|size| {
                end += size;
                self.slice(axis, end - size..end)
            }))
        };
        op_or("split", &[self], |failed| [failed; N], build)
    }

    /// Cuts an axis into `N` equal parts: `let [q, k, v] = x.chunk("d")`.
    #[doc = example!(Tensor::new([1, 2, 3, 4]).chunk::<2>(0)[1] => "[3, 4]")]
    #[track_caller]
    pub fn chunk<'a, const N: usize>(self, axis: impl Into<Axis<'a>>) -> [Tensor; N] {
        let build =
            || self.equal_parts(axis.into(), N).map(|parts| std::array::from_fn(|i| parts[i]));
        op_or("chunk", &[self], |failed| [failed; N], build)
    }

    /// [`chunk`](Tensor::chunk) for a count that is not a constant.
    #[doc = example!(Tensor::new([1, 2, 3, 4]).chunks(0, 4)[2] => "[3]")]
    #[track_caller]
    pub fn chunks<'a>(self, axis: impl Into<Axis<'a>>, count: usize) -> Vec<Tensor> {
        op_or(
            "chunks",
            &[self],
            |failed| vec![failed; count.min(1 << 16)],
            || self.equal_parts(axis.into(), count),
        )
    }

    fn equal_parts(self, axis: Axis<'_>, count: usize) -> Result<Vec<Tensor>, Fault> {
        let axis = self.shape.axis(axis)?;
        let size = self.size(axis);
        let problem = || {
            format!("axis {} is {size}, which has no {count} equal parts", label(self.shape, axis))
        };
        ensure!(count > 0, "{}", problem());
        let each = size / count;
        agreed(size, each * count, problem)?;
        Ok((0..count).map(|i| self.slice(axis, each * i..each * (i + 1))).collect())
    }

    /// One tensor for each position of an axis, which goes away.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).unstack(1)[0] => "[1, 3]")]
    #[track_caller]
    pub fn unstack<'a>(self, axis: impl Into<Axis<'a>>) -> Vec<Tensor> {
        let axis = axis.into();
        let build =
            || Ok((0..self.shape.dim(axis)? as isize).map(|index| self.at(axis, index)).collect());
        op_or("unstack", &[self], |failed| vec![failed], build)
    }

    /// The whole axis, `count` times over.
    #[doc = example!(Tensor::new([1, 2]).repeat(0, 2) => "[1, 2, 1, 2]")]
    #[track_caller]
    pub fn repeat<'a>(self, axis: impl Into<Axis<'a>>, count: impl Into<Size>) -> Tensor {
        op("repeat", &[self], || self.repeated(self.shape.axis(axis)?, 0, count.into()))
    }

    /// Each position of an axis, `count` times in a row.
    #[doc = example!(Tensor::new([1, 2]).repeat_interleave(0, 2) => "[1, 1, 2, 2]")]
    #[track_caller]
    pub fn repeat_interleave<'a>(
        self,
        axis: impl Into<Axis<'a>>,
        count: impl Into<Size>,
    ) -> Tensor {
        op("repeat_interleave", &[self], || self.repeated(self.shape.axis(axis)?, 1, count.into()))
    }

    /// `side` is 0 to put the copies outside the axis, and 1 to put them inside.
    fn repeated(self, axis: usize, side: usize, count: Size) -> Result<Tensor, Fault> {
        let shape: Shape = resized(self.shape, axis, self.size(axis) * count);
        self.expand((axis + side) as isize, count).reshaped(shape)
    }
}
