//! Attention that reads only the keys which some query can see.

mod few;
mod many;
mod narrow;
mod step;

use std::{mem::MaybeUninit, ops::Range};

pub use self::step::{Caches, Scoring, Sequences};
use self::{narrow::Narrowed, step::Ragged};
use crate::{
    Activation, AttentionLayout, Cpu, Floats, Misfit, Out,
    activation::activate,
    fits, reach,
    scratch::{Scratch, Use},
    simd::{Simd, dispatch_floats},
    volume,
};

/// Up to this many queries are taken one at a time.
const MOST_LONE_QUERIES: usize = 3;

/// Hides the keys after each query.
#[derive(Debug, Clone, Copy)]
pub struct Causal<'a> {
    /// The first query's position among the keys: one for all, or one for each item of the batch.
    pub starts: &'a [i32],
    /// How many keys a query sees, its own included.
    pub window: u32,
}

/// What else hides keys, with its strides along the batch, the heads, the queries and the keys.
#[derive(Debug, Clone, Copy)]
pub enum Mask<'a> {
    /// Zero where a key is hidden.
    Visible(&'a [u8], [usize; 4]),
    /// Added to the scores.
    Added(&'a [f32], [usize; 4]),
}

/// The operands of scaled dot-product attention. A query that sees no key gives zeros.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Attention<'a> {
    pub layout: AttentionLayout,
    pub queries: &'a [f32],
    pub keys: Floats<'a>,
    pub values: Floats<'a>,
    pub scale: f32,
    pub causal: Option<Causal<'a>>,
    pub mask: Option<Mask<'a>>,
    /// Whether its products may round their operands to bf16.
    pub may_narrow: bool,
}

impl Cpu {
    /// Fills `out` with the mix of values for each query.
    pub fn attend<'a>(
        &self,
        attention: &Attention<'_>,
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let out = out.into();
        attention.check(out.len())?;
        self.run(Job { attention, cap: None, sinks: &[], ragged: None, out: &out });
        Ok(())
    }

    fn run(&self, job: Job<'_>) {
        let AttentionLayout { queries: [batch, heads, _], widths, .. } = job.attention.layout;
        let (run, mut work) = (dispatch_floats!(self.level, |s| panel(s)), 0usize);
        let (mut lone, mut runs) = (Vec::new(), Vec::new());
        for item in 0..batch {
            let len = job.queries(item).len();
            if len <= MOST_LONE_QUERIES {
                lone.extend((0..len).map(|query| (item, query)));
                continue;
            }
            runs.extend((0..len).step_by(run).map(|first| (item, first..len.min(first + run))));
            let seen = job.visible(item, 0..len).len();
            work = work.saturating_add(volume([heads, len, seen, widths[0] + widths[1]]));
        }
        dispatch_floats!(self.level, |s| {
            few::attend(s, &self.pool, job, &lone);
            let mut scratch = Scratch::take(Use::Job);
            let narrowed = job
                .attention
                .may_narrow
                .then(|| Narrowed::new(s, &self.pool, job, &mut scratch))
                .flatten();
            self.pool.for_each(heads * runs.len(), work, |task| {
                let (item, queries) = runs[task % runs.len()].clone();
                many::attend(s, &job.head(item, task / runs.len()), narrowed, queries);
            });
        });
    }
}

fn panel<S: Simd>(_: S) -> usize {
    S::PANEL
}

impl Attention<'_> {
    fn check(&self, out: usize) -> Result<(), Misfit> {
        let AttentionLayout { queries, keys: [shared, span], widths, strides, .. } = self.layout;
        let ([batch, heads, len], keys) = (queries, [queries[0], shared, span]);
        fits(volume([batch, heads, len, span, widths[0], widths[1]]) > 0, "layout")?;
        fits(heads.is_multiple_of(shared), "layout")?;
        fits(reach(queries, strides[0], widths[0]) <= self.queries.len(), "queries")?;
        fits(reach(keys, strides[1], widths[0]) <= self.keys.len(), "keys")?;
        fits(reach(keys, strides[2], widths[1]) <= self.values.len(), "values")?;
        fits(self.causal.is_none_or(|causal| [1, batch].contains(&causal.starts.len())), "start")?;
        let covers = |strides, given| reach([batch, heads, len, span], strides, 1) <= given;
        let mask = self.mask.is_none_or(|mask| match mask {
            Mask::Visible(values, strides) => covers(strides, values.len()),
            Mask::Added(values, strides) => covers(strides, values.len()),
        });
        fits(mask, "mask")?;
        fits(out == volume([batch, heads, len, widths[1]]), "output")
    }

    /// The position among the keys of one query, and the window, if attention is causal.
    fn position(&self, batch: usize, query: usize) -> Option<(i64, i64)> {
        let Causal { starts, window } = self.causal?;
        Some((i64::from(starts[batch.min(starts.len() - 1)]) + query as i64, window.into()))
    }

    /// The keys that causality lets any of these queries see.
    fn visible(&self, batch: usize, queries: Range<usize>) -> Range<usize> {
        let span = self.layout.keys[1];
        let within = |key: i64| key.clamp(0, span as i64) as usize;
        self.position(batch, queries.start).map_or(0..span, |(first, window)| {
            within(first + 1 - window)..within(first + queries.len() as i64)
        })
    }
}

