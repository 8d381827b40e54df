//! `/v1/chat/completions`.

use serde_json::{Map, Value, json};
use zmlc_text::{ChatOptions, GenerateOptions, Tokenizer};

use super::{
    Job,
    calls::{self, Demand},
    choices::{Choices, Delta, Prompt, Reader, log_prob_json},
    envelope::{Envelope, Style},
    fields::Fields,
    messages,
    sampling::Sampling,
    thoughts::{Splitter, Thinking},
    tools::Tools,
};
use crate::failure::{Answer, Failure};

const STYLE: Style =
    Style { id: "chatcmpl", objects: ["chat.completion", "chat.completion.chunk"], choice };

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The tokens at a prompt's end that tell whether it opens a thought.
const TAIL: usize = 16;

pub(super) fn start(job: &Job<'_>, fields: Fields<'_>) -> Answer<Choices> {
    let (prompt, sampling) = read(job, fields)?;
    Choices::start(job, Envelope::new(&STYLE, job, &sampling), &[prompt], sampling)
}

/// The prompt for all the parameters that a template sees, and the tools among them.
pub(super) fn render(
    job: &Job<'_>,
    mut fields: Fields<'_>,
) -> Answer<(zmlc_text::Prompt, Option<Tools>)> {
    let mut messages = messages::take(job, &mut fields)?;
    let (tools, mut options) = (Tools::take(job.model.tools, &mut fields)?, ChatOptions::default());
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        if !EFFORTS.contains(&effort.as_str()) {
            return Err(Fields::wrong(
                "reasoning_effort",
                format!("must be one of {}", EFFORTS.join(", ")),
            ));
        }
        // Most templates have only a switch, under one of these names.
        options = ["enable_thinking", "thinking"]
            .into_iter()
            .fold(options, |all, name| all.variable(name, json!(effort != "none")));
        options = options.variable("reasoning_effort", effort.into());
    }
    let variables = fields.raw_tree("chat_template_kwargs")?.unwrap_or("{}");
    for (name, value) in
        Fields::read_for_template::<Map<String, Value>>("chat_template_kwargs", variables)?
    {
        options = options.variable(name, value);
    }
    fields.finish()?;
    if let Some(tools) = &tools {
        tools.introduce(job.model.template(true), &mut messages);
        options = options.tools(tools.definitions.clone());
    }
    let input = job.engine.generator().conversation(&messages, &options);
    Ok((input.map_err(|it| Failure::from(it).param("messages"))?, tools))
}

/// All the parameters of a chat.
pub(super) fn read(job: &Job<'_>, mut fields: Fields<'_>) -> Answer<(Prompt, Sampling)> {
    let (generator, tokenizer) = (job.engine.generator(), job.engine.generator().tokenizer());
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
    fields.only("modalities", ["text"])?;
    fields.only("verbosity", "medium")?;
    let (input, tools) = render(job, fields)?;

    let tail = input.ids[input.ids.len().saturating_sub(TAIL)..].iter();
    let tail = Vec::from_iter(tail.filter_map(|&id| tokenizer.bytes_of(id)).flatten());
    let thinking =
        Thinking::after(job.model.template(tools.is_some()), &String::from_utf8_lossy(&tail));
    let demand = Demand {
        thinking,
        schema: sampling.schema.as_ref(),
        offer: tools.as_ref().map(Tools::offer),
    };
    sampling.set(demand.constraint(generator)?, |options, it| options.constraint(&it));

    // A tag that is a special token would otherwise be left out of the text.
    let mut tags = Vec::from_iter(tools.iter().flat_map(|it| it.format.all_tags()));
    if let Thinking::May(own) | Thinking::Open(own) = thinking {
        tags.extend(own.into_iter().filter(|_| !generator.settings().has_channels()));
    }
    let shows =
        tags.into_iter().filter_map(|tag| tokenizer.id_of(tag)).any(|id| tokenizer.is_special(id));
    sampling.set(Some(shows), GenerateOptions::special_tokens);
    let reader =
        Reader { thought: Splitter::new(thinking), calls: tools.as_ref().map(Tools::parser) };
    Ok((Prompt { input, echo: String::new(), reader: Some(reader) }, sampling))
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
    if !delta.reasoning.is_empty() {
        message["reasoning_content"] = delta.reasoning.as_str().into();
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
    let content = delta.log_probs.iter().map(|(_, it)| log_prob_json(tokenizer, it));
    let log_probs =
        (!delta.log_probs.is_empty()).then(|| json!({ "content": content.collect::<Value>() }));
    let key = if stream { "delta" } else { "message" };
    json!({ "index": delta.index, key: message, "logprobs": log_probs, "finish_reason": delta.finish })
}
