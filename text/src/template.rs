//! Rendering a chat template, as transformers does.

use std::io;

use minijinja::{Environment, ErrorKind, context, value::Kwargs};
use serde::Serialize;
use serde_json::{Value, ser::Formatter};

use crate::{Error, GenerateSettings, Result, literal::is_mark};

/// Ends where the assistant's answer begins.
pub(crate) fn render(settings: &GenerateSettings, variables: &Value) -> Result<String> {
    let GenerateSettings { chat_template, bos_token, eos_token, .. } = settings;
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_filter("tojson", to_json);
    // These tags only mark spans for training.
    let mut template = chat_template.clone().ok_or(Error::NoChatTemplate)?;
    for (open, (tag, keep)) in ["%", "%-"]
        .into_iter()
        .flat_map(|open| [(open, ("generation", "if true")), (open, ("endgeneration", "endif"))])
    {
        template = template.replace(&format!("{{{open} {tag} "), &format!("{{{open} {keep} "));
    }
    for name in ["tools", "documents"] {
        environment.add_global(name, ());
    }
    let variables = minijinja::Value::from_serialize(variables);
    environment
        .render_str(
            &template,
            context! { bos_token, eos_token, add_generation_prompt => true, ..variables },
        )
        .map_err(|error| Error::ChatTemplate(error.to_string()))
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| " ".repeat(width.min(64)));
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        value.sort_all_objects();
    }
    options.assert_all_used()?;
    let (style, mut text) =
        (Python { indent, separators, ascii, depth: 0, filled: false }, Vec::new());
    value
        .serialize(&mut serde_json::Serializer::with_formatter(&mut text, style))
        .map_err(invalid)?;
    String::from_utf8(text).map_err(invalid)
}

struct Python {
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    ascii: bool,
    depth: usize,
    /// Whether the innermost list or object has an item.
    filled: bool,
}

impl Python {
    fn open<W: ?Sized + io::Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.filled) = (self.depth + 1, false);
        out.write_all(bracket)
    }

    fn item<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.filled = true;
        out.write_all(if first { b"" } else { self.separators[0].as_bytes() })?;
        self.indent.iter().try_for_each(|indent| write!(out, "\n{}", indent.repeat(self.depth)))
    }

    fn close<W: ?Sized + io::Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.filled, true) {
            self.item(out, true)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for Python {
    fn begin_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.item(out, first)
    }

    fn end_array<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.separators[1].as_bytes())
    }

    fn end_object<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        text.chars().try_for_each(|letter| {
            match self.ascii && !letter.is_ascii() && !is_mark(letter) {
                true => letter
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .try_for_each(|unit| write!(out, "\\u{unit:04x}")),
                false => write!(out, "{letter}"),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{ChatOptions, Message};

    fn rendered(template: &str, variables: &Value) -> Result<String> {
        let (chat_template, bos_token) = (Some(template.to_owned()), "<s>".to_owned());
        render(&GenerateSettings { chat_template, bos_token, ..Default::default() }, variables)
    }

    #[test]
    fn templates_may_use_python_methods_and_raise() {
        let template = "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}\n\
                        {% generation %}{{ m['content'].strip().split('|')[-1] }}{% endgeneration %}{% endfor %}{% if tools is none %}>{% endif %}";
        let of = |message| rendered(template, &ChatOptions::default().variables(&[message]));
        assert_eq!(of(Message::user(" a|<b> ")).unwrap(), "<s><b>>");
        assert!(of(Message::system("")).unwrap_err().to_string().contains("no system turns"));
    }

    #[test]
    fn json_is_written_as_python_writes_it() {
        let x = json!({"x": {"z": [1, {}, []], "a": "<é'😀"}});
        for (arguments, expected) in [
            ("", r#"{"z": [1, {}, []], "a": "<é'😀"}"#),
            ("(indent=1)", "{\n \"z\": [\n  1,\n  {},\n  []\n ],\n \"a\": \"<é'😀\"\n}"),
            (
                "(separators=[',', ':'], sort_keys=true, ensure_ascii=true)",
                r#"{"a":"<\u00e9'\ud83d\ude00","z":[1,{},[]]}"#,
            ),
        ] {
            assert_eq!(
                rendered(&format!("{{{{ x | tojson{arguments} }}}}"), &x).unwrap(),
                expected
            );
        }
    }
}
