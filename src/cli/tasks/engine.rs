//! The flags for a language model's engine, which `generate`, `chat` and `serve` share.

use std::path::PathBuf;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use zmlc_runtime::{Artifact, LoadOptions, LoadedArtifact, Platform};
use zmlc_text::{EngineOptions, Generator};

#[derive(clap::Args)]
pub(in crate::cli) struct EngineFlags {
    /// A smaller model with the same tokens, whose guesses let each step check several; the text stays the same
    #[arg(long, value_name = "FILE.zmlc", conflicts_with = "no_speculation")]
    draft: Option<PathBuf>,
    /// Do not guess tokens from the prompt and the text so far
    #[arg(long)]
    pub no_speculation: bool,
    /// The most memory for a model's cache, such as 4GiB; the default is half of what is free
    #[arg(long, value_name = "BYTES")]
    cache_memory: Option<ByteSize>,
}

impl EngineFlags {
    pub fn cache_memory(&self) -> Option<u64> {
        self.cache_memory.map(|it| it.as_u64())
    }

    pub fn draft(&self, platform: &Platform, strict: bool) -> Result<Option<Generator>> {
        let open = |path: &PathBuf| {
            let model =
                Artifact::open(path)?.load_with(platform, LoadOptions::default().strict(strict));
            Generator::new(&model)
                .with_context(|| format!("cannot use {} as a draft", path.display()))
        };
        self.draft.as_ref().map(open).transpose()
    }

    pub fn options(&self, model: &LoadedArtifact, strict: bool) -> Result<EngineOptions> {
        let options = self
            .cache_memory()
            .into_iter()
            .fold(EngineOptions::default(), EngineOptions::cache_memory);
        Ok(self.draft(model.platform(), strict)?.iter().fold(options, EngineOptions::draft))
    }
}
