use std::{cell::Cell, fmt, ops::RangeInclusive, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{DType, Error, Escaped, Size};

/// Picks an axis by name, or by position; negative positions count from the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Axis<'a> {
    /// The axis with this name.
    Name(&'a str),
    /// The axis at this position.
    Index(isize),
}

impl<'a> From<&'a str> for Axis<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}

macro_rules! axis_from {
    ($($type:ty),*) => {$(
        impl From<$type> for Axis<'_> {
            fn from(index: $type) -> Self {
                Self::Index(index.try_into().unwrap_or(isize::MAX))
            }
        }
    )*};
}
axis_from!(i32, i64, isize, usize);

impl fmt::Display for Axis<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Index(index) => write!(f, "{index}"),
        }
    }
}

thread_local! {
    static MISREAD: Cell<Option<Size>> = const { Cell::new(None) };
}

/// The first size that varies, and that this thread has read as a plain number since the last such call.
#[doc(hidden)]
pub fn take_misread() -> Option<Size> {
    MISREAD.take()
}

/// One axis of a shape: a size, and perhaps a name. Converts from `3`, from `("rows", 3)`, and from
/// `("rows", 1..=8)`, whose size each call chooses.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Dim {
    name: Option<Arc<str>>,
    /// If it varies, the most that it can be.
    size: usize,
    varying: Option<Arc<Size>>,
}

impl Dim {
    /// The axis's name, if it has one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The number of positions along the axis. If that varies, the trace that asks fails; see [`extent`](Self::extent).
    #[inline]
    pub fn size(&self) -> usize {
        if let Some(size) = &self.varying {
            MISREAD.set(MISREAD.get().or(Some(**size)));
        }
        self.size
    }

    /// Its size, whether that varies or not.
    pub fn extent(&self) -> Size {
        self.varying.as_deref().copied().unwrap_or(self.size.into())
    }

    /// The same name with another size.
    pub fn with_size(&self, size: usize) -> Dim {
        Dim { name: self.name.clone(), size, varying: None }
    }

    /// The same name with another size, which may vary.
    pub fn with_extent(&self, size: impl Into<Size>) -> Dim {
        Dim { name: self.name.clone(), ..size.into().into() }
    }

    /// The same size with another name, or with none.
    pub fn with_name(&self, name: Option<&str>) -> Dim {
        Dim { name: name.map(Arc::from), size: self.size, varying: self.varying.clone() }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Dim {
        Dim { name: None, size, varying: None }
    }
}

impl From<Size> for Dim {
    fn from(size: Size) -> Dim {
        // No shape can be as large as a negative number becomes.
        Dim {
            name: None,
            size: size.most() as usize,
            varying: size.fixed().is_none().then(|| size.into()),
        }
    }
}

impl From<(&str, usize)> for Dim {
    fn from((name, size): (&str, usize)) -> Dim {
        Dim { name: Some(name.into()), size, varying: None }
    }
}

impl From<(&str, Size)> for Dim {
    fn from((name, size): (&str, Size)) -> Dim {
        Dim { name: Some(name.into()), ..size.into() }
    }
}

impl From<(&str, RangeInclusive<usize>)> for Dim {
    fn from((name, sizes): (&str, RangeInclusive<usize>)) -> Dim {
        (name, Size::range(name, sizes)).into()
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Dim {
        dim.clone()
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().map_or(Ok(()), |name| write!(f, "{}=", Escaped(name)))?;
        let Some(size) = &self.varying else { return write!(f, "{}", self.size) };
        match size.symbol().filter(|it| Some(it.name) == self.name()) {
            Some(range) => write!(f, "{}..{}", range.least, range.most),
            None => write!(f, "{size}"),
        }
    }
}

/// A dtype and a list of axes, outermost first. Cloning one is cheap. See [`shape!`](crate::shape!).
///
/// `==` compares axis names too; [`Shape::same_type`] does not.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct Shape {
    dtype: DType,
    dims: Arc<[Dim]>,
}

impl Shape {
    /// The most axes that a shape may have.
    pub const MAX_RANK: usize = 32;

    /// A shape with these axes. Whatever takes a shape calls [`Shape::validate`] on it.
    pub fn new(dtype: DType, dims: impl IntoIterator<Item = impl Into<Dim>>) -> Shape {
        Shape { dtype, dims: dims.into_iter().map(Into::into).collect() }
    }

    /// The shape of a single value.
    pub fn scalar(dtype: DType) -> Shape {
        Shape { dtype, dims: Arc::default() }
    }

