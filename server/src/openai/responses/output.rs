//! A response's items as they grow, and the events that tell of it.

use std::sync::Arc;

use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{items, store::Stored};
use crate::{
    app::App,
    failure::{Answer, json_response},
    openai::{
        ServedGenerator,
        choices::{Delta, Usage, Wording, log_prob_json},
        now, random_name,
    },
    options::Tenant,
};

/// The items that hold text: their type, the start of their ids, and the type of their part.
type Kind = [&'static str; 3];
const THOUGHT: Kind = ["reasoning", "rs", "reasoning_text"];
const MESSAGE: Kind = ["message", "msg", "output_text"];

/// Where a response is to be stored, and the turns before its own.
pub(super) struct Keeping {
    pub app: Arc<App>,
    pub tenant: Tenant,
    pub turns: Vec<Arc<RawValue>>,
}

pub(super) struct Output {
    model: Arc<ServedGenerator>,
    /// Its `output` has the items that are done.
    response: Value,
    keeping: Option<Keeping>,
    open: Option<(Kind, String, String)>,
    log_probs: Vec<Value>,
    finish: Option<&'static str>,
    /// The number of events so far, and those that have not been taken. `None` unless it is streamed.
    events: Option<(usize, String)>,
}

impl Output {
    pub fn new(
        model: Arc<ServedGenerator>,
        response: Value,
        keeping: Option<Keeping>,
        stream: bool,
    ) -> Output {
        let events = stream.then(Default::default);
        let mut output = Output {
            model,
            response,
            keeping,
            open: None,
            log_probs: Vec::new(),
            finish: None,
            events,
        };
        for name in ["created", "in_progress"].into_iter().filter(|_| stream) {
            output.tell(name, json!({ "response": output.response }));
        }
        output
    }

    fn tell(&mut self, name: &str, mut data: Value) {
        if let Some((count, text)) = &mut self.events {
            (data["type"], data["sequence_number"]) =
                (format!("response.{name}").into(), (*count).into());
            *text += &format!("event: response.{name}\ndata: {data}\n\n");
            *count += 1;
        }
    }

    /// An event about the item that is not done yet.
    fn tell_of(&mut self, id: &str, name: &str, mut data: Value) {
        data["output_index"] = self.response["output"].as_array().map_or(0, Vec::len).into();
        if !name.starts_with("output_item") {
            data["item_id"] = id.into();
        }
        self.tell(name, data);
    }

    fn done(&mut self, item: Value) {
        self.tell_of("", "output_item.done", json!({ "item": item }));
        self.response["output"].as_array_mut().into_iter().for_each(|all| all.push(item.clone()));
    }

    fn write(&mut self, kind: Kind, text: &str, log_probs: Vec<Value>) {
        if self.open.as_ref().is_none_or(|it| it.0 != kind) {
            self.close("completed");
            let id = format!("{}_{}", kind[1], random_name(24));
            self.tell_of(
                &id,
                "output_item.added",
                json!({ "item": item(kind, &id, "in_progress", None) }),
            );
            self.tell_of(
                &id,
                "content_part.added",
                json!({ "content_index": 0, "part": part(kind, "", &[]) }),
            );
            self.open = Some((kind, id, String::new()));
        }
        let Some((kind, id, whole)) = self.open.take() else { return };
        if !text.is_empty() || !log_probs.is_empty() {
            self.tell_of(
                &id,
                &format!("{}.delta", kind[2]),
                json!({ "content_index": 0, "delta": text, "logprobs": log_probs }),
            );
        }
        self.log_probs.extend(log_probs);
        self.open = Some((kind, id, whole + text));
    }

    fn close(&mut self, status: &str) {
        let Some((kind, id, text)) = self.open.take() else { return };
        let log_probs = std::mem::take(&mut self.log_probs);
        let part = part(kind, &text, &log_probs);
        self.tell_of(
            &id,
            &format!("{}.done", kind[2]),
            json!({ "content_index": 0, "text": text, "logprobs": log_probs }),
        );
        self.tell_of(&id, "content_part.done", json!({ "content_index": 0, "part": part }));
        self.done(item(kind, &id, status, Some(part)));
    }

    fn add(&mut self, delta: &Delta) {
        if !delta.reasoning.is_empty() {
            self.write(THOUGHT, &delta.reasoning, Vec::new());
        }
        let is_writing = self.open.as_ref().is_some_and(|it| it.0 == MESSAGE);
        if !delta.text.is_empty() || is_writing {
            let tokenizer = self.model.engine.generator().tokenizer();
            let log_probs =
                delta.log_probs.iter().map(|it| log_prob_json(tokenizer, &it.1)).collect();
            self.write(MESSAGE, &delta.text, log_probs);
        }
        for call in &delta.calls {
            self.close("completed");
            let id = format!("fc_{}", random_name(24));
            let item = |status: &str, arguments: &str| json!({ "type": "function_call", "id": id, "call_id": call.id, "name": call.name, "arguments": arguments, "status": status });
            self.tell_of(&id, "output_item.added", json!({ "item": item("in_progress", "") }));
            self.tell_of(&id, "function_call_arguments.delta", json!({ "delta": call.arguments }));
            self.tell_of(
                &id,
                "function_call_arguments.done",
                json!({ "name": call.name, "arguments": call.arguments }),
            );
            self.done(item("completed", &call.arguments));
        }
        self.finish = delta.finish.or(self.finish);
    }

    /// Completes the response, and stores it. Gives its status.
    fn complete(&mut self, Usage { prompt, cached, new, reasoning }: Usage) -> &'static str {
        let status = if self.finish == Some("length") { "incomplete" } else { "completed" };
        // Clients look for a message unless there are calls.
        if self.finish == Some("stop") {
            self.write(MESSAGE, "", Vec::new());
        }
        self.close(status);
        let response = &mut self.response;
        (response["status"], response["completed_at"]) =
            (status.into(), json!((status == "completed").then(now)));
        response["incomplete_details"] =
            json!((status == "incomplete").then(|| json!({ "reason": "max_output_tokens" })));
        response["usage"] = json!({
            "input_tokens": prompt,
            "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
            "output_tokens": new,
            "output_tokens_details": { "reasoning_tokens": reasoning },
            "total_tokens": prompt + new,
        });
        response["store"] =
            self.keeping.take().and_then(|it| it.keep(response)).unwrap_or(false).into();
        status
    }

    fn take_events(&mut self) -> String {
        self.events.as_mut().map(|it| std::mem::take(&mut it.1)).unwrap_or_default()
    }
}

