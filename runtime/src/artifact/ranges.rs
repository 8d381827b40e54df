//! Choosing the bucket of an entry whose sizes vary. Each program has a ladder of buckets, whose last holds its whole ranges.

use super::{Bucket, Entry};
use crate::{Error, Range, Result, Shape};

impl<'a> Entry<'a> {
    /// The sizes that each call chooses.
    pub fn ranges(self) -> &'a [Range] {
        self.largest().signature().ranges()
    }

    /// Its last bucket. With [ranges](Self::ranges), that holds all of them.
    pub fn largest(self) -> Bucket<'a> {
        Bucket { entry: self, index: self.buckets().len() - 1 }
    }

    /// Whether it has ranges, or a limit that differs among its buckets.
    pub(super) fn has_ranges(self) -> bool {
        self.largest()
            .signature()
            .varying()
            .is_some_and(|it| !it.ranges.is_empty() || it.limit.is_some())
    }

    /// Whether its last bucket takes all that the others do.
    pub(super) fn has_one_ladder(self) -> bool {
        let top = self.largest().signature();
        let Some(varying) = top.varying().filter(|_| self.has_ranges()) else { return false };
        let is_held = |(at, (ours, theirs)): (usize, (&crate::Parameter, &crate::Parameter))| {
            let varies = |axis| varying.inputs.iter().any(|it| (it.array, it.axis) == (at, axis));
            ours.shape
                .sizes()
                .zip(theirs.shape.sizes())
                .enumerate()
                .all(|(axis, (a, b))| a == b || a < b && varies(axis))
        };
        self.buckets().all(|it| it.signature().inputs().zip(top.inputs()).enumerate().all(is_held))
    }

    /// The first bucket that takes these inputs, and has room for a size that follows the data.
    #[doc(hidden)]
    pub fn ranged(self, inputs: &[&Shape], room: usize) -> Result<Bucket<'a>> {
        let mut failure = None;
        for bucket in self.buckets() {
            let signature = bucket.signature();
            if signature.inputs().count() != inputs.len() {
                return Err(signature.refusal(format!("{} array(s) were given", inputs.len())));
            }
            let outcome = match signature.varying() {
                Some(varying) if varying.limit.is_some_and(|limit| limit < room) => continue,
                // Most buckets are passed over for their size, which needs no message.
                _ if bucket.index + 1 < self.buckets().len() && !holds(bucket, inputs) => continue,
                Some(varying) => varying.sizes(signature, inputs).map(drop),
                None if signature
                    .inputs()
                    .zip(inputs)
                    .all(|(own, given)| own.shape.accepts(given)) =>
                {
                    Ok(())
                }
                None => Err(signature.refusal("the inputs have other shapes".into())),
            };
            match outcome {
                Ok(()) => return Ok(bucket),
                // What the model cannot compute says more than what another bucket does not hold.
                Err(_) if matches!(failure, Some(Error::Check { .. })) => {}
                Err(error) => failure = Some(error),
            }
        }
        Err(failure
            .unwrap_or_else(|| self.largest().signature().refusal("no bucket has room".into())))
    }
}

fn holds(bucket: Bucket<'_>, inputs: &[&Shape]) -> bool {
    let mut pairs = bucket.signature().inputs().zip(inputs);
    pairs
        .all(|(own, given)| own.shape.sizes().zip(given.sizes()).all(|(bound, size)| size <= bound))
}
