//! Drawing a graph: its inputs and weights, the values so far, and a listing of them.
//!
//! Every value is f32, has unnamed axes and is continuous in the values before it, so a last bit
//! never grows into a different rounding or branch. Whatever is rounded comes from [`Fill::Signs`].

use std::{fmt, ops::Deref};

use fastrand::Rng;
use zmlc::{Spec, prelude::*, runtime::weights::Storage};

use super::{control, pointwise, products, sequences, spelled, views, windows};

/// The most elements of a value that a layer is given, and of one of its axes.
pub const MOST: usize = 20_000;
const LONGEST: usize = 150;

pub const F32: Storage = Storage::Dense(DType::F32);

/// Takes a value, and defines at least one more.
pub type Layer = fn(&mut Draw, Named) -> Named;

/// Layers with their odds in a graph of images, of sequences, and of both.
const LAYERS: [(Layer, [usize; 3]); 19] = [
    (products::linear, [1, 8, 3]),
    (products::gated, [0, 2, 1]),
    (products::rounded, [0, 4, 2]),
    (products::matmul, [1, 3, 3]),
    (products::dot_general, [0, 2, 4]),
    (windows::convolution, [20, 0, 6]),
    (windows::pool, [5, 0, 2]),
    (sequences::attention, [0, 5, 2]),
    (sequences::embedding, [0, 2, 1]),
    (pointwise::norm, [1, 4, 1]),
    (pointwise::activation, [1, 1, 1]),
    (pointwise::combine, [2, 1, 2]),
    (spelled::attention, [0, 4, 1]),
    (spelled::norm, [2, 3, 1]),
    (spelled::activation, [2, 2, 1]),
    (views::view, [3, 3, 5]),
    (control::branch, [1, 1, 1]),
    (control::repeat, [1, 1, 1]),
    (control::stacked, [1, 1, 1]),
];

/// A program, and what to call it with.
pub struct Graph {
    pub program: Program,
    pub weights: Weights,
    pub inputs: Vec<Array>,
    /// What the listing calls each result.
    pub results: Vec<String>,
    pub layers: usize,
    pub listing: String,
}

impl Graph {
    pub fn draw(seed: u64) -> Graph {
        // A trace is told its inputs beforehand, so a first one finds out which the seed draws.
        let Graph { program, inputs, .. } = Graph::with_inputs(seed, Vec::new());
        // A third of the graphs donate every input that a result can take the place of.
        let mut places = program.signature().outputs().to_vec();
        places.retain(|_| seed.is_multiple_of(3));
        let spec =
            |input: &Array| match places.iter().position(|place| place.shape == *input.shape()) {
                Some(at) => donated(places.remove(at).shape).placeholders(),
                None => input.shape().placeholders(),
            };
        Graph::with_inputs(seed, inputs.iter().map(spec).collect())
    }

    fn with_inputs(seed: u64, inputs: Vec<Tensor>) -> Graph {
        let mut rng = Rng::with_seed(seed);
        let (theme, channels_last) = (rng.usize(..3), rng.bool());
        let mut draw = Draw { rng, theme, channels_last, ..Draw::default() };
        let mut results = Vec::new();
        let function = |given| {
            draw.given = given;
            results = draw.whole();
            results.iter().map(|result| result.tensor).collect::<Vec<_>>()
        };
        let program = trace_fn(function, inputs);
        let results: Vec<String> = results.iter().map(Named::to_string).collect();
        draw.note(format!("return {}", results.join(", ")));
        let Draw { listing, inputs, stored, layers, .. } = draw;
        let program = program.unwrap_or_else(|error| panic!("seed {seed}: {error}\n{listing}"));
        Graph { program, weights: stored_weights(&stored), inputs, results, layers, listing }
    }
}

fn stored_weights(stored: &[(String, Array, Storage)]) -> Weights {
    let arrays = stored.iter().map(|(name, array, _)| (name.clone(), array.clone()));
    let storage = |name: &str| stored.iter().find(|it| it.0 == name).map(|it| it.2);
    Weights::from_arrays(arrays).stored_as(|name, _, _| storage(name)).unwrap()
}

/// A tensor that displays as its name in the listing.
#[derive(Clone, Copy)]
pub struct Named {
    pub tensor: Tensor,
    number: usize,
}

impl Named {
    pub fn sizes(self) -> Vec<usize> {
        self.shape().sizes().collect()
    }
}

impl Deref for Named {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.number)
    }
}

/// What an input or a weight holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fill {
    Between(f32, f32),
    /// Plus or minus this. Rounding to 8 bits or to a narrow float leaves such values alone.
    Signs(f32),
}

impl Fill {
    pub const UNIT: Fill = Fill::Between(-1.0, 1.0);

