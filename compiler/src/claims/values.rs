//! The seeded arrays that probes run on, and comparing their results.

use fastrand::Rng;
use zmlc_runtime::{Array, DType, Scalar, Shape};

use crate::Result;

/// The signs of a probe's numbers. Zeros at the end go unnoticed by a maximum of positive ones, and by a minimum of negative ones.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Signs {
    Both,
    Positive,
    Negative,
}

/// What an input may hold.
#[derive(Clone, Copy)]
pub(super) enum Content {
    Numbers,
    /// Ones and zeros, which suit a mask, a token and a length alike. Every other one along this axis is
    /// a one, so that no row or window of a mask is empty.
    Flags(Option<usize>),
}

pub(super) fn input(shape: &Shape, content: Content, signs: Signs, rng: &mut Rng) -> Result<Array> {
    let dtype = shape.dtype();
    let range = dtype.integer_range().map(|it| (*it.start() as f64, *it.end() as f64));
    let value = |at: usize| match content {
        Content::Flags(_) if signs == Signs::Both => 1.0,
        Content::Flags(axis) => {
            let position = |axis: usize| {
                at / shape.sizes().skip(axis + 1).product::<usize>() % shape.dims()[axis].size()
            };
            f64::from(axis.is_some_and(|axis| position(axis) % 2 == 0) || rng.bool())
        }
        Content::Numbers => {
            let is_negative = signs == Signs::Negative || (signs == Signs::Both && rng.bool());
            let number = (0.25 + rng.f64()) * if is_negative { -1.0 } else { 1.0 };
            match range {
                Some((0.0, most)) => (number.abs() * 6.0).round().min(most),
                Some((least, most)) => (number * 6.0).round().clamp(least, most),
                None => number,
            }
        }
    };
    Ok(Array::from_scalars(shape.clone(), (0..shape.len()).map(value))?)
}

/// What stands in for a weight that the artifact does not store. Vectors are positive, as variances must be.
pub(super) fn weight(shape: &Shape, rng: &mut Rng) -> Result<Array> {
    let spread = (shape.len() as f64 / shape.sizes().next().unwrap_or(1) as f64).powf(-0.5);
    let value = |_| match shape.dtype().integer_range() {
        // As the upper byte of a block's scale, this gives a small number.
        Some(_) if shape.dtype() == DType::U8 => f64::from(rng.u8(24..32)),
        Some(_) => f64::from(rng.bool()),
        None if shape.rank() < 2 => 0.5 + rng.f64(),
        None => (2.0 * rng.f64() - 1.0) * spread,
    };
    Ok(Array::from_scalars(shape.clone(), (0..shape.len()).map(value))?)
}

/// How far two results may be apart through rounding alone, as a share of the largest.
#[derive(Clone, Copy)]
pub(super) struct Tolerance(pub f64);

impl Tolerance {
    /// Numbers past this stand for infinity, as in a mask, and say nothing of the others' scale.
    const SENTINEL: f64 = 1e9;

    /// The worst pair of an expected value and a given one, if the arrays differ. They have one shape.
    pub fn difference(self, expected: &Array, given: &Array) -> Option<(Scalar, Scalar)> {
        let size = |value: Scalar| value.to_complex().norm();
        let sizes = expected.scalars().map(size).filter(|&it| it < Tolerance::SENTINEL);
        let is_exact = expected.dtype().integer_range().is_some();
        let scale = if is_exact { 0.0 } else { sizes.fold(0.0, f64::max) };
        let is_nan = |value: Scalar| value.to_complex().is_nan();
        let gap = |&(a, b): &(Scalar, Scalar)| (a.to_complex() - b.to_complex()).norm();
        let differs = |pair @ &(a, b): &(Scalar, Scalar)| {
            let is_close = !is_exact && gap(pair) <= self.0 * scale.max(size(a).min(size(b)));
            !(a == b || (is_nan(a) && is_nan(b)) || (is_close && gap(pair).is_finite()))
        };
        let wrong = Vec::from_iter(expected.scalars().zip(given.scalars()).filter(differs));
        // Rounding may break a few ties another way.
        let allowed = if is_exact { self.0 * expected.shape().len() as f64 } else { 0.0 };
        let is_many = wrong.len() as f64 > allowed;
        wrong.into_iter().max_by(|a, b| gap(a).total_cmp(&gap(b))).filter(|_| is_many)
    }
}
