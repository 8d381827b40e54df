use zmlc_kernel_abi::{DELTA_EPS, Stateful};
use zmlc_runtime::{DType, Shape, shape};

use super::{KvCache, Step, recurrence::Sequences};
use crate::{Tensor, einsum, error::ensure, ops::Triangle, trace::site::op, while_loop};

/// The most tokens that the plain form takes at once.
const CHUNK: usize = 64;

/// The gated delta rule: linear attention in which each head's state is a matrix from keys to values.
///
/// At each token the state decays, and then its answer for the token's key moves toward the token's value. The result is its
/// answer for the query. Keys are brought to unit length, and queries to that over the root of their number of features.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GatedDelta {
    heads: [usize; 2],
    widths: [usize; 2],
    tiled: bool,
}

impl GatedDelta {
    /// With so many heads, and features in each, for the keys and for the values. Each head of the keys serves a run of the others.
    pub fn new(heads: [usize; 2], features: [usize; 2]) -> GatedDelta {
        GatedDelta { heads, widths: features, tiled: false }
    }

    /// Has the heads of the values take those of the keys in turn instead, as GGUF files order them.
    pub fn tiled(self, tiled: bool) -> GatedDelta {
        GatedDelta { tiled, ..self }
    }

    /// That of one [recurrent](KvCache::recurrent) state.
    pub fn state(&self) -> Shape {
        shape![self.heads[1], self.widths[0], self.widths[1]; f32]
    }

    /// `rows` has each token's queries, keys and values side by side. `decays` are logarithms, and `strengths` lie from 0 to 1, each for
    /// every token and head of the values. The result is `f32[s, h, hd]`.
    #[track_caller]
    pub fn forward(
        &self,
        [rows, decays, strengths]: [Tensor; 3],
        step: &Step,
        cache: KvCache,
    ) -> (Tensor, KvCache) {
        let &GatedDelta { heads, widths, tiled } = self;
        let rows = op("GatedDelta", &[rows, decays, strengths], || {
            ensure!(
                heads[0] > 0 && heads[1].is_multiple_of(heads[0]),
                "{} heads of values cannot share {} of keys",
                heads[1],
                heads[0]
            );
            let width = 2 * heads[0] * widths[0] + heads[1] * widths[1];
            ensure!(
                rows.rank() == 2 && rows.dim(1) == width,
                "it takes {width} features for each token"
            );
            ensure!(
                [decays, strengths].iter().all(|it| it.shape.sizes().eq([rows.dim(0), heads[1]])),
                "it takes a decay and a strength for each token and head"
            );
            Ok(rows)
        });
        let operands = [rows, decays, strengths].map(|it| it.unnamed().convert(DType::F32));
        let layer = ("GatedDelta", Stateful::Delta { heads, widths, tiled });
        let (y, cache) = step.carry(layer, operands, cache, |sequences, operands, states| {
            self.plain(sequences, operands, states)
        });
        (y.named(["s", "h", "hd"]), cache)
    }

