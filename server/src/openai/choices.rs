//! The generations of one request, as one response or as a stream of events.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use axum::{body::Body, http::header, response::IntoResponse};
use zmlc_text::{Finish, GenerateOptions, LogProbs, Reply, Tokenizer};

use super::{
    Job, ServedGenerator,
    calls::{Call, Parser},
    fields::Fields,
    sampling::{CHOICES, Sampling},
    thoughts::Splitter,
};
use crate::{app::blocking, failure::Answer};

/// The bytes of events after which the rest wait for the next write.
const BURST: usize = 16 << 10;

/// What has been added to one choice.
#[derive(Default)]
pub(super) struct Delta {
    pub index: usize,
    pub is_first: bool,
    pub reasoning: String,
    pub text: String,
    /// Each with the number of characters in the text before it.
    pub log_probs: Vec<(usize, LogProbs)>,
    pub calls: Vec<Call>,
    pub finish: Option<&'static str>,
}

/// The tokens of a request.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub prompt: usize,
    /// Those of the prompt that were in the cache.
    pub cached: usize,
    pub new: usize,
    /// The new ones that were of thoughts.
    pub reasoning: usize,
}

/// How one route words its response.
pub(super) trait Wording: Send {
    /// A response that is not streamed.
    fn whole(&mut self, choices: &[Delta], usage: Usage) -> Answer;

    /// The events for some news of one choice.
    fn events(&mut self, delta: &Delta) -> String;

    /// Those that end a stream.
    fn end(&mut self, outcome: Answer<Usage>) -> String;
}

pub(super) struct Prompt {
    pub input: zmlc_text::Prompt,
    /// The text that its choices start with.
    pub echo: String,
    /// Without one, all its text is the answer.
    pub reader: Option<Reader>,
}

/// Takes the thought and the calls out of a chat's answer.
#[derive(Clone)]
pub(super) struct Reader {
    pub thought: Splitter,
    pub calls: Option<Parser>,
}

impl Reader {
    fn read(&mut self, piece: &str, is_last: bool, delta: &mut Delta) {
        let [thought, answer] = self.thought.push(piece, is_last);
        delta.reasoning += &thought;
        delta.text += &self.calls.as_mut().map(|it| it.push(&answer)).unwrap_or(answer);
        if let Some(calls) = self.calls.take_if(|_| is_last) {
            let rest;
            (rest, delta.calls) = calls.finish(self.thought.has_thought);
            delta.text += &rest;
        }
    }
}

struct Choice {
    /// `None` once it has ended.
    reply: Option<Reply>,
    /// What has not been given out yet.
    delta: Delta,
    reader: Option<Reader>,
    characters: usize,
}

pub(super) struct Choices {
    model: Arc<ServedGenerator>,
    wording: Box<dyn Wording>,
    sampling: Sampling,
    choices: Vec<Choice>,
    /// When they were queued, until a token has come.
    queued: Option<Instant>,
    usage: Usage,
}

impl Choices {
    pub fn start(
        Job { model, engine, .. }: &Job<'_>,
        wording: impl Wording + 'static,
        prompts: &[Prompt],
        sampling: Sampling,
    ) -> Answer<Choices> {
        let (count, most) = (prompts.len() * sampling.n, model.capacity.min(CHOICES));
        if count > most {
            return Err(Fields::wrong(
                "n",
                format!("and the prompts make {count} choices, but there may be {most}"),
            ));
        }
        let start = |index: usize| {
            let Prompt { input, echo, reader } = &prompts[index / sampling.n];
            let seed = sampling.seed.map(|seed| seed.wrapping_add((index % sampling.n) as u64));
            let options = seed.into_iter().fold(sampling.options.clone(), GenerateOptions::seed);
            let options = model.speculates.into_iter().fold(options, GenerateOptions::speculate);
            Ok(Choice {
                reply: Some(engine.answer(input, &options)?),
                delta: Delta { index, is_first: true, text: echo.clone(), ..Delta::default() },
                reader: reader.clone(),
                characters: echo.chars().count(),
            })
        };
        Ok(Choices {
            choices: (0..count).map(start).collect::<Answer<_>>()?,
            model: Arc::clone(model),
            wording: Box::new(wording),
            sampling,
            queued: Some(Instant::now()),
            usage: Usage {
                prompt: prompts.iter().map(|it| it.input.ids.len()).sum(),
                ..Usage::default()
            },
        })
    }

