//! `/v1/completions`.

use serde_json::{Map, Value, json};
use zmlc_text::{GenerateOptions, Tokenizer};

use super::{
    Job,
    choices::{Choices, Delta, Prompt, spelled},
    envelope::{Envelope, Style},
    fields::{Fields, Inputs},
    sampling::{CHOICES, Sampling},
};
use crate::failure::{Answer, Failure};

const STYLE: Style = Style { id: "cmpl", objects: ["text_completion"; 2], choice };

pub(super) fn start(job: &Job<'_>, mut fields: Fields<'_>) -> Answer<Choices> {
    let generator = job.engine.generator();
    let (inputs, mut sampling) =
        (fields.inputs("prompt", CHOICES)?, Sampling::take(generator, &mut fields)?);
    sampling.set(fields.take("max_tokens")?.or(Some(16)), GenerateOptions::max_tokens);
    let (top, echoes) = (fields.within("logprobs", 0, 20)?, fields.take("echo")?.unwrap_or(false));
    if echoes && top.is_some() {
        return Err(Fields::unsupported("echo", " together with `logprobs`"));
    }
    sampling.set(top, GenerateOptions::log_probs);
    fields.only("best_of", sampling.n)?;
    fields.only("suffix", "")?;
    fields.finish()?;
    let constraint = sampling.schema.as_ref().map(|it| generator.json_schema(it)).transpose();
    let constraint = constraint.map_err(|error| Failure::from(error).param("response_format"))?;
    sampling.set(constraint, |options, it| options.constraint(&it));

    let prompt = |ids: Vec<u32>, echo: String| Prompt {
        input: ids.into(),
        echo: if echoes { echo } else { String::new() },
        reader: None,
    };
    let blame = |error| Failure::from(error).param("prompt");
    let prompts: Answer<Vec<Prompt>> = match inputs {
        Inputs::Texts(texts) => {
            let ids = |text: &str| {
                job.client.check().and_then(|()| generator.prompt(text).map_err(blame))
            };
            texts.into_iter().map(|it| Ok(prompt(ids(&it)?, it))).collect()
        }
        Inputs::Ids(all) => {
            // One that is longer is refused when it is queued.
            let text = |ids: &[u32]| generator.decode(&ids[..ids.len().min(generator.context())]);
            all.into_iter()
                .map(|ids| text(&ids).map(|text| prompt(ids, text)).map_err(blame))
                .collect()
        }
    };
    Choices::start(job, Envelope::new(&STYLE, job, &sampling), &prompts?, sampling)
}

fn choice(delta: &Delta, tokenizer: &Tokenizer, _: bool) -> Value {
    let (each, name) = (delta.log_probs.iter(), |id| spelled(tokenizer, id).0);
    let top = |top: &[(u32, f32)]| {
        let mut named = Map::new();
        // Of two that are spelled alike, the likelier stays.
        top.iter().for_each(|&(id, value)| _ = named.entry(name(id)).or_insert(value.into()));
        named
    };
    let log_probs = (!delta.log_probs.is_empty()).then(|| {
        json!({
            "tokens": each.clone().map(|(_, it)| name(it.id)).collect::<Value>(),
            "token_logprobs": each.clone().map(|(_, it)| it.log_prob).collect::<Value>(),
            "top_logprobs": each.clone().map(|(_, it)| top(&it.top)).collect::<Value>(),
            "text_offset": each.map(|it| it.0).collect::<Value>(),
        })
    });
    json!({ "index": delta.index, "text": delta.text, "logprobs": log_probs, "finish_reason": delta.finish })
}
