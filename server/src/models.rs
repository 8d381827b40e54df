//! What is served under which id.

use std::sync::Arc;

use zmlc_runtime::LoadedArtifact;
use zmlc_text::Classifier;

use crate::{
    Error, Result, ServerOptions,
    inference::ServedProgram,
    metrics::Metrics,
    openai::{ServedEmbedder, ServedGenerator, ServedReranker, ServedTranscriber},
};

/// Why a model cannot be served.
pub(crate) type Reason = Box<dyn std::error::Error>;

pub(crate) struct Model {
    pub id: String,
    pub kind: Kind,
}

pub(crate) enum Kind {
    Generator(Arc<ServedGenerator>),
    Embedder(Arc<ServedEmbedder>),
    Reranker(Arc<ServedReranker>),
    Transcriber(Arc<ServedTranscriber>),
    Program(Arc<ServedProgram>),
}

impl Model {
    /// Where to send its requests.
    pub fn route(&self) -> String {
        match self.kind {
            Kind::Generator(_) => "/v1/completions and /v1/chat/completions".into(),
            Kind::Embedder(_) => "/v1/embeddings".into(),
            Kind::Reranker(_) => "/v1/rerank".into(),
            Kind::Transcriber(_) => "/v1/audio/transcriptions".into(),
            Kind::Program(_) => format!("/v2/models/{}/infer", self.id),
        }
    }
}

/// A model that has not been loaded yet.
pub(crate) struct Pending {
    pub id: String,
    artifact: LoadedArtifact,
    task: Task,
}

enum Task {
    Generate,
    Embed,
    Rerank(Classifier),
    Transcribe,
    Entry(String),
}

impl Pending {
    pub fn all(id: &str, loaded: &LoadedArtifact) -> Vec<Pending> {
        let (artifact, pending) =
            (loaded.artifact(), |id, task| Pending { id, artifact: loaded.clone(), task });
        let has_asset = |wanted: &str| artifact.assets().any(|(name, _)| name == wanted);
        let has = |task: &str| {
            artifact.entry(task).is_ok()
                && has_asset(&format!("{task}.json"))
                && has_asset("tokenizer.json")
        };
        let task = match ["generate", "embed", "transcribe", "classify"].map(has) {
            [true, ..] => Some(Task::Generate),
            [_, true, ..] => Some(Task::Embed),
            [_, _, true, _] => Some(Task::Transcribe),
            _ if artifact.entry("spell").is_ok() && has_asset("spell.json") => {
                Some(Task::Transcribe)
            }
            [.., true] => Classifier::new(loaded).ok().filter(Classifier::ranks).map(Task::Rerank),
            _ => None,
        };
        if let Some(task) = task {
            return vec![pending(id.into(), task)];
        }
        let each = artifact.entries().map(|entry| entry.name()).map(|name| {
            let is_main = name == "main" || artifact.entries().len() == 1;
            pending(
                if is_main { id.into() } else { format!("{id}:{name}") },
                Task::Entry(name.into()),
            )
        });
        each.collect()
    }

    /// The blocking threads that its requests may hold for long.
    pub fn threads(&self) -> usize {
        if matches!(self.task, Task::Transcribe) { ServedTranscriber::MOST_AT_ONCE } else { 0 }
    }

    pub fn warm_up(self, options: &ServerOptions, metrics: &Metrics) -> Result<Model> {
        let Pending { id, artifact, task } = self;
        let kind = match task {
            Task::Generate => ServedGenerator::new(&id, &artifact, options, metrics)
                .map(|it| Kind::Generator(it.into())),
            Task::Embed => ServedEmbedder::new(&artifact, options, metrics.batch(&id))
                .map(|it| Kind::Embedder(it.into())),
            Task::Rerank(classifier) => {
                ServedReranker::new(classifier, options, metrics.batch(&id))
                    .map(|it| Kind::Reranker(it.into()))
            }
            Task::Transcribe => {
                ServedTranscriber::new(&artifact, options).map(|it| Kind::Transcriber(it.into()))
            }
            Task::Entry(name) => ServedProgram::new(&artifact, &name, options, metrics.batch(&id))
                .map(|it| Kind::Program(it.into())),
        };
        let kind =
            kind.map_err(|reason| Error::Model { id: id.clone(), reason: reason.to_string() })?;
        let model = Model { id, kind };
        tracing::info!(
            "serving `{}` at {}",
            zmlc_runtime::shapes::Escaped(&model.id),
            model.route()
        );
        Ok(model)
    }
}