    /// Sequences of one token go together, and then a loop takes the others a chunk at a time.
    fn plain(
        &self,
        sequences: &Sequences,
        [rows, decays, strengths]: [Tensor; 3],
        mut states: Tensor,
    ) -> [Tensor; 2] {
        let (&GatedDelta { heads, widths, tiled }, tokens) = (self, rows.dim(0));
        let [q, k, v] =
            rows.split(1, [heads[0] * widths[0], heads[0] * widths[0], heads[1] * widths[1]]);
        let [q, k] = [(q, widths[0]), (k, 1)].map(|(it, len)| {
            let it = it.reshape([tokens, heads[0], widths[0]]);
            let unit = it * (((it * it).sum(2) + DELTA_EPS) * len).rsqrt().unsqueeze(2);
            if tiled {
                unit.repeat(1, heads[1] / heads[0])
            } else {
                unit.repeat_interleave(1, heads[1] / heads[0])
            }
        });
        let all = [
            q,
            k,
            v.reshape([tokens, heads[1], widths[1]]),
            decays.unsqueeze(2),
            strengths.unsqueeze(2),
        ];
        let (&Sequences { starts, mut counts, firsts, from, to, follows, .. }, mut out) =
            (sequences, Tensor::zeros(all[2].shape.clone()));
        if tokens == 1 || starts.dim(0) > 1 {
            let is_lone = counts.eq(1) & !follows;
            let old =
                starts.eq(0).reshape([starts.dim(0), 1, 1, 1]).select(0, states.take(0, from));
            let [y, new] = one_token(all.map(|it| it.take(0, firsts)), old);
            (out, states) = (
                out.put(0, is_lone.select(firsts, tokens), y),
                states.put(0, is_lone.select(to, states.dim(0)), new),
            );
            counts = is_lone.select(0, counts);
        }
        if tokens == 1 {
            return [out, states];
        }
        let len = CHUNK.min(tokens);
        let (chunks, padded) =
            ((counts + (len - 1)) / len, |it: Tensor| it.pad(0, 0, len as isize - 1, 0));
        let (all, before, total) = (all.map(padded), chunks.cumsum(0) - chunks, chunks.sum(0));
        let next = |[turn, out, states]: [Tensor; 3]| {
            let sequence = Sequences::owner(turn, chunks);
            let [start, count, first, from, to, before] =
                [starts, counts, firsts, from, to, before].map(|it| it.picked(sequence));
            let done = (turn - before) * len;
            let is_real = (Tensor::arange(len, DType::I32) + done).lt(count).reshape([len, 1, 1]);
            let old = (start + done).eq(0).select(0, states.picked(done.eq(0).select(from, to)));
            let [y, new] = chunk(
                all.map(|it| {
                    is_real.select(it.dynamic_slice(0, first + done, len), 0).swap_axes(0, 1)
                }),
                old,
            );
            let y = is_real.select(y.swap_axes(0, 1), out.dynamic_slice(0, first + done, len));
            [
                turn + 1,
                out.dynamic_update(y, [(0, first + done)]),
                states.dynamic_update(new.unsqueeze(0), [(0, to)]),
            ]
        };
        let [_, out, states] =
            while_loop([Tensor::new(0), padded(out), states], |state| state[0].lt(total), next);
        [out.slice(0, ..tokens), states]
    }
}

/// The results and the new states, where all have the axes `[sequence, head, ...]`.
fn one_token([q, k, v, decays, strengths]: [Tensor; 5], states: Tensor) -> [Tensor; 2] {
    let states = states * decays.exp().unsqueeze(3);
    let change = (v - (states * k.unsqueeze(3)).sum(2)) * strengths;
    let states = states + k.unsqueeze(3) * change.unsqueeze(2);
    [(states * q.unsqueeze(3)).sum(2), states]
}

/// Likewise for `[head, token, ...]` of one sequence. The changes that its tokens make depend on each other through a triangular system.
fn chunk([q, k, v, decays, strengths]: [Tensor; 5], state: Tensor) -> [Tensor; 2] {
    let (since, token) = (decays.cumsum(1), Tensor::arange(q.dim(1), DType::I32));
    let between =
        token.unsqueeze(1).ge(token).select(since - since.swap_axes(1, 2), f32::NEG_INFINITY).exp();
    let overlaps = |rows: Tensor| einsum("hik,hjk->hij", [rows, k]).unnamed() * between;
    let answers = |rows: Tensor| rows.matmul(state) * since.exp();
    let changes = (overlaps(k) * strengths)
        .triangular_solve((v - answers(k)) * strengths, &Triangle::lower().unit_diagonal());
    let last = since.slice(1, -1..);
    [
        answers(q) + overlaps(q).matmul(changes),
        state * last.exp() + (k * (last - since).exp()).swap_axes(1, 2).matmul(changes),
    ]
}
