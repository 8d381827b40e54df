//! The tools of a request.

use std::sync::Arc;

use serde_json::Value;
use zmlc_text::Message;

use super::{
    calls::{Format, Offer, Parser},
    fields::Fields,
};
use crate::failure::Answer;

pub(super) const NO_FORMAT: &str =
    ": the model's chat template has no tools in a format that zmlc knows";

pub(super) struct Tools {
    pub format: Format,
    /// All of them, as the template gets them.
    pub definitions: Vec<Value>,
    /// Those that may be called.
    allowed: Arc<[Value]>,
    is_forced: bool,
    is_parallel: Option<bool>,
}

impl Tools {
    /// `None` if the model is to call none.
    pub fn take(format: Option<Format>, fields: &mut Fields<'_>) -> Answer<Option<Tools>> {
        let json = fields.raw_tree("tools")?.unwrap_or("[]");
        let mut tools: Vec<Value> = Fields::read("tools", json)?;
        let choice: Value = fields.tree("tool_choice")?.unwrap_or("auto".into());
        let is_parallel = fields.take("parallel_tool_calls")?;
        if tools
            .iter()
            .any(|tool| tool["type"] != "function" || !tool["function"]["name"].is_string())
        {
            return Err(Fields::wrong(
                "tools",
                "must each have the type `function`, and a `function` with a `name`",
            ));
        }
        let (mode, named) = match choice["type"].as_str() {
            Some("allowed_tools") => (
                choice["allowed_tools"]["mode"].as_str(),
                choice["allowed_tools"]["tools"].as_array().map(Vec::as_slice).or(Some(&[])),
            ),
            _ if choice.is_object() => (Some("required"), Some(std::slice::from_ref(&choice))),
            _ => (choice.as_str(), None),
        };
        let names = |tools: &[Value]| {
            std::collections::HashSet::<_>::from_iter(
                tools.iter().map(|it| it["function"]["name"].to_string()),
            )
        };
        let are_known = named.map(names).is_none_or(|named| {
            tools.retain(|it| named.contains(&it["function"]["name"].to_string()));
            named == names(&tools)
        });
        match mode {
            Some("none") => return Ok(None),
            Some("auto") if are_known && tools.is_empty() => return Ok(None),
            Some("auto" | "required") if are_known && !tools.is_empty() => {}
            _ => {
                return Err(Fields::wrong(
                    "tool_choice",
                    "must be `none`, `auto`, `required` with some `tools`, one of those, or `allowed_tools` with a mode and some of those",
                ));
            }
        }
        Ok(Some(Tools {
            format: format.ok_or_else(|| Fields::unsupported("tools", NO_FORMAT))?,
            definitions: Fields::read_for_template("tools", json)?,
            allowed: tools.into(),
            is_forced: mode == Some("required"),
            is_parallel,
        }))
    }

    pub fn offer(&self) -> Offer<'_> {
        let Tools { format, is_forced, .. } = *self;
        Offer {
            format,
            tools: &self.allowed,
            is_forced,
            is_narrowed: self.allowed.len() < self.definitions.len(),
            takes_several: self.is_parallel.unwrap_or(!is_forced),
        }
    }

    pub fn parser(&self) -> Parser {
        Parser::new(
            self.format,
            self.allowed.clone(),
            if self.is_parallel == Some(false) { 1 } else { usize::MAX },
        )
    }

    /// Has the first system turn describe them, if the family's template would not.
    pub fn introduce(&self, template: &str, messages: &mut Vec<Message>) {
        let Some(text) =
            self.format.introduction(&self.definitions).filter(|_| !template.contains("in tools"))
        else {
            return;
        };
        match messages.first_mut().filter(|it| it.role == "system") {
            Some(system) => system.content += &format!("\n\n{text}"),
            None => messages.insert(0, Message::system(text)),
        }
    }
}

/// Puts the calls of an earlier turn in the form that the template reads.
pub(super) fn adapt(format: Format, template: &str, message: &mut Message) {
    for call in &mut message.tool_calls {
        if !template.contains("tool_calls") {
            message.content.extend(format.written(&call.name, &call.arguments));
        } else if template.contains("['arguments'] +") && !call.arguments.is_string() {
            call.arguments = call.arguments.to_string().into();
        }
    }
}
