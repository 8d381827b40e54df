//! Naming, reshaping, reordering and broadcasting axes.

use zmlc_runtime::{Axis, DType, Dim, Shape, Size};

use super::{
    Axes,
    axes::{label, pick, spliced, volume},
    sizes::agreed,
};
use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::Op,
    ir::others,
    trace::{node::emit, site::op},
};

impl Tensor {
    /// Names compile to nothing, so the ops that only change them also work on weights outside a trace.
    #[track_caller]
    fn relabel(self, name: &'static str, shape: impl FnOnce() -> Result<Shape, Fault>) -> Tensor {
        match shape().and_then(|shape| Ok(shape.validate().map(|()| shape)?)) {
            Ok(shape) => self.relabelled(shape),
            Err(fault) => op(name, &[self], || Err(fault)),
        }
    }

    /// Gives one axis a new name.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).rename(0, "row").sum("row") => "[4, 6]")]
    #[track_caller]
    pub fn rename<'a>(self, axis: impl Into<Axis<'a>>, name: &str) -> Tensor {
        self.relabel("rename", || {
            let axis = self.shape.axis(axis)?;
            Ok(spliced(self.shape, axis..axis + 1, [self.shape.dims()[axis].with_name(Some(name))]))
        })
    }

    /// Names every axis, in order. `"_"` leaves one unnamed.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).named(["row", "col"]).sum("col") => "[3, 7]")]
    #[track_caller]
    pub fn named<'a>(self, names: impl IntoIterator<Item = &'a str>) -> Tensor {
        self.relabel("named", || {
            let names: Vec<&str> = names.into_iter().collect();
            ensure!(
                names.len() == self.rank(),
                "{} names were given for {} axes",
                names.len(),
                self.rank()
            );
            let dims = self
                .shape
                .dims()
                .iter()
                .zip(names)
                .map(|(dim, name)| dim.with_name((name != "_").then_some(name)));
            Ok(Shape::new(self.dtype(), dims))
        })
    }

    /// Drops all axis names, so that the tensor lines up by position.
    #[doc = example!(Tensor::new([1, 2]).named(["a"]).unnamed() + Tensor::new([3, 4]).named(["b"]) => "[4, 6]")]
    pub fn unnamed(self) -> Tensor {
        self.relabelled(self.shape.unnamed())
    }

    /// The same elements in row-major order under other axes, each a size or a name and a size.
    #[doc = example!(Tensor::new([1, 2, 3, 4]).reshape([("r", 2), ("c", 2)]) => "[[1, 2], [3, 4]]")]
    #[track_caller]
    pub fn reshape(self, dims: impl IntoIterator<Item = impl Into<Dim>>) -> Tensor {
        let shape = Shape::new(self.dtype(), dims);
        op("reshape", &[self], || self.reshaped(shape))
    }

    pub(crate) fn reshaped(self, shape: Shape) -> Result<Tensor, Fault> {
        shape.validate()?;
        let len = volume(self.shape.dims());
        agreed(len, volume(shape.dims()), || format!("{len} elements cannot become {shape}"))?;
        match self.shape.same_type(&shape) {
            true => Ok(self.relabelled(shape)),
            false => emit(Op::Reshape, &[self]).result(shape),
        }
    }

    /// All elements along one unnamed axis. [`merge`](Tensor::merge) flattens only some axes.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).flatten() => "[1, 2, 3, 4]")]
    #[track_caller]
    pub fn flatten(self) -> Tensor {
        op("flatten", &[self], || Ok(self.reshape([volume(self.shape.dims())])))
    }

    /// Joins axes into one, which takes the place of the earliest. The first given varies slowest.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).named(["h", "w"]).merge(["w", "h"], "d") => "[1, 3, 2, 4]")]
    #[track_caller]
    pub fn merge<'a>(self, axes: impl Into<Axes<'a>>, name: &str) -> Tensor {
        op("merge", &[self], || {
            let axes = axes.into().resolve(self.shape)?;
            let at = axes.iter().copied().min().unwrap_or(self.rank());
            let mut order = others(self.shape, &axes);
            order.splice(at..at, axes.iter().copied());
            let (gathered, size) = (self.permuted(&order)?, volume(&pick(self.shape, &axes)));
            gathered.reshaped(spliced(
                gathered.shape,
                at..at + axes.len(),
                [Dim::from((name, size))],
            ))
        })
    }

    /// Divides an axis into several, outermost first. One size may be `None`, to be inferred.
    #[doc = example!(Tensor::arange(("d", 6), DType::I32).split_axis("d", [("head", Some(2)), ("hd", None)]) => "[[0, 1, 2], [3, 4, 5]]")]
    #[track_caller]
    pub fn split_axis<'a, 'n>(
        self,
        axis: impl Into<Axis<'a>>,
        parts: impl IntoIterator<Item = (&'n str, impl Into<Option<usize>>)>,
    ) -> Tensor {
        let parts: Vec<(&str, Option<usize>)> =
            parts.into_iter().map(|(name, size)| (name, size.into())).collect();
        op("split_axis", &[self], || {
            let axis = self.shape.axis(axis)?;
            let size = self.size(axis);
            let known = parts.iter().filter_map(|part| part.1).fold(1, usize::saturating_mul);
            let inferred = parts.iter().filter(|part| part.1.is_none()).count();
            ensure!(inferred <= 1, "only one size can be inferred");
            let whole =
                if inferred == 0 || known == 0 { known.into() } else { size / known * known };
            let problem = || {
                format!(
                    "axis {} is {size}, which does not divide into {known}",
                    label(self.shape, axis)
                )
            };
            ensure!(inferred == 0 || known > 0, "{}", problem());
            agreed(size, whole, problem)?;
            let dims = parts.iter().map(|&(name, part)| {
                Dim::from((name, part.map_or_else(|| size / known, Size::from)))
            });
            self.reshaped(spliced(self.shape, axis..axis + 1, dims))
        })
    }

    /// Puts the given axes last, in that order; any others stay in front. Given all axes, this is
    /// NumPy's `transpose`.
    #[doc = example!(Tensor::new([[1, 2], [3, 4]]).named(["r", "c"]).transpose(["c", "r"]) => "[[1, 3], [2, 4]]")]
    #[track_caller]
    pub fn transpose<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("transpose", &[self], || {
            let last = axes.into().resolve(self.shape)?;
            self.permuted(&[others(self.shape, &last), last].concat())
        })
    }

    /// Exchanges two axes.
    #[doc = example!(Tensor::new([[1, 2, 3]]).swap_axes(-1, -2) => "[[1], [2], [3]]")]
    #[track_caller]
    pub fn swap_axes<'a>(self, a: impl Into<Axis<'a>>, b: impl Into<Axis<'a>>) -> Tensor {
        op("swap_axes", &[self], || {
            let mut order: Vec<usize> = (0..self.rank()).collect();
            order.swap(self.shape.axis(a)?, self.shape.axis(b)?);
            self.permuted(&order)
        })
    }

    /// Moves an axis to the position that `to` has now; the others keep their order.
    #[doc = example!(Tensor::new([[[1, 2]]]).move_axis(-1, 0) => "[[[1]], [[2]]]")]
    #[track_caller]
    pub fn move_axis<'a>(self, axis: impl Into<Axis<'a>>, to: impl Into<Axis<'a>>) -> Tensor {
        op("move_axis", &[self], || {
            let axis = self.shape.axis(axis)?;
            let mut order = others(self.shape, &[axis]);
            order.insert(self.shape.axis(to)?, axis);
            self.permuted(&order)
        })
    }

    /// Axis `i` of the result is axis `order[i]` of `self`.
    pub(crate) fn permuted(self, order: &[usize]) -> Result<Tensor, Fault> {
        ensure!(order.len() == self.rank(), "{} axes were expected", order.len());
        if order.is_sorted() {
            return Ok(self);
        }
        // The CPU plugin aborts when it has to copy packed elements into another layout.
        if self.is_packed() {
            return Ok(
                Tensor::barrier(self.convert(DType::I8).permuted(order)?).convert(self.dtype())
            );
        }
        emit(Op::Transpose { order: order.to_vec() }, &[self])
            .result(Shape::new(self.dtype(), pick(self.shape, order)))
    }

    /// Undoes [`permuted`](Tensor::permuted) with the same order.
    pub(crate) fn unpermuted(self, order: &[usize]) -> Result<Tensor, Fault> {
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        self.permuted(&inverse)
    }

    /// Removes axes of size 1.
    #[doc = example!(Tensor::new([[1, 2]]).squeeze(0) => "[1, 2]")]
    #[track_caller]
    pub fn squeeze<'a>(self, axes: impl Into<Axes<'a>>) -> Tensor {
        op("squeeze", &[self], || {
            let axes = axes.into().resolve(self.shape)?;
            for (&axis, dim) in axes.iter().zip(pick(self.shape, &axes)) {
                agreed(1, dim.extent(), || {
                    format!("axis {} is {}, not 1", label(self.shape, axis), dim.extent())
                })?;
            }
            Ok(self.reshape(pick(self.shape, &others(self.shape, &axes))))
        })
    }

    /// Adds an unnamed axis of size 1, which has `position` in the result.
    #[doc = example!(Tensor::new([1, 2]).unsqueeze(-1) => "[[1], [2]]")]
    #[track_caller]
    pub fn unsqueeze(self, position: isize) -> Tensor {
        op("unsqueeze", &[self], || Ok(self.expand(position, 1)))
    }

    /// Adds an axis along which the values repeat. It has `position` in the result.
    #[doc = example!(Tensor::new([1, 2]).expand(0, ("copy", 2)) => "[[1, 2], [1, 2]]")]
    #[track_caller]
    pub fn expand(self, position: isize, dim: impl Into<Dim>) -> Tensor {
        op("expand", &[self], || {
            let at = self.insertion_point(position)?;
            let shape = spliced(self.shape, at..at, [dim.into()]);
            self.spread(&others(&shape, &[at]), shape.dims())
        })
    }

    pub(crate) fn insertion_point(self, position: isize) -> Result<usize, Fault> {
        let places = self.rank() as isize + 1;
        ensure!(
            (-places..places).contains(&position),
            "a new axis cannot have position {position}"
        );
        Ok(position.rem_euclid(places) as usize)
    }

    /// Broadcasts to the axes of `shape`, by the rules of elementwise ops. The dtype stays.
    #[doc = example!(Tensor::new([1, 2]).named(["r"]).broadcast_to(&shape![r = 2, c = 2; i32]) => "[[1, 1], [2, 2]]")]
    #[track_caller]
    pub fn broadcast_to(self, shape: &Shape) -> Tensor {
        op("broadcast_to", &[self], || self.fit(shape))
    }
}
