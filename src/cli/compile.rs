//! `zmlc compile`.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use zmlc_models::{ModelOptions, add_model};
use zmlc_runtime::{
    Artifact, Bytes, DType, Target, Weights, shapes::Quantization, weights::internal::file,
};

use super::{arg_names, console::bytes, package, plugin, remarks, worker};
use crate::{ArtifactBuilder, Program};

/// Compile a model into an artifact, or add targets to one
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  zmlc compile hf://HuggingFaceTB/SmolLM2-135M-Instruct -o smol.zmlc\n  zmlc compile model.mlir -o model.zmlc --weights model.safetensors --arg-names names.json"
)]
pub(super) struct Args {
    /// hf://org/name, a model folder, a GGUF file, a StableHLO file, a .zmlc file, or a Cargo package that uses `export_main`
    source: PathBuf,
    #[command(flatten)]
    flags: Flags,
    /// A JSON array with a name for each argument of a StableHLO file; names in --weights are stored
    #[arg(long, value_name = "NAMES.json")]
    arg_names: Option<PathBuf>,
    /// Token counts to compile for: a generator's prompt chunks, or an embedding model's padded lengths
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    lengths: Option<Vec<usize>>,
    /// Batch sizes to compile an embedding or image model for
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    batches: Option<Vec<usize>>,
    /// Split a text generator over this many devices
    #[arg(long, value_name = "N")]
    tensor_parallel: Option<usize>,
}

/// The flags that a package's `export_main` takes too.
#[derive(clap::Args)]
pub(super) struct Flags {
    /// The artifact to write; an existing file is replaced only on success
    #[arg(short, long, value_name = "OUT.zmlc")]
    pub output: PathBuf,
    /// cpu (the default), cuda:h100, tpu:v5e:2x2 or another that `zmlc targets` lists; may be repeated
    #[arg(long = "target", value_name = "TARGET")]
    pub targets: Vec<String>,
    /// Weights to store in the artifact
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// Store float weights in this dtype
    #[arg(long, value_parser = PossibleValuesParser::new(["f32", "f16", "bf16"]).try_map(|name| name.parse::<DType>()))]
    pub dtype: Option<DType>,
    /// Store matrices as quantized blocks
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["q8_0", "q4_0"]).try_map(|name| name.parse::<Quantization>()))]
    pub quantize: Option<Quantization>,
    /// The most tokens that the model takes; a generator's default is 2048
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// Leave the CPU to XLA alone: slower, but activations are never rounded to 8 bits
    #[arg(long)]
    pub no_kernels: bool,
}

impl Flags {
    /// Checks what can be checked before any long work, and gives a builder with the targets set.
    pub fn builder(&self) -> Result<ArtifactBuilder> {
        let (output, mut builder) = (self.output.display(), ArtifactBuilder::default());
        builder.kernels(!self.no_kernels).around_recompiling(remarks::hide);
        for target in &self.targets {
            builder.target(target)?;
        }
        ensure!(!self.output.is_dir(), "cannot write {output}: it is a folder");
        ensure!(
            file::folder_of(&self.output).is_dir(),
            "cannot write {output}: its folder does not exist"
        );
        self.refuse_to_overwrite(self.weights.as_deref())?;
        Ok(builder)
    }

    pub fn model_options(&self) -> ModelOptions {
        let options = self.dtype.into_iter().fold(ModelOptions::default(), ModelOptions::dtype);
        let options = self.quantize.into_iter().fold(options, ModelOptions::quantize);
        self.context.into_iter().fold(options, ModelOptions::context)
    }

    fn refuse_to_overwrite(&self, input: Option<&Path>) -> Result<()> {
        ensure!(
            !input.is_some_and(|input| same_file(input, &self.output)),
            "the output {} is also an input",
            self.output.display()
        );
        Ok(())
    }

    pub fn write(&self, builder: &mut ArtifactBuilder) -> Result<()> {
        let named = self.targets.iter().map(|target| target.parse::<Target>());
        for target in named.chain(self.targets.is_empty().then(|| Ok(Target::default()))) {
            target?.platform().map(plugin::ensure_compiler).transpose()?;
        }
        let report = builder.write(&self.output)?;
        tracing::info!("wrote {} ({})", self.output.display(), bytes(report.size));
        Ok(())
    }
}

pub(super) fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path| {
        fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()))
    };
    identity(a).is_some() && identity(a) == identity(b)
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Package,
    Model,
    Artifact,
    StableHlo,
}

