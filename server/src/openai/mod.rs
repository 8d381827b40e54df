//! OpenAI's API.

mod calls;
mod chat;
mod choices;
mod completions;
mod embeddings;
mod envelope;
mod fields;
mod images;
mod messages;
mod rerank;
pub(crate) mod responses;
mod sampling;
mod thoughts;
mod tokens;
mod tools;
mod transcriptions;
mod truncation;

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use axum::{
    Extension,
    body::Body,
    extract::{Path, State},
};
use prometheus::Histogram;
use serde_json::{Value, json};
use zmlc_runtime::LoadedArtifact;
use zmlc_text::{Engine, EngineOptions, Generator};

use self::{choices::Choices, fields::Fields};
pub(crate) use self::{
    embeddings::{ServedEmbedder, embed},
    rerank::{ServedReranker, rerank},
    tokens::{detokenize, tokenize},
    transcriptions::{ServedTranscriber, transcribe},
};
use crate::{
    ServerOptions,
    app::{App, Client, blocking_for},
    failure::{Answer, Failure, json_response},
    metrics::Metrics,
    models::{Kind, Reason},
    options::Tenant,
};

/// The most bytes in a `cache_salt`, which stays in memory with the prompt's pages.
const SALT: usize = 1024;

pub(crate) struct ServedGenerator {
    id: String,
    pub engine: Engine,
    /// The most generations that it holds.
    capacity: usize,
    speculates: Option<bool>,
    tools: Option<calls::Format>,
    first_token: Histogram,
}

impl ServedGenerator {
    pub fn new(
        id: &str,
        model: &LoadedArtifact,
        options: &ServerOptions,
        metrics: &Metrics,
    ) -> Result<Self, Reason> {
        let (generator, limits) =
            (Generator::new(model)?, options.engine.clone().queue(options.queue));
        let engine = Engine::new(
            &generator,
            &options.parallel.into_iter().fold(limits, EngineOptions::parallel),
        )?;
        if options.parallel.is_some_and(|wanted| wanted > engine.parallel()) {
            tracing::warn!(
                "`{id}` runs only {} generations at once, its largest batch\n  help: compile it with larger --batches",
                engine.parallel()
            );
        }
        if engine.capacity() < generator.context() {
            tracing::warn!(
                "`{id}` has a context of {} tokens, but its cache holds {}",
                generator.context(),
                engine.capacity()
            );
        }
        let settings = generator.settings();
        let template = settings.tool_template.as_ref().or(settings.chat_template.as_ref());
        Ok(ServedGenerator {
            id: id.into(),
            capacity: engine.parallel() + options.queue,
            speculates: options.speculates,
            tools: template.and_then(|it| calls::Format::of(it)),
            first_token: metrics.first_token(id),
            engine,
        })
    }

    /// The source of its chat template, for a chat with tools or without.
    fn template(&self, has_tools: bool) -> &str {
        let settings = self.engine.generator().settings();
        settings
            .tool_template
            .as_ref()
            .filter(|_| has_tools)
            .or(settings.chat_template.as_ref())
            .map_or("", String::as_str)
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn random_name(len: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(len).collect()
}

fn card(id: &str) -> Value {
    json!({ "id": id, "object": "model", "created": 0, "owned_by": "zmlc" })
}

pub(crate) async fn list(State(app): State<Arc<App>>) -> Answer {
    let models = app.models()?;
    let aliases = app
        .options
        .aliases
        .keys()
        .filter(|name| models.iter().all(|it| it.id != **name) && app.model(name).is_ok());
    let ids = models.iter().map(|it| &it.id).chain(aliases);
    json_response(&json!({ "object": "list", "data": ids.map(|it| card(it)).collect::<Value>() }))
}

pub(crate) async fn describe(State(app): State<Arc<App>>, Path(id): Path<String>) -> Answer {
    json_response(&app.model(&id).map(|_| card(&id))?)
}

/// The id of the model that a request names, which it need not if only one would do, and that model.
fn chosen<T>(
    app: &App,
    fields: &mut Fields<'_>,
    as_wanted: fn(&Kind) -> Option<T>,
) -> Answer<(String, T)> {
    named(app, fields.take("model")?, as_wanted)
}

fn named<T>(
    app: &App,
    id: Option<String>,
    as_wanted: fn(&Kind) -> Option<T>,
) -> Answer<(String, T)> {
    let models = app.models()?;
    let mut fitting = models.iter().filter(|model| as_wanted(&model.kind).is_some());
    let model = match (id, fitting.next(), fitting.next()) {
        (Some(id), ..) => app.model(&id)?,
        (None, Some(only), None) => only.clone(),
        _ => return Err(Fields::missing("model")),
    };
    let elsewhere = || {
        Failure::invalid(format!("the model `{}` is served at {}", model.id, model.route()))
            .param("model")
    };
    Ok((model.id.clone(), as_wanted(&model.kind).ok_or_else(elsewhere)?))
}

/// Whose generations are to start, and where.
struct Job<'a> {
    app: &'a Arc<App>,
    tenant: Tenant,
    model: &'a Arc<ServedGenerator>,
    /// The model's, with the share of its cache that the request may reuse.
    engine: Engine,
    client: &'a Client,
}

async fn generate(
    app: Arc<App>,
    tenant: Tenant,
    body: Body,
    start: fn(&Job<'_>, Fields<'_>) -> Answer<Choices>,
) -> Answer {
    let body = app.receive(body).await?;
    let choices = blocking_for(move |client| {
        let mut fields = Fields::parse(&body)?;
        let (_, model) = chosen(&app, &mut fields, |kind| {
            if let Kind::Generator(it) = kind { Some(it.clone()) } else { None }
        })?;
        let engine = model.engine.with_cache_salt(tenant.0.to_string());
        let engine = match fields.take::<String>("cache_salt")? {
            None => engine,
            Some(salt) if (1..=SALT).contains(&salt.len()) => engine.with_cache_salt(salt),
            Some(_) => {
                return Err(Fields::wrong(
                    "cache_salt",
                    format!("must have from 1 to {SALT} bytes"),
                ));
            }
        };
        start(&Job { app: &app, tenant, model: &model, engine, client }, fields)
    });
    choices.await?.respond().await
}

pub(crate) async fn complete(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    body: Body,
) -> Answer {
    generate(app, tenant, body, completions::start).await
}

pub(crate) async fn chat(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    body: Body,
) -> Answer {
    generate(app, tenant, body, chat::start).await
}

pub(crate) async fn respond(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    body: Body,
) -> Answer {
    generate(app, tenant, body, responses::start).await
}
