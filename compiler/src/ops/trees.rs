//! Sums over ensembles of decision trees.

use std::collections::VecDeque;

use zmlc_kernel_abi::TreesCall;
use zmlc_runtime::{Array, DType, shape};

use crate::{
    Tensor,
    error::{Fault, ensure},
    ir::Composite,
    trace::site::op,
    while_loop,
};

/// Trees, in the form that their kernel reads. A node's two children are neighbours, and a leaf leads to itself.
#[derive(Debug, Clone, Default)]
pub struct Forest {
    /// Each tree's first node, and the most steps to a leaf.
    trees: Vec<[i32; 2]>,
    /// For each node, its first child and twice its feature, with 1 added if NaN leads to the second child.
    links: Vec<[i32; 2]>,
    /// A feature above this leads to the second child.
    thresholds: Vec<f64>,
    /// For each node, the caller's number for it.
    pub origins: Vec<usize>,
    features: usize,
}

impl Forest {
    /// Adds a tree. For a node that is no leaf, `split` gives its feature, its threshold, whether NaN counts as above that, and its children.
    /// It fails if the trees have more than `most` nodes in all.
    pub fn add(
        &mut self,
        root: usize,
        most: usize,
        mut split: impl FnMut(usize) -> Option<(usize, f64, bool, [usize; 2])>,
    ) -> Option<()> {
        let (first, mut deepest, mut pending) = (self.links.len(), 0, VecDeque::from([(root, 0)]));
        while let Some((node, depth)) = pending.pop_front() {
            let (own, child) = (self.links.len(), self.links.len() + pending.len() + 1);
            (child <= most.min(1 << 30)).then_some(())?;
            let (link, threshold) = match split(node) {
                Some((feature, threshold, nan, children)) => {
                    pending.extend(children.map(|it| (it, depth + 1)));
                    self.features = self.features.max(feature + 1);
                    ([child, 2 * feature.min(1 << 29) + usize::from(nan)], threshold)
                }
                None => ([own, 0], f64::INFINITY),
            };
            self.links.push(link.map(|it| it as i32));
            self.thresholds.push(threshold);
            self.origins.push(node);
            deepest = depth;
        }
        self.trees.push([first as i32, deepest]);
        Some(())
    }

    /// The number of each node's tree.
    pub fn trees_by_node(&self) -> impl Iterator<Item = usize> {
        (0..self.links.len())
            .map(|node| self.trees.partition_point(|it| it[0] as usize <= node) - 1)
    }

    /// Its trees, its links and its thresholds, for rows of this dtype. A threshold that f32 cannot hold is rounded down, which changes no comparison.
    pub fn arrays(&self, dtype: DType) -> zmlc_runtime::Result<[Array; 3]> {
        let below =
            |it: f64| if f64::from(it as f32) > it { (it as f32).next_down() } else { it as f32 };
        let thresholds = self
            .thresholds
            .iter()
            .map(|&it| if dtype == DType::F32 { below(it).into() } else { it });
        let [trees, links] = [&self.trees, &self.links]
            .map(|it| Array::new(shape![it.len(), 2; i32], it.as_flattened()));
        Ok([trees?, links?, Array::from_scalars(shape![self.links.len(); dtype], thresholds)?])
    }

    /// For each row and tree, the node at which it ends. `tables` hold the [`arrays`](Self::arrays).
    #[track_caller]
    pub fn leaves(&self, rows: Tensor, tables: [Tensor; 3]) -> Tensor {
        op("trees", &[rows], || self.walk(rows, tables))
    }

    fn walk(&self, rows: Tensor, [trees, links, thresholds]: [Tensor; 3]) -> Result<Tensor, Fault> {
        ensure!(
            rows.rank() == 2 && rows.dim(1) >= self.features.max(1),
            "its trees take rows of {} features",
            self.features.max(1)
        );
        let step = |(depth, nodes): (Tensor, Tensor)| {
            let (link, threshold) = (links.take(0, nodes), thresholds.take(0, nodes));
            let feature = rows.take_along(1, link.at(2, 1) >> 1);
            let is_second = feature.gt(threshold) | (feature.is_nan() & (link.at(2, 1) & 1).eq(1));
            (depth + 1, link.at(2, 0) + is_second.convert(DType::I32))
        };
        let (deepest, roots) = (
            self.trees.iter().map(|it| it[1]).max().unwrap_or(0),
            trees.at(1, 0).expand(0, rows.size(0)),
        );
        Ok(while_loop((Tensor::new(0), roots), |(depth, _)| depth.lt(deepest), step).1)
    }

    /// For each row, the sum of `values` over the nodes at which it ends. With a `period`, tree `t` adds its one value to
    /// output `t % period`, as boosted classifiers have it.
    #[track_caller]
    pub fn sums(&self, rows: Tensor, tables: [Tensor; 3], values: Tensor, period: usize) -> Tensor {
        op("trees", &[rows], || {
            let (width, turns) = (values.dim(1), self.trees.len() / period);
            let each = values.take(0, self.walk(rows, tables)?).reshape([
                rows.size(0),
                turns.into(),
                (period * width).into(),
            ]);
            match [rows, values].iter().all(|it| it.dtype() == DType::F32) {
                true => each.sum(1).stands_for(
                    Composite::Trees(TreesCall { features: rows.dim(1), width, period }),
                    &[rows, tables[0], tables[1], tables[2], values],
                ),
                false => Ok(each.sum(1)),
            }
        })
    }
}
