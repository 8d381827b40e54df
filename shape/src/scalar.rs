use std::fmt;

use bytemuck::{bytes_of, pod_read_unaligned as read};

use crate::{Complex, DType, Error, F8E4M3FN, F8E5M2, I4, U4, bf16, f16};

/// One value of any dtype, held exactly.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A bool.
    Bool(bool),
    /// An integer of any width or sign.
    Int(i128),
    /// A float of any width.
    Float(f64),
    /// A complex number of either width.
    Complex(Complex<f64>),
}

impl Scalar {
    /// The value as a float. A complex number gives its real part.
    pub fn to_f64(self) -> f64 {
        self.to_complex().re
    }

    /// The value as a complex number.
    pub fn to_complex(self) -> Complex<f64> {
        match self {
            Self::Bool(value) => f64::from(value).into(),
            Self::Int(value) => (value as f64).into(),
            Self::Float(value) => value.into(),
            Self::Complex(value) => value,
        }
    }

    /// Reads one element; `bytes` is `dtype.size()` long.
    #[doc(hidden)]
    pub fn decode(dtype: DType, bytes: &[u8]) -> Scalar {
        match dtype {
            DType::Bool => (bytes[0] != 0).into(),
            DType::I4 => read::<I4>(bytes).into(),
            DType::I8 => read::<i8>(bytes).into(),
            DType::I16 => read::<i16>(bytes).into(),
            DType::I32 => read::<i32>(bytes).into(),
            DType::I64 => read::<i64>(bytes).into(),
            DType::U4 => read::<U4>(bytes).into(),
            DType::U8 => read::<u8>(bytes).into(),
            DType::U16 => read::<u16>(bytes).into(),
            DType::U32 => read::<u32>(bytes).into(),
            DType::U64 => read::<u64>(bytes).into(),
            DType::F8E4M3FN => read::<F8E4M3FN>(bytes).into(),
            DType::F8E5M2 => read::<F8E5M2>(bytes).into(),
            DType::F16 => read::<f16>(bytes).into(),
            DType::BF16 => read::<bf16>(bytes).into(),
            DType::F32 => read::<f32>(bytes).into(),
            DType::F64 => read::<f64>(bytes).into(),
            DType::Complex64 => read::<Complex<f32>>(bytes).into(),
            DType::Complex128 => read::<Complex<f64>>(bytes).into(),
        }
    }

    /// Writes one element into `out`, which is `dtype.size()` long. Floats round; integers must be exact.
    #[doc(hidden)]
    pub fn encode(self, dtype: DType, out: &mut [u8]) -> Result<(), Error> {
        let refuse = || Error::Unrepresentable { value: self.to_string(), dtype };
        let Complex { re, im } = self.to_complex();
        if im != 0.0 && !dtype.is_complex() {
            return Err(refuse());
        }
        match dtype {
            DType::F8E4M3FN => out[0] = F8E4M3FN::from_f64(re).to_bits(),
            DType::F8E5M2 => out[0] = F8E5M2::from_f64(re).to_bits(),
            DType::F16 => out.copy_from_slice(bytes_of(&f16::from_f64(re))),
            DType::BF16 => out.copy_from_slice(bytes_of(&bf16::from_f64(re))),
            DType::F32 => out.copy_from_slice(bytes_of(&(re as f32))),
            DType::F64 => out.copy_from_slice(bytes_of(&re)),
            DType::Complex64 => out.copy_from_slice(bytes_of(&[re as f32, im as f32])),
            DType::Complex128 => out.copy_from_slice(bytes_of(&[re, im])),
            _ => {
                let value = match self {
                    Self::Int(value) => value,
                    _ if re.fract() == 0.0 => re as i128,
                    _ => return Err(refuse()),
                };
                if !dtype.integer_range().is_some_and(|range| range.contains(&value)) {
                    return Err(refuse());
                }
                out.copy_from_slice(&value.to_le_bytes()[..dtype.size()]);
            }
        }
        Ok(())
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Values that came from a narrower float print with the few digits that identify them there.
        fn float(value: f64, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            let rounded =
                f.precision().and_then(|digits| format!("{value:.digits$}").parse::<f64>().ok());
            // Adding zero turns the -0 that rounding may leave into 0.
            let value = rounded.map_or(value, |rounded| rounded + 0.0);
            let plain = value == 0.0 || !value.is_finite() || (1e-5..1e16).contains(&value.abs());
            match (rounded.is_none() && f64::from(value as f32) == value, plain) {
                (true, true) => write!(f, "{}", value as f32),
                (true, false) => write!(f, "{:e}", value as f32),
                (false, true) => write!(f, "{value}"),
                (false, false) => write!(f, "{value:e}"),
            }
        }
        match *self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => float(value, f),
            Self::Complex(Complex { re, im }) => {
                float(re, f)?;
                f.write_str(if im < 0.0 { "-" } else { "+" })?;
                float(im.abs(), f)?;
                f.write_str("i")
            }
        }
    }
}

macro_rules! scalar_from {
    ($variant:ident: $($type:ty),* => $convert:expr) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Scalar {
                let convert: fn($type) -> _ = $convert;
                Scalar::$variant(convert(value))
            }
        }
    )*};
}

scalar_from!(Bool: bool => |v| v);
scalar_from!(Int: i8, i16, i32, i64, isize, u8, u16, u32, u64, usize => |v| v as i128);
scalar_from!(Int: I4, U4 => |v| v.get().into());
scalar_from!(Float: F8E4M3FN, F8E5M2, f16, bf16 => |v| v.to_f64());
scalar_from!(Float: f32 => f64::from);
scalar_from!(Float: f64 => |v| v);
scalar_from!(Complex: Complex<f32> => |v| Complex::new(v.re.into(), v.im.into()));
scalar_from!(Complex: Complex<f64> => |v| v);
