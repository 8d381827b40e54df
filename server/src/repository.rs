//! Loading, replacing and unloading models while the server runs.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
};

use axum::{
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, StatusCode, header},
};
use serde_json::{Value, json};
use zmlc_runtime::{LoadedArtifact, shapes::Escaped};

use crate::{
    Error, Result,
    app::{App, apart},
    failure::{Answer, Failure, json_response},
    models::Pending,
};

/// Why a [`Repository`] has failed.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Where a server finds its artifacts, such as a folder.
pub trait Repository: Send + Sync + 'static {
    /// The id of each that it has now, with any text that changes when the artifact does.
    fn list(&self) -> Result<Vec<(String, String)>, Cause>;

    /// One of those.
    fn open(&self, id: &str) -> Result<LoadedArtifact, Cause>;
}

/// A repository, and the versions of its artifacts that were loaded last.
pub(crate) struct Source {
    repository: Box<dyn Repository>,
    /// It is held during a change, so that they come one at a time.
    loaded: Mutex<BTreeMap<String, String>>,
}

fn failed(id: &str) -> impl FnOnce(Cause) -> Error {
    move |cause| Error::Model { id: id.into(), reason: cause.to_string() }
}

impl Source {
    /// It gives each artifact to `add`.
    pub fn new(
        repository: Box<dyn Repository>,
        mut add: impl FnMut(&str, &LoadedArtifact) -> Result<()>,
    ) -> Result<Source> {
        let listed = repository.list().map_err(Error::Repository)?;
        listed
            .iter()
            .try_for_each(|(id, _)| add(id, &repository.open(id).map_err(Error::Repository)?))?;
        Ok(Source { repository, loaded: BTreeMap::from_iter(listed).into() })
    }

    /// The old version serves until the new one is warm, and stays if that fails.
    fn load(&self, app: &App, id: &str) -> Result<()> {
        app.replace(id, Pending::all(id, &self.repository.open(id).map_err(failed(id))?))
    }

    /// Loads what is new or has changed, and unloads what is gone.
    pub fn follow(&self, app: &App) {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let listed = match self.repository.list() {
            Ok(listed) => BTreeMap::from_iter(listed),
            Err(cause) => return tracing::error!("{cause}"),
        };
        loaded.retain(|id, _| listed.contains_key(id) || app.replace(id, Vec::new()).is_err());
        for (id, version) in listed {
            if loaded.get(&id) != Some(&version) {
                match self.load(app, &id) {
                    Ok(()) => drop(loaded.insert(id, version)),
                    Err(error) => tracing::error!("{error}"),
                }
            }
        }
        tracing::info!("reloaded");
    }

    /// One that is unloaded so stays unloaded until its artifact changes.
    fn change(&self, app: &App, id: &str, loads: bool) -> Answer<()> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if !loads {
            let model = app.model(id)?;
            return app.replace(&model.artifact, Vec::new()).map_err(Failure::internal);
        }
        let unknown = || {
            Failure::new(
                StatusCode::NOT_FOUND,
                format!("there is no artifact `{:.100}` to load", Escaped(id).to_string()),
            )
        };
        let version = BTreeMap::from_iter(self.repository.list().map_err(Failure::internal)?)
            .remove(id)
            .ok_or_else(unknown)?;
        self.load(app, id).map_err(Failure::invalid)?;
        loaded.insert(id.into(), version);
        Ok(())
    }
}

/// The source, if this client may control it.
fn controlled<'a>(app: &'a App, headers: &HeaderMap) -> Answer<&'a Arc<Source>> {
    let refusal = |why: &str| Failure::new(StatusCode::FORBIDDEN, why);
    // Any web page can make a browser post to this machine.
    if headers.contains_key(header::ORIGIN) {
        return Err(refusal("a web page may not load or unload models"));
    }
    app.models()?;
    let source = app.source.as_ref().filter(|_| app.options.model_control);
    source.ok_or_else(|| refusal("clients may load and unload models only if the server was started with --model-control"))
}

pub(crate) async fn index(State(app): State<Arc<App>>, headers: HeaderMap) -> Answer {
    let source = controlled(&app, &headers)?.clone();
    let listed =
        crate::app::blocking(move || source.repository.list().map_err(Failure::internal)).await?;
    let models = app.models()?;
    let state = |id: &String| {
        if models.iter().any(|it| it.artifact == *id) { "READY" } else { "UNAVAILABLE" }
    };
    json_response(
        &listed.iter().map(|(id, _)| json!({ "name": id, "state": state(id) })).collect::<Value>(),
    )
}

pub(crate) async fn change<const LOADS: bool>(
    State(app): State<Arc<App>>,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    let (source, body) = (controlled(&app, &headers)?.clone(), app.receive(body).await?);
    // Triton's clients may send a model's files and config.
    let has_parameters = || {
        serde_json::from_slice::<Value>(&body.bytes[..body.bytes.len().min(1 << 10)])
            .ok()
            .is_none_or(|it| it["parameters"].as_object().is_some_and(|it| !it.is_empty()))
    };
    if LOADS && !body.bytes.is_empty() && has_parameters() {
        return Err(Failure::invalid(
            "`parameters` is not supported: a model is loaded from the server's own files",
        ));
    }
    let place = app.changes.admit()?;
    apart(move |_| source.change(&app, &id, LOADS).map(|()| drop(place))).await?;
    json_response(&json!({}))
}
