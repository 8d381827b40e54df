//! Attention as a loop over blocks of keys, so that its scores take room in proportion to its queries.

use zmlc_runtime::{DType, shape};

use super::{
    ragged::{Tiles, passed},
    replace::Replacement,
};
use crate::{
    Tensor,
    ir::{Composite, Node, Op, Precision},
    nn::Step,
    ops::Dot,
    passes::fusing::analysis::Analysis,
    while_loop,
};

/// About as many scores, or gathered features, as one turn has.
const ROOM: usize = 1 << 23;
/// The most keys in a turn. Each turn costs a GPU a word with its host, and the last is computed whole.
const LONGEST: usize = 1024;

/// What all attention does to the products of its queries and keys.
#[derive(Clone, Copy)]
pub(super) struct Scoring {
    pub scale: f32,
    pub cap: Option<f32>,
    /// One for each head.
    pub sinks: Option<Tensor>,
}

impl Scoring {
    pub fn of(scale: u32, cap: Option<u32>) -> Scoring {
        Scoring { scale: f32::from_bits(scale), cap: cap.map(f32::from_bits), sinks: None }
    }
}

/// A cache's array as the floats that it holds.
pub(super) fn floats(stored: Tensor, dtype: DType) -> Tensor {
    if stored.dtype() == dtype { stored } else { stored.bitcast(dtype) }
}

/// Whether f32 attention may round its products as a card does. A mark does not say which precision they had.
pub(super) fn may_round(analysis: &Analysis<'_>) -> bool {
    !analysis
        .block
        .any(&|node| matches!(&node.op, Op::Dot(dot) if dot.precision != Precision::Default))
}

pub(super) fn find(analysis: &Analysis<'_>, node: &Node) -> Option<Replacement> {
    match node.composite()? {
        (&Composite::Step { layout, cache, scoring: how }, inputs) => {
            Replacement::new(inputs.into(), move |given| {
                let sinks = given.last().copied().filter(|_| how.has_sinks);
                let (scoring, window) = (
                    Scoring { sinks, ..Scoring::of(how.scale, how.cap) },
                    how.window.min(1 << 29) as usize,
                );
                let narrow = if cache.bits() < 16 { DType::BF16 } else { cache };
                let (queries, cache) =
                    (given[0].convert(narrow), [1, 2].map(|at| (given[at], cache)));
                if let Some(page) = layout.page {
                    let step = Step::paged(layout.tokens, given[3], given[4], given[5], page);
                    return scoring.paged(
                        queries,
                        cache,
                        (&step, given[5], page),
                        (window, how.is_mutual),
                    );
                }
                let queries = queries.swap_axes(0, 1).unsqueeze(0);
                let cache = cache.map(|(it, dtype)| (it.unsqueeze(0), dtype));
                scoring
                    .plain(queries, cache, Some((given[3].reshape([1]), window)), &[])
                    .swap_axes(1, 2)
            })
        }
        (&Composite::Attention { scale, cap, window, heads_inside }, given) => {
            let ([queries, keys], masks) =
                ([0, 1].map(|at| analysis.sizes(given[at])), 3 + usize::from(window.is_some()));
            let (batch, span) = (queries.len() - 3, keys[keys.len() - 2]);
            let rows = queries[..batch + 2].iter().product();
            (block_len(rows) < span && rows * span > ROOM && may_round(analysis)).then_some(())?;
            // XLA would write a mask out in full before the loop, so it loses the axes along which it repeats.
            let strides =
                Vec::from_iter(given[masks..].iter().map(|&it| analysis.view(it, false).strides));
            Replacement::new(given.into(), move |given| {
                let merged = |it: Tensor| {
                    let sizes = Vec::from_iter(it.shape().sizes());
                    it.reshape([&[sizes[..batch].iter().product()], &sizes[batch..]].concat())
                };
                let masks = given[masks..].iter().zip(strides).map(|(&mask, strides)| {
                    let is_repeated = |&axis: &usize| {
                        strides[if axis < batch { 0..batch } else { axis..axis + 1 }]
                            .iter()
                            .all(|&it| it == 0)
                    };
                    merged(
                        (0..mask.rank())
                            .filter(is_repeated)
                            .fold(mask, |mask, axis| mask.slice(axis, ..1)),
                    )
                });
                let causal =
                    window.map(|window| (given[3].flatten(), window.min(1 << 29) as usize));
                let cache = [1, 2].map(|at| (merged(given[at]), given[at].dtype()));
                let mixed = Scoring::of(scale, cap).plain(
                    merged(given[0]),
                    cache,
                    causal,
                    &Vec::from_iter(masks),
                );
                if heads_inside { mixed.swap_axes(1, 2) } else { mixed }
            })
        }
        _ => None,
    }
}

