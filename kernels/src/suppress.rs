//! Choosing by score: the largest values, and non-maximum suppression.

use std::collections::BinaryHeap;

use crate::{
    Cpu, Misfit, fits,
    simd::{dispatch_floats, vectorized},
    volume,
};

/// Boxes are compared in runs of this many, which has no branch within it.
const RUN: usize = 64;

/// The boxes that a group has kept: their four coordinates and their areas.
#[derive(Default)]
struct Kept([Vec<f32>; 5]);

impl Kept {
    #[inline(always)]
    fn overlaps(&self, [top, left, bottom, right, area]: [f32; 5], most: f32) -> bool {
        let (count, least) = (self.0[0].len(), |a: f32, b: f32| if a < b { a } else { b });
        for start in (0..count).step_by(RUN) {
            let len = RUN.min(count - start);
            let [tops, lefts, bottoms, rights, areas] =
                self.0.each_ref().map(|it| &it[start..start + len]);
            let mut found = false;
            for at in 0..len {
                let (height, width) = (
                    least(bottom, bottoms[at]) + least(-top, -tops[at]),
                    least(right, rights[at]) + least(-left, -lefts[at]),
                );
                let (both, sum) = (height * width, areas[at] + area);
                found |= (height > 0.0)
                    & (width > 0.0)
                    & (both > 0.0)
                    & (sum - both > 0.0)
                    & (both / (sum - both) > most);
            }
            if found {
                return true;
            }
        }
        false
    }
}

/// Greater for a greater score, and greatest for NaN. Of equal scores the first is the best. The low half is the position's complement.
fn rank(score: f32, at: usize) -> u64 {
    let bits = if score.is_nan() { i32::MAX as u32 } else { (score + 0.0).to_bits() };
    u64::from(if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }) << 32 | u64::from(!(at as u32))
}

/// For each row, the positions of its `count` largest values in descending order. Zeros follow if it has fewer.
pub fn largest([rows, len, count]: [usize; 3], values: &[f32]) -> Result<Vec<i32>, Misfit> {
    fits(
        len > 0
            && count > 0
            && values.len() == volume([rows, len])
            && volume([rows, count]) < 1 << 31,
        "input",
    )?;
    let (mut positions, mut ranks) = (vec![0; rows * count], Vec::with_capacity(len));
    for (row, own) in values.chunks(len).zip(positions.chunks_mut(count)) {
        ranks.clear();
        ranks.extend(row.iter().enumerate().map(|(at, &value)| !rank(value, at)));
        if count < len {
            ranks.select_nth_unstable(count);
            ranks.truncate(count);
        }
        ranks.sort_unstable();
        own.iter_mut().zip(&ranks).for_each(|(position, &rank)| *position = rank as i32);
    }
    Ok(positions)
}

impl Cpu {
    /// The positions of the boxes that are kept, of which each group has at most `most`. A score of minus infinity or NaN leaves a box out.
    pub fn suppress(
        &self,
        [groups, boxes]: [usize; 2],
        (scores, corners): (&[f32], &[f32]),
        overlap: f32,
        most: usize,
    ) -> Result<Vec<i32>, Misfit> {
        fits(
            boxes > 0
                && scores.len() == volume([groups, boxes])
                && corners.len() == volume([scores.len(), 4]),
            "input",
        )?;
        let (corners, mut positions) = (corners.as_chunks::<4>().0, Vec::new());
        for first in (0..scores.len()).step_by(boxes) {
            let key = |at: usize| rank(scores[at], at);
            let mut left = BinaryHeap::from_iter(
                (first..first + boxes).filter(|&at| scores[at] > f32::NEG_INFINITY).map(key),
            );
            let (mut kept, end) = (Kept::default(), positions.len().saturating_add(most));
            dispatch_floats!(self.level, |s| vectorized!(s, {
                while positions.len() < end
                    && let Some(best) = left.pop()
                {
                    let at = !(best as u32) as usize;
                    let [top, left, bottom, right] = corners[at];
                    let own = [top, left, bottom, right, (bottom - top) * (right - left)];
                    if own[4] > 0.0 && kept.overlaps(own, overlap) {
                        continue;
                    }
                    positions.push(at as i32);
                    if own[4] > 0.0 {
                        kept.0.iter_mut().zip(own).for_each(|(all, it)| all.push(it));
                    }
                }
            }));
        }
        Ok(positions)
    }
}
