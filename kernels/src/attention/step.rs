//! A decoder's step: several sequences write their new keys and values to a cache, and attend to it.

use std::ops::Range;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use super::{Attention, Causal, Job};
use crate::{AttentionLayout, Cpu, Float, Floats, Misfit, Out, StepLayout, fits, volume};

/// Where the tokens of a step stand. Without pages, there is one start and nothing else.
#[derive(Debug, Clone, Copy)]
pub struct Sequences<'a> {
    /// The position of each sequence's first token.
    pub starts: &'a [i32],
    /// How many tokens each has. Those that are left over are padding, which gives zeros.
    pub counts: &'a [i32],
    /// For each sequence, its row of the page table.
    pub pages: &'a [i32],
}

/// What a step does with the products of its queries and keys.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Scoring<'a> {
    pub scale: f32,
    /// With one, scaled scores become `cap * tanh(score / cap)`.
    pub cap: Option<f32>,
    pub window: u32,
    /// Empty, or for each head a score that has no value.
    pub sinks: &'a [f32],
    /// Whether a sequence's tokens see the later ones too.
    pub is_mutual: bool,
}

/// What a step attends to.
#[derive(Debug)]
pub enum Caches<'a> {
    /// The new keys and values, each with the cache to store them in.
    Both([(&'a [f32], &'a mut [u8]); 2]),
    /// Likewise for keys that are the values too.
    Latent((&'a [f32], &'a mut [u8])),
    /// Keys and values that another step has stored.
    Stored([&'a [u8]; 2]),
}

/// [`Sequences`] in pages, checked to lie within the tokens and the cache.
pub(super) struct Ragged<'a> {
    /// The first token of each sequence, and then the first of the padding.
    firsts: Vec<usize>,
    pages: &'a [i32],
    /// The pages in a row, and the cells in a page.
    sizes: [usize; 2],
    pub is_mutual: bool,
}

impl<'a> Ragged<'a> {
    fn new(
        layout: &StepLayout,
        page: usize,
        given: Sequences<'a>,
        is_mutual: bool,
    ) -> Result<Ragged<'a>, Misfit> {
        let Sequences { starts, counts, pages } = given;
        fits(page > 0 && !counts.is_empty() && counts.len() == starts.len(), "list of counts")?;
        let (row, mut firsts) = (pages.len() / counts.len(), vec![0]);
        let size = |number: i32| usize::try_from(number).unwrap_or(usize::MAX);
        for (index, (&start, &count)) in starts.iter().zip(counts).enumerate() {
            firsts.push(firsts[index] + size(count).min(layout.tokens + 1));
            fits(firsts[index + 1] <= layout.tokens, "list of counts")?;
            let end = if count == 0 { 0 } else { size(start).saturating_add(size(count)) };
            fits(end <= volume([row, page]), "list of starts")?;
            let used = &pages[index * row..][..end.div_ceil(page)];
            fits(used.iter().all(|&it| size(it) < layout.cells / page), "table of pages")?;
        }
        Ok(Ragged { firsts, pages, sizes: [row, page], is_mutual })
    }

    pub fn tokens(&self, sequence: usize) -> Range<usize> {
        self.firsts[sequence]..self.firsts[sequence + 1]
    }

    /// The cells of as many of these positions, from the first on, as lie side by side.
    pub fn first_cells(&self, sequence: usize, positions: Range<usize>) -> Range<usize> {
        let [row, page] = self.sizes;
        let pages =
            &self.pages[sequence * row..][positions.start / page..positions.end.div_ceil(page)];
        let adjacent = 1 + pages.windows(2).take_while(|pair| pair[1] - pair[0] == 1).count();
        let (first, skipped) = (pages[0] as usize * page, positions.start % page);
        first + skipped..first + (adjacent * page).min(skipped + positions.len())
    }
}

