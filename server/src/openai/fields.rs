//! A request's parameters, each of which must be taken or be known to change nothing.

use std::{collections::BTreeMap, fmt::Display};

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};
use zmlc_text::internal::keep_long_integers;

use crate::{
    app::Received,
    failure::{Answer, Failure},
};

/// They concern accounts and storage.
const IGNORED: [&str; 9] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "prediction",
];

/// The bytes of schemas, tools and arguments in one request. As trees they take many times as much memory.
const TREES: usize = 1 << 20;

pub(super) struct Fields<'a> {
    /// Without those that are null.
    rest: BTreeMap<String, &'a RawValue>,
    trees: usize,
}

/// Texts, or their tokens.
pub(super) enum Inputs {
    Texts(Vec<String>),
    Ids(Vec<Vec<u32>>),
}

impl<'a> Fields<'a> {
    pub fn parse(body: &'a Received) -> Answer<Fields<'a>> {
        let mut rest: BTreeMap<String, &RawValue> =
            serde_json::from_slice(body.json(body.bytes.len())).map_err(|error| {
                Failure::invalid(format!("the body must be a JSON object in UTF-8: {error}"))
            })?;
        rest.retain(|_, value| value.get() != "null");
        Ok(Fields { rest, trees: 0 })
    }

    pub fn wrong(name: &str, problem: impl Display) -> Failure {
        Failure::invalid(format!("`{name}` {problem}")).param(name)
    }

    pub fn missing(name: &str) -> Failure {
        Fields::wrong(name, "is required").code("missing_required_parameter")
    }

    pub fn unsupported(name: &str, but: impl Display) -> Failure {
        Fields::wrong(name, format!("is not supported{but}")).code("unsupported_parameter")
    }

    /// Parses a part of the parameter `name`.
    pub fn read<T: Deserialize<'a>>(name: &str, json: &'a str) -> Answer<T> {
        serde_json::from_str(json)
            .map_err(|error| Fields::wrong(name, format!("is invalid: {error}")))
    }

    pub fn take<T: Deserialize<'a>>(&mut self, name: &str) -> Answer<Option<T>> {
        self.rest.remove(name).map(|raw| Fields::read(name, raw.get())).transpose()
    }

    pub fn required<T: Deserialize<'a>>(&mut self, name: &str) -> Answer<T> {
        self.take(name)?.ok_or_else(|| Fields::missing(name))
    }

    pub fn within<T>(&mut self, name: &str, low: T, high: T) -> Answer<Option<T>>
    where
        T: Deserialize<'a> + PartialOrd + Display,
    {
        match self.take::<T>(name)? {
            Some(value) if value < low || value > high => {
                Err(Fields::wrong(name, format!("is {value}, but must be from {low} to {high}")))
            }
            value => Ok(value),
        }
    }

    /// Counts JSON that will be held as a tree.
    pub fn count_tree(&mut self, name: &str, json: &str) -> Answer<()> {
        self.trees += json.len();
        Fields::check_trees(name, self.trees)
    }

    /// Blames `name` if so many bytes of such JSON are too many.
    pub fn check_trees(name: &str, bytes: usize) -> Answer<()> {
        let problem = format!(
            "is too large: a request may have {TREES} bytes of schemas, tools and arguments"
        );
        if bytes > TREES { Err(Fields::wrong(name, problem)) } else { Ok(()) }
    }

    pub fn tree<T: Deserialize<'a>>(&mut self, name: &str) -> Answer<Option<T>> {
        if let Some(raw) = self.rest.get(name).copied() {
            self.count_tree(name, raw.get())?;
        }
        self.take(name)
    }

    /// Parses a part of the parameter `name` for a chat template, which gets all the digits of its integers.
    pub fn read_for_template<T: DeserializeOwned>(name: &str, json: &str) -> Answer<T> {
        Fields::read(name, &keep_long_integers(json))
    }

    /// A tree that is still text.
    pub fn raw_tree(&mut self, name: &str) -> Answer<Option<&'a str>> {
        Ok(self.tree::<&RawValue>(name)?.map(RawValue::get))
    }

    /// Refuses a parameter unless it has the value that changes nothing.
    pub fn only(&mut self, name: &str, neutral: impl Into<Value>) -> Answer<()> {
        let neutral = neutral.into();
        match self.tree::<Value>(name)? {
            Some(value) if value != neutral => {
                Err(Fields::unsupported(name, format!(", unless it is {neutral}")))
            }
            _ => Ok(()),
        }
    }

    /// Checks that a list has from 1 to `most` items, without holding them.
    fn count(name: &str, json: &str, most: usize) -> Answer<()> {
        match Fields::read::<Vec<serde::de::IgnoredAny>>(name, json)?.len() {
            count if (1..=most).contains(&count) => Ok(()),
            count => Err(Fields::wrong(
                name,
                format!("has {count} items, but must have from 1 to {most}"),
            )),
        }
    }

    /// A list of 1 to `most` items.
    pub fn list<T: Deserialize<'a>>(&mut self, name: &str, most: usize) -> Answer<Vec<T>> {
        let json = self.required::<&RawValue>(name)?.get();
        Fields::count(name, json, most).and_then(|()| Fields::read(name, json))
    }

    /// A text, its tokens, or a list of 1 to `most` of either.
    pub fn inputs(&mut self, name: &str, most: usize) -> Answer<Inputs> {
        let json = self.required::<&RawValue>(name)?.get();
        let first = json.strip_prefix('[').map(|rest| rest.trim_start().as_bytes()[0]);
        if matches!(first, Some(b'"' | b'[' | b']')) {
            Fields::count(name, json, most)?;
        }
        Ok(match first {
            None => Inputs::Texts(vec![Fields::read(name, json)?]),
            Some(b'"') => Inputs::Texts(Fields::read(name, json)?),
            Some(b'[') => Inputs::Ids(Fields::read(name, json)?),
            Some(_) => Inputs::Ids(vec![Fields::read(name, json)?]),
        })
    }

    /// A parameter's JSON, which stays to be taken.
    pub fn peek(&self, name: &str) -> Option<&'a RawValue> {
        self.rest.get(name).copied()
    }

    /// Gives it a parameter that the client may not.
    pub fn set(&mut self, name: &str, value: &'a RawValue) -> Answer<()> {
        self.rest
            .insert(name.into(), value)
            .map_or(Ok(()), |_| Err(Fields::unsupported(name, " here")))
    }

    /// Refuses whatever has not been taken.
    pub fn finish(self) -> Answer<()> {
        let mut unknown = self.rest.keys().filter(|it| !IGNORED.contains(&it.as_str()));
        unknown.next().map_or(Ok(()), |name| Err(Fields::unsupported(name, "")))
    }
}