impl Source {
    fn of(path: &Path) -> Result<Source> {
        if path.as_os_str().as_encoded_bytes().starts_with(b"hf:") {
            return Ok(Source::Model);
        }
        let like_a_hub_name = path.components().count() == 2 && !file::folder_of(path).exists();
        let hint =
            if like_a_hub_name { "\n  help: a hub model is written hf://org/name" } else { "" };
        fs::metadata(path)
            .map_err(|error| anyhow!("cannot open {}: {error}{hint}", path.display()))?;
        Ok(if path.ends_with("Cargo.toml") || path.join("Cargo.toml").is_file() {
            Source::Package
        } else if path.is_dir() || peek(path).starts_with(b"GGUF") {
            Source::Model
        } else if Artifact::recognizes(&peek(path)) {
            Source::Artifact
        } else {
            Source::StableHlo
        })
    }
}

/// A regular file's content. Anything else gives nothing, since looking would eat the start of a pipe.
pub(super) fn peek(path: &Path) -> Bytes {
    path.is_file().then(|| file::map(path).ok()).flatten().unwrap_or_default()
}

impl Args {
    /// A flag that would do nothing is an error, so that nobody believes it did something.
    fn check_flags(&self, kind: Source) -> Result<()> {
        let (model, package) = (kind == Source::Model, kind == Source::Package);
        let flags = [
            ("--arg-names", self.arg_names.is_some(), kind == Source::StableHlo),
            ("--weights", self.flags.weights.is_some(), !model),
            ("--dtype", self.flags.dtype.is_some(), model || package),
            ("--quantize", self.flags.quantize.is_some(), model || package),
            ("--context", self.flags.context.is_some(), model || package),
            ("--no-kernels", self.flags.no_kernels, model || package),
            ("--tensor-parallel", self.tensor_parallel.is_some(), model),
            ("--lengths", self.lengths.is_some(), model),
            ("--batches", self.batches.is_some(), model),
        ];
        let what = match kind {
            Source::Package => "a Cargo package",
            Source::Model => "a model folder, hub model or GGUF file",
            Source::Artifact => "an artifact",
            Source::StableHlo => "a StableHLO file",
        };
        match flags.into_iter().find(|&(_, given, applies)| given && !applies) {
            Some((flag, ..)) => bail!("{flag} does not apply to {what}"),
            None => Ok(()),
        }
    }
}

pub(super) fn run(args: &Args) -> Result<()> {
    let Args { source, flags, arg_names, lengths, batches, tensor_parallel } = args;
    let (kind, mut builder) = (Source::of(source)?, flags.builder()?);
    args.check_flags(kind)?;
    flags.refuse_to_overwrite(arg_names.as_deref())?;
    flags.refuse_to_overwrite(Some(source.as_path()).filter(|_| kind != Source::Artifact))?;
    if kind != Source::Package && !worker::is_worker() {
        return worker::rerun(source);
    }

    let weights = flags
        .weights
        .as_ref()
        .filter(|_| kind != Source::Package)
        .map(Weights::open)
        .transpose()?;
    match kind {
        Source::Package => return package::compile(source, flags),
        Source::Model => {
            let options =
                lengths.clone().into_iter().fold(flags.model_options(), ModelOptions::lengths);
            let options =
                tensor_parallel.iter().copied().fold(options, ModelOptions::tensor_parallel);
            add_model(
                &mut builder,
                source,
                &batches.clone().into_iter().fold(options, ModelOptions::batches),
            )?;
        }
        Source::Artifact => _ = builder.include(&Artifact::open(source)?),
        Source::StableHlo => {
            let content =
                file::map(source).with_context(|| format!("cannot open {}", source.display()))?;
            import(args, content, weights.as_ref(), &mut builder)?;
        }
    }
    if let Some(weights) = &weights {
        builder.weights(weights);
    }
    flags.write(&mut builder)
}

fn import(
    args: &Args,
    content: Bytes,
    weights: Option<&Weights>,
    builder: &mut ArtifactBuilder,
) -> Result<()> {
    let source = args.source.display();
    if weights.is_some() && args.arg_names.is_none() {
        bail!("--weights needs --arg-names, to say which argument of {source} is which weight");
    }
    if args.source.is_file() && Weights::open(&args.source).is_ok() {
        bail!(
            "{source} holds weights, not a program\n  help: give the model's folder, or give this to --weights with a program as the source"
        );
    }
    let names = args.arg_names.as_deref().map(arg_names::read).transpose()?;
    let platform = plugin::cpu()?;
    let mut program = Program::from_stablehlo(content, &platform)
        .with_context(|| format!("cannot compile {source}"))?;
    if let Some(names) = names {
        program = arg_names::apply(&names, program, weights)?;
    }
    tracing::info!("main{}", program.signature());
    builder.entry("main", &program).platform(&platform);
    Ok(())
}
