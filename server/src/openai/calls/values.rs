//! Arguments that are not written as JSON. Numbers keep the digits that the model wrote.

use serde_json::{Value, json, value::RawValue};

use super::format::QUOTE;

/// The most lists and objects within each other.
const DEEPEST: usize = 64;

/// The JSON value that `text` starts with, and what follows it.
pub(super) fn leading_json(text: &str) -> Option<(&RawValue, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

/// As JSON, the value that `text` starts with in Python's, Gemma's or JSON's own notation; and what follows it.
fn literal(text: &str, depth: usize) -> Option<(String, &str)> {
    let (text, depth) = (text.trim_start(), Some(depth + 1).filter(|&it| it <= DEEPEST)?);
    if let Some((string, rest)) = string(text) {
        return Some((json!(string).to_string(), rest));
    }
    match text.chars().next()? {
        '{' => members(&text[1..], [':', '}'], depth),
        open @ ('[' | '(') => {
            let (items, rest) =
                listed(&text[1..], if open == '[' { ']' } else { ')' }, |it| literal(it, depth))?;
            Some((format!("[{items}]"), rest))
        }
        _ => {
            let is_past = |it: char| !it.is_ascii_alphanumeric() && !"+-.".contains(it);
            let (word, rest) = text.split_at(text.find(is_past).unwrap_or(text.len()));
            let word = match word {
                "True" => "true",
                "False" => "false",
                "None" => "null",
                word => serde_json::from_str::<&RawValue>(word).ok()?.get(),
            };
            Some((word.into(), rest))
        }
    }
}

/// The object of the keys and values up to `close`, each pair around `sign`.
pub(super) fn members(
    text: &str,
    [sign, close]: [char; 2],
    depth: usize,
) -> Option<(String, &str)> {
    let (pairs, rest) = listed(text, close, |text| {
        let (key, rest) = match string(text) {
            Some((key, rest)) => (key, rest.trim_start().strip_prefix(sign)?),
            None => text
                .split_once(sign)
                .map(|(key, rest)| (key.trim().to_owned(), rest))
                .filter(|it| !it.0.contains([',', close]))?,
        };
        literal(rest, depth).map(|(value, rest)| (format!("{}:{value}", json!(key)), rest))
    })?;
    Some((format!("{{{pairs}}}"), rest))
}

fn listed<'a>(
    mut text: &'a str,
    close: char,
    item: impl Fn(&'a str) -> Option<(String, &'a str)>,
) -> Option<(String, &'a str)> {
    let mut items = Vec::new();
    loop {
        if let Some(rest) = text.trim_start().strip_prefix(close) {
            return Some((items.join(","), rest));
        }
        let (read, rest) = item(text.trim_start())?;
        let rest = rest.trim_start();
        text = rest.strip_prefix(',').or(rest.starts_with(close).then_some(rest))?;
        items.push(read);
    }
}

fn string(text: &str) -> Option<(String, &str)> {
    if let Some(rest) = text.strip_prefix(QUOTE) {
        return rest.split_once(QUOTE).map(|(string, rest)| (string.into(), rest));
    }
    // Python's differ from JSON's in their quotes, and in a few escapes.
    let quote = text.chars().next().filter(|it| ['"', '\''].contains(it))?;
    let (mut letters, mut json) = (text[1..].chars(), String::from('"'));
    loop {
        match letters.next()? {
            letter if letter == quote => {
                return Some((serde_json::from_str(&(json + "\"")).ok()?, letters.as_str()));
            }
            '\\' => match letters.next()? {
                '\'' => json.push('\''),
                'x' => json += "\\u00",
                letter if "\"\\/bfnrtu".contains(letter) => json.extend(['\\', letter]),
                letter => json.extend(['\\', '\\', letter]),
            },
            '"' => json += "\\\"",
            letter if letter < ' ' => json += &format!("\\u{:04x}", u32::from(letter)),
            letter => json.push(letter),
        }
    }
}

