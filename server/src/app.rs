//! What all requests share.

use std::sync::{Arc, PoisonError, RwLock, Weak};

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use zmlc_runtime::shapes::Escaped;

use crate::{
    Error, Result, ServerOptions,
    batcher::Places,
    failure::{Answer, Failure},
    metrics::Metrics,
    models::{Model, Pending},
    openai::responses::Store,
    repository::Source,
};

/// That of a thread which may load a model.
pub(crate) const STACK: usize = 16 << 20;
/// The most requests to load or unload a model that run or wait.
const CHANGES: usize = 16;

pub(crate) struct App {
    pub options: ServerOptions,
    pub metrics: Metrics,
    pub responses: Store,
    pub source: Option<Arc<Source>>,
    pub changes: Places,
    /// Set once the first are all warm.
    models: RwLock<Option<Arc<[Model]>>>,
    /// The bytes that more bodies may take.
    room: Arc<Semaphore>,
}

/// A request's body, which counts against the room for all of them until it is dropped.
pub(crate) struct Received {
    pub bytes: Vec<u8>,
    room: Option<OwnedSemaphorePermit>,
}

impl App {
    pub fn new(options: ServerOptions, source: Option<Source>) -> App {
        App {
            metrics: Metrics::new(),
            responses: Store::new(options.response_store),
            source: source.map(Arc::new),
            changes: Places::new(CHANGES),
            models: RwLock::default(),
            room: Arc::new(Semaphore::new(16 * options.max_body)),
            options,
        }
    }

    /// Warms these up, and then serves them in the place of the artifact `id`'s. Requests that have begun keep their model.
    pub fn replace(&self, id: &str, models: Vec<Pending>) -> Result<()> {
        let others = || {
            Vec::from_iter(
                self.models()
                    .iter()
                    .flat_map(|it| it.iter())
                    .filter(|it| it.artifact != id)
                    .cloned(),
            )
        };
        if let Some(taken) =
            others().into_iter().find(|old| models.iter().any(|it| it.id == old.id))
        {
            return Err(Error::Model {
                id: taken.id,
                reason: "each model needs an id of its own".into(),
            });
        } else if models.is_empty() && !id.is_empty() {
            tracing::info!("unloading `{}`", Escaped(id));
        }
        let warm = models.into_iter().map(|model| model.warm_up(&self.options, &self.metrics));
        let all = [warm.collect::<Result<_>>()?, others()];
        let all = all.into_iter().rev().flatten().collect();
        // The old ones stop their threads as they are dropped, which must not hold the lock.
        let old = self.models.write().unwrap_or_else(PoisonError::into_inner).replace(all);
        drop(old);
        Ok(())
    }

    pub fn models(&self) -> Answer<Arc<[Model]>> {
        let loading =
            || Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the models are still loading");
        self.models.read().unwrap_or_else(PoisonError::into_inner).clone().ok_or_else(loading)
    }

    /// By its id, an alias, or for `org/name` its name.
    pub fn model(&self, id: &str) -> Answer<Model> {
        let (models, meant) =
            (self.models()?, self.options.aliases.get(id).map_or(id, String::as_str));
        let mut named =
            models.iter().filter(|it| it.id.split_once('/').is_some_and(|it| it.1 == meant));
        let only = named.next().filter(|_| named.next().is_none());
        let found =
            [id, meant].into_iter().find_map(|id| models.iter().find(|model| model.id == id));
        found.or(only).cloned().ok_or_else(|| {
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

/// [`blocking_for`] on a thread of its own, for work that takes so long that it must not hold one of those few.
pub(crate) async fn apart<T: Send + 'static>(
    work: impl FnOnce(&Client) -> Answer<T> + Send + 'static,
) -> Answer<T> {
    let (waiting, (answer, answered)) = (Arc::new(()), oneshot::channel());
    let client = Client(Arc::downgrade(&waiting));
    std::thread::Builder::new()
        .stack_size(STACK)
        .spawn(move || drop(answer.send(work(&client))))
        .map_err(Failure::internal)?;
    answered.await.map_err(|_| Failure::internal("its thread panicked"))?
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
