//! The arrays that a CPU body sees, and the tuples of them that describe an op's signature.

use std::{
    borrow::Cow,
    ops::{Deref, DerefMut},
};

use zmlc_shape::{AlignedBytes, Array, DType, Element, Shape};

/// One position in an op's inputs or outputs.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    /// `None` takes any.
    pub dtype: Option<DType>,
    /// An output that starts as the value of an extra operand.
    pub in_place: bool,
}

/// The positions of an op's inputs or outputs.
#[derive(Debug, Clone, Default)]
pub struct Slots {
    fixed: smallvec::SmallVec<[Slot; 8]>,
    /// Repeats any number of times after the others.
    rest: Option<Slot>,
    malformed: bool,
}

impl Slots {
    fn push(&mut self, dtype: Option<DType>, in_place: bool) {
        self.malformed |= self.rest.is_some();
        self.fixed.push(Slot { dtype, in_place });
    }

    /// Any number of any dtype, with those in place whose bits are set.
    pub(crate) fn untyped(in_place: u64) -> Slots {
        let slot = |in_place| Slot { dtype: None, in_place };
        let fixed =
            (0..u64::BITS - in_place.leading_zeros()).map(|at| slot(in_place >> at & 1 == 1));
        Slots { fixed: fixed.collect(), rest: Some(slot(false)), malformed: false }
    }

    fn push_repeated(&mut self, describe: fn(&mut Slots)) {
        let mut item = Slots::default();
        describe(&mut item);
        self.malformed |= self.rest.is_some() || item.rest.is_some() || item.fixed.len() != 1;
        self.rest = item.fixed.first().copied();
    }

    /// The slot at a position.
    pub fn get(&self, index: usize) -> Option<Slot> {
        self.fixed.get(index).copied().or(self.rest)
    }

    /// Checks the number and the dtypes of the `what`s: inputs or outputs.
    pub fn check(
        &self,
        what: &str,
        dtypes: impl ExactSizeIterator<Item = DType>,
    ) -> Result<(), String> {
        let (given, wanted) = (dtypes.len(), self.fixed.len());
        if self.malformed {
            return Err(format!("a `Vec` of {what}s must come last, and hold single arrays"));
        } else if given < wanted || (given > wanted && self.rest.is_none()) {
            let more = if self.rest.is_some() { " or more" } else { "" };
            return Err(format!("it has {wanted}{more} {what}(s), but {given} were given"));
        }
        for (index, dtype) in dtypes.enumerate() {
            match self.get(index).and_then(|slot| slot.dtype) {
                Some(wanted) if wanted != dtype => {
                    return Err(format!("{what} {index} must be {wanted}, but is {dtype}"));
                }
                _ if dtype.is_integer() && dtype.bits() < 8 => {
                    return Err(format!(
                        "{what} {index} is {dtype}, which devices pack; convert it to 8 bits"
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// An input of any dtype.
#[derive(Debug)]
pub struct AnyIn<'a> {
    pub(crate) dtype: DType,
    pub(crate) dims: &'a [usize],
    /// Aligned for the dtype, and valid values of it.
    pub(crate) bytes: Data<'a>,
}

/// XLA's own memory, or a copy where that cannot be lent as it is.
#[derive(Debug)]
pub(crate) enum Data<'a> {
    Lent(&'a [u8]),
    Copied(AlignedBytes),
}

impl Deref for Data<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Data::Lent(bytes) => bytes,
            Data::Copied(bytes) => bytes,
        }
    }
}

impl AnyIn<'_> {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis, outermost first.
    pub fn dims(&self) -> &[usize] {
        self.dims
    }

    /// The elements' bytes, in row-major order.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The elements, if they are `T`s.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        (self.dtype == T::DTYPE).then(|| cast(&self.bytes))
    }

    /// A copy that may outlive the call.
    pub fn to_array(&self) -> Result<Array, zmlc_shape::Error> {
        Array::from_bytes(
            Shape::new(self.dtype, self.dims.iter().copied()),
            AlignedBytes::copy_of(&self.bytes)?,
        )
    }
}

/// An output of any dtype. It starts as zeros.
#[derive(Debug)]
pub struct AnyOut<'a> {
    pub(crate) dtype: DType,
    pub(crate) dims: &'a [usize],
    /// Aligned for the dtype.
    pub(crate) bytes: &'a mut [u8],
}

impl AnyOut<'_> {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis, outermost first.
    pub fn dims(&self) -> &[usize] {
        self.dims
    }

    /// The elements' bytes, in row-major order.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes
    }

    /// The elements, if they are `T`s.
    pub fn as_mut_slice<T: Element>(&mut self) -> Option<&mut [T]> {
        (self.dtype == T::DTYPE).then(|| cast_mut(self.bytes))
    }
}

// An empty slice of bytes need not be aligned for `T`.
fn cast<T: Element>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::checked::cast_slice(bytes) }
}

