//! Telling apart weights that come from several files, where names alone cannot.

use std::collections::HashSet;

use zmlc_shape::Escaped;
use zmlc_weights::internal::WeightId;

use crate::{Error, Parameter, Result};

/// The tensor that a weight was when its program was traced.
#[derive(Debug, Clone)]
pub struct WeightSource {
    /// Its name in its file. The parameter has a number after it if another file's has that name too.
    pub name: String,
    /// Its identity in this process.
    pub id: WeightId,
    /// The axis along which its module would have it sharded.
    pub split: Option<usize>,
}

/// A source is not stored with a signature, and so makes no difference between two.
#[derive(Debug, Clone, Default)]
pub(super) struct Traced(pub Option<WeightSource>);

impl PartialEq for Traced {
    fn eq(&self, _: &Traced) -> bool {
        true
    }
}

impl Eq for Traced {}

/// The files that some weights were traced with.
///
/// Weights of one file are bound by name, so any other values can take their place. Those of
/// several are each looked for in their own file first.
#[derive(Debug)]
pub struct WeightFiles(HashSet<u64>);

impl WeightFiles {
    /// Those of these parameters.
    pub fn of<'a>(weights: impl Iterator<Item = &'a Parameter>) -> WeightFiles {
        WeightFiles(weights.filter_map(|it| Some(it.source()?.id.file)).collect())
    }

    /// The tensor to look for before any that only has the name of `weight`.
    pub fn own<'a>(&self, weight: &'a Parameter) -> Option<&'a WeightSource> {
        weight.source().filter(|source| self.0.len() > 1 || source.name != weight.name)
    }

    /// For a weight whose [own](Self::own) tensor was not given. `named` is what has its name, if
    /// anything does, with its identity if that is known. Another of the files cannot stand in.
    pub fn check_stand_in(
        &self,
        weight: &Parameter,
        named: Option<Option<WeightId>>,
    ) -> Result<()> {
        let Some(source) = self.own(weight) else { return Ok(()) };
        let is_another = |id: WeightId| id.file != source.id.file && self.0.contains(&id.file);
        if !named.map_or(source.name != weight.name, |id| id.is_some_and(is_another)) {
            return Ok(());
        }
        let hint = format!(
            "the model was loaded from several files, and the one that has this `{}` was not given\n  \
             help: call the builder's `weights` with each file, or `merge` the uploads of all",
            Escaped(&source.name)
        );
        Err(Error::NotFound { kind: "weight", name: weight.name.clone(), hint })
    }
}
