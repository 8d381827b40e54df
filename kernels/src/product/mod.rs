//! Matrix products, with the norm before them and the elementwise work after them.
//!
//! The input is prepared once. Each task then computes one tile of one output in its own scratch
//! memory, and finishes it there while it is still in the cache.

pub(crate) mod dense;
mod interleaved;
mod packed;

use std::ops::Range;

use self::dense::{Packed, Rows, Sums};
use crate::{
    Activation, Cpu, Encoding, Floats, Matrix, Misfit, Norm, Out,
    activation::activate,
    fits,
    floats::typed,
    matrix::{GROUP, RUN, Values, group_size},
    output::Slot,
    panel::narrow::pair_up,
    pool::Pool,
    prefetch,
    scratch::{Scratch, Use},
    simd::{Integers, Rounded, Simd, WIDEST, dispatch, dispatch_floats, vectorized},
    volume,
};

/// The tokens that are prepared at a time, which bounds the scratch memory.
const SLAB: usize = 256;
/// The tokens in one task.
const TILE: usize = 128;
/// How many tokens ahead a task prefetches its output, whose short runs the processor does not foresee.
const LEAD: usize = 4;
/// Up to this many tokens are multiplied by float matrices as a lone one is. So a decoder's logits
/// for a token do not depend on its batch, or on the drafts that are checked with it.
const MOST_STEP_TOKENS: usize = 16;
/// Up to this many tokens gain nothing by being rounded to bf16.
const MOST_UNPAIRED_TOKENS: usize = 4;
/// The packed activations that one pass over a tile's rows uses, in floats. They stay in the second-level cache.
const PASS: usize = 48 * 1024;

/// A matrix, and what is added to its product.
#[derive(Debug, Clone, Copy)]
pub struct Affine<'a> {
    /// One row for each output.
    pub matrix: Matrix<'a>,
    /// One value for each output.
    pub bias: Option<Floats<'a>>,
}

/// One output of [`Cpu::project`]: `activation(affine(x)) * factor(x) + residual`.
pub struct Branch<'a> {
    /// The product.
    pub affine: Affine<'a>,
    /// Applied to it.
    pub activation: Option<Activation>,
    /// A second product of the same input, as in a gated MLP.
    pub factor: Option<Affine<'a>>,
    /// Added last. It has the output's size.
    pub residual: Option<&'a [f32]>,
    out: Out<'a>,
}

impl<'a> Branch<'a> {
    /// A plain product that fills `out`, with a row for each token.
    #[inline(always)]
    pub fn new(affine: Affine<'a>, out: impl Into<Out<'a>>) -> Branch<'a> {
        Branch { affine, activation: None, factor: None, residual: None, out: out.into() }
    }

    /// Its output, whose [`values`](Out::values) can be read once [`Cpu::project`] has succeeded.
    #[inline(always)]
    pub fn into_output(self) -> Out<'a> {
        self.out
    }

    /// Whether the product is the output.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        let finished = self.affine.bias.is_some() || self.activation.is_some();
        !finished && self.factor.is_none() && self.residual.is_none()
    }

    fn rows(&self) -> usize {
        self.affine.matrix.rows
    }
}

