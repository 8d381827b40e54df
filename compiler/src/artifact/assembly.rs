//! Filling in an artifact's manifest and sections.

use std::collections::{BTreeMap, HashSet};

use zmlc_kernel_abi::{Argument, Plan};
use zmlc_runtime::{
    Artifact, Bytes, MeantFor, Platform, PlatformKind, PlatformOptions, Signature, Target,
    internal::{
        self, AssetRecord, BucketRecord, Compiled, EntryRecord, LoweredRecord, Manifest,
        NativeRecord, PTX_FORM, Source, Writer,
    },
    shapes::Escaped,
};

use super::confine;
use crate::{
    Error, Program, Result,
    gpu::cuda::trial::{self, Variants},
    program::forms::GPU_FORMS,
};

/// An artifact in the making.
#[derive(Default)]
pub(super) struct Assembly {
    pub writer: Writer,
    pub manifest: Manifest,
    /// Those of every bucket of every entry, in order.
    pub sources: Vec<Sources>,
    /// Those of the manifest's trials.
    pub trials: Vec<Sources>,
    /// The kernels of the entries that were added, for which there is no trial yet.
    pub untried: Variants,
}

/// The StableHLO forms of one bucket.
pub(super) struct Sources {
    pub portable: Source,
    /// The form that is lowered for the CPU, if there is one that this release can serve.
    cpu: Option<Source>,
    /// Those for GPUs, by their names.
    gpu: BTreeMap<&'static str, Source>,
}

impl Assembly {
    pub fn add_entry(&mut self, name: &str, programs: &[Program], kernels: bool) -> Result<()> {
        let mut buckets = Vec::new();
        for (index, program) in programs.iter().enumerate() {
            let cpu = if kernels && program.options().devices() != MeantFor::Accelerators {
                program.cpu_source()?
            } else {
                None
            };
            let on_gpus = kernels && program.options().devices() != MeantFor::CpuKernels;
            let gpu = gpu_forms(|name| if on_gpus { program.gpu_source(name) } else { Ok(None) })?;
            if on_gpus {
                self.untried.extend(program.variants()?);
            }
            let (path, sources) = (
                format!("entries/{name}/{index}"),
                Sources { portable: program.source()?, cpu, gpu },
            );
            let (mut bucket, mut sections) =
                (self.add_portable(&path, &sources.portable), BTreeMap::new());
            let cpu = sources.cpu.iter().map(|it| (PlatformKind::Cpu.name(), it));
            for (name, source) in cpu.chain(sources.gpu.iter().map(|(&name, it)| (name, it))) {
                let kernels = source.version();
                if kernels >= Plan::VERSION {
                    let section =
                        self.writer.add(format!("{path}/plan/{name}"), encoded_plan(source));
                    bucket.plans.insert(name.into(), section);
                }
                // Two platforms may have one form.
                let add = || self.writer.add(format!("{path}/lowered/{name}"), source.code.clone());
                let section = *sections.entry(source.code.as_ptr()).or_insert_with(add);
                bucket.lowered.push(LoweredRecord { platform: name.into(), kernels, section });
            }
            self.sources.push(sources);
            buckets.push(bucket);
        }
        self.manifest.entries.push(EntryRecord { name: name.to_owned(), buckets });
        Ok(())
    }

    /// For the kernels of all the entries that were added.
    pub fn add_trial(&mut self) -> Result<()> {
        if let Some(portable) = trial::source(&std::mem::take(&mut self.untried))? {
            let record = self.add_portable(&format!("trials/{}", self.trials.len()), &portable);
            self.manifest.trials.push(record);
            self.trials.push(Sources { portable, cpu: None, gpu: BTreeMap::new() });
        }
        Ok(())
    }

    /// Gives a record with only that form.
    fn add_portable(&mut self, path: &str, source: &Source) -> BucketRecord {
        let Source { code, signature, options, .. } = source.clone();
        let portable = self.writer.add(format!("{path}/portable"), code);
        let (lowered, native, plans, on_device) = Default::default();
        BucketRecord { signature, options, portable, lowered, native, plans, on_device }
    }

    pub fn add_asset(&mut self, name: &str, content: Bytes) {
        let section = self.writer.add(format!("assets/{name}"), content);
        self.manifest.assets.push(AssetRecord { name: name.to_owned(), section });
    }

    fn add_target(&mut self, target: &str) {
        if !self.manifest.targets.iter().any(|known| known == target) {
            self.manifest.targets.push(target.to_owned());
        }
    }

