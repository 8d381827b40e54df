//! `~` and `+` as Jinja has them. MiniJinja has no hook for operators, so their instructions become calls.

use std::sync::Arc;

use minijinja::{
    AutoEscape, Environment, Error, State, Value, context,
    machinery::{self, CompiledTemplate, Instruction, TemplateConfig},
};

use super::{filters::escaped, repr::text};

pub(super) fn render<'a>(
    mut environment: Environment<'a>,
    source: &'a str,
    variables: Value,
) -> Result<String, Error> {
    environment.add_function("~", |a: &Value, b: &Value| text(a) + &text(b));
    environment.add_function("+", add);
    let syntax_config = environment.syntax().clone();
    let config =
        TemplateConfig { syntax_config, default_auto_escape: Arc::new(|_| AutoEscape::None) };
    let CompiledTemplate { mut instructions, blocks, .. } =
        CompiledTemplate::new("the template", source, &config)?;
    for at in 0.. {
        match instructions.get_mut(at) {
            Some(it @ Instruction::StringConcat) => *it = Instruction::CallFunction("~", Some(2)),
            Some(it @ Instruction::Add) => *it = Instruction::CallFunction("+", Some(2)),
            Some(_) => {}
            None => break,
        }
    }
    let mut rendered = String::new();
    let out = &mut machinery::make_string_output(&mut rendered);
    machinery::eval(&environment, &instructions, variables, &blocks, out, AutoEscape::None)?;
    Ok(rendered)
}

/// A string that is marked as safe escapes another, even though nothing else is escaped.
fn add(state: &State, a: Value, b: Value) -> Result<Value, Error> {
    match (a.as_str(), b.as_str()) {
        (Some(_), Some(_)) if a.is_safe() || b.is_safe() => {
            Ok(Value::from_safe_string([a, b].map(|it| escaped(&it).to_string()).concat()))
        }
        (Some(a), Some(b)) => Ok([a, b].concat().into()),
        _ => state.env().compile_expression("a + b")?.eval(context! { a, b }),
    }
}
