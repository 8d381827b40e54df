//! Comparing taps with a reference.

use std::fmt;

use zmlc_shape::Escaped;

use crate::{Array, Error, Result, Scalar, Weights, error::quoted};

/// How far a value may be from its reference: `absolute + relative * |reference|`. NaN matches NaN.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tolerance {
    /// The error that is allowed near zero.
    pub absolute: f64,
    /// The error that is allowed as a share of the reference.
    pub relative: f64,
}

/// 1e-4 each, which suits f32. In a comparison of taps this one also scales with each tensor: its
/// absolute part is then 1e-4 of the reference's largest finite magnitude, and at least 1e-6.
impl Default for Tolerance {
    fn default() -> Tolerance {
        Tolerance { absolute: 1e-4, relative: 1e-4 }
    }
}

impl Tolerance {
    /// Rounding errors are in proportion to the terms of a sum, and not to an element that happens to be near zero.
    fn for_tensor(self, largest: f64) -> Tolerance {
        match self == Tolerance::default() {
            true => Tolerance { absolute: (self.absolute * largest).max(1e-6), ..self },
            false => self,
        }
    }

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

/// The outcome of a [`Taps::compare`](super::Taps::compare) that found no mismatch.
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

/// How far each tap is from its reference. It prints as a table.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TapTable {
    /// The taps that the reference has, in program order.
    pub rows: Vec<TapRow>,
    /// The taps that it does not have.
    pub skipped: Vec<String>,
}

/// One tap beside its reference.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TapRow {
    /// The tap's name.
    pub name: String,
    /// The largest distance of an element from its reference. It is infinite if the shapes differ, or only one is NaN.
    pub largest_error: f64,
    /// The mean of those distances.
    pub mean_error: f64,
    /// The reference's largest finite magnitude.
    pub largest_value: f64,
    /// What is wrong, if it is outside the tolerance.
    pub mismatch: Option<String>,
}

impl TapTable {
    pub(super) fn new(
        values: Vec<(String, Array)>,
        reference: &Weights,
        prefix: &str,
        tolerance: Tolerance,
    ) -> Result<TapTable> {
        let (mut rows, mut skipped, under) = (Vec::new(), Vec::new(), reference.at(prefix));
        for (name, value) in values {
            let shorter = name.strip_prefix(under.prefix()).and_then(|it| it.strip_prefix('.'));
            let names = [Some(under.full_name(&name)), shorter.map(String::from)];
            match names.into_iter().flatten().find(|theirs| reference.contains(theirs)) {
                Some(theirs) => {
                    rows.push(TapRow::new(name, &value, &reference.read(&theirs)?, tolerance))
                }
                None => skipped.push(name),
            }
        }
        if rows.is_empty() {
            let ours = quoted(skipped.iter().take(6).map(String::as_str));
            let theirs = quoted(reference.iter().take(6).map(|(name, _)| name));
            return Err(Error::Unsupported(format!(
                "no tap has a name that {} has\n  taps: {ours}\n  file: {theirs}\n  help: if one side's names have a prefix, give it to `Taps::table`",
                reference.origin()
            )));
        }
        Ok(TapTable { rows, skipped })
    }

    /// Fails at the first tap that is outside the tolerance.
    pub fn check(&self) -> Result<TapReport> {
        let mut matched: Vec<String> = Vec::new();
        for TapRow { name, mismatch, .. } in &self.rows {
            if let Some(mut problem) = mismatch.clone() {
                let last = matched.last().map(|last| Escaped(last));
                problem.extend(last.map(|it| format!("\n  the last tap that matched is `{it}`")));
                return Err(Error::TapMismatch { name: name.clone(), problem });
            }
            matched.push(name.clone());
        }
        Ok(TapReport { matched, skipped: self.skipped.clone() })
    }
}

impl fmt::Display for TapTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.rows.iter().map(|row| Escaped(&row.name).to_string());
        let width = names.clone().map(|name| name.chars().count()).fold(3, usize::max);
        write!(f, "{:width$}  largest error  mean error  largest value", "tap")?;
        for (name, row) in names.zip(&self.rows) {
            let TapRow { largest_error, mean_error, largest_value, mismatch, .. } = row;
            write!(
                f,
                "\n{name:width$}  {largest_error:13.2e}  {mean_error:10.2e}  {largest_value:13.2e}"
            )?;
            f.write_str(if mismatch.is_some() { "  differs" } else { "" })?;
        }
        match self.skipped.len() {
            0 => Ok(()),
            count => write!(f, "\n{count} more are not in the reference"),
        }
    }
}

impl TapRow {
    fn new(name: String, got: &Array, expected: &Array, tolerance: Tolerance) -> TapRow {
        const EXACT: Tolerance = Tolerance { absolute: 0.0, relative: 0.0 };
        let sizes = expected.scalars().map(|it| it.to_complex().norm());
        let largest_value = sizes.filter(|it| it.is_finite()).fold(0.0, f64::max);
        let distance = |(a, b): (Scalar, Scalar)| match (a.to_complex() - b.to_complex()).norm() {
            _ if EXACT.accepts(a, b) => 0.0,
            distance if distance.is_nan() => f64::INFINITY,
            distance => distance,
        };
        let distances = got.scalars().zip(expected.scalars()).map(distance);
        let (largest_error, sum) = match squeezed(got) == squeezed(expected) {
            true => distances.fold((0.0, 0.0), |(most, sum), it| (it.max(most), sum + it)),
            false => (f64::INFINITY, f64::INFINITY),
        };
        let mean_error = sum / got.shape().len().max(1) as f64;
        let mismatch = difference(got, expected, tolerance.for_tensor(largest_value));
        TapRow { name, largest_error, mean_error, largest_value, mismatch }
    }
}

fn squeezed(array: &Array) -> Vec<usize> {
    array.shape().sizes().filter(|&size| size != 1).collect()
}

fn difference(got: &Array, expected: &Array, tolerance: Tolerance) -> Option<String> {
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
