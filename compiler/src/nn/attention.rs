use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::{Composite, others},
    ops::{
        Axes, Dot, Operand, Size,
        axes::pick,
        example,
        kinds::{Kind, same_dtype},
        sizes::agreed,
    },
    trace::site::op,
};
use zmlc_runtime::{Axis, DType, Dim, Shape};

/// Scaled dot-product attention, with grouped heads.
///
/// Features are the last axis. The sequence is the axis `s`, or else the second to last. The heads
/// are the axis `h`, or else the third to last if that has no name. All other axes are batch axes.
#[doc = example!({
    let (keys, values) = (Tensor::new([[0.0], [0.0]]), Tensor::new([[2.0], [4.0]]));
    nn::Attention::new().causal().forward(keys, keys, values)
} => "[[2], [3]]")]
#[derive(Debug, Clone, Default)]
pub struct Attention<'a> {
    axes: Option<(Axis<'a>, Axis<'a>)>,
    scale: Option<f64>,
    pub(super) cap: Option<f64>,
    pub(super) sinks: Option<Tensor>,
    pub(super) joins_images: bool,
    masks: Vec<Tensor>,
    causal: bool,
    window: Option<usize>,
    start: Option<Operand>,
}

impl<'a> Attention<'a> {
    /// Every query sees every key, and scores are divided by the square root of the feature count.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says where the sequence and the heads are.
    pub fn axes(self, sequence: impl Into<Axis<'a>>, heads: impl Into<Axis<'a>>) -> Self {
        Self { axes: Some((sequence.into(), heads.into())), ..self }
    }

    /// Multiplies the scores by this instead.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Bends the scaled scores to `cap * tanh(score / cap)` before any mask, as Gemma 2 does.
    /// The CPU's kernels do this within a [`Step`](super::Step), and else leave the attention to XLA.
    pub fn soft_cap(self, cap: f64) -> Self {
        Self { cap: Some(cap), ..self }
    }

    /// Gives each head one more score, which takes its share of the softmax and has no value. The CPU's kernels do this within a [`Step`](super::Step).
    pub fn sinks(self, scores: Tensor) -> Self {
        Self { sinks: Some(scores), ..self }
    }

    /// In a step that [has an image](super::Step::with_image), lets all its tokens see each other. The step must hold just that image's.
    pub fn whole_images(self) -> Self {
        Self { joins_images: true, ..self }
    }

    /// Adds a mask: bools that are true where a query may see a key, or floats to add to the scores.
    ///
    /// It broadcasts to `[batch..., h, q, k]`, by those names or by position. A query that sees no key gives zeros.
    pub fn mask(mut self, mask: Tensor) -> Self {
        self.masks.push(mask);
        self
    }

    /// Hides the keys that come after each query.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Like [`causal`](Self::causal), and each query sees only the last `size` keys, its own included.
    pub fn sliding_window(self, size: usize) -> Self {
        Self { causal: true, window: Some(size), ..self }
    }

    /// The position among the keys of the first query, as a [`KvCache`](super::KvCache) needs. It is
    /// an integer, or a tensor of them with batch axes. By default the last query stands at the last key.
    pub fn start(self, position: impl Into<Operand>) -> Self {
        Self { start: Some(position.into()), ..self }
    }

    /// The scale and the window, unless anything that a step cannot do was set.
    pub(super) fn scale_and_window(&self) -> Option<(Option<f64>, Option<usize>)> {
        let is_plain = self.axes.is_none() && self.masks.is_empty() && self.start.is_none();
        is_plain.then_some((self.scale, self.window))
    }

    /// The order that gives `[batch..., heads, sequence, features]`, and whether there are heads.
    fn order(&self, shape: &Shape) -> Result<(Vec<usize>, bool), Fault> {
        let unnamed = shape.axis(-3).ok().filter(|&axis| shape.dims()[axis].name().is_none());
        let (sequence, heads) = match self.axes {
            Some((sequence, heads)) => (shape.axis(sequence)?, Some(shape.axis(heads)?)),
            None => (
                shape.position("s").map_or_else(|| shape.axis(-2), Ok)?,
                shape.position("h").or(unnamed),
            ),
        };
        let inner =
            Axes::from(heads.into_iter().chain([sequence, shape.rank() - 1]).collect::<Vec<_>>())
                .resolve(shape)?;
        Ok(([others(shape, &inner), inner].concat(), heads.is_some()))
    }

    /// `tensor` as `[batch..., heads, sequence, features]`, with one head if it has none.
    fn arranged(&self, tensor: Tensor) -> Result<Tensor, Fault> {
        let (order, has_heads) = self.order(tensor.shape)?;
        let tensor = tensor.permuted(&order)?;
        Ok(if has_heads { tensor } else { tensor.unsqueeze(-3) })
    }

