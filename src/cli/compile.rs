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
    Artifact, Bytes, DType, PlatformKind, Target, Weights, artifact::Dims, shapes::Quantization,
    weights::internal::file,
};

use super::{console::bytes, package, plugin, pytorch, remarks, stablehlo, stdin, worker};
use crate::{ArtifactBuilder, onnx};

/// Compile a model into an artifact, or add targets to one
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  zmlc compile model.onnx -o model.zmlc --dim batch=1..8 --dim length=1..512\n  zmlc compile hf://HuggingFaceTB/SmolLM2-135M-Instruct -o smol.zmlc\n  zmlc compile model.mlir -o model.zmlc --weights model.safetensors --arg-names names.json\n  zmlc compile batch1.mlir batch8.mlir -o model.zmlc --batch arg0:0"
)]
pub(super) struct Args {
    /// An ONNX file, hf://org/name[/path/to/file], a model folder, a GGUF file, a .zmlc file, a Cargo package that uses `export_main`, or StableHLO files, one for each bucket
    #[arg(required = true, value_name = "SOURCE", value_parser = stdin::or_path())]
    sources: Vec<PathBuf>,
    #[command(flatten)]
    flags: Flags,
    /// A JSON array with a name for each argument of a StableHLO file; names in --weights are stored
    #[arg(long, value_name = "NAMES.json", value_parser = stdin::or_path())]
    arg_names: Option<PathBuf>,
    /// Make this intermediate value of an ONNX model one more output; may be repeated
    #[arg(long = "tap", value_name = "VALUE")]
    taps: Vec<String>,
    /// Token counts to compile for: a generator's prompt chunks, or an embedding model's padded lengths
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    lengths: Option<Vec<usize>>,
    /// Batch sizes to compile for; a generator's count sequences, and 1 alone leaves out its batched entry
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    batches: Option<Vec<usize>>,
    /// Split a text generator over this many devices
    #[arg(long, value_name = "N")]
    tensor_parallel: Option<usize>,
    /// The type of a generator's keys and values; f16 by default, and f32 if its weights are
    #[arg(long, value_name = "DTYPE", value_parser = cache_dtypes())]
    cache_dtype: Option<DType>,
    /// The tokens in the cache that a generator's batched requests share; at least the context
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    /// Leave out the head of a text or image encoder, so that it gives embeddings
    #[arg(long)]
    embed: bool,
    /// Have a Qwen3 language model score documents for a query, by its logits for yes and no
    #[arg(long, conflicts_with = "embed")]
    rerank: bool,
    /// Read generation_config.json as if it lacked this key, such as num_beams; may be repeated
    #[arg(long = "ignore-setting", value_name = "KEY")]
    ignored: Vec<String>,
}

fn floats() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(["f32", "f16", "bf16"]).try_map(|name| name.parse::<DType>())
}

