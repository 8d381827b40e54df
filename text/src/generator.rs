use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use zmlc_runtime::{Array, Executable, LoadedArtifact, Value, shape};

use crate::{
    ChatOptions, Constraint, Error, GenerateOptions, GenerateSettings, Generation, Message, Result,
    Tokenizer,
    buckets::{Task, next_bucket},
    chooser::Chooser,
    constraint::Vocabulary,
    literal::{Guard, Marks},
    template,
};

/// The bytes that `encode` reads even if no prompt could have so many.
const COUNTABLE: usize = 1 << 20;

/// A language model that is ready to continue text. Clones share it.
///
/// Each generation runs on its caller's thread. For many at once, an [`Engine`](crate::Engine) is faster.
#[derive(Clone)]
pub struct Generator(Arc<Shared>);

struct Shared {
    task: Task,
    /// That of an encoder-decoder.
    encoder: Option<Task>,
    chooser: Option<Chooser>,
    tokenizer: Tokenizer,
    settings: GenerateSettings,
    guard: OnceLock<Guard>,
    vocabulary: OnceLock<Vocabulary>,
}

/// What a model remembers of the tokens so far.
#[derive(Default)]
pub(crate) struct State {
    cache: Option<Value>,
    /// What an encoder made of the prompt, and the prompt's length.
    memory: Option<(Value, usize)>,
    /// Lowering it forgets the later tokens.
    pub len: usize,
    /// The time spent in the model, without that of loading its programs.
    pub busy: Duration,
    /// Whether the tokens are those of a long text, for LongRoPE.
    pub long: bool,
}

impl State {
    /// A change forgets all the tokens, whose keys were rotated by the other factors.
    pub fn set_long(&mut self, long: bool) {
        if self.long != long {
            (self.long, self.len) = (long, 0);
        }
    }
}

impl Generator {
    /// Reads the tokenizer and the settings. Programs load meanwhile, or else when first used; see [`warm_up`](Self::warm_up).
    pub fn new(model: &LoadedArtifact) -> Result<Generator> {
        let task = Task::open(model, "generate", "a text generator", [1, 1])?;
        let mut settings: GenerateSettings = task.settings()?;
        let tokenizer = task.loading_meanwhile(|| Tokenizer::from_artifact(model.artifact()))?;
        settings
            .stop_ids
            .extend(tokenizer.id_of(&settings.eos_token).filter(|_| !settings.passes_eos));
        let encoder = settings
            .decoder_start
            .map(|_| Task::open(model, "encode", "an encoder-decoder", [1, 3]));
        let encoder = encoder.transpose()?;
        let ((guard, vocabulary), chooser) = (Default::default(), Chooser::of(model));
        Ok(Generator(Arc::new(Shared {
            task,
            encoder,
            chooser,
            tokenizer,
            settings,
            guard,
            vocabulary,
        })))
    }

    /// Loads and runs every program once, so that the first request is as fast as later ones.
    pub fn warm_up(&self) -> Result<()> {
        let task = self.0.encoder.as_ref().unwrap_or(&self.0.task);
        task.id_sizes().try_for_each(|sizes| {
            self.warm_up_choosing(&self.feed(&mut State::default(), &vec![0; sizes[0]])?)
        })
    }

    pub(crate) fn warm_up_choosing(&self, logits: &Value) -> Result<()> {
        self.chooser().map_or(Ok(()), |chooser| Ok(chooser.launch(logits, [])?.buffer()?.wait()?))
    }

    pub(crate) fn chooser(&self) -> Option<&Chooser> {
        self.0.chooser.as_ref()
    }

    /// How many tokens a prompt and its continuation may have together.
    pub fn context(&self) -> usize {
        self.0.settings.context
    }

    /// How many tokens the model has scores for.
    pub fn vocabulary(&self) -> usize {
        self.0.task.width()
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokenizer
    }

    /// The model's settings, whose `stop_ids` have its `eos_token` too.
    pub fn settings(&self) -> &GenerateSettings {
        &self.0.settings
    }

    pub(crate) fn model(&self) -> &LoadedArtifact {
        &self.0.task.model
    }

