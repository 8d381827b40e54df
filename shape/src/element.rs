//! The Rust type behind each dtype.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};

use crate::{Complex, DType, Scalar, bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that holds one element of a [`DType`].
pub trait Element:
    sealed::Sealed + NoUninit + CheckedBitPattern + Into<Scalar> + PartialEq + fmt::Debug + Send + Sync
{
    /// The dtype that this type stands for.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(
    bool => Bool, I4 => I4, i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    U4 => U4, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    F8E4M3FN => F8E4M3FN, F8E5M2 => F8E5M2, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    Complex<f32> => Complex64, Complex<f64> => Complex128
);

macro_rules! by_value {
    ($type:ident, $value:ident) => {
        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.$value() == other.$value()
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.$value(), f)
            }
        }
    };
}

macro_rules! nibble {
    ($(#[$doc:meta])* $type:ident($byte:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $type($byte);

        impl $type {
            /// Returns `None` if `value` does not fit in four bits.
            pub const fn new(value: $byte) -> Option<Self> {
                if Self(value).get() == value { Some(Self(value)) } else { None }
            }

            /// The value, widened.
            pub const fn get(self) -> $byte {
                self.0 << 4 >> 4
            }
        }

        by_value!($type, get);
    };
}

nibble! {
    /// An integer from -8 to 7, stored in a byte.
    I4(i8)
}
nibble! {
    /// An integer from 0 to 15, stored in a byte.
    U4(u8)
}

/// The layout of an 8-bit float: a sign bit, then exponent, then `mantissa` bits.
struct MiniFloat {
    mantissa: u32,
    /// The code of the largest finite value.
    largest: u8,
    has_infinity: bool,
}

impl MiniFloat {
    const NAN: u8 = 0x7f;

    /// The magnitude that `code` would have if the finite values went on for ever.
    fn magnitude(&self, code: u8) -> f64 {
        let bias = (1 << (6 - self.mantissa)) - 1;
        let exponent = i32::from(code >> self.mantissa);
        let fraction = f64::from(code & ((1 << self.mantissa) - 1)) / f64::from(1 << self.mantissa);
        (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - bias)
    }

    fn decode(&self, bits: u8) -> f64 {
        let magnitude = match bits & 0x7f {
            code if code <= self.largest => self.magnitude(code),
            code if code == self.largest + 1 && self.has_infinity => f64::INFINITY,
            _ => f64::NAN,
        };
        if bits & 0x80 == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to nearest, ties to even. The code after `largest` is infinity or NaN, as overflow needs.
    fn encode(&self, value: f64) -> u8 {
        if value.is_nan() {
            return Self::NAN;
        }
        let rounds_to = |code: &u8| {
            let midpoint = (self.magnitude(*code) + self.magnitude(code + 1)) / 2.0;
            value.abs() < midpoint || (value.abs() == midpoint && code.is_multiple_of(2))
        };
        let code = (0..=self.largest).find(rounds_to).unwrap_or(self.largest + 1);
        code | u8::from(value.is_sign_negative()) << 7
    }
}

macro_rules! mini_float {
    ($(#[$doc:meta])* $type:ident = $layout:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $type(u8);

        impl $type {
            /// Reinterprets a byte.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The byte that stores the value.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest value, with ties to even.
            pub fn from_f64(value: f64) -> Self {
                Self($layout.encode(value))
            }

            /// The exact value.
            pub fn to_f64(self) -> f64 {
                $layout.decode(self.0)
            }
        }

        by_value!($type, to_f64);
    };
}

mini_float! {
    /// An 8-bit float that reaches 448. It has no infinity: overflow gives NaN.
    F8E4M3FN = MiniFloat { mantissa: 3, largest: 0x7e, has_infinity: false }
}
mini_float! {
    /// An 8-bit float that reaches 57,344: the upper byte of an `f16`.
    F8E5M2 = MiniFloat { mantissa: 2, largest: 0x7b, has_infinity: true }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e5m2_is_the_upper_byte_of_f16() {
        for bits in 0..=255u8 {
            let expected = f16::from_bits(u16::from(bits) << 8).to_f64();
            let got = F8E5M2::from_bits(bits).to_f64();
            assert!(got == expected || (got.is_nan() && expected.is_nan()), "{bits:#x}");
            assert!(got.is_nan() || F8E5M2::from_f64(got).to_bits() == bits, "{bits:#x}");
        }
    }

    #[test]
    fn e4m3_rounds_to_even_and_overflows_to_nan() {
        let round = |value| F8E4M3FN::from_f64(value).to_f64();
        assert_eq!([17.0, 19.0, 464.0, -0.001].map(round), [16.0, 20.0, 448.0, -0.001953125]);
        assert!(round(465.0).is_nan() && round(f64::INFINITY).is_nan());
    }

    #[test]
    fn nibbles_refuse_what_does_not_fit() {
        assert_eq!(
            [-9, -8, 7, 8].map(|v| I4::new(v).map(I4::get)),
            [None, Some(-8), Some(7), None]
        );
        assert_eq!([15, 16].map(|v| U4::new(v).map(U4::get)), [Some(15), None]);
    }
}
