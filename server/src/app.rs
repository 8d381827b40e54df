//! What all requests share.

use std::sync::{Arc, OnceLock};

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    Result, ServerOptions,
    failure::{Answer, Failure},
    metrics::Metrics,
    models::{Model, Pending},
};

pub(crate) struct App {
    pub options: ServerOptions,
    pub metrics: Metrics,
    /// Set once all are warm.
    models: OnceLock<Vec<Model>>,
    /// The bytes that more bodies may take.
    room: Arc<Semaphore>,
}

/// A request's body, which counts against the room for all of them until it is dropped.
pub(crate) struct Received {
    pub bytes: Vec<u8>,
    room: Option<OwnedSemaphorePermit>,
}

impl App {
    pub fn new(options: ServerOptions) -> App {
        let room = Arc::new(Semaphore::new(16 * options.max_body));
        App { options, metrics: Metrics::new(), models: OnceLock::new(), room }
    }

    pub fn warm_up(&self, models: Vec<Pending>) -> Result<()> {
        let warm = models.into_iter().map(|model| model.warm_up(&self.options, &self.metrics));
        let _ = self.models.set(warm.collect::<Result<_>>()?);
        Ok(())
    }

    pub fn models(&self) -> Answer<&[Model]> {
        let loading =
            || Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the models are still loading");
        self.models.get().map(Vec::as_slice).ok_or_else(loading)
    }

    pub fn model(&self, id: &str) -> Answer<&Model> {
        let models = self.models()?;
        models.iter().find(|model| model.id == id).ok_or_else(|| {
            let known: Vec<String> = models.iter().map(|model| format!("`{}`", model.id)).collect();
            let message = format!("there is no model `{id:.100}`; there are: {}", known.join(", "));
            Failure::new(StatusCode::NOT_FOUND, message).param("model").code("model_not_found")
        })
    }

    pub async fn receive(&self, body: Body) -> Answer<Received> {
        let ServerOptions { max_body, idle_timeout, .. } = self.options;
        let too_large = || {
            Failure::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a body may have up to {max_body} bytes"),
            )
        };
        let mut refusal = (body.size_hint().lower() > max_body as u64).then(too_large);
        let (mut chunks, mut received) =
            (body.into_data_stream(), Received { bytes: Vec::new(), room: None });
        let read = async {
            while refusal.is_none()
                && let Some(chunk) = chunks.next().await
            {
                let chunk = chunk.map_err(|error| {
                    Failure::invalid(format!("the body is incomplete: {error}"))
                })?;
                match self.room.clone().try_acquire_many_owned(chunk.len() as u32) {
                    _ if received.bytes.len() + chunk.len() > max_body => {
                        refusal = Some(too_large())
                    }
                    Err(_) => {
                        refusal = Some(Failure::busy("too many large requests are in flight"))
                    }
                    Ok(room) => received.add(&chunk, room),
                }
            }
            Ok::<(), Failure>(())
        };
        let late = |_| {
            Failure::new(
                StatusCode::REQUEST_TIMEOUT,
                format!("the body did not arrive within {idle_timeout:?}"),
            )
        };
        tokio::time::timeout(idle_timeout, read).await.map_err(late)??;
        let Some(refusal) = refusal else { return Ok(received) };
        // A client that is still sending would see only a broken connection, so the rest is read and dropped.
        tokio::spawn(tokio::time::timeout(idle_timeout, async move {
            while let Some(Ok(_)) = chunks.next().await {}
        }));
        Err(refusal)
    }
}

impl Received {
    /// Its first `len` bytes, without the byte-order mark that a file from Windows may have.
    pub fn json(&self, len: usize) -> &[u8] {
        let json = &self.bytes[..len];
        json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
    }

    fn add(&mut self, chunk: &[u8], room: OwnedSemaphorePermit) {
        self.bytes.extend_from_slice(chunk);
        match &mut self.room {
            Some(held) => held.merge(room),
            None => self.room = Some(room),
        }
    }
}

/// Runs work that takes a while off the thread that serves the connections.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Answer<T> + Send + 'static,
) -> Answer<T> {
    tokio::task::spawn_blocking(work).await.map_err(Failure::internal)?
}