    /// Checks that names are distinct, and that the rank and the byte size are within limits.
    pub fn validate(&self) -> Result<(), Error> {
        if self.rank() > Self::MAX_RANK {
            return Err(Error::TooManyAxes { rank: self.rank() });
        }
        for (i, dim) in self.dims.iter().enumerate() {
            if let Some(name) = dim.name().filter(|name| self.position(name) != Some(i)) {
                return Err(Error::DuplicateAxis { shape: self.clone(), axis: name.to_owned() });
            }
        }
        // An empty axis does not excuse the others: strides are still computed from them.
        let fixed = self.dims.iter().filter(|dim| dim.varying.is_none());
        let span = fixed.fold(self.dtype.size(), |n, dim| n.saturating_mul(dim.size.max(1)));
        if span > isize::MAX as usize {
            return Err(Error::TooLarge { shape: self.clone() });
        }
        Ok(())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The axes, outermost first.
    pub fn dims(&self) -> &[Dim] {
        &self.dims
    }

    /// The size of each axis, outermost first.
    pub fn sizes(&self) -> impl ExactSizeIterator<Item = usize> + DoubleEndedIterator + Clone {
        self.dims.iter().map(Dim::size)
    }

    /// Likewise, whether they vary or not.
    pub fn extents(&self) -> impl ExactSizeIterator<Item = Size> + DoubleEndedIterator + Clone {
        self.dims.iter().map(Dim::extent)
    }

    /// Whether the size of some axis varies from call to call.
    pub fn varies(&self) -> bool {
        self.dims.iter().any(|dim| dim.varying.is_some())
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.sizes().fold(1, usize::saturating_mul)
    }

    /// Whether some axis always has size 0.
    pub fn is_empty(&self) -> bool {
        self.dims.iter().any(|dim| dim.size == 0)
    }

    /// The bytes that a host array of this shape takes.
    pub fn byte_size(&self) -> usize {
        self.len().saturating_mul(self.dtype.size())
    }

    /// The position of the axis called `name`.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.dims.iter().position(|dim| dim.name() == Some(name))
    }

    /// The position of an axis given by name or by a possibly negative position.
    pub fn axis<'a>(&self, axis: impl Into<Axis<'a>>) -> Result<usize, Error> {
        let axis = axis.into();
        let found = match axis {
            Axis::Name(name) => self.position(name),
            Axis::Index(index) if index < 0 => self.rank().checked_add_signed(index),
            Axis::Index(index) => Some(index as usize).filter(|&index| index < self.rank()),
        };
        found.ok_or_else(|| Error::NoSuchAxis { shape: self.clone(), axis: axis.to_string() })
    }

