//! Building artifacts.

mod assembly;
mod calibration;
mod confine;
mod declared;
mod dimensions;
mod ensemble;
mod machine_code;
mod ranges;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::Path,
};

use zmlc_runtime::{
    Array, Artifact, Bytes, MeantFor, Parameter, Platform, PlatformKind, ProductType, Shape,
    Target, Weights,
    artifact::{Declaration, Dimension},
    internal::{self, Manifest, WeightFiles, WeightRecord},
    shapes::{Escaped, Quantization},
    weights::internal::nearest,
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
    /// Each with the name of its entry.
    dimensions: Vec<(String, Dimension)>,
    declared: BTreeMap<String, Declaration>,
    fixed: Vec<Weights>,
    weights: Vec<Weights>,
    assets: Vec<(String, Bytes)>,
    targets: Vec<Target>,
    platform: Option<Platform>,
    no_kernels: bool,
    limit: Option<usize>,
    precision: Option<ProductType>,
    examples: Vec<Weights>,
    probing: declared::Probing,
    around_recompiling: Option<confine::Wrapper>,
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

    /// Names a dimension of an entry: the inputs and outputs that have it, each as a name and an axis.
    ///
    /// A named axis is a dimension without this, and so is `INPUT:AXIS`. An output's axis that has
    /// the dimension's size in every bucket need not be listed, if there are several sizes.
    pub fn dimension(
        &mut self,
        entry: impl Into<String>,
        name: impl Into<String>,
        inputs: &[(&str, usize)],
        outputs: &[(&str, usize)],
    ) -> &mut Self {
        let [inputs, outputs] = [inputs, outputs]
            .map(|places| places.iter().map(|&(array, axis)| (array.to_owned(), axis)).collect());
        self.dimensions.push((entry.into(), Dimension::new(name.into(), inputs, outputs)));
        self
    }

    /// Declares, for every entry that has this dimension, that zeros at its end change no other
    /// position. A [call](zmlc_runtime::LoadedEntry::call) then pads it to the next bucket.
    ///
    /// The name is that of an axis or a [dimension](Self::dimension), or is `INPUT:AXIS`. Building
    /// fails if no entry has it, or if an output's size depends on it without being equal to it. It also
    /// tests the claim, on the CPU where the graph does not settle it, and fails naming a node that breaks it.
    pub fn pad(&mut self, dimension: impl Into<String>) -> &mut Self {
        self.declared.entry(dimension.into()).or_insert(Declaration::Pad);
        self
    }

    /// Like [`pad`](Self::pad), and declares its rows independent, so that a call that passes the
    /// largest bucket is split. Every output and every donated input must have it, once.
    pub fn batch(&mut self, dimension: impl Into<String>) -> &mut Self {
        self.declared.insert(dimension.into(), Declaration::Batch);
        self
    }

    /// Replaces the inputs that have the names of these arrays with constants, in every entry that is
    /// not [included](Self::include). An imported StableHLO module takes them as stored weights.
    pub fn fix(&mut self, arrays: &Weights) -> &mut Self {
        self.fixed.push(arrays.clone());
        self
    }

    /// Stores the weights that the entries use, once each. Call it for each file that the models were
    /// loaded from; two may have the same names. Without it the artifact holds none, and an entry
    /// that takes some loads only with [`LoadOptions::weights`](zmlc_runtime::LoadOptions::weights).
    pub fn weights(&mut self, weights: &Weights) -> &mut Self {
        self.weights.push(weights.clone());
        self
    }

    /// Stores a named file, such as a tokenizer.
    pub fn asset(&mut self, name: impl Into<String>, content: impl Into<Bytes>) -> &mut Self {
        self.assets.push((name.into(), content.into()));
        self
    }

    /// Adds a [`Target`], by name. With none, the target is `cpu`. An accelerator's plugin must be
    /// installed by the time of building; its device is not needed.
    pub fn target(&mut self, target: impl AsRef<str>) -> Result<&mut Self> {
        let target = target.as_ref().parse()?;
        if !self.targets.contains(&target) {
            self.targets.push(target);
        }
        Ok(self)
    }

    /// The bytes on each device of the accelerators among its targets so far, for a model whose sizes follow them.
    pub fn device_memories(&self) -> BTreeSet<u64> {
        self.targets.iter().filter_map(Target::device_memory).collect()
    }

    /// False builds every entry as [`CompileOptions::kernels`](zmlc_runtime::CompileOptions::kernels)
    /// would. An [included](Self::include) artifact stays as it was built.
    pub fn kernels(&mut self, enabled: bool) -> &mut Self {
        self.no_kernels = !enabled;
        self
    }

    /// Builds every entry as [`CompileOptions::precision`](zmlc_runtime::CompileOptions::precision)
    /// would. An [included](Self::include) artifact stays as it was built.
    pub fn precision(&mut self, precision: ProductType) -> &mut Self {
        self.precision = Some(precision);
        self
    }

    /// Includes all that an existing artifact holds. Its native code for this builder's targets is compiled anew.
    pub fn include(&mut self, artifact: &Artifact) -> &mut Self {
        self.bases.push(artifact.clone());
        self
    }

    /// Compiles the CPU's targets with this platform, if it suits them, instead of creating one.
    pub fn platform(&mut self, platform: &Platform) -> &mut Self {
        self.platform = Some(platform.clone());
        self
    }

    /// Has `wrapper` make each call that compiles CPU code again, to hold it to its x86-64 level.
    ///
    /// Meanwhile LLVM writes harmless lines to stderr: `Function in CSV file at line 1 does not exist.`
    /// A program that owns its stderr can hide them here. If `wrapper` does not make the call, the
    /// code stays as it was, and the artifact records what it needs beyond the level.
    pub fn around_recompiling(&mut self, wrapper: fn(&mut dyn FnMut())) -> &mut Self {
        self.around_recompiling = Some(wrapper);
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
        let mut builder = self.with_inputs_fixed()?;
        builder.number_namesakes()?;
        builder.find_ranges()?;
        builder.bound_sizes()?;
        builder.assemble_as_it_is()
    }

    fn with_inputs_fixed(&self) -> Result<ArtifactBuilder> {
        let (mut builder, mut stored) = (self.clone(), BTreeMap::new());
        for arrays in &self.fixed {
            let programs = builder.entries.iter().flat_map(|(_, programs)| programs);
            let inputs: BTreeSet<&str> =
                programs.flat_map(|it| it.signature().inputs()).map(|it| &*it.name).collect();
            if let Some((name, _)) = arrays.iter().find(|(name, _)| !inputs.contains(name)) {
                let near = nearest(name, inputs).into_iter().map(|it| format!("`{}`", Escaped(it)));
                return Err(Error::Invalid(format!(
                    "cannot fix `{}` of {}: there is no such input\n  nearest names: {}",
                    Escaped(name),
                    arrays.origin(),
                    near.collect::<Vec<_>>().join(", ")
                )));
            }
            for program in builder.entries.iter_mut().flat_map(|(_, programs)| programs) {
                let (fixed, weights) = program.with_fixed(arrays)?;
                *program = fixed;
                stored.extend(weights);
            }
            for (_, dimension) in &mut builder.dimensions {
                dimension.inputs.retain(|(input, _)| !arrays.contains(input));
            }
        }
        builder.dimensions.retain(|(_, dimension)| !dimension.inputs.is_empty());
        builder.weights.extend((!stored.is_empty()).then(|| Weights::from_arrays(stored)));
        Ok(builder)
    }

    fn assemble_as_it_is(&self) -> Result<Assembly> {
        let targets =
            if self.targets.is_empty() { vec![Target::default()] } else { self.targets.clone() };
        let manifest = Manifest {
            producer: format!("zmlc {}", env!("CARGO_PKG_VERSION")),
            ..Manifest::default()
        };
        let mut assembly = Assembly { manifest, ..Assembly::default() };
        for base in &self.bases {
            assembly.copy(base, &targets)?;
        }
        for (name, programs) in &self.entries {
            let own = |it: &Program| {
                self.precision.map_or_else(|| it.clone(), |to| it.with_precision(to))
            };
            let programs = self.for_targets(programs, &targets).map(|it| own(&it));
            assembly.add_entry(name, &Vec::from_iter(programs), !self.no_kernels)?;
        }
        assembly.add_trial()?;
        for (name, content) in &self.assets {
            assembly.add_asset(name, content.clone());
        }
        assembly.check_names()?;
        if assembly.sources.iter().any(|it| !it.portable.signature.checks().is_empty()) {
            assembly.manifest.requires.push(internal::CHECKS.into());
        }
        if assembly.sources.iter().any(|it| it.portable.signature.varying().is_some()) {
            assembly.manifest.requires.push(internal::VARYING.into());
        }
        for (name, dimension) in &self.dimensions {
            if assembly.manifest.entries.iter().all(|entry| entry.name != *name) {
                return Err(Error::Invalid(format!("there is no entry `{}`", Escaped(name))));
            }
            assembly.manifest.dimensions.entry(name.clone()).or_default().push(dimension.clone());
        }
        dimensions::resolve(&mut assembly.manifest, &self.declared)?;
        targets.iter().try_for_each(|target| assembly.check_target(target))?;
        // Before compiling, so that a missing weight is reported at once.
        self.store_weights(&mut assembly)?;
        if let Some(mended) = self.test_declarations(&assembly)? {
            return mended.assemble_as_it_is();
        }
        let mut platform = self.platform.clone();
        for target in &targets {
            assembly.compile(target, &mut platform, self.around_recompiling)?;
        }
        Ok(assembly)
    }

    /// Those of an entry's programs that some device may run.
    fn for_targets(
        &self,
        programs: &[Program],
        targets: &[Target],
    ) -> impl Iterator<Item = Program> {
        let is_accelerator = |it: &Target| it.platform().is_some_and(|it| it != PlatformKind::Cpu);
        let (kernels, accelerators) = (!self.no_kernels, targets.iter().any(is_accelerator));
        programs.iter().filter_map(move |program| match program.options().devices() {
            MeantFor::CpuKernels if !kernels => None,
            MeantFor::Accelerators if !(accelerators && kernels) => None,
            MeantFor::Others if !kernels => Some(
                program.clone().with_options(program.options().clone().meant_for(MeantFor::All)),
            ),
            _ => Some(program.clone()),
        })
    }

    fn store_weights(&self, assembly: &mut Assembly) -> Result<()> {
        if self.weights.is_empty() && self.bases.iter().all(|base| base.weights().len() == 0) {
            return Ok(());
        }
        let mut stored: HashMap<&str, Shape> = HashMap::new();
        let weights = assembly.sources.iter().flat_map(|forms| forms.portable.signature.weights());
        let files = WeightFiles::of(weights.clone());
        for weight in weights {
            let (name, given) = (weight.name.as_str(), self.given(weight, &files)?);
            if !stored.contains_key(name) {
                let (shape, blocks, array) = self.find_weight(weight, &given)?;
                let section = assembly.writer.add(format!("weights/{name}"), array.bytes().clone());
                let encoding = internal::encoding(blocks);
                assembly.manifest.weights.push(WeightRecord {
                    name: name.to_owned(),
                    shape,
                    encoding,
                    section,
                });
                stored.insert(name, array.shape().clone());
            }
            if !stored[name].same_type(&weight.shape) {
                let origin =
                    self.weights.iter().map(Weights::root).find(|root| root.contains(name));
                let plain = || {
                    Error::Invalid(format!(
                        "weight `{}` is {}, but must be {}",
                        Escaped(name),
                        stored[name],
                        weight.shape
                    ))
                };
                return Err(origin
                    .map_or_else(plain, |origin| origin.misshapen(name, &weight.shape).into()));
            }
        }
        Ok(())
    }

    /// The given weights that have `weight`, and its name in them.
    fn given<'a>(
        &self,
        weight: &'a Parameter,
        files: &WeightFiles,
    ) -> Result<(Vec<Weights>, &'a str)> {
        let own = files.own(weight).and_then(|it| Some((self.holder(&it.name, it.id)?, &it.name)));
        if let Some((root, name)) = own {
            return Ok((vec![root], name));
        }
        let roots = self.weights.iter().map(Weights::root);
        let named = Vec::from_iter(roots.filter(|root| root.contains(&weight.name)));
        files.check_stand_in(weight, named.first().map(|root| root.id(&weight.name)))?;
        Ok((named, &weight.name))
    }

    /// A weight's logical shape, its block format and its stored data. Sources that have it must agree.
    fn find_weight(
        &self,
        weight @ Parameter { name, shape: taken, .. }: &Parameter,
        (roots, own_name): &(Vec<Weights>, &str),
    ) -> Result<(Shape, Option<Quantization>, Array)> {
        let mut found = Vec::new();
        for root in roots {
            found.push((
                root.shape(own_name)?.unnamed(),
                internal::device_blocks(root, own_name, Some(taken))?,
                internal::device_array(root, own_name, Some(taken))?,
            ));
        }
        for base in &self.bases {
            for (_, shape) in base.weights().filter(|(stored, _)| *stored == name) {
                found.push((shape.clone(), base.quantization(name), base.weight(name)?));
            }
        }
        found.iter().try_for_each(|it| internal::check_format(weight, it.1))?;
        if found.windows(2).any(|pair| pair[0].2.bytes() != pair[1].2.bytes()) {
            return Err(Error::Invalid(format!(
                "weight `{}` is given twice, with different values",
                Escaped(name)
            )));
        }
        found.pop().ok_or_else(|| {
            let missing = self.weights.first().and_then(|weights| weights.root().shape(name).err());
            missing.map_or_else(
                || Error::Invalid(format!("no weight `{}` was given", Escaped(name))),
                Into::into,
            )
        })
    }

    fn report_unused(&self, manifest: &Manifest) -> Vec<String> {
        let programs = || self.entries.iter().flat_map(|(_, programs)| programs);
        let stored = || {
            let names = manifest.weights.iter().map(|weight| weight.name.as_str());
            names.chain(programs().flat_map(Program::weight_names))
        };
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
