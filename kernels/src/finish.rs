//! What is done to the sums of a product or a convolution before they are stored.

use crate::{
    Activation, Floats, Misfit, Out,
    activation::{activate, clamp},
    fits,
    simd::{Simd, vectorized},
};

/// `activation(sum + bias + before) + after`. The last two are laid out as the output is.
#[derive(Debug, Clone, Copy, Default)]
#[allow(missing_docs)]
pub struct Finish<'a> {
    pub bias: Option<Floats<'a>>,
    pub before: Option<&'a [f32]>,
    pub activation: Option<Activation>,
    pub after: Option<&'a [f32]>,
}

/// An array to add, and then limits to keep within.
pub(crate) type Cheap<'a> = (Option<&'a [f32]>, Option<[f32; 2]>);

/// The steps of a [`Finish`] that take too many registers or instructions for an inner loop.
#[derive(Clone, Copy)]
pub(crate) struct Costly<'a> {
    activation: Option<Activation>,
    after: Option<&'a [f32]>,
}

impl<'a> Finish<'a> {
    pub(crate) fn check(&self, columns: usize, len: usize) -> Result<(), Misfit> {
        fits(self.bias.is_none_or(|bias| bias.len() == columns), "bias")?;
        fits([self.before, self.after].iter().flatten().all(|it| it.len() == len), "residual")
    }

    /// All that follows the bias.
    #[inline(always)]
    pub(crate) fn split(&self) -> (Cheap<'a>, Option<Costly<'a>>) {
        let (limits, activation) = match self.activation {
            None if self.before.is_none() => return ((self.after, None), None),
            Some(Activation::Relu) => (Some([0.0, f32::INFINITY]), None),
            Some(Activation::Clamp(low, high)) => (Some([low, high].map(f32::from_bits)), None),
            other => (None, other),
        };
        let costly = Costly { activation, after: self.after };
        ((self.before, limits), (activation.is_some() || self.after.is_some()).then_some(costly))
    }
}

/// Finishes `count` lanes that belong at `at`, cheaply, and stores them.
///
/// # Safety
/// They must lie in `out` and in the array to add, and nothing else may use them meanwhile.
#[inline(always)]
pub(crate) unsafe fn store<S: Simd>(
    s: S,
    (added, limits): Cheap<'_>,
    mut sums: S::F,
    out: &Out<'_>,
    [at, count]: [usize; 2],
) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(added) = added {
            sums = s.add(sums, s.load_some(added.as_ptr().add(at), count));
        }
        if let Some(limits) = limits {
            sums = clamp(s, sums, limits);
        }
        s.store_some(out.start().add(at), count, sums);
    }
}

impl Costly<'_> {
    /// Finishes `len` values from each of `starts`.
    ///
    /// # Safety
    /// They must have been written, and nothing else may use them meanwhile.
    pub unsafe fn apply_in_place<S: Simd>(
        self,
        s: S,
        out: &Out<'_>,
        starts: impl Iterator<Item = usize>,
        len: usize,
    ) {
        // A loop of its own for each common activation keeps its constants in registers.
        macro_rules! apply {
            ($activation:expr) => {
                vectorized!(s, {
                    let (len, added) = (len, self.after);
                    for start in starts {
                        // SAFETY: the caller's promise.
                        let row = unsafe { out.part(start, len) }.as_mut_ptr().cast::<f32>();
                        let after = added.map(|after| after[start..][..len].as_ptr());
                        for at in (0..len).step_by(S::LANES) {
                            // SAFETY: both rows have `len` values.
                            unsafe {
                                let mut y = s.load_some(row.add(at), len - at);
                                if let Some(activation) = $activation {
                                    y = activate(s, activation, y);
                                }
                                if let Some(after) = after {
                                    y = s.add(y, s.load_some(after.add(at), len - at));
                                }
                                s.store_some(row.add(at), len - at, y);
                            }
                        }
                    }
                })
            };
        }
        match self.activation {
            Some(Activation::Silu) => apply!(Some(Activation::Silu)),
            Some(Activation::Gelu) => apply!(Some(Activation::Gelu)),
            Some(Activation::GeluTanh) => apply!(Some(Activation::GeluTanh)),
            Some(Activation::HardSwish) => apply!(Some(Activation::HardSwish)),
            other => apply!(other),
        }
    }
}
