//! The ways in which families write a call. docs/http.md shows each.

use serde_json::{Value, json};

/// DeepSeek's tags around all calls, around each, and after its name.
pub(super) const CALLS: [&str; 2] = ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"];
pub(super) const CALL: [&str; 2] = ["<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"];
pub(super) const SEPARATOR: &str = "<｜tool▁sep｜>";
/// What Gemma 4 has on both sides of a string.
pub(super) const QUOTE: &str = "<|\"|>";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::openai) enum Format {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`.
    Qwen,
    /// The same, as the engine gives gpt-oss's messages to functions.
    Channels,
    /// `<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`.
    QwenXml,
    /// `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`.
    Glm,
    /// `{"name": ..., "parameters": ...}`, as the whole answer.
    Llama,
    /// `[TOOL_CALLS][{"name": ..., "arguments": ...}]`.
    Mistral,
    /// `[TOOL_CALLS]f[ARGS]{...}`.
    MistralArgs,
    /// `<|tool_call|>[{"name": ..., "arguments": ...}]<|/tool_call|>`.
    Phi,
    /// A name and JSON within its tags. Up to V3, the JSON is `fenced` as in Markdown.
    DeepSeek { fenced: bool },
    /// `<|tool_call_start|>[f(x=1)]<|tool_call_end|>`.
    Lfm,
    /// `<|tool_call>call:f{x:1}<tool_call|>`.
    Gemma,
}

impl Format {
    pub fn of(template: &str) -> Option<Format> {
        if template.contains(CALLS[0]) {
            return Some(Format::DeepSeek { fenced: template.contains("```json") });
        }
        let signs = [
            ("[ARGS]", Format::MistralArgs),
            ("[TOOL_CALLS]", Format::Mistral),
            ("<function=", Format::QwenXml),
            ("<arg_key>", Format::Glm),
            ("<|tool_call>", Format::Gemma),
            ("<tool_call>", Format::Qwen),
            ("<|channel|>", Format::Channels),
            ("<|tool_call_start|>", Format::Lfm),
            ("List of tools: ", Format::Lfm),
            ("<|/tool|>", Format::Phi),
            ("ipython", Format::Llama),
        ];
        // Another family writes JSON in that tag, and has no tag around it.
        let is_known = !template.contains("<function=") || template.contains("<parameter=");
        let found = signs.into_iter().find(|it| template.contains(it.0));
        found.filter(|_| is_known && template.contains("tools")).map(|it| it.1)
    }

    /// What its calls start with, and what may close them.
    pub fn tags(self) -> [&'static str; 2] {
        match self {
            Format::Qwen | Format::Channels | Format::QwenXml | Format::Glm => {
                ["<tool_call>", "</tool_call>"]
            }
            Format::Llama => ["{", ""],
            Format::Mistral | Format::MistralArgs => ["[TOOL_CALLS]", ""],
            Format::Phi => ["<|tool_call|>", "<|/tool_call|>"],
            Format::DeepSeek { .. } => CALLS,
            Format::Lfm => ["<|tool_call_start|>", "<|tool_call_end|>"],
            Format::Gemma => ["<|tool_call>", "<tool_call|>"],
        }
    }

    /// Every tag that its calls may have.
    pub fn all_tags(self) -> Vec<&'static str> {
        let inner: &[&str] = match self {
            // The engine writes those.
            Format::Channels => return Vec::new(),
            Format::Glm => &["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
            Format::MistralArgs => &["[ARGS]", "[CALL_ID]"],
            Format::DeepSeek { .. } => &[CALL[0], CALL[1], SEPARATOR],
            Format::Gemma => &[QUOTE],
            _ => &[],
        };
        [&self.tags(), inner].concat()
    }

    /// An earlier call as the model wrote it, for the families whose templates may leave calls out.
    pub fn written(self, name: &str, arguments: &Value) -> Option<String> {
        let ([open, close], call) = (self.tags(), json!({ "name": name, "arguments": arguments }));
        Some(match self {
            Format::Qwen => format!("{open}\n{call}\n{close}"),
            Format::Phi => format!("{open}[{call}]{close}"),
            Format::Lfm => {
                let each = arguments.as_object()?.iter().map(|(key, it)| format!("{key}={it}"));
                format!("{open}[{name}({})]{close}", Vec::from_iter(each).join(", "))
            }
            _ => return None,
        })
    }

    /// What a system turn must say of the tools, where the family's templates may not show them.
    pub fn introduction(self, tools: &[Value]) -> Option<String> {
        let Format::DeepSeek { fenced } = self else { return None };
        let call = if fenced {
            format!("function{SEPARATOR}NAME\n```json\nARGUMENTS\n```")
        } else {
            format!("NAME{SEPARATOR}ARGUMENTS")
        };
        let listed = String::from_iter(tools.iter().map(|it| format!("{}\n", it["function"])));
        let ([start, end], [open, close]) = (CALLS, CALL);
        Some(format!(
            "## Tools\nYou may call these functions:\n{listed}\nWrite a call exactly so, with its arguments as JSON:\n{start}{open}{call}{close}{end}"
        ))
    }
}

#[test]
fn a_template_shows_its_format() {
    for (template, format) in [
        ("tools <tool_call> <function=f> <parameter=x>", Some(Format::QwenXml)),
        ("tools <tool_call> <arg_key>", Some(Format::Glm)),
        ("tools [TOOL_CALLS] [ARGS]", Some(Format::MistralArgs)),
        ("tools <|channel> <|tool_call>", Some(Format::Gemma)),
        ("<｜tool▁calls▁begin｜> ```json", Some(Format::DeepSeek { fenced: true })),
        ("tools ipython <function=f>", None),
        ("<tool_call>", None),
    ] {
        assert_eq!(Format::of(template), format, "{template}");
    }
}
