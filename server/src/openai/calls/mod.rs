//! Finding the calls of tools in a model's answer.

mod format;
mod grammar;
mod syntax;
mod values;

use std::{ops::Range, sync::Arc};

use serde_json::Value;

pub(super) use self::{
    format::Format,
    grammar::{Demand, Offer},
};
use super::{
    random_name,
    thoughts::{THOUGHTS, may_start},
};

/// A call of a tool that was offered.
pub(super) struct Call {
    pub id: String,
    pub name: String,
    /// JSON, with its numbers as the model wrote them.
    pub arguments: String,
}

/// Lets text through until a call may start, and keeps the rest for the end.
#[derive(Clone)]
pub(super) struct Parser {
    format: Format,
    /// Those that may be called.
    tools: Arc<[Value]>,
    most_calls: usize,
    text: String,
    /// The bytes of `text` that have been let through.
    given: usize,
}

impl Parser {
    pub fn new(format: Format, tools: Arc<[Value]>, most_calls: usize) -> Parser {
        Parser { format, tools, most_calls, text: String::new(), given: 0 }
    }

    /// Gives the text that is certainly no call.
    pub fn push(&mut self, piece: &str) -> String {
        self.text += piece;
        let (held, [marker, _]) = (&self.text[self.given..], self.format.tags());
        let start = match self.format {
            Format::Llama if self.given == 0 && held.trim_start().starts_with(marker) => 0,
            Format::Llama => held.len(),
            _ => may_start(held, marker),
        };
        // White space before a call belongs to it.
        let passed = held[..start].trim_end();
        self.given += passed.len();
        passed.to_owned()
    }

    /// The rest of the text, and the calls. What only looked like a call is text.
    pub fn finish(self, follows_thought: bool) -> (String, Vec<Call>) {
        let (mut rest, mut calls, mut at) = (String::new(), Vec::new(), self.given);
        let mut add = |text: &str, follows_call: bool| {
            if follows_call && !text.is_empty() && self.given + rest.len() > 0 {
                rest.push('\n');
            }
            rest += text;
        };
        for (span, call) in self.find_calls(follows_thought) {
            add(self.text[at..span.start].trim_end(), !calls.is_empty());
            calls.push(call);
            at = span.end;
        }
        add(&self.text[at..], !calls.is_empty());
        calls.truncate(self.most_calls);
        (rest, calls)
    }

    /// The calls outside of thoughts, where they are only drafts, each with its place in the text.
    fn find_calls(&self, follows_thought: bool) -> Vec<(Range<usize>, Call)> {
        let (text, mut found) = (&self.text, Vec::new());
        // Llama's calls are the whole answer.
        if self.format == Format::Llama
            && self.format.read(text.trim_start(), &self.tools).is_none()
        {
            return found;
        }
        let last_closes = THOUGHTS.map(|[_, close]| text.rfind(close));
        // Right after a call, the next needs no marker.
        let (mut at, mut last_end) = (0, None);
        while at < text.len() {
            let (rest, mut next) = (&text[at..], text.ceil_char_boundary(at + 1));
            let follows_call = last_end == Some(at);
            if let Some(kind) = THOUGHTS.iter().position(|it| rest.starts_with(it[0])) {
                let close = THOUGHTS[kind][1];
                if last_closes[kind].is_some_and(|last| last > at) {
                    next = at + may_start(rest, close) + close.len();
                } else if follows_call || text[..at].ends_with('\n') {
                    // It was cut short. Within a line, the tag is only mentioned.
                    break;
                }
            } else if !follows_thought && THOUGHTS.iter().any(|it| rest.starts_with(it[1])) {
                // The model took its thought to be open from the start.
                found.clear();
            } else if at >= self.given
                && (follows_call || rest.starts_with(self.format.tags()[0]))
                && let Some((name, arguments, after)) = self.format.read(rest, &self.tools)
            {
                next = text.len() - after.len();
                last_end = Some(next);
                if self.tools.iter().any(|it| it["function"]["name"] == *name) {
                    // Mistral's template takes only ids of this length.
                    found.push((at..next, Call { id: random_name(9), name, arguments }));
                }
            }
            at = next;
        }
        found
    }
}

