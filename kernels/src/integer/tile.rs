//! The inner loop: a few tokens times one panel, held in registers.

use std::ops::Range;

use super::{LINES, WIDTH, pack::Panel, tokens::Tokens};
use crate::simd::{
    Integers,
    amx::{Amx, Blocks, SIDE, Words},
    vectorized,
};

/// The most tokens in a tile.
pub(super) const ROWS: usize = 6;
/// How far ahead weights are prefetched, in words.
const AHEAD: usize = 512;
/// The square of the greatest sum that 16 bits hold.
const NARROW: i64 = i16::MAX as i64 * i16::MAX as i64;

/// The most tokens whose sums are finished together. They make whole tiles, and whole blocks for matrix registers.
pub(super) const BLOCK: usize = 48;

/// For each token of a tile and each column of a panel.
pub(super) struct Sums<'a>(pub &'a mut [[i32; WIDTH]]);

/// The output and the residual of a tile: where each starts, and the bytes between its rows.
pub(super) type Touched = [(*const u8, usize); 2];

/// How many of the tokens that are left the next tile takes.
pub(super) fn height(left: usize) -> usize {
    if left >= ROWS { ROWS } else { left.min(2) }
}

impl Sums<'_> {
    /// Like [`multiply`](Self::multiply) in matrix registers, for as many tokens as fill whole blocks. Gives their count.
    pub fn multiply_blocks<S: Integers>(
        &mut self,
        amx: Amx,
        (tokens, rows): (&Tokens<'_>, Range<usize>),
        (panel, columns): (&Panel<'_>, usize),
    ) -> usize {
        let (count, spans) = (rows.len() / SIDE * SIDE, tokens.spans);
        if count == 0 || tokens.stride < spans * LINES {
            return 0;
        }
        assert!(
            panel.lines.len() == spans * LINES * S::PANEL && columns <= S::PANEL && LINES == SIDE
        );
        let blocks = Blocks {
            words: Words::Bytes,
            left: (tokens.records(rows.start, count).as_ptr().cast(), tokens.stride),
            right: (panel.lines.as_ptr().cast(), S::PANEL),
            sums: (self.0[..count].as_mut_ptr().cast(), WIDTH),
            sizes: [count / SIDE, columns.div_ceil(SIDE), spans],
            resumes: false,
        };
        // SAFETY: each record and the panel have every span, and a row of sums is as long as any panel.
        unsafe { amx.open().multiply(&blocks) };
        count
    }

    /// Multiplies the tokens' distances from their centre. There must be a [`height`] of them.
    /// Only so many of the panel's columns are wanted.
    #[inline(always)]
    pub fn multiply<S: Integers>(
        &mut self,
        s: S,
        (tokens, rows): (&Tokens<'_>, Range<usize>),
        (panel, columns): (&Panel<'_>, usize),
        touched: &Touched,
    ) {
        macro_rules! tile {
            ($rows:literal, $vectors:literal) => {
                vectorized!(
                    s,
                    self.tile::<S, $rows, $vectors>(s, (tokens, rows.start), panel, touched)
                )
            };
        }
        match (rows.len(), columns.div_ceil(S::LANES)) {
            (6, 3) if S::ROOMY && S::DOT => tile!(6, 3),
            (6, 3..) if S::ROOMY => tile!(6, 4),
            (6, 1) if S::ROOMY && S::DOT => tile!(6, 1),
            (6, _) => tile!(6, 2),
            (2, _) if S::ROOMY => tile!(2, 4),
            (2, _) => tile!(2, 2),
            _ if S::ROOMY => tile!(1, 4),
            _ => tile!(1, 2),
        }
        if !S::DOT && !tokens.whole {
            vectorized!(s, self.add_outliers(s, tokens, rows, panel));
        }
    }

    /// `R` tokens by the first `V` vectors of a panel.
    #[inline(always)]
    fn tile<S: Integers, const R: usize, const V: usize>(
        &mut self,
        s: S,
        (tokens, first): (&Tokens<'_>, usize),
        panel: &Panel<'_>,
        touched: &Touched,
    ) {
        let (records, stride, spans) = (tokens.records(first, R), tokens.stride, tokens.spans);
        assert!(panel.lines.len() == spans * LINES * S::PANEL && panel.energies.len() == spans);
        assert!(panel.span_sums.len() == spans * S::PANEL && V * S::LANES <= S::PANEL);
        let (records, zero) = (records.as_ptr(), s.splat_i32(0));
        let lines = tokens.depth.div_ceil(4).min(spans * LINES);
        // SAFETY: a record has every line, and an energy for each span unless it is whole. The panel
        // has been checked, and a row of sums is as long as any panel.
        unsafe {
            macro_rules! each {
                (|$r:ident, $v:ident| $body:expr) => {
                    for $r in 0..R {
                        for $v in 0..V {
                            $body;
                        }
                    }
                };
            }
            macro_rules! accumulate {
                ($step:ident, $sums:ident, $span:ident) => {
                    // A row with each span, since asking for all at once would stall.
                    for (start, stride) in touched.iter().filter(|_| $span < R) {
                        for at in 0..S::PANEL / 16 {
                            s.prefetch(start.wrapping_add($span * stride + 64 * at));
                        }
                    }
                    for line in $span * LINES..lines.min(($span + 1) * LINES) {
                        let (from, mut weights) =
                            (panel.lines.as_ptr().add(line.wrapping_mul(S::PANEL)), [zero; V]);
                        for v in 0..V {
                            weights[v] = s.load_i32(from.add(v * S::LANES));
                        }
                        for at in 0..V * S::LANES / 16 {
                            s.prefetch(from.wrapping_add(AHEAD + 16 * at));
                        }
                        for r in 0..R {
                            let x = s.splat_i32(*records.add(r.wrapping_mul(stride)).add(line));
                            for v in 0..V {
                                $sums[r][v] = s.$step($sums[r][v], x, weights[v]);
                            }
                        }
                    }
                };
            }
            // Each branch has its own sums, so a loop that is not unrolled keeps no other's out of registers.
            let totals = self.0[..R].as_mut_ptr().cast::<i32>();
            let total = |r: usize, v: usize| totals.add(r * WIDTH + v * S::LANES);
            if S::DOT || tokens.whole {
                let mut sums = [[zero; V]; R];
                for span in 0..spans {
                    accumulate!(dot, sums, span);
                }
                each!(|r, v| s.store_i32(total(r, v), sums[r][v]));
                return;
            }

            each!(|r, v| s.store_i32(total(r, v), zero));
            let centre = s.splat_i32(bytemuck::cast([-i16::from(tokens.centre); 2]));
            for span in 0..spans {
                let mut energy = 0;
                for r in 0..R {
                    energy = energy
                        .max(*records.add(r.wrapping_mul(stride)).add(tokens.energies()).add(span));
                }
                let weights =
                    |v: usize| panel.span_sums.as_ptr().add(span * S::PANEL).add(v * S::LANES);
                // By Cauchy and Schwarz each half's sum then fits, so wrapping on the way loses nothing.
                if i64::from(energy) * i64::from(panel.energies[span]) <= NARROW {
                    let mut sums = [[zero; V]; R];
                    each!(|r, v| sums[r][v] = s.mul_halves(s.load_i32(weights(v)), centre));
                    accumulate!(dot_pairs, sums, span);
                    each!(|r, v| {
                        s.store_i32(total(r, v), s.add_widened(s.load_i32(total(r, v)), sums[r][v]))
                    });
                } else {
                    let mut sums = [[zero; V]; R];
                    each!(|r, v| {
                        let start = s.dot_halves(s.load_i32(weights(v)), centre);
                        sums[r][v] = s.add_i32(s.load_i32(total(r, v)), start)
                    });
                    accumulate!(dot, sums, span);
                    each!(|r, v| s.store_i32(total(r, v), sums[r][v]));
                }
            }
        }
    }

    #[inline(always)]
    fn add_outliers<S: Integers>(
        &mut self,
        s: S,
        tokens: &Tokens<'_>,
        rows: Range<usize>,
        panel: &Panel<'_>,
    ) {
        let (vectors, zero) = (S::PANEL / S::LANES, s.splat_i32(0));
        for (token, totals) in rows.zip(&mut *self.0) {
            let (outliers, mut sums) = (tokens.outliers(token), [zero; 4]);
            for &[line, cut] in outliers {
                let line = &panel.lines[line.cast_unsigned() as usize * S::PANEL..][..S::PANEL];
                for v in 0..vectors {
                    // SAFETY: the line has that many vectors.
                    let weights = unsafe { s.load_bytes(line.as_ptr().add(v * S::LANES).cast()) };
                    sums[v] = s.add_i32(sums[v], s.accumulate::<true>(zero, weights, cut));
                }
            }
            for v in 0..vectors {
                let total = totals[v * S::LANES..][..S::LANES].as_mut_ptr();
                // SAFETY: that slice holds a vector.
                unsafe { s.store_i32(total, s.add_i32(s.load_i32(total), sums[v])) };
            }
        }
    }
}
