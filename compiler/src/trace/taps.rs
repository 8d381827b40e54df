//! Keeping track of which module is running, so that a tap can be named after it.

use std::collections::HashMap;

use zmlc_runtime::internal::Tap;

use super::state;
use crate::{
    Tree,
    tree::{Place, places},
};

pub(crate) struct TapState {
    paths: HashMap<Place, String>,
    /// The path of the innermost module that is being called.
    path: String,
    count: usize,
    /// The `count` at the start of the outermost loop, while inside one.
    group: Option<usize>,
}

impl TapState {
    pub fn new(model: &impl Tree) -> TapState {
        TapState {
            paths: places(model, "").into_iter().collect(),
            path: String::new(),
            count: 0,
            group: None,
        }
    }
}

/// `None` if taps are off.
fn with<R>(f: impl FnOnce(&mut TapState) -> R) -> Option<R> {
    state::with(|trace| Ok(trace.taps.as_mut().map(f))).ok().flatten()
}

fn join(path: &str, name: &str) -> String {
    if path.is_empty() || name.is_empty() {
        format!("{path}{name}")
    } else {
        format!("{path}.{name}")
    }
}

/// Describes the next tap, if taps are on.
pub(crate) fn next(name: &str) -> Option<Tap> {
    with(|taps| {
        taps.count += 1;
        Tap {
            name: join(&taps.path, name),
            order: taps.count,
            group: taps.group.unwrap_or(taps.count),
        }
    })
}

/// Restores the outer path and group when dropped.
pub(crate) struct Scope(Option<(String, Option<usize>)>);

impl Drop for Scope {
    fn drop(&mut self) {
        if let Some(outer) = self.0.take() {
            with(|taps| (taps.path, taps.group) = outer);
        }
    }
}

fn scope(change: impl FnOnce(&mut TapState)) -> Scope {
    Scope(with(|taps| {
        let outer = (taps.path.clone(), taps.group);
        change(taps);
        outer
    }))
}

/// A module that is not part of the traced model stays under the current path.
pub(crate) fn enter<M>(module: &M) -> Scope {
    scope(|taps| taps.path = taps.paths.get(&Place::of(module)).unwrap_or(&taps.path).clone())
}

pub(crate) fn enter_loop() -> Scope {
    scope(|taps| taps.group = taps.group.or(Some(taps.count + 1)))
}

/// Enters `slice`, one step's share of `stacked`, whose path gets the step's number at run time.
pub(crate) fn enter_step<X: Tree>(stacked: &X, slice: &X) -> Scope {
    let Some(path) =
        with(|taps| join(taps.paths.get(&Place::of(stacked)).unwrap_or(&taps.path), "#"))
    else {
        return Scope(None);
    };
    let parts = places(slice, &path);
    scope(|taps| {
        taps.paths.extend(parts);
        taps.path = path;
    })
}
