//! The kernel for many tokens times a packed matrix, or times the matrices that they chose of a stack.
//!
//! A block has a tile of tokens and 128 rows, 32 for each warp. A warp decodes its weights into registers once for the whole tile,
//! while the next 64 columns of both are fetched.

use std::ops::Range;

use zmlc_kernel_abi::{Encoding, Float, MatrixCall};

use super::{
    codes::Codes,
    panel::{self, Panel, ROWS, RUN, RUNS},
    ptx::{self, Address, Global, Int, Kernel, LANES, Real, Shared, multiply},
};

const WARPS: usize = 4;
const PANELS: usize = 2;
/// The runs of the tokens that are fetched at once.
const STAGE: usize = 2;
/// A token's bytes in shared memory. The extra 32 keep four tokens in different banks.
const PITCH: usize = 2 * STAGE * RUN + 32;
/// About as many blocks as keep a large GPU busy.
const BUSY: usize = 264;

#[derive(Clone, Copy)]
pub(super) enum Matrix {
    Rows(Encoding),
    Codes(Codes),
}

/// It takes the tokens in bf16 and the matrix. For a stack, it then takes each tile's first token, its end, its matrix and an unused word.
///
/// It gives `[parts, tokens, rows]`, in f32 if there are several [parts](Self::parts) to add up.
#[derive(Clone, Copy)]
pub(super) struct Tiled {
    pub tokens: usize,
    pub matrix: Matrix,
    pub sizes: [usize; 2],
    /// How many matrices there are, if it is a stack.
    pub stack: Option<usize>,
    pub result: Float,
}

/// Gives the left factors of a run.
type Decoder = Box<dyn Fn() -> [[Int; 4]; 2]>;

impl Tiled {
    /// The tokens in a tile. Only the smallest blocks leave registers for 128.
    pub fn tile(&self) -> usize {
        let is_small = |it: Encoding| it.blocks().is_some_and(|it| it.planes().bits == 4);
        let most = if matches!(self.matrix, Matrix::Rows(it) if is_small(it)) { 128 } else { 64 };
        self.tokens.div_ceil(self.stack.unwrap_or(1)).next_power_of_two().clamp(8, most)
    }

    pub fn tiles(&self) -> usize {
        match self.stack {
            Some(stack) => crate::gpu::ragged::most_tiles(self.tokens, stack, self.tile()),
            None => self.tokens.div_ceil(self.tile()),
        }
    }

    fn blocks(&self) -> usize {
        self.tiles() * self.sizes[0].div_ceil(WARPS * PANELS * ROWS)
    }

    /// The runs that a block multiplies.
    fn share(&self) -> usize {
        let turns = self.sizes[1].div_ceil(RUNS * RUN);
        turns.div_ceil((BUSY / self.blocks()).max(1)).max(2) * RUNS
    }

    /// How many blocks share the columns.
    pub fn parts(&self) -> usize {
        (self.sizes[1] / RUN).div_ceil(self.share())
    }

    pub fn kernel(&self, name: &str) -> Kernel {
        let (tile, tiles, parts, runs) =
            (self.tile(), self.tiles(), self.parts(), self.sizes[1] / RUN);
        Kernel::new(name, [self.blocks() * parts, WARPS * LANES], 2 * tile * PITCH, |shared| {
            let (input, count) = (
                Global::parameter(),
                match self.matrix {
                    Matrix::Rows(_) => 1,
                    Matrix::Codes(codes) => codes.operands(),
                },
            );
            // Otherwise the assembler would move all their loads ahead of the barriers, and run out of registers.
            let bases = Vec::from_iter((0..count).map(|_| Global::parameter().changing()));
            // The tiles of some rows run together, and so share their bytes in the cache.
            let (index, part) = (Int::block() % tiles, Int::block() / tiles % parts);
            let [first, end, layer, _] = match self.stack {
                Some(_) => Global::parameter().at(index, 16).words(),
                None => [index * tile, (index * tile + tile).min(self.tokens), 0.into(), 0.into()],
            };
            let (output, lane) = (Global::parameter(), Int::thread() % LANES);
            let warp = Int::block() / (tiles * parts) * WARPS + Int::thread() / LANES;
            let groups: [Int; PANELS] = std::array::from_fn(|at| warp * PANELS + at);

            first.lt(end).then(|| {
                let (rooms, start) = ([shared, shared.plus(tile * PITCH)], part * self.share());
                let sums = groups
                    .map(|_| Vec::from_iter((0..tile / 8).map(|_| [0.0; 4].map(Real::variable))));
                self.fetch(input, [first, end], start, rooms[0]);
                ptx::repeat(start, (start + self.share()).min(runs), RUNS, |run| {
                    let load = |at: usize| {
                        groups.map(|group| {
                            self.load(&bases, [layer, group, lane], run, at..RUNS.min(at + STAGE))
                        })
                    };
                    let (mut totals, mut next) = (sums.clone(), load(0));
                    for (stage, at) in (0..RUNS).step_by(STAGE).enumerate() {
                        ptx::await_copies();
                        self.fetch(input, [first, end], run + (at + STAGE), rooms[(stage + 1) % 2]);
                        let decoders = std::mem::replace(&mut next, load(at + STAGE));
                        for at in 0..STAGE {
                            let weights = decoders.each_ref().map(|it| it[at]());
                            self.multiply(
                                weights,
                                rooms[stage % 2].plus(2 * RUN * at),
                                &mut totals,
                            );
                        }
                    }
                    sums.concat()
                        .concat()
                        .into_iter()
                        .zip(totals.concat().concat())
                        .for_each(|(sum, total)| sum.set(total));
                });
                ptx::await_copies();
                for (group, sums) in groups.into_iter().zip(&sums) {
                    self.store(sums, [first, end], group, (output, part));
                }
            });
        })
    }

