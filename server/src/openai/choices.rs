//! The generations of one request, as one response or as a stream of events.

use std::{
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use axum::{body::Body, http::header, response::IntoResponse};
use serde_json::{Value, json};
use zmlc_text::{Finish, GenerateOptions, LogProbs, Reply, Tokenizer};

use super::{
    Job, ServedGenerator,
    calls::{Call, Parser},
    fields::Fields,
    now, random_name,
    sampling::{CHOICES, Sampling},
};
use crate::{
    app::blocking,
    failure::{Answer, json_response},
};

/// The bytes of events after which the rest wait for the next write.
const BURST: usize = 16 << 10;

/// What has been added to one choice.
#[derive(Default)]
pub(super) struct Delta {
    pub index: usize,
    pub is_first: bool,
    pub text: String,
    /// Each with the number of characters in the text before it.
    pub log_probs: Vec<(usize, LogProbs)>,
    pub calls: Vec<Call>,
    pub finish: Option<&'static str>,
}

/// How one route words its responses.
pub(super) struct Wording {
    pub id: &'static str,
    /// The `object` of a whole response, and of a stream's chunk.
    pub objects: [&'static str; 2],
    /// Also takes whether it is a part of a stream.
    pub choice: fn(&Delta, &Tokenizer, bool) -> Value,
}

pub(super) struct Prompt {
    pub input: zmlc_text::Prompt,
    /// The text that its choices start with.
    pub echo: String,
    pub tools: Option<Parser>,
}

struct Choice {
    /// `None` once it has ended.
    reply: Option<Reply>,
    /// What has not been given out yet.
    delta: Delta,
    tools: Option<Parser>,
    characters: usize,
}

pub(super) struct Choices {
    model: Arc<ServedGenerator>,
    wording: &'static Wording,
    sampling: Sampling,
    choices: Vec<Choice>,
    id: String,
    created: u64,
    /// When they were queued, until a token has come.
    queued: Option<Instant>,
    /// The tokens of the prompts, those of them that were cached, and the new ones.
    usage: [usize; 3],
}

impl Choices {
    pub fn start(
        Job { model, engine, .. }: &Job<'_>,
        wording: &'static Wording,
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
            let Prompt { input, echo, tools } = &prompts[index / sampling.n];
            let seed = sampling.seed.map(|seed| seed.wrapping_add((index % sampling.n) as u64));
            let options = seed.into_iter().fold(sampling.options.clone(), GenerateOptions::seed);
            let options = model.speculates.into_iter().fold(options, GenerateOptions::speculate);
            Ok(Choice {
                reply: Some(engine.answer(input, &options)?),
                delta: Delta { index, is_first: true, text: echo.clone(), ..Delta::default() },
                tools: tools.clone(),
                characters: echo.chars().count(),
            })
        };
        Ok(Choices {
            choices: (0..count).map(start).collect::<Answer<_>>()?,
            model: Arc::clone(model),
            wording,
            sampling,
            id: format!("{}-{}", wording.id, random_name(24)),
            created: now(),
            queued: Some(Instant::now()),
            usage: [prompts.iter().map(|prompt| prompt.input.ids.len()).sum(), 0, 0],
        })
    }

    /// Moves the next piece of each choice that has one into its delta, and says whether any had.
    fn gather(&mut self, context: &mut Context<'_>) -> Answer<bool> {
        let mut has_moved = false;
        for Choice { reply: slot, delta, tools, characters } in &mut self.choices {
            let Some(reply) = slot else { continue };
            let Poll::Ready(piece) = reply.poll_next(context) else { continue };
            has_moved = true;
            if let Some(queued) = self.queued.take() {
                self.model.first_token.observe(queued.elapsed().as_secs_f64());
            }
            if let Some(piece) = piece.transpose()? {
                delta.log_probs.extend(piece.log_probs.map(|it| (*characters, it)));
                *characters += piece.text.chars().count();
                delta.text += &tools.as_mut().map_or(piece.text.clone(), |it| it.push(&piece.text));
                continue;
            }
            let rest;
            (rest, delta.calls) = tools.take().map(Parser::finish).unwrap_or_default();
            delta.text += &rest;
            delta.finish = Some(match reply.finish() {
                Some(Finish::MaxTokens | Finish::ContextFull) => "length",
                _ if delta.calls.is_empty() => "stop",
                _ => "tool_calls",
            });
            self.usage[1] +=
                if delta.index % self.sampling.n == 0 { reply.cached_tokens() } else { 0 };
            self.usage[2] += reply.ids().len();
            *slot = None;
        }
        Ok(has_moved)
    }

    fn is_over(&self) -> bool {
        self.choices.iter().all(|choice| choice.reply.is_none())
    }

    fn envelope<'a>(&self, deltas: impl IntoIterator<Item = &'a Delta>, has_usage: bool) -> Value {
        let (stream, tokenizer) = (self.sampling.stream, self.model.engine.generator().tokenizer());
        let choices: Value =
            deltas.into_iter().map(|it| (self.wording.choice)(it, tokenizer, stream)).collect();
        let (object, [prompt, cached, new]) =
            (self.wording.objects[usize::from(stream)], self.usage);
        let mut body = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model.id, "choices": choices });
        if has_usage {
            body["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": new,
                "total_tokens": prompt + new,
                "prompt_tokens_details": { "cached_tokens": cached },
            });
        }
        body
    }

    /// The deltas that have something to tell.
    fn take_news(&mut self) -> Vec<Delta> {
        let mut deltas = Vec::new();
        for Choice { delta, .. } in &mut self.choices {
            let (index, finish) = (delta.index, delta.finish.take());
            // Clients expect the reason in a chunk of its own.
            let has_news =
                !(delta.text.is_empty() && delta.log_probs.is_empty() && delta.calls.is_empty());
            if has_news || delta.is_first && finish.is_some() {
                deltas.push(std::mem::replace(delta, Delta { index, ..Delta::default() }));
            }
            deltas.extend(finish.map(|_| Delta { index, finish, ..Delta::default() }));
        }
        deltas
    }

    /// The events that are ready, one for each token, and whether they are the last.
    fn poll_events(&mut self, context: &mut Context<'_>) -> Poll<(String, bool)> {
        let (event, mut events) = (|data: Value| format!("data: {data}\n\n"), String::new());
        while events.len() < BURST {
            match self.gather(context) {
                Ok(true) => {}
                Ok(false) => break,
                Err(failure) => {
                    return Poll::Ready((events + &event(failure.in_openai_form()), true));
                }
            }
            let news = self.take_news();
            events.extend(news.iter().map(|delta| event(self.envelope([delta], false))));
        }
        let is_over = self.is_over();
        if is_over {
            events.extend(self.sampling.usage.then(|| event(self.envelope([], true))));
            events += "data: [DONE]\n\n";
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
                json_response(&self.envelope(self.choices.iter().map(|it| &it.delta), true))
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