    /// Attends. Keys and values may have fewer heads than the queries, each serving a run of them.
    /// The result has the queries' axes, with the values' features.
    #[track_caller]
    pub fn forward(&self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor {
        op("Attention", &[queries, keys, values], || {
            same_dtype(&[queries, keys, values]).and(Kind::Float.check(queries.dtype()))?;
            let q = self.arranged(queries)?;
            let batch = &q.shape.dims()[..q.rank() - 3];
            let with_batch = |dims: &[Dim]| Shape::new(q.dtype(), [batch, dims].concat());
            let like_queries = |tensor: Tensor| {
                let tensor = self.arranged(tensor)?;
                let (own, inner) = tensor.shape.dims().split_at(tensor.rank() - 3);
                let inner: Vec<Dim> = inner.iter().map(|dim| dim.with_name(None)).collect();
                tensor.reshape([own, &inner].concat()).fit(&with_batch(&inner))
            };
            let (k, v) = (like_queries(keys)?, like_queries(values)?);
            let ([heads, width], shared) = ([-3, -1].map(|axis| q.dim(axis)), k.dim(-3));
            let (len, span) = (q.size(-2), k.size(-2));
            ensure!(
                k.dim(-1) == width,
                "queries have {width} features, but keys have {}",
                k.dim(-1)
            );
            for axis in [-3, -2] {
                agreed(k.size(axis), v.size(axis), || {
                    "keys and values must have the same heads and length".into()
                })?;
            }
            ensure!(
                shared > 0 && heads.is_multiple_of(shared),
                "{heads} query heads cannot share {shared} key heads"
            );

            // The queries of one group become rows of one matrix, so keys and values are never repeated.
            let (rows, paired) = (
                len * (heads / shared),
                (0..=batch.len()).fold(Dot::new(), |dot, axis| dot.batch(axis, axis)),
            );
            let grouped = |tensor: Tensor, last: Size| {
                tensor.reshape(batch.iter().map(Dim::extent).chain([shared.into(), rows, last]))
            };
            let wide = if q.dtype().bits() < 32 { DType::F32 } else { q.dtype() };
            let scores = grouped(q, width.into())
                .dot_general(k.unnamed(), paired.clone().contract(-1, -1).accumulate(wide));
            let scores = scores.reshape(
                with_batch(&[("h", heads).into(), ("q", len).into(), ("k", span).into()]).dims(),
            );
            let (scale, mut inputs) =
                (self.scale.unwrap_or((width as f64).powf(-0.5)), vec![q, k, v]);
            ensure!(
                self.cap.is_none_or(|cap| cap > 0.0 && cap < 1e30),
                "a soft cap must be above 0, and finite"
            );
            let scores =
                self.cap.into_iter().fold(scores * scale, |it, cap| (it / cap).tanh() * cap);
            ensure!(scores.rank() >= 3, "its queries and keys do not fit");
            let weights = self.weights(scores, &mut inputs)?.convert(q.dtype());
            let mixed = grouped(weights, span).dot_general(v.unnamed(), paired.contract(-1, -2));

            let (order, has_heads) = self.order(queries.shape)?;
            let mut dims = pick(queries.shape, &order);
            dims[order.len() - 1] = dims[order.len() - 1].with_size(v.dim(-1));
            let known = |result: Tensor, heads_inside| {
                let window =
                    self.window.map_or(u32::MAX, |size| size.try_into().unwrap_or(u32::MAX));
                let (scale, window) = ((scale as f32).to_bits(), self.causal.then_some(window));
                let cap = self.cap.map(|cap| (cap as f32).to_bits());
                match [DType::F32, DType::F16, DType::BF16].contains(&q.dtype())
                    && self.sinks.is_none()
                {
                    true => result.stands_for(
                        Composite::Attention { scale, cap, window, heads_inside },
                        &inputs,
                    ),
                    false => Ok(result),
                }
            };
            let first = batch.len();
            match has_heads
                && order.iter().copied().eq((0..first).chain([first + 1, first, first + 2]))
            {
                true => known(mixed.reshape(dims).unpermuted(&order)?, true),
                false => known(mixed.reshape(dims), false)?.unpermuted(&order),
            }
        })
    }

    /// Masks `[batch..., h, q, k]` and takes the softmax over `k`. The starts and the given masks,
    /// broadcast, are added to `inputs`.
    fn weights(&self, mut scores: Tensor, inputs: &mut Vec<Tensor>) -> Result<Tensor, Fault> {
        let fitted = self.masks.iter().map(|mask| mask.fit(scores.shape));
        let (mut masks, mut causal) = (fitted.collect::<Result<Vec<_>, _>>()?, None);
        if self.causal {
            let start = self.start.unwrap_or((scores.size("k") - scores.size("q")).into());
            let start = start.or_constant(DType::I32)?.signed_index()?.convert(DType::I32);
            let batch = Shape::new(DType::I32, &scores.shape.dims()[..scores.rank() - 3]);
            let start = start.fit(&batch)?;
            inputs.push(start);
            let start =
                start.spread(&(0..batch.rank()).collect::<Vec<_>>(), scores.shape.dims())?;
            let behind = scores.positions(scores.rank() - 2)? + start
                - scores.positions(scores.rank() - 1)?;
            causal = Some(self.window.map_or(behind.ge(0), |size| {
                behind.ge(0) & behind.lt(size.min(i32::MAX as usize))
            }));
        }
        inputs.extend(&masks);
        masks.extend(causal);
        for mask in masks {
            ensure!(
                mask.dtype() == DType::Bool || mask.dtype().is_float(),
                "a mask must be bools or floats, not {}",
                mask.dtype()
            );
            scores = if mask.dtype() == DType::Bool {
                mask.select(scores, f64::NEG_INFINITY)
            } else {
                scores + mask.convert(scores.dtype())
            };
        }
        if let Some(sinks) = self.sinks {
            ensure!(sinks.shape.sizes().eq([scores.dim("h")]), "it takes a sink for each head");
            let sinks = sinks.named(["h"]).convert(scores.dtype());
            let best = scores.max("k").maximum(sinks).maximum(f32::MIN);
            let weights = (scores - best).exp();
            return Ok(weights / (weights.sum("k") + (sinks - best).exp()).maximum(1));
        }
        let blind = scores.max("k").eq(f64::NEG_INFINITY).expand(-1, ("k", scores.size("k")));
        Ok(blind.select(0, scores.softmax("k")))
    }
}