    /// For weights that keep the variance of the `count` values that each sum takes.
    pub fn summing(count: usize) -> Fill {
        let limit = (3.0 / count as f32).sqrt();
        Fill::Between(-limit, limit)
    }
}

#[derive(Default)]
pub struct Draw {
    pub rng: Rng,
    /// Where most images of this graph have their channels.
    pub channels_last: bool,
    /// How many bodies of loops and branches are open.
    pub depth: usize,
    theme: usize,
    /// Empty in the first trace, where weights stand in for the inputs.
    given: Vec<Tensor>,
    inputs: Vec<Array>,
    stored: Vec<(String, Array, Storage)>,
    weights: Vec<(Named, Fill, Storage)>,
    /// The values in scope, and the results of layers that no other layer has taken.
    values: Vec<Named>,
    unread: Vec<Named>,
    names: usize,
    layers: usize,
    listing: String,
}

impl Draw {
    fn whole(&mut self) -> Vec<Named> {
        let sizes = match self.theme {
            0 => windows::image_sizes(self),
            _ => (0..self.rng.usize(..3)).map(|_| self.few()).collect(),
        };
        let sizes = if self.theme == 0 { sizes } else { [sizes, vec![self.size()]].concat() };
        let first = self.input(&sizes, Fill::UNIT, DType::F32);
        self.values.push(first);
        for _ in 0..self.rng.usize(4..10) {
            let back = if self.one_in(4) { self.rng.usize(..self.values.len().min(8)) } else { 0 };
            let y = self.layer(self.values[self.values.len() - 1 - back]);
            self.unread.push(y);
        }
        if self.one_in(16) {
            let x = self.one_of(&self.values.clone());
            let y = products::crowd(self, x);
            self.unread.push(y);
            self.layers += 2;
        }
        let floats = self.weights.iter().map(|weight| weight.0);
        let mut results: Vec<Named> = self.values.iter().copied().chain(floats).collect();
        results.retain(|_| self.one_in(16));
        [results, self.unread.clone()].concat()
    }

    /// Applies a random layer.
    pub fn layer(&mut self, x: Named) -> Named {
        self.unread.retain(|value| value.number != x.number);
        self.layers += 1;
        let odds = LAYERS.iter().flat_map(|&(layer, odds)| vec![layer; odds[self.theme]]);
        let layer = self.one_of(&odds.collect::<Vec<_>>());
        let x = self.bounded(x);
        layer(self, x)
    }

    pub fn bounded(&mut self, mut x: Named) -> Named {
        loop {
            let (axis, size) = x.shape().sizes().enumerate().max_by_key(|it| it.1).unwrap();
            if x.shape().len() <= MOST && size <= LONGEST {
                return x;
            }
            let kept = (size / 2).min(LONGEST);
            x = self.define(x.slice(axis, ..kept), format!("{x}.slice({axis}, ..{kept})"));
        }
    }

