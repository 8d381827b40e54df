//! Holding an answer and its calls to their schemas, while its thought stays free. The grammar is in llguidance's Lark.

use serde_json::{Value, json};
use zmlc_text::{Constraint, Generator, internal::grammar};

use super::{
    format::{CALL, Format, QUOTE, SEPARATOR},
    values::Parameter,
};
use crate::{
    failure::{Answer, Failure},
    openai::{fields::Fields, thoughts::Thinking},
};

/// The most parameters of a tool whose arguments are not written as JSON.
const PARAMETERS: usize = 256;
/// The most bytes of the copies of such tools' schemas, which their parameters need for their references.
const COPIES: usize = 4 << 20;

/// The calls that an answer may make.
pub(in crate::openai) struct Offer<'a> {
    pub format: Format,
    pub tools: &'a [Value],
    /// Whether it must make one. That then fits its schema, strict or not.
    pub is_forced: bool,
    /// Whether the model also sees tools that it may not call.
    pub is_narrowed: bool,
    pub takes_several: bool,
}

/// What an answer must be.
pub(in crate::openai) struct Demand<'a> {
    pub thinking: Thinking,
    /// The schema of one that makes no call.
    pub schema: Option<&'a Value>,
    pub offer: Option<Offer<'a>>,
}

impl Demand<'_> {
    /// `None` if any text will do.
    pub fn constraint(&self, generator: &Generator) -> Answer<Option<Constraint>> {
        let is_strict = |it: &Offer<'_>| {
            it.is_forced
                || it.is_narrowed
                || it.tools.iter().any(|it| it["function"]["strict"] == true)
        };
        let has_strict = self.offer.as_ref().is_some_and(is_strict);
        if self.schema.is_none() && !has_strict {
            return Ok(None);
        }
        // Alone first, so that the right parameter is blamed.
        let plain = self.schema.map(|it| generator.json_schema(it)).transpose();
        let plain = plain.map_err(|error| Failure::from(error).param("response_format"))?;
        let has_channels = generator.settings().has_channels();
        if self.offer.is_none() && self.thinking == Thinking::No && !has_channels {
            return Ok(plain);
        }
        let mut lark = Lark { generator, rules: Vec::new(), schemas: Vec::new(), copied: 0 };
        let start = if has_channels { lark.channels(self) } else { lark.answer(self)? };
        let text = format!(
            "start: {start}\nANY: /(?s:.*)/\nSPACE: /\\s{{1,4}}/\n{}\n",
            lark.rules.join("\n")
        );
        grammar(generator, &text, &lark.schemas)
            .map(Some)
            .map_err(|error| Failure::from(error).param("tools"))
    }
}

/// Each method gives an expression, and adds the rules that it needs.
struct Lark<'a> {
    generator: &'a Generator,
    rules: Vec<String>,
    /// Each is `@s` and its index.
    schemas: Vec<Value>,
    copied: usize,
}

fn either(all: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(all).join(" | "))
}

fn name_of(tool: &Value) -> &str {
    tool["function"]["name"].as_str().unwrap_or_default()
}

impl Offer<'_> {
    fn is_held(&self, tool: &Value) -> bool {
        self.is_forced || tool["function"]["strict"] == true
    }

    fn arguments(&self, tool: &Value) -> Value {
        match &tool["function"]["parameters"] {
            _ if !self.is_held(tool) => json!({ "type": "object" }),
            Value::Null => json!({ "type": "object", "additionalProperties": false }),
            given => given.clone(),
        }
    }

    /// The schema of a call that is an object with its arguments under `key`, or else of any `other` value.
    fn object(&self, key: &str, other: Option<&Value>) -> Value {
        let (mut schema, mut all) = (json!({ "$defs": {} }), Vec::new());
        for tool in self.tools {
            let properties = json!({ "name": { "const": name_of(tool) }, key: define(&mut schema, self.arguments(tool)) });
            all.push(json!({ "type": "object", "properties": properties, "required": ["name", key], "additionalProperties": false }));
        }
        all.extend(other.map(|it| define(&mut schema, it.clone())));
        schema["anyOf"] = all.into();
        schema
    }
}

