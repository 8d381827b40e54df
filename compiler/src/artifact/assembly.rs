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
use crate::{Error, Program, Result, program::forms::GPU_FORMS};

/// An artifact in the making.
pub(super) struct Assembly {
    pub writer: Writer,
    pub manifest: Manifest,
    /// Those of every bucket of every entry, in order.
    pub sources: Vec<Sources>,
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
            let path = format!("entries/{name}/{index}");
            let sources =
                Sources { portable: program.source()?, cpu: cpu.clone(), gpu: gpu.clone() };
            let mut bucket = self.add_bucket(&path, sources);
            if let Some(source) = cpu {
                let (platform, kernels) = (PlatformKind::Cpu.name().to_owned(), source.version());
                if kernels >= Plan::VERSION {
                    let section =
                        self.writer.add(format!("{path}/plan/{platform}"), encoded_plan(&source));
                    bucket.plans.insert(platform.clone(), section);
                }
                let section = self.writer.add(format!("{path}/lowered/{platform}"), source.code);
                bucket.lowered.push(LoweredRecord { platform, kernels, section });
            }
            let mut sections = BTreeMap::new();
            for (name, source) in gpu {
                let file = if name == PTX_FORM { name } else { "gpu" };
                let add = || self.writer.add(format!("{path}/lowered/{file}"), source.code);
                let section = *sections.entry(file).or_insert_with(add);
                bucket.lowered.push(LoweredRecord { platform: name.into(), kernels: 0, section });
            }
            buckets.push(bucket);
        }
        self.manifest.entries.push(EntryRecord { name: name.to_owned(), buckets });
        Ok(())
    }

    /// Gives a record with only the portable form.
    fn add_bucket(&mut self, path: &str, sources: Sources) -> BucketRecord {
        let Source { code, signature, options, .. } = sources.portable.clone();
        let portable = self.writer.add(format!("{path}/portable"), code);
        self.sources.push(sources);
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
                let lowered = |name| -> Result<_> {
                    Ok(old.lowered_as(name).map(|it| old.source(base, Some(it))).transpose()?)
                };
                let (cpu, gpu) = (lowered(PlatformKind::Cpu.name())?, gpu_forms(lowered)?);
                let mut new =
                    self.add_bucket(&path, Sources { portable: old.source(base, None)?, cpu, gpu });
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
                buckets.push(new);
            }
            self.manifest.entries.push(EntryRecord { name: entry.name.clone(), buckets });
        }
        self.manifest.dimensions.extend(base.manifest().dimensions.clone());
        base.targets().for_each(|target| self.add_target(target));
        for (name, _) in base.assets() {
            self.add_asset(name, base.asset(name)?);
        }
        Ok(())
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
                        ((internal::cross_compile(target, source)?, Vec::new()), 0)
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
                let plan =
                    forms.cpu.as_ref().and_then(|it| it.plan.as_ref()).filter(|_| kernels > 0);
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
        Ok(())
    }
}

fn gpu_forms(
    form: impl Fn(&'static str) -> Result<Option<Source>>,
) -> Result<BTreeMap<&'static str, Source>> {
    let named = GPU_FORMS.map(|name| form(name).map(|it| Some((name, it?))).transpose());
    named.into_iter().flatten().collect()
}

/// A source without a plan gets the one that passes every parameter as it is.
fn encoded_plan(source: &Source) -> Bytes {
    let arguments = (0..source.signature.parameters().len()).map(Argument::Parameter);
    let plain = || Plan { arguments: arguments.collect(), ..Plan::default() }.encode();
    source.plan.as_deref().map_or_else(plain, Plan::encode).into()
}
