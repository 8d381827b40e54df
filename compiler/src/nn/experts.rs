use zmlc_runtime::{DType, shape};

use super::Linear;
use crate::{
    Module, Tensor, Tree,
    error::{Fault, ensure},
    ir::{Composite, Op},
    ops::kinds::Kind,
    trace::{
        node::{emit, region},
        site::op,
    },
    tree::rebuild,
    while_loop,
};

/// The most tokens that an expert takes at a time.
const BLOCK: usize = 64;

/// The gated MLPs of a mixture of experts, each `down(activation(gate(x)) * up(x))`, stacked along a first axis.
///
/// A call reads only the weights of the experts that its tokens chose.
///
/// ```
/// use zmlc_compiler::prelude::*;
///
/// let mixed = eval(|| {
///     let (ones, scales) = (Tensor::ones(shape![3, 1, 1; f32]), Tensor::new([[[1f32]], [[10.0]], [[100.0]]]));
///     let experts = nn::Experts::new(ones, ones, scales).with_activation(Tensor::relu);
///     experts.forward(Tensor::new([[1f32], [2.0]]), Tensor::new([[2, 0], [1, 2]]), Tensor::new([[0.5f32, 1.0], [1.0, 0.0]]))
/// })?;
/// assert_eq!(mixed.to_vec::<f32>()?, [51.0, 40.0]);
/// # Ok::<(), zmlc_compiler::Error>(())
/// ```
#[derive(Debug, Clone, Module)]
#[non_exhaustive]
pub struct Experts {
    /// Experts by hidden features by inputs.
    #[axes(e, out, d)]
    #[module(split = "out")]
    pub gate_proj: Tensor,
    /// Likewise.
    #[axes(e, out, d)]
    #[module(split = "out")]
    pub up_proj: Tensor,
    /// Experts by outputs by hidden features.
    #[axes(e, out, d)]
    #[module(split = "d")]
    pub down_proj: Tensor,
    /// SiLU by default.
    #[module(value = Tensor::silu)]
    pub activation: fn(Tensor) -> Tensor,
    /// For each of the three stacks, any bias of each expert. They are loaded from `gate_proj_bias` and so on.
    #[module(flatten, config = "bias")]
    biases: Beside,
    /// Likewise any [order of its columns](Linear::column_order), from `gate_proj_column_order`.
    #[module(flatten, config = "column_order")]
    orders: Beside,
    #[module(skip)]
    clamp: Option<[f64; 2]>,
}

/// What each of the three stacks may have beside it, with a row for each expert.
#[derive(Debug, Clone, Default, Module)]
#[module(config = &'static str)]
struct Beside {
    #[module(rename = format!("gate_proj_{config}"))]
    gate: Option<Tensor>,
    #[module(rename = format!("up_proj_{config}"))]
    up: Option<Tensor>,
    #[module(rename = format!("down_proj_{config}"))]
    down: Option<Tensor>,
}

impl Beside {
    fn all(&self) -> [Option<Tensor>; 3] {
        [self.gate, self.up, self.down]
    }
}

impl Experts {
    /// A layer with these stacks.
    pub fn new(gate_proj: Tensor, up_proj: Tensor, down_proj: Tensor) -> Experts {
        Experts {
            gate_proj,
            up_proj,
            down_proj,
            activation: Tensor::silu,
            biases: Beside::default(),
            orders: Beside::default(),
            clamp: None,
        }
    }

    /// The same weights with another activation.
    pub fn with_activation(self, activation: fn(Tensor) -> Tensor) -> Experts {
        Experts { activation, ..self }
    }

    /// The same weights with gpt-oss's gate: `g * sigmoid(slope * g) * (u + 1)`, where `g` is at most `limit`, and `u` within it on both sides.
    pub fn clamped(self, slope: f64, limit: f64) -> Experts {
        Experts { clamp: Some([slope, limit]), ..self }
    }

    /// The MLP, where `times` multiplies by one of the three stacks.
    fn through(&self, x: Tensor, mut times: impl FnMut(usize, Tensor) -> Tensor) -> Tensor {
        let hidden = match self.clamp {
            None => (self.activation)(times(0, x)) * times(1, x),
            Some([slope, limit]) => {
                let gate = times(0, x).minimum(limit);
                gate * (gate * slope).sigmoid() * (times(1, x).clamp(-limit, limit) + 1)
            }
        };
        times(2, hidden)
    }

