use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use serde::Deserialize;
use zmlc_runtime::LoadedArtifact;

use crate::{
    Error, Result,
    encoders::{Encoded, Encoder},
    task::Task,
};

/// A sentence-embedding model. Clones share it.
#[derive(Clone)]
pub struct Embedder {
    shared: Arc<(Encoder, Settings)>,
    prompt: Option<String>,
    /// The tokens that the prompt takes at a text's start, which some models leave out of their pooling.
    prompt_len: usize,
}

/// The asset `embed.json`.
#[derive(Deserialize)]
struct Settings {
    vocabulary: usize,
    #[serde(default)]
    lowercase: bool,
    #[serde(default)]
    prompts: BTreeMap<String, String>,
    default_prompt: Option<String>,
}

impl Embedder {
    /// Reads the tokenizer and the settings. Programs load when first used; see [`warm_up`](Self::warm_up).
    pub fn new(model: &LoadedArtifact) -> Result<Embedder> {
        let task = Task::open(model, "embed", "an embedding model", [2, 2])?;
        let settings: Settings = task.settings()?;
        let default = settings.default_prompt.clone();
        let shared = Arc::new((Encoder::new(model, task, settings.vocabulary)?, settings));
        Embedder { shared, prompt: None, prompt_len: 0 }.with_prompt(default.as_deref())
    }

    /// The same model, which puts its prompt of this name before each text, such as `query`; or no prompt.
    pub fn with_prompt(&self, name: Option<&str>) -> Result<Embedder> {
        let prompts = &self.shared.1.prompts;
        if let Some(name) = name.filter(|&name| !prompts.contains_key(name)) {
            let known = Vec::from_iter(prompts.keys());
            return Err(Error::Invalid(format!(
                "the model has no prompt {name:?}; it has {known:?}"
            )));
        }
        let mut embedder =
            Embedder { prompt: name.map(String::from), prompt_len: 0, ..self.clone() };
        if !embedder.prompt_text().is_empty() {
            let ids = embedder.encode("")?;
            let ends = ids.last().is_some_and(|&id| self.shared.0.tokenizer.is_special(id));
            embedder.prompt_len = ids.len() - usize::from(ends);
        }
        Ok(embedder)
    }

    /// The name of the prompt that it uses. At first that is the model's default, if it has one.
    pub fn prompt_name(&self) -> Option<&str> {
        self.prompt.as_deref()
    }

    fn prompt_text(&self) -> &str {
        self.prompt.as_ref().map_or("", |name| &self.shared.1.prompts[name])
    }

    /// Loads and runs every program once, so that the first request is as fast as later ones.
    pub fn warm_up(&self) -> Result<()> {
        self.shared.0.warm_up()
    }

    /// The length of each embedding.
    pub fn dimension(&self) -> usize {
        self.shared.0.task.width()
    }

    /// The number of tokens, special ones included, at which a text is cut off.
    pub fn max_length(&self) -> usize {
        self.shared.0.max_length
    }

    /// The tokens that the model sees of `text`, after any prompt. A long text is not read to its end.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenize(text)?.ids)
    }

    /// [`encode`](Self::encode), which also tells whether the text [is cut](Encoded::is_cut).
    pub fn tokenize(&self, text: &str) -> Result<Encoded> {
        let (encoder, settings) = &*self.shared;
        let text = match self.prompt_text() {
            "" => Cow::Borrowed(text),
            prompt => [prompt, text].concat().into(),
        };
        let text = if settings.lowercase { text.to_lowercase().into() } else { text };
        let encoded = encoder.encode(&text)?;
        self.check_ids(&encoded.ids).map(|()| encoded)
    }

    /// The tokens that the model expects before and after each text, such as `[CLS]` and `[SEP]`.
    pub fn frame(&self) -> Result<[Vec<u32>; 2]> {
        let Encoded { ids, spans, .. } = self.shared.0.encode("a")?;
        let start = spans.iter().position(Option::is_some).unwrap_or(ids.len());
        let end = spans.iter().rposition(Option::is_some).map_or(ids.len(), |last| last + 1);
        Ok([ids[..start].to_vec(), ids[end..].to_vec()])
    }

    /// Whether [`embed_ids`](Self::embed_ids) takes these tokens as a text.
    pub fn check_ids(&self, ids: &[u32]) -> Result<()> {
        self.shared.0.check(ids)
    }

    /// One embedding for each text, in order. Any number of texts is split into the model's batches, by length.
    /// Each text that is cut gets a warning.
    pub fn embed(&self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Vec<f32>>> {
        let texts = texts.into_iter().enumerate().map(|(index, text)| {
            self.tokenize(text.as_ref())
                .inspect(|it| it.warn_if_cut(format_args!("texts[{index}]")))
        });
        self.embed_ids(&texts.collect::<Result<Vec<_>>>()?)
    }

    /// [`embed`](Self::embed) for texts that have been [encoded](Self::encode).
    pub fn embed_ids(&self, texts: &[impl AsRef<[u32]>]) -> Result<Vec<Vec<f32>>> {
        self.shared.0.run(texts.iter().map(|ids| (ids.as_ref(), self.prompt_len)))
    }
}

impl std::fmt::Debug for Embedder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Embedder").field("dimension", &self.dimension()).finish_non_exhaustive()
    }
}
