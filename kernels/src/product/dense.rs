//! Inner loops for float matrices, which stay row-major.
//!
//! With many tokens, the lanes of a vector are tokens and each weight is broadcast. So it is the
//! activations that get rearranged, once, and the weights are read as they lie.

use crate::{
    Floats,
    floats::{Element, typed},
    output::Slot,
    panel::part,
    reach,
    simd::{AHEAD, Simd, WIDEST, vectorized},
};

/// Rows that each have `depth` values.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, E> {
    pub values: &'a [E],
    pub count: usize,
    pub depth: usize,
    /// From one row to the next.
    pub stride: usize,
}

impl<E> Rows<'_, E> {
    /// While `count` rows are read side by side, a cache line of each at a time, as many lines are
    /// prefetched. These are the distances from one such step to the next, and between its lines.
    fn fetch_order(&self, count: usize) -> [usize; 2] {
        let line = 64 / size_of::<E>();
        if self.stride == self.depth { [count * line, line] } else { [line, self.stride] }
    }
}

/// How many values ahead to prefetch while `count` rows are read side by side.
fn lead<E>(count: usize, stride: usize) -> usize {
    (AHEAD / size_of::<E>()).next_multiple_of(count * stride.max(1))
}

/// Lays out tokens as `[vector of tokens, depth, lane]`, with zeros in the lanes left over.
pub(crate) fn pack<S: Simd>(s: S, tokens: Rows<'_, f32>, packed: &mut [f32]) {
    let Rows { values, count, depth, stride } = tokens;
    vectorized!(s, {
        for (first, out) in (0..count).step_by(S::LANES).zip(packed.chunks_mut(depth * S::LANES)) {
            let lanes = S::LANES.min(count - first);
            if lanes < S::LANES {
                out.fill(0.0);
            }
            s.transpose((&values[first * stride..], stride), (out, S::LANES), [lanes, depth]);
        }
    })
}

/// Fills `out[token * step + row]` with the dot product of each token of `x` with each row. A token's
/// sums are in the same order however many others there are.
pub(crate) fn dots<S: Simd, E: Element, T: Slot>(
    s: S,
    rows: Rows<'_, E>,
    x: &[f32],
    (out, step): (&mut [T], usize),
) {
    let (Rows { values, count, depth, stride }, tokens) =
        (rows, x.len().checked_div(rows.depth).unwrap_or(1));
    assert!(reach([count], [stride], depth) <= values.len() && x.len() == tokens * depth);
    if tokens == 1 {
        return vectorized!(s, {
            for first in (0..count).step_by(4) {
                // SAFETY: the sizes were checked.
                unsafe { four_dots::<S, E, T, 1>(s, (rows, first), x, (out, step), [0, 1]) };
            }
        });
    }
    let passes = tokens.div_ceil(if S::ROOMY { 4 } else { 2 });
    for first in (0..count).step_by(4) {
        for pass in 0..passes {
            let own = part(tokens, passes, pass);
            let (x, out) = (&x[own.start * depth..own.end * depth], &mut out[own.start * step..]);
            macro_rules! tile {
                ($tokens:literal) => {
                    // SAFETY: the sizes were checked.
                    vectorized!(s, unsafe {
                        four_dots::<S, E, T, $tokens>(
                            s,
                            (rows, first),
                            x,
                            (out, step),
                            [pass, passes],
                        )
                    })
                };
            }
            if S::ROOMY && own.len() > 2 { tile!(4) } else { tile!(2) }
        }
    }
}

