//! Building artifacts.

mod assembly;
mod machine_code;

use std::{collections::HashSet, path::Path};

use zmlc_runtime::{
    Array, Artifact, Bytes, Platform, Target, Weights,
    internal::{self, Manifest, WeightRecord, Writer},
    shapes::Escaped,
};

use self::assembly::Assembly;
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
