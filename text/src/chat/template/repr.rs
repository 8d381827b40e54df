//! Values as Python prints them.

use minijinja::{
    Value,
    value::{Tuple, ValueKind},
};

use crate::chat::literal::is_mark;

/// Python's `str`.
pub(super) fn text(value: &Value) -> String {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => value.to_string(),
        _ => repr(value),
    }
}

fn repr(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    let listed = |each: &dyn Fn(Value) -> String| Vec::from_iter(items().map(each)).join(", ");
    match value.kind() {
        ValueKind::Undefined => "Undefined".into(),
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(value.clone().try_into().unwrap_or(0.0)),
        ValueKind::Map => {
            let field = |key| repr(&value.get_item(&key).unwrap_or_default());
            format!("{{{}}}", listed(&|key| format!("{}: {}", repr(&key), field(key))))
        }
        ValueKind::Seq if value.downcast_object_ref::<Tuple>().is_some() => {
            let comma = if value.len() == Some(1) { "," } else { "" };
            format!("({}{comma})", listed(&|item| repr(&item)))
        }
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", listed(&|item| repr(&item))),
        _ => value.to_string(),
    }
}

/// It has an exponent where Rust's `Debug` has one, but with a sign and at least two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    // Rust escapes the same characters in the middle of a string.
    let is_printable = |letter: char| format!(" {letter}").escape_debug().count() == 2;
    let spell = |letter: char| match (letter, letter as u32) {
        ('\\' | '\n' | '\r' | '\t', _) => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{quote}"),
        _ if matches!(letter, '"' | '\'') || is_mark(letter) || is_printable(letter) => {
            letter.into()
        }
        (_, code @ ..=0xff) => format!("\\x{code:02x}"),
        (_, code @ ..=0xffff) => format!("\\u{code:04x}"),
        (_, code) => format!("\\U{code:08x}"),
    };
    format!("{quote}{}{quote}", String::from_iter(text.chars().map(spell)))
}
