//! `export_main`: a user's program with the flags of `zmlc compile`.

use std::{
    ops::{Deref, DerefMut},
    process::ExitCode,
};

use clap::Parser;
use zmlc_runtime::Weights;

use super::{compile::Flags, console};
use crate::{ArtifactBuilder, Error};

/// Compiles this package's model into a zmlc artifact.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
}

/// What [`export_main`] hands to its closure: an [`ArtifactBuilder`], with the flags already applied.
#[derive(Debug)]
pub struct Export {
    builder: ArtifactBuilder,
    weights: Option<Weights>,
    context: Option<usize>,
}

impl Export {
    /// The number given with `--context`.
    pub fn given_context(&self) -> Option<usize> {
        self.context
    }

    /// The file given with `--weights`, in the storage that `--dtype` and `--quantize` ask for.
    /// The builder already stores it. It is an error if there is none.
    pub fn given_weights(&self) -> crate::Result<Weights> {
        self.weights.clone().ok_or_else(|| {
            Error::Invalid("this model needs weights\n  help: add --weights FILE".into())
        })
    }
}

impl Deref for Export {
    type Target = ArtifactBuilder;

    fn deref(&self) -> &ArtifactBuilder {
        &self.builder
    }
}

impl DerefMut for Export {
    fn deref_mut(&mut self) -> &mut ArtifactBuilder {
        &mut self.builder
    }
}

/// The `main` of a package that `zmlc compile PACKAGE` can build. It parses that command's flags,
/// lets `add_entries` fill the builder, and writes the artifact.
///
/// ```no_run
/// use zmlc::prelude::*;
///
/// fn main() -> std::process::ExitCode {
///     zmlc::export_main(|builder| {
///         builder.entry("double", &trace_fn(|x| x * 2, shape![n = 4; f32])?);
///         Ok(())
///     })
/// }
/// ```
pub fn export_main(
    add_entries: impl FnOnce(&mut Export) -> Result<(), Box<dyn std::error::Error + Send + Sync>>,
) -> ExitCode {
    let Cli { flags } = Cli::parse();
    console::run(|| {
        let converts = flags.dtype.is_some() || flags.quantize.is_some();
        anyhow::ensure!(
            !converts || flags.weights.is_some(),
            "--dtype and --quantize need --weights"
        );
        let weights =
            flags.weights.as_ref().map(|path| flags.model_options().store(&Weights::open(path)?));
        let mut export = Export {
            builder: flags.builder()?,
            weights: weights.transpose()?,
            context: flags.context,
        };
        if let Some(weights) = &export.weights {
            export.builder.weights(weights);
        }
        add_entries(&mut export).map_err(anyhow::Error::from_boxed)?;
        flags.write(&mut export.builder)
    })
}