/// Four rows from `first` times up to `N` tokens. The `passes` over these rows share the prefetching of later ones.
///
/// # Safety
/// `first` must be one of the rows, which must all lie in their slice, and `x` must be one or more whole tokens.
#[inline(always)]
unsafe fn four_dots<S: Simd, E: Element, T: Slot, const N: usize>(
    s: S,
    (rows, first): (Rows<'_, E>, usize),
    x: &[f32],
    (out, step): (&mut [T], usize),
    [pass, passes]: [usize; 2],
) {
    let (Rows { values, count, depth, stride }, line) = (rows, 64 / size_of::<E>());
    let tokens = if N == 1 { 1 } else { x.len() / depth };
    let (ahead, [along, across]) = (lead::<E>(4, stride), rows.fetch_order(4));
    let (mut starts, mut inputs, mut sums) = ([0; 4], [0; N], [[s.zero(); 4]; N]);
    for row in 0..4 {
        starts[row] = (first + row).min(count - 1) * stride;
    }
    for token in 0..N {
        inputs[token] = token.min(tokens - 1) * depth;
    }
    let (lines, fetched) = (depth / line, 4usize.div_ceil(passes));
    for whole in 0..lines {
        for at in 0..if N == 1 { 4 } else { fetched } {
            let at = if N == 1 { 4 * whole + at } else { (pass * lines + whole) * fetched + at };
            s.prefetch(
                values
                    .as_ptr()
                    .wrapping_add(first * stride + at / 4 * along + at % 4 * across + ahead),
            );
        }
        for vector in 0..line / S::LANES {
            let (at, mut weights) = (whole * line + vector * S::LANES, [s.zero(); 4]);
            // SAFETY: the vector ends within `depth`, which every token and every row has.
            unsafe {
                for row in 0..4 {
                    weights[row] = E::load(s, values.as_ptr().add(starts[row] + at));
                }
                for token in 0..N {
                    let x = s.load(x.as_ptr().add(inputs[token] + at));
                    for row in 0..4 {
                        sums[token][row] = s.fma(weights[row], x, sums[token][row]);
                    }
                }
            }
        }
    }
    for at in (lines * line..depth).step_by(S::LANES) {
        for row in 0..4 {
            let weights = s.read(&values[starts[row]..][at..depth]);
            for token in 0..N {
                sums[token][row] =
                    s.fma(weights, s.read(&x[inputs[token]..][at..depth]), sums[token][row]);
            }
        }
    }
    for token in 0..N {
        let (sums, out) = (
            s.sums(sums[token]).map(T::of),
            &mut out[token.min(tokens - 1) * step..][first..count],
        );
        match out.first_chunk_mut() {
            Some(four) => *four = sums,
            None => out.copy_from_slice(&sums[..out.len()]),
        }
    }
}

/// Tokens as [`pack`] leaves them, from some depth on.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'a> {
    pub values: &'a [f32],
    pub vectors: usize,
    /// From one vector of tokens to the next.
    pub stride: usize,
    /// Whether each of their values, and of the rows that they meet, is a pair of bf16.
    pub is_paired: bool,
}

/// Sums of products, with a lane for each token.
pub(crate) struct Sums<'a> {
    pub values: &'a mut [f32],
    /// From one row to the next, and from one vector of tokens to the next.
    pub strides: [usize; 2],
    /// Whether to add to what is there.
    pub resume: bool,
}

/// Every row times every token. `sums` needs room for a multiple of 8 rows.
pub(crate) fn multiply<S: Simd>(s: S, rows: Rows<'_, f32>, x: Packed<'_>, sums: Sums<'_>) {
    assert!(reach([rows.count, rows.depth], [rows.stride, 1], 1) <= rows.values.len());
    assert!(reach([x.vectors], [x.stride], rows.depth * S::LANES) <= x.values.len());
    let room = reach([rows.count.next_multiple_of(8), x.vectors], sums.strides, S::LANES);
    assert!(room <= sums.values.len() && (!x.is_paired || s.multiplies_pairs()));
    let mut product = Product { rows, x, sums };
    let (mut row, end) = (0, rows.count.next_multiple_of(8));
    while row < rows.count {
        // With 16 registers, sixes and fours make up each multiple of 8.
        let height = if S::ROOMY {
            8
        } else if matches!(end - row, 4 | 8) {
            4
        } else {
            6
        };
        let mut vector = 0;
        while vector < x.vectors {
            // One vector alone cannot keep the multipliers busy, so four go as two and two.
            let left = x.vectors - vector;
            let width = left.min(if S::ROOMY && left != 4 { 3 } else { 2 });
            macro_rules! tile {
                ($rows:literal, $vectors:literal) => {
                    match S::PAIRS && x.is_paired {
                        true => tile!($rows, $vectors, true),
                        false => tile!($rows, $vectors, false),
                    }
                };
                ($rows:literal, $vectors:literal, $paired:literal) => {
                    // SAFETY: the tile ends within `end` and within the vectors, and all sizes were checked above.
                    vectorized!(s, unsafe { product.tile::<S, $rows, $vectors, $paired>(s, row, vector) })
                };
            }
            match (S::ROOMY, height, width) {
                (true, _, 3) => tile!(8, 3),
                (true, _, 2) => tile!(8, 2),
                (true, _, _) => tile!(8, 1),
                (false, 6, 2) => tile!(6, 2),
                (false, 6, _) => tile!(6, 1),
                (false, _, 2) => tile!(4, 2),
                (false, _, _) => tile!(4, 1),
            }
            vector += width;
        }
        row += height;
    }
}

