//! How far a result is from the right one, and how far it may be.

use std::fmt;

use anyhow::{Result, ensure};
use zmlc_runtime::{
    Array, Artifact, DType, PlatformKind, ProductType, Scalar, Signature, artifact::Entry,
};

/// The coarsest numbers that a program computes with.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Precision {
    F32,
    /// Also that of an accelerator's products of f32.
    F16,
    BF16,
    Quantized,
}

impl Precision {
    pub fn of(
        artifact: &Artifact,
        entry: Entry<'_>,
        signature: &Signature,
        platform: PlatformKind,
    ) -> Precision {
        let of = |dtype: DType| match dtype {
            DType::F16 => Self::F16,
            DType::BF16 => Self::BF16,
            _ if dtype.is_float() && dtype.bits() <= 8 => Self::Quantized,
            _ => Self::F32,
        };
        let shapes = signature.parameters().iter().map(|it| &it.shape);
        let shapes = shapes.chain(signature.outputs().iter().map(|it| &it.shape));
        let is_quantized = signature.weights().any(|it| {
            let dtype = it.shape.dtype();
            artifact.quantization(&it.name).is_some()
                || dtype.is_integer() && dtype.bits() <= 8 && it.shape.rank() > 1
        });
        let least = match platform {
            _ if is_quantized => Self::Quantized,
            PlatformKind::Cpu => {
                let asked = entry.buckets().map(|bucket| match bucket.precision() {
                    ProductType::F16 => Self::F16,
                    ProductType::BF16 => Self::BF16,
                    ProductType::Int8 => Self::Quantized,
                    _ => Self::F32,
                });
                asked.fold(Self::F32, Self::max)
            }
            PlatformKind::Tpu => Self::BF16,
            _ => Self::F16,
        };
        shapes.map(|shape| of(shape.dtype())).fold(least, Self::max)
    }

    pub fn tolerance(self) -> f64 {
        match self {
            Self::F32 => 1e-3,
            Self::F16 => 2e-2,
            Self::BF16 => 1e-1,
            Self::Quantized => 2.5e-1,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::Quantized => "8 bits or fewer",
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Difference {
    /// Infinite where only one side is a NaN.
    pub largest: f64,
    /// How many values are past the tolerance.
    pub beyond: usize,
    pub len: usize,
}

impl Difference {
    /// Integers must be equal. A float may be off by `tolerance` times the sum of its own size and a typical one.
    pub fn between(result: &Array, expected: &Array, tolerance: f64) -> Result<Difference> {
        let (ours, theirs) = (result.shape(), expected.shape());
        ensure!(ours.sizes().eq(theirs.sizes()), "it is {ours}, but should be {theirs}");
        let is_float = result.dtype().is_float() || result.dtype().is_complex();
        let (tolerance, typical) =
            if is_float { (tolerance, typical_size(expected)) } else { (0.0, 0.0) };
        let mut difference = Difference { largest: 0.0, beyond: 0, len: ours.len() };
        for (result, expected) in result.scalars().zip(expected.scalars()) {
            let (gap, size) = (distance(result, expected), expected.to_complex().norm());
            difference.largest = difference.largest.max(gap);
            difference.beyond +=
                usize::from(gap.is_infinite() || gap > tolerance * (size + typical));
        }
        Ok(difference)
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the largest difference is {:.2e}", self.largest)?;
        match self.beyond {
            0 => f.write_str(", ok"),
            count => write!(f, ", and {count} of {} values are past the tolerance", self.len),
        }
    }
}

fn distance(a: Scalar, b: Scalar) -> f64 {
    let (x, y) = (a.to_complex(), b.to_complex());
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) => a.abs_diff(b) as f64,
        _ if x == y || x.is_nan() && y.is_nan() => 0.0,
        _ if x.is_finite() && y.is_finite() => (x - y).norm(),
        _ => f64::INFINITY,
    }
}

/// The median of the sizes other than zero. The huge values of a mask would swamp a mean.
/// It is at least a thousandth, since a sum that should be zero is left with its terms' rounding.
fn typical_size(array: &Array) -> f64 {
    let sizes = array.scalars().map(|it| it.to_complex().norm());
    let mut sizes = Vec::from_iter(sizes.filter(|it| it.is_normal()));
    let median = match sizes.len() {
        0 => 0.0,
        len => *sizes.select_nth_unstable_by((len - 1) / 2, f64::total_cmp).1,
    };
    median.max(1e-3)
}
