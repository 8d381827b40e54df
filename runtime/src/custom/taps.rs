//! Recording values from inside a program, and finding the first that differs from a reference.

use std::{
    collections::HashMap,
    fmt,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use serde::{Deserialize, Serialize};
use zmlc_ffi::internal::download;
use zmlc_shape::Escaped;

use super::{AnyIn, CustomOp, Gpu, GpuCall, OpError};
use crate::{Array, Error, Result, Scalar, Weights, error::quoted};

/// Collects the values of `Tensor::tap` from a program made by `trace_with_taps`. Clones share them.
///
/// Bind a clone with [`bind_op`](crate::Executable::bind_op), call the program, then [`compare`](Taps::compare).
#[derive(Debug, Clone, Default)]
pub struct Taps(Arc<Mutex<Vec<(Tap, Array)>>>);

/// Where a tap stands in its program.
#[doc(hidden)]
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tap {
    /// A `#` segment stands for the number of times that this tap has run before.
    pub name: String,
    /// The tap's rank in tracing order. XLA does not keep that order.
    pub order: usize,
    /// The `order` of the first tap of the outermost loop around this one, or else its own.
    pub group: usize,
}

impl CustomOp for Taps {
    const NAME: &'static str = "zmlc.tap";
    const SIDE_EFFECTS: bool = true;
    const GPUS: &'static [Gpu] = &[Gpu::Cuda];
    type Inputs<'a> = AnyIn<'a>;
    type Outputs<'a> = ();
    type Attributes = Tap;

    fn cpu(&self, value: AnyIn<'_>, (): (), tap: Tap) -> Result<(), OpError> {
        let value = value.to_array()?;
        self.records().push((tap, value));
        Ok(())
    }

    fn gpu(&self, call: GpuCall, tap: Tap) -> Result<(), OpError> {
        let value = download(&call, 0)?;
        self.records().push((tap, value));
        Ok(())
    }
}

/// How far a value may be from its reference: `absolute + relative * |reference|`. NaN matches NaN.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tolerance {
    /// The error that is allowed near zero.
    pub absolute: f64,
    /// The error that is allowed as a share of the reference.
    pub relative: f64,
}

/// 1e-4 each, which suits f32.
impl Default for Tolerance {
    fn default() -> Tolerance {
        Tolerance { absolute: 1e-4, relative: 1e-4 }
    }
}

impl Tolerance {
    /// Whether `got` is close enough to `expected`.
    pub fn accepts(&self, got: Scalar, expected: Scalar) -> bool {
        if let (Scalar::Int(got), Scalar::Int(expected)) = (got, expected) {
            return got == expected;
        }
        let (got, expected) = (got.to_complex(), expected.to_complex());
        let same = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan());
        let close = expected.is_finite()
            && (got - expected).norm() <= self.absolute + self.relative * expected.norm();
        close || (same(got.re, expected.re) && same(got.im, expected.im))
    }
}

/// The outcome of a [`Taps::compare`] that found no mismatch.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TapReport {
    /// The taps that agree with the reference, in program order.
    pub matched: Vec<String>,
    /// The taps that the reference does not have.
    pub skipped: Vec<String>,
}

impl fmt::Display for TapReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} taps match; {} are not in the reference",
            self.matched.len(),
            self.skipped.len()
        )
    }
}

impl Taps {
    /// An empty collector.
    pub fn new() -> Taps {
        Taps::default()
    }

    fn records(&self) -> MutexGuard<'_, Vec<(Tap, Array)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets what was recorded, ready for another call.
    pub fn clear(&self) {
        self.records().clear();
    }

    /// The recorded values in program order. A name that comes again gets `#1`, `#2`, ... added.
    pub fn values(&self) -> Vec<(String, Array)> {
        fn count<K: std::hash::Hash + Eq>(counts: &mut HashMap<K, usize>, key: K) -> usize {
            *counts.entry(key).and_modify(|count| *count += 1).or_default()
        }
        let (mut runs, mut uses) = (HashMap::new(), HashMap::new());
        let mut records: Vec<_> = self
            .records()
            .iter()
            .map(|(tap, value)| (count(&mut runs, tap.order), tap.clone(), value.clone()))
            .collect();
        records.sort_by_key(|(run, tap, _)| (tap.group, *run, tap.order));
        let name = |(run, tap, value): (usize, Tap, Array)| {
            let segments: Vec<String> = tap
                .name
                .split('.')
                .map(|part| if part == "#" { run.to_string() } else { part.into() })
                .collect();
            let name = segments.join(".");
            match count(&mut uses, name.clone()) {
                0 => (name, value),
                repeat => (format!("{name}#{repeat}"), value),
            }
        };
        records.into_iter().map(name).collect()
    }

    /// Compares each tap with the tensor of the same name in a weights file, and fails at the first
    /// that differs. Dtypes, and axes of size 1, need not agree. Having no name in common is an error.
    pub fn compare(&self, reference: impl AsRef<Path>, tolerance: Tolerance) -> Result<TapReport> {
        let (reference, values) = (Weights::open(reference)?, self.values());
        let mut report = TapReport { matched: Vec::new(), skipped: Vec::new() };
        for (name, value) in values {
            if !reference.contains(&name) {
                report.skipped.push(name);
            } else if let Some(mut problem) = difference(&value, &reference.read(&name)?, tolerance)
            {
                problem.extend(
                    report.matched.last().map(|last| {
                        format!("\n  the last tap that matched is `{}`", Escaped(last))
                    }),
                );
                return Err(Error::TapMismatch { name, problem });
            } else {
                report.matched.push(name);
            }
        }
        if report.matched.is_empty() {
            let ours = quoted(report.skipped.iter().take(6).map(String::as_str));
            let theirs = quoted(reference.iter().take(6).map(|(name, _)| name));
            return Err(Error::Unsupported(format!(
                "no tap has a name that {} has\n  taps: {ours}\n  file: {theirs}",
                reference.origin()
            )));
        }
        Ok(report)
    }
}

fn difference(got: &Array, expected: &Array, tolerance: Tolerance) -> Option<String> {
    let squeezed =
        |array: &Array| array.shape().sizes().filter(|&size| size != 1).collect::<Vec<_>>();
    if squeezed(got) != squeezed(expected) {
        return Some(format!("it is {}, but the reference is {}", got.shape(), expected.shape()));
    }
    let mut wrong = got
        .scalars()
        .zip(expected.scalars())
        .enumerate()
        .filter(|&(_, (a, b))| !tolerance.accepts(a, b));
    let (mut at, (ours, theirs)) = wrong.next()?;
    let mut index = vec![0; got.shape().rank()];
    for (slot, size) in index.iter_mut().zip(got.shape().sizes()).rev() {
        (*slot, at) = (at % size, at / size);
    }
    let (count, total) = (1 + wrong.count(), got.shape().len());
    Some(format!(
        "{count} of {total} elements are off; the first, at {index:?}, is {ours} instead of {theirs}"
    ))
}