    /// Moves the next piece of each choice that has one into its delta, and says whether any had.
    fn gather(&mut self, context: &mut Context<'_>) -> Answer<bool> {
        let mut has_moved = false;
        for Choice { reply: slot, delta, reader, characters } in &mut self.choices {
            let Some(reply) = slot else { continue };
            let Poll::Ready(piece) = reply.poll_next(context) else { continue };
            has_moved = true;
            if let Some(queued) = self.queued.take() {
                self.model.first_token.observe(queued.elapsed().as_secs_f64());
            }
            if let Some(piece) = piece.transpose()? {
                delta.log_probs.extend(piece.log_probs.map(|it| (*characters, it)));
                *characters += piece.text.chars().count();
                if let Some(reader) = reader {
                    self.usage.reasoning +=
                        usize::from(reader.thought.is_thinking() && piece.id.is_some());
                    reader.read(&piece.text, false, delta);
                } else {
                    delta.text += &piece.text;
                }
                continue;
            }
            reader.iter_mut().for_each(|it| it.read("", true, delta));
            delta.finish = Some(match reply.finish() {
                Some(Finish::MaxTokens | Finish::ContextFull) => "length",
                _ if delta.calls.is_empty() => "stop",
                _ => "tool_calls",
            });
            self.usage.cached +=
                if delta.index % self.sampling.n == 0 { reply.cached_tokens() } else { 0 };
            self.usage.new += reply.ids().len();
            *slot = None;
        }
        Ok(has_moved)
    }

    fn is_over(&self) -> bool {
        self.choices.iter().all(|choice| choice.reply.is_none())
    }

    /// The deltas that have something to tell.
    fn take_news(&mut self) -> Vec<Delta> {
        let mut deltas = Vec::new();
        for Choice { delta, .. } in &mut self.choices {
            let (index, finish) = (delta.index, delta.finish.take());
            // Clients expect the reason in a chunk of its own.
            let has_news = !(delta.reasoning.is_empty()
                && delta.text.is_empty()
                && delta.log_probs.is_empty()
                && delta.calls.is_empty());
            if has_news || delta.is_first && finish.is_some() {
                deltas.push(std::mem::replace(delta, Delta { index, ..Delta::default() }));
            }
            deltas.extend(finish.map(|_| Delta { index, finish, ..Delta::default() }));
        }
        deltas
    }

    /// The events that are ready, for each token, and whether they are the last.
    fn poll_events(&mut self, context: &mut Context<'_>) -> Poll<(String, bool)> {
        let mut events = String::new();
        while events.len() < BURST {
            match self.gather(context) {
                Ok(true) => {}
                Ok(false) => break,
                Err(failure) => {
                    return Poll::Ready((events + &self.wording.end(Err(failure)), true));
                }
            }
            events.extend(self.take_news().iter().map(|delta| self.wording.events(delta)));
        }
        let is_over = self.is_over();
        if is_over {
            events += &self.wording.end(Ok(self.usage));
        }
        if events.is_empty() { Poll::Pending } else { Poll::Ready((events, is_over)) }
    }

    /// Dropping the future or the response's body stops the generations.
    pub async fn respond(mut self) -> Answer {
        if !self.sampling.stream {
            std::future::poll_fn(|context| {
                while self.gather(context)? {}
                if self.is_over() { Poll::Ready(Answer::Ok(())) } else { Poll::Pending }
            })
            .await?;
            let whole = move || {
                self.wording
                    .whole(&Vec::from_iter(self.choices.into_iter().map(|it| it.delta)), self.usage)
            };
            return blocking(whole).await;
        }
        let mut open = Some(self);
        let events = futures_util::stream::poll_fn(move |context| {
            let Some(choices) = &mut open else { return Poll::Ready(None) };
            let (events, is_over) = ready!(choices.poll_events(context));
            open.take_if(|_| is_over);
            Poll::Ready(Some(Ok::<_, Infallible>(events)))
        });
        let headers =
            [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        // nginx would hold the events back.
        Ok((headers, [("x-accel-buffering", "no")], Body::from_stream(events)).into_response())
    }
}

/// A token as text, in which a part of a character is U+FFFD, and as bytes.
pub(super) fn spelled(tokenizer: &Tokenizer, id: u32) -> (String, Vec<u8>) {
    let bytes = tokenizer.bytes_of(id).unwrap_or_default();
    (String::from_utf8_lossy(&bytes).into(), bytes)
}

/// A token's log-probability and its rivals', as chats and responses give them.
pub(super) fn log_prob_json(tokenizer: &Tokenizer, of: &LogProbs) -> serde_json::Value {
    let token = |&(id, value): &(u32, f32)| {
        let (text, bytes) = spelled(tokenizer, id);
        // JSON has no infinity.
        serde_json::json!({ "token": text, "logprob": value.max(-9999.0), "bytes": bytes })
    };
    let mut entry = token(&(of.id, of.log_prob));
    entry["top_logprobs"] = of.top.iter().map(token).collect();
    entry
}
