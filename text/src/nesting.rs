//! Keeping deep input from overflowing a stack, which would end the process.

use serde_json::Value;

use crate::{Error, Result};

/// The most lists and objects within each other, which is also as many as serde_json parses.
const DEEPEST: usize = 128;
/// The stack for work on input of any ordinary depth.
const STACK: usize = 16 << 20;

/// How large some JSON is, found without recursion.
#[derive(Default)]
pub(crate) struct Extent {
    pub values: usize,
    /// The sum of the depths at which it has a `$ref`.
    pub reference_depths: usize,
}

impl Extent {
    pub fn of(json: &Value) -> Result<Extent, String> {
        let (mut extent, mut rest) = (Extent::default(), vec![(json, 1)]);
        while let Some((value, depth)) = rest.pop() {
            extent.values += 1;
            match value {
                Value::Array(_) | Value::Object(_) if depth > DEEPEST => {
                    return Err(format!("its JSON is nested more than {DEEPEST} deep"));
                }
                Value::Array(items) => rest.extend(items.iter().map(|it| (it, depth + 1))),
                Value::Object(fields) => {
                    extent.reference_depths += if fields.contains_key("$ref") { depth } else { 0 };
                    rest.extend(fields.values().map(|it| (it, depth + 1)));
                }
                _ => {}
            }
        }
        Ok(extent)
    }
}

/// Runs `work` on a stack with `more` bytes than ordinary input needs, however small the caller's is.
/// Only the part that is used takes memory.
pub(crate) fn with_stack<T: Send>(more: usize, work: impl FnOnce() -> T + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK.saturating_add(more));
        let thread = thread.spawn_scoped(scope, work);
        let thread =
            thread.map_err(|error| Error::Engine(format!("cannot start a thread: {error}")))?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
