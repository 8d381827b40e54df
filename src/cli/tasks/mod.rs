//! The commands that take text, images or audio.

pub(super) mod chat;
pub(super) mod classify;
pub(super) mod detect;
mod each;
pub(super) mod embed;
pub(super) mod engine;
pub(super) mod generate;
mod lines;
pub(super) mod rerank;
mod rows;
mod sampling;
pub(super) mod transcribe;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use zmlc_runtime::{Artifact, LoadOptions, LoadedArtifact};

use super::{run::platform_for, stdin};

#[derive(clap::Args)]
struct Model {
    /// The artifact
    #[arg(value_parser = stdin::or_path())]
    file: PathBuf,
    /// Fail instead of compiling if there is no native code for this machine
    #[arg(long)]
    strict: bool,
}

impl Model {
    /// `reads_stdin` says whether the command's text comes from there.
    fn load(&self, reads_stdin: bool) -> Result<LoadedArtifact> {
        ensure!(
            !(reads_stdin && stdin::is_stdin(&self.file)),
            "standard input cannot be both the artifact and the text or file to read"
        );
        let artifact = Artifact::open(&self.file)?;
        Ok(artifact
            .load_with(&platform_for(&artifact)?, LoadOptions::default().strict(self.strict)))
    }
}

fn takes_images(model: &LoadedArtifact, entry: &str) -> bool {
    let mut buckets = model.artifact().entry(entry).into_iter().flat_map(|entry| entry.buckets());
    buckets.any(|bucket| bucket.signature().inputs().any(|input| input.shape.rank() == 4))
}
