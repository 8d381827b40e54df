//! Python's `json.dumps`.

use std::io;

use minijinja::{
    Error, Value,
    value::{Kwargs, Rest, ValueOrKwargs, from_args},
};
use serde::Serialize;
use serde_json::ser::Formatter;

use super::{invalid, repr};
use crate::chat::literal::is_mark;

/// Its arguments have the order of transformers' filter.
pub(super) fn dumps(value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let args = args.into_values();
    let (given, named): (&[Value], Kwargs) = from_args(&args)?;
    let mut given = given.iter().cloned();
    let [ascii, indent, separators, sorted] = ["ensure_ascii", "indent", "separators", "sort_keys"]
        .map(|name| given.next().or(named.get(name).unwrap_or(None)).filter(|it| !it.is_none()));
    named.assert_all_used()?;
    let indent = indent.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(64)),
    });
    let separators = match separators {
        Some(pair) => Vec::from_iter(pair.try_iter()?.map(|it| it.to_string()))
            .try_into()
            .map_err(|_| invalid("tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ascii = ascii.is_some_and(|it| it.is_true());
    let mut value = serde_json::to_value(value).map_err(invalid)?;
    if sorted.is_some_and(|it| it.is_true()) {
        value.sort_all_objects();
    }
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
    fn write_f64<W: ?Sized + io::Write>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
        out.write_all(repr::float(number).as_bytes())
    }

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
        text.chars().try_for_each(|letter| match self.ascii && letter > '~' && !is_mark(letter) {
            true => letter
                .encode_utf16(&mut [0; 2])
                .iter()
                .try_for_each(|unit| write!(out, "\\u{unit:04x}")),
            false => write!(out, "{letter}"),
        })
    }
}
