//! RNN, GRU and LSTM. The inputs of all steps are multiplied at once, before the loop.

use super::sizes::number;
use zmlc_compiler::{Tensor, nn::Linear, scan};
use zmlc_runtime::{DType, Shape};

use super::{
    Operator,
    activation::Activation,
    index::reverse_sequences,
    many,
    sizes::{along, biased, dims, sizes, wide},
};
use crate::{
    call::Call,
    fault::{Result, ensure},
};

pub(super) const OPERATORS: &[Operator] = &[
    many(
        "GRU",
        "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        |n| {
            let cell = if n.flag("linear_before_reset")? { Cell::GruResetAfter } else { Cell::Gru };
            run(n, cell, n.first()?)
        },
    ),
    many(
        "LSTM",
        "activation_alpha activation_beta activations clip direction hidden_size input_forget layout",
        |n| lstm(n, n.first()?),
    ),
    many(
        "RNN",
        "activation_alpha activation_beta activations clip direction hidden_size layout",
        |n| run(n, Cell::Plain, n.first()?),
    ),
];

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain,
    Gru,
    /// Resets after the product, as PyTorch does.
    GruResetAfter,
    Lstm {
        is_coupled: bool,
    },
}

impl Cell {
    fn kernel(self) -> Option<zmlc_compiler::Cell> {
        match self {
            Cell::Plain => Some(zmlc_compiler::Cell::Plain),
            Cell::GruResetAfter => Some(zmlc_compiler::Cell::Gru),
            Cell::Lstm { is_coupled: false } => Some(zmlc_compiler::Cell::Lstm),
            _ => None,
        }
    }

    /// The number of gates, and the default activations.
    fn form(self) -> (usize, &'static [&'static str]) {
        match self {
            Cell::Plain => (1, &["Tanh"]),
            Cell::Gru | Cell::GruResetAfter => (3, &["Sigmoid", "Tanh"]),
            Cell::Lstm { .. } => (4, &["Sigmoid", "Tanh", "Tanh"]),
        }
    }
}

/// One direction's weights.
struct Layer<'a> {
    cell: Cell,
    activations: &'a [Activation],
    clip: Option<f64>,
    recurrent: Linear,
    peepholes: Option<Tensor>,
}

impl Layer<'_> {
    /// From a step's projected input and the state, to the next state.
    fn step(&self, input: Tensor, state: &[Tensor]) -> Vec<Tensor> {
        let clipped = |x: Tensor| self.clip.map_or(x, |clip| x.clamp(-clip, clip));
        let (activate, hidden) =
            (|index: usize, x| self.activations[index].apply(clipped(x)), state[0]);
        match self.cell {
            Cell::Plain => vec![activate(0, input + self.recurrent.forward(hidden))],
            Cell::Gru | Cell::GruResetAfter => {
                let (own, size) = (input.chunk::<3>(-1), hidden.dim(-1));
                let rows = |rows: std::ops::Range<usize>| {
                    let bias = self.recurrent.bias.map(|bias| bias.slice(0, rows.clone()));
                    Linear::new(self.recurrent.weight.slice(0, rows), bias)
                };
                let gates =
                    if self.cell == Cell::Gru { rows(0..2 * size) } else { self.recurrent.clone() }
                        .forward(hidden);
                let gate = |at: usize| gates.slice(-1, at * size..(at + 1) * size);
                let [update, reset] = [0, 1].map(|at| activate(0, own[at] + gate(at)));
                let past = if self.cell == Cell::Gru {
                    rows(2 * size..3 * size).forward(reset * hidden)
                } else {
                    reset * gate(2)
                };
                vec![(1.0 - update) * activate(1, own[2] + past) + update * hidden]
            }
            Cell::Lstm { is_coupled } => {
                let [admit, output, forget, fresh] =
                    (input + self.recurrent.forward(hidden)).chunk(-1);
                let gate = |x: Tensor, at: usize, cell: Tensor| {
                    activate(0, self.peepholes.map_or(x, |all| x + all.chunk::<3>(0)[at] * cell))
                };
                let admit = gate(admit, 0, state[1]);
                let forget = if is_coupled { 1.0 - admit } else { gate(forget, 2, state[1]) };
                let cell = forget * state[1] + admit * activate(1, fresh);
                vec![gate(output, 1, cell) * self.activations[2].apply(cell), cell]
            }
        }
    }
}

pub(super) fn lstm(n: &Call<'_, '_>, tensors: [Tensor; 3]) -> Result<Vec<Tensor>> {
    run(n, Cell::Lstm { is_coupled: n.flag("input_forget")? }, tensors)
}