    /// The size of an axis.
    pub fn dim<'a>(&self, axis: impl Into<Axis<'a>>) -> Result<usize, Error> {
        Ok(self.dims[self.axis(axis)?].size())
    }

    /// The same axes with another dtype.
    pub fn with_dtype(&self, dtype: DType) -> Shape {
        Shape { dtype, dims: self.dims.clone() }
    }

    /// The same dtype and sizes, without axis names.
    pub fn unnamed(&self) -> Shape {
        Shape::new(self.dtype, self.dims.iter().map(|dim| dim.with_name(None)))
    }

    /// Whether dtypes and sizes are equal, whatever the axes are called.
    pub fn same_type(&self, other: &Shape) -> bool {
        let alike = |(a, b): (&Dim, &Dim)| a.size == b.size && a.varying == b.varying;
        self.dtype == other.dtype
            && self.rank() == other.rank()
            && self.dims.iter().zip(other.dims()).all(alike)
    }

    /// Whether a value of shape `given` may stand where this shape is expected: the same type, and
    /// no name that this shape has at another position, which would mean transposed data.
    pub fn accepts(&self, given: &Shape) -> bool {
        let misplaced = |(i, dim): (usize, &Dim)| {
            dim.name().and_then(|name| self.position(name)).is_some_and(|at| at != i)
        };
        self.same_type(given) && !given.dims.iter().enumerate().any(misplaced)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = self.dims.iter().map(Dim::to_string).collect();
        f.pad(&format!("{}[{}]", self.dtype, dims.join(", ")))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A shape as manifests and `--json` spell it.
#[derive(Serialize, Deserialize)]
struct Stored {
    dtype: DType,
    dims: Vec<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    axes: Vec<Option<Arc<str>>>,
}

impl From<Shape> for Stored {
    fn from(shape: Shape) -> Stored {
        let named = shape.dims.iter().any(|dim| dim.name.is_some());
        let axes = shape.dims.iter().filter(|_| named).map(|dim| dim.name.clone()).collect();
        Stored { dtype: shape.dtype, dims: shape.sizes().collect(), axes }
    }
}

impl TryFrom<Stored> for Shape {
    type Error = String;

    fn try_from(Stored { dtype, dims, axes }: Stored) -> Result<Shape, String> {
        if !axes.is_empty() && axes.len() != dims.len() {
            return Err(format!("a shape has {} sizes but {} axis names", dims.len(), axes.len()));
        }
        let names = axes.into_iter().chain(std::iter::repeat(None));
        let shape = Shape::new(
            dtype,
            dims.into_iter().zip(names).map(|(size, name)| Dim { name, size, varying: None }),
        );
        shape.validate().map_err(|error| error.to_string())?;
        Ok(shape)
    }
}

/// Builds a [`Shape`] from axes and a dtype. The dtype is a name, or any [`DType`] expression.
///
/// ```
/// use zmlc_shape::{DType, shape};
///
/// let (batch, dtype) = (8, DType::BF16);
/// assert_eq!(shape![b = batch, 28, 28; u8].to_string(), "u8[b=8, 28, 28]");
/// assert_eq!(shape![d = 2 * batch; dtype].to_string(), "bf16[d=16]");
/// assert_eq!(shape![b = 1..=8, 4; f32].to_string(), "f32[b=1..8, 4]");
/// assert_eq!(shape![; f32].rank(), 0);
/// ```
#[macro_export]
macro_rules! shape {
    (@dims [$($dim:expr),*] ; $($dtype:tt)+) => {{
        let dims: ::std::vec::Vec<$crate::Dim> = ::std::vec![$($dim),*];
        $crate::Shape::new($crate::shape!(@dtype $($dtype)+), dims)
    }};
    (@dims [$($dim:expr),*] $name:ident = $size:expr, $($rest:tt)+) => {
        $crate::shape!(@dims [$($dim,)* $crate::Dim::from((stringify!($name), $size))] $($rest)+)
    };
    (@dims [$($dim:expr),*] $name:ident = $size:expr; $($rest:tt)+) => {
        $crate::shape!(@dims [$($dim),*] $name = $size, ; $($rest)+)
    };
    (@dims [$($dim:expr),*] $size:expr, $($rest:tt)+) => {
        $crate::shape!(@dims [$($dim,)* $crate::Dim::from($size)] $($rest)+)
    };
    (@dims [$($dim:expr),*] $size:expr; $($rest:tt)+) => {
        $crate::shape!(@dims [$($dim),*] $size, ; $($rest)+)
    };
    (@dims $($rest:tt)*) => {
        compile_error!("a shape is axes, a semicolon and a dtype: shape![rows = 2, cols = 3; f32]")
    };
    (@dtype bool) => { $crate::DType::Bool };
    (@dtype i4) => { $crate::DType::I4 };
    (@dtype i8) => { $crate::DType::I8 };
    (@dtype i16) => { $crate::DType::I16 };
    (@dtype i32) => { $crate::DType::I32 };
    (@dtype i64) => { $crate::DType::I64 };
    (@dtype u4) => { $crate::DType::U4 };
    (@dtype u8) => { $crate::DType::U8 };
    (@dtype u16) => { $crate::DType::U16 };
    (@dtype u32) => { $crate::DType::U32 };
    (@dtype u64) => { $crate::DType::U64 };
    (@dtype f8e4m3fn) => { $crate::DType::F8E4M3FN };
    (@dtype f8e5m2) => { $crate::DType::F8E5M2 };
    (@dtype f16) => { $crate::DType::F16 };
    (@dtype bf16) => { $crate::DType::BF16 };
    (@dtype f32) => { $crate::DType::F32 };
    (@dtype f64) => { $crate::DType::F64 };
    (@dtype complex64) => { $crate::DType::Complex64 };
    (@dtype complex128) => { $crate::DType::Complex128 };
    (@dtype $dtype:expr) => { $dtype };
    ($($tokens:tt)*) => { $crate::shape!(@dims [] $($tokens)*) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_resolve_by_name_and_position() {
        let shape = shape![a = 2, 3, c = 4; f32];
        assert_eq!([shape.axis("c"), shape.axis(-3), shape.axis(1)], [Ok(2), Ok(0), Ok(1)]);
        assert_eq!(shape.axis(-4).unwrap_err().to_string(), "f32[a=2, 3, c=4] has no axis `-4`");
        assert!(shape.axis(3).is_err() && shape.axis("b").is_err());
    }

    #[test]
    fn only_transposed_names_are_refused() {
        let expected = shape![h = 2, w = 2; u8];
        assert!(expected.accepts(&shape![2, 2; u8]) && expected.accepts(&shape![y = 2, x = 2; u8]));
        assert!(!expected.accepts(&shape![w = 2, h = 2; u8]) && !expected.accepts(&shape![4; u8]));
    }

    #[test]
    fn json_round_trips_and_is_validated() {
        let json = r#"{"dtype":"bf16","dims":[2,3],"axes":["a",null]}"#;
        assert_eq!(serde_json::to_string(&shape![a = 2, 3; bf16]).unwrap(), json);
        assert_eq!(serde_json::from_str::<Shape>(json).unwrap(), shape![a = 2, 3; bf16]);
        for bad in [
            r#"{"dtype":"f32","dims":[2,3],"axes":["a","a"]}"#,
            r#"{"dtype":"f32","dims":[2,3],"axes":["a"]}"#,
            r#"{"dtype":"f32","dims":[0,4294967296,4294967296]}"#,
        ] {
            assert!(serde_json::from_str::<Shape>(bad).is_err(), "{bad}");
        }
    }
}
