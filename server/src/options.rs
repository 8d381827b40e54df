use std::{collections::BTreeMap, fmt, time::Duration};

use subtle::ConstantTimeEq;
use zmlc_text::EngineOptions;

use crate::{Error, Result};

/// A server's limits, and who may use it.
#[derive(Debug, Clone)]
pub struct ServerOptions {
    pub(crate) parallel: Option<usize>,
    pub(crate) queue: usize,
    pub(crate) engine: EngineOptions,
    pub(crate) speculates: Option<bool>,
    pub(crate) keys: Vec<Key>,
    pub(crate) max_body: usize,
    pub(crate) max_connections: usize,
    pub(crate) idle_timeout: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) signals: bool,
    pub(crate) aliases: BTreeMap<String, String>,
    pub(crate) origins: Vec<String>,
    pub(crate) model_control: bool,
    pub(crate) response_store: usize,
}

impl Default for ServerOptions {
    fn default() -> Self {
        ServerOptions {
            parallel: None,
            queue: 64,
            engine: EngineOptions::default(),
            speculates: None,
            keys: Vec::new(),
            max_body: 16 << 20,
            max_connections: 1000,
            idle_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(120),
            signals: false,
            aliases: BTreeMap::new(),
            origins: Vec::new(),
            model_control: false,
            response_store: 64 << 20,
        }
    }
}

impl ServerOptions {
    /// The most requests that one model works on at once. The default is a generator's largest batch, and 16 for any other.
    pub fn parallel(self, count: usize) -> Self {
        Self { parallel: Some(count), ..self }
    }

    /// The most that wait for one model beside those. Any more are answered with 429. The default is 64.
    pub fn queue(self, count: usize) -> Self {
        Self { queue: count, ..self }
    }

    /// The most bytes for each generator's cache. The default follows from the free memory.
    pub fn cache_memory(self, bytes: u64) -> Self {
        Self { engine: self.engine.cache_memory(bytes), ..self }
    }

    /// [`GenerateOptions::speculate`](zmlc_text::GenerateOptions::speculate) for every request.
    pub fn speculate(self, speculates: bool) -> Self {
        Self { speculates: Some(speculates), ..self }
    }

    /// Answers only requests that have `Authorization: Bearer KEY`, and the health checks.
    ///
    /// Each call adds a key. Requests with different keys reuse none of each other's prompts.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.keys.push(Key(key.into()));
        self
    }

    /// The most bytes in a request's body, up to 1 GiB. The default is 16 MiB. All bodies together may have 16 times as many.
    pub fn max_body(self, bytes: usize) -> Self {
        Self { max_body: bytes, ..self }
    }

    /// The most open connections. Any more wait to be accepted. The default is 1,000.
    pub fn max_connections(self, count: usize) -> Self {
        Self { max_connections: count, ..self }
    }

    /// How long a client may take to send a request's headers, to send its body, or to take more of
    /// a response. The default is 30 s.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: timeout, ..self }
    }

    /// How long requests may go on once the server is told to stop. The default is 120 s.
    pub fn drain_timeout(self, timeout: Duration) -> Self {
        Self { drain_timeout: timeout, ..self }
    }

    /// Has the model `id` answer to `name` too, such as the one that a client always asks for.
    pub fn alias(mut self, name: impl Into<String>, id: impl Into<String>) -> Self {
        self.aliases.insert(name.into(), id.into());
        self
    }

    /// Lets the web pages of an origin such as `https://example.org` call it, or with `*` those of all. By default none may.
    pub fn cors_origin(mut self, origin: impl Into<String>) -> Self {
        self.origins.push(origin.into());
        self
    }

    /// Lets every client that may call it load and unload the artifacts of its [repository](crate::Server::repository).
    pub fn model_control(self, allowed: bool) -> Self {
        Self { model_control: allowed, ..self }
    }

    /// The most bytes of responses that it keeps for each key, for `previous_response_id`. The default is 64 MiB.
    pub fn response_store(self, bytes: usize) -> Self {
        Self { response_store: bytes, ..self }
    }

    /// Lets SIGTERM and SIGINT [stop](crate::Stopper::stop) it, and SIGHUP reload its [repository](crate::Server::repository). The process then handles them for as long as it lives.
    pub fn stop_on_signals(self, enabled: bool) -> Self {
        Self { signals: enabled, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        const DAY: Duration = Duration::from_secs(86_400);
        let is_token =
            |Key(key): &Key| !key.is_empty() && key.bytes().all(|it| it.is_ascii_graphic());
        let is_origin = |origin: &String| {
            let is_host = |host: &str| {
                !host.is_empty()
                    && host.bytes().all(|it| it.is_ascii_graphic() && !b"/*,".contains(&it))
            };
            origin == "*"
                || origin.split_once("://").is_some_and(|it| is_host(it.0) && is_host(it.1))
        };
        let limits = [
            (
                self.origins.iter().all(is_origin),
                "an origin is `*`, or like https://example.org:8443, with no path",
            ),
            (
                self.parallel.is_none_or(|it| (1..=4096).contains(&it)),
                "the parallel requests must number from 1 to 4,096",
            ),
            (self.queue <= 1 << 20, "the queue may hold up to 2^20 requests"),
            (
                self.keys.iter().all(is_token),
                "the API key must be printable ASCII, without spaces, and not empty",
            ),
            (
                (1..=1 << 30).contains(&self.max_body),
                "the largest body must be from 1 byte to 1 GiB",
            ),
            (
                (1..=1 << 20).contains(&self.max_connections),
                "the connections must number from 1 to 2^20",
            ),
            (
                !self.idle_timeout.is_zero() && self.idle_timeout <= DAY,
                "the idle timeout must be above 0 and at most a day",
            ),
            (self.drain_timeout <= DAY, "the drain timeout may be at most a day"),
        ];
        limits
            .into_iter()
            .find(|limit| !limit.0)
            .map_or(Ok(()), |limit| Err(Error::Option(limit.1)))
    }

    /// Whose request has this value of `Authorization`, if it may be served.
    pub(crate) fn tenant(&self, header: &[u8]) -> Option<Tenant> {
        match self.keys.is_empty() {
            true => Some(Tenant(0)),
            false => self.keys.iter().position(|key| key.admits(header)).map(Tenant),
        }
    }

    /// The most requests that a model other than a generator works on at once, and holds in all.
    pub(crate) fn batching(&self) -> [usize; 2] {
        let parallel = self.parallel.unwrap_or(16);
        [parallel, parallel + self.queue]
    }
}

/// The number of a request's key. Without keys, all clients are one tenant.
#[derive(Clone, Copy)]
pub(crate) struct Tenant(pub usize);

/// A secret, which is never printed.
#[derive(Clone)]
pub(crate) struct Key(String);

impl Key {
    /// Whether the value of an `Authorization` header has it.
    fn admits(&self, header: &[u8]) -> bool {
        header.split_at_checked("Bearer ".len()).is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case(b"Bearer ")
                && given.trim_ascii().ct_eq(self.0.as_bytes()).into()
        })
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}
