//! Reading and writing at positions that are known only when the program runs.

use super::{
    Axes, Operand,
    align::{line_up, typed},
    axes::{label, pick, spliced},
    kinds::Kind,
    reduce::combiner,
    sizes::{agreed, at_most},
};
use zmlc_runtime::Size;
use zmlc_runtime::{Axis, DType, Dim, Shape};

use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::others,
    ir::{Addressing, Op},
    trace::{
        node::emit,
        site::{as_user, op},
    },
};

/// How [`Tensor::gather`] and [`Tensor::scatter`] read their indices.
///
/// The last axis of the indices holds one coordinate for each [`index`](Self::index) and
/// [`window`](Self::window), in the order that they were added. What is read or written has the
/// indices' other axes, then the tensor's axes that remain.
#[derive(Debug, Clone, Default)]
pub struct Indexing<'a> {
    coordinates: Vec<(Axis<'a>, Option<usize>)>,
    batch: Vec<(Axis<'a>, Axis<'a>)>,
}

impl<'a> Indexing<'a> {
    /// Has no coordinates yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The next coordinate picks one position of this axis, which goes away.
    pub fn index(mut self, axis: impl Into<Axis<'a>>) -> Self {
        self.coordinates.push((axis.into(), None));
        self
    }

    /// The next coordinate is the start of `len` positions of this axis.
    pub fn window(mut self, axis: impl Into<Axis<'a>>, len: usize) -> Self {
        self.coordinates.push((axis.into(), Some(len)));
        self
    }

    /// Pairs an axis of the tensor with one of the indices. Axes with the same name are paired anyway.
    pub fn batch(mut self, tensor: impl Into<Axis<'a>>, indices: impl Into<Axis<'a>>) -> Self {
        self.batch.push((tensor.into(), indices.into()));
        self
    }
}

/// An [`Indexing`] applied to a tensor and its indices.
struct Access {
    indices: Tensor,
    /// The axis that each coordinate addresses.
    addressed: Vec<usize>,
    collapsed: Vec<usize>,
    /// Pairs of a tensor's axis and an axis of the indices, in the tensor's order.
    batch: Vec<(usize, usize)>,
    /// The extent of one slice along each of the tensor's axes.
    extents: Vec<Size>,
    /// The tensor's axes that a slice keeps.
    kept: Vec<usize>,
    /// The shape of all slices together.
    slices: Shape,
}

impl Access {
    fn new(tensor: Tensor, indices: Tensor, indexing: &Indexing<'_>) -> Result<Access, Fault> {
        let (shape, count) = (tensor.shape, indexing.coordinates.len());
        ensure!(
            count > 0 && indices.shape.extents().next_back() == Some(count.into()),
            "the last axis of the indices must hold {count} coordinate(s), and at least one"
        );
        let leading = Shape::new(shape.dtype(), &indices.shape.dims()[..indices.rank() - 1]);
        let (ours, theirs): (Vec<_>, Vec<_>) = indexing.batch.iter().copied().unzip();
        let named = indexing.coordinates.iter().map(|coordinate| coordinate.0).chain(ours);
        let mut addressed = Axes::from(named.collect::<Vec<_>>()).resolve(shape)?;
        let mut batch: Vec<_> = addressed
            .split_off(count)
            .into_iter()
            .zip(Axes::from(theirs).resolve(&leading)?)
            .collect();
        for axis in others(shape, &addressed) {
            let twin = shape.dims()[axis].name().and_then(|name| leading.position(name));
            batch.extend(
                twin.filter(|&twin| batch.iter().all(|pair| pair.0 != axis && pair.1 != twin))
                    .map(|twin| (axis, twin)),
            );
        }
        batch.sort_unstable();

        let (mut extents, mut collapsed): (Vec<Size>, _) = (shape.extents().collect(), Vec::new());
        for (&axis, &(_, len)) in addressed.iter().zip(&indexing.coordinates) {
            // An axis that varies may be empty if the indices are too.
            let is_excused = leading.is_empty() || len.is_none() && extents[axis].fixed().is_none();
            let size = extents[axis];
            at_most(if is_excused { 0 } else { len.unwrap_or(1) }, size.maximum(0), || {
                format!("axis {} is only {size}", label(shape, axis))
            })?;
            extents[axis] = len.unwrap_or(1).into();
            collapsed.extend(len.is_none().then_some(axis));
        }
        for &(axis, twin) in &batch {
            let (ours, theirs) =
                (std::mem::replace(&mut extents[axis], 1.into()), indices.size(twin));
            agreed(ours, theirs, || {
                format!(
                    "axis {} is {ours} in the tensor but {theirs} in the indices",
                    label(shape, axis)
                )
            })?;
        }
        collapsed.sort_unstable();
        let kept = others(
            shape,
            &collapsed.iter().copied().chain(batch.iter().map(|pair| pair.0)).collect::<Vec<_>>(),
        );
        let window = kept.iter().map(|&axis| shape.dims()[axis].with_extent(extents[axis]));
        let slices = Shape::new(shape.dtype(), leading.dims().iter().cloned().chain(window));

        let indices = indices.signed_index()?;
        let sizes = Tensor::stack(
            addressed.iter().map(|&axis| Tensor::from_size(tensor.size(axis), indices.dtype())),
            0,
            "_",
        );
        let indices = indices.lt(0).select(indices + sizes, indices);
        Ok(Access { indices, addressed, collapsed, batch, extents, kept, slices })
    }