    /// For each row of `x`, the sum of the results of its `choices`, times their `weights`.
    ///
    /// Both have a row for each token, as [`top_k`](Tensor::top_k) of a router's scores gives them. A choice
    /// outside the experts takes the nearest one.
    #[track_caller]
    pub fn forward(&self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor {
        op("Experts", &[x, choices, weights], || {
            let stacks = [self.gate_proj, self.up_proj, self.down_proj];
            ensure!(
                stacks
                    .iter()
                    .all(|it| it.rank() == 3 && it.dim(0) == self.up_proj.dim(0) && it.dim(0) > 0),
                "the three stacks must hold a matrix for each expert"
            );
            Kind::Integer.check(choices.dtype())?;
            ensure!(
                [x, choices].map(Tensor::rank) == [2, 2]
                    && choices.dim(0) == x.dim(0)
                    && choices.shape.sizes().eq(weights.shape.sizes())
                    && !choices.shape.is_empty(),
                "it takes a row of features, of choices and of weights for each token"
            );
            let (rows, [tokens, each]) = (x.unnamed(), [0, 1].map(|axis| choices.dim(axis)));
            let chosen = choices.flatten().convert(DType::I32).clamp(0, self.up_proj.dim(0) - 1);
            let results = match tokens {
                1 => Tensor::concat(chosen.unstack(0).into_iter().map(|it| self.one(it, rows)), 0),
                _ => self.marked(self.in_turns(rows, chosen), rows, chosen)?,
            };
            let results = results.reshape([tokens, each, self.down_proj.dim(1)]);
            let mixed = (results * weights.unnamed().convert(x.dtype()).unsqueeze(-1)).sum(1);
            // The tokens are sorted among each other, but none changes another's result.
            let mixed = match tokens {
                1 => mixed,
                _ => mixed.stands_for(Composite::Rowwise, &[x, choices, weights])?,
            };
            Ok(mixed
                .reshape([x.shape.dims()[0].clone(), x.shape.dims()[1].with_size(mixed.dim(1))]))
        })
    }

    fn one(&self, expert: Tensor, rows: Tensor) -> Tensor {
        let (stacks, of) =
            ([self.gate_proj, self.up_proj, self.down_proj], |all: Option<Tensor>| {
                all.map(|it| it.picked(expert))
            });
        self.through(rows, |at, x| {
            Linear {
                weight: stacks[at].picked(expert),
                bias: of(self.biases.all()[at]),
                column_order: of(self.orders.all()[at]),
            }
            .forward(x)
        })
    }

    /// A result for each of `chosen`. They are sorted by expert, and a loop takes a block of one expert's at a time.
    fn in_turns(&self, rows: Tensor, chosen: Tensor) -> Tensor {
        let (total, experts) = (chosen.dim(0), self.up_proj.dim(0));
        let block = total.div_ceil(experts).next_power_of_two().min(BLOCK);
        let [order, ends] = self.sorting(chosen);
        let sorted = chosen.take(0, order);
        let inputs = rows.take(0, order.pad(0, 0, block as isize - 1, 0) / (total / rows.dim(0)));
        let empty = Tensor::zeros(shape![total + block - 1, self.down_proj.dim(1); rows.dtype()]);
        let (_, results) = while_loop(
            (Tensor::new(0), empty),
            |(at, _)| at.lt(total),
            |(at, results)| {
                let expert = sorted.picked(at);
                // Rows past the expert's last are the next one's, which writes over them.
                let done = self.one(expert, inputs.dynamic_slice(0, at, block));
                ((at + block).minimum(ends.picked(expert)), results.dynamic_update(done, [(0, at)]))
            },
        );
        results.take(0, order.argsort(0))
    }

    /// The order that sorts `chosen`, and where each expert's then end.
    fn sorting(&self, chosen: Tensor) -> [Tensor; 2] {
        let experts = Tensor::arange(self.up_proj.dim(0), DType::I32).unsqueeze(-1);
        [chosen.argsort(0), experts.ge(chosen).convert(DType::I32).sum(-1)]
    }

    /// The same `results`, known to be those of three products that each take all the experts.
    fn marked(&self, results: Tensor, rows: Tensor, chosen: Tensor) -> Result<Tensor, Fault> {
        let (stacks, mut inputs, mut formats) =
            ([self.gate_proj, self.up_proj, self.down_proj], vec![rows, chosen], Vec::new());
        for stack in stacks {
            let (stored, format) = stack.blocks()?.unzip();
            inputs.push(stored.unwrap_or(stack));
            formats.push(format);
        }
        inputs.extend((self.biases.clone(), self.orders.clone()).tensors());
        let (grouped, ()) = region(inputs.iter().map(|it| it.shape.unnamed()), |given| {
            let ([order, ends], (biases, orders)) = (
                self.sorting(given[1]),
                rebuild(&(self.biases.clone(), self.orders.clone()), given[5..].iter().copied()),
            );
            let own = |all: Tensor| all.take(0, given[1].take(0, order));
            let times = |at: usize, x: Tensor| {
                let (x, result) = (
                    orders.all()[at].map_or(x, |it| x.take_along(1, own(it))),
                    shape![x.dim(0), stacks[at].dim(1); x.dtype()],
                );
                let y = op("Experts", &[x], || {
                    emit(Op::Grouped(formats[at]), &[x, given[2 + at], ends]).result(result)
                });
                biases.all()[at].map_or(y, |it| y + own(it).convert(y.dtype()))
            };
            let sorted = given[0].take(0, order / (chosen.dim(0) / rows.dim(0)));
            Ok((vec![self.through(sorted, times).take(0, order.argsort(0))], ()))
        })?;
        inputs.push(results);
        emit(Op::Composite(Composite::Experts), &inputs)
            .region(grouped)
            .result(results.shape.clone())
    }
}