impl Cpu {
    /// Multiplies each row of `input`, after `norm`, by the matrices of every branch. These must be
    /// all floats, all packed or all quantized. For quantized ones, each 32 inputs are rounded to 8 bits first.
    #[inline]
    pub fn project(
        &self,
        input: &[f32],
        norm: Option<&Norm<'_>>,
        branches: &mut [Branch<'_>],
    ) -> Result<(), Misfit> {
        // Dividing a small product into tasks would take about as long as computing it.
        if let ([branch], None) = (&mut *branches, norm)
            && let Matrix { rows, columns, values: Values::Interleaved { bytes, encoding }, .. } =
                branch.affine.matrix
            && !interleaved::needs_sums(encoding)
            && (input.len(), branch.out.len()) == (columns, rows)
            && columns <= interleaved::SMALL
            && rows.is_multiple_of(GROUP)
            && branch.is_plain()
            && !self.pool.shares(rows * columns)
        {
            // SAFETY: the branch is borrowed mutably, so nothing else has a part of its output.
            let out = unsafe { branch.out.part(0, rows) };
            dispatch!(self.level, |s| interleaved::small(
                s,
                (bytes, encoding == Encoding::Q8),
                input,
                out
            ));
            branch.out.filled = true;
            return Ok(());
        }
        self.project_in_tasks(input, norm, branches)?;
        branches.iter_mut().for_each(|branch| branch.out.filled = true);
        Ok(())
    }

    fn project_in_tasks(
        &self,
        input: &[f32],
        norm: Option<&Norm<'_>>,
        branches: &mut [Branch<'_>],
    ) -> Result<(), Misfit> {
        let first = branches.first().ok_or(Misfit("matrix"))?.affine.matrix;
        let (depth, tokens, mut rows) = (first.columns, input.len() / first.columns, 0);
        let (mut sums, mut pairs) = (first.interleaved().map(|_| false), true);
        fits(tokens * depth == input.len(), "input")?;
        norm.map_or(Ok(()), |norm| norm.check(depth))?;
        for branch in &*branches {
            for Affine { matrix, bias } in std::iter::once(&branch.affine).chain(&branch.factor) {
                fits(matrix.is_like(&first) && matrix.rows == branch.rows(), "matrix")?;
                fits(bias.is_none_or(|bias| bias.len() == matrix.rows), "bias")?;
                rows += matrix.rows;
                pairs &= matrix.pairs.is_some();
                sums = sums.max(matrix.interleaved().map(interleaved::needs_sums));
            }
            let len = volume([tokens, branch.rows()]);
            fits(branch.out.len() == len, "output")?;
            fits(branch.residual.is_none_or(|residual| residual.len() == len), "residual")?;
        }
        if let Values::Packed(_) | Values::PackedBF16(_) = first.values {
            dispatch_floats!(self.level, |s| packed::project(
                s,
                self,
                (input, depth),
                norm,
                branches
            ));
            return Ok(());
        }
        let (mut scratch, mut done) = (Scratch::take(Use::Job), 0);
        while done < tokens {
            let count = SLAB.min(tokens - done);
            let input = Input {
                values: &input[done * depth..][..count * depth],
                norm,
                count,
                depth,
                pairs,
            };
            dispatch!(self.level, |s| {
                let prepared = input.prepare(s, &self.pool, sums, tokens, &mut scratch);
                Slab { prepared, first: done, count, branches }.run(
                    s,
                    &self.pool,
                    volume([rows, depth, count]),
                );
            });
            done += count;
        }
        Ok(())
    }
}

struct Input<'a> {
    values: &'a [f32],
    norm: Option<&'a Norm<'a>>,
    count: usize,
    depth: usize,
    /// Whether it may be rounded to bf16.
    pairs: bool,
}

/// Tokens in the form that the inner loops want.
#[derive(Clone, Copy)]
enum Prepared<'a> {
    Plain(&'a [f32]),
    Packed(&'a [f32]),
    /// Likewise, with two bf16 in the place of each float.
    Paired(&'a [f32]),
    Rounded(&'a [Rounded]),
}

impl<'a> Input<'a> {
    /// `total` counts the tokens of all slabs, so that every token takes the same path. `sums` is
    /// `None` for float matrices, and else says whether rounded tokens need their sums.
    #[inline(always)]
    fn prepare<S: Integers>(
        &self,
        s: S,
        pool: &Pool,
        sums: Option<bool>,
        total: usize,
        scratch: &'a mut Scratch,
    ) -> Prepared<'a> {
        let &Input { values, norm, count, depth, pairs } = self;
        let (work, pairs) = (8 * values.len(), pairs && s.multiplies_pairs());
        if let Some(sums) = sums {
            let out = scratch.slice::<Rounded>(values.len() / RUN);
            pool.for_chunks(out, WIDEST * depth / RUN, work, |index, out| {
                self.with_run(s, index, |run| {
                    vectorized!(s, {
                        interleaved::round(s, run, out);
                        for rounded in out.iter_mut().filter(|_| sums) {
                            rounded.sum_up::<S>();
                        }
                    })
                });
            });
            Prepared::Rounded(out)
        } else if total > if pairs { MOST_UNPAIRED_TOKENS } else { MOST_STEP_TOKENS } {
            let depth = if pairs { depth / 2 } else { depth };
            let out = scratch.slice(count.next_multiple_of(S::LANES) * depth);
            pool.for_chunks(out, WIDEST * depth, work, |index, out| {
                self.with_run(s, index, |run| {
                    let mut scratch = Scratch::take(Use::Panel);
                    let mut values = run;
                    if pairs {
                        let rounded = scratch.slice(values.len() / 2);
                        pair_up(s.floats(), values, rounded);
                        values = rounded;
                    }
                    let count = values.len() / depth;
                    dense::pack(s.floats(), Rows { values, count, depth, stride: depth }, out);
                });
            });
            if pairs { Prepared::Paired(out) } else { Prepared::Packed(out) }
        } else if let Some(norm) = norm {
            let out = scratch.slice(values.len());
            norm.apply(s.floats(), values, out);
            Prepared::Plain(out)
        } else {
            Prepared::Plain(values)
        }
    }

    /// Gives `consume` the run of [`WIDEST`] tokens with this index, normalized.
    #[inline(always)]
    fn with_run<S: Simd>(&self, s: S, index: usize, consume: impl FnOnce(&[f32])) {
        let run = &self.values[index * WIDEST * self.depth..];
        let run = &run[..run.len().min(WIDEST * self.depth)];
        let Some(norm) = self.norm else { return consume(run) };
        let mut scratch = Scratch::take(Use::Task);
        let normalized = scratch.slice(run.len());
        norm.apply(s.floats(), run, normalized);
        consume(normalized);
    }
}

/// The products of up to [`SLAB`] tokens.
struct Slab<'a, 'b> {
    prepared: Prepared<'a>,
    /// The first token's place in the outputs.
    first: usize,
    count: usize,
    branches: &'a [Branch<'b>],
}

impl Slab<'_, '_> {
    #[inline(always)]
    fn run<S: Integers>(&self, s: S, pool: &Pool, work: usize) {
        // Short tasks let threads finish together; long ones cost less to start.
        let height: usize = match self.count {
            64.. => 64,
            _ if pool.shares(work) => 32,
            _ => 128,
        };
        let bands = |branch: &Branch<'_>| (branch.rows() + height - 1) >> height.ilog2();
        let per_tile: usize = self.branches.iter().map(bands).sum();
        pool.for_each(per_tile * self.count.div_ceil(TILE), work, |mut task| {
            let mut token = 0;
            while task >= per_tile {
                (task, token) = (task - per_tile, token + TILE);
            }
            for branch in self.branches {
                if task < bands(branch) {
                    let rows = task * height..branch.rows().min((task + 1) * height);
                    return self.task(s, branch, rows, token..self.count.min(token + TILE));
                }
                task -= bands(branch);
            }
        });
    }

    #[inline(always)]
    fn task<S: Integers>(
        &self,
        s: S,
        branch: &Branch<'_>,
        rows: Range<usize>,
        tokens: Range<usize>,
    ) {
        let stride = rows.len().next_multiple_of(GROUP);
        if tokens.len() == 1
            && stride == rows.len()
            && branch.is_plain()
            && !matches!(self.prepared, Prepared::Packed(_) | Prepared::Paired(_))
        {
            // SAFETY: no other task has both these rows and this token of this branch.
            let out = unsafe {
                branch.out.part((self.first + tokens.start) * branch.rows() + rows.start, stride)
            };
            return self.multiply(
                s,
                &branch.affine.matrix,
                [&rows, &tokens],
                (out, stride),
                &mut [],
            );
        }
        let spare = match self.prepared {
            Prepared::Packed(_) | Prepared::Paired(_) => stride * TILE + 16 * MAX_DEPTH,
            _ => 0,
        };
        let mut scratch = Scratch::take(Use::Task);
        let (tile, rest) =
            scratch.slice(2 * tokens.len() * stride + spare).split_at_mut(tokens.len() * stride);
        let (factors, spare) = rest.split_at_mut(tile.len());
        self.multiply(s, &branch.affine.matrix, [&rows, &tokens], (tile, stride), spare);
        if let Some(factor) = &branch.factor {
            self.multiply(s, &factor.matrix, [&rows, &tokens], (factors, stride), spare);
        }
        vectorized!(s, {
            for (index, token) in tokens.clone().enumerate() {
                let start = (self.first + token) * branch.rows() + rows.start;
                // SAFETY: no other task has both these rows and this token of this branch.
                let out = unsafe { branch.out.part(start, rows.len()) };
                if token + LEAD < tokens.end {
                    for at in (LEAD * branch.rows()..).step_by(16).take(rows.len().div_ceil(16)) {
                        s.prefetch(out.as_ptr().wrapping_add(at));
                        if let Some(residual) = branch.residual {
                            s.prefetch(residual.as_ptr().wrapping_add(start + at));
                        }
                    }
                }
                for at in (0..rows.len()).step_by(S::LANES) {
                    let (here, row) = (index * stride + at, rows.start + at);
                    let mut y = branch.affine.biased(s, s.read(&tile[here..]), row);
                    if let Some(activation) = branch.activation {
                        y = activate(s, activation, y);
                    }
                    if let Some(factor) = &branch.factor {
                        y = s.mul(y, factor.biased(s, s.read(&factors[here..]), row));
                    }
                    if let Some(residual) = branch.residual {
                        y = s.add(y, s.read(&residual[start + at..]));
                    }
                    s.write(&mut out[at..], y);
                }
            }
        });
    }

    /// Fills `tile[token * stride + row]`, counting both from the start of their ranges.
    #[inline(never)]
    fn multiply<S: Integers, T: Slot>(
        &self,
        s: S,
        matrix: &Matrix<'_>,
        [rows, tokens]: [&Range<usize>; 2],
        (tile, stride): (&mut [T], usize),
        spare: &mut [f32],
    ) {
        let depth = matrix.columns;
        match (matrix.values, self.prepared) {
            (Values::Interleaved { bytes, encoding }, Prepared::Rounded(x)) => {
                let (runs, size) = (depth / RUN, group_size(encoding, depth));
                let weights = &bytes[rows.start / GROUP * size..rows.end.div_ceil(GROUP) * size];
                prefetch::note(weights);
                let x = &x[tokens.start * runs..tokens.end * runs];
                // SAFETY: products are numbers.
                let out = (unsafe { T::erased(tile) }, stride);
                interleaved::multiply(s, encoding, interleaved::Operands { weights, x, runs }, out);
            }
            (Values::Dense(floats), Prepared::Plain(x)) => typed!(floats, |values| {
                let values = &values[rows.start * depth..rows.end * depth];
                prefetch::note(values);
                let rows = Rows { values, count: rows.len(), depth, stride: depth };
                dense::dots(
                    s.floats(),
                    rows,
                    &x[tokens.start * depth..tokens.end * depth],
                    (tile, stride),
                );
            }),
            (Values::Dense(floats), Prepared::Packed(x) | Prepared::Paired(x)) => {
                let pairs = matrix.pairs.filter(|_| matches!(self.prepared, Prepared::Paired(_)));
                let (floats, depth) =
                    pairs.map_or((floats, depth), |it| (Floats::F32(it), depth / 2));
                let x = (&x[tokens.start * depth..], tokens.len(), pairs.is_some());
                packed_product(s.floats(), (floats, depth, rows), x, (tile, stride), spare);
            }
            _ => unreachable!("the input was prepared for this kind of matrix"),
        }
    }
}

/// Some rows of a float matrix times packed tokens, in passes over the columns that fit the caches.
fn packed_product<S: Simd, T: Slot>(
    s: S,
    (floats, depth, rows): (Floats<'_>, usize, &Range<usize>),
    (x, tokens, is_paired): (&[f32], usize, bool),
    (tile, stride): (&mut [T], usize),
    spare: &mut [f32],
) {
    let (sums, spare) = spare.split_at_mut(stride * TILE);
    let (vectors, lanes) = (tokens.div_ceil(S::LANES), S::LANES);
    let width = vectors * lanes;
    let widens = !matches!(floats, Floats::F32(_));
    let passes = depth.div_ceil((PASS / width).min(if widens { MAX_DEPTH } else { depth }));
    let reach = depth.div_ceil(passes).next_multiple_of(16);
    for from in (0..depth).step_by(reach) {
        let values = &x[from * lanes..];
        let x = Packed { values, vectors, stride: depth * lanes, is_paired };
        let panel = if S::ROOMY { 8 } else { 16 };
        for row in (0..rows.len()).step_by(panel) {
            let place = [(rows.start + row) * depth + from, depth];
            let sizes = [panel.min(rows.len() - row), reach.min(depth - from)];
            let values = &mut sums[row * width..];
            let sums = Sums { values, strides: [width, lanes], resume: from > 0 };
            dense::multiply(s, dense::widened(s, floats, place, sizes, spare), x, sums);
        }
    }
    let sizes = [rows.len().next_multiple_of(8), tokens];
    vectorized!(s, s.transpose((sums, width), (tile, stride), sizes));
}

/// The most columns that are widened to f32 at a time, so that a panel of them stays close to the core.
const MAX_DEPTH: usize = 768;

impl Affine<'_> {
    #[inline(always)]
    fn biased<S: Simd>(&self, s: S, product: S::F, row: usize) -> S::F {
        if let Some(bias) = self.bias { s.add(product, bias.read(s, row)) } else { product }
    }
}