impl Lark<'_> {
    fn rule(&mut self, options: &str, body: &str) -> String {
        let name = format!("r{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}"));
        name
    }

    fn json(&mut self, schema: Value) -> String {
        self.schemas.push(schema);
        self.rule("", &format!("@s{}", self.schemas.len() - 1))
    }

    /// A tag's token, if no text can stand for it.
    fn special(&self, tag: &str) -> Option<String> {
        let tokenizer = self.generator.tokenizer();
        tokenizer.id_of(tag).filter(|&id| tokenizer.is_special(id)).map(|id| format!("<[{id}]>"))
    }

    /// These parts in turn. Plain ones are joined, because the lexer cannot go back within a choice.
    fn text(&self, parts: &[&str]) -> String {
        let runs = parts.chunk_by(|a, b| self.special(a).or(self.special(b)).is_none());
        Vec::from_iter(
            runs.map(|run| self.special(run[0]).unwrap_or(json!(run.concat()).to_string())),
        )
        .join(" ")
    }

    /// What the terminal `within` matches, up to and with the first `tag`.
    fn until(&mut self, within: &str, tag: &str) -> String {
        match self.special(tag) {
            Some(token) => format!("{within} {token}"),
            None => self.rule("[lazy]", &format!("{within} {}", json!(tag))),
        }
    }

    fn answer(&mut self, demand: &Demand<'_>) -> Answer<String> {
        let (thought, opening) = match demand.thinking {
            Thinking::No => (String::new(), None),
            Thinking::Open([_, close]) => (format!("{} SPACE?", self.until("ANY", close)), None),
            Thinking::May([open, close]) if self.special(open).is_some() => (
                format!("(SPACE? {} {} SPACE?)?", self.text(&[open]), self.until("ANY", close)),
                Some(open),
            ),
            Thinking::May([open, close]) => {
                self.rules.push(format!("OPENED: SPACE? {} ANY", json!(open)));
                (format!("({} SPACE?)?", self.until("OPENED", close)), Some(open))
            }
        };
        let Some(offer) = &demand.offer else {
            return Ok(format!(
                "{thought} {}",
                self.json(demand.schema.cloned().unwrap_or(json!({})))
            ));
        };
        let (marker, other) = (offer.format.tags()[0], demand.schema.filter(|_| !offer.is_forced));
        let is_free = !offer.is_forced && other.is_none();
        // Free text does not start as a thought or a call does, and spells no marker that is a token.
        let starts = opening.into_iter().chain((offer.format == Format::Llama).then_some(marker));
        let mut free =
            String::from_iter(starts.map(|it| format!(" & ~(/\\s*/ {} ANY)", json!(it))));
        if offer.format != Format::Llama {
            free += &format!(" & ~(ANY {} ANY)", json!(marker));
        }
        self.rules.push(format!("FREE: ANY{free}"));
        let mut all = Vec::from_iter(is_free.then(|| "FREE".to_owned()));
        if offer.format == Format::Llama {
            all.push(self.json(offer.object("parameters", other)));
        } else {
            let start = if is_free { self.until("FREE", marker) } else { self.text(&[marker]) };
            all.push(format!("{start} {}", self.calls(offer)?));
            all.extend(other.map(|it| self.json(it.clone())));
        }
        Ok(format!("{thought} {}", either(all)))
    }

    /// gpt-oss's messages, of which the last is its answer or its one call.
    fn channels(&mut self, demand: &Demand<'_>) -> String {
        let mut all = Vec::new();
        for (offer, tool) in
            demand.offer.iter().flat_map(|offer| offer.tools.iter().map(move |it| (offer, it)))
        {
            let header = self.text(&[
                "commentary to=functions.",
                name_of(tool),
                " ",
                "<|constrain|>",
                "json",
                "<|message|>",
            ]);
            all.push(format!("{header} {}", self.json(offer.arguments(tool))));
        }
        if !demand.offer.as_ref().is_some_and(|it| it.is_forced) {
            let answer = demand.schema.map_or("ANY".into(), |it| self.json(it.clone()));
            all.push(format!("{} {answer}", self.text(&["final", "<|message|>"])));
        }
        let (open, rest) = (self.text(&["analysis", "<|message|>"]), self.until("ANY", "<|end|>"));
        let next = self.text(&["<|start|>", "assistant", "<|channel|>"]);
        format!("{} ({open} {rest} {next})? {}", self.text(&["<|channel|>"]), either(all))
    }

    /// All that follows the first marker.
    fn calls(&mut self, offer: &Offer<'_>) -> Answer<String> {
        let [open, close] = offer.format.tags();
        let (one, [first, between, last]): (_, [&[&str]; 3]) = match offer.format {
            Format::Qwen | Format::Channels | Format::Llama => (
                format!(
                    "SPACE? {} SPACE? {}",
                    self.json(offer.object("arguments", None)),
                    self.text(&[close])
                ),
                [&[], &["\n", open], &[]],
            ),
            Format::Mistral | Format::Phi => {
                (self.json(offer.object("arguments", None)), [&["["], &[", "], &["]", close]])
            }
            Format::QwenXml | Format::Glm => (self.each(offer)?, [&[], &["\n", open], &[]]),
            Format::MistralArgs | Format::Gemma => (self.each(offer)?, [&[], &[open], &[]]),
            Format::DeepSeek { fenced } => {
                (self.each(offer)?, [&[], if fenced { &["\n"] } else { &[] }, &[close]])
            }
            Format::Lfm => (self.each(offer)?, [&["["], &[", "], &["]", close]]),
        };
        let one = self.rule("", &one);
        let more = if offer.takes_several {
            format!("({} {one})*", self.text(between))
        } else {
            String::new()
        };
        Ok(format!("{} {one} {more} {}", self.text(first), self.text(last)))
    }

    /// A call of any tool, in a format that has its name outside of JSON.
    fn each(&mut self, offer: &Offer<'_>) -> Answer<String> {
        let call = |tool: &Value| {
            let (name, close) = (name_of(tool), offer.format.tags()[1]);
            let [before, after]: [&[&str]; 2] = match offer.format {
                Format::QwenXml => [&["\n<function=", name, ">\n"], &["</function>\n", close]],
                Format::Glm => [&[name], &[close]],
                Format::Gemma => [&["call:", name, "{"], &["}", close]],
                Format::Lfm => [&[name, "("], &[")"]],
                Format::DeepSeek { fenced: true } => {
                    [&[CALL[0], "function", SEPARATOR, name, "\n```json\n"], &["\n```", CALL[1]]]
                }
                Format::DeepSeek { fenced: false } => [&[CALL[0], name, SEPARATOR], &[CALL[1]]],
                _ => [&[name], &[]],
            };
            let arguments = match offer.format {
                Format::DeepSeek { .. } => self.json(offer.arguments(tool)),
                Format::MistralArgs => {
                    format!(
                        "({} /[a-zA-Z0-9]{{9}}/)? {} {}",
                        self.text(&["[CALL_ID]"]),
                        self.text(&["[ARGS]"]),
                        self.json(offer.arguments(tool))
                    )
                }
                Format::Glm => format!("SPACE? {}", self.parameters(offer, tool)?),
                _ => self.parameters(offer, tool)?,
            };
            Ok(format!("{} {arguments} {}", self.text(before), self.text(after)))
        };
        offer.tools.iter().map(call).collect::<Answer<Vec<_>>>().map(either)
    }

    /// A tool's listed parameters in their order, of which it may leave out those that are not required.
    fn parameters(&mut self, offer: &Offer<'_>, tool: &Value) -> Answer<String> {
        const KNOWN: [&str; 9] = [
            "type",
            "properties",
            "required",
            "additionalProperties",
            "$defs",
            "definitions",
            "$schema",
            "title",
            "description",
        ];
        let (root, is_held) = (&tool["function"]["parameters"], offer.is_held(tool));
        let mut listed = Vec::from_iter(root["properties"].as_object().into_iter().flatten());
        let mut keys = root.as_object().into_iter().flat_map(|it| it.keys());
        if let Some(key) = keys.find(|it| is_held && !KNOWN.contains(&it.as_str())) {
            return Err(Fields::unsupported(
                "tools",
                format!(" with `{key}` at the top of a schema that is enforced, for this model"),
            ));
        } else if listed.len() > PARAMETERS {
            return Err(Fields::wrong(
                "tools",
                format!("may each have {PARAMETERS} parameters, for this model"),
            ));
        } else if offer.format == Format::Gemma {
            listed.sort_by_key(|it| it.0);
        }
        let comma = match offer.format {
            Format::Lfm => "\", \"",
            Format::Gemma => "\",\"",
            _ => "",
        };
        // What is left, if none has been written yet, and if one has.
        let (mut first, mut later) = ("\"\"".to_owned(), "\"\"".to_owned());
        for (key, schema) in listed.into_iter().rev() {
            let own = self.parameter(offer.format, key, Parameter { root, schema }, is_held)?;
            let own = self.rule("", &format!("{own} {later}"));
            let is_required = is_held
                && root["required"].as_array().is_some_and(|all| all.iter().any(|it| it == key));
            let or = |rest: &str| if is_required { String::new() } else { format!(" | {rest}") };
            (first, later) = (
                self.rule("", &format!("{own}{}", or(&first))),
                self.rule("", &format!("{comma} {own}{}", or(&later))),
            );
        }
        Ok(first)
    }

    fn parameter(
        &mut self,
        format: Format,
        key: &str,
        parameter: Parameter<'_>,
        is_held: bool,
    ) -> Answer<String> {
        let (before, [open, close], after) = match format {
            Format::QwenXml => {
                (self.text(&["<parameter=", key, ">\n"]), ["", "</parameter>"], "\"\\n\"")
            }
            Format::Glm => (
                format!(
                    "{} SPACE? {}",
                    self.text(&["<arg_key>", key, "</arg_key>"]),
                    self.text(&["<arg_value>"])
                ),
                ["", "</arg_value>"],
                "SPACE?",
            ),
            Format::Gemma => (self.text(&[key, ":"]), [QUOTE, QUOTE], ""),
            _ => (self.text(&[key, "="]), ["", ""], ""),
        };
        let (is_bare, gap) = (!close.is_empty(), if format == Format::QwenXml { "\n" } else { "" });
        let value = match parameter.choices() {
            Some(all) if is_bare => {
                either(all.into_iter().map(|it| self.text(&[open, it, gap, close])))
            }
            _ if is_bare && parameter.is_text() => {
                format!("{} {}", self.text(&[open]), self.until("ANY", close))
            }
            _ if is_bare && !is_held && format != Format::Gemma => self.until("ANY", close),
            _ => {
                let schema = if is_held { self.standing_alone(parameter)? } else { json!({}) };
                format!(
                    "{} {}",
                    self.json(schema),
                    self.text(&[gap, if format == Format::Gemma { "" } else { close }])
                )
            }
        };
        Ok(format!("{before} {value} {after}"))
    }

    /// A parameter's schema, with all that its references lead to.
    fn standing_alone(&mut self, Parameter { root, schema }: Parameter<'_>) -> Answer<Value> {
        if !schema.to_string().contains("\"$ref\"") {
            return Ok(schema.clone());
        }
        self.copied += root.to_string().len();
        if self.copied > COPIES {
            return Err(Fields::wrong(
                "tools",
                "has too many parameters with a `$ref`, for this model",
            ));
        }
        let (mut whole, mut own) = (json!({ "$defs": {} }), schema.clone());
        define(&mut whole, root.clone());
        move_references(&mut own, "#/$defs/0");
        whole["anyOf"] = json!([own]);
        Ok(whole)
    }
}

/// Puts `part` among the `$defs` of `schema`, and gives a reference to it.
fn define(schema: &mut Value, mut part: Value) -> Value {
    let index = schema["$defs"].as_object().map_or(0, |it| it.len());
    let place = format!("#/$defs/{index}");
    move_references(&mut part, &place);
    schema["$defs"][index.to_string()] = part;
    json!({ "$ref": place })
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
