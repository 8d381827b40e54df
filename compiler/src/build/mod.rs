//! Building artifacts.

mod machine_code;

use std::{collections::HashSet, path::Path};

use zmlc_runtime::{
    Array, Artifact, Bytes, Platform, Signature, Target, Weights,
    internal::{
        self, AssetRecord, BucketRecord, EntryRecord, Manifest, NativeRecord, Source, WeightRecord,
        Writer,
    },
    shapes::Escaped,
};

use crate::{Error, Program, Result, module};

/// Provides `Artifact::builder()`. It is a trait because a deployed program has [`Artifact`] without the compiler.
pub trait BuildArtifact {
    /// An empty builder.
    fn builder() -> ArtifactBuilder {
        ArtifactBuilder::default()
    }
}

impl BuildArtifact for Artifact {}

/// Collects programs, weights and assets, and compiles them into one file.
///
/// ```
/// use zmlc_compiler::prelude::*;
///
/// let program = trace_fn(|x| x + 1, shape![; i32])?;
/// let artifact = Artifact::builder().entry("next", &program).target("cpu")?.build()?;
/// let next = artifact.load(&Platform::cpu()?).entry("next")?;
/// assert_eq!(next.call(41)?.item::<i32>()?, 42);
/// # Ok::<(), zmlc_compiler::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct ArtifactBuilder {
    bases: Vec<Artifact>,
    entries: Vec<(String, Vec<Program>)>,
    weights: Vec<Weights>,
    assets: Vec<(String, Bytes)>,
    targets: Vec<Target>,
    platform: Option<Platform>,
}

/// What [`ArtifactBuilder::write`] did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BuildReport {
    /// The file's size in bytes.
    pub size: u64,
    /// The given weights that no entry uses, which were left out.
    pub unused_weights: Vec<String>,
}

impl ArtifactBuilder {
    /// Adds an entry point.
    pub fn entry(&mut self, name: impl Into<String>, program: &Program) -> &mut Self {
        self.buckets(name, [program])
    }

