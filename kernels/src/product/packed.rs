//! Tokens times matrices that were packed ahead of time. The tokens are read where they lie.

use std::ops::Range;

use super::{Affine, Branch};
use crate::{
    Cpu, Norm, Out,
    finish::Finish,
    matrix::Values,
    panel::{
        self, BAND, Panels, Product, Terms,
        narrow::{Lines, pair_up},
        part, rows_at,
    },
    scratch::{Scratch, Use},
    simd::{Simd, vectorized},
    volume,
};

/// The floats of input that are normalized or rounded at a time, which bounds the scratch memory.
const SLAB: usize = 1 << 20;

/// The sizes must have been checked.
pub(super) fn project<S: Simd>(
    s: S,
    cpu: &Cpu,
    (input, depth): (&[f32], usize),
    norm: Option<&Norm<'_>>,
    branches: &[Branch<'_>],
) {
    let stored = branches[0].affine.panels(s).stored;
    let (width, depth) = (depth, stored.count(depth));
    let terms = Terms::plain::<S>(depth);
    let slab = |input, first| Slab { input, first, depth, terms: &terms, branches };
    if norm.is_none() && stored != Lines::Paired {
        return slab(input, 0).run(s, cpu);
    }
    let (mut scratch, tokens) = (Scratch::take(Use::Job), SLAB.div_ceil(depth).max(BAND));
    for (index, input) in input.chunks(tokens * width).enumerate() {
        let prepared = scratch.slice(stored.count(input.len()));
        match norm {
            Some(norm) if stored != Lines::Paired => cpu.normalize_rows(norm, input, prepared),
            _ => round(s, cpu, (input, width), norm, prepared),
        }
        Slab { input: prepared, ..slab(&[], index * tokens) }.run(s, cpu);
    }
}

/// Makes pairs of rows of this width, after the norm.
fn round<S: Simd>(
    s: S,
    cpu: &Cpu,
    (input, width): (&[f32], usize),
    norm: Option<&Norm<'_>>,
    pairs: &mut [f32],
) {
    let chunk = 4096usize.next_multiple_of(width);
    cpu.pool.for_chunks(pairs, chunk / 2, 4 * input.len(), |index, pairs| {
        let rows = &input[index * chunk..][..2 * pairs.len()];
        let Some(norm) = norm else { return pair_up(s, rows, pairs) };
        let mut scratch = Scratch::take(Use::Task);
        let normalized = scratch.slice(rows.len());
        norm.apply(s, rows, normalized);
        pair_up(s, normalized, pairs);
    });
}

struct Slab<'a, 'b> {
    input: &'a [f32],
    /// The first token's place in the outputs.
    first: usize,
    depth: usize,
    terms: &'a Terms,
    branches: &'a [Branch<'b>],
}

impl Slab<'_, '_> {
    fn run<S: Simd>(&self, s: S, cpu: &Cpu) {
        let (tokens, panels) =
            (self.input.len() / self.depth, |it: &Branch<'_>| it.rows().div_ceil(S::PANEL));
        let rows: usize = self.branches.iter().map(Branch::rows).sum();
        let bands = tokens.div_ceil(panel::band(self.depth, rows * self.depth));
        let per_band: usize = self.branches.iter().map(panels).sum();
        cpu.pool.for_each(bands * per_band, volume([rows, self.input.len()]), |task| {
            let (tokens, mut index) = (part(tokens, bands, task / per_band), task % per_band);
            for branch in self.branches {
                if index < panels(branch) {
                    return self.task(s, branch, tokens, index);
                }
                index -= panels(branch);
            }
        });
    }

    fn task<S: Simd>(&self, s: S, branch: &Branch<'_>, tokens: Range<usize>, index: usize) {
        let (mut room, rows, input, terms) =
            ([[0; 2]; BAND], branch.rows(), self.input, self.terms);
        let places = rows_at(&mut room, tokens.clone(), [self.depth, rows]).len();
        let places = &mut room[..places];
        places.iter_mut().for_each(|place| place[1] += self.first * rows);
        let (weights, after) =
            (branch.affine.panels(s), branch.residual.filter(|_| branch.factor.is_none()));
        let finish =
            Finish { bias: branch.affine.bias, before: None, activation: branch.activation, after };
        let product = Product { input, terms, weights, out: &branch.out, column: 0, finish };
        // SAFETY: no other task has both these tokens and this panel of this branch.
        unsafe { product.run(s, places, index..index + 1) };
        let Some(factor) = &branch.factor else { return };

        let (start, columns, _) = weights.panel::<S>(index);
        let weights =
            Panels { values: &factor.panels(s).values[start..], columns: columns.len(), ..weights };
        let mut scratch = Scratch::take(Use::Task);
        let factors = scratch.slice::<f32>(places.len() * S::PANEL);
        places.iter_mut().enumerate().for_each(|(row, place)| place[1] = row * S::PANEL);
        let out = &Out::from(&mut *factors);
        // SAFETY: the scratch memory is this task's own.
        unsafe {
            Product { weights, out, finish: Finish::default(), ..product }.run(s, places, 0..1)
        };
        vectorized!(s, {
            for (token, factors) in tokens.zip(factors.chunks(S::PANEL)) {
                let start = (self.first + token) * rows + columns.start;
                // SAFETY: this task has just written that part.
                let out = unsafe { branch.out.part(start, columns.len()).assume_init_mut() };
                for at in (0..columns.len()).step_by(S::LANES) {
                    let by = factor.biased(s, s.read(&factors[at..]), columns.start + at);
                    let mut y = s.mul(s.read(&out[at..]), by);
                    if let Some(residual) = branch.residual {
                        y = s.add(y, s.read(&residual[start + at..]));
                    }
                    s.write(&mut out[at..], y);
                }
            }
        })
    }
}

impl<'a> Affine<'a> {
    fn panels<S: Simd>(&self, s: S) -> Panels<'a> {
        let (Values::Packed(values) | Values::PackedBF16(values)) = self.matrix.values else {
            unreachable!("all matrices of a call are of one kind")
        };
        let stored = Lines::new(s, matches!(self.matrix.values, Values::PackedBF16(_)));
        Panels {
            values,
            lines: stored.count(self.matrix.columns),
            columns: self.matrix.rows,
            stored,
        }
    }
}
