//! Which element of a value is meant at each position of some index space.
//!
//! A pattern fixes the space, such as rows by features, and follows operands back. Whatever reshapes,
//! transposes and broadcasts lie on the way only change the strides, so no pattern has to list them.

use crate::{
    ir::{Op, ValueId},
    passes::{Builder, inverse},
};

/// A run of `size` elements that lie `stride` apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Mode {
    pub size: usize,
    pub stride: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Access {
    pub value: ValueId,
    /// Where the first element lies in the value, counted in row-major order as the strides are.
    pub offset: usize,
    /// For each axis of the space, its nested modes from the outermost. They are as few as can be,
    /// so equal accesses compare equal.
    pub axes: Vec<Vec<Mode>>,
}

/// An access, told by the axes of its value.
pub(super) struct Coordinates {
    /// The least and the greatest index that it reaches along each of them.
    pub first: Vec<usize>,
    pub last: Vec<usize>,
    /// Each mode with the axis that it moves along. Its stride counts indices of that axis.
    modes: Vec<Vec<(Option<usize>, Mode)>>,
}

pub(super) fn dense_strides(sizes: &[usize]) -> Vec<usize> {
    (0..sizes.len()).map(|axis| sizes[axis + 1..].iter().product()).collect()
}

/// Drops modes of one element, and merges each with the next if it continues it.
pub(super) fn coalesced(modes: impl IntoIterator<Item = Mode>) -> Vec<Mode> {
    let mut merged: Vec<Mode> = Vec::new();
    for mode in modes.into_iter().filter(|mode| mode.size != 1) {
        match merged.last_mut() {
            Some(outer) if outer.stride == mode.stride * mode.size => {
                *outer = Mode { size: outer.size * mode.size, ..mode }
            }
            _ => merged.push(mode),
        }
    }
    merged
}

impl Access {
    /// Each element of a value of these sizes, at its own position.
    pub fn whole(value: ValueId, sizes: &[usize]) -> Access {
        let modes = sizes.iter().zip(dense_strides(sizes));
        let axes = modes.map(|(&size, stride)| coalesced([Mode { size, stride }])).collect();
        Access { value, offset: 0, axes }
    }

    /// The same elements of another value.
    pub fn of(&self, value: ValueId) -> Access {
        Access { value, ..self.clone() }
    }

    pub fn size(&self, axis: usize) -> usize {
        self.axes[axis].iter().map(|mode| mode.size).product()
    }

    pub fn varies(&self, axis: usize) -> bool {
        self.axes[axis].iter().any(|mode| mode.stride != 0)
    }

    /// The stride of the innermost mode of an axis.
    pub fn stride(&self, axis: usize) -> usize {
        self.axes[axis].last().map_or(0, |mode| mode.stride)
    }

    /// In the space that has one axis for each of these groups of its axes.
    pub fn grouped(&self, groups: &[&[usize]]) -> Access {
        let merged =
            |group: &&[usize]| coalesced(group.iter().flat_map(|&at| self.axes[at].clone()));
        Access { axes: groups.iter().map(merged).collect(), ..*self }
    }

    /// `None` if a mode wraps around an axis of a value with these sizes.
    pub fn coordinates(&self, sizes: &[usize]) -> Option<Coordinates> {
        let dense = dense_strides(sizes);
        let index =
            |(size, stride): (&usize, &usize)| self.offset.checked_div(*stride)?.checked_rem(*size);
        let first: Vec<usize> = sizes.iter().zip(&dense).map(index).collect::<Option<_>>()?;
        let (mut last, mut modes) = (first.clone(), Vec::new());
        for own in &self.axes {
            let mut parts = Vec::new();
            for &Mode { mut size, mut stride } in own.iter().rev() {
                if stride == 0 {
                    parts.push((None, Mode { size, stride }));
                }
                while stride > 0 && size > 1 {
                    let axis = (0..sizes.len()).find(|&at| sizes[at] > 1 && dense[at] <= stride)?;
                    let step = stride / dense[axis];
                    let count = size.min(sizes[axis].div_ceil(step));
                    let fills = count * step == sizes[axis] && size.is_multiple_of(count);
                    (stride.is_multiple_of(dense[axis]) && count > 1 && (count == size || fills))
                        .then_some(())?;
                    parts.push((Some(axis), Mode { size: count, stride: step }));
                    last[axis] += (count - 1) * step;
                    (size, stride) = (size / count, stride * count);
                }
            }
            parts.reverse();
            modes.push(parts);
        }
        let is_within = last.iter().zip(sizes).all(|(last, size)| last < size);
        is_within.then_some(Coordinates { first, last, modes })
    }

