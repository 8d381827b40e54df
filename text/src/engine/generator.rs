use std::sync::{Arc, OnceLock};

use zmlc_runtime::{LoadedArtifact, Value};

use super::{
    EngineOptions, Generation, Reply,
    cache::capacity::Budget,
    continuation::{Continuation, Rules},
    driver::{Driver, open_runner},
    model::Model,
    runners::Setup,
};
use crate::{
    ChatOptions, Constraint, Error, GenerateOptions, GenerateSettings, Message, Prompt, Result,
    Tokenizer,
    chat::{
        literal::{Guard, Marks},
        template,
    },
    sampling::{constraint::Vocabulary, device::Chooser},
    task::{Task, meanwhile},
};

/// The bytes that `encode` reads even if no prompt could have so many.
const COUNTABLE: usize = 1 << 20;

/// A language model that is ready to continue text. Clones share it.
///
/// It has no thread. Whichever caller is waiting for a token runs the next step, for all its generations at once.
/// On the CPU, a generation's result depends neither on the others nor on earlier ones.
#[derive(Clone)]
pub struct Generator(Arc<Shared>);

struct Shared {
    driver: Arc<Driver>,
    guard: OnceLock<Guard>,
    vocabulary: OnceLock<Vocabulary>,
}

/// The decoder of a model whose encoder the caller runs, by its entry for one token. `meanwhile` loads the caller's programs.
pub fn decoder(
    model: &LoadedArtifact,
    (task, settings): (&Task, GenerateSettings),
    options: &EngineOptions,
    meanwhile: impl FnMut() -> bool,
) -> Result<Generator> {
    Generator::open(model, (task, settings), options, meanwhile)
}

/// Starts such a [`decoder`] on what its encoder made.
pub fn decode(
    generator: &Generator,
    (prompt, memory): (&[u32], &Arc<Value>),
    options: &GenerateOptions,
    rules: impl Rules + 'static,
) -> Result<Generation> {
    let (given, how) = ((prompt, memory.clone()), (options, Box::new(rules) as Box<dyn Rules>));
    let continuation =
        Continuation::attending(generator.model(), generator.capacity(), given, how)?;
    Ok(Generation::new(generator.reply(continuation)))
}

impl Generator {
    /// Reads the tokenizer and the settings. Programs load meanwhile, or else when first used; see [`warm_up`](Self::warm_up).
    pub fn new(model: &LoadedArtifact) -> Result<Generator> {
        Generator::with_options(model, &EngineOptions::default())
    }

    /// Like [`new`](Self::new), with a draft model or a size for the cache.
    pub fn with_options(model: &LoadedArtifact, options: &EngineOptions) -> Result<Generator> {
        let task = Task::open(model, "generate", "a text generator", [1, 1])?;
        Generator::open(model, (&task, task.settings()?), options, || false)
    }

    fn open(
        model: &LoadedArtifact,
        (task, mut settings): (&Task, GenerateSettings),
        options: &EngineOptions,
        mut preload: impl FnMut() -> bool,
    ) -> Result<Generator> {
        let (entry, budget) = (task.name, Budget::new(model, options.cache_memory));
        let setup = Setup {
            model,
            entry,
            settings: &settings,
            budget,
            parallel: options.parallel,
            is_repeatable: true,
        };
        let mut runner = open_runner(setup, options)?;
        let tokenizer = meanwhile(
            model,
            || Tokenizer::from_artifact(model.artifact()),
            || preload() || runner.preload(),
        )?;
        settings
            .stop_ids
            .extend(tokenizer.id_of(&settings.eos_token).filter(|_| !settings.passes_eos));
        let (artifact, vocabulary, chooser) = (model.clone(), task.width(), Chooser::of(model));
        let model = Arc::new(Model { artifact, entry, vocabulary, tokenizer, settings, chooser });
        let (driver, (guard, vocabulary)) =
            (Driver::new(model, runner, options)?.into(), Default::default());
        Ok(Generator(Arc::new(Shared { driver, guard, vocabulary })))
    }

    /// Loads and runs every program once, so that the first request is as fast as later ones.
    pub fn warm_up(&self) -> Result<()> {
        self.0.driver.warm_up()
    }

    /// The most generations that run at once.
    pub fn parallel(&self) -> usize {
        self.0.driver.limits.parallel
    }

    /// The most tokens that one generation can have with its prompt: the [`context`](Self::context), or less if the cache is smaller.
    pub fn capacity(&self) -> usize {
        self.0.driver.limits.longest
    }

    /// How many tokens a prompt and its continuation may have together.
    pub fn context(&self) -> usize {
        self.model().settings.context
    }

    /// How many tokens the model has scores for.
    pub fn vocabulary(&self) -> usize {
        self.model().vocabulary
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.model().tokenizer
    }

    /// The model's settings, whose `stop_ids` have its `eos_token` too.
    pub fn settings(&self) -> &GenerateSettings {
        &self.model().settings
    }

    pub(super) fn model(&self) -> &Arc<Model> {
        &self.0.driver.model
    }