    fn addressing(&self) -> Box<Addressing> {
        let (ours, theirs) = self.batch.iter().copied().unzip();
        Box::new(Addressing {
            addressed: self.addressed.clone(),
            collapsed: self.collapsed.clone(),
            batch: [ours, theirs],
            extents: self.extents.iter().map(|it| it.most() as usize).collect(),
        })
    }

    fn read(&self, tensor: Tensor) -> Result<Tensor, Fault> {
        if self.slices.is_empty() {
            return Tensor::splat(self.slices.clone(), 0);
        }
        // XLA moves a slice back within the axes, but knows only the bound of one that varies.
        let lasts = Vec::from_iter(
            self.addressed.iter().map(|&axis| tensor.size(axis) - self.extents[axis]),
        );
        let indices = match lasts.iter().all(|it| it.fixed().is_some()) {
            true => self.indices,
            false => self.indices.minimum(Tensor::stack(
                lasts.into_iter().map(|it| Tensor::from_size(it, self.indices.dtype())),
                0,
                "_",
            )),
        };
        emit(Op::Gather(self.addressing()), &[tensor, indices]).result(self.slices.clone())
    }

    /// `updates` has the shape `slices`.
    fn write(
        &self,
        tensor: Tensor,
        updates: Tensor,
        combine: impl FnOnce(Tensor, Tensor) -> Tensor,
    ) -> Result<Tensor, Fault> {
        if self.slices.is_empty() {
            return Ok(tensor);
        }
        emit(Op::Scatter(self.addressing()), &[tensor, self.indices, updates])
            .region(combiner(&tensor, |old, new| as_user(|| combine(old, new)))?)
            .result(tensor.shape.clone())
    }

