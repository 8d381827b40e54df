//! Resizing with the integer arithmetic of transformers' processors, so that a model sees the same bytes as there.

use std::{f64::consts::PI, ops::Range};

use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Filter {
    Nearest,
    Box,
    Bilinear,
    Hamming,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn reach(self) -> f64 {
        match self {
            Filter::Nearest | Filter::Box => 0.5,
            Filter::Bilinear | Filter::Hamming => 1.0,
            Filter::Bicubic => 2.0,
            Filter::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let (x, sinc) =
            (distance.abs(), |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) });
        match self {
            Filter::Nearest | Filter::Box => f64::from(distance > -0.5 && distance <= 0.5),
            _ if x >= self.reach() => 0.0,
            Filter::Bilinear => 1.0 - x,
            Filter::Hamming => sinc(x) * (0.54 + 0.46 * (PI * x).cos()),
            Filter::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Filter::Bicubic => ((x - 5.0) * x + 8.0) * x * -0.5 + 2.0,
            Filter::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// How some places of a resized axis are mixed from the old one's.
pub(super) struct Taps {
    /// For each, the first old place and the weights from there.
    each: Vec<(usize, Vec<i32>)>,
    /// The weights' fraction bits: as many as let the largest fit in 16.
    bits: u32,
}

impl Taps {
    /// For the `kept` places of an axis that goes `from` one length `to` another. Pillow's weights always have 22 bits.
    pub fn new(
        filter: Filter,
        [from, to]: [usize; 2],
        kept: Range<usize>,
        is_pillows: bool,
    ) -> Taps {
        let step = from as f64 / to as f64;
        let spread = if filter == Filter::Nearest { 1.0 } else { step.max(1.0) };
        let mix = |place: usize| {
            let (centre, reach) = (step * (place as f64 + 0.5), filter.reach() * spread);
            let old = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
            let weights = Vec::from_iter(
                old.clone().map(|at| filter.weight((at as f64 - centre + 0.5) / spread)),
            );
            let total: f64 = weights.iter().sum();
            (old.start, Vec::from_iter(weights.iter().map(|weight| weight / total)))
        };
        // The largest weight is at an end, or in the pattern that these share with the rest.
        let ends = (0..to.min(4096)).chain(to.saturating_sub(4096)..to);
        let largest = ends.flat_map(|place| mix(place).1).fold(0.0, f64::max);
        let bits = (0..22)
            .find(|bits| !is_pillows && (largest * f64::from(2 << bits)).round() >= 32768.0)
            .unwrap_or(22);
        let fixed = |(first, weights): (usize, Vec<f64>)| {
            (
                first,
                weights
                    .iter()
                    .map(|weight| (weight * f64::from(1 << bits)).round() as i32)
                    .collect(),
            )
        };
        Taps { each: kept.map(mix).map(fixed).collect(), bits }
    }

    /// The old places that it reads.
    fn span(&self) -> Range<usize> {
        let ends = self.each.iter().map(|(first, weights)| first + weights.len());
        self.each.first().map_or(0, |it| it.0)..ends.max().unwrap_or(0)
    }

    fn byte(&self, sum: i32) -> u8 {
        ((sum + (1 << self.bits >> 1)) >> self.bits).clamp(0, 255) as u8
    }
}

/// The pixels that these taps make of an image with rows of `width`. It is resized across first.
pub(super) fn mixed(pixels: &[u8], width: usize, [down, across]: [&Taps; 2]) -> Vec<u8> {
    let (rows, len) = (down.span(), 3 * across.each.len());
    let (mut narrow, mut out) =
        (Vec::with_capacity(rows.len() * len), Vec::with_capacity(down.each.len() * len));
    for row in pixels.as_chunks::<3>().0.chunks_exact(width).take(rows.end).skip(rows.start) {
        for (first, weights) in &across.each {
            let mut sums = [0; 3];
            for (pixel, weight) in row[*first..].iter().zip(weights) {
                sums = [0, 1, 2].map(|at| sums[at] + weight * i32::from(pixel[at]));
            }
            narrow.extend(sums.map(|it| across.byte(it)));
        }
    }
    let mut sums = vec![0; len];
    for (first, weights) in &down.each {
        sums.fill(0);
        for (row, weight) in narrow[(first - rows.start) * len..].chunks_exact(len).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &byte)| *sum += weight * i32::from(byte));
        }
        out.extend(sums.iter().map(|&it| down.byte(it)));
    }
    out
}