    /// Copies everything but weights, and native code for `replaced`.
    pub fn copy(&mut self, base: &Artifact, replaced: &[Target]) -> Result<()> {
        for entry in &base.manifest().entries {
            let mut buckets = Vec::new();
            for (index, old) in entry.buckets.iter().enumerate() {
                let path = format!("entries/{}/{index}", entry.name);
                let (new, sources) = self.copy_bucket(base, (&path, old), replaced)?;
                self.sources.push(sources);
                buckets.push(new);
            }
            self.manifest.entries.push(EntryRecord { name: entry.name.clone(), buckets });
        }
        for old in &base.manifest().trials {
            let (new, sources) =
                self.copy_bucket(base, (&format!("trials/{}", self.trials.len()), old), replaced)?;
            self.manifest.trials.push(new);
            self.trials.push(sources);
        }
        self.manifest.dimensions.extend(base.manifest().dimensions.clone());
        base.targets().for_each(|target| self.add_target(target));
        for (name, _) in base.assets() {
            self.add_asset(name, base.asset(name)?);
        }
        Ok(())
    }

    fn copy_bucket(
        &mut self,
        base: &Artifact,
        (path, old): (&str, &BucketRecord),
        replaced: &[Target],
    ) -> Result<(BucketRecord, Sources)> {
        let lowered = |name| -> Result<_> {
            Ok(old.lowered_as(name).map(|it| old.source(base, Some(it))).transpose()?)
        };
        let (cpu, gpu) = (lowered(PlatformKind::Cpu.name())?, gpu_forms(lowered)?);
        let sources = Sources { portable: old.source(base, None)?, cpu, gpu };
        let mut new = self.add_portable(path, &sources.portable);
        new.on_device = old.on_device.clone();
        let mut copy = |kind: &str, name: &str, section| {
            let content = base.section(section);
            content.map(|content| self.writer.add(format!("{path}/{kind}/{name}"), content))
        };
        for (platform, &section) in &old.plans {
            new.plans.insert(platform.clone(), copy("plan", platform, section)?);
        }
        for form in &old.lowered {
            let section = copy("lowered", &form.platform, form.section)?;
            new.lowered.push(LoweredRecord { section, ..form.clone() });
        }
        for form in old
            .native
            .iter()
            .filter(|form| replaced.iter().all(|target| target.as_ref() != form.target))
        {
            if form.contents.lacks_algorithms() {
                new.on_device.insert(form.needs.platform.clone());
                continue;
            }
            let section = copy("native", &form.target, form.section)?;
            new.native.push(NativeRecord { section, ..form.clone() });
        }
        Ok((new, sources))
    }

    pub fn check_names(&self) -> Result<()> {
        let invalid = |what: &str, name: &str, problem: &str| {
            Err(Error::Invalid(format!("{what} `{}` {problem}", Escaped(name))))
        };
        let Manifest { entries, assets, .. } = &self.manifest;
        if entries.is_empty() {
            return Err(Error::Invalid("an artifact needs at least one entry".into()));
        }
        let mut seen = HashSet::new();
        let names = entries
            .iter()
            .map(|entry| ("entry", &entry.name))
            .chain(assets.iter().map(|asset| ("asset", &asset.name)));
        for (what, name) in names {
            if !seen.insert((what, name)) {
                return invalid(what, name, "is added twice");
            }
        }
        for EntryRecord { name, buckets } in entries {
            let inputs = |signature: &Signature| {
                signature.inputs().map(|input| input.shape.unnamed()).collect::<Vec<_>>()
            };
            let distinct: HashSet<_> =
                buckets.iter().map(|bucket| inputs(&bucket.signature)).collect();
            if buckets.is_empty() {
                return invalid("entry", name, "has no program");
            } else if distinct.len() < buckets.len()
                && buckets
                    .iter()
                    .all(|it| it.signature.varying().is_none_or(|it| it.limit.is_none()))
            {
                return invalid("entry", name, "has two buckets with the same input shapes");
            }
        }
        Ok(())
    }

    /// Refuses, before anything is compiled, what `target` is known not to take.
    pub fn check_target(&self, target: &Target) -> Result<()> {
        let mut signatures = self.sources.iter().map(|forms| &forms.portable.signature);
        Ok(signatures.try_for_each(|signature| internal::check_for(target, signature))?)
    }

