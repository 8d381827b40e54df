//! Views of an artifact's entries, and the choice among their forms.

use std::{fmt, sync::Arc};

use zmlc_kernel_abi::Plan;

use super::{
    Artifact, Dimension,
    dimension::ShapeTable,
    forms::{LEAST_FOR_PTX, forms_for},
    manifest::{BucketRecord, EntryRecord, LoweredRecord, NativeRecord},
};
use crate::{
    Bytes, Error, MemoryNeeds, Mismatch, Platform, PlatformKind, Result, Shape, Signature, Target,
    compile::source::Source,
    derive,
    platform::machine::{Machine, check_kernels},
    plugins,
};

/// One of the ways in which an artifact stores a program, in the order that loading tries them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Form {
    /// Machine code for one plugin build and one kind of device.
    Native,
    /// StableHLO for one platform, which may call zmlc's kernels.
    Lowered,
    /// StableHLO for any platform.
    Portable,
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Native => "native",
            Self::Lowered => "lowered",
            Self::Portable => "portable",
        })
    }
}

/// A named entry point: one program, or several that differ in their input shapes.
///
/// This describes it; a [`LoadedEntry`](super::LoadedEntry) calls it.
#[derive(Debug, Clone, Copy)]
pub struct Entry<'a> {
    pub(super) artifact: &'a Artifact,
    pub(super) index: usize,
}

impl<'a> Entry<'a> {
    pub(super) fn record(self) -> &'a EntryRecord {
        &self.artifact.manifest().entries[self.index]
    }

    pub(super) fn table(self) -> &'a ShapeTable {
        &self.artifact.0.tables[self.index]
    }

    /// Its name.
    pub fn name(self) -> &'a str {
        &self.record().name
    }

    /// Its programs; there is at least one.
    pub fn buckets(self) -> impl ExactSizeIterator<Item = Bucket<'a>> + Clone {
        (0..self.record().buckets.len()).map(move |index| Bucket { entry: self, index })
    }

    /// Its named dimensions. If it has any, all its buckets name their inputs and outputs alike.
    pub fn dimensions(self) -> &'a [Dimension] {
        self.artifact.manifest().dimensions.get(self.name()).map_or(&[], Vec::as_slice)
    }

    /// The bucket whose inputs, in order, have exactly these shapes, or else the smallest whose ranges hold them.
    pub fn bucket_for(self, inputs: &[Shape]) -> Result<Bucket<'a>> {
        if self.has_ranges() {
            return self.ranged(&Vec::from_iter(inputs), 0);
        }
        let all: Vec<usize> = (0..self.buckets().len()).collect();
        let index = self.table().exact(&all, inputs);
        Ok(Bucket { entry: self, index: index.ok_or_else(|| self.misfit(&all, inputs, false))? })
    }
}

/// One program of an [`Entry`].
#[derive(Debug, Clone, Copy)]
pub struct Bucket<'a> {
    pub(super) entry: Entry<'a>,
    pub(super) index: usize,
}

