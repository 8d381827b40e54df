//! Carrying integers of over 64 bits through a chat template with all their digits.
//!
//! serde_json would round them, so each travels as a string, behind a tag that no text can guess.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

static TAG: LazyLock<String> = LazyLock::new(|| {
    let [high, low] = [0, 1].map(|half| RandomState::new().hash_one(half));
    format!("n{high:016x}{low:016x}n")
});

/// The parts of some JSON in order, each with whether it is a string, which includes its quotes.
pub fn split_strings(mut json: &str) -> impl Iterator<Item = (&str, bool)> {
    std::iter::from_fn(move || {
        let (is_string, mut is_escaped) = (json.starts_with('"'), false);
        let closes = |letter: char| {
            let was_escaped = is_escaped;
            is_escaped = !was_escaped && letter == '\\';
            !was_escaped && letter == '"'
        };
        let end = if is_string { json[1..].find(closes).map(|at| at + 2) } else { json.find('"') };
        let part;
        (part, json) = json.split_at(end.unwrap_or(json.len()));
        (!part.is_empty()).then_some((part, is_string))
    })
}

/// The same JSON, to be parsed and given to a chat template.
pub fn keep_long_integers(json: &str) -> String {
    let mut kept = String::with_capacity(json.len());
    for (part, is_string) in split_strings(json) {
        if is_string {
            kept += part;
            continue;
        }
        let ends = |letter: char| letter.is_whitespace() || ",:[]{}".contains(letter);
        for piece in part.split_inclusive(ends) {
            let number = piece.trim_end_matches(ends);
            let is_long = !number.is_empty()
                && integer_len(number) == number.len()
                && number.parse::<i64>().is_err()
                && number.parse::<u64>().is_err();
            match is_long {
                true => kept.extend(["\"", &TAG, number, "\"", &piece[number.len()..]]),
                false => kept += piece,
            }
        }
    }
    kept
}

/// The bytes of the integer that `text` starts with.
fn integer_len(text: &str) -> usize {
    let digits = text.strip_prefix('-').unwrap_or(text);
    match digits.bytes().take_while(u8::is_ascii_digit).count() {
        0 => 0,
        count => count + text.len() - digits.len(),
    }
}

/// A rendered template, with those strings as integers again.
pub(crate) fn restore(rendered: String) -> String {
    let mut parts = rendered.split(TAG.as_str());
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (number, mut rest) = part.split_at(integer_len(part));
        if let Some(quote) =
            ['"', '\''].into_iter().find(|&it| text.ends_with(it) && rest.starts_with(it))
        {
            text.pop();
            rest = &rest[quote.len_utf8()..];
        }
        text.extend([number, rest]);
    }
    text
}

#[test]
fn only_long_integers_are_carried_and_all_come_back() {
    let json = r#"{"a\\":[-89014103211118510720,18446744073709551615,1e+30],"\"99999999999999999999":99999999999999999999}"#;
    let kept = keep_long_integers(json);
    assert_eq!(kept.matches(TAG.as_str()).count(), 2);
    assert_eq!(restore(kept.parse::<serde_json::Value>().unwrap().to_string()), json);
}