    /// Along one axis: the order of `slices`' axes that puts the indices' own axes where that axis was.
    fn along(
        tensor: Tensor,
        axis: Axis<'_>,
        indices: Tensor,
        by_position: bool,
    ) -> Result<(Access, Vec<usize>), Fault> {
        let axis = tensor.shape.axis(axis)?;
        let (mut indexing, mut indices) = (Indexing::new().index(axis), indices);
        if by_position {
            ensure!(
                indices.rank() == tensor.rank(),
                "the indices must have as many axes as the tensor"
            );
            // The indices may call the axis something else, as those of `top_k` could.
            let nameless = spliced(tensor.shape, axis..axis + 1, [Dim::from(0)]);
            let order = line_up(&nameless, indices.shape)?;
            indices = indices.permuted(&order)?;
            let mut dims = tensor.shape.dims().to_vec();
            dims[axis] = if indices.shape.dims()[axis].name().is_some() {
                indices.shape.dims()[axis].clone()
            } else {
                dims[axis].with_extent(indices.size(axis))
            };
            indices = indices.unnamed().fit(&Shape::new(indices.dtype(), dims))?;
            indexing = others(tensor.shape, &[axis])
                .into_iter()
                .fold(indexing, |indexing, other| indexing.batch(other, other));
        }
        let access = Access::new(tensor, indices.unsqueeze(-1), &indexing)?;
        let own = (0..indices.rank()).filter(|&at| access.batch.iter().all(|pair| pair.1 != at));
        let source = |from: usize| {
            let kept =
                access.kept.iter().position(|&kept| kept == from).map(|at| indices.rank() + at);
            kept.or_else(|| access.batch.iter().find(|pair| pair.0 == from).map(|pair| pair.1))
        };
        let order = (0..axis)
            .filter_map(source)
            .chain(own)
            .chain((axis + 1..tensor.rank()).filter_map(source))
            .collect();
        Ok((access, order))
    }
}

impl Tensor {
    /// Integers as `i32` or `i64`, in which any axis's size can be compared and added.
    pub(crate) fn signed_index(self) -> Result<Tensor, Fault> {
        ensure!(self.dtype().is_integer(), "indices must be integers, not {}", self.dtype());
        Ok(match self.dtype() {
            DType::U64 => self.minimum(i64::MAX).convert(DType::I64),
            DType::U32 | DType::I64 => self.convert(DType::I64),
            _ => self.convert(DType::I32),
        })
    }

