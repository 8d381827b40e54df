//! Giving each program whose sizes vary its buckets.

use zmlc_runtime::shapes::Escaped;

use super::ArtifactBuilder;
use crate::{Error, Program, Result};

impl ArtifactBuilder {
    /// The most that a size may be which follows the data and has no bound in the program, such as the length of synthesized speech.
    /// The default is 16,384. A call that passes it fails.
    pub fn limit(&mut self, most: usize) -> &mut Self {
        self.limit = Some(most);
        self
    }

    pub(super) fn bound_sizes(&mut self) -> Result<()> {
        for (name, programs) in &mut self.entries {
            let buckets =
                programs.iter().map(|it| it.buckets(self.limit)).collect::<Result<Vec<_>>>()?;
            *programs = buckets.concat();
            let varies = |it: &Program| it.signature().varying().is_some();
            if let Some(declared) =
                self.declared.keys().next().filter(|_| programs.iter().any(varies))
            {
                return Err(Error::Invalid(format!(
                    "entry `{}` has ranges, sizes that follow the data or random operators, so it can have no batch and no padding\n  \
                     help: give `{}` a range, which takes every size by itself",
                    Escaped(name),
                    Escaped(declared)
                )));
            }
        }
        Ok(())
    }
}
