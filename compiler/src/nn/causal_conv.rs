use zmlc_kernel_abi::Stateful;
use zmlc_runtime::{DType, Shape, shape};

use super::{KvCache, Step, recurrence::Sequences};
use crate::{Module, Tensor, error::ensure, trace::site::op};

/// A decoder's short convolution along its tokens, of each feature on its own. Its state is its latest inputs.
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct CausalConv {
    /// Features by at least two taps, of which the last is for the token itself. An axis of size 1 may lie between, as in PyTorch.
    pub weight: Tensor,
    /// One for each feature.
    pub bias: Option<Tensor>,
    /// Whether SiLU follows; not by default.
    #[module(skip)]
    pub silu: bool,
}

impl CausalConv {
    /// A layer with these weights.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> CausalConv {
        CausalConv { weight, bias, silu: false }
    }

    /// The same weights, with SiLU after them.
    pub fn with_silu(self) -> CausalConv {
        CausalConv { silu: true, ..self }
    }

    fn sizes(&self) -> [usize; 2] {
        [0, -1].map(|axis| self.weight.shape.dim(axis).unwrap_or(0))
    }

    /// That of one [recurrent](KvCache::recurrent) state.
    pub fn state(&self) -> Shape {
        let [width, taps] = self.sizes();
        shape![taps.saturating_sub(1), width; f32]
    }

    /// Convolves `x`, which has a row of features for each token of `step`.
    #[track_caller]
    pub fn forward(&self, x: Tensor, step: &Step, cache: KvCache) -> (Tensor, KvCache) {
        let [width, taps] = self.sizes();
        let weights = op("CausalConv", &[x, self.weight], || {
            ensure!(
                taps > 1 && self.weight.shape.len() == width * taps,
                "the weight must be features by at least two taps"
            );
            ensure!(x.rank() == 2 && x.dim(1) == width, "it takes {width} features for each token");
            let bias = self
                .bias
                .map_or_else(|| Tensor::zeros(shape![width; f32]), |it| it.convert(DType::F32));
            Ok(Tensor::concat(
                [
                    self.weight.convert(DType::F32).reshape([width, taps]).swap_axes(0, 1),
                    bias.reshape([1, width]),
                ],
                0,
            ))
        });
        let layer = Stateful::Conv { width, taps: taps.max(1), silu: self.silu };
        let (y, cache) = step.carry(
            ("CausalConv", layer),
            [x.unnamed().convert(DType::F32), weights],
            cache,
            |sequences, operands, states| self.at_once(sequences, operands, states),
        );
        (y.convert(x.dtype()).reshape(x.shape.dims()), cache)
    }

    /// Each token gathers its inputs from the tokens before it, and from the state of the first sequence that leads to it.
    fn at_once(
        &self,
        sequences: &Sequences,
        [x, weights]: [Tensor; 2],
        states: Tensor,
    ) -> [Tensor; 2] {
        let &Sequences { starts, counts, firsts, from, to, follows, .. } = sequences;
        let (kept, rows, tokens) = (states.dim(1), starts.dim(0), x.dim(0));
        let leaders = follows.select(0, Tensor::arange(rows, DType::I32)).cummax(0);
        let old = starts.eq(0).reshape([rows, 1, 1]).select(0, states.take(0, from));
        let all = Tensor::concat([x, old.reshape([rows * kept, x.dim(1)])], 0);
        // The input that stands so many places before some tokens of these sequences.
        let before = |token: Tensor, sequence: Tensor, back: usize| {
            let (leader, at) = (leaders.take(0, sequence), token - back);
            let past = at - firsts.take(0, leader);
            all.take(0, past.ge(0).select(at, (leader + 1) * kept + past + tokens))
        };
        let token = Tensor::arange(tokens, DType::I32);
        let sequence = Sequences::owner(token, counts);
        let sum = (0..=kept).fold(weights.at(0, -1), |sum, tap| {
            sum + before(token, sequence, kept - tap) * weights.at(0, tap as isize)
        });
        let y = sequence.lt(rows).unsqueeze(1).select(if self.silu { sum.silu() } else { sum }, 0);
        let latest = (0..kept)
            .rev()
            .map(|back| before(firsts + counts - 1, Tensor::arange(rows, DType::I32), back));
        [y, states.put(0, counts.gt(0).select(to, states.dim(0)), Tensor::stack(latest, 1, "_"))]
    }
}
