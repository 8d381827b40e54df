//! The methods of Python's strings, lists and dicts that MiniJinja lacks, or has in part.

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{Kwargs, Tuple, ValueKind, from_args},
};

use super::invalid;

/// Nothing is padded to more than this.
const WIDEST: usize = 1 << 16;

pub(super) fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let own = match (value.as_str(), value.kind(), method) {
        (Some(text), ..) => of_string(text, method, args),
        (_, ValueKind::Map | ValueKind::Seq, "copy") => Ok(value.clone()),
        (_, ValueKind::Map, "items") => minijinja::filters::items(value),
        (_, ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let found = value.try_iter()?.position(|item| item == *wanted);
            found.map(Value::from).ok_or_else(|| invalid(format!("{wanted:?} is not in the list")))
        }
        _ => Err(ErrorKind::UnknownMethod.into()),
    };
    own.or_else(|error| match error.kind() {
        ErrorKind::UnknownMethod => {
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args)
        }
        _ => Err(error),
    })
}

fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

pub(super) fn of_string(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let all = |test: fn(char) -> bool| Value::from(!text.is_empty() && text.chars().all(test));
    let has = |test: fn(char) -> bool| text.chars().any(test);
    Ok(match method {
        "strip" | "lstrip" | "rstrip" => {
            let (letters,): (Option<&str>,) = from_args(args)?;
            let goes = |it: char| letters.map_or(is_space(it), |letters| letters.contains(it));
            let text = if method == "rstrip" { text } else { text.trim_start_matches(goes) };
            if method == "lstrip" { text } else { text.trim_end_matches(goes) }.into()
        }
        "split" | "rsplit" => {
            let (separator, most, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
            let (separator, most) =
                (separator.or(named.get("sep")?), most.or(named.get("maxsplit")?));
            let most = most.and_then(|it| usize::try_from(it).ok()).unwrap_or(text.len());
            split(text, separator, most, method == "rsplit")?.into_iter().collect()
        }
        "splitlines" => {
            let (keeps,): (Option<bool>,) = from_args(args)?;
            lines(text, keeps == Some(true)).into_iter().collect()
        }
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let parts = match method {
                "partition" => text.split_once(separator).ok_or([text, "", ""]),
                _ => text.rsplit_once(separator).ok_or(["", "", text]),
            };
            let parts =
                parts.map_or_else(|whole| whole, |(before, after)| [before, separator, after]);
            Tuple::from(Vec::from(parts.map(Value::from))).into()
        }
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "find" | "rfind" | "index" | "rindex" | "count" => search(text, method, from_args(args)?)?,
        "center" | "ljust" | "rjust" | "zfill" => {
            let (width, fill): (i64, Option<char>) = from_args(args)?;
            padded(text, method, width, fill)?.into()
        }
        "title" => {
            let mut is_within = false;
            let cased = |it: char| match std::mem::replace(
                &mut is_within,
                it.is_lowercase() || it.is_uppercase(),
            ) {
                true => it.to_lowercase().to_string(),
                false => it.to_uppercase().to_string(),
            };
            String::from_iter(text.chars().map(cased)).into()
        }
        "casefold" => text.to_uppercase().to_lowercase().into(),
        "islower" => (has(char::is_lowercase) && !has(char::is_uppercase)).into(),
        "isupper" => (has(char::is_uppercase) && !has(char::is_lowercase)).into(),
        "isspace" => all(is_space),
        "isdigit" | "isdecimal" | "isnumeric" => all(char::is_numeric),
        "isalpha" => all(char::is_alphabetic),
        "isalnum" => all(char::is_alphanumeric),
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

fn split<'a>(
    text: &'a str,
    separator: Option<&str>,
    most: usize,
    backwards: bool,
) -> Result<Vec<&'a str>, Error> {
    let mut parts: Vec<&str> = match separator {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if backwards => text.rsplitn(most + 1, separator).collect(),
        Some(separator) => text.splitn(most + 1, separator).collect(),
        None => {
            let (mut parts, mut rest) = (Vec::new(), text);
            loop {
                rest = if backwards {
                    rest.trim_end_matches(is_space)
                } else {
                    rest.trim_start_matches(is_space)
                };
                let cut = match backwards {
                    true => rest.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
                    false => rest.split_once(is_space),
                };
                let Some((word, others)) = cut.filter(|_| parts.len() < most) else { break };
                parts.push(word);
                rest = others;
            }
            parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
            parts
        }
    };
    if backwards {
        parts.reverse();
    }
    Ok(parts)
}

fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    let is_end =
        |it| matches!(it, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !text.is_empty() {
        let at = text.find(is_end).unwrap_or(text.len());
        let end =
            if text[at..].starts_with("\r\n") { at + 2 } else { text.ceil_char_boundary(at + 1) };
        lines.push(&text[..if keeps_ends { end } else { at }]);
        text = &text[end..];
    }
    lines
}

/// Places count characters, and from the end if they are negative.
fn search(
    text: &str,
    method: &str,
    (wanted, from, to): (&str, Option<i64>, Option<i64>),
) -> Result<Value, Error> {
    let offset = |place: i64| {
        let place = if place < 0 { place + text.chars().count() as i64 } else { place };
        text.char_indices().nth(place.max(0) as usize).map_or(text.len(), |it| it.0)
    };
    let start = from.map_or(0, offset);
    let part = text.get(start..to.map_or(text.len(), offset));
    if method == "count" {
        return Ok(part.map_or(0, |part| part.matches(wanted).count()).into());
    }
    match part
        .and_then(|it| if method.starts_with('r') { it.rfind(wanted) } else { it.find(wanted) })
    {
        Some(at) => Ok(text[..start + at].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("substring not found")),
    }
}

pub(super) fn padded(
    text: &str,
    method: &str,
    width: i64,
    fill: Option<char>,
) -> Result<String, Error> {
    let width = usize::try_from(width).unwrap_or(0);
    let spare = width.saturating_sub(text.chars().count());
    if spare > WIDEST {
        return Err(invalid(format!("a width of {width} is too much")));
    }
    let fill = |count: usize| fill.unwrap_or(' ').to_string().repeat(count);
    let before = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['-', '+'])));
            return Ok(format!("{sign}{}{digits}", "0".repeat(spare)));
        }
        "ljust" => 0,
        "rjust" => spare,
        _ => spare / 2 + (spare & width & 1),
    };
    Ok(format!("{}{text}{}", fill(before), fill(spare - before)))
}
