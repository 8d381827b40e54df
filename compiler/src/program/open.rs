//! Programs whose sizes vary, which are compiled for buckets.

use super::{Program, forms::Body};
use crate::{
    Result,
    sizes::{self, Bounds},
};
use zmlc_runtime::{Size, Weights};

impl Program {
    /// The most that a size may be which follows the data and has no bound in the program. See [`ArtifactBuilder::limit`](crate::ArtifactBuilder::limit), which overrides it.
    pub fn with_limit(self, most: usize) -> Program {
        Program { limit: most, ..self }
    }

    fn bounded(&self, bounds: &Bounds) -> Result<Program> {
        let (graph, signature) = sizes::bound(self.graph(), &self.signature, bounds)?;
        Ok(Program {
            options: self.options.clone(),
            ranges: self.ranges.clone(),
            ..Program::traced(graph.into(), signature)
        })
    }

    /// The programs that an artifact holds for it, smallest first: itself, unless it is open.
    pub(crate) fn buckets(&self, limit: Option<usize>) -> Result<Vec<Program>> {
        let Body::Open(graph) = &self.body else { return Ok(vec![self.clone()]) };
        let mut ladder = sizes::ladder(graph, &self.signature, limit.unwrap_or(self.limit))?;
        let whole = ladder.pop().map(|it| self.bounded(&it)).transpose()?;
        // The model may take none of a smaller bucket's sizes.
        Ok(ladder.iter().filter_map(|it| self.bounded(it).ok()).chain(whole).collect())
    }

    /// Itself, or if it is open, a program for the sizes of these examples. Where they have more rows than it takes, it gets its most.
    pub(crate) fn for_examples(&self, examples: &Weights, limit: Option<usize>) -> Result<Program> {
        let Body::Open(graph) = &self.body else { return Ok(self.clone()) };
        let Some(mut bounds) =
            sizes::ladder(graph, &self.signature, limit.unwrap_or(self.limit))?.pop()
        else {
            return Ok(self.clone());
        };
        let only = examples.iter().next().filter(|_| examples.len() == 1).map(|it| it.1);
        for input in self.signature.inputs() {
            let given = examples
                .shape(&input.name)
                .ok()
                .or(only)
                .into_iter()
                .flat_map(|it| it.sizes().rev());
            for (symbol, size) in input.shape.extents().rev().map(Size::symbol).zip(given) {
                let range = symbol.and_then(|it| bounds.ranges.get_mut(it.name));
                range.into_iter().for_each(|range| *range = [size.clamp(range[0], range[1]); 2]);
            }
        }
        self.bounded(&bounds)
    }

    /// The one of those that holds all its sizes, if it is open.
    pub(super) fn whole(&self) -> Result<Option<Program>> {
        let Body::Open(graph) = &self.body else { return Ok(None) };
        sizes::ladder(graph, &self.signature, self.limit)?
            .pop()
            .map(|it| self.bounded(&it))
            .transpose()
    }
}
