//! What a decoder's recurrent layers have in common.

use zmlc_kernel_abi::{Stateful, StatefulCall};
use zmlc_runtime::DType;

use super::{KvCache, Step, step::Paging};
use crate::{
    Tensor,
    error::{Fault, ensure, refuse},
    ir::Composite,
    scan,
    trace::site::{as_user, op},
};

impl Step {
    /// Runs a recurrent layer: `next` makes a state and an output of the state so far and one token's `inputs`.
    ///
    /// The inputs and the output have the axis `s`, which `next` does not see. A text's first state is zeros.
    /// The cache must be [recurrent](KvCache::recurrent), and for a paged step have a [table](KvCache::with_table).
    #[track_caller]
    pub fn recur<const N: usize>(
        &self,
        inputs: [Tensor; N],
        cache: KvCache,
        next: impl FnOnce(Tensor, [Tensor; N]) -> (Tensor, Tensor),
    ) -> (Tensor, KvCache) {
        let (positions, mut states) = (self.positions().unnamed(), cache.keys);
        let output = op("Step::recur", &[&inputs[..], &[cache.keys]].concat(), || {
            ensure!(
                cache.values.is_none(),
                "the cache has keys and values, and no recurrent state"
            );
            let [from, to, real] = match (self.paging, cache.table) {
                (None, _) => {
                    let only = Tensor::zeros(positions.shape.clone());
                    [only, only, (positions - self.starts).le(self.lasts)]
                }
                (Some(Paging { real, sequence, .. }), Some(slots)) => {
                    let [old, new] = [0, 1].map(|at| slots.unnamed().at(1, at).take(0, sequence));
                    [
                        positions.eq(self.starts.unnamed().take(0, sequence)).select(old, new),
                        new,
                        real,
                    ]
                }
                _ => refuse!("in a paged step, the cache needs a table of slots"),
            };
            ensure!(N > 0, "it needs an input");
            let mut rows = inputs;
            for row in &mut rows {
                *row = row.move_axis(row.shape.axis("s")?, 0);
            }
            let items = ([from, to, real, positions.eq(0)], rows);
            let outputs;
            (states, outputs) =
                scan(states, &items, 0, |all, &([from, to, real, is_first], row)| {
                    let at = |slot: Tensor| all.dynamic_slice(0, slot, 1).squeeze(0);
                    let (state, output) = as_user(|| next(is_first.select(0, at(from)), row));
                    let kept =
                        real.select(state.convert(all.dtype()), at(to)).unnamed().unsqueeze(0);
                    (all.dynamic_update(kept, [(0, to)]), output)
                });
            let dims = rows[0].shape.dims()[..1].iter().chain(&outputs.shape.dims()[1..]).cloned();
            outputs.reshape(Vec::from_iter(dims)).stands_for(Composite::Recurrence, &rows)
        });
        (output, KvCache { keys: states, ..cache })
    }

    /// Runs a layer that has a kernel. Its `operands` are f32, and `plain` makes its result and the new states of those and the old states.
    #[track_caller]
    pub(super) fn carry<const N: usize>(
        &self,
        (name, layer): (&'static str, Stateful),
        operands: [Tensor; N],
        cache: KvCache,
        plain: impl FnOnce(&Sequences, [Tensor; N], Tensor) -> [Tensor; 2],
    ) -> (Tensor, KvCache) {
        let mut states = cache.keys;
        let output = op(name, &[&operands[..], &[cache.keys]].concat(), || {
            let (sequences, tokens) = (Sequences::of(self, &cache)?, self.positions().dim(0));
            let sizes = match layer {
                Stateful::Conv { width, taps, .. } => vec![taps - 1, width],
                Stateful::Delta { heads, widths, .. } => vec![heads[1], widths[0], widths[1]],
            };
            ensure!(
                states.dtype() == DType::F32
                    && states.shape.sizes().skip(1).eq(sizes.iter().copied()),
                "a state must be f32{sizes:?}"
            );
            ensure!(operands[0].dim(0) == tokens, "the step has {tokens} tokens");
            let [output, new] = plain(&sequences, operands, states.unnamed());
            let Sequences { starts, counts, slots, .. } = sequences;
            let inputs = [&operands[..], &[starts, counts, slots, states]].concat();
            let output =
                output.stands_for(Composite::Stateful(StatefulCall { tokens, layer }), &inputs)?;
            states =
                new.relabelled(states.shape.clone()).stands_for(Composite::States, &[output])?;
            Ok(output)
        });
        (output, KvCache { keys: states, ..cache })
    }
}

/// A step's sequences, as a recurrent layer sees them. Each field has an item for each.
pub(super) struct Sequences {
    pub starts: Tensor,
    pub counts: Tensor,
    slots: Tensor,
    /// Its first token.
    pub firsts: Tensor,
    /// The slot to read, and the one to write.
    pub from: Tensor,
    pub to: Tensor,
    /// Whether it goes on from the state that the one before it writes.
    pub follows: Tensor,
}

impl Sequences {
    fn of(step: &Step, cache: &KvCache) -> Result<Sequences, Fault> {
        ensure!(cache.values.is_none(), "the cache has keys and values, and no recurrent state");
        let [starts, counts, slots] = match (step.paging, cache.table) {
            (None, _) => [
                step.starts.reshape([1]),
                (step.lasts + 1).convert(DType::I32).reshape([1]),
                Tensor::new([[0, 0]]),
            ],
            (Some(paging), Some(slots)) => [step.starts, paging.counts, slots].map(Tensor::unnamed),
            _ => refuse!("in a paged step, the cache needs a table of slots"),
        };
        let [from, to] = [0, 1].map(|at| slots.at(1, at));
        let follows = from.eq(counts.gt(0).select(to, -1).pad(0, 1, -1, -1)) & starts.gt(0);
        Ok(Sequences {
            starts,
            counts,
            slots,
            firsts: counts.cumsum(0) - counts,
            from,
            to,
            follows,
        })
    }

    /// For each of `places`, the sequence that has it, given how many each has. Past them all, it is their number.
    pub fn owner(places: Tensor, counts: Tensor) -> Tensor {
        places.unsqueeze(-1).ge(counts.cumsum(0)).convert(DType::I32).sum(-1)
    }
}
