//! Following the turns of nested loops back through the ops that only move elements.
//!
//! A position is an [`Access`] into a value as if that lay dense and row-major, so a reshape leaves it alone. Other
//! ops need a coordinate along each axis, which is an access too.

use zmlc_kernel_abi::{Access, Walk};

/// What must be done to the loops before a position can be followed further.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Change {
    /// Makes two loops of one, of which the inner has so many turns.
    Split { at: usize, inner: usize },
    /// Makes two nests, of which the second starts with this turn.
    Cut { at: usize, turn: usize },
}

/// The error is `None` if no change would help.
pub(super) type Followed<T> = Result<T, Option<Change>>;

/// Some loops, and the elements of one value that they take.
#[derive(Clone)]
pub(super) struct Domain {
    pub loops: Vec<usize>,
    pub position: Access,
}

impl Domain {
    pub fn whole(len: usize) -> Domain {
        Domain { loops: vec![len], position: Access { start: 0, walks: vec![Walk::UNIT] } }
    }

    /// One or two that take the same elements.
    pub fn changed(mut self, change: Change) -> Vec<Domain> {
        match change {
            Change::Split { at, inner } => {
                let outer = Walk::Stride(self.position.walks[at].at(inner));
                self.position.walks.insert(at, outer);
                self.loops.splice(at..=at, [self.loops[at] / inner, inner]);
                vec![self]
            }
            Change::Cut { at, turn } => {
                let mut rest = self.clone();
                rest.position.start += self.position.walks[at].at(turn);
                (self.loops[at], rest.loops[at]) = (turn, rest.loops[at] - turn);
                vec![rest, self]
            }
        }
    }
}

pub(super) fn strides(sizes: &[usize]) -> Vec<i64> {
    (0..sizes.len()).map(|axis| sizes[axis + 1..].iter().product::<usize>() as i64).collect()
}

pub(super) fn still(start: i64, loops: &[usize]) -> Access {
    Access { start, walks: vec![Walk::STILL; loops.len()] }
}

fn each_offset(walk: &Walk, function: impl Fn(i64) -> i64) -> Walk {
    match walk {
        Walk::Stride(stride) => Walk::Stride(function(*stride)),
        Walk::Table(offsets) => Walk::Table(offsets.iter().copied().map(function).collect()),
    }
}

/// The walk that has these offsets, less the first.
pub(super) fn table(offsets: impl IntoIterator<Item = i64>) -> Walk {
    let offsets = Vec::from_iter(offsets);
    Walk::of(offsets.iter().map(|offset| offset - offsets[0]).collect())
}

/// `start` plus each coordinate times its stride. No loop may move along two of them.
pub(super) fn combine<'a>(
    start: i64,
    loops: &[usize],
    terms: impl IntoIterator<Item = (&'a Access, i64)>,
) -> Access {
    let mut sum = still(start, loops);
    for (coordinate, stride) in terms.into_iter().filter(|it| it.1 != 0) {
        sum.start += coordinate.start * stride;
        for (total, walk) in sum.walks.iter_mut().zip(&coordinate.walks) {
            if *walk != Walk::STILL {
                *total = each_offset(walk, |offset| offset * stride);
            }
        }
    }
    sum
}

/// A position's coordinates in a value of these sizes. Each loop moves along one of them at most.
pub(super) fn coordinates(
    position: &Access,
    loops: &[usize],
    sizes: &[usize],
) -> Followed<Vec<Access>> {
    let strides = strides(sizes);
    let start =
        |(&size, stride): (&usize, &i64)| still(position.start / stride % size as i64, loops);
    let mut coordinates = Vec::from_iter(sizes.iter().zip(&strides).map(start));
    for (at, walk) in position.walks.iter().enumerate() {
        let divides = |&axis: &usize| match walk {
            _ if sizes[axis] == 1 => false,
            Walk::Stride(stride) => stride % strides[axis] == 0,
            Walk::Table(offsets) => offsets.iter().all(|offset| offset % strides[axis] == 0),
        };
        if loops[at] > 1 && *walk != Walk::STILL {
            let axis = (0..sizes.len()).find(divides).ok_or(None)?;
            coordinates[axis].walks[at] = each_offset(walk, |offset| offset / strides[axis]);
        }
    }
    for (coordinate, &size) in coordinates.iter().zip(sizes).rev() {
        let Err(change) = confine(coordinate, loops, [0, size as i64]) else { continue };
        let Some(Change::Cut { at, turn }) = change else { return Err(None) };
        return Err(match coordinate.walks[at] {
            // It comes round to the same place after that many turns.
            Walk::Stride(step) if step.abs() * turn as i64 == size as i64 => match loops[at] % turn
            {
                0 if turn > 1 => Some(Change::Split { at, inner: turn }),
                0 => None,
                rest => Some(Change::Cut { at, turn: loops[at] - rest }),
            },
            Walk::Stride(_) => change,
            Walk::Table(_) => None,
        });
    }
    Ok(coordinates)
}

/// Whether a coordinate that starts from `first` up to `end` stays there. If not, gives the cut at which it leaves.
pub(super) fn confine(
    coordinate: &Access,
    loops: &[usize],
    [first, end]: [i64; 2],
) -> Followed<()> {
    let [low, high] = coordinate.span(loops);
    if low >= first && high < end {
        return Ok(());
    }
    let spans = coordinate.walks.iter().zip(loops).map(|(walk, &turns)| walk.span(turns));
    let (at, own) = spans.enumerate().max_by_key(|(_, [low, high])| high - low).ok_or(None)?;
    let leaves = |&turn: &usize| {
        let offset = coordinate.walks[at].at(turn);
        low - own[0] + offset < first || high - own[1] + offset >= end
    };
    Err((0..loops[at]).find(leaves).map(|turn| Change::Cut { at, turn: turn.max(1) }))
}

/// The position that a coordinate picks from a list of them.
pub(super) fn look_up(coordinate: &Access, loops: &[usize], list: &[i64]) -> Followed<Access> {
    let mut found = still(list[coordinate.start as usize], loops);
    let mut moving = coordinate.walks.iter().enumerate().filter(|it| *it.1 != Walk::STILL);
    if let Some((at, walk)) = moving.next() {
        let pick = |turn| list[(coordinate.start + walk.at(turn)) as usize];
        found.walks[at] = table((0..loops[at]).map(pick));
    }
    moving.next().map_or(Ok(found), |_| Err(None))
}