impl Keeping {
    /// Says whether it is stored.
    fn keep(mut self, response: &Value) -> Option<bool> {
        for turn in items::turns(&response["output"].to_string()).ok()? {
            self.turns.push(to_raw_value(&turn).ok()?.into());
        }
        let stored = Stored { response: to_raw_value(response).ok()?, turns: self.turns };
        Some(self.app.responses.put(self.tenant, response["id"].as_str()?, stored))
    }
}

fn part(kind: Kind, text: &str, log_probs: &[Value]) -> Value {
    match kind {
        MESSAGE => {
            json!({ "type": kind[2], "text": text, "annotations": [], "logprobs": log_probs })
        }
        _ => json!({ "type": kind[2], "text": text }),
    }
}

fn item(kind: Kind, id: &str, status: &str, part: Option<Value>) -> Value {
    let (key, value) =
        if kind == MESSAGE { ("role", json!("assistant")) } else { ("summary", json!([])) };
    json!({ "type": kind[0], "id": id, "status": status, key: value, "content": Vec::from_iter(part) })
}

impl Wording for Output {
    fn whole(&mut self, choices: &[Delta], usage: Usage) -> Answer {
        choices.iter().for_each(|it| self.add(it));
        self.complete(usage);
        json_response(&self.response)
    }

    fn events(&mut self, delta: &Delta) -> String {
        self.add(delta);
        self.take_events()
    }

    fn end(&mut self, outcome: Answer<Usage>) -> String {
        let status = outcome.map(|usage| self.complete(usage)).unwrap_or_else(|failure| {
            self.close("incomplete");
            (self.response["status"], self.response["error"]) =
                ("failed".into(), json!({ "code": "server_error", "message": failure.message }));
            "failed"
        });
        self.tell(status, json!({ "response": self.response }));
        self.take_events()
    }
}
