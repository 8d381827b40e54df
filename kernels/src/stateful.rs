//! A decoder's layers that carry a state from each token to the next. A task has its part of every slot, and takes the sequences in order,
//! since one may go on from the state that the one before it wrote.

use std::ops::Range;

use zmlc_kernel_abi::{DELTA_EPS, Stateful, StatefulCall};

use crate::{
    Activation, Cpu, Misfit, Out,
    activation::activate,
    fits,
    scratch::{Scratch, Use},
    simd::{Simd, dispatch_floats, vectorized},
    volume,
};

/// The features in one task of a convolution.
const FEATURES: usize = 512;
/// The vectors of a state's row that the delta rule has in registers.
const VECTORS: usize = 4;

/// Where the sequences of a [`StatefulCall`] stand.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Slots<'a> {
    pub starts: &'a [i32],
    pub counts: &'a [i32],
    /// For each, the slot to read and the one to write.
    pub slots: &'a [i32],
}

/// One that has some tokens, and whose slots exist.
struct Sequence {
    tokens: Range<usize>,
    /// Where its state so far starts, unless that is zeros, and where the next does.
    from: Option<usize>,
    to: usize,
}

impl Slots<'_> {
    /// For so many tokens, and `len` floats of states that each have `size`.
    fn checked(self, tokens: usize, [len, size]: [usize; 2]) -> Result<Vec<Sequence>, Misfit> {
        fits(
            self.counts.len() == self.starts.len() && self.slots.len() == 2 * self.starts.len(),
            "list of counts",
        )?;
        let (mut all, mut first, number) =
            (Vec::new(), 0, |it: i32| usize::try_from(it).unwrap_or(usize::MAX));
        for ((&start, &count), slots) in self
            .starts
            .iter()
            .zip(self.counts)
            .zip(self.slots.as_chunks::<2>().0)
            .filter(|it| *it.0.1 != 0)
        {
            fits(number(count) <= tokens - first, "list of counts")?;
            fits(slots.iter().all(|&it| number(it) < len / size), "table of slots")?;
            let [from, to] = slots.map(|it| number(it) * size);
            all.push(Sequence {
                tokens: first..first + number(count),
                from: (start != 0).then_some(from),
                to,
            });
            first += number(count);
        }
        Ok(all)
    }
}

impl Cpu {
    /// Fills `out` with a row for each token, and writes each sequence's last state.
    pub fn carry<'a>(
        &self,
        StatefulCall { tokens, layer }: StatefulCall,
        (operands, slots): (&[&[f32]], Slots<'_>),
        states: &mut [f32],
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (lens, size, width) = match layer {
            Stateful::Conv { width, taps, .. } => (
                vec![volume([tokens, width]), volume([taps.saturating_add(1), width])],
                volume([taps.saturating_sub(1), width]),
                width,
            ),
            Stateful::Delta { heads, widths, .. } => {
                fits(widths[0] > 0 && heads[0] > 0 && heads[1].is_multiple_of(heads[0]), "layout")?;
                let (width, each) = (volume([heads[1], widths[1]]), volume([tokens, heads[1]]));
                (
                    vec![
                        volume([tokens, volume([2, heads[0], widths[0]]).saturating_add(width)]),
                        each,
                        each,
                    ],
                    volume([width, widths[0]]),
                    width,
                )
            }
        };
        let out = &out.into();
        fits(size > 0 && operands.iter().map(|it| it.len()).eq(lens), "input")?;
        fits(out.len() == volume([tokens, width]), "output")?;
        let sequences = &slots.checked(tokens, [states.len(), size])?[..];
        let real = sequences.last().map_or(0, |it| it.tokens.end);
        // SAFETY: no task has started, and none has the padding.
        unsafe { out.part(real * width, (tokens - real) * width) }
            .fill(std::mem::MaybeUninit::new(0.0));
        let job = Job { operands, sequences, states: &Out::from(states), out };
        dispatch_floats!(self.level, |s| match layer {
            Stateful::Conv { width, taps, silu } =>
                self.pool.for_each(width.div_ceil(FEATURES), 8 * real * size, |task| {
                    let features = task * FEATURES..width.min((task + 1) * FEATURES);
                    // SAFETY: no other task has these features, and the sizes were checked.
                    vectorized!(s, unsafe { job.convolve(s, [width, taps], silu, features) })
                }),
            Stateful::Delta { heads, widths, tiled } =>
                self.pool.for_each(heads[1], 8 * real * size, |head| {
                    let key_head =
                        if tiled { head % heads[0] } else { head / (heads[1] / heads[0]) };
                    // SAFETY: likewise for this head.
                    vectorized!(s, unsafe { job.delta(s, [heads, widths], [key_head, head]) })
                }),
        });
        Ok(())
    }
}

#[derive(Clone, Copy)]
struct Job<'a> {
    operands: &'a [&'a [f32]],
    sequences: &'a [Sequence],
    /// They are all initialized.
    states: &'a Out<'a>,
    out: &'a Out<'a>,
}

