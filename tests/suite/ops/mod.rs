//! Seeded property tests: each op is traced, run on run-time inputs, and compared with plain loops.

mod control;
mod elementwise;
mod indexing;
mod layers;
mod layout;
mod linalg;
mod pytorch;
mod reductions;
mod windows;

use std::cell::Cell;

use zmlc::{ops::Axis, prelude::*, runtime::Scalar};

use crate::support::{compiled, cpu, product_error};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// The reference's array: row-major `f64`s that stand for values of `dtype`.
#[derive(Debug, Clone)]
struct Nd {
    dtype: DType,
    dims: Vec<usize>,
    data: Vec<f64>,
}

/// Every index of an array with these sizes, in row-major order.
fn indices(dims: &[usize]) -> Vec<Vec<usize>> {
    dims.iter().fold(vec![vec![]], |all, &size| {
        all.iter().flat_map(|index| (0..size).map(move |i| [&index[..], &[i]].concat())).collect()
    })
}

fn with(index: &[usize], axis: usize, value: usize) -> Vec<usize> {
    [&index[..axis], &[value], &index[axis + 1..]].concat()
}

fn without(index: &[usize], axis: usize) -> Vec<usize> {
    [&index[..axis], &index[axis + 1..]].concat()
}

fn inserted(index: &[usize], axis: usize, value: usize) -> Vec<usize> {
    [&index[..axis], &[value], &index[axis..]].concat()
}

impl Nd {
    fn new(dtype: DType, dims: &[usize], mut value: impl FnMut(&[usize]) -> f64) -> Nd {
        Nd {
            dtype,
            dims: dims.into(),
            data: indices(dims).iter().map(|index| value(index)).collect(),
        }
    }

    fn offset(&self, index: &[usize]) -> usize {
        assert!(
            index.len() == self.dims.len()
                && index.iter().zip(&self.dims).all(|(i, size)| i < size)
        );
        index.iter().zip(&self.dims).fold(0, |offset, (i, size)| offset * size + i)
    }

    fn at(&self, index: &[usize]) -> f64 {
        self.data[self.offset(index)]
    }

    fn map(&self, dtype: DType, f: impl Fn(f64) -> f64) -> Nd {
        Nd::new(dtype, &self.dims, |index| f(self.at(index)))
    }

    /// The elements along `axis` that pass through `index`.
    fn line(&self, index: &[usize], axis: usize) -> Vec<f64> {
        (0..self.dims[axis]).map(|i| self.at(&with(index, axis, i))).collect()
    }

    fn reduce(&self, dtype: DType, axis: usize, f: impl Fn(Vec<f64>) -> f64) -> Nd {
        Nd::new(dtype, &without(&self.dims, axis), |index| {
            f(self.line(&inserted(index, axis, 0), axis))
        })
    }

    /// Replaces each line along `axis` by `len` values.
    fn relined(
        &self,
        dtype: DType,
        axis: usize,
        len: usize,
        f: impl Fn(Vec<f64>) -> Vec<f64>,
    ) -> Nd {
        Nd::new(dtype, &with(&self.dims, axis, len), |index| f(self.line(index, axis))[index[axis]])
    }

    fn array(&self) -> Array {
        Array::from_scalars(
            Shape::new(self.dtype, self.dims.iter().copied()),
            self.data.iter().copied(),
        )
        .unwrap()
    }
}

struct Gen(fastrand::Rng);

impl Gen {
    fn below(&mut self, end: usize) -> usize {
        self.0.usize(..end.max(1))
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Sizes of 0 and 1 are common.
    fn dims(&mut self, rank: usize) -> Vec<usize> {
        (0..rank).map(|_| self.pick(&[0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 9])).collect()
    }

    fn nonempty_dims(&mut self, rank: usize) -> Vec<usize> {
        self.dims(rank).into_iter().map(|size| size.max(1)).collect()
    }

    /// Small values that every dtype holds exactly, so ties are common.
    fn finite(&mut self, dtype: DType, dims: &[usize]) -> Nd {
        Nd::new(dtype, dims, |_| match dtype {
            DType::Bool => self.below(2) as f64,
            _ if dtype.is_unsigned_integer() => self.below(8) as f64,
            _ if dtype.is_integer() => self.below(15) as f64 - 7.0,
            _ => (self.below(15) as f64 - 7.0) / 2.0,
        })
    }

    /// The same, with some NaNs of both signs among floats.
    fn values(&mut self, dtype: DType, dims: &[usize]) -> Nd {
        let mut values = self.finite(dtype, dims);
        for value in values.data.iter_mut().filter(|_| dtype.is_float()) {
            *value = [f64::NAN, -f64::NAN].get(self.below(24)).copied().unwrap_or(*value);
        }
        values
    }

    fn some_values(&mut self, dtypes: &[DType]) -> Nd {
        let (dtype, rank) = (self.pick(dtypes), 1 + self.below(3));
        let dims = self.dims(rank);
        self.values(dtype, &dims)
    }

    /// An axis, and one of its three spellings.
    fn axis(&mut self, rank: usize) -> (usize, Axis<'static>) {
        let axis = self.below(rank);
        (axis, self.spell(axis, rank))
    }

    fn spell(&mut self, axis: usize, rank: usize) -> Axis<'static> {
        self.pick(&[
            Axis::Name(NAMES[axis]),
            Axis::Index(axis as isize),
            Axis::Index(axis as isize - rank as isize),
        ])
    }
}

