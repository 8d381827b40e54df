//! Dropping the boxes that overlap a better one, as detectors do.

use zmlc_runtime::{DType, Size, shape};

use crate::{Tensor, error::ensure, ir::Composite, trace::site::op, while_loop};

impl Tensor {
    /// The positions of the boxes that non-maximum suppression keeps, as i32, best first. How many they are follows the data.
    ///
    /// These are f32 `[groups, boxes]`: scores, of which minus infinity leaves a box out. `corners` are `[groups, boxes, 4]`: the least
    /// of two coordinates, then the greatest. A box is dropped if its intersection over union with a kept one of its group is above
    /// `overlap`, or if its group has `most` already. Positions count through all groups, and each group's come before the next one's.
    #[doc = super::example!(Tensor::new([[0.5f32, 0.9, 0.7]]).suppress(Tensor::new([[[0f32, 0., 2., 2.], [0., 0., 2., 3.], [4., 4., 5., 5.]]]), Tensor::new(0.5f32), 3) => "[1, 2]")]
    #[track_caller]
    pub fn suppress(self, corners: Tensor, overlap: Tensor, most: impl Into<Size>) -> Tensor {
        op("suppress", &[self, corners, overlap], || {
            let are_floats = [self, corners, overlap].iter().all(|it| it.dtype() == DType::F32);
            ensure!(
                are_floats && self.rank() == 2 && overlap.rank() == 0,
                "it takes f32: scores with two axes, corners, and one overlap"
            );
            let (scores, [groups, boxes]) = (self.unnamed(), [0, 1].map(|axis| self.size(axis)));
            let (corners, most) = (
                corners.unnamed().broadcast_to(&shape![groups, boxes, 4; f32]),
                most.into().maximum(0).minimum(boxes),
            );
            let (room, quota) = (groups * most, Tensor::from_size(most, DType::I32));
            if room == 0 {
                return Ok(Tensor::zeros(shape![0; i32]));
            }
            let side =
                |corners: Tensor, axis: isize| corners.at(-1, axis + 2) - corners.at(-1, axis);
            let (areas, places) = (side(corners, 0) * side(corners, 1), scores.positions(1)?);
            let is_left = |scores: Tensor| scores.gt(f32::NEG_INFINITY);
            let pick = |(step, scores, kept): (Tensor, Tensor, Tensor)| {
                let best = scores
                    .eq(scores.max(1).unsqueeze(1))
                    .select(places, i32::MAX)
                    .min(1)
                    .unsqueeze(1);
                let own = corners.take_along(1, best.unsqueeze(2));
                let shared = |axis: isize| {
                    (corners.at(-1, axis + 2).minimum(own.at(-1, axis + 2))
                        - corners.at(-1, axis).maximum(own.at(-1, axis)))
                    .maximum(0)
                };
                let (both, area) = (shared(0) * shared(1), side(own, 0) * side(own, 1));
                let either = areas + area - both;
                let overlaps = both.gt(0)
                    & areas.gt(0)
                    & area.gt(0)
                    & either.gt(0)
                    & (both / either).gt(overlap);
                let kept = kept.dynamic_update(
                    is_left(scores).any(1).unsqueeze(1).select(best, -1),
                    [(1, step)],
                );
                (step + 1, (overlaps | places.eq(best)).select(f32::NEG_INFINITY, scores), kept)
            };
            let start = (
                Tensor::new(0),
                is_left(scores).select(scores, f32::NEG_INFINITY),
                Tensor::full(shape![groups, most.maximum(1); i32], -1),
            );
            let (_, _, kept) = while_loop(
                start,
                |(step, scores, _)| step.lt(quota) & is_left(scores).any(..),
                pick,
            );
            let (is_kept, counted) =
                (kept.ge(0).flatten(), (kept + kept.positions(0)? * boxes).flatten());
            let listed = Tensor::listing(is_kept, counted, groups * most.maximum(1))?;
            Ok(listed
                .stands_for(Composite::Suppression, &[scores, corners, overlap, quota])?
                .listed(room))
        })
    }
}
