//! Many generations at once, on one thread that batches their steps.

mod batched;
mod pages;
mod reply;
mod scheduler;
mod unbatched;

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread::JoinHandle,
};

pub use self::reply::Reply;
use self::{
    batched::Batched,
    scheduler::{Request, Runner, Scheduler},
    unbatched::Unbatched,
};
use zmlc_runtime::internal::check_not_forked;

use crate::{Error, GenerateOptions, Generator, Result, continuation::Continuation};

/// How many generations an [`Engine`] takes.
#[derive(Debug, Clone)]
pub struct EngineOptions {
    parallel: Option<usize>,
    queue: usize,
}

impl Default for EngineOptions {
    fn default() -> Self {
        EngineOptions { parallel: None, queue: 64 }
    }
}

impl EngineOptions {
    /// The most that run at once. It cannot pass the artifact's largest batch, which is the default.
    ///
    /// With 1, or with an artifact that has no batched entry, each has a whole cache of its own
    /// and they take turns. The default is then 4.
    pub fn parallel(self, count: usize) -> Self {
        Self { parallel: Some(count), ..self }
    }

    /// The most that wait beside those. The default is 64.
    pub fn queue(self, count: usize) -> Self {
        Self { queue: count, ..self }
    }
}

/// What an [`Engine`] is doing, and has done.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The generations that are running.
    pub running: usize,
    /// Those that wait, for their turn or for their caller to read on.
    pub waiting: usize,
    /// The tokens in the prompts that have been started.
    pub prompt_tokens: u64,
    /// Those of them that were in the cache already.
    pub cached_tokens: u64,
    /// The tokens that have been generated.
    pub generated_tokens: u64,
    /// The rounds in which the running generations advanced together.
    pub steps: u64,
    /// How often one had to give up its place in a full cache, and wait again.
    pub preemptions: u64,
}

/// Runs the generations of many callers together. Clones share it.
///
/// They join and leave at any step. A long prompt is read in chunks between the others' tokens, and
/// whatever start of it is still in the cache is not read again.
///
/// ```no_run
/// use zmlc_runtime::{Artifact, Platform};
/// use zmlc_text::{Engine, EngineOptions, GenerateOptions, Generator};
///
/// let generator = Generator::new(&Artifact::open("smol.zmlc")?.load(&Platform::auto()?))?;
/// let engine = Engine::new(&generator, &EngineOptions::default())?;
/// let options = GenerateOptions::default().max_tokens(32);
/// let first = engine.submit(&generator.prompt("The sky is")?, &options)?;
/// let second = engine.submit(&generator.prompt("The sea is")?, &options)?;
/// for piece in first.chain(second) {
///     print!("{}", piece?.text);
/// }
/// # Ok::<(), zmlc_text::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine(Arc<Shared>, Scope);

/// Only generations of the same scope reuse each other's tokens.
#[derive(Clone, Default, PartialEq)]
struct Scope {
    salts: Arc<[String]>,
    /// LongRoPE gives the tokens of a long text other keys.
    long: bool,
}

struct Shared {
    generator: Generator,
    parallel: usize,
    queue: usize,
    stats: Stats,
    /// The thread ends once this is dropped.
    requests: Option<mpsc::Sender<Request>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Clone, Default)]
struct Stats(Arc<Mutex<EngineStats>>);

impl Stats {
    fn lock(&self) -> MutexGuard<'_, EngineStats> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Engine {
    /// Loads and runs every program once, takes the memory of a shared cache, and starts a thread.
    /// That ends when the last clone and the last [`Reply`] are dropped.
    pub fn new(generator: &Generator, options: &EngineOptions) -> Result<Engine> {
        let EngineOptions { parallel, queue } = *options;
        if parallel == Some(0) {
            let name = "the number of parallel generations";
            return Err(Error::Option { name, value: 0.0, expected: "1 or more" });
        }
        if parallel != Some(1) && generator.model().artifact().entry(batched::ENTRY).is_ok() {
            let runner = Batched::new(generator)?;
            let parallel = runner.largest_batch().min(parallel.unwrap_or(usize::MAX));
            return Engine::start(generator, runner, [parallel, queue]);
        }
        let parallel = parallel.unwrap_or(4);
        Engine::start(generator, Unbatched::new(generator, parallel)?, [parallel, queue])
    }

    fn start(
        generator: &Generator,
        runner: impl Runner,
        [parallel, queue]: [usize; 2],
    ) -> Result<Engine> {
        let (stats, (requests, arrivals)) = (Stats::default(), mpsc::channel());
        let scheduler = Scheduler::new(generator.clone(), runner, parallel, stats.clone());
        let thread = std::thread::Builder::new().name("zmlc-engine".into());
        let thread = thread.spawn(move || scheduler.run(&arrivals));
        let thread = Some(thread.map_err(|error| Error::Engine(error.to_string()))?);
        let (generator, requests) = (generator.clone(), Some(requests));
        let shared = Shared { generator, parallel, queue, stats, requests, thread };
        Ok(Engine(Arc::new(shared), Scope::default()))
    }

    /// The same engine, for callers whose prompts must stay private. What they leave in the cache serves only
    /// those with the same `salt`, so nobody else can tell it from the time or the count of cached tokens.
    ///
    /// Salts add up: one that is given to a salted engine divides that engine's share further.
    pub fn with_cache_salt(&self, salt: impl Into<String>) -> Engine {
        let salts = self.1.salts.iter().cloned().chain([salt.into()]).collect();
        Engine(self.0.clone(), Scope { salts, long: false })
    }

    /// The model that it runs.
    pub fn generator(&self) -> &Generator {
        &self.0.generator
    }

    /// The most generations that run at once.
    pub fn parallel(&self) -> usize {
        self.0.parallel
    }

    /// Its counts at this moment.
    pub fn stats(&self) -> EngineStats {
        *self.0.stats.lock()
    }

    /// Queues a continuation of `prompt`, and returns at once. It is [`Error::QueueFull`] if there is no room.
    pub fn submit(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Reply> {
        let Shared { generator, parallel, queue, stats, requests, .. } = &*self.0;
        check_not_forked(generator.model().platform().plugin())?;
        let continuation = Continuation::new(generator, prompt, options)?;
        let (outlet, reply) = reply::channel(self.clone());
        if let Some(finish) = continuation.finish {
            outlet.end(Ok(finish));
            return Ok(reply);
        }
        let (mut stats, limit) = (stats.lock(), parallel.saturating_add(*queue));
        if stats.running + stats.waiting >= limit {
            return Err(Error::QueueFull { limit });
        }
        // If the thread has gone, the reply says so.
        let request = Request::new(continuation, self.1.clone(), outlet);
        let sent = requests.as_ref().map(|to| to.send(request).is_ok());
        stats.waiting += usize::from(sent == Some(true));
        Ok(reply)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.requests = None;
        // A process that ends while a program runs may crash.
        let plugin = self.generator.model().platform().plugin();
        self.thread.take().filter(|_| check_not_forked(plugin).is_ok()).map(JoinHandle::join);
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
