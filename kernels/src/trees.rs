//! Sums over ensembles of decision trees.
//!
//! A step of a walk waits for two loads and has no branch, so several walks take their steps in turn.

use zmlc_kernel_abi::TreesCall;

use crate::{Cpu, Misfit, Out, fits, volume};

/// The walks that are under way at once.
const WALKS: usize = 8;

/// The rows of a task, which all go through some trees while those are in the cache.
const ROWS: usize = 32;

/// What a step costs, in multiplications.
const STEP: usize = 64;

/// The operands of a [`TreesCall`].
#[allow(missing_docs)]
pub struct Trees<'a> {
    pub call: TreesCall,
    pub trees: &'a [[i32; 2]],
    pub links: &'a [[i32; 2]],
    pub thresholds: &'a [f32],
    pub values: &'a [f32],
}

impl Trees<'_> {
    /// Adds what some trees give a row, of which the first has this number. An index past its table is moved to its end.
    #[inline(always)]
    fn add(&self, (first, trees): (usize, &[[i32; 2]]), row: &[f32], sums: &mut [f32]) {
        let (Some(last), Some(last_feature)) =
            (self.links.len().checked_sub(1), row.len().checked_sub(1))
        else {
            return;
        };
        let thresholds = &self.thresholds[..=last];
        let mut nodes: [usize; WALKS] =
            std::array::from_fn(|at| trees[at.min(trees.len() - 1)][0] as usize);
        for _ in 0..trees.iter().map(|it| it[1]).max().unwrap_or(0) {
            for node in &mut nodes {
                let at = (*node).min(last);
                let [child, feature] = self.links[at].map(|it| it as u32 as usize);
                let value = row[(feature >> 1).min(last_feature)];
                *node = child
                    + (usize::from(value > thresholds[at]) | usize::from(value.is_nan()) & feature);
            }
        }
        let TreesCall { width, period, .. } = self.call;
        let mut turn = if period == 1 { 0 } else { first % period };
        for node in &nodes[..trees.len()] {
            let values = &self.values[(*node).min(last) * width..][..width];
            match values {
                [only] => sums[turn] += only,
                _ => sums[turn * width..]
                    .iter_mut()
                    .zip(values)
                    .for_each(|(sum, value)| *sum += value),
            }
            turn = if turn + 1 == period { 0 } else { turn + 1 };
        }
    }
}

impl Cpu {
    /// Each row's sums are taken in the order of the trees.
    pub fn sum_trees<'a>(
        &self,
        trees: &Trees<'_>,
        rows: &[f32],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (TreesCall { features, width, period }, out) = (trees.call, out.into().zeroed());
        let (nodes, outputs) = (trees.links.len(), volume([width, period]));
        fits(
            trees.thresholds.len() == nodes
                && trees.values.len() == volume([nodes, width])
                && outputs > 0,
            "list of nodes",
        )?;
        fits(features > 0 && volume([rows.len() / features, outputs]) == out.len(), "output")?;
        let steps: usize = trees.trees.iter().map(|it| it[1].max(1) as usize).sum();
        let count = rows.len() / features;
        let each = ROWS.min(count.div_ceil(self.pool.threads())).max(1);
        self.pool.for_chunks(out, each * outputs, volume([count, steps, STEP]), |index, out| {
            for some in (0..).step_by(WALKS).zip(trees.trees.chunks(WALKS)) {
                let rows = rows[index * each * features..].chunks_exact(features);
                rows.zip(out.chunks_exact_mut(outputs))
                    .for_each(|(row, sums)| trees.add(some, row, sums));
            }
        });
        Ok(())
    }
}
