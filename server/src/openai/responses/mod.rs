//! `/v1/responses`, whose requests are translated into chats.

mod items;
mod output;
mod store;

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Extension,
    extract::{Path, State},
};
use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

pub(crate) use self::store::Store;
use self::{
    items::Turn,
    output::{Keeping, Output},
};
use super::{Job, chat, choices::Choices, fields::Fields, now};
use crate::{
    app::App,
    failure::{Answer, Failure, json_response},
    options::Tenant,
};

/// A chat's parameters, with the names that they have here.
const NAMES: [[&str; 2]; 5] = [
    ["messages", "input"],
    ["response_format", "text.format"],
    ["verbosity", "text.verbosity"],
    ["reasoning_effort", "reasoning.effort"],
    ["max_completion_tokens", "max_output_tokens"],
];

const LOG_PROBS: &str = "message.output_text.logprobs";

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    format: Option<Value>,
    verbosity: Option<String>,
}

/// A thought is given whole, so no summary is made.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Reasoning {
    effort: Option<String>,
    #[serde(rename = "summary", alias = "generate_summary")]
    _summary: Option<String>,
}

/// A chat's tool. Its parts stay text, which keeps long integers whole.
#[derive(Serialize)]
struct Tool<'a> {
    #[serde(rename = "type")]
    kind: &'a RawValue,
    #[serde(serialize_with = "name_first")]
    function: BTreeMap<String, &'a RawValue>,
}

/// In the order that models were trained on.
fn name_first<S: serde::Serializer>(
    fields: &BTreeMap<String, &RawValue>,
    to: S,
) -> Result<S::Ok, S::Error> {
    let (name, rest): (Vec<_>, Vec<_>) =
        fields.iter().filter(|it| it.1.get() != "null").partition(|it| it.0 == "name");
    to.collect_map(name.into_iter().chain(rest))
}

fn raw(value: &impl Serialize) -> Answer<Box<RawValue>> {
    to_raw_value(value).map_err(Failure::internal)
}

fn tools(json: &str) -> Answer<Box<RawValue>> {
    let mut all = Vec::new();
    for mut function in Fields::read::<Vec<BTreeMap<String, &RawValue>>>("tools", json)? {
        let kind = function
            .remove("type")
            .filter(|it| it.get() == "\"function\"" && function.contains_key("name"));
        let kind = kind.ok_or_else(|| {
            Fields::unsupported("tools", ", unless each has the type `function` and a `name`")
        })?;
        all.push(Tool { kind, function });
    }
    raw(&all)
}

fn tool_choice(choice: Value) -> Value {
    let named = |it: &Value| json!({ "type": "function", "function": { "name": it["name"] } });
    match choice["type"].as_str() {
        Some("allowed_tools") => {
            let tools: Value =
                choice["tools"].as_array().into_iter().flatten().map(named).collect();
            json!({ "type": "allowed_tools", "allowed_tools": { "mode": choice.get("mode").unwrap_or(&json!("auto")), "tools": tools } })
        }
        Some(_) => named(&choice),
        None => choice,
    }
}

/// A response before any output, which repeats its request's settings.
fn opening(job: &Job<'_>, fields: &Fields<'_>) -> Answer<Value> {
    // Without keys, only its id guards a stored response.
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(Failure::internal)?;
    let mut response = json!({
        "id": format!("resp_{:032x}", u128::from_le_bytes(secret)), "object": "response", "created_at": now(), "model": job.model.id,
        "status": "in_progress", "output": [], "error": null, "incomplete_details": null, "usage": null, "background": false, "truncation": "disabled",
        "instructions": null, "previous_response_id": null, "max_output_tokens": null, "temperature": null, "top_p": null, "reasoning": null,
        "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "text": { "format": { "type": "text" } }, "metadata": {}, "store": true,
    });
    let repeated = [
        "instructions",
        "previous_response_id",
        "max_output_tokens",
        "temperature",
        "top_p",
        "reasoning",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "text",
        "metadata",
        "store",
    ];
    let mut trees = 0;
    for (name, json) in
        repeated.into_iter().filter_map(|name| Some((name, fields.peek(name)?.get())))
    {
        trees += if json.starts_with('"') { 0 } else { json.len() };
        Fields::check_trees(name, trees)?;
        response[name] = Fields::read(name, json)?;
    }
    Ok(response)
}

