use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Error;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $bits:literal;)*) => {
        /// The type of a tensor's elements.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(DType::$variant),*];

            /// The name used in messages, manifests and [`shape!`](crate::shape!).
            pub const fn name(self) -> &'static str {
                match self { $(DType::$variant => $name),* }
            }

            /// The width of one element in bits.
            pub const fn bits(self) -> usize {
                match self { $(DType::$variant => $bits),* }
            }
        }
    };
}

dtypes! {
    /// True or false.
    Bool = "bool", 1;
    /// A signed 4-bit integer.
    I4 = "i4", 4;
    /// A signed 8-bit integer.
    I8 = "i8", 8;
    /// A signed 16-bit integer.
    I16 = "i16", 16;
    /// A signed 32-bit integer.
    I32 = "i32", 32;
    /// A signed 64-bit integer.
    I64 = "i64", 64;
    /// An unsigned 4-bit integer.
    U4 = "u4", 4;
    /// An unsigned 8-bit integer.
    U8 = "u8", 8;
    /// An unsigned 16-bit integer.
    U16 = "u16", 16;
    /// An unsigned 32-bit integer.
    U32 = "u32", 32;
    /// An unsigned 64-bit integer.
    U64 = "u64", 64;
    /// An 8-bit float with 4 exponent bits and no infinities.
    F8E4M3FN = "f8e4m3fn", 8;
    /// An 8-bit float with 5 exponent bits.
    F8E5M2 = "f8e5m2", 8;
    /// An IEEE half-precision float.
    F16 = "f16", 16;
    /// A 16-bit float with the range of `f32`.
    BF16 = "bf16", 16;
    /// An IEEE single-precision float.
    F32 = "f32", 32;
    /// An IEEE double-precision float.
    F64 = "f64", 64;
    /// A pair of `f32`.
    Complex64 = "complex64", 64;
    /// A pair of `f64`.
    Complex128 = "complex128", 128;
}

impl DType {
    /// Bytes for one element on the host, where bools and 4-bit integers take a byte each.
    pub const fn size(self) -> usize {
        self.bits().div_ceil(8)
    }

    /// Whether this is a signed integer type.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I4 | Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Whether this is an unsigned integer type. Bool is not one.
    pub const fn is_unsigned_integer(self) -> bool {
        matches!(self, Self::U4 | Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// Whether this is an integer type, signed or not.
    pub const fn is_integer(self) -> bool {
        self.is_signed_integer() || self.is_unsigned_integer()
    }

    /// Whether this is a real floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(
            self,
            Self::F8E4M3FN | Self::F8E5M2 | Self::F16 | Self::BF16 | Self::F32 | Self::F64
        )
    }

    /// Whether this is a complex type.
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    /// The type of each part of a complex number; any other dtype is returned as it is.
    pub const fn real(self) -> DType {
        match self {
            Self::Complex64 => Self::F32,
            Self::Complex128 => Self::F64,
            other => other,
        }
    }

    /// The values of an integer type or of bool.
    pub const fn integer_range(self) -> Option<std::ops::RangeInclusive<i128>> {
        if self.is_signed_integer() {
            Some(-(1 << (self.bits() - 1))..=(1 << (self.bits() - 1)) - 1)
        } else if self.is_unsigned_integer() || matches!(self, Self::Bool) {
            Some(0..=(1 << self.bits()) - 1)
        } else {
            None
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|dtype| dtype.name() == name);
        found.copied().ok_or_else(|| Error::UnknownDType(name.to_owned()))
    }
}
