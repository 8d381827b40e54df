use std::{
    f64::consts::{SQRT_2, TAU},
    ops::Range,
};

use zmlc_runtime::{Array, DType, Dim, Shape, shape};

use super::Step;
use crate::{
    Tensor,
    error::ensure,
    ir::Composite,
    ops::{align::line_up, example, kinds::Kind},
    trace::site::op,
};

/// Which features of a head rotate together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeLayout {
    /// Feature `i` with feature `i + half`, as in transformers' Llama and GPT-NeoX.
    #[default]
    Halves,
    /// Feature `2i` with feature `2i + 1`, as in GGUF's Llama and GPT-J.
    Interleaved,
}

/// How the frequencies are lowered for a longer context.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// They are not.
    #[default]
    None,
    /// All are divided by this factor.
    Linear(f64),
    /// Llama 3's: long wavelengths are divided by `factor`, short ones are kept, and those between are blended.
    #[allow(missing_docs, reason = "these are the fields of transformers' `rope_scaling`")]
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_context: usize },
    /// Each is divided by a factor of its own.
    PerFrequency(Vec<f64>),
    /// YaRN: those that turn fewer than `beta_slow` times in the original context are divided by `factor`, those that turn
    /// more than `beta_fast` times are kept, and the pairs between are blended. With `truncate`, the blend starts and ends
    /// at whole pairs. Its attention factor is the [`gain`](Rope::gain).
    #[allow(missing_docs, reason = "these are the fields of transformers' `rope_scaling`")]
    Yarn { factor: f64, beta_fast: f64, beta_slow: f64, truncate: bool, original_context: usize },
}

/// Rotary position embedding.
#[doc = example!(nn::Rope::new(10_000.0).apply(Tensor::new([[1.0, 0.0], [1.0, 0.0]]), Tensor::new([0, 1])) => "[[1, 0], [0.5403, 0.8415]]")]
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    base: f64,
    layout: RopeLayout,
    scaling: RopeScaling,
    features: Option<usize>,
    gain: f64,
    /// The original context, and the scaling of texts that pass it.
    long: Option<(usize, RopeScaling)>,
    /// For each pair, the coordinate that turns it.
    axes: Vec<usize>,
}

impl Rope {
    /// Rotates every feature, in halves, with wavelengths from 2π up towards 2π times `base`.
    pub fn new(base: f64) -> Rope {
        Rope {
            base,
            layout: RopeLayout::Halves,
            scaling: RopeScaling::None,
            features: None,
            gain: 1.0,
            long: None,
            axes: Vec::new(),
        }
    }

    /// Sets the layout.
    pub fn layout(self, layout: RopeLayout) -> Rope {
        Rope { layout, ..self }
    }

    /// Sets the scaling.
    pub fn scaling(self, scaling: RopeScaling) -> Rope {
        Rope { scaling, ..self }
    }

    /// Rotates only the first `features` of each head.
    pub fn partial(self, features: usize) -> Rope {
        Rope { features: Some(features), ..self }
    }

    /// Multiplies the features that it rotates by this.
    pub fn gain(self, gain: f64) -> Rope {
        Rope { gain, ..self }
    }

    /// LongRoPE: takes `scaling` instead for the positions from `original_context` on, and for all those of a text
    /// that a step [marks as long](Step::long).
    pub fn long(self, original_context: usize, scaling: RopeScaling) -> Rope {
        Rope { long: Some((original_context, scaling)), ..self }
    }

    /// Says for each pair which of a token's coordinates turns it, where it has several, as a patch of an image does.
    pub fn coordinates(self, axes: impl IntoIterator<Item = usize>) -> Rope {
        Rope { axes: axes.into_iter().collect(), ..self }
    }

    /// The number that was given to [`partial`](Self::partial).
    pub fn rotated(&self) -> Option<usize> {
        self.features
    }

    /// The one that was given to [`long`](Self::long).
    pub fn original_context(&self) -> Option<usize> {
        self.long.as_ref().map(|long| long.0)
    }

    /// The largest feature of its result is at most this many times that of its input.
    pub fn largest_growth(&self) -> f64 {
        (SQRT_2 * self.gain.abs()).max(1.0)
    }