    /// The tokens of plain text, with any that the model expects at the start. Empty text is an error.
    ///
    /// They need not fit in the context. But a text of over 1 MiB that cannot fit, whatever it holds, is
    /// refused at once. [`Tokenizer::encode`] takes any length.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if text.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        self.0.tokenizer.encode(&self.0.tokenizer.squeezed_prompt(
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
        self.fitting(text, |text| self.0.tokenizer.encode(text))
    }

    /// The tokens of a conversation in the model's chat template, up to where its answer begins.
    /// The messages' text stays text, even if it spells a special token. It has the limit of [`encode`](Self::encode).
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        if messages.last().is_some_and(|last| last.content.is_empty()) {
            return Err(Error::EmptyPrompt);
        }
        let (text, marks) = self.render(messages, &ChatOptions::default())?;
        let text = self.0.tokenizer.squeezed_prompt(&text, self.context(), COUNTABLE)?;
        self.encode_rendered(&text, marks.as_ref())
    }

    /// [`encode_chat`](Self::encode_chat) with options, which refuses what does not fit as [`prompt`](Self::prompt) does.
    pub fn chat_prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let (text, marks) = self.render(messages, options)?;
        self.fitting(&text, |text| self.encode_rendered(text, marks.as_ref()))
    }

    fn encode_rendered(&self, text: &str, marks: Option<&Marks<'_>>) -> Result<Vec<u32>> {
        match marks {
            Some(marks) => self.0.tokenizer.encode_marked(text, marks),
            None => self.0.tokenizer.encode_bare(text),
        }
    }

    /// The text of a conversation, and its marks unless it may spell markers.
    fn render(
        &self,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<(String, Option<Marks<'_>>)> {
        let Shared { tokenizer, settings, guard, .. } = &*self.0;
        // A tool may have nothing to say.
        if messages.last().is_none_or(|last| last.content.is_empty() && last.role != "tool") {
            return Err(Error::EmptyPrompt);
        }
        options.check(messages)?;
        let mut variables = options.variables(messages);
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
        let Shared { tokenizer, settings, vocabulary, .. } = &*self.0;
        kept(vocabulary, || Vocabulary::new(tokenizer, self.vocabulary(), &settings.stop_ids))?
            .json_schema(schema)
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.tokenizer.decode(ids)
    }

    /// Starts continuing `prompt`. The work happens as the result is iterated.
    pub fn generate(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Generation> {
        Generation::new(self, prompt, options)
    }

    /// The score of each token of the vocabulary as the one after `prompt`.
    pub fn logits(&self, prompt: &[u32]) -> Result<Vec<f32>> {
        self.check(prompt)?;
        let mut state = State { long: self.0.settings.is_long(prompt.len()), ..State::default() };
        Ok(self.feed(&mut state, prompt)?.to_vec()?)
    }

    fn fitting(&self, text: &str, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<u32>> {
        let ids = self.0.tokenizer.encode_within(text, self.context(), encode)?;
        self.check(&ids).map(|()| ids)
    }

    pub(crate) fn check(&self, prompt: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.context(), self.vocabulary());
        match prompt.iter().find(|&&id| id as usize >= vocabulary) {
            Some(&id) => Err(Error::UnknownToken { id, vocabulary }),
            None if prompt.is_empty() => Err(Error::EmptyPrompt),
            None if prompt.len() > context => {
                Err(Error::PromptTooLong { tokens: prompt.len(), context })
            }
            None => Ok(()),
        }
    }

    /// Runs `ids`, which are not empty and fit in the context, and gives the logits after the last.
    pub(crate) fn feed(&self, state: &mut State, ids: &[u32]) -> Result<Value> {
        let start = state.len;
        loop {
            if let Some(logits) = self.feed_chunk(state, &ids[state.len - start..])? {
                return Ok(logits);
            }
        }
    }

    /// One call of [`feed`](Self::feed), which gives the logits if it was the last.
    pub(crate) fn feed_chunk(&self, state: &mut State, ids: &[u32]) -> Result<Option<Value>> {
        if let Some((encoder, start)) = self.0.encoder.as_ref().zip(self.0.settings.decoder_start) {
            return self.feed_decoder(state, ids, encoder, start);
        }
        let sizes: Vec<usize> = self.0.task.id_sizes().map(|sizes| sizes[0]).collect();
        // Padding is written to the cache too, where it is masked and later overwritten, so it must fit.
        let fitting = sizes.iter().copied().filter(|size| state.len + size <= self.context());
        let too_long =
            Error::PromptTooLong { tokens: state.len + ids.len(), context: self.context() };
        let size = next_bucket(fitting, ids.len(), 3).ok_or(too_long)?;
        let bucket = sizes.iter().position(|&it| it == size).unwrap_or_default();
        let (chunk, step) = (&ids[..size.min(ids.len())], self.0.task.executable(bucket)?);
        let padded = padded(chunk, size)?;
        let start = Instant::now();
        let cache = state.cache.take().map_or_else(|| step.zeros("cache"), Ok)?;
        let [logits, cache] = step
            .call((padded, state.len as i32, chunk.len() as i32, cache, self.long_input(state)))?
            .unpack()?;
        *state = State {
            cache: Some(cache),
            memory: None,
            len: state.len + chunk.len(),
            busy: state.busy + start.elapsed(),
            long: state.long,
        };
        Ok((chunk.len() == ids.len()).then_some(logits))
    }

    /// The input `long`, if the entry has it.
    fn long_input(&self, state: &State) -> Option<i32> {
        self.0.settings.original_context.map(|_| state.long.into())
    }

    pub(crate) fn for_one_token(&self) -> Result<Executable> {
        let bucket = self.0.task.id_sizes().position(|sizes| sizes == [1]);
        self.0.task.executable(bucket.unwrap_or_default())
    }

    /// Queues a call for a token that is on the device, and perhaps not chosen yet. Gives its logits.
    pub(crate) fn launch(&self, state: &mut State, id: &Value) -> Result<Value> {
        // Checking the token would wait for it, and the entry `sample` chooses only those of the vocabulary.
        let step = self.for_one_token()?.unchecked();
        let cache = state.cache.take().map_or_else(|| step.zeros("cache"), Ok)?;
        let [logits, cache] = step
            .launch((id, state.len as i32, 1, cache, self.long_input(state)))?
            .detach()?
            .unpack()?;
        (state.cache, state.len) = (Some(cache), state.len + 1);
        Ok(logits)
    }

    /// The first ids are a whole prompt. They go to the encoder, and the decoder reads `start` in their place.
    fn feed_decoder(
        &self,
        state: &mut State,
        ids: &[u32],
        encoder: &Task,
        start: u32,
    ) -> Result<Option<Value>> {
        let (step, mut began) = (self.0.task.executable(0)?, Instant::now());
        let ((memory, prompt), id, count) = match state.memory.take() {
            Some(known) => (known, ids[0], 1),
            None => {
                let sizes = encoder.id_sizes().map(|sizes| sizes[0]).zip(0..);
                let too_long = Error::PromptTooLong { tokens: ids.len(), context: self.context() };
                let (size, bucket) = sizes.filter(|it| it.0 >= ids.len()).min().ok_or(too_long)?;
                let encode = encoder.executable(bucket)?;
                began = Instant::now();
                (
                    (encode.call((padded(ids, size)?, ids.len() as i32))?, ids.len()),
                    start,
                    ids.len(),
                )
            }
        };
        let cache = state.cache.take().map_or_else(|| step.zeros("cache"), Ok)?;
        let len = state.len + count;
        let inputs = (padded(&[id], 1)?, (len - prompt) as i32, prompt as i32, &memory, cache);
        let [logits, cache] = step.call(inputs)?.unpack()?;
        let busy = state.busy + began.elapsed();
        *state =
            State { cache: Some(cache), memory: Some((memory, prompt)), len, busy, long: false };
        Ok((count == ids.len()).then_some(logits))
    }
}

/// The padding repeats the last token, since another's values might not be finite, and would reach the real ones.
fn padded(ids: &[u32], size: usize) -> Result<Array> {
    let ids = ids.iter().chain(ids.last().into_iter().cycle()).copied().take(size);
    Ok(Array::from_scalars(shape![size; i32], ids)?)
}

fn kept<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| make().map(|made| cell.get_or_init(|| made)), Ok)
}

impl std::fmt::Debug for Generator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Generator").field("context", &self.context()).finish_non_exhaustive()
    }
}