    /// Records a body, whose values are out of scope after it.
    pub fn scoped<T>(&mut self, heading: String, body: impl FnOnce(&mut Draw) -> T) -> T {
        self.note(heading);
        let outer = (self.values.len(), self.unread.clone());
        self.depth += 1;
        let result = body(self);
        self.depth -= 1;
        self.values.truncate(outer.0);
        self.unread = outer.1;
        result
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.rng.usize(..count) == 0
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// A count of features or channels, often at the edge of a vector or a tile.
    pub fn size(&mut self) -> usize {
        self.one_of(&[1, 3, 8, 15, 16, 16, 17, 24, 32, 32, 33, 48, 64, 67])
    }

    /// A count of rows.
    pub fn few(&mut self) -> usize {
        self.one_of(&[1, 2, 3, 4, 5, 7, 13])
    }

    pub fn note(&mut self, line: String) {
        self.listing += &format!("{}{line}\n", "    ".repeat(self.depth + 1));
    }

    /// Lists a tensor that later layers do not get to use.
    pub fn name(&mut self, tensor: Tensor, how: String) -> Named {
        let named = Named { tensor, number: self.names };
        self.names += 1;
        self.note(format!("{named}: {} = {how}", tensor.shape()));
        named
    }

    /// Lists a value that they may use.
    pub fn define(&mut self, tensor: Tensor, how: String) -> Named {
        let named = self.name(tensor.unnamed(), how);
        self.values.push(named);
        named
    }

    fn array(&mut self, sizes: &[usize], fill: Fill, dtype: DType) -> Array {
        let shape = Shape::new(dtype, sizes.iter().copied());
        let mut rng = self.rng.fork();
        let values = (0..shape.len()).map(|_| match fill {
            Fill::Between(low, high) => low + (high - low) * rng.f32(),
            Fill::Signs(magnitude) => [magnitude, -magnitude][rng.usize(..2)],
        });
        Array::from_scalars(shape, values.map(f64::from)).unwrap()
    }

    pub fn input(&mut self, sizes: &[usize], fill: Fill, dtype: DType) -> Named {
        let array = self.array(sizes, fill, dtype);
        self.input_of(array, format!("{fill:?}"))
    }

    pub fn integer(&mut self, value: usize) -> Named {
        self.input_of(Array::scalar(value as i32), value.to_string())
    }

    pub fn input_of(&mut self, array: Array, content: String) -> Named {
        let at = self.inputs.len();
        let stand_in = || Tensor::weight(format!("input{at}"), array.shape().clone());
        let tensor = self.given.get(at).copied().unwrap_or_else(stand_in);
        self.inputs.push(array);
        self.name(tensor, format!("input of {content}"))
    }

    /// A weight as it is stored. Another layer may have it too.
    pub fn stored(&mut self, sizes: &[usize], fill: Fill, storage: Storage) -> Named {
        let fits = |it: &&(Named, _, _)| it.0.sizes() == sizes && (it.1, it.2) == (fill, storage);
        if let Some(&(shared, ..)) = self.weights.iter().find(fits)
            && self.one_in(3)
        {
            return shared;
        }
        let name = format!("w{}", self.stored.len());
        let entry = [(name.clone(), self.array(sizes, fill, DType::F32), storage)];
        let tensor = Tensor::load(&stored_weights(&entry).at(name), &()).unwrap();
        let named = self.name(tensor, format!("weight of {fill:?} as {storage:?}"));
        self.stored.extend(entry);
        self.weights.push((named, fill, storage));
        named
    }

    /// Floats that depend on weights alone, in any of the three dtypes.
    pub fn weight(&mut self, sizes: &[usize], fill: Fill) -> Named {
        let dtype = self.one_of(&[DType::F32, DType::F32, DType::F32, DType::F16, DType::BF16]);
        let (storage, mut stored) = (Storage::Dense(dtype), sizes.to_vec());
        match self.rng.usize(..20) {
            0 | 1 => {
                let last = stored.len() - 1;
                stored.swap(0, last);
                let w = self.stored(&stored, fill, storage);
                self.name(w.swap_axes(0, last), format!("{w}.swap_axes(0, {last})"))
            }
            2 => {
                stored.insert(0, 3);
                let w = self.stored(&stored, fill, storage);
                self.name(w.at(0, 1), format!("{w}.at(0, 1)"))
            }
            3 => {
                let axis = self.rng.usize(..sizes.len());
                stored[axis] += 3;
                let w = self.stored(&stored, fill, storage);
                self.name(w.slice(axis, 3..), format!("{w}.slice({axis}, 3..)"))
            }
            4 => {
                let [a, b] = [(); 2].map(|()| self.stored(sizes, fill, F32));
                self.name(
                    *a * 0.75 + b.reverse(0) * 0.25,
                    format!("{a} * 0.75 + {b}.reverse(0) * 0.25"),
                )
            }
            5 if sizes[0] > 1 => {
                let [a, b] = [1, sizes[0] - 1].map(|rows| {
                    stored[0] = rows;
                    self.stored(&stored, fill, storage)
                });
                self.name(Tensor::concat([*a, *b], 0), format!("concat({a}, {b}, 0)"))
            }
            6 => {
                let w = self.stored(sizes, fill, F32);
                let normed = *w * ((*w * *w).mean(0) + 1).rsqrt();
                self.name(normed, format!("{w} * rsqrt(({w} * {w}).mean(0) + 1)"))
            }
            _ => self.stored(sizes, fill, storage),
        }
    }

    /// What is multiplied with an activation: mostly a weight, and else an input.
    pub fn factor(&mut self, sizes: &[usize], summed: usize) -> Named {
        match self.one_in(6) {
            true => self.input(sizes, Fill::summing(summed), DType::F32),
            false => self.weight(sizes, Fill::summing(summed)),
        }
    }

    /// An f32 activation of these sizes: an earlier value if one has them, and else a new one.
    pub fn operand(&mut self, sizes: &[usize]) -> Named {
        let mut fitting = self.values.clone();
        fitting.retain(|value| value.sizes() == sizes);
        // The latest is usually what the operand will be combined with.
        if fitting.len() > 1 && !self.one_in(8) {
            fitting.pop();
            return self.one_of(&fitting);
        }
        if self.rng.bool() {
            return self.input(sizes, Fill::UNIT, DType::F32);
        }
        let earlier = self.one_of(&self.values.clone());
        views::fitted(self, earlier, sizes)
    }
}
