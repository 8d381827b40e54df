//! Between an op's typed attributes and what XLA can carry: scalars, strings, numeric arrays and dictionaries.
//!
//! Any other list is a dictionary with the keys `#0`, `#1`, ..., and a missing value is one with the key `#none`.

use ciborium::Value;
use serde::{Serialize, de::DeserializeOwned};

const NONE: &str = "#none";

/// One attribute of a custom call.
#[derive(Debug, Clone, PartialEq)]
#[allow(missing_docs)]
pub enum Attribute {
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Dictionary(Vec<(String, Attribute)>),
}

/// `None` if there is nothing to store, as for `()`.
pub fn encode(attributes: &impl Serialize) -> Result<Option<Attribute>, String> {
    match Value::serialized(attributes).map_err(reason)? {
        Value::Null => Ok(None),
        value => lower(value).map(Some),
    }
}

fn reason(ciborium::value::Error::Custom(reason): ciborium::value::Error) -> String {
    reason
}

fn lower(value: Value) -> Result<Attribute, String> {
    Ok(match value {
        Value::Null => Attribute::Dictionary(vec![(NONE.into(), Attribute::Bool(true))]),
        Value::Bool(value) => Attribute::Bool(value),
        Value::Integer(value) if i128::from(value) >= i64::MIN.into() => {
            Attribute::Int(value.into())
        }
        Value::Float(value) => Attribute::Float(value),
        Value::Text(text) => Attribute::Text(text),
        Value::Bytes(bytes) => Attribute::Ints(bytes.into_iter().map(i64::from).collect()),
        Value::Array(items) => {
            let ints =
                items.iter().map(|item| item.as_integer()?.try_into().ok()).collect::<Option<_>>();
            let floats = || items.iter().map(Value::as_float).collect::<Option<_>>();
            match ints.map(Attribute::Ints).or_else(|| floats().map(Attribute::Floats)) {
                Some(numbers) => numbers,
                None => {
                    let entry = |(index, item)| Ok((format!("#{index}"), lower(item)?));
                    Attribute::Dictionary(
                        items.into_iter().enumerate().map(entry).collect::<Result<_, String>>()?,
                    )
                }
            }
        }
        Value::Map(entries) => {
            let entry = |(key, value)| match key {
                Value::Text(key) if !key.is_empty() && !key.starts_with('#') => {
                    Ok((key, lower(value)?))
                }
                _ => {
                    Err("a map's keys must be strings that are not empty and do not start with `#`"
                        .to_owned())
                }
            };
            Attribute::Dictionary(entries.into_iter().map(entry).collect::<Result<_, _>>()?)
        }
        _ => return Err("integers must fit in 64 bits".into()),
    })
}

pub(crate) fn decode<T: DeserializeOwned>(attribute: Option<Attribute>) -> Result<T, String> {
    // A call from foreign StableHLO always has a dictionary, which `()` should ignore.
    if size_of::<T>() == 0
        && let Ok(unit) = Value::Null.deserialized()
    {
        return Ok(unit);
    }
    attribute.map_or(Value::Null, raise).deserialized().map_err(reason)
}

fn raise(attribute: Attribute) -> Value {
    match attribute {
        Attribute::Bool(value) => value.into(),
        Attribute::Int(value) => value.into(),
        Attribute::Float(value) => value.into(),
        Attribute::Text(text) => text.into(),
        Attribute::Ints(values) => Value::Array(values.into_iter().map(Value::from).collect()),
        Attribute::Floats(values) => Value::Array(values.into_iter().map(Value::from).collect()),
        Attribute::Dictionary(mut entries) => match entries.first() {
            Some((key, _)) if key == NONE => Value::Null,
            Some((key, _)) if key.starts_with('#') => {
                // XLA sorts keys as text, which puts #10 before #2.
                entries.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
                Value::Array(entries.into_iter().map(|(_, item)| raise(item)).collect())
            }
            _ => Value::Map(
                entries.into_iter().map(|(key, value)| (key.into(), raise(value))).collect(),
            ),
        },
    }
}
