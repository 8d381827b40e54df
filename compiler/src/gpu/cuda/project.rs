//! The kernel for a few tokens times matrices, with the norm before them, and the bias, activation, gate and residual after.
//!
//! A block makes 16 outputs of one branch. Its warps share out the columns, and each rounds its part of the tokens to bf16.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use zmlc_kernel_abi::{Activation, AffineCall, BranchCall, Float, NormCall};

use super::{
    panel::{self, Panel, ROWS, RUN, RUNS},
    ptx::{self, Address, Global, Int, Kernel, LANES, Real, Shared},
};

/// The tokens of one product on the tensor cores.
pub(super) const TILE: usize = 8;
/// The most warps in a block.
const WARPS: usize = 8;
/// The bytes of shared memory for one token in one warp. The extra 64 keep tokens in different banks.
const STAGED: usize = 2 * RUNS * RUN + 64;

/// Its operands are those of the CPU's call. The norm is not centered, and has no bias.
pub(super) struct Project {
    pub tokens: usize,
    pub norm: Option<NormCall>,
    /// Each with how many matrices are stacked in its first operand, and in its factor's.
    pub branches: Vec<(BranchCall, [usize; 2])>,
}

struct Affine {
    call: AffineCall,
    matrices: Global,
    layer: Int,
    bias: Option<(Global, Float)>,
}

struct Branch {
    /// The main one, then any factor.
    affines: Vec<Affine>,
    activation: Option<Activation>,
    residual: Option<Global>,
}

/// What the branches share.
#[derive(Clone, Copy)]
struct Frame {
    tokens: usize,
    depth: usize,
    warps: usize,
    /// The block's first token.
    first: Int,
    input: Global,
    norm: Option<(NormCall, Global)>,
    shared: Shared,
}

impl Project {
    pub fn kernel(&self) -> Kernel {
        let matrices = Vec::from_iter(self.branches.iter().map(|(it, _)| it.affine.matrix));
        let groups = Vec::from_iter(matrices.iter().map(|it| it.sizes[0].div_ceil(ROWS)));
        let (tokens, tiles, depth) =
            (self.tokens, self.tokens.div_ceil(TILE), matrices[0].sizes[1]);
        let (blocks, room) = (tiles * groups.iter().sum::<usize>(), tokens.min(TILE) * STAGED);
        let most = WARPS.min(ptx::SHARED / room);
        // As few as need no more turns.
        let chunks = depth.div_ceil(RUNS * RUN);
        let warps = chunks.div_ceil(chunks.div_ceil(most));

        Kernel::new("zmlc_project", [blocks, warps * LANES], warps * room, |shared| {
            let (input, norm) =
                (Global::parameter(), self.norm.map(|it| (it, Global::parameter())));
            let branches = Vec::from_iter(self.branches.iter().map(Branch::parameters));
            let outputs = Vec::from_iter(branches.iter().map(|_| Global::parameter()));
            // The tiles of a group run together, and so share its bytes in the cache.
            let (first, mut group) = (Int::block() % tiles * TILE, Int::block() / tiles);
            let frame = Frame { tokens, depth, warps, first, input, norm, shared };
            for ((branch, output), count) in branches.iter().zip(outputs).zip(groups) {
                group.lt(count).and(Int::Constant(u32::MAX).lt(group)).then(|| {
                    frame.multiply(branch, group);
                    ptx::sync_block();
                    frame.finish(branch, group, output);
                });
                group = group - count;
            }
        })
    }
}

impl Branch {
    fn parameters(&(call, stacked): &(BranchCall, [usize; 2])) -> Branch {
        let affine = |(call, stacked): (AffineCall, usize)| Affine {
            call,
            matrices: Global::parameter(),
            layer: match call.matrix.layer {
                Some(layer) => layer.into(),
                None => Global::parameter().words::<1>()[0].max(0).min(stacked - 1),
            },
            bias: call.bias.map(|float| (Global::parameter(), float)),
        };
        Branch {
            affines: [call.affine]
                .into_iter()
                .chain(call.factor)
                .zip(stacked)
                .map(affine)
                .collect(),
            activation: call.activation,
            residual: call.residual.then(Global::parameter),
        }
    }
}