    /// `cpu` is used for the CPU's targets if it suits them, and else replaced.
    pub fn compile(
        &mut self,
        target: &Target,
        cpu: &mut Option<Platform>,
        wrapper: Option<confine::Wrapper>,
    ) -> Result<()> {
        self.add_target(target.as_ref());
        let Some(kind) = target.platform() else { return Ok(()) };
        let devices = self
            .sources
            .iter()
            .map(|forms| forms.portable.signature.device_count())
            .max()
            .unwrap_or(1);
        let suits =
            |platform: &Platform| platform.kind() == kind && platform.devices().len() >= devices;
        if kind == PlatformKind::Cpu && !cpu.as_ref().is_some_and(suits) {
            *cpu =
                Some(Platform::new(&PlatformOptions::default().kind(kind).cpu_devices(devices))?);
        }
        let mut sources = self.sources.iter();
        for entry in &mut self.manifest.entries {
            let kernels = cpu.as_ref().is_some_and(|it| it.kernel_isa().is_some());
            let all = entry.buckets.iter_mut().enumerate().zip(&mut sources);
            let wanted = Vec::from_iter(
                all.filter(|it| it.1.portable.options.devices().includes(kind, kernels)),
            );
            let (count, name) = (wanted.len(), Escaped(&entry.name));
            for (((index, bucket), forms), number) in wanted.into_iter().zip(1..) {
                let part =
                    if count > 1 { format!(" ({number} of {count})") } else { String::new() };
                tracing::info!("compiling `{name}`{part} for {target}");
                let ((compiled, beyond), kernels) = match cpu
                    .as_ref()
                    .filter(|_| kind == PlatformKind::Cpu)
                {
                    Some(cpu) => {
                        let callable =
                            |source: &&Source| source.version() == 0 || cpu.kernel_isa().is_some();
                        let source = forms.cpu.as_ref().filter(callable).unwrap_or(&forms.portable);
                        (confine::compile(cpu, source, target, wrapper)?, source.version())
                    }
                    None => {
                        let names = internal::forms_for_target(target);
                        let lowered = names.into_iter().find_map(|name| forms.gpu.get(name));
                        let source = lowered.unwrap_or(&forms.portable);
                        ((internal::cross_compile(target, source)?, Vec::new()), source.version())
                    }
                };
                if compiled.contents.lacks_algorithms() {
                    tracing::warn!(
                        "`{name}`{part} gets no code for {target}, and will be compiled on the card, because only there can XLA choose algorithms for its convolutions"
                    );
                    bucket.on_device.insert(kind.name().into());
                    continue;
                }
                if compiled.contents.untimed_products.is_some_and(|count| count > 0) {
                    tracing::warn!(
                        "`{name}`{part} gets no code for {target}, and will be compiled on the card, because only there can XLA time the products that it gave to Triton"
                    );
                    continue;
                }
                if !beyond.is_empty() {
                    let beyond = beyond.join(", ");
                    tracing::warn!(
                        "XLA used {beyond} in `{name}`, which {target} does not promise; a machine that lacks it will compile it again"
                    );
                }
                let Compiled { code, needs, mut memory, contents, .. } = compiled;
                let plan = forms
                    .cpu
                    .as_ref()
                    .and_then(|it| it.plan.as_ref())
                    .filter(|_| kernels > 0 && kind == PlatformKind::Cpu);
                memory.temporaries += plan.map_or(0, |plan| plan.workspace as u64);
                let path = format!("entries/{}/{index}/native/{target}", entry.name);
                let (target, section) = (target.to_string(), self.writer.add(path, code.into()));
                bucket.native.push(NativeRecord {
                    target,
                    needs,
                    kernels,
                    memory,
                    contents,
                    section,
                });
            }
        }
        let trials = self.manifest.trials.iter_mut().zip(&self.trials).enumerate();
        for (index, (trial, forms)) in
            trials.filter(|_| internal::forms_for_target(target).contains(&PTX_FORM))
        {
            tracing::info!("compiling the trial of the kernels for {target}");
            let Compiled { code, needs, memory, contents, .. } =
                internal::cross_compile(target, &forms.portable)?;
            let section = self.writer.add(format!("trials/{index}/native/{target}"), code.into());
            trial.native.push(NativeRecord {
                target: target.to_string(),
                needs,
                kernels: 0,
                memory,
                contents,
                section,
            });
        }
        Ok(())
    }
}

fn gpu_forms(
    form: impl Fn(&'static str) -> Result<Option<Source>>,
) -> Result<BTreeMap<&'static str, Source>> {
    let named = GPU_FORMS.map(|(name, _)| form(name).map(|it| Some((name, it?))).transpose());
    named.into_iter().flatten().collect()
}

/// A source without a plan gets the one that passes every parameter as it is.
fn encoded_plan(source: &Source) -> Bytes {
    let arguments = (0..source.signature.parameters().len()).map(Argument::Parameter);
    let plain = || Plan { arguments: arguments.collect(), ..Plan::default() }.encode();
    source.plan.as_deref().map_or_else(plain, Plan::encode).into()
}
