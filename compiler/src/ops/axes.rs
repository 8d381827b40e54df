use zmlc_runtime::{Axis, Dim, Shape, Size};

use crate::error::{Fault, ensure};

/// Some axes of a tensor: one axis, an array, slice, `Vec` or tuple of them, or `..` for all.
#[derive(Debug, Clone)]
pub struct Axes<'a>(Option<Vec<Axis<'a>>>);

impl Axes<'_> {
    /// Their positions in `shape`, in the order given.
    pub(crate) fn resolve(&self, shape: &Shape) -> Result<Vec<usize>, Fault> {
        let Some(axes) = &self.0 else { return Ok((0..shape.rank()).collect()) };
        let mut positions = Vec::new();
        for &axis in axes {
            let position = shape.axis(axis)?;
            ensure!(!positions.contains(&position), "axis `{axis}` is given twice");
            positions.push(position);
        }
        Ok(positions)
    }
}

impl From<std::ops::RangeFull> for Axes<'_> {
    fn from(_: std::ops::RangeFull) -> Self {
        Axes(None)
    }
}

macro_rules! from_one {
    ($($type:ty),*) => {$(
        impl<'a> From<$type> for Axes<'a> {
            fn from(axis: $type) -> Self {
                Axes(Some(vec![axis.into()]))
            }
        }
    )*};
}
from_one!(Axis<'a>, &'a str, i32, i64, isize, usize);

impl<'a, A: Into<Axis<'a>>> From<Vec<A>> for Axes<'a> {
    fn from(axes: Vec<A>) -> Self {
        Axes(Some(axes.into_iter().map(Into::into).collect()))
    }
}

impl<'a, A: Into<Axis<'a>>, const N: usize> From<[A; N]> for Axes<'a> {
    fn from(axes: [A; N]) -> Self {
        Vec::from(axes).into()
    }
}

impl<'a, A: Into<Axis<'a>> + Copy> From<&[A]> for Axes<'a> {
    fn from(axes: &[A]) -> Self {
        axes.to_vec().into()
    }
}

macro_rules! from_tuple {
    ($($item:ident $index:tt),*) => {
        impl<'a, $($item: Into<Axis<'a>>),*> From<($($item,)*)> for Axes<'a> {
            #[allow(unused_variables)]
            fn from(axes: ($($item,)*)) -> Self {
                Axes(Some(vec![$(axes.$index.into()),*]))
            }
        }
    };
}
crate::tree::for_tuples!(from_tuple);

/// How messages refer to an axis: by name if it has one.
pub(crate) fn label(shape: &Shape, axis: usize) -> String {
    shape.dims().get(axis).and_then(Dim::name).map_or(axis.to_string(), |name| format!("`{name}`"))
}

/// The axes at these positions.
pub(crate) fn pick(shape: &Shape, axes: &[usize]) -> Vec<Dim> {
    axes.iter().map(|&axis| shape.dims()[axis].clone()).collect()
}

/// `shape` with a run of axes replaced by `dims`.
pub(crate) fn spliced(
    shape: &Shape,
    range: std::ops::Range<usize>,
    dims: impl IntoIterator<Item = Dim>,
) -> Shape {
    let mut all = shape.dims().to_vec();
    all.splice(range, dims);
    Shape::new(shape.dtype(), all)
}

/// `shape` with another size for one axis.
pub(crate) fn resized(shape: &Shape, axis: usize, size: impl Into<Size>) -> Shape {
    spliced(shape, axis..axis + 1, [shape.dims()[axis].with_extent(size)])
}

/// The number of positions along these axes together.
pub(crate) fn volume(dims: &[Dim]) -> Size {
    dims.iter().map(Dim::extent).product()
}
