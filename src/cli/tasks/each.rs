//! Commands with many inputs, of which a bad one does not keep the others from their results.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use zmlc_runtime::shapes::Escaped;

use super::lines::lines;
use crate::cli::console::say;

pub(super) type Texts<'a> = Box<dyn Iterator<Item = Result<String>> + 'a>;

/// The texts, with the lines of standard input in the place of `-`.
pub(super) fn texts(given: &[String]) -> Texts<'_> {
    Box::new(given.iter().flat_map(|text| -> Texts<'_> {
        match text.as_str() {
            "-" => Box::new(lines(io::stdin(), "standard input".into())),
            _ => Box::new([Ok(text.clone())].into_iter()),
        }
    }))
}

/// The file of this name, which for `-` is standard input.
pub(super) fn path(name: impl AsRef<Path>) -> PathBuf {
    if name.as_ref() == Path::new("-") { "/dev/stdin".into() } else { name.as_ref().into() }
}

/// Runs the inputs that are good together, and keeps each result in its place.
pub(super) fn together<T, R>(
    inputs: Vec<Result<T>>,
    run: impl Fn(&[T]) -> Result<Vec<R>>,
) -> Vec<Result<R>> {
    let mut good = Vec::new();
    let places = Vec::from_iter(inputs.into_iter().map(|input| input.map(|it| good.push(it))));
    let mut results: Box<dyn Iterator<Item = Result<R>>> = match run(&good) {
        Ok(results) => Box::new(results.into_iter().map(Ok)),
        // Only the input that is at fault fails.
        Err(_) => Box::new(good.chunks(1).map(|alone| Ok(run(alone)?.remove(0)))),
    };
    Vec::from_iter(
        places
            .into_iter()
            .map(|place| place.and_then(|()| results.next().expect("each has a result"))),
    )
}

/// Counts the inputs, and reports those that fail.
#[derive(Default)]
pub(super) struct Tally {
    pub total: usize,
    failed: usize,
}

impl Tally {
    /// Gives a failure back as its message, which has been shown.
    pub fn count<T>(&mut self, result: Result<T>) -> Result<T, String> {
        self.total += 1;
        self.failed += usize::from(result.is_err());
        result
            .map_err(|error| format!("{error:#}"))
            .inspect_err(|message| tracing::error!("{message}"))
    }

    pub fn finish(&self) -> Result<()> {
        ensure!(self.failed == 0 || self.total > 1, crate::cli::console::Reported);
        ensure!(self.failed == 0, "{} of {} inputs failed", self.failed, self.total);
        Ok(())
    }
}

/// Prints a result for each input: as lines, or as the items of one JSON array.
pub(super) struct Report {
    /// The items so far, if it is JSON.
    items: Option<Vec<Value>>,
    /// Whether lines go under their input's name.
    has_headings: bool,
    tally: Tally,
}

impl Report {
    pub fn new(json: bool, has_headings: bool) -> Report {
        Report { items: json.then(Vec::new), has_headings, tally: Tally::default() }
    }

    /// A result is the fields of its item, and its lines.
    pub fn add(&mut self, input: &str, result: Result<(Value, Vec<String>)>) -> Result<()> {
        let (mut item, result) = (json!({ "input": input }), self.tally.count(result));
        match (&mut self.items, result) {
            (Some(items), result) => {
                let fields = result.map_or_else(|message| json!({ "error": message }), |it| it.0);
                fields
                    .as_object()
                    .into_iter()
                    .flatten()
                    .for_each(|(key, value)| item[key] = value.clone());
                items.push(item);
            }
            (None, Ok((_, lines))) if self.has_headings => {
                say!("{}", Escaped(input))?;
                lines.iter().try_for_each(|line| say!("  {line}"))?;
            }
            (None, Ok((_, lines))) => lines.iter().try_for_each(|line| say!("{line}"))?,
            (None, Err(_)) => {}
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.items.map_or(Ok(()), |items| say!("{}", Value::from(items)))?;
        self.tally.finish()
    }
}