/// The keys in a turn, if each takes so many elements.
fn block_len(elements: usize) -> usize {
    (ROOM / elements).next_power_of_two().clamp(64, LONGEST)
}

/// Keys or values, and the dtype whose bits they hold.
type Stored = (Tensor, DType);

impl Scoring {
    /// Of `[batch, heads, positions, features]`. `causal` has each row's start, and the window.
    fn plain(
        self,
        queries: Tensor,
        cache: [Stored; 2],
        causal: Option<(Tensor, usize)>,
        masks: &[Tensor],
    ) -> Tensor {
        let ([batch, heads, tokens], [shared, span]) =
            ([0, 1, 2].map(|at| queries.dim(at)), [1, 2].map(|at| cache[0].0.dim(at)));
        let len = block_len(batch * heads * tokens).min(span);
        let (first, end) =
            causal.map_or((Tensor::new(0), Tensor::new(span as i32)), |(starts, window)| {
                ((starts.min(0) - (window - 1)).maximum(0), (starts.max(0) + tokens).minimum(span))
            });
        let queries = queries.reshape([batch, shared, heads / shared * tokens, queries.dim(3)]);
        let turns = (len < span).then(|| (end - first + (len - 1)) / len);
        let sinks = self.sinks.map(|it| {
            it.repeat_interleave(0, tokens).reshape([1, shared, heads / shared * tokens, 1])
        });
        let mixed = Scoring { sinks, ..self }.in_turns(queries, cache[1].0.dim(3), turns, |turn| {
            let from = first + turn * len;
            let start = from.minimum(span - len);
            let [keys, values] =
                cache.map(|(all, dtype)| floats(all.dynamic_slice(2, start, len), dtype));
            let mask = move |scores: Tensor| {
                let (key, mut each) = (
                    Tensor::arange(len, DType::I32) + start,
                    scores.reshape([batch, heads, tokens, len]),
                );
                for &mask in masks {
                    let mask =
                        if mask.dim(3) == 1 { mask } else { mask.dynamic_slice(3, start, len) };
                    each = match mask.dtype() {
                        DType::Bool => mask.select(each, f64::NEG_INFINITY),
                        _ => each + mask.convert(DType::F32),
                    };
                }
                let visible = causal.into_iter().fold(key.ge(from), |visible, (starts, window)| {
                    let behind = starts.reshape([batch, 1, 1, 1])
                        + Tensor::arange(tokens, DType::I32).unsqueeze(1)
                        - key;
                    visible & behind.ge(0) & behind.lt(window)
                });
                visible.select(each, f64::NEG_INFINITY).reshape(scores.shape().dims())
            };
            ([keys, values], mask)
        });
        mixed.reshape([batch, heads, tokens, mixed.dim(3)])
    }

