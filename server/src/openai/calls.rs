//! Finding the calls of tools in a model's text.

use std::{collections::BTreeMap, ops::Range};

use serde_json::value::RawValue;
use zmlc_text::internal::split_strings;

use super::random_name;

/// The tags around a model's thoughts, in which a call is only a draft.
pub(super) const THOUGHTS: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["<thinking>", "</thinking>"], ["[THINK]", "[/THINK]"]];

/// How a model writes its calls.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Format {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, after any text.
    Qwen,
    /// `{"name": ..., "parameters": ...}`, as the whole answer.
    Llama,
    /// `[TOOL_CALLS][{"name": ..., "arguments": ...}]` or `[TOOL_CALLS]name[ARGS]{...}`, after any text.
    Mistral,
}

impl Format {
    pub fn of(template: &str) -> Option<Format> {
        let signs = [
            ("[TOOL_CALLS]", Format::Mistral),
            ("<tool_call>", Format::Qwen),
            // The engine gives such a model's calls in that form.
            ("<|channel|>", Format::Qwen),
            ("ipython", Format::Llama),
        ];
        // Some of Qwen's models write their arguments as XML.
        let takes_json = template.contains("tools") && !template.contains("<function=");
        signs.into_iter().find(|(sign, _)| takes_json && template.contains(sign)).map(|it| it.1)
    }

    /// What a call starts with.
    pub fn marker(self) -> &'static str {
        match self {
            Format::Qwen => "<tool_call>",
            Format::Llama => "{",
            Format::Mistral => "[TOOL_CALLS]",
        }
    }

    /// What comes before a call's JSON, and the key of its arguments.
    pub fn opening(self) -> (&'static str, &'static str) {
        match self {
            Format::Qwen => ("<tool_call>\n", "arguments"),
            Format::Llama => ("", "parameters"),
            Format::Mistral => ("[TOOL_CALLS][", "arguments"),
        }
    }
}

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
    names: Vec<String>,
    most_calls: usize,
    text: String,
    /// The bytes of `text` that have been let through.
    given: usize,
    /// The tag that ends the thought which `text` starts with, until it has come.
    thought: Option<&'static str>,
    /// Where the text after that thought starts.
    answer: usize,
}

/// Where `text` has `tag`, or else ends with a start of it, or else its end.
fn may_start(text: &str, tag: &str) -> usize {
    let near = text.len().saturating_sub(tag.len())..text.len();
    let mut starts = near.filter(|&at| text.get(at..).is_some_and(|rest| tag.starts_with(rest)));
    text.find(tag).or_else(|| starts.next()).unwrap_or(text.len())
}

impl Parser {
    pub fn new(format: Format, names: Vec<String>, most_calls: usize) -> Parser {
        Parser {
            format,
            names,
            most_calls,
            text: String::new(),
            given: 0,
            thought: None,
            answer: 0,
        }
    }

    /// Takes the end of the prompt, since some templates open the answer's thought themselves.
    pub fn follow(&mut self, prompt: &str) {
        self.thought =
            THOUGHTS.iter().find(|it| prompt.trim_end().ends_with(it[0])).map(|it| it[1]);
    }

    /// Gives the text that is certainly no call.
    pub fn push(&mut self, piece: &str) -> String {
        self.text += piece;
        let from = self.given;
        while self.pass() {}
        self.text[from..self.given].to_owned()
    }

    /// Lets through what it can, and says whether it has just entered or left a thought.
    fn pass(&mut self) -> bool {
        let held = &self.text[self.given..];
        if let Some(close) = self.thought {
            self.given += may_start(held, close);
            let has_ended = self.text[self.given..].starts_with(close);
            if has_ended {
                self.given += close.len();
                (self.thought, self.answer) = (None, self.given);
            }
            return has_ended;
        }
        let (is_first, first) = (self.given == self.answer, held.trim_start());
        if is_first {
            self.thought = THOUGHTS.iter().find(|it| first.starts_with(it[0])).map(|it| it[1]);
            if self.thought.is_some() || THOUGHTS.iter().any(|it| it[0].starts_with(first)) {
                return self.thought.is_some();
            }
        }
        let start = match self.format {
            Format::Llama if is_first && first.starts_with(self.format.marker()) => 0,
            Format::Llama => held.len(),
            _ => may_start(held, self.format.marker()),
        };
        // White space before a call belongs to it.
        self.given += held[..start].trim_end().len();
        false
    }

