//! The answer to a request that cannot be served.

use std::fmt::Display;

use axum::{
    Extension,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) type Answer<T = Response> = Result<T, Failure>;

#[derive(Debug, Clone)]
pub(crate) struct Failure {
    pub status: StatusCode,
    pub message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Display) -> Failure {
        // A message may quote what the client sent.
        let message = message.to_string().chars().take(2000).collect();
        Failure { status, message, param: None, code: None }
    }

    pub fn invalid(message: impl Display) -> Failure {
        Failure::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn busy(message: impl Display) -> Failure {
        let failure =
            Failure::new(StatusCode::TOO_MANY_REQUESTS, format!("{message}; try again soon"));
        failure.code("rate_limit_exceeded")
    }

    pub fn internal(message: impl Display) -> Failure {
        tracing::error!("a request failed: {message}");
        Failure::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// Names the parameter that is at fault.
    pub fn param(self, name: &str) -> Failure {
        Failure { param: Some(name.chars().take(100).collect()), ..self }
    }

    /// The same for a route whose parameter has another name. An index into it is dropped, since the lists differ.
    pub fn renamed(self, [old, new]: [&str; 2]) -> Failure {
        match self.param.as_ref().filter(|it| it.split('[').next() == Some(old)) {
            Some(own) => Failure {
                message: self.message.replacen(&format!("`{own}`"), &format!("`{new}`"), 1),
                ..self.clone()
            }
            .param(new),
            None => self,
        }
    }

    pub fn code(self, code: &'static str) -> Failure {
        Failure { code: Some(code), ..self }
    }

    pub fn in_openai_form(&self) -> Value {
        let kind = match self.status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

/// The response has no body yet, since that depends on the protocol.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

impl From<zmlc_text::Error> for Failure {
    fn from(error: zmlc_text::Error) -> Failure {
        use zmlc_text::Error::*;
        // The later lines are help for whoever compiles the model.
        let message = error.to_string().split("\n  help: ").next().unwrap_or_default().to_owned();
        match error {
            QueueFull { .. } => Failure::busy(message),
            PromptTooLong { .. } | TextTooLong { .. } | CacheTooSmall { .. } => {
                Failure::invalid(message).code("context_length_exceeded")
            }
            Runtime(_) | WrongModel { .. } | NotFinite | Engine(_) => Failure::internal(message),
            _ => Failure::invalid(message),
        }
    }
}

impl From<zmlc_media::Error> for Failure {
    fn from(error: zmlc_media::Error) -> Failure {
        match error {
            zmlc_media::Error::Model(error) => Failure::internal(error),
            _ => Failure::invalid(error),
        }
    }
}

impl From<zmlc_runtime::Error> for Failure {
    fn from(error: zmlc_runtime::Error) -> Failure {
        use zmlc_runtime::Error::*;
        match error {
            Arguments { .. } | WrongShape { .. } | Shape(_) | Check { .. } => {
                Failure::invalid(error)
            }
            _ => Failure::internal(error),
        }
    }
}

pub(crate) fn json_response(body: &impl Serialize) -> Answer {
    let body = serde_json::to_vec(body).map_err(Failure::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}