/// What a function's schema says of one parameter, as far as that decides how its value is written.
#[derive(Clone, Copy)]
pub(super) struct Parameter<'a> {
    pub root: &'a Value,
    pub schema: &'a Value,
}

impl<'a> Parameter<'a> {
    fn resolved(self, schema: &'a Value) -> &'a Value {
        schema["$ref"]
            .as_str()
            .and_then(|it| self.root.pointer(it.strip_prefix('#')?))
            .unwrap_or(schema)
    }

    /// The schemas of which a value must fit one.
    fn alternatives(self) -> Vec<&'a Value> {
        let own = self.resolved(self.schema);
        match own["anyOf"].as_array().or(own["oneOf"].as_array()) {
            Some(all) => all.iter().map(|it| self.resolved(it)).collect(),
            None => vec![own],
        }
    }

    fn admits(self, kind: &str) -> bool {
        self.alternatives().into_iter().any(|it| has_type(it, kind))
            || kind == "string" && self.choices().is_some()
    }

    /// Whether every string fits.
    pub fn is_text(self) -> bool {
        let limits =
            ["enum", "const", "pattern", "format", "minLength", "maxLength", "allOf", "not"];
        let is_free = |schema: &Value| limits.iter().all(|it| schema.get(it).is_none());
        is_free(self.schema)
            && self.alternatives().into_iter().any(|it| has_type(it, "string") && is_free(it))
    }

    /// The strings that are its only values.
    pub fn choices(self) -> Option<Vec<&'a str>> {
        self.resolved(self.schema)["enum"]
            .as_array()
            .filter(|it| !it.is_empty())?
            .iter()
            .map(Value::as_str)
            .collect()
    }

    /// As JSON, a value that stands between tags, where a string has no quotes.
    pub fn read(self, text: &str) -> String {
        let is_meant = |json: &String| match json.as_bytes()[0] {
            _ if !self.admits("string") => true,
            b'"' => !self.is_text(),
            b'{' => self.admits("object"),
            b'[' => self.admits("array"),
            b'n' => self.admits("null"),
            b't' | b'f' => self.admits("boolean"),
            _ => self.admits("number") || self.admits("integer") && !json.contains(['.', 'e', 'E']),
        };
        let parsed = literal(text, 0).filter(|it| it.1.trim().is_empty()).map(|it| it.0);
        parsed.filter(is_meant).unwrap_or_else(|| json!(text).to_string())
    }
}

fn has_type(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind
        || schema["type"].as_array().is_some_and(|all| all.iter().any(|it| it == kind))
}

#[test]
fn a_bare_value_gets_the_type_of_its_parameter() {
    let root = json!({ "$defs": { "code": { "enum": ["7", "a"] } } });
    for (schema, text, expected) in [
        (json!({ "type": "string" }), "007", r#""007""#),
        (json!({ "type": "string" }), "12", r#""12""#),
        (json!({ "type": "string" }), "\"a\"", r#""\"a\"""#),
        (json!({ "type": "string", "pattern": "a" }), "\"a\"", r#""a""#),
        (json!({ "$ref": "#/$defs/code" }), "7", r#""7""#),
        (json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] }), "None", "null"),
        (json!({ "type": ["string", "integer"] }), "1.5", r#""1.5""#),
        (json!({ "type": "integer" }), "89014103211118510720", "89014103211118510720"),
        (json!({ "type": "boolean" }), "True", "true"),
        (json!({}), "{'a': (1, 'it\\'s \"b\"\n'),}", r#"{"a":[1,"it's \"b\"\n"]}"#),
        (json!({}), "3 cats", r#""3 cats""#),
        (json!({}), &"[".repeat(9999), &format!("{:?}", "[".repeat(9999))),
    ] {
        assert_eq!(Parameter { root: &root, schema: &schema }.read(text), expected);
    }
}