impl Cpu {
    /// Stores the new keys and values in the `caches`, and fills `out` with causal attention to those.
    pub fn step<'a>(
        &self,
        (layout, float): (&StepLayout, Float),
        queries: &[f32],
        (sequences, Scoring { scale, cap, window, sinks, is_mutual }): (Sequences<'_>, Scoring<'_>),
        mut caches: Caches<'_>,
        out: impl Into<Out<'a>>,
    ) -> Result<(), Misfit> {
        let (&StepLayout { tokens, heads: [heads, shared], width, cells, page }, out) =
            (layout, out.into());
        fits(
            volume([tokens, heads, shared, width, cells]) > 0 && heads.is_multiple_of(shared),
            "layout",
        )?;
        fits([queries.len(), out.len()] == [volume([tokens, heads, width]); 2], "queries")?;
        fits([0, heads].contains(&sinks.len()) && (page.is_some() || !is_mutual), "list of sinks")?;
        let size = volume([shared, cells, width, float.size()]);
        for cache in caches.arrays() {
            fits(cache.len() == size && Floats::new(float, cache).is_ok(), "cache")?;
        }
        fits(
            caches.written().iter().all(|it| it.0.len() == volume([tokens, shared, width])),
            "update",
        )?;
        let ragged =
            page.map(|page| Ragged::new(layout, page, sequences, is_mutual)).transpose()?;

        let starts = sequences.starts;
        let targets: Vec<usize> = match &ragged {
            Some(ragged) => {
                let positions = starts.iter().enumerate().flat_map(|(index, &start)| {
                    (0..ragged.tokens(index).len()).map(move |at| (index, start as usize + at))
                });
                positions.map(|(index, at)| ragged.first_cells(index, at..at + 1).start).collect()
            }
            None => {
                fits(starts.len() == 1 && tokens <= cells, "start")?;
                // As an update of an array is, it is moved to where it fits.
                let start = usize::try_from(starts[0]).unwrap_or(0).min(cells - tokens);
                (start..start + tokens).collect()
            }
        };
        for (new, cache) in caches.written() {
            self.pool.for_chunks(cache, size / shared, 8 * new.len(), |head, cache| {
                let rows = new.chunks_exact(width).skip(head).step_by(shared);
                for (row, &cell) in rows.zip(&targets) {
                    store(
                        float,
                        row,
                        &mut cache[cell * width * float.size()..][..width * float.size()],
                    );
                }
            });
        }
        let real = targets.len() * heads * width;
        // SAFETY: no task has started, and none has the padding.
        unsafe { out.part(real, out.len() - real) }.fill(std::mem::MaybeUninit::new(0.0));

        let cached = [0, cells * width, width];
        let layout = AttentionLayout {
            queries: [starts.len(), heads, tokens],
            // With a sliding window, a sequence can be longer than the cache.
            keys: [shared, ragged.as_ref().map_or(cells, |it| volume(it.sizes))],
            widths: [width; 2],
            strides: [[0, width, heads * width], cached, cached],
            heads_inside: true,
        };
        let [keys, values] = caches.arrays();
        let (keys, values) = (Floats::new(float, keys)?, Floats::new(float, values)?);
        let causal = Some(Causal { starts, window });
        let attention = &Attention {
            layout,
            queries,
            keys,
            values,
            scale,
            causal,
            mask: None,
            may_narrow: false,
        };
        self.run(Job { attention, cap, sinks, ragged: ragged.as_ref(), out: &out });
        Ok(())
    }
}

impl<'a> Caches<'a> {
    fn written(&mut self) -> &mut [(&'a [f32], &'a mut [u8])] {
        match self {
            Caches::Both(both) => both,
            Caches::Latent(one) => std::slice::from_mut(one),
            Caches::Stored(_) => &mut [],
        }
    }

    /// The keys and the values.
    fn arrays(&self) -> [&[u8]; 2] {
        match self {
            Caches::Both([keys, values]) => [keys.1, values.1],
            Caches::Latent(one) => [one.1; 2],
            Caches::Stored(both) => *both,
        }
    }
}

/// `to` is aligned for `float`, and has room for exactly the row.
fn store(float: Float, row: &[f32], to: &mut [u8]) {
    match float {
        Float::F32 => to.copy_from_slice(bytemuck::cast_slice(row)),
        Float::F16 => bytemuck::cast_slice_mut::<_, f16>(to).convert_from_f32_slice(row),
        Float::BF16 => bytemuck::cast_slice_mut::<_, bf16>(to).convert_from_f32_slice(row),
    }
}