struct Product<'a> {
    rows: Rows<'a, f32>,
    x: Packed<'a>,
    sums: Sums<'a>,
}

impl Product<'_> {
    /// `R` rows by `V` vectors, held in registers. Past the last row, that row is repeated.
    ///
    /// # Safety
    /// The sizes must be as [`multiply`] checks them, and the tile must lie within them.
    #[inline(always)]
    unsafe fn tile<S: Simd, const R: usize, const V: usize, const PAIRED: bool>(
        &mut self,
        s: S,
        row: usize,
        vector: usize,
    ) {
        let Product { rows, x, sums: Sums { ref mut values, strides, resume } } = *self;
        // SAFETY: the caller's promise keeps every address within its slice.
        unsafe {
            let out = values.as_mut_ptr().add(row * strides[0] + vector * strides[1]);
            let tokens = x.values.as_ptr().add(vector * x.stride);
            let (mut weights, mut sums) = ([rows.values.as_ptr(); R], [[s.zero(); V]; R]);
            for r in 0..R {
                weights[r] = weights[r].add((row + r).min(rows.count - 1) * rows.stride);
                if resume {
                    for v in 0..V {
                        sums[r][v] = s.load(out.add(r * strides[0] + v * strides[1]));
                    }
                }
            }
            let [along, across] = rows.fetch_order(R);
            // Runs of 16 are a cache line of each row. The next tile's lines are fetched meanwhile.
            for run in (0..rows.depth).step_by(16) {
                if vector == 0 {
                    for r in 0..R {
                        s.prefetch(
                            weights[0]
                                .wrapping_add(R * rows.stride + run / 16 * along + r * across),
                        );
                    }
                }
                for k in run..rows.depth.min(run + 16) {
                    let mut xs = [s.zero(); V];
                    for v in 0..V {
                        let from = tokens.add(v * x.stride + k * S::LANES);
                        xs[v] = s.load(from);
                        // The tokens come from the second-level cache, a whole line for each load.
                        if S::LANES == WIDEST && V > 1 {
                            s.prefetch(from.wrapping_add(8 * S::LANES));
                        }
                    }
                    for r in 0..R {
                        let weight = s.splat(*weights[r].add(k));
                        for v in 0..V {
                            sums[r][v] = match PAIRED {
                                true => s.fma_pairs(weight, xs[v], sums[r][v]),
                                false => s.fma(weight, xs[v], sums[r][v]),
                            };
                        }
                    }
                }
            }
            for r in 0..R {
                for v in 0..V {
                    s.store(out.add(r * strides[0] + v * strides[1]), sums[r][v]);
                }
            }
        }
    }
}

/// `count` rows of `floats` from `start`, as f32: where they lie, or else widened into `spare`.
pub(crate) fn widened<'a, S: Simd>(
    s: S,
    floats: Floats<'a>,
    [start, stride]: [usize; 2],
    [count, depth]: [usize; 2],
    spare: &'a mut [f32],
) -> Rows<'a, f32> {
    if let Floats::F32(values) = floats {
        return Rows { values: &values[start..], count, depth, stride };
    }
    widen(s, floats, [start, stride], [count, depth], spare);
    Rows { values: spare, count, depth, stride: depth }
}

/// Copies `count` rows of `floats` from `start` to the start of `spare`.
pub(crate) fn widen<S: Simd>(
    s: S,
    floats: Floats<'_>,
    [start, stride]: [usize; 2],
    [count, depth]: [usize; 2],
    spare: &mut [f32],
) {
    vectorized!(s, {
        for (row, out) in spare[..count * depth].chunks_exact_mut(depth).enumerate() {
            let first = start + row * stride;
            for at in (0..depth).step_by(32) {
                typed!(floats, |all| s
                    .prefetch(all.as_ptr().wrapping_add(first + count * stride + at)));
            }
            floats.widen(s, first, out);
        }
    });
}
