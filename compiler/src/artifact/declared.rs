//! Testing an artifact's declarations before anything is compiled for them.

use zmlc_runtime::{
    Params, Platform, PlatformKind,
    artifact::{Declaration, Dimension},
    custom::CustomOp,
    internal::{EntryRecord, WeightFiles, ffi::Bindings},
    shapes::Escaped,
};

use super::{
    ArtifactBuilder,
    assembly::{Assembly, Sources},
};
use crate::{
    Error, Program, Result,
    claims::{Claim, Retrace, Runner},
};

/// What the tests need besides the programs.
#[derive(Debug, Clone, Default)]
pub(super) struct Probing {
    pub ops: Bindings,
    /// Each with the name of its entry.
    retraces: Vec<(String, Retrace)>,
    is_done: bool,
}

// The builder only holds these, so a panic cannot leave them half changed.
impl std::panic::UnwindSafe for Probing {}
impl std::panic::RefUnwindSafe for Probing {}

impl ArtifactBuilder {
    /// Binds a custom op for the probes that test [`pad`](Self::pad) and [`batch`](Self::batch). It is
    /// needed if a declared dimension passes through the op, and is not stored.
    pub fn bind_op(&mut self, op: impl CustomOp) -> &mut Self {
        self.probing.ops.insert(op);
        self
    }

    /// Lets the probes of an imported entry use sizes that have no bucket.
    #[doc(hidden)]
    pub fn retrace(&mut self, entry: impl Into<String>, retrace: Retrace) -> &mut Self {
        self.probing.retraces.push((entry.into(), retrace));
        self
    }

    /// Fails if a declaration does not hold. Gives another builder if some programs had to be replaced.
    pub(super) fn test_declarations(&self, assembly: &Assembly) -> Result<Option<ArtifactBuilder>> {
        if self.declared.is_empty() || self.probing.is_done {
            return Ok(None);
        }
        let weights = assembly.sources.iter().flat_map(|forms| forms.portable.signature.weights());
        let files = WeightFiles::of(weights.clone());
        let stored = |name: &str| {
            let weight = weights.clone().find(|it| it.name == name)?;
            Some(self.find_weight(weight, &self.given(weight, &files).ok()?).ok()?.2)
        };
        let platform = self.platform.clone().filter(|it| it.kind() == PlatformKind::Cpu);
        let mut runner =
            Runner { platform, ops: &self.probing.ops, stored: &stored, params: Params::default() };
        let (mut mended, mut first) = (None, 0);
        for EntryRecord { name, buckets } in &assembly.manifest.entries {
            let sources = &assembly.sources[first..first + buckets.len()];
            first += buckets.len();
            let dimensions = assembly.manifest.dimensions.get(name).map_or(&[][..], Vec::as_slice);
            let mut claimed = Vec::from_iter(dimensions.iter().filter(|it| self.declares(it)));
            // A batch is last, since a loop over its rows would hide the other dimensions.
            claimed.sort_by_key(|it| it.declared == Declaration::Batch);
            let own = self.entries.iter().position(|entry| entry.0 == *name);
            let mut programs = match own {
                _ if claimed.is_empty() => continue,
                Some(at) => self.entries[at].1.clone(),
                None => {
                    let cpu = runner.platform.clone().map_or_else(Platform::cpu, Ok)?;
                    let read = |it: &Sources| Program::stored(&it.portable, &cpu);
                    sources.iter().map(read).collect::<Result<_>>()?
                }
            };
            let retrace = self.probing.retraces.iter().find(|it| it.0 == *name).map(|it| &it.1);
            for dimension in claimed {
                let claim = Claim { entry: name, dimension, dimensions, retrace };
                let Some(replaced) = claim.test(&programs, &mut runner)? else { continue };
                let at = own.ok_or_else(|| {
                    Error::Invalid(format!(
                        "entry `{}`: all rows of `{}` would be quantized by one range\n  help: declare the batch when compiling the model's source",
                        Escaped(name),
                        Escaped(&dimension.name)
                    ))
                })?;
                programs = replaced;
                let builder = mended.get_or_insert_with(|| self.clone());
                (builder.entries[at].1, builder.probing.is_done) = (programs.clone(), true);
            }
        }
        Ok(mended)
    }

    /// Whether this builder declares it, and not only an artifact that it includes.
    fn declares(&self, dimension: &Dimension) -> bool {
        let mut positions = dimension.inputs.iter().map(|(input, axis)| format!("{input}:{axis}"));
        self.declared.contains_key(&dimension.name)
            || positions.any(|name| self.declared.contains_key(&name))
    }
}