fn cache_dtypes() -> impl TypedValueParser<Value = DType> {
    PossibleValuesParser::new(["f32", "f16", "bf16", "fp8"])
        .try_map(|name| if name == "fp8" { Ok(DType::F8E4M3FN) } else { name.parse() })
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
    #[arg(long, value_name = "FILE", value_parser = stdin::or_path())]
    pub weights: Option<PathBuf>,
    /// Store float weights in this dtype
    #[arg(long, value_parser = floats())]
    pub dtype: Option<DType>,
    /// Store matrices as quantized blocks
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["q8_0", "q4_0"]).try_map(|name| name.parse::<Quantization>()))]
    pub quantize: Option<Quantization>,
    /// The most tokens that the model takes; a generator's default is its own
    #[arg(long, value_name = "N")]
    pub context: Option<usize>,
    /// The range of a named dimension, or its only sizes as NAME=N[,N...]; may be repeated
    #[arg(long = "dim", value_name = "NAME=LOW..HIGH")]
    pub dims: Vec<String>,
    /// The most that a size may be which follows the data and has no bound in the model; the default is 16384
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Zeros at the end of this dimension change no other position, so calls are padded to the next bucket; may be repeated
    #[arg(long = "pad", value_name = "NAME")]
    pub padded: Vec<String>,
    /// The rows of this dimension are independent, so calls are padded, or split past the largest bucket; may be repeated
    #[arg(long = "batch", value_name = "NAME")]
    pub batched: Vec<String>,
    /// A safetensors or .npz file whose arrays replace the inputs of those names with constants
    #[arg(long, value_name = "INPUTS", value_parser = stdin::or_path())]
    pub fix: Option<PathBuf>,
    /// What products and convolutions multiply: f32, or bf16, f16, int8 on the CPU or fp8 on a GPU, which are faster and less exact
    #[arg(long, value_name = "TYPE", conflicts_with = "no_kernels")]
    pub precision: Option<zmlc_runtime::ProductType>,
    /// A safetensors, .npz or .npy file of example inputs, from which int8 takes its ranges; may be repeated
    #[arg(long = "calibrate", value_name = "INPUTS", requires = "precision", value_parser = stdin::or_path())]
    pub examples: Vec<PathBuf>,
    /// Leave the CPU to XLA alone: slower, but activations are never rounded to 8 bits
    #[arg(long)]
    pub no_kernels: bool,
}

impl Flags {
    /// Checks what can be checked before any long work, and gives a builder with the targets and declarations set.
    pub fn builder(&self) -> Result<ArtifactBuilder> {
        let (output, mut builder) = (self.output.display(), ArtifactBuilder::default());
        builder.kernels(!self.no_kernels).around_recompiling(remarks::hide);
        if let Some(precision) = self.precision {
            builder.precision(precision);
        }
        if let Some(limit) = self.limit {
            builder.limit(limit);
        }
        for target in &self.targets {
            builder.target(target)?;
        }
        for name in &self.padded {
            builder.pad(name);
        }
        for name in &self.batched {
            builder.batch(name);
        }
        self.dims()?;
        ensure!(!self.output.is_dir(), "cannot write {output}: it is a folder");
        ensure!(
            file::folder_of(&self.output).is_dir(),
            "cannot write {output}: its folder does not exist"
        );
        self.refuse_to_overwrite(self.weights.as_deref())?;
        self.refuse_to_overwrite(self.fix.as_deref())?;
        self.examples.iter().try_for_each(|path| self.refuse_to_overwrite(Some(path)))?;
        let is_int8 = self.precision == Some(zmlc_runtime::ProductType::Int8);
        ensure!(self.examples.is_empty() || is_int8, "--calibrate needs --precision int8");
        Ok(builder)
    }

    /// The sizes of `--dim`.
    pub fn dims(&self) -> Result<Dims> {
        Dims::parse(&self.dims).context("invalid --dim")
    }

    /// The arrays of `--fix`.
    pub fn fixed(&self) -> Result<Option<Weights>> {
        let Some(path) = &self.fix else { return Ok(None) };
        let arrays = Weights::open(path)?;
        ensure!(!arrays.is_empty(), "{} holds no array, so --fix would do nothing", path.display());
        Ok(Some(arrays))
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
        self.write_for(&self.targets, builder)
    }

