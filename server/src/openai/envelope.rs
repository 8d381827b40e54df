//! What completions and chats have around their choices.

use std::sync::Arc;

use serde_json::{Value, json};
use zmlc_text::Tokenizer;

use super::{
    Job, ServedGenerator,
    choices::{Delta, Usage, Wording},
    now, random_name,
    sampling::Sampling,
};
use crate::failure::{Answer, json_response};

/// What sets those two apart.
pub(super) struct Style {
    pub id: &'static str,
    /// The `object` of a whole response, and of a stream's chunk.
    pub objects: [&'static str; 2],
    /// Also takes whether it is a part of a stream.
    pub choice: fn(&Delta, &Tokenizer, bool) -> Value,
}

pub(super) struct Envelope {
    style: &'static Style,
    model: Arc<ServedGenerator>,
    id: String,
    created: u64,
    /// Whether a stream ends with its usage.
    has_usage: bool,
}

impl Envelope {
    pub fn new(style: &'static Style, job: &Job<'_>, sampling: &Sampling) -> Envelope {
        let id = format!("{}-{}", style.id, random_name(24));
        Envelope { style, model: job.model.clone(), id, created: now(), has_usage: sampling.usage }
    }

    fn around(&self, deltas: &[Delta], usage: Option<Usage>, stream: bool) -> Value {
        let (tokenizer, object) =
            (self.model.engine.generator().tokenizer(), self.style.objects[usize::from(stream)]);
        let choices: Value =
            deltas.iter().map(|it| (self.style.choice)(it, tokenizer, stream)).collect();
        let mut body = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model.id, "choices": choices });
        if let Some(Usage { prompt, cached, new, reasoning }) = usage {
            body["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": new,
                "total_tokens": prompt + new,
                "prompt_tokens_details": { "cached_tokens": cached },
            });
            if reasoning > 0 {
                body["usage"]["completion_tokens_details"] =
                    json!({ "reasoning_tokens": reasoning });
            }
        }
        body
    }
}

fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

impl Wording for Envelope {
    fn whole(&mut self, choices: &[Delta], usage: Usage) -> Answer {
        json_response(&self.around(choices, Some(usage), false))
    }

    fn events(&mut self, delta: &Delta) -> String {
        event(self.around(std::slice::from_ref(delta), None, true))
    }

    fn end(&mut self, outcome: Answer<Usage>) -> String {
        match outcome {
            Ok(usage) => {
                String::from_iter(
                    self.has_usage.then(|| event(self.around(&[], Some(usage), true))),
                ) + "data: [DONE]\n\n"
            }
            Err(failure) => event(failure.in_openai_form()),
        }
    }
}