fn activations(
    n: &Call<'_, '_>,
    defaults: &[&'static str],
    directions: usize,
) -> Result<Vec<Activation>> {
    let names: Vec<&str> = n.or("activations", defaults.repeat(directions))?;
    ensure!(names.len() >= defaults.len() * directions, "it has too few activations");
    let mut alphas = n.or::<Vec<f64>>("activation_alpha", Vec::new())?.into_iter();
    let mut betas = n.or::<Vec<f64>>("activation_beta", Vec::new())?.into_iter();
    names
        .into_iter()
        .map(|name| Activation::named(name, || alphas.next(), || betas.next()))
        .collect()
}

fn run(
    n: &Call<'_, '_>,
    cell: Cell,
    [given, weights, recurrent]: [Tensor; 3],
) -> Result<Vec<Tensor>> {
    let (batch_first, (gates, defaults)) = (n.flag("layout")?, cell.form());
    let time_first = |x: Tensor| wide(if batch_first { x.swap_axes(0, 1) } else { x });
    let directions: [(_, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (x, directions) = (time_first(given), n.choice("direction", &directions)?);
    let ([steps, batch, _], [_, _, size]) = (dims(x)?, dims(recurrent)?);
    ensure!(
        sizes(recurrent)
            == [directions.len(), number(size * gates)?, n.or("hidden_size", number(size)?)?],
        "its recurrent weights {recurrent} do not fit its directions and hidden size"
    );
    let (activations, lengths) = (
        activations(n, defaults, directions.len())?,
        n.optional(4)?.map(|it| it.check_length(steps).convert(DType::I32)),
    );
    let is_lstm = matches!(cell, Cell::Lstm { .. });
    let zeros = Tensor::zeros(Shape::new(x.dtype(), [directions.len().into(), batch, size]));
    let initial = (5..if is_lstm { 7 } else { 6 })
        .map(|index| Ok(n.optional(index)?.map_or(zeros, time_first)));
    let initial = initial.collect::<Result<Vec<_>>>()?;

    let names: Vec<&str> = n.or("activations", Vec::new())?;
    let is_usual = names.iter().zip(defaults.iter().cycle()).all(|(name, usual)| name == usual)
        && n.get::<f64>("clip")?.is_none()
        && !n.has(4)
        && !n.has(7);
    let kernel = cell.kernel().filter(|_| is_usual && steps.least() > 0 && x.dtype() == DType::F32);

    let mut results = vec![Vec::new(); 1 + initial.len()];
    for (index, (&is_backwards, activations)) in
        directions.iter().zip(activations.chunks(defaults.len())).enumerate()
    {
        let own = |x: Tensor| wide(x.at(0, index as isize));
        let turned = |x: Tensor| match (is_backwards, lengths) {
            (false, _) => x,
            (true, None) => x.reverse(0),
            (true, Some(lengths)) => reverse_sequences(x, 0, along(lengths, 1, 3)),
        };
        let biases = n.optional(3)?.map(|biases| own(biases).chunk::<2>(0));
        let (recurrent, peepholes) =
            (Linear::new(own(recurrent), biases.map(|it| it[1])), n.optional(7)?.map(own));
        let layer = Layer { cell, activations, clip: n.get("clip")?, recurrent, peepholes };
        let inputs =
            biased(Linear::new(own(weights), None).forward(turned(x)), biases.map(|it| it[0]));
        let advance = |state: Vec<Tensor>, &(input, step): &(Tensor, Tensor)| {
            let next = layer.step(input, &state);
            let Some(is_live) = lengths.map(|lengths| along(step.lt(lengths), 0, 2)) else {
                return (next.clone(), next[0]);
            };
            (
                next.iter().zip(state).map(|(&new, old)| is_live.select(new, old)).collect(),
                is_live.select(next[0], 0),
            )
        };
        let first: Vec<Tensor> = initial.iter().copied().map(own).collect();
        let (mut last, mut all) =
            scan(first.clone(), &(inputs, Tensor::arange(steps, DType::I32)), 0, advance);
        let Linear { weight, bias, .. } = layer.recurrent;
        let has_sizes = first.iter().all(|it| sizes(*it) == [batch, size])
            && sizes(inputs) == [steps, batch, size * gates];
        if let Some(kernel) =
            kernel.filter(|_| has_sizes && bias.is_none_or(|it| sizes(it) == [size * gates]))
        {
            let bias =
                bias.unwrap_or_else(|| Tensor::zeros(Shape::new(DType::F32, [size * gates])));
            let parts = [all].into_iter().chain(last.get(1).map(|it| it.unsqueeze(0)));
            let states = Tensor::concat(parts.map(Tensor::unnamed).collect::<Vec<_>>(), 0);
            let states = states.states_of(kernel, &[&[inputs, weight, bias], &first[..]].concat());
            all = states.slice(0, ..steps);
            last =
                (0..last.len()).map(|at| states.at(0, at as isize - last.len() as isize)).collect();
        }
        results
            .iter_mut()
            .zip([turned(all)].into_iter().chain(last))
            .for_each(|(list, result)| list.push(result));
    }
    let stacked =
        results.into_iter().map(|list| Tensor::stack(list, -3, "_").convert(given.dtype()));
    Ok(stacked.map(|y| if batch_first { y.move_axis(-2, 0) } else { y }).collect())
}