    /// Appends the views and the slice that give these elements as an array.
    pub fn materialize(&self, build: &mut Builder<'_>) -> Option<ValueId> {
        let modes = self.axes.concat();
        let mut places: Vec<usize> = (0..modes.len()).filter(|&at| modes[at].stride > 0).collect();
        places.sort_by_key(|&at| std::cmp::Reverse(modes[at].stride));
        // The value is given an axis for each mode, and a last one for the gaps in the innermost.
        let (mut outer, mut sizes, mut starts) = (build.types[self.value].len(), vec![], vec![]);
        let mut kept = Vec::new();
        for Mode { size, stride } in
            places.iter().map(|&at| modes[at]).chain([Mode { size: 1, stride: 1 }])
        {
            let start = self.offset % outer / stride;
            (outer.is_multiple_of(stride) && start + size <= outer / stride).then_some(())?;
            sizes.push(outer / stride);
            starts.push(start);
            kept.push(size);
            outer = stride;
        }
        let mut value = self.value;
        if kept != sizes {
            let limits = starts.iter().zip(&kept).map(|(start, size)| start + size).collect();
            let (whole, steps) = (build.reshaped(value, &sizes), vec![1; sizes.len()]);
            value = build.apply(Op::Slice { starts, limits, steps }, &[whole], &kept);
        }
        value = build.reshaped(value, &kept[..places.len()]);
        value = match places.len() == modes.len() {
            true => build.transposed(value, &inverse(&places)),
            false => {
                let sizes: Vec<usize> = modes.iter().map(|mode| mode.size).collect();
                build.apply(Op::Broadcast { places }, &[value], &sizes)
            }
        };
        Some(
            build
                .reshaped(value, &Vec::from_iter((0..self.axes.len()).map(|axis| self.size(axis)))),
        )
    }
}

impl Coordinates {
    /// The access to `value` in which a step along each of the old value's axes has this stride.
    pub fn within(&self, value: ValueId, strides: &[usize]) -> Access {
        let moved = |&(axis, mode): &(Option<usize>, Mode)| Mode {
            stride: axis.map_or(0, |axis| mode.stride * strides[axis]),
            ..mode
        };
        let offset = self.first.iter().zip(strides).map(|(index, stride)| index * stride).sum();
        let axes = self.modes.iter().map(|modes| coalesced(modes.iter().map(moved))).collect();
        Access { value, offset, axes }
    }
}

/// Cuts the first axis of their space into as many as it takes for each access to have one mode along
/// each, and at least into axes of `sizes`. Gives the new axes' sizes.
pub(super) fn refine(accesses: &mut [&mut Access], sizes: &[usize]) -> Option<Vec<usize>> {
    // A cut is the number of elements between neighbours along the axis before it.
    let mut cuts = dense_strides(sizes);
    for access in accesses.iter() {
        cuts.extend(dense_strides(&Vec::from_iter(access.axes[0].iter().map(|mode| mode.size))));
    }
    cuts.extend([1, sizes.iter().product()]);
    cuts.sort_unstable();
    cuts.dedup();
    let ratio = |pair: &[usize]| pair[1].is_multiple_of(pair[0]).then_some(pair[1] / pair[0]);
    let mut finest: Vec<usize> = cuts.windows(2).map(ratio).collect::<Option<_>>()?;
    for access in accesses {
        let mut modes = access.axes.remove(0);
        for &size in &finest {
            let Mode { size: rest, stride } = modes.pop()?;
            access.axes.insert(0, vec![Mode { size, stride }]);
            modes
                .extend((rest > size).then_some(Mode { size: rest / size, stride: stride * size }));
        }
    }
    finest.reverse();
    Some(finest)
}

#[test]
fn a_mode_is_cut_at_the_axes_of_its_value_unless_it_wraps_around_one() {
    let modes = |list: &[[usize; 2]]| {
        Vec::from_iter(list.iter().map(|&[size, stride]| Mode { size, stride }))
    };
    // Through the transpose of a 4x6 value.
    let turned = |offset, list: &[[usize; 2]]| {
        let access = Access { value: 0, offset, axes: vec![modes(list)] };
        access.coordinates(&[6, 4]).map(|it| it.within(1, &[1, 6])).map(|it| (it.offset, it.axes))
    };
    assert_eq!(turned(0, &[[24, 1]]), Some((0, vec![modes(&[[6, 1], [4, 6]])])));
    assert_eq!(turned(1, &[[5, 0], [12, 2]]), Some((6, vec![modes(&[[5, 0], [6, 1], [2, 12]])])));
    assert_eq!(
        [turned(0, &[[6, 1]]), turned(3, &[[2, 1]]), turned(0, &[[4, 6]])],
        [None, None, None]
    );
}
