//! Floats times a matrix of codes with a scale for each block. The codes are read where they lie,
//! and only a piece that fits the cache is decoded at a time.

use std::{array::from_fn, ops::Range};

use zmlc_kernel_abi::{BLOCK_STEP, BlockCall, ZeroPoints};

use crate::{
    Cpu, Floats, Misfit, Out, fits,
    panel::{
        BAND, part, rows_at,
        tile::{Pass, Run, Start},
    },
    scratch::{Scratch, Use},
    simd::{Integers, WIDEST, dispatch_floats, vectorized},
    volume,
};

/// The terms that are decoded at a time.
const PIECE: usize = 256;
/// Up to this many tokens do not repay decoding rows into a panel.
const MOST_UNDECODED_TOKENS: usize = 6;

/// A [`BlockCall`] with its operands. `zeros` is empty if it has none.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Blocks<'a> {
    pub call: BlockCall,
    pub codes: &'a [u8],
    pub scales: Floats<'a>,
    pub zeros: &'a [u8],
}

impl Cpu {
    /// Multiplies each token of `input` by every row of the matrix.
    pub fn multiply_blocks(
        &self,
        input: &[f32],
        matrix: &Blocks<'_>,
        out: Out<'_>,
    ) -> Result<(), Misfit> {
        let BlockCall { sizes: [rows, depth], bits, block, scales, zeros } = matrix.call;
        let is_known = matches!(bits, 2 | 4 | 8) && block > 0 && block.is_multiple_of(BLOCK_STEP);
        fits(is_known && rows > 0 && depth > 0, "matrix")?;
        let (blocks, per_byte) = (depth.div_ceil(block), usize::from(8 / bits));
        fits(matrix.codes.len() == volume([rows, blocks, block / per_byte]), "matrix")?;
        fits(matrix.scales.len() == rows * blocks, "scale")?;
        let (per_row, floats) = match zeros {
            ZeroPoints::Middle => (0, None),
            ZeroPoints::Codes => (blocks.div_ceil(per_byte), None),
            ZeroPoints::Floats => {
                (blocks * scales.size(), Some(Floats::new(scales, matrix.zeros)?))
            }
        };
        fits(matrix.zeros.len() == rows * per_row, "zero point")?;
        let tokens = input.len() / depth;
        fits(tokens * depth == input.len() && out.len() == volume([tokens, rows]), "input")?;
        let steps = (0..depth).step_by(BLOCK_STEP).map(|term| term / block).collect();
        let product = Product { input, matrix, floats, blocks, steps, out };
        dispatch_floats!(self.level, |s| product.run(s, self, tokens));
        Ok(())
    }
}

/// What a few tokens need to meet a row as it lies, a vector of 32-bit words of codes at a time.
struct Lanes {
    /// For each such vector, its first block, and how many blocks later each word's is.
    blocks: Vec<(usize, [i32; WIDEST])>,
    /// For each token and each such vector, a vector of the inputs for each code of a word.
    input: Vec<f32>,
}