    /// Looks up `indices` along an axis, whose place their axes take.
    ///
    /// Other axes that both have by name are batch axes. A negative index counts from the back, and
    /// one that is still outside the axis reads its nearest end.
    #[doc = example!(Tensor::new([[1, 2], [3, 4], [5, 6]]).take(0, Tensor::new([-1, 0])) => "[[5, 6], [1, 2]]")]
    #[track_caller]
    pub fn take<'a>(self, axis: impl Into<Axis<'a>>, indices: Tensor) -> Tensor {
        op("take", &[self, indices], || self.read_along(axis.into(), indices, false))
    }

    /// [`take`](Tensor::take) with an index for each position of all the other axes: NumPy's
    /// `take_along_axis`, PyTorch's `gather`.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).take_along(1, Tensor::new([[1], [0]])) => "[[2], [3]]")]
    #[track_caller]
    pub fn take_along<'a>(self, axis: impl Into<Axis<'a>>, indices: Tensor) -> Tensor {
        op("take_along", &[self, indices], || self.read_along(axis.into(), indices, true))
    }

    fn read_along(
        self,
        axis: Axis<'_>,
        indices: Tensor,
        by_position: bool,
    ) -> Result<Tensor, Fault> {
        let (access, order) = Access::along(self, axis, indices, by_position)?;
        access.read(self)?.permuted(&order)
    }

    /// A copy with `updates` written where [`take`](Tensor::take) would read. An index outside the
    /// axis writes nothing. Of several updates to one place, any may win.
    #[doc = example!(Tensor::new([1, 2, 3]).put(0, Tensor::new([0, 7]), 9) => "[9, 2, 3]")]
    #[track_caller]
    pub fn put<'a>(
        self,
        axis: impl Into<Axis<'a>>,
        indices: Tensor,
        updates: impl Into<Operand>,
    ) -> Tensor {
        op("put", &[self, indices], || {
            self.write_along(axis.into(), indices, false, updates.into(), |_, new| new)
        })
    }

    /// [`put`](Tensor::put) that stores `combine(old, update)`, a function of scalars, once for each update.
    #[doc = example!(Tensor::new([0, 0]).put_with(0, Tensor::new([1, 1, 0]), 1, |old, new| old + new) => "[1, 2]")]
    #[track_caller]
    pub fn put_with<'a>(
        self,
        axis: impl Into<Axis<'a>>,
        indices: Tensor,
        updates: impl Into<Operand>,
        combine: impl FnOnce(Tensor, Tensor) -> Tensor,
    ) -> Tensor {
        op("put_with", &[self, indices], || {
            self.write_along(axis.into(), indices, false, updates.into(), combine)
        })
    }

    /// [`put`](Tensor::put) where [`take_along`](Tensor::take_along) would read: PyTorch's `scatter`.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).put_along(1, Tensor::new([[1], [0]]), 0) => "[[1, 0], [0, 4]]")]
    #[track_caller]
    pub fn put_along<'a>(
        self,
        axis: impl Into<Axis<'a>>,
        indices: Tensor,
        updates: impl Into<Operand>,
    ) -> Tensor {
        op("put_along", &[self, indices], || {
            self.write_along(axis.into(), indices, true, updates.into(), |_, new| new)
        })
    }

    /// [`put_with`](Tensor::put_with) where [`take_along`](Tensor::take_along) would read.
    #[doc = example!(Tensor::new([[1, 2]]).put_along_with(1, Tensor::new([[0, 0]]), 3, |old, new| old * new) => "[[9, 2]]")]
    #[track_caller]
    pub fn put_along_with<'a>(
        self,
        axis: impl Into<Axis<'a>>,
        indices: Tensor,
        updates: impl Into<Operand>,
        combine: impl FnOnce(Tensor, Tensor) -> Tensor,
    ) -> Tensor {
        op("put_along_with", &[self, indices], || {
            self.write_along(axis.into(), indices, true, updates.into(), combine)
        })
    }

    fn write_along(
        self,
        axis: Axis<'_>,
        indices: Tensor,
        by_position: bool,
        updates: Operand,
        combine: impl FnOnce(Tensor, Tensor) -> Tensor,
    ) -> Result<Tensor, Fault> {
        let ((access, order), [_, updates]) =
            (Access::along(self, axis, indices, by_position)?, typed([self.into(), updates])?);
        let updates = updates.fit(&Shape::new(self.dtype(), pick(&access.slices, &order)))?;
        access.write(self, updates.unpermuted(&order)?, combine)
    }

    /// Reads slices at coordinates along several axes. Indices are treated as in [`take`](Tensor::take),
    /// and a window that would not fit is moved to where it does.
    #[doc = example!(Tensor::new([[1, 2, 3], [4, 5, 6]]).gather(Tensor::new([[1, 0], [0, 1]]), &Indexing::new().index(0).window(1, 2)) => "[[4, 5], [2, 3]]")]
    #[track_caller]
    pub fn gather(self, indices: Tensor, indexing: &Indexing<'_>) -> Tensor {
        op("gather", &[self, indices], || Access::new(self, indices, indexing)?.read(self))
    }

    /// Stores `combine(old, update)` where [`gather`](Tensor::gather) would read. A slice that would not fit is skipped.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).scatter(Tensor::new([[1, 0]]), 10, &Indexing::new().index(0).index(1), |old, new| old + new) => "[[1, 2], [13, 4]]")]
    #[track_caller]
    pub fn scatter(
        self,
        indices: Tensor,
        updates: impl Into<Operand>,
        indexing: &Indexing<'_>,
        combine: impl FnOnce(Tensor, Tensor) -> Tensor,
    ) -> Tensor {
        op("scatter", &[self, indices], || {
            let (access, [_, updates]) =
                (Access::new(self, indices, indexing)?, typed([self.into(), updates.into()])?);
            access.write(self, updates.fit(&access.slices)?, combine)
        })
    }

    /// Adds a last axis that is 1 at each integer's position and 0 elsewhere; all 0 for one outside it.
    #[doc = example!(Tensor::new([2, 0]).one_hot(("class", 3), DType::F32) => "[[0, 0, 1], [1, 0, 0]]")]
    #[track_caller]
    pub fn one_hot(self, classes: impl Into<Dim>, dtype: DType) -> Tensor {
        op("one_hot", &[self], || {
            Kind::Integer.check(self.dtype())?;
            let spread = self.signed_index()?.expand(-1, classes);
            Ok(spread.eq(Tensor::iota(spread.shape.clone(), -1)).convert(dtype))
        })
    }
}
