//! Saying how a call's shapes differ from those of every bucket.

use std::{collections::BTreeSet, fmt::Display};

use zmlc_shape::Escaped;

use super::{Declaration, Entry};
use crate::{Error, Shape};

/// The most differences, and the most choices for each, that a message lists.
const SHOWN: usize = 12;

/// Something in which buckets may differ: a dimension, or an axis that has none.
struct Size {
    label: String,
    declared: Declaration,
    given: usize,
    /// In each of the buckets.
    built: Vec<usize>,
}

impl Size {
    fn is_unserved(&self) -> bool {
        !self.built.iter().any(|&built| match self.declared {
            Declaration::Exact => built == self.given,
            Declaration::Pad => built >= self.given,
            Declaration::Batch => built >= self.given.min(1),
        })
    }

    fn given(&self) -> String {
        format!("{} = {}", self.label, self.given)
    }

    fn choices(&self) -> String {
        let sizes = either(BTreeSet::from_iter(&self.built));
        match self.declared {
            Declaration::Exact => format!("{} = {sizes}", self.label),
            _ => format!("{} = {sizes}, or less", self.label),
        }
    }
}

fn listed(items: impl IntoIterator<Item = impl Display>, between: &str, last: &str) -> String {
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > SHOWN {
        items.splice(SHOWN - 1..items.len() - 1, ["...".to_owned()]);
    }
    match items.split_last() {
        Some((end, rest)) if !rest.is_empty() => format!("{}{last}{end}", rest.join(between)),
        _ => items.concat(),
    }
}

fn either(items: impl IntoIterator<Item = impl Display>) -> String {
    listed(items, ", ", " or ")
}

impl Entry<'_> {
    /// The error for inputs that none of `buckets` serves. With `declared`, padding and splitting were tried.
    pub(super) fn misfit(self, buckets: &[usize], inputs: &[Shape], declared: bool) -> Error {
        let (given, expected) = self.differences(buckets, inputs, declared);
        let problem = format!("no bucket of entry `{}` takes {given}", Escaped(self.name()));
        Error::Arguments { problem, expected }
    }

    /// What was given, and what there is in its place. The coarsest kind of difference is the one shown.
    fn differences(self, buckets: &[usize], inputs: &[Shape], declared: bool) -> (String, String) {
        let table = self.table();
        let shapes = |bucket: usize| &table.inputs.shapes[bucket];
        let signature = |bucket: usize| &self.record().buckets[bucket].signature;
        let mut near = buckets.to_vec();
        near.retain(|&bucket| shapes(bucket).len() == inputs.len());
        let Some(&first) = near.first() else {
            return (format!("{} array(s)", inputs.len()), signature(buckets[0]).describe_inputs());
        };
        let names: Vec<_> = signature(first).inputs().map(|it| Escaped(&it.name)).collect();

        for (at, given) in inputs.iter().enumerate() {
            let alike = |&bucket: &usize| differs_only_in_sizes(&shapes(bucket)[at], given);
            if !near.iter().any(alike) {
                let mut types: Vec<&Shape> = near.iter().map(|&it| &shapes(it)[at]).collect();
                types.sort_by_cached_key(|shape| shape.sizes().collect::<Vec<_>>());
                types.dedup();
                let name = &names[at];
                return (format!("`{name}` as {given}"), format!("`{name}` as {}", either(types)));
            }
            near.retain(alike);
        }

        let size = |shapes: &[Shape], (at, axis): (usize, usize)| shapes[at].dims()[axis].size();
        let label = |(at, axis): (usize, usize)| format!("axis {axis} of `{}`", names[at]);
        let measure = |label: String, declared: Declaration, place| {
            let built = near.iter().map(|&bucket| size(shapes(bucket), place)).collect();
            Size { label, declared, given: size(inputs, place), built }
        };
        let mut sizes = Vec::new();
        for (dimension, located) in self.dimensions().iter().zip(&table.dimensions) {
            let (name, place) = (format!("`{}`", Escaped(&dimension.name)), located.inputs[0]);
            let unequal =
                located.inputs.iter().find(|&&it| size(inputs, it) != size(inputs, place));
            if let Some(&other) = unequal {
                let [a, b] =
                    [place, other].map(|it| format!("{} = {}", label(it), size(inputs, it)));
                return (format!("{a} with {b}"), format!("one size for both, which is {name}"));
            }
            let allowed = if declared { dimension.declared } else { Declaration::Exact };
            sizes.push(measure(name, allowed, place));
        }
        for (at, given) in inputs.iter().enumerate() {
            let places = (0..given.rank()).map(|axis| (at, axis));
            let free = places.filter(|&place| table.inputs.owner(place).is_none());
            sizes.extend(free.map(|place| measure(label(place), Declaration::Exact, place)));
        }

        let unserved = || sizes.iter().filter(|size| size.is_unserved());
        if unserved().next().is_some() {
            let given = listed(unserved().map(Size::given), ", ", " and ");
            return (given, listed(unserved().map(Size::choices), "; ", "; "));
        }
        // Each size has a bucket, but no bucket has them all.
        sizes.retain(|size| size.built.iter().any(|&built| built != size.built[0]));
        let combination = |at: usize| {
            format!("({})", listed(sizes.iter().map(|size| size.built[at]), ", ", ", "))
        };
        let given = listed(sizes.iter().map(Size::given), ", ", " with ");
        (given, either((0..near.len()).map(combination)))
    }
}

fn differs_only_in_sizes(expected: &Shape, given: &Shape) -> bool {
    let resized = given.dims().iter().zip(expected.sizes()).map(|(dim, size)| dim.with_size(size));
    expected.rank() == given.rank() && expected.accepts(&Shape::new(given.dtype(), resized))
}
