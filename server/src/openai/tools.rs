//! The tools of a request.

use serde_json::{Value, json};
use zmlc_text::Tokenizer;

use super::{
    calls::{Format, Parser, THOUGHTS},
    fields::Fields,
};
use crate::failure::Answer;

pub(super) const NO_FORMAT: &str =
    ": the model's chat template has no tools in the Qwen, Llama 3 or Mistral format";

/// The tokens at a prompt's end that tell whether it opens a thought.
const TAIL: usize = 16;

pub(super) struct Tools {
    format: Format,
    /// As the template gets them.
    definitions: Vec<Value>,
    /// Those of which one must be called.
    forced: Option<Vec<Value>>,
    most_calls: usize,
}

impl Tools {
    /// `None` if the model is to call none.
    pub fn take(format: Option<Format>, fields: &mut Fields<'_>) -> Answer<Option<Tools>> {
        let json = fields.raw_tree("tools")?.unwrap_or("[]");
        let definitions: Vec<Value> = Fields::read("tools", json)?;
        let choice: Value = fields.tree("tool_choice")?.unwrap_or("auto".into());
        let most_calls =
            if fields.take("parallel_tool_calls")? == Some(false) { 1 } else { usize::MAX };
        if definitions
            .iter()
            .any(|tool| tool["type"] != "function" || !tool["function"]["name"].is_string())
        {
            return Err(Fields::wrong(
                "tools",
                "must each have the type `function`, and a `function` with a `name`",
            ));
        }
        let named = |tool: &&Value| {
            choice == "required" || tool["function"]["name"] == choice["function"]["name"]
        };
        let forced = (choice != "auto")
            .then(|| definitions.iter().filter(named).cloned().collect::<Vec<_>>());
        if choice == "none" || choice == "auto" && definitions.is_empty() {
            return Ok(None);
        } else if forced.as_ref().is_some_and(Vec::is_empty) {
            return Err(Fields::wrong(
                "tool_choice",
                "must be `none`, `auto`, `required` with some `tools`, or one of those",
            ));
        } else if forced.is_none()
            && definitions.iter().any(|tool| tool["function"]["strict"] == true)
        {
            return Err(Fields::unsupported(
                "tools",
                " with `strict`, unless `tool_choice` is `required` or a function",
            ));
        }
        let format = format.ok_or_else(|| Fields::unsupported("tools", NO_FORMAT))?;
        let definitions = Fields::read_for_template("tools", json)?;
        Ok(Some(Tools { format, definitions, forced, most_calls }))
    }

    pub fn definitions(&self) -> Vec<Value> {
        self.definitions.clone()
    }

    /// Whether a tag of a call or a thought would otherwise be left out of the text.
    pub fn needs_special_tokens(&self, tokenizer: &Tokenizer) -> bool {
        let tags = THOUGHTS.as_flattened().iter().copied().chain([self.format.marker()]);
        tags.filter_map(|tag| tokenizer.id_of(tag)).any(|id| tokenizer.is_special(id))
    }

    /// If there must be a call, the text that opens it, and the schema of the rest.
    pub fn forced(&self) -> Option<(&'static str, Value)> {
        let ((opening, key), mut schema) = (self.format.opening(), json!({ "$defs": {} }));
        let call = |(index, tool): (usize, &Value)| {
            let (function, place) = (&tool["function"], format!("#/$defs/{index}"));
            let given = function.get("parameters").filter(|it| !it.is_null()).cloned();
            let mut parameters =
                given.unwrap_or(json!({ "type": "object", "additionalProperties": false }));
            move_references(&mut parameters, &place);
            schema["$defs"][index.to_string()] = parameters;
            let properties =
                json!({ "name": { "const": function["name"] }, key: { "$ref": place } });
            json!({ "type": "object", "properties": properties, "required": ["name", key], "additionalProperties": false })
        };
        let calls: Value = self.forced.as_ref()?.iter().enumerate().map(call).collect();
        schema["anyOf"] = calls;
        Some((opening, schema))
    }

    /// For the answer to `prompt`.
    pub fn parser(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> Parser {
        let names = self.definitions.iter().filter_map(|tool| tool["function"]["name"].as_str());
        let mut parser =
            Parser::new(self.format, names.map(String::from).collect(), self.most_calls);
        if self.forced.is_some() {
            parser.push(self.format.opening().0);
        } else {
            let tail = prompt[prompt.len().saturating_sub(TAIL)..].iter();
            let tail = Vec::from_iter(tail.filter_map(|&id| tokenizer.bytes_of(id)).flatten());
            parser.follow(&String::from_utf8_lossy(&tail));
        }
        parser
    }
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