    /// Adds an entry point with several programs that differ in their input shapes.
    pub fn buckets<'a>(
        &mut self,
        name: impl Into<String>,
        programs: impl IntoIterator<Item = &'a Program>,
    ) -> &mut Self {
        self.entries.push((name.into(), programs.into_iter().cloned().collect()));
        self
    }

    /// Stores the weights that the entries use, once each. It may be called for several files.
    /// Without it the artifact holds none, and they are bound after loading.
    pub fn weights(&mut self, weights: &Weights) -> &mut Self {
        self.weights.push(weights.clone());
        self
    }

    /// Stores a named file, such as a tokenizer.
    pub fn asset(&mut self, name: impl Into<String>, content: impl Into<Bytes>) -> &mut Self {
        self.assets.push((name.into(), content.into()));
        self
    }

    /// Adds a [`Target`], by name. With none, the target is `cpu`.
    pub fn target(&mut self, target: impl AsRef<str>) -> Result<&mut Self> {
        let target = target.as_ref().parse()?;
        if !self.targets.contains(&target) {
            self.targets.push(target);
        }
        Ok(self)
    }

    /// Includes all that an existing artifact holds. Its native code for this builder's targets is compiled anew.
    pub fn include(&mut self, artifact: &Artifact) -> &mut Self {
        self.bases.push(artifact.clone());
        self
    }

    /// Compiles with this platform where it suits a target, instead of creating one.
    pub fn platform(&mut self, platform: &Platform) -> &mut Self {
        self.platform = Some(platform.clone());
        self
    }

    /// Compiles and writes the file. An existing one is replaced only on success.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<BuildReport> {
        let Assembly { writer, manifest, .. } = self.assemble()?;
        let size = writer.save(&internal::ARTIFACT, &manifest, path.as_ref())?;
        Ok(BuildReport { size, unused_weights: self.report_unused(&manifest) })
    }

    /// Compiles into memory.
    pub fn build(&self) -> Result<Artifact> {
        let Assembly { writer, manifest, .. } = self.assemble()?;
        self.report_unused(&manifest);
        Ok(Artifact::from_bytes(writer.to_bytes(&internal::ARTIFACT, &manifest)?)?)
    }

    fn assemble(&self) -> Result<Assembly> {
        let targets =
            if self.targets.is_empty() { vec![Target::default()] } else { self.targets.clone() };
        let manifest = Manifest {
            producer: format!("zmlc {}", env!("CARGO_PKG_VERSION")),
            ..Manifest::default()
        };
        let mut assembly = Assembly { writer: Writer::default(), manifest, sources: Vec::new() };
        for base in &self.bases {
            assembly.copy(base, &targets)?;
        }
        for (name, programs) in &self.entries {
            assembly.add_entry(name, programs)?;
        }
        for (name, content) in &self.assets {
            assembly.add_asset(name, content.clone());
        }
        assembly.check_names()?;
        // Before compiling, so that a missing weight is reported at once.
        self.store_weights(&mut assembly)?;
        let mut platform = self.platform.clone();
        for target in &targets {
            assembly.compile(target, &mut platform)?;
        }
        Ok(assembly)
    }

    fn store_weights(&self, assembly: &mut Assembly) -> Result<()> {
        if self.weights.is_empty() && self.bases.iter().all(|base| base.weights().len() == 0) {
            return Ok(());
        }
        let mut stored = HashSet::new();
        for weight in assembly.sources.iter().flat_map(|source| source.signature.weights()) {
            let (name, origin) = (&weight.name, self.find_weight(&weight.name)?);
            let shape = origin.shape(name)?;
            if !shape.same_type(&weight.shape) {
                return Err(origin.misshapen(name, &weight.shape).into());
            }
            if stored.insert(name) {
                let section = assembly
                    .writer
                    .add(format!("weights/{name}"), origin.read(name)?.bytes().clone());
                let (name, encoding) = (name.clone(), internal::PLAIN.to_owned());
                assembly.manifest.weights.push(WeightRecord {
                    name,
                    shape: shape.unnamed(),
                    encoding,
                    section,
                });
            }
        }
        Ok(())
    }

    /// The weights that hold `name`, or the first ones, whose own error will say that they do not.
    fn find_weight(&self, name: &str) -> Result<Weights> {
        let mut holders: Vec<Weights> =
            self.weights.iter().map(Weights::root).filter(|root| root.contains(name)).collect();
        for base in
            self.bases.iter().filter(|base| base.weights().any(|(stored, _)| stored == name))
        {
            holders.push(Weights::from_arrays([(name, base.weight(name)?)]));
        }
        for pair in holders.windows(2) {
            if pair[0].read(name)?.bytes() != pair[1].read(name)?.bytes() {
                let (name, a, b) = (Escaped(name), pair[0].origin(), pair[1].origin());
                return Err(Error::Invalid(format!(
                    "weight `{name}` has different values in {a} and in {b}"
                )));
            }
        }
        let nothing = || Weights::from_arrays(Vec::<(String, Array)>::new());
        Ok(holders
            .pop()
            .or_else(|| self.weights.first().map(Weights::root))
            .unwrap_or_else(nothing))
    }

    fn report_unused(&self, manifest: &Manifest) -> Vec<String> {
        let stored = || manifest.weights.iter().map(|weight| weight.name.as_str());
        let unused: Vec<String> =
            self.weights.iter().flat_map(|weights| module::unused(weights, stored())).collect();
        if !unused.is_empty() {
            const SHOWN: usize = 8;
            let names: Vec<String> =
                unused.iter().take(SHOWN).map(|name| format!("`{}`", Escaped(name))).collect();
            let more = if unused.len() > SHOWN { ", ..." } else { "" };
            tracing::warn!(
                "{} unused weight(s) left out: {}{more}",
                unused.len(),
                names.join(", ")
            );
        }
        unused
    }
}

