//! Storing weights of several files that have the same names.

use std::collections::BTreeMap;

use zmlc_runtime::{Weights, weights::internal::WeightId};

use super::ArtifactBuilder;
use crate::{Result, trace::weights::numbered};

impl ArtifactBuilder {
    /// The given weights, without a prefix, in which `name` is this very tensor.
    pub(super) fn holder(&self, name: &str, id: WeightId) -> Option<Weights> {
        self.weights.iter().map(Weights::root).find(|root| root.id(name) == Some(id))
    }

    /// Numbers the weights that share a name and not a value, alike in all the entries.
    pub(super) fn number_namesakes(&mut self) -> Result<()> {
        // For each name, its tensors, and whether one program has several of them.
        let mut names: BTreeMap<&str, (Vec<WeightId>, bool)> = BTreeMap::new();
        let programs = self.entries.iter().flat_map(|(_, programs)| programs);
        for weight in programs.flat_map(|program| program.signature().weights()) {
            let Some(source) = weight.source() else { continue };
            let (ids, is_numbered) = names.entry(&source.name).or_default();
            ids.extend((!ids.contains(&source.id)).then_some(source.id));
            *is_numbered |= source.name != weight.name;
        }
        let mut renamed = BTreeMap::new();
        for (name, (ids, is_numbered)) in names.into_iter().filter(|(_, (ids, _))| ids.len() > 1) {
            let given = Vec::from_iter(ids.iter().filter_map(|&id| self.holder(name, id)));
            // Without their files, the weights keep the names by which they are bound later.
            if !given.is_empty() && (is_numbered || differ(name, &given)?) {
                renamed.insert(name.to_owned(), ids);
            }
        }
        for program in self.entries.iter_mut().flat_map(|(_, programs)| programs) {
            program.rename_weights(|source| {
                let index = renamed.get(&source.name)?.iter().position(|&id| id == source.id)?;
                Some(numbered(&source.name, index))
            })?;
        }
        Ok(())
    }
}

fn differ(name: &str, files: &[Weights]) -> Result<bool> {
    for pair in files.windows(2) {
        if pair[0].read_stored(name)? != pair[1].read_stored(name)? {
            return Ok(true);
        }
    }
    Ok(false)
}