#[test]
fn calls_are_found_however_the_text_is_cut() {
    let both = r#"f{"x":"}</tool_call>"} g{}"#;
    let cases = [
        (
            Format::Qwen,
            "Wait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"}</tool_call>\"}}\n</tool_call>\n<tool_call>{\"name\": \"g\"}</tool_call>",
            "Wait.",
            both,
        ),
        (Format::Qwen, "a <tool> <tool_c ", "a <tool> <tool_c ", ""),
        (
            Format::Qwen,
            "é\n<tool_call>\n{\"name\": \"f\", \"argu",
            "é\n<tool_call>\n{\"name\": \"f\", \"argu",
            "",
        ),
        (Format::Qwen, r#"{"name": "f"}"#, r#"{"name": "f"}"#, ""),
        (
            Format::Llama,
            r#" {"name": "f", "parameters": {"x": "}</tool_call>"}}; {"name": "g", "parameters": "{}"}"#,
            "",
            both,
        ),
        (Format::Llama, r#"{"name": "Ada"}"#, r#"{"name": "Ada"}"#, ""),
        (Format::Llama, r#"Use {"name": "f"}"#, r#"Use {"name": "f"}"#, ""),
        (
            Format::Mistral,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {"x": "}</tool_call>"}}, {"name": "g", "arguments": {}}]"#,
            "",
            both,
        ),
        (
            Format::Mistral,
            r#"So[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"x": "}</tool_call>"}[TOOL_CALLS]g[ARGS]{}"#,
            "So",
            both,
        ),
        (Format::Mistral, "[1] and [TOOL", "[1] and [TOOL", ""),
        (
            Format::Qwen,
            "<tool_call>{F}</tool_call>\nAnd:\n<tool_call>{G}</tool_call> Done.",
            "And:\nDone.",
            both,
        ),
        (
            Format::Qwen,
            "Use <tool_call> so: <tool_call>{F}</tool_call><tool_call>{G}",
            "Use <tool_call> so:",
            both,
        ),
        (Format::Llama, "{F}\nAnd {this}: {G}", "And {this}:", both),
        (Format::Mistral, "[TOOL_CALLS][{F}] And [TOOL_CALLS][{G}]", "And", both),
        (Format::Phi, "<|tool_call|>[{F}, {G}]<|/tool_call|>", "", both),
        (
            Format::QwenXml,
            "So\n\n<tool_call>\n<function=f>\n<parameter=x>\n}</tool_call>\n</parameter>\n</function>\n</tool_call>\n<tool_call><function=g></function></tool_call>",
            "So",
            both,
        ),
        (Format::QwenXml, "<tool_call>\n<function=f>\n<parameter=x>\ncut", "", ""),
        (
            Format::Glm,
            "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>}</tool_call></arg_value>\n</tool_call>\n<tool_call>g</tool_call>Done",
            "Done",
            both,
        ),
        (
            Format::Lfm,
            "<|tool_call_start|>[f(x='}</tool_call>'), g()]<|tool_call_end|>Wait (a bit).",
            "Wait (a bit).",
            both,
        ),
        (
            Format::Gemma,
            "<|tool_call>call:f{x:<|\"|>}</tool_call><|\"|>}<tool_call|><|tool_call>call:g{}<tool_call|>",
            "",
            both,
        ),
        (
            Format::Gemma,
            "<|tool_call>call:g{a:{b:[1.50,true]},c:<|\"|>\"<|\"|>}<tool_call|>",
            "",
            r#"g{"a":{"b":[1.50,true]},"c":"\""}"#,
        ),
        (
            Format::DeepSeek { fenced: true },
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"x\": \"}</tool_call>\"}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            "",
            both,
        ),
        // Thoughts that no splitter has taken.
        (Format::Qwen, "<think>\n<tool_call>{G}</tool_call> no\n</think>\n\nNo.", "", ""),
        (Format::Qwen, "\n<think><tool_call>{G}</tool_call>", "", ""),
        (Format::Qwen, "Hm. <think><tool_call>{G}</tool_call></think>", "", ""),
        (Format::Qwen, "Hm.\n<think><tool_call>{G}</tool_call>", "", ""),
        (Format::Qwen, "Hm <tool_call>{G}</tool_call></think>", "", ""),
        (
            Format::Qwen,
            "<think><tool_call>{G}</think>\n<tool_call>{G}",
            "<think><tool_call>{G}</think>",
            "g{}",
        ),
        (
            Format::Qwen,
            "<tool_call>{G}</tool_call><think><tool_call>{F}</think>",
            "<think><tool_call>{F}</think>",
            "g{}",
        ),
        (Format::Qwen, "No <think> here.<tool_call>{G}", "No <think> here.", "g{}"),
        (
            Format::Qwen,
            r#"<tool_call>{"name": "g", "arguments": ["</think>"]} ."#,
            ".",
            r#"g["</think>"]"#,
        ),
        (Format::Mistral, "[THINK][TOOL_CALLS]f[ARGS]{}[/THINK]No.", "", ""),
        // A tool that was not offered.
        (Format::Qwen, "<tool_call>{H}</tool_call>", "", ""),
        (
            Format::Qwen,
            "<tool_call>{H}</tool_call><tool_call>{G}",
            "<tool_call>{H}</tool_call>",
            "g{}",
        ),
        (Format::Mistral, "[TOOL_CALLS]h[ARGS]{}", "", ""),
        (Format::Mistral, "[TOOL_CALLS][{F}, {H}, {G}]", "{H},", both),
        (Format::Mistral, "[TOOL_CALLS][{H}, {G}]", "[TOOL_CALLS][{H},", "g{}"),
        (Format::Llama, "{H}; {G}", "{H};", "g{}"),
        (Format::Llama, r#"{"example": {G}}"#, "", ""),
        (
            Format::Qwen,
            r#"<tool_call>{"name": "g", "arguments": {"a b": [89014103211118510720, 0.10, 1e999]}}"#,
            "",
            r#"g{"a b":[89014103211118510720,0.10,1e999]}"#,
        ),
    ];
    let spelled = |text: &str| {
        let text = text.replace("{F}", r#"{"name": "f", "arguments": {"x": "}</tool_call>"}}"#);
        text.replace("{G}", r#"{"name": "g"}"#).replace("{H}", r#"{"name": "h"}"#)
    };
    for (format, written, content, expected) in cases {
        let (written, content) =
            (spelled(written), spelled(if expected.is_empty() { written } else { content }));
        for len in [1, 3, 1000] {
            let mut parser = Parser::new(
                format,
                ["f", "g"].map(|it| serde_json::json!({ "function": { "name": it } })).into(),
                9,
            );
            let letters: Vec<char> = written.chars().collect();
            let text: String =
                letters.chunks(len).map(|it| parser.push(&String::from_iter(it))).collect();
            let (rest, calls) = parser.finish(false);
            let calls: Vec<String> =
                calls.iter().map(|it| format!("{}{}", it.name, it.arguments)).collect();
            assert_eq!((&*(text + &rest), &*calls.join(" ")), (&*content, expected), "{written}");
        }
    }
}