/// Attention whose sizes have been checked, and where it goes.
#[derive(Clone, Copy)]
struct Job<'a> {
    attention: &'a Attention<'a>,
    cap: Option<f32>,
    /// Empty, or one for each head.
    sinks: &'a [f32],
    /// Makes each item a sequence of its own length, whose keys lie in pages.
    ragged: Option<&'a Ragged<'a>>,
    out: &'a Out<'a>,
}

impl<'a> Job<'a> {
    /// An item's queries, among those that its strides lead to.
    fn queries(&self, item: usize) -> Range<usize> {
        self.ragged.map_or(0..self.attention.layout.queries[2], |ragged| ragged.tokens(item))
    }

    fn visible(&self, item: usize, queries: Range<usize>) -> Range<usize> {
        self.head(item, 0).visible(queries)
    }

    fn head(self, batch: usize, head: usize) -> Head<'a> {
        let Job { attention, cap, sinks, ragged, out } = self;
        Head { attention, cap, sinks, ragged, batch, head, first: self.queries(batch).start, out }
    }
}

/// One head of one item of the batch.
#[derive(Clone, Copy)]
struct Head<'a> {
    attention: &'a Attention<'a>,
    cap: Option<f32>,
    sinks: &'a [f32],
    ragged: Option<&'a Ragged<'a>>,
    batch: usize,
    head: usize,
    /// The start of [`Job::queries`].
    first: usize,
    out: &'a Out<'a>,
}

impl Head<'_> {
    /// Whether its queries see the later ones too.
    fn is_mutual(&self) -> bool {
        self.ragged.is_some_and(|it| it.is_mutual)
    }

    /// The keys that any of these queries may see.
    fn visible(&self, queries: Range<usize>) -> Range<usize> {
        let all = self.ragged.filter(|it| it.is_mutual).map(|it| it.tokens(self.batch).len());
        self.attention.visible(self.batch, queries.start..all.unwrap_or(queries.end))
    }

    /// The greatest score and the sum of the weights, before any key. Starting above minus infinity keeps hidden keys at 0 when all are hidden.
    fn start(&self) -> [f32; 2] {
        self.sinks
            .get(self.head)
            .filter(|&&sink| sink != f32::NEG_INFINITY)
            .map_or([f32::MIN, 0.0], |&sink| [sink, 1.0])
    }

    /// Where a position starts in the queries (0), or a cell in the keys (1) or the values (2), and the stride to the next.
    fn place(&self, operand: usize, position: usize) -> [usize; 2] {
        let AttentionLayout { queries, keys, strides, .. } = &self.attention.layout;
        let (head, position) = match operand {
            0 => (self.head, self.first + position),
            _ => (self.head / (queries[1] / keys[0]), position),
        };
        let strides = strides[operand];
        [self.batch * strides[0] + head * strides[1] + position * strides[2], strides[2]]
    }

    /// The cells of these keys, in runs of neighbours.
    fn cells(&self, mut keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let rest = Some(keys.clone()).filter(|keys| !keys.is_empty())?;
            let cells = self.ragged.map_or(rest.clone(), |it| it.first_cells(self.batch, rest));
            keys.start += cells.len();
            Some(cells)
        })
    }

    #[inline(always)]
    fn mask_offset(&self, strides: &[usize; 4], query: usize, key: usize) -> usize {
        self.batch * strides[0] + self.head * strides[1] + query * strides[2] + key * strides[3]
    }

    /// Applies any soft cap to whole vectors of scaled scores.
    #[inline(always)]
    fn bend<S: Simd>(&self, s: S, scores: &mut [f32]) {
        let Some(cap) = self.cap else { return };
        for vector in scores.chunks_exact_mut(S::LANES) {
            // tanh(u) is 2 sigmoid(2 u) - 1.
            let share = activate(s, Activation::Sigmoid, s.mul(s.read(vector), s.splat(2.0 / cap)));
            s.write(vector, s.fma(share, s.splat(2.0 * cap), s.splat(-cap)));
        }
    }

    /// A scaled score after the mask.
    #[inline(always)]
    fn masked(&self, mask: &Mask<'_>, query: usize, key: usize, score: f32) -> f32 {
        let at = |strides| self.mask_offset(strides, query, key);
        match mask {
            Mask::Visible(values, strides) if values[at(strides)] == 0 => f32::NEG_INFINITY,
            Mask::Visible(..) => score,
            Mask::Added(values, strides) => score + values[at(strides)],
        }
    }

    /// # Safety
    /// Only the task that has this query may ask, once.
    #[allow(clippy::mut_from_ref)]
    unsafe fn output(&self, query: usize) -> &mut [MaybeUninit<f32>] {
        let AttentionLayout { queries: [_, heads, len], widths, heads_inside, .. } =
            self.attention.layout;
        let (query, batch) =
            if self.ragged.is_some() { (self.first + query, 0) } else { (query, self.batch) };
        let row = if heads_inside { query * heads + self.head } else { self.head * len + query };
        // SAFETY: each query of each head has a row of its own.
        unsafe { self.out.part((batch * heads * len + row) * widths[1], widths[1]) }
    }
}
