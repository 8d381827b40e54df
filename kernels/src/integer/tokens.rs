//! Bringing the input into the form that tiles read.

use std::ops::Range;

use zmlc_kernel_abi::{Byte, ConvLayout, Slide};

use super::{
    LINES, Quantize, SPAN,
    windows::{SHORT, Windows},
};
use crate::{
    Cpu, Misfit, fits,
    scratch::Scratch,
    simd::{Integers, vectorized},
    volume,
};

/// The dense input of [`Cpu::multiply_integers`].
#[derive(Debug, Clone, Copy)]
pub struct IntegerInput<'a> {
    /// Its bytes, or those of its f32 values if there is a `quantize`.
    pub values: &'a [u8],
    /// How floats become bytes.
    pub quantize: Option<Quantize>,
    /// The type of those bytes.
    pub byte: Byte,
    /// Its zero point, of that type.
    pub zero: u8,
}

impl IntegerInput<'_> {
    fn size(&self) -> usize {
        if self.quantize.is_some() { 4 } else { 1 }
    }

    pub(super) fn check(&self, sizes: [usize; 3]) -> Result<(), Misfit> {
        fits(
            !sizes.contains(&0) && self.values.len() == volume([volume(sizes), self.size()]),
            "input",
        )?;
        fits(self.values.as_ptr().addr().is_multiple_of(self.size()), "alignment")
    }
}

/// What the tokens are made from.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub input: &'a IntegerInput<'a>,
    /// With this, a token is a window of the input, and not a row.
    pub windows: Option<&'a ConvLayout>,
    /// The group of channels that the windows cover.
    pub group: usize,
    /// Leaves the inputs unlimited, for a level whose `dot` takes any.
    pub whole: bool,
}

/// A record of words for each token:
///
/// - its lines, of four bytes each, which are unsigned unless the level's are [signed](Integers::SIGNED);
/// - the sum of its inputs' distances from the zero point, if that is needed;
///
/// and unless the inputs are `whole`:
///
/// - for each span, the greater of its two halves' sums of squared distances from the `centre`;
/// - the count of lines with outliers;
/// - for each of those, its index and the four signed bytes that were cut off.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    source: Source<'a>,
    /// Those of the tokens from `first` on.
    records: &'a [i32],
    first: usize,
    /// Of all the source's tokens.
    pub count: usize,
    pub depth: usize,
    /// Whether any weights have a zero point.
    pub has_zeros: bool,
    pub stride: usize,
    pub spans: usize,
    pub whole: bool,
    /// What has been subtracted from each input.
    base: u8,
    /// Tiles multiply the distances of the lines' bytes from this.
    pub centre: u8,
    zero: u8,
}