#[cold]
fn padded(bytes: &[u8]) -> [u8; 4 * WIDEST] {
    from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

struct Product<'a, 'b> {
    input: &'a [f32],
    matrix: &'a Blocks<'a>,
    /// The zero points, if they are floats.
    floats: Option<Floats<'a>>,
    /// In a row.
    blocks: usize,
    /// For each [`BLOCK_STEP`] terms of a row, their block.
    steps: Vec<usize>,
    out: Out<'b>,
}

impl Product<'_, '_> {
    fn run<S: Integers>(&self, s: S, cpu: &Cpu, tokens: usize) {
        let [rows, _] = self.matrix.call.sizes;
        let (bands, panels) = (tokens.div_ceil(BAND), rows.div_ceil(S::PANEL));
        let lanes = (tokens <= MOST_UNDECODED_TOKENS).then(|| self.lanes(S::LANES));
        cpu.pool.for_each(bands * panels, volume([rows, self.input.len()]), |task| {
            let first = task % panels * S::PANEL;
            let (band, rows) =
                (part(tokens, bands, task / panels), first..rows.min(first + S::PANEL));
            // SAFETY: no other task has both these tokens and these rows.
            unsafe {
                match (&lanes, self.matrix.call.bits) {
                    (Some(lanes), 2) => vectorized!(s, self.by_rows::<S, 2>(s, lanes, rows)),
                    (Some(lanes), 4) => vectorized!(s, self.by_rows::<S, 4>(s, lanes, rows)),
                    (Some(lanes), _) => vectorized!(s, self.by_rows::<S, 8>(s, lanes, rows)),
                    (None, _) => self.by_panel(s, band, rows),
                }
            }
        });
    }

    fn lanes(&self, lanes: usize) -> Lanes {
        let BlockCall { sizes: [_, depth], bits, .. } = self.matrix.call;
        let codes = usize::from(32 / bits);
        let block = |term: usize| self.steps[term.min(depth - 1) / BLOCK_STEP];
        let starts = (0..depth).step_by(lanes * codes);
        let blocks = starts.clone().map(|start| {
            (
                block(start),
                from_fn(|lane| (block(start + lane.min(lanes - 1) * codes) - block(start)) as i32),
            )
        });
        let mut input =
            Vec::with_capacity(self.input.len() + MOST_UNDECODED_TOKENS * lanes * codes);
        for token in self.input.chunks_exact(depth) {
            for first in starts.clone().flat_map(|start| start..start + codes) {
                input
                    .extend((0..lanes).map(|lane| token.get(first + lane * codes).unwrap_or(&0.0)));
            }
        }
        Lanes { blocks: blocks.collect(), input }
    }

    /// # Safety
    /// Nothing else may use these rows' results meanwhile.
    #[inline(always)]
    unsafe fn by_rows<S: Integers, const BITS: usize>(
        &self,
        s: S,
        lanes: &Lanes,
        rows: Range<usize>,
    ) {
        let (&Blocks { call, codes, .. }, mut scratch) = (self.matrix, Scratch::take(Use::Task));
        let (bytes, terms) = (codes.len() / call.sizes[0], 32 / BITS * S::LANES);
        // Any vector of scales or zero points lies within it.
        let [scaling] = scratch.floats([2 * self.blocks + WIDEST]);
        for row in rows {
            self.scaling(s, row, &mut scaling[..2 * self.blocks]);
            for (token, input) in lanes.input.chunks_exact(lanes.blocks.len() * terms).enumerate() {
                let (mut total, mut rest) = (s.zero(), &codes[row * bytes..]);
                for (input, (first, blocks)) in input.chunks_exact(terms).zip(&lanes.blocks) {
                    s.prefetch(rest.as_ptr().wrapping_add(2048));
                    // Codes past the row's end meet zeros.
                    // SAFETY: each array holds a vector.
                    let (words, blocks) = unsafe {
                        let words = match rest.split_at_checked(4 * S::LANES) {
                            Some((words, later)) => {
                                rest = later;
                                s.load_i32(words.as_ptr().cast())
                            }
                            None => s.load_i32(padded(rest).as_ptr().cast()),
                        };
                        (words, s.load_i32(blocks.as_ptr()))
                    };
                    let zero =
                        s.permute(s.read(&scaling[self.blocks + first..][..S::LANES]), blocks);
                    let mut sums = [s.zero(); 2];
                    for at in 0..32 / BITS {
                        let code = s.to_floats(s.field(words, at * BITS, (1 << BITS) - 1));
                        sums[at % 2] =
                            s.fma(s.sub(code, zero), s.read(&input[at * S::LANES..]), sums[at % 2]);
                    }
                    let scale = s.permute(s.read(&scaling[*first..][..S::LANES]), blocks);
                    total = s.fma(s.add(sums[0], sums[1]), scale, total);
                }
                // SAFETY: the caller's promise.
                let slot = unsafe { self.out.part(token * call.sizes[0] + row, 1) };
                slot[0].write(s.sum(total));
            }
        }
    }

    /// # Safety
    /// Nothing else may use these rows' results for these tokens meanwhile.
    unsafe fn by_panel<S: Integers>(&self, s: S, tokens: Range<usize>, rows: Range<usize>) {
        let ([outputs, depth], mut room) = (self.matrix.call.sizes, [[0; 2]; BAND]);
        let (places, mut scratch) =
            (rows_at(&mut room, tokens, [depth, outputs]), Scratch::take(Use::Task));
        let [decoded, panel, scalings] =
            scratch.floats([PIECE, PIECE, 2 * self.blocks].map(|len| len * S::PANEL));
        vectorized!(s, {
            for (row, scaling) in rows.clone().zip(scalings.chunks_exact_mut(2 * self.blocks)) {
                self.scaling(s, row, scaling);
            }
        });
        for start in (0..depth).step_by(PIECE) {
            let len = PIECE.min(depth - start);
            vectorized!(s, {
                let each = rows.clone().zip(scalings.chunks_exact(2 * self.blocks));
                for (row, decoded) in each.zip(decoded.as_chunks_mut().0) {
                    self.decode(s, row, start..start + len, decoded);
                }
                s.transpose((decoded, PIECE), (&mut *panel, S::PANEL), [rows.len(), len]);
            });
            let runs = [Run { input: start, line: 0, len }];
            let pass = Pass {
                column: rows.start,
                start: if start == 0 { Start::Zero } else { Start::Resume },
                ..Pass::new((self.input, &runs), (panel, S::PANEL), (&self.out, rows.len()))
            };
            // SAFETY: the caller's promise. Only later passes resume.
            unsafe { pass.run(s, places, None) };
        }
    }

    /// The scale of each block of a row, then the zero point of each.
    #[inline(always)]
    fn scaling<S: Integers>(&self, s: S, row: usize, out: &mut [f32]) {
        let (&Blocks { call, scales, zeros, .. }, bits) =
            (self.matrix, usize::from(self.matrix.call.bits));
        let (first, second) = out.split_at_mut(self.blocks);
        scales.widen(s, row * self.blocks, first);
        match (self.floats, call.zeros) {
            (Some(floats), _) => floats.widen(s, row * self.blocks, second),
            (_, ZeroPoints::Codes) => {
                let zeros = &zeros[row * (self.blocks * bits).div_ceil(8)..];
                for (index, out) in second.chunks_mut(PIECE).enumerate() {
                    let mut words = [0; PIECE / 4];
                    let packed =
                        &zeros[index * PIECE / 8 * bits..][..(out.len() * bits).div_ceil(8)];
                    for (zero, &code) in out.iter_mut().zip(unpacked(packed, bits, &mut words)) {
                        *zero = code.into();
                    }
                }
            }
            _ => second.fill(f32::from(1u8 << (bits - 1))),
        }
    }

    /// Some terms of a row with this [`scaling`](Self::scaling), from a multiple of [`PIECE`] on.
    #[inline(always)]
    fn decode<S: Integers>(
        &self,
        s: S,
        (row, scaling): (usize, &[f32]),
        terms: Range<usize>,
        out: &mut [f32; PIECE],
    ) {
        let &Blocks { call: BlockCall { bits, block, .. }, codes, .. } = self.matrix;
        let (len, bits) = (terms.len().next_multiple_of(BLOCK_STEP), usize::from(bits));
        let packed =
            &codes[(row * self.blocks * block + terms.start) / 8 * bits..][..len / 8 * bits];
        for at in [0, 64] {
            s.prefetch(packed.as_ptr().wrapping_add(2048 + at));
        }
        let ((scales, zeros), mut words) = (scaling.split_at(self.blocks), [0; PIECE / 4]);
        let codes = unpacked(packed, bits, &mut words).as_chunks::<BLOCK_STEP>().0;
        let steps = codes.iter().zip(out.as_chunks_mut::<BLOCK_STEP>().0);
        for ((from, to), &block) in steps.zip(&self.steps[terms.start / BLOCK_STEP..]) {
            let (zero, scale) = (s.splat(zeros[block]), s.splat(scales[block]));
            for at in (0..BLOCK_STEP).step_by(S::LANES) {
                // SAFETY: a step is whole vectors.
                let codes = unsafe { s.load_u8(from.as_ptr().add(at)) };
                s.write(&mut to[at..], s.mul(s.sub(codes, zero), scale));
            }
        }
    }
}

/// Up to [`PIECE`] codes, one in each byte.
#[inline(always)]
fn unpacked<'a>(packed: &'a [u8], bits: usize, room: &'a mut [u32; PIECE / 4]) -> &'a [u8] {
    match bits {
        8 => return packed,
        4 => {
            for (two, &byte) in bytemuck::cast_slice_mut::<_, u16>(room).iter_mut().zip(packed) {
                *two = ((u16::from(byte) | u16::from(byte) << 4) & 0x0f0f).to_le();
            }
        }
        _ => {
            for (four, byte) in room.iter_mut().zip(packed.iter().copied().map(u32::from)) {
                *four = ((byte | byte << 6 | byte << 12 | byte << 18) & 0x0303_0303).to_le();
            }
        }
    }
    &bytemuck::cast_slice(room)[..packed.len() * if bits == 4 { 2 } else { 4 }]
}