impl Frame {
    fn tile(&self) -> usize {
        self.tokens.min(TILE)
    }

    /// Leaves in each warp's room for each token its sums for each matrix, and then its sum of squares.
    fn multiply(&self, branch: &Branch, group: Int) {
        let (warp, lane, tile) = (Int::thread() / LANES, Int::thread() % LANES, self.tile());
        let (pair, quarter, room) = (lane >> 2, lane & 3, self.shared.at(warp, tile * STAGED));
        let panel = |it: &Affine| {
            Panel::new(it.call.matrix, it.matrices.streamed(), [it.layer, group, lane])
        };
        let panels = Vec::from_iter(branch.affines.iter().map(panel));
        let sums = Vec::from_iter(panels.iter().map(|_| [0.0; 4].map(Real::variable)));
        let squares = Vec::from_iter((0..tile).map(|_| Real::variable(0.0)));
        let [apart, step] = panel::spacing(branch.affines[0].call.matrix.encoding.is_quantized());

        ptx::repeat(warp * RUNS, (self.depth / RUN).into(), self.warps * RUNS, |run| {
            let loaded = Vec::from_iter(panels.iter().map(|it| it.load(run, 0..RUNS)));
            let column = (run + pair) * RUN + quarter * step;
            self.stage([column, column + apart], room.at(lane, 16), &squares);
            ptx::sync_warp();
            let staged = room.at(pair.min(tile - 1), STAGED).at(quarter, 16);
            let tokens = Vec::from_iter((0..RUNS).map(|run| staged.plus(2 * RUN * run).words()));
            for (runs, sums) in loaded.iter().zip(&sums) {
                let total =
                    runs.iter().zip(&tokens).fold(*sums, |sums, (it, &x)| it.times(x, sums));
                sums.iter().zip(total).for_each(|(sum, total)| sum.set(total));
            }
            ptx::sync_warp();
        });

        for (index, sums) in sums.iter().enumerate() {
            for at in 0..tile.min(2) {
                let token = quarter * 2 + at;
                let place = room.at(token, STAGED).at(pair, 8).plus(4 * ROWS * index);
                place.store(Some(token.lt(tile)), &[sums[at].0, sums[2 + at].0]);
            }
        }
        for (token, square) in squares.iter().enumerate().filter(|_| self.norm.is_some()) {
            let total = square.across(1..LANES, |a, b| a + b);
            room.plus(STAGED * token + 8 * ROWS).store(Some(lane.lt(1)), &[total.0]);
        }
    }

    /// Puts four values of each token from each of `columns` into `room`, times the norm's weights. Past the end they are zeros.
    fn stage(&self, columns: [Int; 2], room: Shared, squares: &[Real]) {
        let is_inside = (!self.depth.is_multiple_of(RUNS * RUN)).then(|| columns[0].lt(self.depth));
        let columns = columns.map(|it| is_inside.map_or(it, |test| test.pick(it, 0)));
        let weights = self.norm.map(|(NormCall { weight, .. }, base)| {
            let four = |column| match weight {
                Float::F32 => base.at(column, 4).reals::<4>().to_vec(),
                _ => base.at(column, 2).words::<2>().map(|it| it.widened(weight)).concat(),
            };
            columns.map(four).concat()
        });
        for (at, &square) in squares.iter().enumerate() {
            let row = self.input.at((self.first + at).min(self.tokens - 1), 4 * self.depth);
            let values = columns.map(|column| row.at(column, 4).reals::<4>()).concat().into_iter();
            let mut values =
                Vec::from_iter(values.map(|it| is_inside.map_or(it, |test| test.select(it, 0.0))));
            if let Some(weights) = &weights {
                square.set(values.iter().fold(square, |sum, &it| it.times_plus(it, sum)));
                values.iter_mut().zip(weights).for_each(|(it, &weight)| *it = *it * weight);
            }
            let pairs = values.chunks(2).map(|it| it[0].narrowed(it[1], Float::BF16));
            room.plus(STAGED * at).store(None, &Vec::from_iter(pairs));
        }
    }