impl<'a> Tokens<'a> {
    /// One with no records. The source must have been checked.
    pub fn form<S: Integers>(
        source @ Source { input, whole, .. }: Source<'a>,
        [count, depth]: [usize; 2],
        has_zeros: bool,
    ) -> Tokens<'a> {
        let flip = if input.byte == Byte::I8 { 0x80 } else { 0 };
        let (zero, spans) = (input.zero ^ flip, depth.div_ceil(SPAN));
        // These limits keep what is cut off, and each distance from the centre, within 127.
        let base = match whole {
            true if S::SIGNED => 128,
            true => 0,
            false => zero.saturating_sub(64).min(127),
        };
        let centre = if whole { 0 } else { (zero - base).clamp(1, 127) };
        let words = spans * LINES + 1 + if whole { 0 } else { spans + 1 + 2 * spans * LINES };
        // An odd count of cache lines spreads the records over the cache's sets.
        let stride = (words.max(spans * LINES + SHORT / 4).div_ceil(16) | 1) * 16;
        let (records, first) = (&[][..], 0);
        Tokens {
            source,
            records,
            first,
            count,
            depth,
            has_zeros,
            stride,
            spans,
            whole,
            base,
            centre,
            zero,
        }
    }

    /// With the input itself as the records, if they would be no more than that.
    pub fn in_place(&self) -> Option<Tokens<'a>> {
        let Source { input, windows, whole, .. } = self.source;
        let is_rows =
            windows.is_none_or(|it| it.slides.iter().all(|it| *it == Slide::pointwise(it.inputs)));
        let is_ready = whole
            && !self.has_zeros
            && input.quantize.is_none()
            && input.zero ^ self.zero == self.base;
        let records = bytemuck::try_cast_slice(input.values).ok()?;
        (is_rows && is_ready && self.depth.is_multiple_of(4)).then_some(Tokens {
            records,
            stride: self.depth / 4,
            ..*self
        })
    }

    /// With the records of all tokens.
    pub fn of_all<S: Integers>(&self, s: S, cpu: &Cpu, scratch: &'a mut Scratch) -> Tokens<'a> {
        let (records, chunk) =
            (scratch.slice(self.count * self.stride), 8192usize.div_ceil(self.depth));
        let work = 32 * self.count * self.depth;
        cpu.pool
            .for_chunks(records, chunk * self.stride, work, |at, it| self.write(s, at * chunk, it));
        Tokens { records, ..*self }
    }

    pub fn of_some<S: Integers>(
        &self,
        s: S,
        rows: Range<usize>,
        scratch: &'a mut Scratch,
    ) -> Tokens<'a> {
        let records = scratch.slice(rows.len() * self.stride);
        self.write(s, rows.start, records);
        Tokens { records, first: rows.start, ..*self }
    }

    fn write<S: Integers>(&self, s: S, first: usize, records: &mut [i32]) {
        vectorized!(s, {
            // Copies of its own are known not to change as it writes.
            let (form, input) = (*self, *self.source.input);
            let (flip, depth, row) =
                (input.zero ^ form.zero, form.depth, form.depth * input.size());
            let mut windows = form
                .source
                .windows
                .map(|layout| Windows::new(layout, &input, [first, form.source.group]));
            for (token, record) in (first..).zip(records.chunks_exact_mut(form.stride)) {
                let bytes: &mut [u8] = bytemuck::cast_slice_mut(record);
                match &mut windows {
                    Some(windows) => windows.copy_next(bytes),
                    None => fill(
                        s,
                        &input.values[token * row..][..row],
                        input.quantize,
                        &mut bytes[..depth],
                    ),
                }
                let (lines, rest) = record.split_at_mut(form.spans * LINES);
                let bytes: &mut [u8] = bytemuck::cast_slice_mut(lines);
                // Without sums, what follows the inputs meets only weights of 0.
                if form.has_zeros || !form.whole {
                    bytes[depth..].fill(input.zero);
                    form.prepare::<S>(bytes, flip, rest);
                } else if flip != form.base {
                    for span in bytes.as_chunks_mut::<SPAN>().0 {
                        span.iter_mut().for_each(|byte| *byte ^= flip ^ form.base);
                    }
                }
            }
        })
    }

    /// Brings the bytes into the level's form, and fills the rest of their record.
    #[inline(always)]
    fn prepare<S: Integers>(&self, bytes: &mut [u8], flip: u8, rest: &mut [i32]) {
        let mut sum = 0i32;
        for byte in &mut *bytes {
            *byte ^= flip;
            sum = sum.wrapping_add(i32::from(*byte));
            if S::SIGNED {
                *byte = byte.wrapping_sub(self.base);
            }
        }
        rest[0] = sum.wrapping_sub((bytes.len() as i32).wrapping_mul(self.zero.into()));
        if self.whole {
            return;
        }
        let (energies, rest) = rest[1..].split_at_mut(self.spans);
        let (base, centre, mut count) = (self.base, self.centre, 0usize);
        for (index, (span, energy)) in
            bytes.as_chunks_mut::<SPAN>().0.iter_mut().zip(energies).enumerate()
        {
            let (mut cut, mut distances) = ([0u8; SPAN], [0u8; SPAN]);
            for at in 0..SPAN {
                let kept = span[at].saturating_sub(base).min(128);
                cut[at] = span[at].wrapping_sub(base).wrapping_sub(kept);
                (span[at], distances[at]) =
                    (kept, kept.saturating_sub(centre) | centre.saturating_sub(kept));
            }
            // In sixteenths, rounded up, both halves' sums fit one word.
            let mut squares: [u16; SPAN / 2] = bytemuck::cast(distances);
            for pair in &mut squares {
                let (low, high) = (*pair & 255, *pair >> 8);
                *pair =
                    low.wrapping_mul(low).wrapping_add(high.wrapping_mul(high)).wrapping_add(15)
                        >> 4;
            }
            let both =
                bytemuck::cast::<_, [i32; LINES]>(squares).into_iter().fold(0, i32::wrapping_add);
            *energy = (both & 0xffff).max(both >> 16) << 4;

            if cut != [0; SPAN] {
                for (line, word) in (index * LINES..).zip(bytemuck::cast::<_, [i32; LINES]>(cut)) {
                    rest[1 + 2 * count..][..2].copy_from_slice(&[line as i32, word]);
                    count += usize::from(word != 0);
                }
            }
        }
        rest[0] = count as i32;
    }

    /// How far above the zero point the input lies that tiles multiply as 0.
    pub fn shift(&self) -> i32 {
        i32::from(self.base) + i32::from(self.centre) - i32::from(self.zero)
    }

    /// The records of `count` tokens.
    #[inline(always)]
    pub fn records(&self, first: usize, count: usize) -> &'a [i32] {
        &self.records[(first - self.first) * self.stride..][..count * self.stride]
    }

    #[inline(always)]
    pub fn sum(&self, token: usize) -> i32 {
        self.records(token, 1)[self.spans * LINES]
    }

    /// Where a record's energies start.
    #[inline(always)]
    pub fn energies(&self) -> usize {
        self.spans * LINES + 1
    }

    #[inline(always)]
    pub fn outliers(&self, token: usize) -> &'a [[i32; 2]] {
        let rest = &self.records(token, 1)[self.energies() + self.spans..];
        &rest[1..].as_chunks().0[..rest[0] as usize]
    }
}

#[inline(always)]
fn fill<S: Integers>(s: S, row: &[u8], quantize: Option<Quantize>, bytes: &mut [u8]) {
    let Some(quantize) = quantize else { return bytes.copy_from_slice(row) };
    let row: &[f32] = bytemuck::cast_slice(row);
    let whole = bytes.len() - bytes.len() % S::LANES;
    // SAFETY: each part has that many bytes.
    unsafe {
        for (from, to) in row.chunks_exact(S::LANES).zip(bytes.chunks_exact_mut(S::LANES)) {
            s.prefetch(from.as_ptr().wrapping_add(512));
            s.store_u8(to.as_mut_ptr(), quantize.steps(s, s.read(from)));
        }
        if let rest @ [_, ..] = &mut bytes[whole..] {
            s.store_some_u8(
                rest.as_mut_ptr(),
                rest.len(),
                quantize.steps(s, s.read(&row[whole..])),
            );
        }
    }
}
