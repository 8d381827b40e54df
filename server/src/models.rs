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

#[derive(Clone)]
pub(crate) struct Model {
    pub id: String,
    /// Its artifact's id, which its own starts with.
    pub artifact: String,
    pub kind: Kind,
}

#[derive(Clone)]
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
            Kind::Generator(_) => "/v1/completions, /v1/chat/completions and /v1/responses".into(),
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
    pub owner: String,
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
        let (artifact, pending) = (loaded.artifact(), |own, task| Pending {
            id: own,
            owner: id.into(),
            artifact: loaded.clone(),
            task,
        });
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

    pub fn warm_up(self, options: &ServerOptions, metrics: &Metrics) -> Result<Model> {
        let Pending { id, owner, artifact, task } = self;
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
        let model = Model { id, artifact: owner, kind };
        tracing::info!(
            "serving `{}` at {}",
            zmlc_runtime::shapes::Escaped(&model.id),
            model.route()
        );
        Ok(model)
    }
}
