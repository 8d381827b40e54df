//! The paths, and what happens around every request.

use std::{sync::Arc, time::Instant};

use axum::{
    Router,
    extract::{MatchedPath, Request, State},
    http::{HeaderValue, Method, StatusCode, Uri, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::json;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::{
    app::App,
    failure::{Answer, Failure, json_response},
    inference,
    openai::{self, responses},
    repository,
};

/// A balancer asks these, without a key.
const OPEN: [&str; 3] = ["/health", "/v2/health/live", "/v2/health/ready"];

pub(crate) fn router(app: &Arc<App>) -> Router {
    let mut router = Router::new()
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .route("/v1/models", get(openai::list))
        .route("/v1/models/{*id}", get(openai::describe))
        .route("/v1/completions", post(openai::complete))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/responses", post(openai::respond))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/tokenize", post(openai::tokenize))
        .route("/detokenize", post(openai::detokenize))
        .route("/v1/embeddings", post(openai::embed))
        .route("/v1/rerank", post(openai::rerank::<1>))
        .route("/v2/rerank", post(openai::rerank::<2>))
        .route("/v1/audio/transcriptions", post(openai::transcribe::<false>))
        .route("/v1/audio/translations", post(openai::transcribe::<true>))
        .route("/v2/repository/index", post(repository::index))
        .route("/v2/repository/models/{id}/load", post(repository::change::<true>))
        .route("/v2/repository/models/{id}/unload", post(repository::change::<false>))
        .route("/v2", get(inference::server))
        .route("/v2/health/live", get(async || json_response(&json!({ "live": true }))))
        .route("/v2/health/ready", get(inference::ready));
    for model in ["/v2/models/{id}", "/v2/models/{id}/versions/{version}"] {
        router = router
            .route(model, get(inference::describe))
            .route(&format!("{model}/ready"), get(inference::model_ready))
            .route(&format!("{model}/infer"), post(inference::infer));
    }
    let router = router
        .fallback(async |uri: Uri| {
            Failure::new(StatusCode::NOT_FOUND, format!("there is no path {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method| {
            Failure::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("this path does not take {method}"),
            )
        })
        .layer(middleware::from_fn_with_state(app.clone(), around))
        .with_state(app.clone());
    if app.options.origins.is_empty() { router } else { router.layer(cors(&app.options.origins)) }
}

/// It answers a browser's preflight itself, since that has no key.
fn cors(origins: &[String]) -> CorsLayer {
    let listed = origins.iter().filter_map(|it| it.to_lowercase().parse().ok());
    CorsLayer::new()
        .allow_origin(if origins.iter().any(|it| it == "*") {
            AllowOrigin::any()
        } else {
            AllowOrigin::list(listed)
        })
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::RETRY_AFTER])
        .max_age(std::time::Duration::from_secs(600))
}

async fn health(State(app): State<Arc<App>>) -> Answer {
    app.models().and_then(|_| json_response(&json!({ "status": "ok" })))
}

async fn metrics(State(app): State<Arc<App>>) -> Answer {
    let text = crate::report::render(&app.metrics, &app.models().unwrap_or_default())
        .map_err(Failure::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}

/// Checks the key, gives a failure its body, and counts.
async fn around(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let (start, matched) = (Instant::now(), request.extensions().get::<MatchedPath>().cloned());
    let (route, is_openai) = (
        matched.as_ref().map_or("other", MatchedPath::as_str),
        !request.uri().path().starts_with("/v2") || request.uri().path() == "/v2/rerank",
    );
    let given = request.headers().get(header::AUTHORIZATION).map_or(&[][..], HeaderValue::as_bytes);
    let tenant = app.options.tenant(given);
    if let Some(tenant) = tenant {
        request.extensions_mut().insert(tenant);
    }
    let mut response = match tenant {
        None if !OPEN.contains(&route) => {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            let failure = Failure::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key");
            ([(header::WWW_AUTHENTICATE, "Bearer")], failure).into_response()
        }
        _ if request.headers().get(header::CONTENT_ENCODING).is_some_and(|it| it != "identity") => {
            Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body must not be compressed")
                .into_response()
        }
        _ => next.run(request).await,
    };
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        let body =
            if is_openai { failure.in_openai_form() } else { json!({ "error": failure.message }) };
        *response.body_mut() = body.to_string().into();
        let headers = response.headers_mut();
        headers.remove(header::CONTENT_LENGTH);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if matches!(failure.status.as_u16(), 429 | 503) {
            headers.insert(header::RETRY_AFTER, 1.into());
        }
    }
    app.metrics.answered(route, response.status(), start.elapsed());
    tracing::debug!("{route}: {}", response.status());
    response
}
