//! Reading settings from a model's JSON files or GGUF metadata, with errors that name the file and the key.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use zmlc_compiler::{
    Error, Result,
    runtime::{Bytes, shapes::Escaped},
};

use crate::folder::Folder;

/// An object, and where it came from. A key that is `null` counts as absent.
#[derive(Debug, Clone, Default)]
pub(crate) struct Json {
    pub origin: String,
    pub fields: Map<String, Value>,
}

pub(crate) fn parse<T: DeserializeOwned>(files: &Folder, name: &str) -> Result<Option<T>> {
    let parse = |text: Bytes| {
        serde_json::from_slice(&text).map_err(|error| {
            Error::Invalid(format!("cannot read {name} of {}: {error}", files.origin()))
        })
    };
    files.text(name)?.map(parse).transpose()
}

pub(crate) fn missing(files: &Folder, name: &str) -> Error {
    Error::Invalid(format!("{} has no {name}", files.origin()))
}

/// The model's `tokenizer.json`, checked to be JSON so that a bad one fails now and not when the artifact is used.
pub(crate) fn tokenizer(files: &Folder) -> Result<Bytes> {
    let help =
        "help: load the tokenizer with transformers and call save_pretrained, which writes one";
    let tokenizer: Value = parse(files, "tokenizer.json")?
        .ok_or_else(|| Error::Invalid(format!("{}\n  {help}", missing(files, "tokenizer.json"))))?;
    Ok(tokenizer.to_string().into())
}

impl Json {
    /// Empty if the file is absent.
    pub fn optional(files: &Folder, name: &str) -> Result<Json> {
        Ok(Json {
            origin: format!("{name} of {}", files.origin()),
            fields: parse(files, name)?.unwrap_or_default(),
        })
    }

    pub fn required(files: &Folder, name: &str) -> Result<Json> {
        files.text(name)?.ok_or_else(|| missing(files, name))?;
        Json::optional(files, name)
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    pub fn find<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let read = |value| {
            T::deserialize(value).map_err(|error| {
                Error::Invalid(format!("`{}` in {} is wrong: {error}", Escaped(key), self.origin))
            })
        };
        self.value(key).map(read).transpose()
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.find(key)?
            .ok_or_else(|| Error::Invalid(format!("{} lacks `{}`", self.origin, Escaped(key))))
    }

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

    /// The object under `key`; empty if there is none.
    pub fn object(&self, key: &str) -> Result<Json> {
        Ok(Json {
            origin: format!("`{key}` in {}", self.origin),
            fields: self.or(key, Map::new())?,
        })
    }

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

    pub fn forbid(&self, key: &str) -> Result<()> {
        self.value(key).map_or(Ok(()), |_| Err(self.unsupported(key, "only models without it")))
    }

    /// Refuses a checkpoint whose head is for another task.
    pub fn expect_architecture(&self, endings: &[&str]) -> Result<()> {
        let names: Vec<String> = self.or("architectures", Vec::new())?;
        match names.iter().all(|name| endings.iter().any(|ending| name.ends_with(ending))) {
            true => Ok(()),
            false => Err(self.unsupported(
                "architectures",
                &format!("names that end in {}", endings.join(" or ")),
            )),
        }
    }
}