    fn load(
        &self,
        bases: &[Global],
        [layer, group, lane]: [Int; 3],
        run: Int,
        wanted: Range<usize>,
    ) -> Vec<Decoder> {
        let (sizes, group) = (self.sizes, group.min(self.sizes[0].div_ceil(ROWS) - 1));
        match self.matrix {
            Matrix::Rows(encoding) => {
                let panel = Panel::new(
                    MatrixCall { encoding, sizes, layer: None },
                    bases[0],
                    [layer, group, lane],
                );
                panel
                    .load(run, wanted)
                    .into_iter()
                    .map(|it| Box::new(move || it.weights()) as Decoder)
                    .collect()
            }
            Matrix::Codes(codes) => {
                let runs = codes.load(bases, sizes, [group, lane, run], wanted);
                runs.into_iter().map(|it| Box::new(move || codes.weights(it)) as Decoder).collect()
            }
        }
    }

    /// Starts to copy a stage of the tile, with zeros past its tokens and past their columns.
    fn fetch(&self, input: Global, [first, end]: [Int; 2], run: Int, room: Shared) {
        let (chunks, each) = (self.sizes[1] / 8, STAGE * RUN / 8);
        let (own, member) = (Int::thread() / each, Int::thread() % each);
        let (chunk, room) = (run * (RUN / 8) + member, room.at(own, PITCH).at(member, 16));
        let (input, is_inside) = (input.at(chunk.min(chunks - 1), 16), chunk.lt(chunks));
        let guard = (self.tile() < WARPS * LANES / each).then(|| own.lt(self.tile()));
        for below in (0..self.tile()).step_by(WARPS * LANES / each) {
            let token = first + own + below;
            room.plus(below * PITCH).copy(
                guard,
                input.at(token.min(end - 1), 16 * chunks),
                is_inside.and(token.lt(end)),
            );
        }
    }

    fn multiply(
        &self,
        weights: [[[Int; 4]; 2]; PANELS],
        room: Shared,
        sums: &mut [Vec<[Real; 4]>; PANELS],
    ) {
        let [apart, step] =
            panel::spacing(matches!(self.matrix, Matrix::Rows(it) if it.is_quantized()));
        let room = room.at(Int::thread() % LANES / 4, PITCH).at(Int::thread() % 4, 2 * step);
        for half in 0..2 {
            for eight in 0..self.tile() / 8 {
                let tokens = room.plus(8 * eight * PITCH + 2 * half * apart).words();
                for (weights, sums) in weights.iter().zip(&mut *sums) {
                    sums[eight] = multiply(Float::BF16, weights[half], tokens, sums[eight]);
                }
            }
        }
    }

    fn store(
        &self,
        sums: &[[Real; 4]],
        [first, end]: [Int; 2],
        group: Int,
        (output, part): (Global, Int),
    ) {
        let (rows, float) =
            (self.sizes[0], if self.parts() > 1 { Float::F32 } else { self.result });
        let (row, first) =
            (group * ROWS + Int::thread() % LANES / 4 * 2, first + Int::thread() % 4 * 2);
        let (output, is_inside) =
            (output.at(row, float.size()), [0, 1].map(|at| (row + at).lt(rows)));
        for (eight, four) in sums.iter().enumerate() {
            for at in 0..2 {
                let (token, pair) = (first + (8 * eight + at), [four[at], four[2 + at]]);
                let (place, guard) =
                    (output.at(part * self.tokens + token, rows * float.size()), token.lt(end));
                match rows % 2 {
                    0 => place.store_pair(Some(guard.and(is_inside[0])), pair, float),
                    _ => (0..2).for_each(|at| {
                        place.plus(at * float.size()).store_real(
                            Some(guard.and(is_inside[at])),
                            pair[at],
                            float,
                        )
                    }),
                }
            }
        }
    }
}