    /// `targets` are those that the builder has.
    fn write_for(&self, targets: &[String], builder: &mut ArtifactBuilder) -> Result<()> {
        let named = targets.iter().map(|target| target.parse::<Target>());
        for target in named.chain(targets.is_empty().then(|| Ok(Target::default()))) {
            target?.platform().map(plugin::ensure_compiler).transpose()?;
        }
        for path in &self.examples {
            builder.calibrate(&Weights::open(path)?);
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
    /// An artifact whose model is to be traced again.
    Again,
    Onnx,
    StableHlo,
}

impl Source {
    /// There is at least one path.
    fn of_all(paths: &[PathBuf]) -> Result<Source> {
        let kinds: Vec<Source> =
            paths.iter().map(|path| Source::of(path)).collect::<Result<_>>()?;
        match kinds.iter().zip(paths).find(|(kind, _)| **kind != Source::StableHlo) {
            Some((kind, path)) if paths.len() > 1 => bail!(
                "{} is {}, and only StableHLO files can be compiled together",
                path.display(),
                kind.describe()
            ),
            _ => Ok(kinds[0]),
        }
    }

    fn describe(self) -> &'static str {
        match self {
            Source::Package => "a Cargo package",
            Source::Model => "a model folder, hub model or GGUF file",
            Source::Artifact => "an artifact",
            Source::Again => "an artifact that is compiled again",
            Source::Onnx => "an ONNX model",
            Source::StableHlo => "a StableHLO file",
        }
    }

    fn of(path: &Path) -> Result<Source> {
        let named_onnx = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("onnx"));
        if path.as_os_str().as_encoded_bytes().starts_with(b"hf:") {
            // A repository's own name may end like a file's.
            let is_file = named_onnx && path.components().count() > 3;
            return Ok(if is_file { Source::Onnx } else { Source::Model });
        }
        let like_a_hub_name = path.components().count() == 2 && !file::folder_of(path).exists();
        let hint =
            if like_a_hub_name { "\n  help: a hub model is written hf://org/name" } else { "" };
        fs::metadata(path)
            .map_err(|error| anyhow!("cannot open {}: {error}{hint}", path.display()))?;
        let content = peek(path);
        ensure!(
            !content.starts_with(b"version https://git-lfs"),
            "{} is a Git LFS pointer, not the file itself\n  help: run `git lfs pull`",
            path.display()
        );
        Ok(if path.ends_with("Cargo.toml") || path.join("Cargo.toml").is_file() {
            Source::Package
        } else if path.is_dir() || content.starts_with(b"GGUF") {
            Source::Model
        } else if Artifact::recognizes(&content) {
            Source::Artifact
        } else if onnx::Model::recognizes(&content) {
            Source::Onnx
        } else {
            pytorch::refuse(path, &content)?;
            if named_onnx { Source::Onnx } else { Source::StableHlo }
        })
    }
}

/// A regular file's content. Anything else gives nothing, since looking would eat the start of a pipe.
pub(super) fn peek(path: &Path) -> Bytes {
    path.is_file().then(|| file::map(path).ok()).flatten().unwrap_or_default()
}

impl Args {
    /// Whether a flag changes how a model is traced.
    fn shapes_a_model(&self) -> bool {
        let counts = [self.flags.context, self.tensor_parallel, self.cache_tokens];
        let dtypes = [self.flags.dtype, self.cache_dtype];
        counts != [None; 3]
            || dtypes != [None; 2]
            || self.flags.quantize.is_some()
            || self.lengths.is_some()
            || self.batches.is_some()
            || self.embed
            || self.rerank
            || !self.ignored.is_empty()
    }

    fn model_options(&self) -> ModelOptions {
        let mut options = self.flags.model_options().embed(self.embed).rerank(self.rerank);
        options = self.ignored.iter().fold(options, ModelOptions::ignore_setting);
        options = self.lengths.clone().into_iter().fold(options, ModelOptions::lengths);
        options = self.batches.clone().into_iter().fold(options, ModelOptions::batches);
        options = self.tensor_parallel.into_iter().fold(options, ModelOptions::tensor_parallel);
        options = self.cache_dtype.into_iter().fold(options, ModelOptions::cache_dtype);
        self.cache_tokens.into_iter().fold(options, ModelOptions::cache_tokens)
    }