impl<'a> Bucket<'a> {
    pub(super) fn record(self) -> &'a BucketRecord {
        &self.entry.record().buckets[self.index]
    }

    /// What it takes and returns.
    pub fn signature(self) -> &'a Signature {
        &self.record().signature
    }

    /// The [precision](crate::CompileOptions::precision) that it was compiled with.
    pub fn precision(self) -> crate::ProductType {
        self.record().options.product_type()
    }

    /// The devices that it was [compiled for](crate::CompileOptions::meant_for).
    pub fn meant_for(self) -> crate::MeantFor {
        self.record().options.devices()
    }

    /// Its portable form: StableHLO text, or bytecode if that is what it was built from.
    pub fn stablehlo(self) -> Result<Bytes> {
        self.entry.artifact.section(self.record().portable)
    }

    /// Its [lowered](Form::Lowered) form for `platform` as StableHLO text, if it has one that this release can run.
    /// For CUDA, it is the one with zmlc's kernels if there is one.
    pub fn lowered_stablehlo(self, platform: PlatformKind) -> Result<Option<Bytes>> {
        let names = forms_for(platform, LEAST_FOR_PTX);
        let form = names.into_iter().find_map(|name| self.record().lowered_as(name));
        form.map(|form| self.entry.artifact.section(form.section)).transpose()
    }

    /// Whether it has a [lowered](Form::Lowered) form for `platform` that this release can run.
    pub fn has_form_for(self, platform: PlatformKind) -> bool {
        self.record().lowered_as(platform.name()).is_some()
    }

    /// Its native executables.
    pub fn native_code(self) -> impl ExactSizeIterator<Item = NativeCode<'a>> {
        self.record().native.iter().map(NativeCode)
    }

    /// The native code that `platform` would load, or why there is none.
    pub fn native_on(self, platform: &Platform) -> Result<Result<NativeCode<'a>, Mismatch>> {
        Ok(self.record().best_native(self.entry.artifact, &platform.machine()?).map(NativeCode))
    }

    /// Like [`native_on`](Self::native_on), for the least machine of `target` with the plugin that is
    /// installed here, which is not loaded.
    pub fn native_on_target(self, target: &Target) -> Result<Result<NativeCode<'a>, Mismatch>> {
        let kind = target
            .platform()
            .ok_or_else(|| Error::Unsupported(format!("`{target}` does not name a machine")))?;
        let machine =
            target.machine(&plugins::locate(kind)?.id()?, self.signature().device_count());
        Ok(self.record().best_native(self.entry.artifact, &machine).map(NativeCode))
    }
}

impl BucketRecord {
    /// Prefers the code that uses most of the machine, and reports the miss that asks least of it.
    pub(super) fn best_native(
        &self,
        artifact: &Artifact,
        host: &Machine,
    ) -> Result<&NativeRecord, Mismatch> {
        let mut forms: Vec<&NativeRecord> = self.native.iter().collect();
        forms.sort_by_key(|form| {
            (form.needs.platform == host.platform, std::cmp::Reverse(form.needs.features.len()))
        });
        let mut miss = Mismatch {
            needs: "compiling: it was built without native code".into(),
            has: format!("the {} platform", host.platform),
        };
        let is_unfinished = |form: &&NativeRecord| {
            form.needs.platform == host.platform && form.contents.lacks_algorithms()
        };
        if self.on_device.contains(&host.platform) || forms.iter().any(is_unfinished) {
            miss.needs =
                "compiling on the card, where XLA chooses its convolutions' algorithms".into();
            return Err(miss);
        }
        for form in forms {
            match form.needs.check(host).and_then(|()| check_kernels(form.kernels)) {
                Ok(())
                    if self.lacks_plan(self.origin_of(form).unwrap_or_default(), form.kernels) =>
                {
                    miss = Mismatch {
                        needs: "compiling: an older zmlc rewrote it without its derived weights"
                            .into(),
                        has: format!("the {} platform", host.platform),
                    };
                }
                Ok(()) if self.may_hold_untimed_products(artifact, form) => {
                    miss = Mismatch {
                        needs:
                            "compiling: an older zmlc gave its products code that was never timed"
                                .into(),
                        has: format!("the {} platform", host.platform),
                    };
                }
                Ok(()) => return Ok(form),
                Err(mismatch) => miss = mismatch,
            }
        }
        Err(miss)
    }

