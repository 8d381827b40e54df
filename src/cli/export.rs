//! `export_main`: a user's program with the flags of `zmlc compile`.

use std::{
    collections::BTreeSet,
    ops::{Deref, DerefMut},
    process::ExitCode,
};

use clap::Parser;
use zmlc_runtime::{Size, Weights, artifact::Dims, shapes::Escaped};

use super::{compile::Flags, parse_and_run};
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
    dims: Dims,
    /// The names that the package has asked for.
    asked: BTreeSet<String>,
}

impl Export {
    /// The sizes that `--dim` lists for any of these dimensions, which are those that the package
    /// takes. A `--dim` that it never asks for is an error.
    pub fn given_dims(&mut self, names: &[&str]) -> crate::Result<Dims> {
        self.asked.extend(names.iter().map(|&name| name.to_owned()));
        let mut dims = Dims::default();
        for (name, sizes) in self.dims.iter().filter(|(name, _)| names.contains(name)) {
            dims.insert(name, sizes.iter().copied())?;
        }
        if let Some((name, _)) = self.dims.ranges().find(|(name, _)| names.contains(name)) {
            return Err(Error::Invalid(format!(
                "the package takes a list of sizes for `{}`, not a range\n  help: its `main` must read it with `given_sizes`",
                Escaped(name)
            )));
        }
        Ok(dims)
    }

    /// The sizes to trace for along one dimension: the one that stands for its range, or those that `--dim` lists, or none.
    pub fn given_sizes(&mut self, name: &str) -> Vec<Size> {
        self.asked.insert(name.to_owned());
        let listed = self.dims.get(name).into_iter().flatten().map(|&size| Size::from(size));
        listed.chain(self.dims.ranges().filter(|it| it.0 == name).map(|it| it.1)).collect()
    }

    fn check_dims_were_used(&self) -> anyhow::Result<()> {
        let mut names = self.dims.iter().map(|it| it.0).chain(self.dims.ranges().map(|it| it.0));
        let Some(name) = names.find(|name| !self.asked.contains(*name)) else {
            return Ok(());
        };
        let known: Vec<String> = self.asked.iter().map(|it| format!("`{}`", Escaped(it))).collect();
        let help = match known.is_empty() {
            true => {
                "help: its `main` must read the sizes with `given_sizes` or `given_dims`".to_owned()
            }
            false => format!("there are: {}", known.join(", ")),
        };
        anyhow::bail!("the package has no dimension `{}` for --dim\n  {help}", Escaped(name))
    }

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
///         let mut programs = Vec::new();
///         for n in builder.given_sizes("n") {
///             programs.push(trace_fn(|x| x * 2, shape![n = n; f32])?);
///         }
///         builder.buckets("double", &programs);
///         Ok(())
///     })
/// }
/// ```
pub fn export_main(
    add_entries: impl FnOnce(&mut Export) -> Result<(), Box<dyn std::error::Error + Send + Sync>>,
) -> ExitCode {
    parse_and_run(|Cli { flags }| {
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
            dims: flags.dims()?,
            asked: BTreeSet::new(),
        };
        if let Some(weights) = &export.weights {
            export.builder.weights(weights);
        }
        if let Some(arrays) = flags.fixed()? {
            export.builder.fix(&arrays);
        }
        add_entries(&mut export).map_err(anyhow::Error::from_boxed)?;
        export.check_dims_were_used()?;
        flags.write(&mut export.builder)
    })
}
