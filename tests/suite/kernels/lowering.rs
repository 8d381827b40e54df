//! Checking what a program leaves to XLA, as well as its results.

use std::{cell::RefCell, collections::BTreeMap};

use zmlc::prelude::*;

use super::{both_ways, is_map, noise, traced};
use crate::support::*;

/// A convolution that computes a map counts as both. That map's name then ends in `, linked`.
fn unlinked(call: String) -> Vec<String> {
    match call.split_once(", then ").filter(|_| is_map(&call)) {
        Some((map, conv)) => {
            let count = map.split(' ').next().unwrap();
            vec![format!("{map}, linked"), format!("{count} x {conv}")]
        }
        None => vec![call],
    }
}

/// Makes random weights as a function asks for them.
#[derive(Default)]
pub struct Supply(RefCell<BTreeMap<String, Array>>);

impl Supply {
    /// Values from `-limit` to `limit`.
    pub fn scaled(&self, shape: Shape, limit: f64) -> Tensor {
        let mut arrays = self.0.borrow_mut();
        let (name, values) =
            (format!("w{}", arrays.len()), noise(100 + arrays.len() as u64, shape.clone()));
        let values = values.scalars().map(|value| value.to_f64() * limit);
        arrays.insert(name.clone(), Array::from_scalars(shape.clone(), values).unwrap());
        Tensor::weight(name, shape)
    }

    /// Scaled so that sums over all axes but the first stay near 1.
    pub fn weight(&self, sizes: &[usize]) -> Tensor {
        let depth = sizes[1..].iter().product::<usize>() as f64;
        self.scaled(Shape::new(DType::F32, sizes.iter().copied()), depth.sqrt().recip())
    }
}

/// A function that has run with kernels and without.
pub struct Lowering {
    /// Each kind of kernel call with its count, but for the maps.
    pub calls: Vec<String>,
    pub maps: Vec<String>,
    got: Vec<f32>,
    expected: Vec<f32>,
    /// The form that calls kernels, or the portable one if none is called.
    pub text: String,
}

impl Lowering {
    pub fn of(inputs: &[Array], function: impl FnOnce(&Supply, &[Tensor]) -> Tensor) -> Lowering {
        let supply = Supply::default();
        let program = traced(inputs, |x| vec![function(&supply, &x)]);
        let weights = Weights::from_arrays(supply.0.into_inner());
        let ([got, expected], calls) = both_ways(&program, &weights, inputs);

        let mut builder = Artifact::builder();
        builder.entry("f", &program).weights(&weights).platform(cpu()).target("portable").unwrap();
        let artifact = builder.build().unwrap();
        let bucket = &artifact.manifest().entries[0].buckets[0];
        let section = bucket.lowered.first().map_or(bucket.portable, |form| form.section);
        let text = String::from_utf8(artifact.section(section).unwrap().into()).unwrap();
        let (maps, calls) = calls.into_iter().flat_map(unlinked).partition(|call| is_map(call));
        Lowering { calls, maps, got, expected, text }
    }

    /// How many ops of a kind, such as `transpose`, XLA is given.
    pub fn count(&self, op: &str) -> usize {
        self.text.matches(&format!("\"stablehlo.{op}\"")).count()
    }

    /// The results agree to a share of the largest, and have NaN and each infinity in the same places.
    #[track_caller]
    pub fn assert_agrees(&self, share: f32) {
        let finite = self.expected.iter().filter(|value| value.is_finite());
        let tolerance = share * finite.fold(0f32, |largest, value| largest.max(value.abs()));
        assert!(tolerance > 0.0 && self.got.len() == self.expected.len());
        for (at, (&got, &expected)) in self.got.iter().zip(&self.expected).enumerate() {
            let same = got == expected || got.is_nan() && expected.is_nan();
            assert!(
                same || (got - expected).abs() <= tolerance,
                "value {at} is {got} instead of {expected}, with {:?}",
                self.calls
            );
        }
    }

    /// One kernel call, whose name has `name` in it, does all the heavy work.
    #[track_caller]
    pub fn assert_is_one_call(&self, name: &str) {
        let fits = |call: &str| call.starts_with("1 x ") && call.contains(name);
        assert!(
            matches!(&self.calls[..], [only] if fits(only)),
            "{:?} is not one {name:?}",
            self.calls
        );
        self.assert_nothing_heavy_is_left();
    }

    #[track_caller]
    pub fn assert_nothing_heavy_is_left(&self) {
        assert!(self.count("custom_call") > 0, "{}", self.text);
        let left = ["dot_general", "convolution", "reduce_window"].map(|op| self.count(op));
        assert_eq!(left, [0; 3], "{}", self.text);
    }

    /// For each result, its value with kernels and without.
    pub fn pairs(&self) -> impl Iterator<Item = (f32, f32)> {
        self.got.iter().copied().zip(self.expected.iter().copied())
    }
}

/// [`noise`] with a NaN near its start, an infinity in the middle and a negative one near its end.
pub fn spoiled(shape: Shape) -> Array {
    let mut values = noise(0, shape.clone()).to_vec::<f32>().unwrap();
    let len = values.len();
    (values[1], values[len / 2], values[len - 2]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    Array::new(shape, &values).unwrap()
}