    /// Of `[tokens, heads, features]`, in tiles that each lie within a sequence, and gather its pages.
    fn paged(
        self,
        queries: Tensor,
        cache: [Stored; 2],
        (step, table, page): (&Step, Tensor, usize),
        (window, is_mutual): (usize, bool),
    ) -> Tensor {
        let ([tokens, heads, width], shared) =
            ([0, 1, 2].map(|at| queries.dim(at)), cache[0].0.dim(0));
        let size = (tokens / table.dim(0)).next_power_of_two().min(128);
        let ((tiles, offsets), reach) = (Tiles::of_step(step, [1, size]), table.dim(1) * page);
        let (count, group) = (offsets.dim(0), heads / shared);
        let pages =
            block_len(count * (shared * width).max(heads * size)).div_ceil(page).min(table.dim(1));
        let (len, own) =
            (pages * page, tiles.first.unsqueeze(1) + Tensor::arange(size, DType::I32));
        let first = ((tiles.first + offsets - (window - 1)).maximum(0) / page).unsqueeze(1);
        let [starts, counts] = step.sequences();
        let end = if is_mutual {
            offsets.gt(-(1 << 28)).select((starts + counts).take(0, tiles.group), 0)
        } else {
            tiles.end + offsets
        };
        let end = tiles.first.lt(tiles.end).select(end, 0).clamp(0, reach).unsqueeze(1);
        let turns = (len < reach).then(|| (end - first * page + (len - 1)).max([0, 1]) / len);

        let queries =
            queries.take(0, own).reshape([count, size, shared, group, width]).move_axis(2, 0);
        let queries = queries.reshape([shared, count, size * group, width]);
        let sinks = self.sinks.map(|it| it.reshape([shared, 1, group, 1]).repeat(2, size));
        let mixed = Scoring { sinks, ..self }.in_turns(queries, cache[1].0.dim(2), turns, |turn| {
            let numbers = first + turn * pages + Tensor::arange(pages, DType::I32);
            let numbers = table.flatten().take(
                0,
                tiles.group.unsqueeze(1) * table.dim(1) + numbers.minimum(table.dim(1) - 1),
            );
            let key = (first + turn * pages) * page + Tensor::arange(len, DType::I32);
            let [keys, values] = cache.map(|(all, dtype)| {
                let by_page = all.reshape([shared, all.dim(1) / page, page, all.dim(2)]);
                floats(by_page.take(1, numbers).reshape([shared, count, len, all.dim(2)]), dtype)
                    .convert(queries.dtype())
            });
            let behind = (own + offsets.unsqueeze(1)).unsqueeze(2) - key.unsqueeze(1);
            let visible =
                ((behind.ge(0) | is_mutual) & behind.lt(window) & key.lt(end).unsqueeze(1))
                    .unsqueeze(2);
            let mask = move |scores: Tensor| {
                let each = scores.reshape([shared, count, size, group, len]);
                visible.select(each, f64::NEG_INFINITY).reshape(scores.shape().dims())
            };
            // A page's unused end may hold what another text left there.
            ([keys, key.lt(end).unsqueeze(2).select(values, 0)], mask)
        });
        let token = Tensor::arange(tokens, DType::I32);
        let tile = passed(token, tiles.end);
        let rows = mixed.reshape([shared, count * size, group * mixed.dim(3)]);
        rows.take(1, tile * size + token - tiles.first.take(0, tile)).swap_axes(0, 1)
    }

    /// All have two batch axes, and any sinks broadcast to the rows. `block` gives a turn's keys and values, and what masks its scores. Without `turns`, there is one.
    fn in_turns<M: FnOnce(Tensor) -> Tensor>(
        self,
        queries: Tensor,
        width: usize,
        turns: Option<Tensor>,
        block: impl Fn(Tensor) -> ([Tensor; 2], M),
    ) -> Tensor {
        let dot = |axis: usize| {
            Dot::new().batch(0, 0).batch(1, 1).contract(3, axis).accumulate(DType::F32)
        };
        let next = |[turn, best, weight, sums]: [Tensor; 4]| {
            let (cache, mask) = block(turn);
            let [keys, values] = cache.map(|it| it.convert(queries.dtype()));
            let scores = queries.dot_general(keys, dot(3)) * self.scale;
            let scores = mask(self.cap.into_iter().fold(scores, |it, cap| (it / cap).tanh() * cap));
            let new = best.maximum(scores.max(3).unsqueeze(3));
            let (factor, weights) = ((best - new).exp(), (scores - new).exp());
            let mixed = weights.convert(values.dtype()).dot_general(values, dot(2));
            [turn + 1, new, weight * factor + weights.sum(3).unsqueeze(3), sums * factor + mixed]
        };
        let [outer, inner, rows] = [0, 1, 2].map(|at| queries.dim(at));
        let zeros = |width: usize| Tensor::zeros(shape![outer, inner, rows, width; f32]);
        let [best, weight] = self.sinks.map_or([zeros(1) + f32::MIN, zeros(1)], |it| {
            [zeros(1) + it.maximum(f32::MIN), zeros(1) + 1]
        });
        let start = [Tensor::new(0), best, weight, zeros(width)];
        let [_, _, weight, sums] = match turns {
            Some(turns) => while_loop(start, |state| state[0].lt(turns), next),
            None => next(start),
        };
        // A query that sees a key has a weight of at least 1, and any other gives zeros.
        sums / weight.maximum(1)
    }
}
