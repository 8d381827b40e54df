//! Tensors that a checkpoint has and its family does not read.

use std::collections::HashSet;

use zmlc_compiler::{Error, Result, prelude::*, runtime::shapes::Escaped};

/// The last parts of the names of tensors that follow from the config, or that only training reads.
const REDUNDANT: [&str; 4] = ["inv_freq", "cos_cached", "sin_cached", "_extra_state"];

/// The paths of the modules that hold a tensor, from the outermost.
fn modules(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(at, _)| &name[..at])
}

/// Refuses a tensor that `programs` do not read, if it lies in a module or a numbered layer that they do, as a
/// scale or an adapter would. One that lies elsewhere, such as another task's head, cannot change the answer.
pub(crate) fn refuse<'a>(
    weights: &Weights,
    programs: impl IntoIterator<Item = &'a Program>,
) -> Result<()> {
    let used = programs.into_iter().flat_map(|program| program.signature().weights());
    let used: HashSet<&str> = used.map(|weight| weight.name.as_str()).collect();
    let is_numbered =
        |path: &&str| path.rsplit('.').next().is_some_and(|it| it.parse::<u32>().is_ok());
    let around = |name| modules(name).filter(is_numbered).chain(modules(name).last());
    let active: HashSet<&str> = used.iter().copied().flat_map(around).collect();
    let mut strays = weights.iter().map(|(name, _)| name).filter(|name| {
        !used.contains(name)
            && modules(name).any(|path| active.contains(path))
            && !REDUNDANT.iter().any(|end| name.ends_with(end))
    });
    let Some(first) = strays.next() else { return Ok(()) };
    let others = match strays.count() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    Err(Error::Invalid(format!(
        "{} has the tensor `{}`{others}, which zmlc does not implement, in a layer that it would then get wrong\n  help: if it is a scale or an adapter, merge it into the weights, and save those as plain floats",
        weights.origin(),
        Escaped(first)
    )))
}