/// An artifact in the making.
struct Assembly {
    writer: Writer,
    manifest: Manifest,
    /// The portable form of every bucket of every entry, in order.
    sources: Vec<Source>,
}

impl Assembly {
    fn add_entry(&mut self, name: &str, programs: &[Program]) -> Result<()> {
        let mut buckets = Vec::new();
        for (index, program) in programs.iter().enumerate() {
            buckets.push(self.add_bucket(&format!("entries/{name}/{index}"), program.source()?));
        }
        self.manifest.entries.push(EntryRecord { name: name.to_owned(), buckets });
        Ok(())
    }

    fn add_bucket(&mut self, path: &str, source: Source) -> BucketRecord {
        let portable = self.writer.add(format!("{path}/portable"), source.code.clone());
        let (signature, options) = (source.signature.clone(), source.options.clone());
        self.sources.push(source);
        BucketRecord { signature, options, portable, lowered: Vec::new(), native: Vec::new() }
    }

    fn add_asset(&mut self, name: &str, content: Bytes) {
        let section = self.writer.add(format!("assets/{name}"), content);
        self.manifest.assets.push(AssetRecord { name: name.to_owned(), section });
    }

    fn add_target(&mut self, target: &str) {
        if !self.manifest.targets.iter().any(|known| known == target) {
            self.manifest.targets.push(target.to_owned());
        }
    }

    /// Copies everything but weights, and native code for `replaced`.
    fn copy(&mut self, base: &Artifact, replaced: &[Target]) -> Result<()> {
        for entry in &base.manifest().entries {
            let mut buckets = Vec::new();
            for (index, old) in entry.buckets.iter().enumerate() {
                let path = format!("entries/{}/{index}", entry.name);
                let mut new = self.add_bucket(&path, old.source(base.section(old.portable)?));
                for form in &old.lowered {
                    let section = self.writer.add(
                        format!("{path}/lowered/{}", form.platform),
                        base.section(form.section)?,
                    );
                    new.lowered.push(internal::LoweredRecord { section, ..form.clone() });
                }
                for form in old
                    .native
                    .iter()
                    .filter(|form| replaced.iter().all(|target| target.as_ref() != form.target))
                {
                    let section = self
                        .writer
                        .add(format!("{path}/native/{}", form.target), base.section(form.section)?);
                    new.native.push(NativeRecord { section, ..form.clone() });
                }
                buckets.push(new);
            }
            self.manifest.entries.push(EntryRecord { name: entry.name.clone(), buckets });
        }
        base.targets().for_each(|target| self.add_target(target));
        for (name, _) in base.assets() {
            self.add_asset(name, base.asset(name)?);
        }
        Ok(())
    }

    fn check_names(&self) -> Result<()> {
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
            } else if distinct.len() < buckets.len() {
                return invalid("entry", name, "has two buckets with the same input shapes");
            }
        }
        Ok(())
    }

    fn compile(&mut self, target: &Target, platform: &mut Option<Platform>) -> Result<()> {
        self.add_target(target.as_ref());
        let Some(kind) = target.platform() else { return Ok(()) };
        let platform = match platform.take().filter(|platform| platform.kind() == kind) {
            Some(suitable) => platform.insert(suitable),
            None => platform
                .insert(Platform::new(&zmlc_runtime::PlatformOptions::default().kind(kind))?),
        };
        let mut sources = self.sources.iter();
        for entry in &mut self.manifest.entries {
            for ((index, bucket), source) in entry.buckets.iter_mut().enumerate().zip(&mut sources)
            {
                tracing::info!("compiling `{}` for {target}", Escaped(&entry.name));
                let (code, mut needs, memory) = internal::compile_native(platform, source, target)?;
                machine_code::add_features(&code, &mut needs, &entry.name, target);
                let section = self
                    .writer
                    .add(format!("entries/{}/{index}/native/{target}", entry.name), code.into());
                bucket.native.push(NativeRecord {
                    target: target.to_string(),
                    needs,
                    kernels: 0,
                    memory,
                    section,
                });
            }
        }
        Ok(())
    }
}
