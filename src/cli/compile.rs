//! `zmlc compile`.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use zmlc_runtime::{Artifact, Bytes, Target, Weights, weights::file};

use super::{arg_names, console::bytes, package, plugin, worker};
use crate::{ArtifactBuilder, Program};

/// Compile a StableHLO file or a Cargo package into an artifact, or add targets to one
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  zmlc compile model.mlir -o model.zmlc --weights model.safetensors --arg-names names.json"
)]
pub(super) struct Args {
    /// A StableHLO file (text or bytecode), a .zmlc file, or a Cargo package that uses `export_main`
    source: PathBuf,
    #[command(flatten)]
    flags: Flags,
    /// A JSON array with a name for each argument of a StableHLO file; names in --weights are stored
    #[arg(long, value_name = "NAMES.json")]
    arg_names: Option<PathBuf>,
}

/// The flags that a package's `export_main` takes too.
#[derive(clap::Args)]
pub(super) struct Flags {
    /// The artifact to write; an existing file is replaced only on success
    #[arg(short, long, value_name = "OUT.zmlc")]
    pub output: PathBuf,
    /// cpu (the default), cpu:x86-64-v2, cpu:x86-64-v3, cpu:native or portable; may be repeated
    #[arg(long = "target", value_name = "TARGET")]
    pub targets: Vec<String>,
    /// Weights to store in the artifact
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
}

impl Flags {
    /// Checks what can be checked before any long work, and gives a builder with the targets set.
    pub fn builder(&self) -> Result<ArtifactBuilder> {
        let (output, mut builder) = (self.output.display(), ArtifactBuilder::default());
        for target in &self.targets {
            builder.target(target)?;
        }
        ensure!(!self.output.is_dir(), "cannot write {output}: it is a folder");
        ensure!(
            folder_of(&self.output).is_dir(),
            "cannot write {output}: its folder does not exist"
        );
        self.refuse_to_overwrite(self.weights.as_deref())?;
        Ok(builder)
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
        let is_portable = |target: &String| {
            target.parse().is_ok_and(|target: Target| target.platform().is_none())
        };
        if self.targets.is_empty() || !self.targets.iter().all(is_portable) {
            crate::ensure_plugin(zmlc_runtime::PlatformKind::Cpu)?;
        }
        let report = builder.write(&self.output)?;
        tracing::info!("wrote {} ({})", self.output.display(), bytes(report.size));
        Ok(())
    }
}

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

pub(super) fn same_file(a: &Path, b: &Path) -> bool {
    let identity = |path| {
        fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|file| (file.dev(), file.ino()))
    };
    identity(a).is_some() && identity(a) == identity(b)
}

pub(super) fn run(args: &Args) -> Result<()> {
    let Args { source, flags, arg_names } = args;
    let mut builder = flags.builder()?;
    flags.refuse_to_overwrite(arg_names.as_deref())?;
    if source.is_dir() || source.ends_with("Cargo.toml") {
        ensure!(arg_names.is_none(), "--arg-names applies only to StableHLO files");
        return package::compile(source, flags);
    }
    if !worker::is_worker() {
        return worker::rerun(source);
    }

    let content = file::map(source).with_context(|| format!("cannot open {}", source.display()))?;
    let weights = flags.weights.as_ref().map(Weights::open).transpose()?;
    if Artifact::recognizes(&content) {
        ensure!(arg_names.is_none(), "--arg-names applies only to StableHLO files");
        builder.include(&Artifact::open(source)?);
    } else {
        flags.refuse_to_overwrite(Some(source))?;
        import(args, content, weights.as_ref(), &mut builder)?;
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
            "{source} holds weights, not a program\n  help: give it to --weights, with a StableHLO file or a Cargo package as the source"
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
