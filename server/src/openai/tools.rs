//! The tools of a request, and finding their calls in a model's text.

use serde_json::{Value, json};
use zmlc_text::{Tokenizer, ToolCall};

use super::{fields::Fields, random_name};
use crate::failure::Answer;

pub(super) const NO_FORMAT: &str =
    ": the model's chat template has no tools in the Qwen, Llama 3 or Mistral format";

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
            ("ipython", Format::Llama),
        ];
        // Some of Qwen's models write their arguments as XML.
        let takes_json = template.contains("tools") && !template.contains("<function=");
        signs.into_iter().find(|(sign, _)| takes_json && template.contains(sign)).map(|it| it.1)
    }

    /// What a call starts with.
    fn marker(self) -> &'static str {
        match self {
            Format::Qwen => "<tool_call>",
            Format::Llama => "{",
            Format::Mistral => "[TOOL_CALLS]",
        }
    }

    /// What comes before a call's JSON, and the key of its arguments.
    fn opening(self) -> (&'static str, &'static str) {
        match self {
            Format::Qwen => ("<tool_call>\n", "arguments"),
            Format::Llama => ("", "parameters"),
            Format::Mistral => ("[TOOL_CALLS][", "arguments"),
        }
    }
}

pub(super) struct Tools {
    format: Format,
    definitions: Vec<Value>,
    /// Those of which one must be called.
    forced: Option<Vec<Value>>,
    most_calls: usize,
}

impl Tools {
    /// `None` if the model is to call none.
    pub fn take(format: Option<Format>, fields: &mut Fields<'_>) -> Answer<Option<Tools>> {
        let definitions: Vec<Value> = fields.tree("tools")?.unwrap_or_default();
        let choice: Value = fields.tree("tool_choice")?.unwrap_or("auto".into());
        let most_calls =
            if fields.take("parallel_tool_calls")? == Some(false) { 1 } else { usize::MAX };
        if definitions
            .iter()
            .any(|tool| tool["type"] != "function" || !tool["function"]["name"].is_string())
        {
            return Err(Fields::wrong(
                "tools",
                "must each have the type `function`, and a `function` with a `name`",
            ));
        }
        let named = |tool: &&Value| {
            choice == "required" || tool["function"]["name"] == choice["function"]["name"]
        };
        let forced = (choice != "auto")
            .then(|| definitions.iter().filter(named).cloned().collect::<Vec<_>>());
        if choice == "none" || choice == "auto" && definitions.is_empty() {
            return Ok(None);
        } else if forced.as_ref().is_some_and(Vec::is_empty) {
            return Err(Fields::wrong(
                "tool_choice",
                "must be `none`, `auto`, `required` with some `tools`, or one of those",
            ));
        } else if forced.is_none()
            && definitions.iter().any(|tool| tool["function"]["strict"] == true)
        {
            return Err(Fields::unsupported(
                "tools",
                " with `strict`, unless `tool_choice` is `required` or a function",
            ));
        }
        let format = format.ok_or_else(|| Fields::unsupported("tools", NO_FORMAT))?;
        Ok(Some(Tools { format, definitions, forced, most_calls }))
    }

    pub fn definitions(&self) -> Vec<Value> {
        self.definitions.clone()
    }

    /// Whether the marker would otherwise be left out of the text.
    pub fn needs_special_tokens(&self, tokenizer: &Tokenizer) -> bool {
        tokenizer.id_of(self.format.marker()).is_some_and(|id| tokenizer.is_special(id))
    }

    /// If there must be a call, the text that opens it, and the schema of the rest.
    pub fn forced(&self) -> Option<(&'static str, Value)> {
        let ((opening, key), mut schema) = (self.format.opening(), json!({ "$defs": {} }));
        let call = |(index, tool): (usize, &Value)| {
            let (function, place) = (&tool["function"], format!("#/$defs/{index}"));
            let given = function.get("parameters").filter(|it| !it.is_null()).cloned();
            let mut parameters =
                given.unwrap_or(json!({ "type": "object", "additionalProperties": false }));
            move_references(&mut parameters, &place);
            schema["$defs"][index.to_string()] = parameters;
            let properties =
                json!({ "name": { "const": function["name"] }, key: { "$ref": place } });
            json!({ "type": "object", "properties": properties, "required": ["name", key], "additionalProperties": false })
        };
        let calls: Value = self.forced.as_ref()?.iter().enumerate().map(call).collect();
        schema["anyOf"] = calls;
        Some((opening, schema))
    }