    /// A GPU's code in which they were not counted is judged by the form that it was made from.
    fn may_hold_untimed_products(&self, artifact: &Artifact, code: &NativeRecord) -> bool {
        if ![PlatformKind::Cuda, PlatformKind::Rocm]
            .iter()
            .any(|it| it.name() == code.needs.platform)
        {
            return false;
        }
        let multiplies = || {
            let lowered = self.origin_of(code).and_then(|name| self.lowered_as(name));
            let form = lowered.map_or(self.portable, |it| it.section);
            // Bytecode holds the names of its ops as text too.
            artifact.section(form).ok().is_none_or(|form| {
                let text = String::from_utf8_lossy(&form);
                ["dot_general", ".dot ", ".dot\"", "convolution"].iter().any(|op| text.contains(op))
            })
        };
        code.contents.untimed_products.map_or_else(multiplies, |count| count > 0)
    }

    /// The StableHLO to compile when there is no native code: the first of the forms with these `names`, or else the portable one.
    pub(super) fn best_source(
        &self,
        artifact: &Artifact,
        platform: &Platform,
        names: &[&str],
    ) -> Result<(Form, Source)> {
        let callable = |form: &&LoweredRecord| {
            form.platform != PlatformKind::Cpu.name()
                || form.kernels == 0
                || platform.kernel_isa().is_some()
        };
        let lowered = names.iter().find_map(|name| self.lowered_as(name)).filter(callable);
        Ok((lowered.map_or(Form::Portable, |_| Form::Lowered), self.source(artifact, lowered)?))
    }

    /// A lowered form of this bucket of `artifact`, or else the portable one, ready to compile.
    pub fn source(&self, artifact: &Artifact, lowered: Option<&LoweredRecord>) -> Result<Source> {
        let code = artifact.section(lowered.map_or(self.portable, |form| form.section))?;
        let plan = lowered.map(|form| self.read_plan(artifact, &form.platform, form.kernels));
        Ok(Source {
            essence: code.clone(),
            code,
            signature: self.signature.clone(),
            options: self.options.clone(),
            kernels: lowered.map_or(0, |form| form.kernels),
            plan: plan.transpose()?.flatten(),
        })
    }

    pub(super) fn read_plan(
        &self,
        artifact: &Artifact,
        platform: &str,
        kernels: u32,
    ) -> Result<Option<Arc<Plan>>> {
        let read =
            |section| derive::read(&artifact.0.container, section, &self.signature).map(Arc::new);
        self.plan(platform, kernels).map(read).transpose()
    }
}

/// One native executable of a [`Bucket`].
#[derive(Debug, Clone, Copy)]
pub struct NativeCode<'a>(&'a NativeRecord);

impl<'a> NativeCode<'a> {
    /// The target, as `--target` spells it.
    pub fn target(self) -> &'a str {
        &self.0.target
    }

    /// The content hash of the plugin that compiled it, which alone can load it.
    pub fn plugin(self) -> &'a str {
        &self.0.needs.plugin
    }

    /// The processor's or the GPU's architecture, or the TPU's model.
    pub fn device(self) -> &'a str {
        &self.0.needs.device
    }

    /// The instruction-set features that it needs.
    pub fn features(self) -> impl ExactSizeIterator<Item = &'a str> {
        self.0.needs.features.iter().map(String::as_str)
    }

    /// Each kind of collective in the optimized program, such as `all-reduce`, and how many there are.
    pub fn collectives(self) -> impl ExactSizeIterator<Item = (&'a str, usize)> {
        self.0.contents.collectives.iter().map(|(name, &count)| (name.as_str(), count))
    }

    /// Likewise, the targets of its custom calls: zmlc's, and XLA's own such as those into cuBLAS.
    pub fn custom_calls(self) -> impl ExactSizeIterator<Item = (&'a str, usize)> {
        self.0.contents.custom_calls.iter().map(|(name, &count)| (name.as_str(), count))
    }

    /// XLA's estimate of the bytes that one call reads and writes, if an accelerator's plugin gave one.
    pub fn bytes_accessed(self) -> Option<u64> {
        self.0.contents.bytes_accessed
    }

    /// The memory that one call needs on each device.
    pub fn memory_needs(self) -> MemoryNeeds {
        self.0.memory
    }
}
