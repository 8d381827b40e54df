//! The Open Inference Protocol, with its extension for binary tensors.

mod program;
mod request;
mod tensors;

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
};
use serde::Deserialize;
use serde_json::json;

pub(crate) use self::program::ServedProgram;
use self::request::Request;
use crate::{
    app::{App, blocking},
    failure::{Answer, Failure, json_response},
    models::Kind,
};

/// An artifact has one version.
const VERSION: &str = "1";

#[derive(Deserialize)]
pub(crate) struct Named {
    id: String,
    version: Option<String>,
}

impl Named {
    fn check_version(&self) -> Answer<()> {
        match self.version.as_deref() {
            None | Some(VERSION) => Ok(()),
            Some(_) => Err(Failure::new(
                StatusCode::NOT_FOUND,
                format!("a model has only version {VERSION}"),
            )),
        }
    }

    fn program(&self, app: &App) -> Answer<Arc<ServedProgram>> {
        let model = app.model(&self.id)?;
        match &model.kind {
            Kind::Program(program) => self.check_version().map(|()| program.clone()),
            _ => Err(Failure::invalid(format!(
                "the model `{}` is served at {}",
                model.id,
                model.route()
            ))),
        }
    }
}

pub(crate) async fn server() -> Answer {
    json_response(
        &json!({ "name": "zmlc", "version": env!("CARGO_PKG_VERSION"), "extensions": ["binary_tensor_data"] }),
    )
}

pub(crate) async fn ready(State(app): State<Arc<App>>) -> Answer {
    app.models().and_then(|_| json_response(&json!({ "ready": true })))
}

pub(crate) async fn model_ready(State(app): State<Arc<App>>, Path(named): Path<Named>) -> Answer {
    app.model(&named.id).and_then(|_| named.check_version())?;
    json_response(&json!({ "name": named.id, "ready": true }))
}

pub(crate) async fn describe(State(app): State<Arc<App>>, Path(named): Path<Named>) -> Answer {
    let program = named.program(&app)?;
    let (inputs, outputs) = (&program.inputs, &program.outputs);
    json_response(
        &json!({ "name": named.id, "versions": [VERSION], "platform": "zmlc", "inputs": inputs, "outputs": outputs }),
    )
}

pub(crate) async fn infer(
    State(app): State<Arc<App>>,
    Path(named): Path<Named>,
    headers: HeaderMap,
    body: Body,
) -> Answer {
    let body = app.receive(body).await?;
    let program = named.program(&app)?;
    let reading = program.clone();
    let place = program.batcher.places.admit()?;
    // The body stays, so that it counts for as long as its arrays do.
    let (request, _body) =
        blocking(move || Ok((Request::parse(&reading, &headers, &body)?, body))).await?;
    let Request { inputs, reply } = request;
    let outputs = program.batcher.run(&place, inputs).await?;
    blocking(move || reply.respond(&named.id, &program, &outputs)).await
}