thread_local! {
    /// Makes [`check`] compile its inputs in as constants, which XLA evaluates by other code.
    static CONSTANTS: Cell<bool> = const { Cell::new(false) };
}

/// Runs `case` once for each seed, and a third as often again on constants. `ZMLC_TEST_ROUNDS` multiplies their number, for a longer search.
fn seeded(cases: u64, case: impl Fn(&mut Gen)) {
    let rounds: u64 = std::env::var("ZMLC_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    for seed in 0..(cases + cases.div_ceil(3)) * rounds {
        CONSTANTS.set(seed >= cases * rounds);
        println!("seed {seed}, constants: {}", CONSTANTS.get());
        case(&mut Gen(fastrand::Rng::with_seed(seed)));
    }
}

/// A few rounding steps of each dtype, relative to the expected value or to 1.
fn tolerance(dtype: DType) -> f64 {
    match dtype.real() {
        DType::F64 => 1e-11,
        DType::F32 => 2e-5,
        DType::F16 => 2e-3,
        DType::BF16 => 1.6e-2,
        DType::F8E4M3FN => 0.0625,
        DType::F8E5M2 => 0.125,
        _ => 0.0,
    }
}

/// Traces `function` on inputs whose axes are named `a`, `b`, ..., runs it, and compares each result with its expectation.
#[track_caller]
fn check<const N: usize>(
    inputs: [&Nd; N],
    function: impl FnOnce([Tensor; N]) -> Vec<(Tensor, Nd)>,
) {
    let shapes = inputs
        .map(|input| Shape::new(input.dtype, NAMES.into_iter().zip(input.dims.iter().copied())));
    let mut expectations = Vec::new();
    let traced = |mut tensors: [Tensor; N]| {
        for (tensor, input) in tensors.iter_mut().zip(inputs).filter(|_| CONSTANTS.get()) {
            *tensor = Tensor::constant(&input.array()).reshape(tensor.shape().dims());
        }
        let results: Vec<Tensor>;
        (results, expectations) = function(tensors).into_iter().unzip();
        results
    };
    let program = trace_fn(traced, shapes).unwrap_or_else(|error| panic!("{error}"));
    let results = compiled(&program).unwrap().call(inputs.map(Nd::array)).unwrap();
    assert!(!expectations.is_empty());
    let multiplies = || {
        ["dot_general", "convolution"].iter().any(|op| program.stablehlo().unwrap().contains(op))
    };
    let rounding = Some(product_error()).filter(|&it| it > 0.0 && multiplies()).unwrap_or(0.0);
    for (index, ((_, result), expected)) in
        results.leaves().into_iter().zip(expectations).enumerate()
    {
        let got = result.to_array().unwrap();
        let same_type =
            got.dtype() == expected.dtype && got.shape().sizes().eq(expected.dims.iter().copied());
        let sizes = expected.data.iter().map(|it| it.abs()).filter(|it| it.is_finite());
        let slack = if expected.dtype.real() == DType::F32 {
            rounding * sizes.fold(1.0, f64::max)
        } else {
            0.0
        };
        let close = |(got, &want): (f64, &f64)| {
            got == want
                || (got.is_nan() && want.is_nan())
                || (want.is_finite()
                    && (got - want).abs()
                        <= tolerance(expected.dtype) * want.abs().max(1.0) + slack)
        };
        let agrees = same_type && got.scalars().map(Scalar::to_f64).zip(&expected.data).all(close);
        assert!(
            agrees,
            "result {index}\n     got: {got:?}\nexpected: {expected:?}\n  inputs: {inputs:?}"
        );
    }
}

/// NaN is larger than any number, and equal to itself.
fn order(a: f64, b: f64) -> std::cmp::Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

fn nan_max(a: f64, b: f64) -> f64 {
    if a.is_nan() || b.is_nan() { f64::NAN } else { a.max(b) }
}

fn nan_min(a: f64, b: f64) -> f64 {
    -nan_max(-a, -b)
}
