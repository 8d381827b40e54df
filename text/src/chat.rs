use minijinja::{Environment, ErrorKind, context};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Message {
        Message { role: role.into(), content: content.into() }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Message {
        Message::new("system", content)
    }

    /// A turn of the user's.
    pub fn user(content: impl Into<String>) -> Message {
        Message::new("user", content)
    }

    /// An earlier answer of the model's.
    pub fn assistant(content: impl Into<String>) -> Message {
        Message::new("assistant", content)
    }
}

/// Renders as transformers does, ending where the assistant's answer begins.
pub(crate) fn render(
    template: &str,
    messages: &[Message],
    bos_token: &str,
    eos_token: &str,
) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    // These tags only mark spans for training.
    let mut template = template.to_owned();
    for (open, (tag, keep)) in ["%", "%-"]
        .into_iter()
        .flat_map(|open| [(open, ("generation", "if true")), (open, ("endgeneration", "endif"))])
    {
        template = template.replace(&format!("{{{open} {tag} "), &format!("{{{open} {keep} "));
    }
    let variables = context! { messages, bos_token, eos_token, tools => (), documents => (), add_generation_prompt => true };
    environment
        .render_str(&template, variables)
        .map_err(|error| Error::ChatTemplate(error.to_string()))
}

#[test]
fn templates_may_use_python_methods_and_raise() {
    let template = "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}\n\
                    {% generation %}{{ m['content'].strip().split('|')[-1] }}{% endgeneration %}{% endfor %}{% if tools is none %}>{% endif %}";
    assert_eq!(render(template, &[Message::user(" a|<b> ")], "<s>", "").unwrap(), "<s><b>>");
    assert!(
        render(template, &[Message::system("")], "", "")
            .unwrap_err()
            .to_string()
            .contains("no system turns")
    );
}