    /// The rest of the text, and the calls. What only looked like a call is text.
    pub fn finish(self) -> (String, Vec<Call>) {
        let (mut rest, mut calls, mut at) = (String::new(), Vec::new(), self.given);
        let mut add = |text: &str, follows_call: bool| {
            if follows_call && !text.is_empty() && self.given + rest.len() > 0 {
                rest.push('\n');
            }
            rest += text;
        };
        for (span, call) in self.find_calls() {
            add(self.text[at..span.start].trim_end(), !calls.is_empty());
            calls.push(call);
            at = span.end;
        }
        add(&self.text[at..], !calls.is_empty());
        calls.truncate(self.most_calls);
        (rest, calls)
    }

    /// The calls outside of thoughts, each with its place in the text.
    fn find_calls(&self) -> Vec<(Range<usize>, Call)> {
        let (text, mut found) = (&self.text, Vec::new());
        // Llama's calls are the whole answer.
        let has_none =
            self.format == Format::Llama && self.call(text[self.answer..].trim_start()).is_none();
        if self.thought.is_some() || has_none {
            return found;
        }
        let last_closes = THOUGHTS.map(|[_, close]| text.rfind(close));
        // Right after a call, the next needs no marker.
        let (mut at, mut last_end) = (self.answer, None);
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
            } else if self.answer == 0 && THOUGHTS.iter().any(|it| rest.starts_with(it[1])) {
                // The model took its thought to be open from the start.
                found.clear();
            } else if at >= self.given
                && (follows_call || rest.starts_with(self.format.marker()))
                && let Some((name, arguments, after)) = self.call(rest)
            {
                let after =
                    after.trim_start_matches(|it: char| it.is_whitespace() || ",;]".contains(it));
                next = text.len()
                    - after.strip_prefix("</tool_call>").unwrap_or(after).trim_start().len();
                last_end = Some(next);
                if self.names.contains(&name) {
                    // Mistral's template takes only ids of this length.
                    found.push((at..next, Call { id: random_name(9), name, arguments }));
                }
            }
            at = next;
        }
        found
    }

    /// The name and the arguments of the call that `text` starts with, and what follows it.
    fn call<'a>(&self, text: &'a str) -> Option<(String, String, &'a str)> {
        let marked =
            text.strip_prefix(self.format.marker()).filter(|_| self.format != Format::Llama);
        let text = marked.unwrap_or(text).trim_start().trim_start_matches('[').trim_start();
        let (name, arguments, after) = if text.starts_with('{') {
            let (call, after) = leading_json(text)?;
            let call: BTreeMap<String, &RawValue> = serde_json::from_str(call.get()).ok()?;
            let arguments = call.get("arguments").or(call.get("parameters")).copied();
            (serde_json::from_str(call.get("name")?.get()).ok()?, arguments, after)
        } else {
            let (name, rest) = marked.and(text.split_once('['))?;
            let rest = rest
                .strip_prefix("CALL_ID]")
                .map_or(Some(rest), |id| Some(id.split_once('[')?.1))?;
            let (arguments, after) = leading_json(rest.strip_prefix("ARGS]")?)?;
            (name.trim().to_owned(), Some(arguments), after)
        };
        Some((name, arguments.filter(|it| it.get() != "null").map_or("{}".into(), compact), after))
    }
}

/// The JSON value that `text` starts with, and what follows it.
fn leading_json(text: &str) -> Option<(&RawValue, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

/// JSON without white space, which some models write into a string.
fn compact(arguments: &RawValue) -> String {
    let inner =
        serde_json::from_str(arguments.get()).ok().and_then(|it| RawValue::from_string(it).ok());
    let parts = split_strings(inner.as_deref().unwrap_or(arguments).get());
    parts
        .map(
            |(part, is_string)| {
                if is_string { part.to_owned() } else { part.split_whitespace().collect() }
            },
        )
        .collect()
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
        // Thoughts.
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
        (Format::Llama, "<think>{F}</think> {G}", "<think>{F}</think>", "g{}"),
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
            let mut parser = Parser::new(format, vec!["f".into(), "g".into()], 9);
            let letters: Vec<char> = written.chars().collect();
            let text: String =
                letters.chunks(len).map(|it| parser.push(&String::from_iter(it))).collect();
            let (rest, calls) = parser.finish();
            let calls: Vec<String> =
                calls.iter().map(|it| format!("{}{}", it.name, it.arguments)).collect();
            assert_eq!((&*(text + &rest), &*calls.join(" ")), (&*content, expected), "{written}");
        }
    }
}

#[test]
fn a_thought_that_the_prompt_opens_is_streamed_and_has_no_calls() {
    let (mut parser, draft) =
        (Parser::new(Format::Qwen, vec!["f".into()], 9), r#"<tool_call>{"name": "f"}"#);
    parser.follow("assistant\n<think>\n");
    assert_eq!(parser.push(draft), draft);
    assert!(parser.clone().finish().1.is_empty());
    assert_eq!(parser.push(&format!("</think>{draft}")), "</think>");
    assert_eq!(parser.finish().1.len(), 1);
}
