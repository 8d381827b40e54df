//! The one loop that generates for every interface and every family.

mod beams;
mod cache;
mod channels;
pub(crate) mod continuation;
mod detokenize;
mod drafts;
mod driver;
mod generation;
pub(crate) mod generator;
mod mailbox;
mod model;
mod options;
mod reply;
mod runners;
mod scheduler;

use std::{fmt, sync::Arc};

use self::{continuation::Continuation, driver::Driver};
pub use self::{
    generation::Generation, generator::Generator, options::EngineOptions, reply::Reply,
};
use crate::{GenerateOptions, Prompt, Result};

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
    /// The guessed tokens that have been checked.
    pub drafted_tokens: u64,
    /// Those of them that were right.
    pub accepted_tokens: u64,
}

/// Runs the generations of many callers together, on a thread of its own. Clones share it.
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
pub struct Engine {
    driver: Arc<Driver>,
    generator: Generator,
    salts: Arc<[String]>,
}

impl Engine {
    /// Loads and runs every program once, and starts a thread. That ends when the last clone and the last [`Reply`] are dropped.
    ///
    /// It has a cache of its own, and takes none of the generator's options.
    pub fn new(generator: &Generator, options: &EngineOptions) -> Result<Engine> {
        let model = generator.model();
        let driver = Driver::new(
            model.clone(),
            driver::open_runner(model.setup(options, false), options)?,
            options,
        )?;
        driver.warm_up()?;
        let driver = Arc::new(driver.with_thread(options.queue)?);
        Ok(Engine { driver, generator: generator.clone(), salts: Arc::default() })
    }

    /// The same engine, for callers whose prompts must stay private. What they leave in the cache serves only
    /// those with the same `salt`, so nobody else can tell it from the time or the count of cached tokens.
    ///
    /// Salts add up: one that is given to a salted engine divides that engine's share further.
    pub fn with_cache_salt(&self, salt: impl Into<String>) -> Engine {
        Engine { salts: self.salts.iter().cloned().chain([salt.into()]).collect(), ..self.clone() }
    }

    /// The model that it runs.
    pub fn generator(&self) -> &Generator {
        &self.generator
    }

    /// The most generations that run at once.
    pub fn parallel(&self) -> usize {
        self.driver.limits.parallel
    }

    /// The most tokens that one generation can have with its prompt: the model's context, or less if the cache is smaller.
    pub fn capacity(&self) -> usize {
        self.driver.limits.longest
    }

    /// Its counts at this moment.
    pub fn stats(&self) -> EngineStats {
        self.driver.stats()
    }

    /// Queues a continuation of `prompt`, and returns at once. It is [`Error::QueueFull`](crate::Error::QueueFull) if there is no room.
    pub fn submit(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Reply> {
        self.answer(&prompt.to_vec().into(), options)
    }

    /// [`submit`](Self::submit) for a prompt that may have images.
    pub fn answer(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<Reply> {
        let continuation =
            Continuation::seeing(&self.driver.model, self.capacity(), prompt, options)?;
        let mut reply = Reply::new(&self.driver, continuation, self.salts.clone());
        reply.submit().map(|()| reply)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
