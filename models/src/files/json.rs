//! Reading settings from a model's JSON files or GGUF metadata, with errors that name the file and the key.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use zmlc_compiler::{
    Error, Result,
    runtime::{shapes::Escaped, weights::internal::python_json_excess},
};

/// More than any real model has, and few enough to allocate for.
const MAX_LAYERS: usize = 4096;

/// An object of settings, such as a `config.json`. A key that is `null` counts as absent, and errors name the file and the key.
#[derive(Debug, Clone, Default)]
pub struct Json {
    pub(crate) origin: String,
    pub(crate) fields: Map<String, Value>,
}

/// JSON as Python writes it, whose `NaN` and `Infinity` a [`Value`] would take for `null`.
#[derive(Deserialize)]
#[serde(untagged)]
enum Python {
    Integer(i64),
    Float(f64),
    List(Vec<Python>),
    Object(BTreeMap<String, Python>),
    Other(Value),
}

impl From<Python> for Value {
    fn from(value: Python) -> Value {
        match value {
            Python::Integer(number) => number.into(),
            Python::Float(number) if number.is_nan() => "NaN".into(),
            // Some programs write every number with a point. It still reads as a float.
            Python::Float(number) if number as i64 as f64 == number => (number as i64).into(),
            Python::Float(number) => number.clamp(f64::MIN, f64::MAX).into(),
            Python::List(items) => items.into_iter().collect(),
            Python::Object(fields) => fields.into_iter().collect(),
            Python::Other(value) => value,
        }
    }
}

impl Json {
    pub(super) fn parse(text: &str, origin: String) -> Result<Json> {
        match Json::parse_any(text, &origin)? {
            Value::Object(fields) => Ok(Json { origin, fields }),
            _ => Err(Error::Invalid(format!("cannot read {origin}: it is not a JSON object"))),
        }
    }

    pub(crate) fn parse_any(text: &str, origin: &str) -> Result<Value> {
        let parsed = match python_json_excess(text.as_bytes()) {
            Some(excess) => Err(format!("it has {excess}")),
            None => json5::from_str::<Python>(text).map_err(|error| error.to_string()),
        };
        parsed
            .map(Value::from)
            .map_err(|why| Error::Invalid(format!("cannot read {origin}: {why}")))
    }

    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    /// The same, with each key of the object `defaults` that it lacks.
    pub fn with_defaults(&self, defaults: &Value) -> Json {
        let mut json = self.clone();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            json.fields.entry(key).or_insert_with(|| value.clone());
        }
        json
    }

    /// The same, without these keys.
    pub fn without(&self, keys: &[&str]) -> Json {
        let mut json = self.clone();
        json.fields.retain(|key, _| !keys.contains(&key.as_str()));
        json
    }

    /// The settings of its language model: its `text_config`, or else itself. Its own `tie_word_embeddings` counts for both.
    pub fn language_model(&self) -> Result<Json> {
        let mut text = if self.value("text_config").is_some() {
            self.object("text_config")?
        } else {
            self.clone()
        };
        text.fields.extend(
            self.value("tie_word_embeddings").map(|it| ("tie_word_embeddings".into(), it.clone())),
        );
        Ok(text)
    }

    /// The value under `key`, if there is one.
    pub fn find<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |value| {
            T::deserialize(value).map_err(|error| {
                Error::Invalid(format!("`{}` in {} is wrong: {error}", Escaped(key), self.origin))
            })
        };
        self.value(key).map(read).transpose()
    }

    /// The value under `key`, which must be there.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.find(key)?
            .ok_or_else(|| Error::Invalid(format!("{} lacks `{}`", self.origin, Escaped(key))))
    }

    /// The value under `key`, or else `default`.
    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.find(key)?.unwrap_or(default))
    }

    /// A size, which is at least 1 and small enough to multiply.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        let size = default.map_or_else(|| self.get(key), |default| self.or(key, default))?;
        if (1..1 << 31).contains(&size) {
            Ok(size)
        } else {
            Err(self.unsupported(key, "sizes from 1 to 2^31"))
        }
    }

    /// A number of layers.
    pub fn layers(&self, key: &str, default: Option<usize>) -> Result<usize> {
        match self.size(key, default)? {
            ..=MAX_LAYERS => self.size(key, default),
            _ => Err(self.unsupported(key, &format!("up to {MAX_LAYERS}"))),
        }
    }

    /// A list, for which a lone item may stand.
    pub fn list<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        match self.value(key) {
            Some(Value::Array(_)) => self.get(key),
            _ => Ok(self.find(key)?.into_iter().collect()),
        }
    }

    /// The object under `key`; empty if there is none.
    pub fn object(&self, key: &str) -> Result<Json> {
        Ok(Json {
            origin: format!("`{key}` in {}", self.origin),
            fields: self.or(key, Map::new())?,
        })
    }

    /// The error for a value of `key` that is not implemented, given those that are.
    pub fn unsupported(&self, key: &str, supported: &str) -> Error {
        let value: String =
            self.value(key).map(Value::to_string).unwrap_or_default().chars().take(120).collect();
        Error::Invalid(format!(
            "{} has `{}`: {}, which zmlc does not implement\n  implemented: {supported}",
            self.origin,
            Escaped(key),
            Escaped(&value)
        ))
    }

    /// Refuses an option that would change results unless it is absent or has the one implemented value.
    pub fn expect(&self, key: &str, only: impl Into<Value>) -> Result<()> {
        let only = only.into();
        match self.value(key) {
            Some(value)
                if *value != only
                    && value.as_f64().is_none_or(|number| Some(number) != only.as_f64()) =>
            {
                Err(self.unsupported(key, &only.to_string()))
            }
            _ => Ok(()),
        }
    }

    /// Refuses an option that would change results unless it is absent.
    pub fn forbid(&self, key: &str) -> Result<()> {
        self.value(key).map_or(Ok(()), |_| Err(self.unsupported(key, "only models without it")))
    }

    /// The place among `endings` of the one that the checkpoint's class has; the first if it names none.
    /// One whose head is for another task is refused.
    pub fn expect_architecture(&self, endings: &[&str]) -> Result<usize> {
        let Some(name) = self.list::<String>("architectures")?.into_iter().next() else {
            return Ok(0);
        };
        endings.iter().position(|ending| name.ends_with(ending)).ok_or_else(|| {
            let refusal = self.unsupported(
                "architectures",
                &format!("names that end in {}", endings.join(" or ")),
            );
            Error::Invalid(format!("{refusal}\n  {}", crate::files::ONNX_ROUTE))
        })
    }
}
