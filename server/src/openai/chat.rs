//! `/v1/chat/completions`.

use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};
use zmlc_text::{ChatOptions, GenerateOptions, Message, Tokenizer, ToolCall};

use super::{
    Job, calls,
    choices::{Choices, Delta, Prompt, Wording, spelled},
    fields::Fields,
    images::{self, Encoded},
    sampling::{Sampling, constraint},
    tools::{NO_FORMAT, Tools},
};
use crate::failure::{Answer, Failure};

const WORDING: Wording =
    Wording { id: "chatcmpl", objects: ["chat.completion", "chat.completion.chunk"], choice };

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
        None if parts.is_none() && turn.tool_calls.is_none() => {
            return Err(Fields::missing(&format!("{name}.content")));
        }
        None => {}
    }
    (message.name, message.tool_call_id) = (turn.name, turn.tool_call_id);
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

pub(super) fn start(job: &Job<'_>, mut fields: Fields<'_>) -> Answer<Choices> {
    let (generator, turns) =
        (job.engine.generator(), fields.required::<Vec<&RawValue>>("messages")?);
    if !(1..=MESSAGES).contains(&turns.len()) {
        return Err(Fields::wrong("messages", format!("must have from 1 to {MESSAGES} items")));
    }
    let mut images = 0;
    let messages =
        turns.into_iter().enumerate().map(|turn| message(&mut fields, turn, &mut images));
    let messages: Vec<Message> = messages.collect::<Answer<_>>()?;
    if job.model.tools.is_none() && messages.iter().any(|it| !it.tool_calls.is_empty()) {
        return Err(Fields::unsupported("messages", format!(" with tool calls{NO_FORMAT}")));
    }
    let mut sampling = Sampling::take(generator, &mut fields)?;
    let older = fields.take("max_tokens")?;
    sampling.set(fields.take("max_completion_tokens")?.or(older), GenerateOptions::max_tokens);
    let (reports, top) = (
        fields.take("logprobs")?.unwrap_or(false),
        fields.within("top_logprobs", 0, 20)?.unwrap_or(0),
    );
    if top > 0 && !reports {
        return Err(Fields::wrong("top_logprobs", "needs `logprobs` to be true"));
    }
    sampling.set(reports.then_some(top), GenerateOptions::log_probs);
    let tools = Tools::take(job.model.tools, &mut fields)?;
    if tools.is_some() && sampling.is_constrained {
        return Err(Fields::unsupported(
            "response_format",
            " together with tools that may be called",
        ));
    }
    let variables = fields.raw_tree("chat_template_kwargs")?.unwrap_or("{}");
    let variables: Map<String, Value> =
        Fields::read_for_template("chat_template_kwargs", variables)?;
    fields.only("modalities", ["text"])?;
    fields.finish()?;

    let options = variables
        .into_iter()
        .fold(ChatOptions::default(), |all, (name, value)| all.variable(name, value));
    let options = tools.iter().map(Tools::definitions).fold(options, ChatOptions::tools);
    let input = generator
        .conversation(&messages, &options)
        .map_err(|it| Failure::from(it).param("messages"))?;
    let mut prompt = Prompt { input, echo: String::new(), tools: None };
    if let Some(tools) = tools {
        prompt.tools = Some(tools.parser(generator.tokenizer(), &prompt.input.ids));
        sampling.set(
            Some(tools.needs_special_tokens(generator.tokenizer())),
            GenerateOptions::special_tokens,
        );
        if let Some((opening, schema)) = tools.forced() {
            if generator.settings().has_channels() {
                return Err(Fields::unsupported(
                    "tool_choice",
                    " that forces a call, for this model",
                ));
            }
            prompt.input.ids.extend(generator.tokenizer().encode_bare(opening)?);
            sampling.options =
                sampling.options.constraint(&constraint(generator, "tools", &schema)?);
        }
    }
    Choices::start(job, &WORDING, &[prompt], sampling)
}

fn choice(delta: &Delta, tokenizer: &Tokenizer, stream: bool) -> Value {
    let mut message = json!({});
    if delta.is_first {
        message["role"] = "assistant".into();
    }
    if delta.is_first || !delta.text.is_empty() {
        message["content"] =
            json!((delta.calls.is_empty() || !delta.text.is_empty()).then_some(&delta.text));
    }
    let call = |(index, calls::Call { id, name, arguments }): (usize, &calls::Call)| {
        let function = json!({ "name": name, "arguments": arguments });
        let mut call = json!({ "id": id, "type": "function", "function": function });
        if stream {
            call["index"] = index.into();
        }
        call
    };
    if !delta.calls.is_empty() {
        message["tool_calls"] = delta.calls.iter().enumerate().map(call).collect();
    }
    let token = |&(id, value): &(u32, f32)| {
        let (text, bytes) = spelled(tokenizer, id);
        // JSON has no infinity.
        json!({ "token": text, "logprob": value.max(-9999.0), "bytes": bytes })
    };
    let content = delta.log_probs.iter().map(|(_, it)| {
        let mut entry = token(&(it.id, it.log_prob));
        entry["top_logprobs"] = it.top.iter().map(token).collect();
        entry
    });
    let log_probs =
        (!delta.log_probs.is_empty()).then(|| json!({ "content": content.collect::<Value>() }));
    let key = if stream { "delta" } else { "message" };
    json!({ "index": delta.index, key: message, "logprobs": log_probs, "finish_reason": delta.finish })
}
