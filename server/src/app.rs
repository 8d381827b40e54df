//! What all requests share.

use std::sync::{Arc, OnceLock, Weak};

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

/// Tells blocking work whether its answer is still wanted.
pub(crate) struct Client(Weak<()>);

impl Client {
    pub fn is_waiting(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Fails once it has gone.
    pub fn check(&self) -> Answer<()> {
        self.is_waiting().then_some(()).ok_or_else(|| Failure::invalid("the client has gone"))
    }
}

/// Runs work that takes a while off the thread that serves the connections. Dropping the future withdraws it, unless it has started.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Answer<T> + Send + 'static,
) -> Answer<T> {
    blocking_for(|_| work()).await
}

/// [`blocking`] for work that can stop midway.
pub(crate) async fn blocking_for<T: Send + 'static>(
    work: impl FnOnce(&Client) -> Answer<T> + Send + 'static,
) -> Answer<T> {
    let waiting = Arc::new(());
    let client = Client(Arc::downgrade(&waiting));
    let wanted = move || client.check().and_then(|()| work(&client));
    tokio::task::spawn_blocking(wanted).await.map_err(Failure::internal)?
}

#[test]
fn work_sees_that_its_client_has_gone() {
    use std::sync::mpsc;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(1).build().unwrap();
    let (_entered, (seen, log), (release, held)) =
        (runtime.enter(), mpsc::channel(), mpsc::channel());
    let never = seen.clone();
    let mut started = Box::pin(blocking_for(move |client| {
        seen.send(client.is_waiting()).unwrap();
        held.recv().unwrap();
        seen.send(client.is_waiting()).map_err(Failure::internal)
    }));
    let queued = blocking(move || never.send(true).map_err(Failure::internal));
    assert!(futures_util::FutureExt::now_or_never(&mut started).is_none());
    assert!(log.recv().unwrap() && futures_util::FutureExt::now_or_never(queued).is_none());
    drop(started);
    release.send(()).unwrap();
    assert_eq!(Vec::from_iter(log), [false]);
}
