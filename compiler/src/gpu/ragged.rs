//! Cutting groups of rows, whose lengths are known only at run time, into tiles that each lie within one.

use zmlc_runtime::DType;

use crate::{Tensor, nn::Step};

/// No `rows` in so many `groups` take more tiles of this `size`.
pub(super) fn most_tiles(rows: usize, groups: usize, size: usize) -> usize {
    rows.min((rows + groups * (size - 1)) / size)
}

/// Each is `i32[tiles]`. The tiles that are left over are empty, and come last.
pub(super) struct Tiles {
    pub first: Tensor,
    pub end: Tensor,
    pub group: Tensor,
}

impl Tiles {
    /// `ends` has the end of each group, and ascends.
    pub fn of(ends: Tensor, size: usize, count: usize) -> Tiles {
        let firsts = ends.pad(0, 1, -1, 0);
        let counts = (ends - firsts + (size - 1)) / size;
        let (totals, tile) = (counts.cumsum(0), Tensor::arange(count, DType::I32));
        let group = passed(tile, totals).minimum(ends.dim(0) - 1);
        let first = (firsts - (totals - counts) * size).take(0, group) + tile * size;
        Tiles { first, end: ends.take(0, group).minimum(first + size), group }
    }

    /// Those of a paged step, with so many rows for each token. Also gives what makes positions of each one's tokens.
    ///
    /// Padding has tiles too, and positions far below 0.
    pub fn of_step(step: &Step, [each, size]: [usize; 2]) -> (Tiles, Tensor) {
        let ([starts, counts], tokens) = (step.sequences(), step.positions().dim(0));
        let ends = counts.clamp(0, tokens).cumsum(0).minimum(tokens);
        let count = Tiles::most_of_step([tokens, counts.dim(0)], [each, size]);
        let tiles = Tiles::of(ends.pad(0, 0, 1, tokens) * each, size, count);
        let offsets =
            (starts - ends.pad(0, 1, -1, 0)).pad(0, 0, 1, -(1 << 29)).take(0, tiles.group);
        (Tiles { group: tiles.group.minimum(counts.dim(0) - 1), ..tiles }, offsets)
    }

    pub fn most_of_step([tokens, sequences]: [usize; 2], [each, size]: [usize; 2]) -> usize {
        most_tiles(tokens * each, sequences + 1, size).min(tokens * each.div_ceil(size))
    }

    /// As kernels take them, with one more word for each.
    pub fn table(&self, more: Tensor) -> Tensor {
        Tensor::stack([self.first, self.end, self.group, more], 1, "_")
    }
}

/// For each of `places`, how many `ends` it has reached.
pub(super) fn passed(places: Tensor, ends: Tensor) -> Tensor {
    places.unsqueeze(-1).ge(ends).convert(DType::I32).sum(-1)
}
