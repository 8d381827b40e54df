//! Seeded random numbers.

use std::ops::Range;

use zmlc_runtime::{Axis, DType, Shape, shape};

use super::{Operand, kinds::Kind};
use crate::{
    Tensor, Tree, Walk,
    error::{Fault, ensure},
    ir::Op,
    trace::{node::emit, site::op, turns},
};

/// A ThreeFry generator inside a program. The same seed gives the same numbers on every run.
///
/// Each draw advances it. One that a loop's body uses from outside gives other numbers at each
/// turn, and goes on after the loop. To go on across calls, make it an input and a result.
#[derive(Debug, Clone, Tree)]
pub struct Rng {
    state: State,
}

/// `u64[2]`: the key, and a counter.
#[derive(Debug, Clone, Copy)]
struct State(Tensor);

impl State {
    fn new(key: Tensor, counter: Tensor) -> State {
        State(Tensor::stack([key, counter].map(|it| it.convert(DType::U64)), 0, "_"))
    }

    /// It advances in the block that it is from, so that it outlives any that draws from it.
    fn draw(&mut self, words: &Shape) -> Result<Tensor, Fault> {
        let shapes = [self.0.shape.clone(), words.clone()];
        let drawn = turns::beside(self.0, || emit(Op::RandomBits, &[self.0]).results(shapes))?;
        self.0 = drawn[0];
        Ok(drawn[1])
    }

    /// Lends `user` a state that differs from turn to turn of every loop. Where this one comes from
    /// outside of some, that has a key which is drawn from it and mixed with their turns.
    fn for_this_turn<R>(
        &mut self,
        user: impl FnOnce(&mut State) -> Result<R, Fault>,
    ) -> Result<R, Fault> {
        let (turns, word) = (turns::since(self.0)?, shape![; u64]);
        if turns.is_empty() {
            return user(self);
        }
        let mix = |key, turn| State::new(key, turn).draw(&word);
        let key = turns.into_iter().try_fold(self.draw(&word)?, mix)?;
        user(&mut State::new(key, Tensor::new(0u64)))
    }
}

/// One that a loop's body hands to a call or to another loop must differ from turn to turn too.
impl Tree for State {
    fn map_tensors(&self, walk: &mut Walk<'_>) -> State {
        let mut state = *self;
        if walk.collects && turns::since(self.0).is_ok_and(|turns| !turns.is_empty()) {
            state.0 = op("Rng", &[], || state.for_this_turn(|own| Ok(own.0)));
        }
        State(walk.field("", &state.0))
    }
}

impl Rng {
    /// A generator for a seed: a Rust integer, or an integer scalar that is known at run time.
    #[doc = example!(Rng::new(7).bits(shape![4; u32]).eq(Rng::new(Tensor::new(7)).bits(shape![4; u32])).all(0) => "true")]
    #[track_caller]
    pub fn new(seed: impl Into<Operand>) -> Rng {
        let state = op("Rng::new", &[], || {
            let seed = seed.into().or_constant(DType::U64)?;
            ensure!(
                seed.rank() == 0 && seed.dtype().is_integer(),
                "the seed must be an integer scalar, not {seed}"
            );
            Ok(State::new(seed, Tensor::new(0u64)).0)
        });
        Rng { state: State(state) }
    }

    /// Describes a generator as an input of a trace. Its one array, `state`, is the seed and then 0.
    pub fn placeholder() -> Rng {
        Rng { state: State(Tensor::placeholder(shape![2; u64])) }
    }

    /// Integers whose bits are all uniform.
    #[doc = example!(Rng::new(1).bits(shape![4096; u8]).count_ones().convert(DType::F32).mean(0).round() => "4")]
    #[track_caller]
    pub fn bits(&mut self, shape: Shape) -> Tensor {
        op("bits", &[], || {
            Kind::Integer.check(shape.dtype())?;
            // The narrower types are not generated alike on all platforms.
            let word =
                shape.with_dtype(if shape.dtype().bits() == 64 { DType::U64 } else { DType::U32 });
            Ok(self.state.for_this_turn(|state| state.draw(&word))?.convert(shape.dtype()))
        })
    }

