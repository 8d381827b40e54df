//! The turns of a chat.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use zmlc_text::{Message, ToolCall};

use super::{
    Job,
    fields::Fields,
    images::{self, Encoded},
    tools::{NO_FORMAT, adapt},
};
use crate::failure::Answer;

const MESSAGES: usize = 4096;

/// Clients send back all the fields of an answer, so others are ignored.
#[derive(Deserialize)]
struct Turn<'a> {
    role: Role,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    name: Option<String>,
    #[serde(borrow)]
    tool_calls: Option<&'a RawValue>,
    tool_call_id: Option<String>,
    reasoning_content: Option<String>,
    #[serde(borrow)]
    reasoning: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
struct Part {
    #[serde(rename = "type")]
    kind: String,
    text: Option<String>,
    image_url: Option<Location>,
}

/// Its `detail` is ignored, since the model's own settings size an image.
#[derive(Deserialize)]
#[serde(untagged)]
enum Location {
    Object { url: String },
    Url(String),
}

#[derive(Deserialize)]
struct Call {
    #[serde(default)]
    id: String,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    arguments: Value,
}

fn message<'a>(
    fields: &mut Fields<'a>,
    (index, json): (usize, &'a RawValue),
    images: &mut usize,
) -> Answer<Message> {
    let name = &format!("messages[{index}]");
    let turn: Turn<'_> = Fields::read(name, json.get())?;
    let mut message = Message::new(["system", "user", "assistant", "tool"][turn.role as usize], "");
    let (parts, mut follows_text) =
        (turn.content.map(RawValue::get).filter(|it| it.starts_with('[')), false);
    for Part { kind, text, image_url } in
        parts.map_or(Ok(Vec::new()), |it| Fields::read(name, it))?
    {
        message = match (kind.as_str(), text, image_url) {
            ("text", Some(text), _) => {
                message.and_text(if follows_text { "\n" } else { "" }).and_text(&text)
            }
            ("image_url", _, Some(_)) if *images == images::MOST => {
                return Err(Fields::wrong(
                    "messages",
                    format!("may have at most {} images", images::MOST),
                ));
            }
            ("image_url", _, Some(Location::Object { url } | Location::Url(url))) => {
                message.and_image(Encoded::read(name, &url)?)
            }
            _ => {
                return Err(Fields::unsupported(
                    name,
                    format!(": it has a part of type `{kind}` and no text"),
                ));
            }
        };
        follows_text = kind == "text";
        *images += usize::from(!follows_text);
    }
    match turn.content.filter(|_| parts.is_none()) {
        Some(json) => message.content = Fields::read(name, json.get())?,
        None if parts.is_none() && turn.tool_calls.is_none() && message.role != "assistant" => {
            return Err(Fields::missing(&format!("{name}.content")));
        }
        None => {}
    }
    (message.name, message.tool_call_id) = (turn.name, turn.tool_call_id);
    message.reasoning = turn
        .reasoning_content
        .or(turn.reasoning.and_then(|it| serde_json::from_str(it.get()).ok()));
    if let Some(json) = turn.tool_calls.map(RawValue::get) {
        fields.count_tree(name, json)?;
        for Call { id, function: Function { name, arguments } } in
            Fields::read_for_template::<Vec<_>>(name, json)?
        {
            // Templates expect an object, which the API carries as text.
            let parsed =
                arguments.as_str().and_then(|text| Fields::read_for_template(&name, text).ok());
            message.tool_calls.push(ToolCall::new(id, name, parsed.unwrap_or(arguments)));
        }
    }
    Ok(message)
}

pub(super) fn take(job: &Job<'_>, fields: &mut Fields<'_>) -> Answer<Vec<Message>> {
    let (turns, mut images) = (fields.required::<Vec<&RawValue>>("messages")?, 0);
    if !(1..=MESSAGES).contains(&turns.len()) {
        return Err(Fields::wrong("messages", format!("must have from 1 to {MESSAGES} items")));
    }
    let read = |turn| {
        let mut message = message(fields, turn, &mut images)?;
        if !message.tool_calls.is_empty() {
            let unknown =
                || Fields::unsupported("messages", format!(" with tool calls{NO_FORMAT}"));
            adapt(job.model.tools.ok_or_else(unknown)?, job.model.template(true), &mut message);
        }
        Ok(message)
    };
    turns.into_iter().enumerate().map(read).collect()
}