    /// The radians for each step of position, for pair `index` of `pairs`.
    fn frequency(&self, scaling: &RopeScaling, index: usize, pairs: usize) -> f64 {
        let frequency = self.base.powf(-(index as f64) / pairs as f64);
        match *scaling {
            RopeScaling::None => frequency,
            RopeScaling::Linear(factor) => frequency / factor,
            RopeScaling::PerFrequency(ref factors) => frequency / factors[index],
            RopeScaling::Yarn { factor, beta_fast, beta_slow, truncate, original_context } => {
                let pair = |turns: f64| {
                    pairs as f64 * (original_context as f64 / (turns * TAU)).log(self.base)
                };
                let (low, high) = (pair(beta_fast), pair(beta_slow));
                let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(2.0 * pairs as f64 - 1.0));
                let span = if high == low { 0.001 } else { high - low };
                let lowered = ((index as f64 - low) / span).clamp(0.0, 1.0);
                frequency * (1.0 - lowered + lowered / factor)
            }
            RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_context } => {
                let turns = original_context as f64 * frequency / TAU;
                let kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor))
                    .clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }

    /// Rotates the last axis of `x`. `positions` lines up with the other axes, by name or from the right.
    #[track_caller]
    pub fn apply(&self, x: Tensor, positions: Tensor) -> Tensor {
        self.rotate(x, positions, None, None)
    }

    /// [`apply`](Self::apply) at the positions of a step, which also knows which texts are long.
    #[track_caller]
    pub fn apply_in(&self, x: Tensor, step: &Step) -> Tensor {
        self.rotate(x, step.rotary, step.coordinates.filter(|_| !self.axes.is_empty()), step.long)
    }

    /// [`apply`](Self::apply) for positions that have a last axis of [coordinates](Self::coordinates).
    #[track_caller]
    pub fn apply_at(&self, x: Tensor, coordinates: Tensor) -> Tensor {
        self.rotate(x, coordinates.at(-1, 0), Some(coordinates), None)
    }

    #[track_caller]
    fn rotate(
        &self,
        x: Tensor,
        positions: Tensor,
        coordinates: Option<Tensor>,
        marked: Option<Tensor>,
    ) -> Tensor {
        op("Rope", &[x, positions], || {
            Kind::Float.check(x.dtype()).and(Kind::Real.check(positions.dtype()))?;
            let width = x.shape.dim(-1)?;
            let (rotated, last) = (self.features.unwrap_or(width), x.rank() - 1);
            ensure!(
                rotated.is_multiple_of(2) && rotated <= width,
                "it cannot rotate {rotated} of {width} features in pairs"
            );
            let pairs = rotated / 2;
            for scaling in self.long.iter().map(|long| &long.1).chain([&self.scaling]) {
                let RopeScaling::PerFrequency(factors) = scaling else { continue };
                ensure!(
                    factors.len() == pairs,
                    "{} scaling factors were given for {pairs} frequencies",
                    factors.len()
                );
            }
            let outer = Shape::new(x.dtype(), &x.shape.dims()[..last]);
            positions.fit(&outer)?;
            let mapping = [line_up(positions.shape, &outer)?, vec![last]].concat();

            x.widened(|wide| {
                let frequencies = |scaling| {
                    let each = (0..pairs).map(|index| self.frequency(scaling, index, pairs));
                    Array::from_scalars(shape![pairs; wide.dtype()], each)
                        .map(|it| Tensor::constant(&it))
                };
                // The angles are computed before they are broadcast over heads.
                let steps = match coordinates {
                    Some(all) => {
                        ensure!(
                            self.axes.len() == pairs
                                && self.axes.iter().all(|&it| it < all.dim(-1)),
                            "each of its {pairs} pairs needs one of the coordinates"
                        );
                        let axes =
                            Array::from_scalars(shape![pairs; i32], self.axes.iter().copied())?;
                        all.unnamed().convert(wide.dtype()).take(-1, Tensor::constant(&axes))
                    }
                    None => positions.unnamed().convert(wide.dtype()).unsqueeze(-1),
                };
                let mut angles = steps * frequencies(&self.scaling)?;
                if let Some((original, scaling)) = &self.long {
                    let is_long =
                        marked.iter().fold(steps.ge(*original), |past, it| past | it.unsqueeze(-1));
                    angles = is_long.select(steps * frequencies(scaling)?, angles);
                }
                let half: Vec<Dim> = outer.extents().chain([pairs.into()]).map(Dim::from).collect();
                let tables = [angles.cos(), angles.sin()]
                    .map(|it| if self.gain == 1.0 { it } else { it * self.gain });
                let (cos, sin) =
                    (tables[0].spread(&mapping, &half)?, tables[1].spread(&mapping, &half)?);

                let [turning, still] = wide.unnamed().split(-1, [rotated, width - rotated]);
                let (inner, pair_axis) = if self.layout == RopeLayout::Halves {
                    ([2, pairs], -2)
                } else {
                    ([pairs, 2], -1)
                };
                let paired = turning.reshape(outer.extents().chain(inner.map(Into::into)));
                let (a, b) = (paired.at(pair_axis, 0), paired.at(pair_axis, 1));
                let turned = Tensor::stack([a * cos - b * sin, b * cos + a * sin], pair_axis, "_")
                    .reshape(turning.shape.dims());
                let whole =
                    if rotated == width { turned } else { Tensor::concat([turned, still], -1) };
                let y = whole.reshape(x.shape.dims());
                let Some(run) = shared_run(&outer, positions.shape, &mapping)
                    .filter(|_| wide.dtype() == DType::F32)
                else {
                    return Ok(y);
                };
                let interleaved = self.layout == RopeLayout::Interleaved;
                let layout = zmlc_kernel_abi::RopeLayout { width, pairs, interleaved, run };
                y.stands_for(Composite::Rope(layout), &[wide, tables[0], tables[1]])
            })
        })
    }
}

/// How many neighbouring rows share a position, if the positions' axes lie side by side and in order.
fn shared_run(rows: &Shape, positions: &Shape, mapping: &[usize]) -> Option<usize> {
    // Once its sizes have bounds, a pass finds it again.
    (!rows.varies()).then_some(())?;
    let long = positions.sizes().zip(mapping).filter(|&(size, _)| size != 1);
    let axes: Vec<usize> = long.map(|(_, &axis)| axis).collect();
    let rows_in = |axes: Range<usize>| rows.dims()[axes].iter().map(Dim::size).product::<usize>();
    let adjacent =
        axes.windows(2).all(|pair| pair[0] < pair[1] && rows_in(pair[0] + 1..pair[1]) == 1);
    adjacent.then(|| rows_in(axes.last().map_or(0, |last| last + 1)..rows.rank()))
}
