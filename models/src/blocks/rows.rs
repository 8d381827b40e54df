//! Whether `f16` can hold what a model's attention takes, for every text.
//!
//! Queries, keys and values are linear maps of a norm's result. Before its weights, that is a vector no longer
//! than the root of its size, so the weights alone set a limit.

use std::ops::RangeInclusive;

use zmlc_compiler::{
    Result,
    nn::{LayerNorm, Linear, RmsNorm},
    prelude::*,
};

/// The limits that suit `f16`. They leave room for rounding below its largest number, and keep the usual
/// values, which are far less than their limit, away from those that lose digits.
const SUITED: RangeInclusive<f64> = 1.0 / 128.0..=60_000.0;

/// Queries, keys or values: a norm, perhaps a layer after it, and then something that enlarges them by at most a factor.
#[derive(Debug, Clone)]
pub struct Rows {
    /// The norm's weights and bias, and what it adds to those weights.
    norm: (Tensor, Option<Tensor>, f64),
    layer: Option<Linear>,
    factor: f64,
}

impl Rows {
    /// The results of a norm that adds `offset` to its weights.
    pub fn of_rms_norm(norm: &RmsNorm, offset: f64) -> Rows {
        Rows { norm: (norm.weight, None, offset), layer: None, factor: 1.0 }
    }

    /// The results of a norm.
    pub fn of_layer_norm(norm: &LayerNorm) -> Rows {
        Rows { norm: (norm.weight, norm.bias, 0.0), layer: None, factor: 1.0 }
    }

    /// What a layer makes of a norm's results.
    pub fn through(&self, layer: &Linear) -> Rows {
        Rows { layer: Some(layer.clone()), ..self.clone() }
    }

    /// The same, enlarged by at most `factor`.
    pub fn times(self, factor: f64) -> Rows {
        Rows { factor, ..self }
    }

    pub(crate) fn suit_f16(&self, weights: &Weights) -> Result<bool> {
        let limit = self.limit(weights)? * self.factor;
        Ok(limit == 0.0 || SUITED.contains(&limit))
    }

    /// No feature is larger.
    fn limit(&self, weights: &Weights) -> Result<f64> {
        let values = |tensor: Option<Tensor>| -> Result<Vec<f32>> {
            let Some(name) = tensor.and_then(Tensor::weight_name) else { return Ok(Vec::new()) };
            Ok(weights.read(name)?.convert(DType::F32)?.to_vec()?)
        };
        let (scales, shifts) = (values(Some(self.norm.0))?, values(self.norm.1)?);
        let scales = Vec::from_iter(scales.into_iter().map(|it| f64::from(it) + self.norm.2));
        let length = (scales.len() as f64).sqrt();
        let at = |all: &[f32], index: usize| f64::from(all.get(index).copied().unwrap_or(0.0));
        let Some(layer) = &self.layer else {
            let each = scales
                .iter()
                .enumerate()
                .map(|(index, it)| length * it.abs() + at(&shifts, index).abs());
            return Ok(each.fold(0.0, f64::max));
        };
        let order = values(layer.column_order)?;
        let [scales, shifts] = [scales, shifts.into_iter().map(f64::from).collect()].map(|all| {
            match order.is_empty() || all.is_empty() {
                true => all,
                false => {
                    order.iter().map(|&at| all.get(at as usize).copied().unwrap_or(0.0)).collect()
                }
            }
        });
        let (matrix, bias) = (values(Some(layer.weight))?, values(layer.bias)?);
        let each = matrix.chunks(scales.len().max(1)).enumerate().map(|(index, row)| {
            let squares =
                row.iter().zip(&scales).map(|(&it, scale)| (f64::from(it) * scale).powi(2));
            let shift = row.iter().zip(&shifts).map(|(&it, &shift)| f64::from(it) * shift);
            length * squares.sum::<f64>().sqrt() + (shift.sum::<f64>() + at(&bias, index)).abs()
        });
        Ok(each.fold(0.0, f64::max))
    }
}