fn cast_mut<T: Element>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::checked::cast_slice_mut(bytes) }
}

macro_rules! typed {
    ($(#[$doc:meta])* $name:ident($elements:ty)) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name<'a, T: Element> {
            dims: &'a [usize],
            elements: $elements,
        }

        impl<T: Element> $name<'_, T> {
            /// The size of each axis, outermost first.
            pub fn dims(&self) -> &[usize] {
                self.dims
            }
        }

        impl<T: Element> Deref for $name<'_, T> {
            type Target = [T];

            fn deref(&self) -> &[T] {
                &self.elements
            }
        }
    };
}

typed! {
    /// An input: a row-major slice, with its sizes.
    In(Cow<'a, [T]>)
}
typed! {
    /// An output: a row-major mutable slice that starts as zeros, with its sizes.
    Out(&'a mut [T])
}
typed! {
    /// An output that updates a tensor in place: it starts as that tensor's values.
    InOut(&'a mut [T])
}

mod sealed {
    /// Builds a body's argument out of buffers that already match its slots.
    pub trait Take<Buffer>: Sized {
        fn describe(slots: &mut super::Slots);
        fn take(buffers: &mut dyn Iterator<Item = Buffer>) -> Option<Self>;
    }
}
pub(crate) use sealed::Take;

/// The types that can be [`CustomOp::Inputs`](crate::CustomOp::Inputs).
pub trait Inputs<'a>: Take<AnyIn<'a>> {
    #[doc(hidden)]
    fn slots() -> Slots {
        let mut slots = Slots::default();
        Self::describe(&mut slots);
        slots
    }
}

/// The types that can be [`CustomOp::Outputs`](crate::CustomOp::Outputs).
pub trait Outputs<'a>: Take<AnyOut<'a>> {
    #[doc(hidden)]
    fn slots() -> Slots {
        let mut slots = Slots::default();
        Self::describe(&mut slots);
        slots
    }
}

impl<'a, T: Take<AnyIn<'a>>> Inputs<'a> for T {}
impl<'a, T: Take<AnyOut<'a>>> Outputs<'a> for T {}

impl<'a, T: Element> Take<AnyIn<'a>> for In<'a, T> {
    fn describe(slots: &mut Slots) {
        slots.push(Some(T::DTYPE), false);
    }

    fn take(buffers: &mut dyn Iterator<Item = AnyIn<'a>>) -> Option<Self> {
        let AnyIn { dims, bytes, .. } = buffers.next()?;
        let elements = match bytes {
            Data::Lent(bytes) => Cow::Borrowed(cast(bytes)),
            Data::Copied(bytes) => Cow::Owned(cast(&bytes).to_vec()),
        };
        Some(In { dims, elements })
    }
}

macro_rules! writable {
    ($name:ident, $in_place:literal) => {
        impl<T: Element> DerefMut for $name<'_, T> {
            fn deref_mut(&mut self) -> &mut [T] {
                self.elements
            }
        }

        impl<'a, T: Element> Take<AnyOut<'a>> for $name<'a, T> {
            fn describe(slots: &mut Slots) {
                slots.push(Some(T::DTYPE), $in_place);
            }

            fn take(buffers: &mut dyn Iterator<Item = AnyOut<'a>>) -> Option<Self> {
                buffers
                    .next()
                    .map(|AnyOut { dims, bytes, .. }| $name { dims, elements: cast_mut(bytes) })
            }
        }
    };
}
writable!(Out, false);
writable!(InOut, true);

macro_rules! untyped {
    ($($name:ident),*) => {$(
        impl<'a> Take<$name<'a>> for $name<'a> {
            fn describe(slots: &mut Slots) {
                slots.push(None, false);
            }

            fn take(buffers: &mut dyn Iterator<Item = Self>) -> Option<Self> {
                buffers.next()
            }
        }
    )*};
}
untyped!(AnyIn, AnyOut);

impl<Buffer, T: Take<Buffer>> Take<Buffer> for Vec<T> {
    fn describe(slots: &mut Slots) {
        slots.push_repeated(T::describe);
    }

    fn take(buffers: &mut dyn Iterator<Item = Buffer>) -> Option<Self> {
        Some(std::iter::from_fn(|| T::take(buffers)).collect())
    }
}

macro_rules! tuples {
    ($(($($item:ident)*))*) => {$(
        #[allow(unused_variables)]
        impl<Buffer, $($item: Take<Buffer>),*> Take<Buffer> for ($($item,)*) {
            fn describe(slots: &mut Slots) {
                $($item::describe(slots);)*
            }

            fn take(buffers: &mut dyn Iterator<Item = Buffer>) -> Option<Self> {
                Some(($($item::take(buffers)?,)*))
            }
        }
    )*};
}
tuples!(() (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) (A B C D E F G H));
