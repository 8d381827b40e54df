//! A response's input and output items, as the turns of a chat.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::{failure::Answer, openai::fields::Fields};

/// The most in one request.
const ITEMS: usize = 16_384;
/// The most parts in an item's content.
const PARTS: usize = 1024;

/// Clients send back all the fields of an item, so others are ignored.
#[derive(Deserialize)]
struct Item<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    role: Option<String>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    output: Option<&'a RawValue>,
    #[serde(borrow)]
    summary: Option<&'a RawValue>,
    call_id: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
}

#[derive(Deserialize)]
struct Part {
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<String>,
}

/// A message of `/v1/chat/completions`.
#[derive(Default, Serialize)]
pub(super) struct Turn {
    role: String,
    content: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call_id: Option<String>,
}

impl Turn {
    pub fn new(role: &str, content: impl Into<Value>) -> Turn {
        Turn { role: role.into(), content: content.into(), ..Turn::default() }
    }
}

/// A text, or a chat's parts.
fn content(name: &str, json: Option<&RawValue>) -> Answer<Value> {
    let json = json.ok_or_else(|| Fields::wrong(name, "has no content"))?.get();
    if !json.starts_with('[') {
        return Fields::read::<String>(name, json).map(Value::from);
    } else if Fields::read::<Vec<serde::de::IgnoredAny>>(name, json)?.len() > PARTS {
        return Err(Fields::wrong(name, format!("may have {PARTS} parts")));
    }
    let part = |Part { kind, text, refusal, image_url }| match (
        kind.as_str(),
        text.or(refusal),
        image_url,
    ) {
        (
            "input_text" | "output_text" | "refusal" | "reasoning_text" | "summary_text" | "text",
            Some(text),
            _,
        ) => Ok(json!({ "type": "text", "text": text })),
        ("input_image", _, Some(url)) => Ok(json!({ "type": "image_url", "image_url": url })),
        _ => Err(Fields::unsupported(
            name,
            format!(": it has a part of type `{kind}` with no `text` or `image_url`"),
        )),
    };
    Fields::read::<Vec<Part>>(name, json)?.into_iter().map(part).collect()
}

/// `input` is a text or a list of items. A thought, a message and calls that follow each other are one turn.
pub(super) fn turns(input: &str) -> Answer<Vec<Turn>> {
    if !input.starts_with('[') {
        return Ok(vec![Turn::new("user", Fields::read::<String>("input", input)?)]);
    } else if Fields::read::<Vec<serde::de::IgnoredAny>>("input", input)?.len() > ITEMS {
        return Err(Fields::wrong("input", format!("may have {ITEMS} items")));
    }
    let mut turns = Vec::<Turn>::new();
    for (index, json) in Fields::read::<Vec<&RawValue>>("input", input)?.into_iter().enumerate() {
        let name = &format!("input[{index}]");
        let item: Item<'_> = Fields::read(name, json.get())?;
        let needed = |field: &str, value: Option<String>| {
            value.ok_or_else(|| Fields::missing(&format!("{name}.{field}")))
        };
        let is_own = |it: &&mut Turn| it.role == "assistant";
        match item.kind.as_deref().unwrap_or("message") {
            "message" => {
                let (role, content) = (needed("role", item.role)?, content(name, item.content)?);
                if !["user", "assistant", "system", "developer"].contains(&role.as_str()) {
                    return Err(Fields::wrong(
                        name,
                        "must have the role `user`, `assistant`, `system` or `developer`",
                    ));
                }
                match turns
                    .last_mut()
                    .filter(is_own)
                    .filter(|it| role == "assistant" && it.content.is_null())
                {
                    Some(turn) => turn.content = content,
                    None => turns.push(Turn::new(&role, content)),
                }
            }
            "reasoning" => {
                let given = item.content.filter(|it| it.get() != "[]").or(item.summary);
                let parts =
                    given.map(|it| content(name, Some(it))).transpose()?.unwrap_or_default();
                let texts =
                    parts.as_array().into_iter().flatten().filter_map(|it| it["text"].as_str());
                let reasoning_content =
                    Some(Vec::from_iter(texts).join("\n")).filter(|it| !it.is_empty());
                turns.extend(
                    reasoning_content
                        .is_some()
                        .then(|| Turn { reasoning_content, ..Turn::new("assistant", ()) }),
                );
            }
            "function_call" => {
                let function = json!({ "name": needed("name", item.name)?, "arguments": needed("arguments", item.arguments)? });
                let call = json!({ "id": needed("call_id", item.call_id)?, "function": function });
                match turns.last_mut().filter(is_own) {
                    Some(turn) => turn.tool_calls.push(call),
                    None => {
                        turns.push(Turn { tool_calls: vec![call], ..Turn::new("assistant", ()) })
                    }
                }
            }
            "function_call_output" => {
                turns.push(Turn {
                    tool_call_id: Some(needed("call_id", item.call_id)?),
                    ..Turn::new("tool", content(name, item.output)?)
                });
            }
            kind => return Err(Fields::unsupported(name, format!(": its type is `{kind}`"))),
        }
    }
    Ok(turns)
}