    /// A flag that would do nothing is an error, so that nobody believes it did something.
    fn check_flags(&self, kind: Source) -> Result<()> {
        let (model, package) =
            (matches!(kind, Source::Model | Source::Again), kind == Source::Package);
        let (stablehlo, onnx) = (kind == Source::StableHlo, kind == Source::Onnx);
        ensure!(
            self.flags.dims.is_empty() || !stablehlo,
            "--dim does not apply to a StableHLO file, whose shapes are fixed\n  help: export a file for each size, and give them all"
        );
        let flags = [
            ("--arg-names", self.arg_names.is_some(), stablehlo),
            ("--weights", self.flags.weights.is_some(), !model && !onnx),
            ("--dtype", self.flags.dtype.is_some(), model || package),
            ("--quantize", self.flags.quantize.is_some(), model || package),
            ("--context", self.flags.context.is_some(), model || package),
            ("--no-kernels", self.flags.no_kernels, kind != Source::Artifact),
            ("--precision", self.flags.precision.is_some(), kind != Source::Artifact),
            ("--dim", !self.flags.dims.is_empty(), package || onnx),
            ("--limit", self.flags.limit.is_some(), package || onnx),
            ("--tap", !self.taps.is_empty(), onnx),
            ("--fix", self.flags.fix.is_some(), package || stablehlo || onnx),
            ("--tensor-parallel", self.tensor_parallel.is_some(), model),
            ("--lengths", self.lengths.is_some(), model),
            ("--batches", self.batches.is_some(), model),
            ("--cache-dtype", self.cache_dtype.is_some(), model),
            ("--embed", self.embed, model),
            ("--rerank", self.rerank, model),
            ("--ignore-setting", !self.ignored.is_empty(), model),
            ("--cache-tokens", self.cache_tokens.is_some(), model),
        ];
        match flags.into_iter().find(|&(_, given, applies)| given && !applies) {
            Some((flag, ..)) => bail!("{flag} does not apply to {}", kind.describe()),
            None => Ok(()),
        }
    }
}

pub(super) fn run(args: &Args) -> Result<()> {
    let Args { sources, flags, arg_names, taps, .. } = args;
    let (kind, mut builder) = (Source::of_all(sources)?, flags.builder()?);
    let kind = if kind == Source::Artifact && args.shapes_a_model() { Source::Again } else { kind };
    args.check_flags(kind)?;
    flags.refuse_to_overwrite(arg_names.as_deref())?;
    for source in sources.iter().filter(|_| kind != Source::Artifact) {
        flags.refuse_to_overwrite(Some(source))?;
    }
    if kind != Source::Package && !worker::is_worker() {
        return worker::rerun(sources);
    }

    let source = &sources[0];
    let weights = flags
        .weights
        .as_ref()
        .filter(|_| kind != Source::Package)
        .map(Weights::open)
        .transpose()?;
    match kind {
        Source::Package => return package::compile(source, flags),
        Source::Model => add_model(&mut builder, source, &args.model_options())?,
        Source::Again => {
            let old = Artifact::browse(source)?;
            let kept = Vec::from_iter(
                old.targets().filter(|_| flags.targets.is_empty()).map(String::from),
            );
            kept.iter().try_for_each(|target| builder.target(target).map(drop))?;
            add_model(&mut builder, source, &args.model_options())?;
            let mut buckets = old.entries().flat_map(|entry| entry.buckets()).peekable();
            let precision = flags.precision.or(buckets.peek().map(|it| it.precision()));
            builder.precision(precision.unwrap_or_default());
            if old.device_count() == 1
                && buckets.all(|it| matches!(it.lowered_stablehlo(PlatformKind::Cpu), Ok(None)))
            {
                builder.kernels(false);
            }
            if flags.targets.is_empty() {
                return flags.write_for(&kept, &mut builder);
            }
        }
        Source::Artifact => _ = builder.include(&Artifact::browse(source)?),
        Source::Onnx => {
            let options = onnx::ImportOptions::default().dims(flags.dims()?);
            let options = flags.fixed()?.iter().fold(options, onnx::ImportOptions::fix);
            let options = taps.iter().fold(options, onnx::ImportOptions::output);
            onnx::Model::open(source)?.import(&options)?.add_to(&mut builder, "main");
        }
        Source::StableHlo => {
            if let Some(arrays) = flags.fixed()? {
                builder.fix(&arrays);
            }
            stablehlo::import(sources, arg_names.as_deref(), weights.as_ref(), &mut builder)?;
        }
    }
    if let Some(weights) = &weights {
        builder.weights(weights);
    }
    flags.write(&mut builder)
}
