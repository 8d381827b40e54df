//! Choosing the buckets that serve a call, from the shapes of its arguments.

use std::cmp::Reverse;

use super::dimension::{Declaration, Located, ShapeTable, Side};
use crate::{Dim, Shape};

/// How a call whose shapes no bucket has is served by padding and splitting.
pub(super) struct Schedule<'a> {
    table: &'a ShapeTable,
    /// The buckets that differ from the call only in flexible dimensions, cheapest first.
    candidates: Vec<usize>,
    /// The call's size in each dimension.
    wanted: Vec<usize>,
    /// The most that one piece takes of each dimension.
    tile: Vec<usize>,
}

/// The part of a call that one run of a bucket computes.
pub(super) struct Piece {
    pub bucket: usize,
    /// By dimension.
    start: Vec<usize>,
    /// By dimension.
    extent: Vec<usize>,
}

fn product(sizes: impl Iterator<Item = usize>) -> usize {
    sizes.fold(1, usize::saturating_mul)
}

impl ShapeTable {
    /// The one of `buckets` that takes these inputs as they are.
    pub(super) fn exact(&self, buckets: &[usize], inputs: &[Shape]) -> Option<usize> {
        buckets.iter().copied().find(|&bucket| {
            let expected = &self.inputs.shapes[bucket];
            expected.len() == inputs.len() && expected.iter().zip(inputs).all(|(a, b)| a.accepts(b))
        })
    }

    /// `None` if the declarations do not let any of `buckets` serve. Each has as many inputs as are given.
    pub(super) fn schedule(&self, buckets: &[usize], inputs: &[Shape]) -> Option<Schedule<'_>> {
        let size = |dimension: &Located| {
            let mut sizes = dimension.inputs.iter().map(|&(at, axis)| inputs[at].sizes().nth(axis));
            let first = sizes.next()??;
            sizes.all(|size| size == Some(first)).then_some(first)
        };
        let wanted: Vec<usize> = self.dimensions.iter().map(size).collect::<Option<_>>()?;
        let mut candidates: Vec<usize> =
            buckets.iter().copied().filter(|&it| self.can_serve(it, inputs, &wanted)).collect();
        candidates.sort_by_key(|&bucket| {
            product(self.dimensions.iter().map(|it| it.sizes[bucket].max(1)))
        });
        let mut schedule = Schedule { table: self, candidates, tile: wanted.clone(), wanted };
        if schedule.cheapest(&schedule.wanted).is_none() {
            schedule.tile = schedule.largest_tile()?;
        }
        Some(schedule)
    }

    fn can_serve(&self, bucket: usize, inputs: &[Shape], wanted: &[usize]) -> bool {
        let holds = |(dimension, &wanted): (&Located, &usize)| match dimension.declared {
            Declaration::Batch => dimension.sizes[bucket] >= wanted.min(1),
            Declaration::Pad | Declaration::Exact => dimension.sizes[bucket] >= wanted,
        };
        let fits = |(array, (expected, given)): (usize, (&Shape, &Shape))| {
            let size = |at: usize| self.dimensions[at].sizes[bucket];
            expected.accepts(&self.resized(&self.inputs, array, given, size))
        };
        self.dimensions.iter().zip(wanted).all(holds)
            && self.inputs.shapes[bucket].iter().zip(inputs).enumerate().all(fits)
    }

    /// `shape`, which is that of an array of `side`, with another size for each flexible dimension.
    pub(super) fn resized(
        &self,
        side: &Side,
        array: usize,
        shape: &Shape,
        size: impl Fn(usize) -> usize,
    ) -> Shape {
        let resize = |(axis, dim): (usize, &Dim)| {
            dim.with_size(self.flexible(side, (array, axis)).map_or(dim.size(), &size))
        };
        Shape::new(shape.dtype(), shape.dims().iter().enumerate().map(resize))
    }
}

impl Schedule<'_> {
    fn cheapest(&self, extent: &[usize]) -> Option<usize> {
        let holds = |&bucket: &usize| {
            self.table.dimensions.iter().zip(extent).all(|(it, &size)| it.sizes[bucket] >= size)
        };
        self.candidates.iter().copied().find(holds)
    }

    /// From the bucket that pads a row least, and of those the one that takes most rows.
    fn largest_tile(&self) -> Option<Vec<usize>> {
        let dimensions = &self.table.dimensions;
        let tile = |bucket: usize| {
            dimensions.iter().zip(&self.wanted).map(move |(it, &size)| it.sizes[bucket].min(size))
        };
        let best = self.candidates.iter().copied().min_by_key(|&bucket| {
            let padded = dimensions.iter().filter(|it| it.declared == Declaration::Pad);
            let rows = product(tile(bucket).map(|size| size.max(1)));
            (product(padded.map(|it| it.sizes[bucket])), Reverse(rows))
        })?;
        Some(tile(best).collect())
    }

    /// Whether it has several pieces.
    pub fn is_split(&self) -> bool {
        self.tile != self.wanted
    }

    /// The shapes of the call's results.
    pub fn results(&self) -> Vec<Shape> {
        let outputs = &self.table.outputs;
        let shapes = outputs.shapes[self.candidates[0]].iter().enumerate();
        let cut = |(at, shape)| self.table.resized(outputs, at, shape, |it| self.wanted[it]);
        shapes.map(cut).collect()
    }

    /// There is at least one.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let advance = |start: &Vec<usize>| {
            let at = (0..start.len()).rfind(|&at| start[at] + self.tile[at] < self.wanted[at])?;
            let mut next = start.clone();
            next[at] += self.tile[at];
            next[at + 1..].fill(0);
            Some(next)
        };
        std::iter::successors(Some(vec![0; self.wanted.len()]), advance).map(|start| {
            let extent: Vec<usize> =
                (0..start.len()).map(|at| self.tile[at].min(self.wanted[at] - start[at])).collect();
            let bucket = self.cheapest(&extent).expect("some candidate holds a whole tile");
            Piece { bucket, start, extent }
        })
    }
}

impl Piece {
    /// For an array of `side`: where the piece starts in the whole, and its extent, by axis.
    pub fn window(&self, table: &ShapeTable, side: &Side, array: usize) -> Vec<(usize, usize)> {
        let of = |(axis, size)| match table.flexible(side, (array, axis)) {
            Some(at) => (self.start[at], self.extent[at]),
            None => (0, size),
        };
        side.shapes[self.bucket][array].sizes().enumerate().map(of).collect()
    }
}