    pub fn parser(&self) -> Parser {
        let names = self.definitions.iter().map(|tool| tool["function"]["name"].clone()).collect();
        let held = if self.forced.is_some() { self.format.opening().0 } else { "" }.into();
        Parser { format: self.format, names, most_calls: self.most_calls, held, has_text: false }
    }
}

/// Keeps a schema's references to its own parts right, once it lies at `place` in another.
fn move_references(schema: &mut Value, place: &str) {
    if let Some(Value::String(target)) = schema.get_mut("$ref")
        && target.starts_with('#')
    {
        target.replace_range(..1, place);
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|it| move_references(it, place)),
        Value::Object(fields) => fields.values_mut().for_each(|it| move_references(it, place)),
        _ => {}
    }
}

/// Lets text through until a call may start, and keeps the rest for the end.
#[derive(Clone)]
pub(super) struct Parser {
    format: Format,
    names: Vec<Value>,
    most_calls: usize,
    held: String,
    has_text: bool,
}

impl Parser {
    /// Gives the text that is certainly no call.
    pub fn push(&mut self, piece: &str) -> String {
        self.held += piece;
        let (held, marker) = (&self.held, self.format.marker());
        let start = match self.format {
            Format::Llama if !self.has_text && held.trim_start().starts_with(marker) => 0,
            Format::Llama => held.len(),
            _ => held.find(marker).unwrap_or_else(|| {
                let mut starts = held.char_indices().map(|it| it.0);
                starts.find(|&at| marker.starts_with(&held[at..])).unwrap_or(held.len())
            }),
        };
        // White space before a call belongs to it.
        let text: String = self.held.drain(..held[..start].trim_end().len()).collect();
        self.has_text |= !text.is_empty();
        text
    }

    /// The rest of the text, and the calls. What only looked like a call is text.
    pub fn finish(self) -> (String, Vec<ToolCall>) {
        let (mut rest, mut calls) = (self.held.trim_start(), Vec::new());
        while rest.starts_with(self.format.marker()) || !calls.is_empty() {
            let Some((call, after)) = self.call(rest) else { break };
            calls.push(call);
            let after =
                after.trim_start_matches(|it: char| it.is_whitespace() || ",;]".contains(it));
            rest = after.strip_prefix("</tool_call>").unwrap_or(after).trim_start();
        }
        calls.truncate(self.most_calls);
        (if calls.is_empty() { &self.held } else { rest }.to_owned(), calls)
    }

    /// The call at the start of `text`, and what follows it.
    fn call<'a>(&self, text: &'a str) -> Option<(ToolCall, &'a str)> {
        let marked =
            text.strip_prefix(self.format.marker()).filter(|_| self.format != Format::Llama);
        let text = marked.unwrap_or(text).trim_start().trim_start_matches('[');
        let named = text.split_once("[ARGS]").filter(|_| !text.trim_start().starts_with('{'));
        let json = named.map_or(text, |it| it.1);
        let mut values = serde_json::Deserializer::from_str(json).into_iter::<Value>();
        let mut call = values.next()?.ok()?;
        if let Some((name, _)) = named {
            call = json!({ "name": name.split("[CALL_ID]").next()?.trim(), "arguments": call });
        }
        // Nothing else tells Llama's calls from an answer in JSON.
        (self.format != Format::Llama || self.names.contains(&call["name"])).then_some(())?;
        let arguments =
            call.get("arguments").or(call.get("parameters")).cloned().unwrap_or(json!({}));
        let parsed = arguments.as_str().and_then(|text| serde_json::from_str(text).ok());
        // Mistral's template takes only ids of this length.
        let call =
            ToolCall::new(random_name(9), call["name"].as_str()?, parsed.unwrap_or(arguments));
        Some((call, &json[values.byte_offset()..]))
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
    ];
    for (format, written, content, expected) in cases {
        for len in [1, 3, 1000] {
            let names = vec!["f".into(), "g".into()];
            let mut parser =
                Parser { format, names, most_calls: 9, held: String::new(), has_text: false };
            let letters: Vec<char> = written.chars().collect();
            let text: String =
                letters.chunks(len).map(|it| parser.push(&String::from_iter(it))).collect();
            let (rest, calls) = parser.finish();
            let calls: Vec<String> =
                calls.iter().map(|it| format!("{}{}", it.name, it.arguments)).collect();
            assert_eq!((&*(text + &rest), &*calls.join(" ")), (content, expected), "{written}");
        }
    }
}