    /// A thread adds up the warps' sums for one output.
    fn finish(&self, branch: &Branch, group: Int, output: Global) {
        let (rows, tile) = (branch.affines[0].call.matrix.sizes[0], self.tile());
        let first = Int::thread() / LANES * LANES;
        ptx::repeat(first, (tile * ROWS).into(), self.warps * LANES, |first| {
            let index = first + Int::thread() % LANES;
            let (token, row) = (self.first + index / ROWS, group * ROWS + index % ROWS);
            let is_inside = row.lt(rows).and(token.lt(self.tokens)).and(index.lt(tile * ROWS));
            let (token, row) = (token.min(self.tokens - 1), row.min(rows - 1));
            let room = self.shared.at((index / ROWS).min(tile - 1), STAGED);
            let total = |place: Shared| {
                let parts =
                    (0..self.warps).map(|warp| place.plus(warp * tile * STAGED).real(Float::F32));
                parts.reduce(|sum, part| sum + part).expect("there is a warp")
            };
            let scale = self.norm.map(|(norm, _)| {
                total(room.plus(8 * ROWS)).times_plus(1.0 / self.depth as f32, norm.eps).rsqrt()
            });
            let outputs = branch.affines.iter().enumerate().map(|(at, affine)| {
                let sum = total(room.at(index % ROWS, 4).plus(4 * ROWS * at));
                let sum = scale.map_or(sum, |scale| sum * scale);
                let bias = affine.bias.map(|(base, float)| base.at(row, float.size()).real(float));
                let sum = bias.map_or(sum, |bias| sum + bias);
                branch.activation.filter(|_| at == 0).map_or(sum, |it| activated(it, sum))
            });
            let value = outputs.reduce(|main, factor| main * factor).expect("there is a matrix");
            let own = |base: Global| base.at(token, 4 * rows).at(row, 4);
            let value = branch.residual.map_or(value, |it| value + own(it).real(Float::F32));
            own(output).store(Some(is_inside), &[value.0]);
        });
    }
}

pub(super) fn sigmoid(x: Real) -> Real {
    Real::from(1.0) / ((x * -LOG2_E).exp2() + 1.0)
}

pub(super) fn activated(activation: Activation, x: Real) -> Real {
    let hard = || (x + 3.0).max(0.0).min(6.0) * (1.0 / 6.0);
    match activation {
        Activation::Relu => x.max(0.0),
        Activation::Silu => x * sigmoid(x),
        Activation::Gelu => {
            // Abramowitz and Stegun's 7.1.26, for the tail beyond |x|.
            let distance = x.max(x * -1.0) * FRAC_1_SQRT_2;
            let t = Real::from(1.0) / distance.times_plus(0.327_591_1, 1.0);
            let terms = [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
            let sum =
                terms.into_iter().fold(Real::from(1.061_405_4), |sum, it| sum.times_plus(t, it));
            let tail = sum * (distance * distance * -LOG2_E).exp2() * 0.5;
            x * x.lt(0.0).select(tail, Real::from(1.0) - tail)
        }
        Activation::GeluTanh => x * sigmoid((x * x).times_plus(0.044_715, 1.0) * x * 1.595_769),
        Activation::QuickGelu => x * sigmoid(x * 1.702),
        Activation::Clamp(low, high) => x.max(f32::from_bits(low)).min(f32::from_bits(high)),
        Activation::LeakyRelu(slope) => x.lt(0.0).select(x * f32::from_bits(slope), x),
        Activation::HardSigmoid => hard(),
        Activation::HardSwish => x * hard(),
        Activation::Sigmoid => sigmoid(x),
    }
}