pub(super) fn start(job: &Job<'_>, fields: Fields<'_>) -> Answer<Choices> {
    // The parameters of the chat, which its fields borrow.
    let mut given: Vec<(&str, Box<RawValue>)> = Vec::new();
    let mut fields = fields;
    if let Some([name, _]) = NAMES.into_iter().find(|it| fields.peek(it[0]).is_some()) {
        return Err(Fields::unsupported(name, " here"));
    }
    let response = opening(job, &fields)?;
    let earlier = fields
        .take::<String>("previous_response_id")?
        .map(|id| job.app.responses.get(job.tenant, &id));
    let earlier = earlier.transpose().map_err(|it| {
        Failure::invalid(it.message)
            .param("previous_response_id")
            .code("previous_response_not_found")
    })?;
    let mut turns = earlier.map(|it| it.turns.clone()).unwrap_or_default();
    for turn in items::turns(fields.required::<&RawValue>("input")?.get())? {
        turns.push(raw(&turn)?.into());
    }
    let instructions = fields.take::<String>("instructions")?.filter(|it| !it.is_empty());
    let instructions = instructions.map(|it| raw(&Turn::new("system", it))).transpose()?;
    given.push((
        "messages",
        raw(&Vec::from_iter(
            instructions.as_deref().into_iter().chain(turns.iter().map(|it| &**it)),
        ))?,
    ));

    let (text, reasoning): (Text, Reasoning) =
        (fields.take("text")?.unwrap_or_default(), fields.take("reasoning")?.unwrap_or_default());
    let included: Vec<String> = fields.tree("include")?.unwrap_or_default();
    let reports = included.iter().any(|it| it == LOG_PROBS)
        || fields.peek("top_logprobs").is_some_and(|it| it.get() != "0");
    let translated = [
        (
            "response_format",
            text.format
                .map(|it| json!({ "type": it["type"], "json_schema": { "schema": it["schema"] } })),
        ),
        ("verbosity", text.verbosity.map(Value::from)),
        ("reasoning_effort", reasoning.effort.map(Value::from)),
        ("max_completion_tokens", fields.take::<u64>("max_output_tokens")?.map(Value::from)),
        ("tool_choice", fields.take("tool_choice")?.map(tool_choice)),
        ("logprobs", reports.then_some(true.into())),
    ];
    for (name, value) in translated {
        given.extend(value.map(|it| raw(&it)).transpose()?.map(|it| (name, it)));
    }
    given.extend(
        fields
            .take::<&RawValue>("tools")?
            .map(|it| tools(it.get()))
            .transpose()?
            .map(|it| ("tools", it)),
    );
    let is_kept = fields.take("store")?.unwrap_or(true);
    // It counts only the calls of built-in tools.
    fields.take::<u64>("max_tool_calls")?;
    fields.only("n", 1)?;
    fields.only("background", false)?;
    fields.only("truncation", "disabled")?;
    given.iter().try_for_each(|(name, value)| fields.set(name, value))?;

    let (prompt, sampling) =
        chat::read(job, fields).map_err(|it| NAMES.into_iter().fold(it, Failure::renamed))?;
    let keeping = is_kept.then(|| Keeping { app: job.app.clone(), tenant: job.tenant, turns });
    Choices::start(
        job,
        Output::new(job.model.clone(), response, keeping, sampling.stream),
        &[prompt],
        sampling,
    )
}

pub(crate) async fn retrieve(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    Path(id): Path<String>,
) -> Answer {
    json_response(&app.responses.get(tenant, &id)?.response)
}

pub(crate) async fn delete(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    Path(id): Path<String>,
) -> Answer {
    app.responses.delete(tenant, &id)?;
    json_response(&json!({ "id": id, "object": "response.deleted", "deleted": true }))
}