impl Job<'_> {
    /// # Safety
    /// The sizes must be those that were checked, and nothing else may use these features of the states and the output.
    #[inline(always)]
    unsafe fn convolve<S: Simd>(
        self,
        s: S,
        [width, taps]: [usize; 2],
        silu: bool,
        features: Range<usize>,
    ) {
        static ZEROS: [f32; FEATURES] = [0.0; FEATURES];
        let (weights, len, kept) =
            (self.operands[1][features.start..].as_ptr(), features.len(), taps - 1);
        // SAFETY: the caller's promise.
        unsafe {
            let states = self.states.start().add(features.start);
            for Sequence { tokens, from, to } in self.sequences {
                // The state's rows, and then the tokens.
                let row = |at: usize| match (at.checked_sub(kept), from) {
                    (Some(own), _) => {
                        self.operands[0].as_ptr().add((tokens.start + own) * width + features.start)
                    }
                    (None, Some(from)) => states.add(from + at * width).cast_const(),
                    (None, None) => ZEROS.as_ptr(),
                };
                for (index, token) in tokens.clone().enumerate() {
                    let out = self.out.start().add(token * width + features.start);
                    for at in (0..len).step_by(S::LANES) {
                        let mut sum = s.load_some(weights.add(taps * width + at), len - at);
                        for tap in 0..taps {
                            sum = s.fma(
                                s.load_some(row(index + tap).add(at), len - at),
                                s.load_some(weights.add(tap * width + at), len - at),
                                sum,
                            );
                        }
                        s.store_some(
                            out.add(at),
                            len - at,
                            if silu { activate(s, Activation::Silu, sum) } else { sum },
                        );
                    }
                }
                for at in 0..kept {
                    states.add(to + at * width).copy_from(row(tokens.len() + at), len);
                }
            }
        }
    }

    /// # Safety
    /// Likewise for this head of the values.
    #[inline(always)]
    unsafe fn delta<S: Simd>(
        self,
        s: S,
        [heads, [depth, width]]: [[usize; 2]; 2],
        [key_head, head]: [usize; 2],
    ) {
        let (keys, mut scratch) = (heads[0] * depth, Scratch::take(Use::Task));
        let [query, key, zeros] = scratch.floats([depth, depth, width]);
        zeros.fill(0.0);
        for Sequence { tokens, from, to } in self.sequences {
            // SAFETY: the caller's promise.
            unsafe {
                let own = self.states.start().add(head * depth * width);
                let (mut old, new) = (
                    from.map_or((zeros.as_ptr(), 0), |at| (own.add(at).cast_const(), width)),
                    own.add(*to),
                );
                for token in tokens.clone() {
                    let row = &self.operands[0][token * (2 * keys + heads[1] * width)..];
                    let (decay, strength) = (
                        self.operands[1][token * heads[1] + head].exp(),
                        self.operands[2][token * heads[1] + head],
                    );
                    for (unit, start, len) in
                        [(&mut *query, 0, depth as f32), (&mut *key, keys, 1.0)]
                    {
                        let given = &row[start + key_head * depth..][..depth];
                        let factor = ((dot(s, given, given) + DELTA_EPS) * len).sqrt().recip();
                        unit.iter_mut().zip(given).for_each(|(to, x)| *to = x * factor);
                    }
                    let token = Token {
                        query,
                        key,
                        overlap: dot(s, query, key),
                        decay,
                        strength,
                        value: row[2 * keys + head * width..][..width].as_ptr(),
                        out: self.out.start().add((token * heads[1] + head) * width),
                    };
                    let mut at = 0;
                    while at + VECTORS * S::LANES <= width {
                        token.update::<S, VECTORS>(s, (old, (new, width)), at, S::LANES);
                        at += VECTORS * S::LANES;
                    }
                    while at < width {
                        token.update::<S, 1>(s, (old, (new, width)), at, width - at);
                        at += S::LANES;
                    }
                    old = (new, width);
                }
            }
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = s.zero();
    for (a, b) in a.chunks(S::LANES).zip(b.chunks(S::LANES)) {
        sums = s.fma(s.read(a), s.read(b), sums);
    }
    s.sum(sums)
}

/// What one token has for one head.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    /// The product of those two.
    overlap: f32,
    decay: f32,
    strength: f32,
    value: *const f32,
    out: *mut f32,
}

impl Token<'_> {
    /// For `V` vectors of the values' features from `at`, each with `lanes` or all of them. The old state and the new come with their strides.
    ///
    /// # Safety
    /// Both states, the value and the output must have those features.
    #[inline(always)]
    unsafe fn update<S: Simd, const V: usize>(
        &self,
        s: S,
        (old, new): ((*const f32, usize), (*mut f32, usize)),
        at: usize,
        lanes: usize,
    ) {
        let (decay, mut known, mut seen) = (s.splat(self.decay), [s.zero(); V], [s.zero(); V]);
        // SAFETY: the caller's promise.
        unsafe {
            for (row, (&key, &query)) in self.key.iter().zip(self.query).enumerate() {
                for v in 0..V {
                    let state = s.load_some(old.0.add(row * old.1 + at + v * S::LANES), lanes);
                    (known[v], seen[v]) = (
                        s.fma(state, s.splat(key), known[v]),
                        s.fma(state, s.splat(query), seen[v]),
                    );
                }
            }
            let mut change = known;
            for v in 0..V {
                let value = s.load_some(self.value.add(at + v * S::LANES), lanes);
                change[v] = s.mul(s.sub(value, s.mul(known[v], decay)), s.splat(self.strength));
                s.store_some(
                    self.out.add(at + v * S::LANES),
                    lanes,
                    s.fma(change[v], s.splat(self.overlap), s.mul(seen[v], decay)),
                );
            }
            for (row, &key) in self.key.iter().enumerate() {
                for v in 0..V {
                    let state = s
                        .mul(s.load_some(old.0.add(row * old.1 + at + v * S::LANES), lanes), decay);
                    s.store_some(
                        new.0.add(row * new.1 + at + v * S::LANES),
                        lanes,
                        s.fma(change[v], s.splat(key), state),
                    );
                }
            }
        }
    }
}
