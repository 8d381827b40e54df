//! Reading one call, in each format.

use std::collections::BTreeMap;

use serde_json::{Value, json, value::RawValue};
use zmlc_text::internal::split_strings;

use super::{
    format::{CALL, Format, SEPARATOR},
    values::{Parameter, leading_json, members},
};

/// A name, its arguments as JSON, and the text that follows.
type Read<'a> = Option<(String, String, &'a str)>;

impl Format {
    /// The call that `text` starts with, whose opening tag may be missing. `tools` are the offered ones.
    pub(super) fn read<'a>(self, text: &'a str, tools: &[Value]) -> Read<'a> {
        let [open, close] = self.tags();
        let marked = text.strip_prefix(open).filter(|_| self != Format::Llama);
        let text = marked.unwrap_or(text).trim_start().trim_start_matches('[').trim_start();
        let (name, arguments, mut rest) = match self {
            _ if text.starts_with('{') => object(text)?,
            Format::Mistral | Format::MistralArgs => {
                let (name, rest) = marked.and(text.split_once('['))?;
                let rest = rest
                    .strip_prefix("CALL_ID]")
                    .map_or(Some(rest), |id| Some(id.split_once('[')?.1))?;
                named(name, rest.strip_prefix("ARGS]")?)?
            }
            Format::DeepSeek { .. } => {
                let (name, rest) = text.strip_prefix(CALL[0])?.split_once(SEPARATOR)?;
                let fenced = rest
                    .split_once("\n```json")
                    .filter(|_| name == "function" && !rest.starts_with('{'));
                let (name, arguments, rest) =
                    fenced.map_or_else(|| named(name, rest), |it| named(it.0, it.1))?;
                (
                    name,
                    arguments,
                    rest.trim_start()
                        .trim_start_matches('`')
                        .trim_start()
                        .trim_start_matches(CALL[1]),
                )
            }
            Format::Lfm => keyed(text.split_once('(')?, ['=', ')'])?,
            Format::Gemma => keyed(text.strip_prefix("call:")?.split_once('{')?, [':', '}'])?,
            Format::QwenXml => {
                let call = text.strip_prefix("<function=")?.split_once('>')?;
                tagged(call, tools, "</function>", |text| {
                    let (key, rest) = text.strip_prefix("<parameter=")?.split_once('>')?;
                    let (value, rest) =
                        rest.strip_prefix('\n').unwrap_or(rest).split_once("</parameter>")?;
                    Some([key, value.strip_suffix('\n').unwrap_or(value), rest])
                })?
            }
            Format::Glm => {
                tagged(text.split_at(marked.and(text.find('<'))?), tools, close, |text| {
                    let (key, rest) = text.strip_prefix("<arg_key>")?.split_once("</arg_key>")?;
                    let (value, rest) = rest
                        .trim_start()
                        .strip_prefix("<arg_value>")?
                        .split_once("</arg_value>")?;
                    Some([key, value, rest])
                })?
            }
            Format::Qwen | Format::Channels | Format::Llama | Format::Phi => return None,
        };
        rest = rest.trim_start_matches(|it: char| it.is_whitespace() || ",;]".contains(it));
        Some((name, arguments, rest.strip_prefix(close).unwrap_or(rest).trim_start()))
    }
}

fn object(text: &str) -> Read<'_> {
    let (call, rest) = leading_json(text)?;
    let call: BTreeMap<String, &RawValue> = serde_json::from_str(call.get()).ok()?;
    let arguments = call.get("arguments").or(call.get("parameters"));
    Some((
        serde_json::from_str(call.get("name")?.get()).ok()?,
        arguments.map_or("{}".into(), |it| compact(it)),
        rest,
    ))
}

fn named<'a>(name: &str, text: &'a str) -> Read<'a> {
    leading_json(text).map(|(arguments, rest)| (name.trim().into(), compact(arguments), rest))
}

fn keyed<'a>((name, text): (&str, &'a str), signs: [char; 2]) -> Read<'a> {
    let name = Some(name.trim()).filter(|it| !it.contains(char::is_whitespace))?;
    members(text, signs, 0).map(|(arguments, rest)| (name.into(), arguments, rest))
}

/// `pair` gives the key and the value that a text starts with, and what follows.
fn tagged<'a>(
    (name, mut text): (&str, &'a str),
    tools: &[Value],
    close: &str,
    pair: fn(&'a str) -> Option<[&'a str; 3]>,
) -> Read<'a> {
    let (name, mut pairs) = (name.trim(), Vec::new());
    let tool = tools.iter().find(|it| it["function"]["name"] == name);
    let root = &tool.unwrap_or(&Value::Null)["function"]["parameters"];
    loop {
        if let Some(rest) = text.trim_start().strip_prefix(close) {
            return Some((name.into(), format!("{{{}}}", pairs.join(",")), rest));
        }
        let [key, value, rest] = pair(text.trim_start())?;
        let parameter = Parameter { root, schema: &root["properties"][key.trim()] };
        pairs.push(format!("{}:{}", json!(key.trim()), parameter.read(value)));
        text = rest;
    }
}

/// JSON without white space, which some models write into a string.
fn compact(arguments: &RawValue) -> String {
    if arguments.get() == "null" {
        return "{}".into();
    }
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
