//! The parameters that completions and chat have in common.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use zmlc_text::{GenerateOptions, Generator};

use super::fields::Fields;
use crate::failure::Answer;

/// The most choices in one response.
pub(super) const CHOICES: usize = 128;

pub(super) struct Sampling {
    pub options: GenerateOptions,
    pub seed: Option<u64>,
    /// The choices for each prompt.
    pub n: usize,
    pub stream: bool,
    /// Whether a stream ends with its usage.
    pub usage: bool,
    /// That of `response_format`, which is not yet among the options.
    pub schema: Option<Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: Named },
}

#[derive(Deserialize)]
struct Named {
    schema: Option<Value>,
}

impl Sampling {
    pub fn take(generator: &Generator, fields: &mut Fields<'_>) -> Answer<Sampling> {
        let mut options = GenerateOptions::default().sample();
        type Setter = fn(GenerateOptions, f64) -> GenerateOptions;
        let numbers: [(&str, f64, f64, Setter); 6] = [
            ("temperature", 0.0, 2.0, GenerateOptions::temperature),
            // 0 leaves the best token.
            ("top_p", 0.0, 1.0, |options, share| options.top_p(share.max(f64::MIN_POSITIVE))),
            ("min_p", 0.0, 1.0, GenerateOptions::min_p),
            ("frequency_penalty", -2.0, 2.0, GenerateOptions::frequency_penalty),
            ("presence_penalty", -2.0, 2.0, GenerateOptions::presence_penalty),
            ("repetition_penalty", 0.01, 100.0, GenerateOptions::repetition_penalty),
        ];
        for (name, low, high, set) in numbers {
            options = fields.within(name, low, high)?.into_iter().fold(options, set);
        }
        let top_k = fields.within("top_k", -1, i64::from(i32::MAX))?;
        options =
            top_k.into_iter().fold(options, |options, count| options.top_k(count.max(0) as usize));
        options = match fields.tree("stop")? {
            Some(Stops::One(text)) => options.stop(text),
            Some(Stops::Many(texts)) => texts.into_iter().fold(options, GenerateOptions::stop),
            None => options,
        };
        for (id, bias) in fields.tree::<BTreeMap<u32, f64>>("logit_bias")?.unwrap_or_default() {
            if bias.abs() > 100.0 {
                return Err(Fields::wrong(
                    "logit_bias",
                    format!("has {bias}, but must be from -100 to 100"),
                ));
            }
            options = options.logit_bias(id, bias);
        }
        if fields.take("ignore_eos")? == Some(true) {
            let stops = generator
                .settings()
                .stop_ids
                .iter()
                .filter(|&&id| (id as usize) < generator.vocabulary());
            options = stops.fold(options, |options, &id| options.logit_bias(id, f64::NEG_INFINITY));
        }
        let schema = match fields.tree("response_format")? {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject) => Some(json!({ "type": "object" })),
            Some(ResponseFormat::JsonSchema { json_schema }) => {
                Some(json_schema.schema.unwrap_or(json!({})))
            }
        };

        Ok(Sampling {
            options,
            seed: fields
                .within("seed", i128::from(i64::MIN), u64::MAX.into())?
                .map(|seed| seed as u64),
            n: fields.within("n", 1, CHOICES)?.unwrap_or(1),
            stream: fields.take("stream")?.unwrap_or(false),
            usage: fields
                .take::<StreamOptions>("stream_options")?
                .and_then(|it| it.include_usage)
                .unwrap_or(false),
            schema,
        })
    }

    pub fn set<T>(&mut self, value: Option<T>, set: fn(GenerateOptions, T) -> GenerateOptions) {
        self.options = value.into_iter().fold(std::mem::take(&mut self.options), set);
    }
}