    /// Multiples of 2^-`digits` below 1, in f64 if that is the dtype and otherwise in f32.
    fn fraction(&mut self, shape: &Shape, digits: u32) -> Result<Tensor, Fault> {
        Kind::Float.check(shape.dtype())?;
        let (word, float) = if shape.dtype() == DType::F64 {
            (DType::U64, DType::F64)
        } else {
            (DType::U32, DType::F32)
        };
        Ok((self.bits(shape.with_dtype(word)) >> (word.bits() as u32 - digits)).convert(float)
            * 0.5f64.powi(digits as i32))
    }

    /// Strictly between 0 and 1, for functions that are infinite at the ends.
    fn open_fraction(&mut self, shape: &Shape) -> Result<Tensor, Fault> {
        let digits = if shape.dtype() == DType::F64 { 52 } else { 23 };
        Ok(self.fraction(shape, digits)? + 0.5f64.powi(digits as i32 + 1))
    }

    /// Floats from 0 up to, but never reaching, 1.
    #[doc = example!((Rng::new(1).uniform(shape![4096; f32]).mean(0) * 10).round() => "5")]
    #[track_caller]
    pub fn uniform(&mut self, shape: Shape) -> Tensor {
        // With more digits than the dtype has, a value could round up to 1.
        let digits = match shape.dtype() {
            DType::F64 => 53,
            DType::F32 => 24,
            DType::F16 => 11,
            DType::BF16 => 8,
            DType::F8E4M3FN => 4,
            _ => 3,
        };
        op("uniform", &[], || Ok(self.fraction(&shape, digits)?.convert(shape.dtype())))
    }

    /// Floats with mean 0 and variance 1.
    #[doc = example!((Rng::new(1).normal(shape![4096; f32]).std(0, 0) * 10).round() => "10")]
    #[track_caller]
    pub fn normal(&mut self, shape: Shape) -> Tensor {
        op("normal", &[], || {
            Ok((std::f64::consts::SQRT_2 * (2.0 * self.open_fraction(&shape)? - 1).erf_inv())
                .convert(shape.dtype()))
        })
    }

    /// Integers in a range. Their bias is at most the range's length over 2^64.
    #[doc = example!(Rng::new(1).integers(shape![4096; i8], -3..4).max(0) => "3")]
    #[track_caller]
    pub fn integers(&mut self, shape: Shape, range: Range<i64>) -> Tensor {
        op("integers", &[], || {
            let dtype = shape.dtype();
            Kind::Integer.check(dtype)?;
            let fits =
                |value: i64| dtype.integer_range().is_some_and(|all| all.contains(&value.into()));
            ensure!(
                !range.is_empty() && fits(range.start) && fits(range.end - 1),
                "{range:?} is empty or does not fit in {dtype}"
            );
            let offsets = self.bits(shape.with_dtype(DType::U64)) % range.end.abs_diff(range.start);
            Ok((offsets.convert(DType::I64) + range.start).convert(dtype))
        })
    }

    /// Bools that are true with the given probabilities.
    #[doc = example!(Rng::new(1).bernoulli(Tensor::new([0.0, 1.0])) => "[false, true]")]
    #[track_caller]
    pub fn bernoulli(&mut self, probabilities: Tensor) -> Tensor {
        op("bernoulli", &[probabilities], || {
            let draws = self.open_fraction(probabilities.shape)?;
            Ok(draws.lt(probabilities.convert(draws.dtype())))
        })
    }

    /// An `i32` position along `axis`, drawn with the probabilities that the softmax of `logits` gives.
    #[doc = example!(Rng::new(1).categorical(Tensor::new([-50.0, 50.0, 0.0]), 0) => "1")]
    #[track_caller]
    pub fn categorical<'a>(&mut self, logits: Tensor, axis: impl Into<Axis<'a>>) -> Tensor {
        op("categorical", &[logits], || {
            let gumbel = -(-self.open_fraction(logits.shape)?.log()).log();
            Ok((logits.convert(gumbel.dtype()) + gumbel).argmax(axis))
        })
    }
}