    /// The tokens of plain text, with any that the model expects at the start. Empty text is an error.
    ///
    /// They need not fit in the context. But a text of over 1 MiB that cannot fit, whatever it holds, is
    /// refused at once. [`Tokenizer::encode`] takes any length.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if text.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.model().tokenizer.encode(&self.model().tokenizer.squeezed_prompt(
            text,
            self.context(),
            COUNTABLE,
        )?)
    }

    /// [`encode`](Self::encode) for a prompt. If it does not fit in the context, it is refused without being read to its end.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>> {
        if text.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.fitting(text, |text| self.model().tokenizer.encode(text))
    }

    /// The tokens of a conversation in the model's chat template, up to where its answer begins.
    /// The messages' text stays text, even if it spells a special token. It has the limit of [`encode`](Self::encode).
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        if messages.last().is_some_and(|last| last.is_empty()) {
            return Err(Error::EmptyPrompt);
        }
        refuse_images(messages)?;
        let (text, marks) = self.render(messages, &ChatOptions::default())?;
        let text = self.model().tokenizer.squeezed_prompt(&text, self.context(), COUNTABLE)?;
        self.encode_rendered(&text, marks.as_ref())
    }

    /// [`encode_chat`](Self::encode_chat) with options, which refuses what does not fit as [`prompt`](Self::prompt) does.
    pub fn chat_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        refuse_images(messages)?;
        Ok(self.conversation(messages, options)?.ids)
    }

    /// [`chat_prompt`](Self::chat_prompt) for messages that may have [images](Message::and_image). It goes to [`answer`](Self::answer).
    pub fn conversation(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt> {
        let (pictures, images) = (
            Vec::from_iter(messages.iter().flat_map(|it| &it.images)),
            self.settings().images.as_ref(),
        );
        if images.is_none() && !pictures.is_empty() {
            return Err(Error::WrongModel {
                expected: "a model that sees images",
                reason: "it has no entry `see`".into(),
            });
        }
        let (text, marks) = self.render(messages, options)?;
        let encode =
            |text: &str| self.fitting(text, |text| self.encode_rendered(text, marks.as_ref()));
        let prompt = match images.filter(|_| !pictures.is_empty()) {
            Some(images) => {
                images.prompt((&text, &pictures), (self.tokenizer(), self.context()), encode)?
            }
            None => encode(&text)?.into(),
        };
        self.model().check(&prompt.ids).map(|()| prompt)
    }

    fn encode_rendered(&self, text: &str, marks: Option<&Marks<'_>>) -> Result<Vec<u32>> {
        match marks {
            Some(marks) => marks.encode(self.tokenizer(), text),
            None => self.model().tokenizer.encode_bare(text),
        }
    }

    /// The text of a conversation, and its marks unless it may spell markers.
    fn render(
        &self,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<(String, Option<Marks<'_>>)> {
        let (Model { tokenizer, settings, .. }, guard) = (&**self.model(), &self.0.guard);
        // A tool may have nothing to say.
        if messages.last().is_none_or(|last| last.is_empty() && last.role != "tool") {
            return Err(Error::EmptyPrompt);
        }
        options.check(messages)?;
        let mut variables = options.variables(settings, messages);
        let marks = match options.control_tokens {
            true => None,
            false => {
                Some(kept(guard, || Guard::new(tokenizer, settings))?.protect(&mut variables)?)
            }
        };
        Ok((template::render(settings, variables)?, marks))
    }

    /// Holds a continuation to JSON that fits `schema`, with no white space but one after a comma or a colon.
    ///
    /// A keyword that cannot be enforced is an error, and so is a schema that is too deep or too large.
    /// The first call takes a moment to index the vocabulary.
    pub fn json_schema(&self, schema: &serde_json::Value) -> Result<Constraint> {
        self.words()?.json_schema(schema)
    }

    fn words(&self) -> Result<&Vocabulary> {
        let (Model { tokenizer, settings, .. }, vocabulary) = (&**self.model(), &self.0.vocabulary);
        kept(vocabulary, || Vocabulary::new(tokenizer, self.vocabulary(), &settings.stop_ids))
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.model().tokenizer.decode(ids)
    }

    /// Starts continuing `prompt`. The work happens as the result is iterated.
    pub fn generate(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation> {
        let continuation = Continuation::new(self.model(), self.capacity(), prompt, options)?;
        Ok(Generation::new(self.reply(continuation)))
    }

    /// [`generate`](Self::generate) for a prompt that may have images.
    pub fn answer(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<Generation> {
        Ok(Generation::new(self.reply(Continuation::seeing(
            self.model(),
            self.capacity(),
            prompt,
            options,
        )?)))
    }

    fn reply(&self, continuation: Continuation) -> Reply {
        Reply::new(&self.0.driver, continuation, Arc::default())
    }

    /// The score of each token of the vocabulary as the one after `prompt`.
    pub fn logits(&self, prompt: &[u32]) -> Result<Vec<f32>> {
        let continuation =
            Continuation::new(self.model(), self.capacity(), prompt, &GenerateOptions::default())?;
        let mut reply = self.reply(continuation.for_scores());
        reply.by_ref().try_for_each(|piece| piece.map(drop))?;
        Ok(reply.take_scores().unwrap_or_default())
    }

    fn fitting(&self, text: &str, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<u32>> {
        let ids = self.model().tokenizer.encode_within(text, self.context(), encode)?;
        self.model().check(&ids).map(|()| ids)
    }
}

/// A constraint in llguidance's Lark, in which `@s0` is the first of `schemas`, and `<[ID]>` a special token.
pub fn grammar(
    generator: &Generator,
    lark: &str,
    schemas: &[serde_json::Value],
) -> Result<Constraint> {
    generator.words()?.compile(Some(lark), schemas)
}

fn refuse_images(messages: &[Message]) -> Result<()> {
    match messages.iter().all(|it| it.images.is_empty()) {
        true => Ok(()),
        false => Err(Error::Invalid("tokens alone cannot hold the messages' images\n  help: use `conversation` and `answer`".into())),
    }
}

pub(crate) fn kept<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

impl std::fmt::Debug for Generator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generator").field("context", &self.context()).finish_non_exhaustive()
    }
}
