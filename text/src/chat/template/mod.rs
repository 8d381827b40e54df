//! Rendering a chat template as transformers does, which is with Python's Jinja.

mod filters;
mod json;
mod methods;
mod operators;
mod repr;

use std::fmt::Write;

use minijinja::{Environment, ErrorKind, syntax::SyntaxConfig, value::Serde};
use serde_json::{Value, json};

use crate::{Error, GenerateSettings, Result, chat::integers, nesting::with_stack};

/// The stack for each byte of a template, since a chain of operators is compiled by recursion.
const STACK_PER_BYTE: usize = 4 << 10;

/// Ends where the assistant's answer begins.
pub(crate) fn render(settings: &GenerateSettings, given: Value) -> Result<String> {
    let template = settings.tool_template.as_ref().filter(|_| !given["tools"].is_null());
    let template = template.or(settings.chat_template.as_ref()).ok_or(Error::NoChatTemplate)?;
    let mut variables = json!({ "tools": null, "documents": null, "add_generation_prompt": true });
    let tokens = settings.special_tokens.iter().map(|(name, token)| (name.as_str(), token));
    let ends = [("bos_token", &settings.bos_token), ("eos_token", &settings.eos_token)];
    for (name, token) in tokens.chain(ends).filter(|(_, token)| !token.is_empty()) {
        variables[name] = token.as_str().into();
    }
    if let (Value::Object(variables), Value::Object(given)) = (&mut variables, given) {
        variables.extend(given);
    }
    let source = source(template);
    let rendered = with_stack(source.len().saturating_mul(STACK_PER_BYTE), || {
        environment().and_then(|it| operators::render(it, &source, Serde(variables).into()))
    })?;
    rendered.map(integers::restore).map_err(|error| Error::ChatTemplate(error.to_string()))
}

fn environment<'a>() -> Result<Environment<'a>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&repr::text(value))?));
    environment.set_unknown_method_callback(methods::call);
    minijinja_contrib::add_to_environment(&mut environment);
    filters::add_to(&mut environment);
    environment.add_filter("tojson", json::dumps);
    environment.add_function("raise_exception", |message: &minijinja::Value| {
        Err::<(), _>(invalid(repr::text(message)))
    });
    environment.add_function("strftime_now", strftime_now);
    Ok(environment)
}

/// The template with Jinja's line ends. A `generation` block only marks a span for training, and has a scope of its own.
fn source(template: &str) -> String {
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    let tag = |rest: &str| {
        let name = rest.trim_start_matches(['-', '+']).trim_start();
        let after = name.trim_start_matches("end").strip_prefix("generation");
        match after.map(|after| after.trim_start().trim_start_matches(['-', '+'])) {
            Some(close) if close.starts_with("%}") => rest.replacen("generation", "with", 1),
            _ => rest.to_owned(),
        }
    };
    Vec::from_iter(template.split("{%").map(tag)).join("{%")
}

/// The local time, which in Python has microseconds and no zone.
fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let field = |part: &str| part.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let (fields, mut text) = (Vec::from_iter(format.split("%%").map(field)), String::new());
    write!(text, "{}", chrono::Local::now().format(&fields.join("%%")))
        .map_err(|_| invalid(format!("{format:?} is not a format for strftime_now")))?;
    Ok(text)
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}
