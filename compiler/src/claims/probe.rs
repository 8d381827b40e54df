//! Running two of an entry's programs on the same rows, and comparing what they give.

use std::collections::HashMap;

use fastrand::Rng;
use zmlc_runtime::{
    Array, DType, Executable, Parameter, Params, Platform, Scalar,
    artifact::{Declaration, Dimension},
    internal::{ffi::Bindings, window},
    shapes::{AlignedBytes, Escaped},
};

use super::{
    subject::{Subject, axes},
    values::{self, Content, Signs, Tolerance},
};
use crate::{
    Error, Program, Result,
    ir::{Block, Composite, Node, Op, Unary},
};

/// Runs programs on the CPU, which it opens when the first one needs it.
pub(crate) struct Runner<'a> {
    pub platform: Option<Platform>,
    pub ops: &'a Bindings,
    /// Gives a weight as its program takes it, if the artifact stores that.
    pub stored: &'a dyn Fn(&str) -> Option<Array>,
    pub params: Params,
}

impl Runner<'_> {
    pub fn load(&mut self, program: &Program) -> Result<Executable> {
        let platform = self.platform.clone().map_or_else(Platform::cpu, Ok)?;
        let platform = self.platform.insert(platform);
        for weight in program.signature().weights() {
            if self.params.get(&weight.name).is_none() {
                let mut rng = Rng::with_seed(self.params.iter().len() as u64);
                let stand_in = || values::weight(&weight.shape, &mut rng);
                let array = (self.stored)(&weight.name).map_or_else(stand_in, Ok)?;
                self.params.insert(&weight.name, platform.upload(&array)?);
            }
        }
        Ok(program.compile(platform)?.bind_ops(self.ops)?.bind(&self.params)?)
    }
}

/// The outputs, in the signature's order.
pub(crate) fn call(executable: &Executable, inputs: &[Array]) -> Result<Vec<Array>> {
    let (results, outputs) = (executable.call(inputs)?, executable.signature().outputs().iter());
    outputs.map(|output| Ok(results.get(&output.name)?.to_array()?)).collect()
}

/// A probe that failed.
pub(super) struct Mismatch {
    pub output: usize,
    /// At the smaller size, and at the larger.
    pub values: (Scalar, Scalar),
    /// Likewise.
    pub inputs: [Vec<Array>; 2],
    pub tolerance: Tolerance,
}

/// The probes of one dimension.
pub(super) struct Prober<'a, 'r> {
    pub runner: &'a mut Runner<'r>,
    pub dimension: &'a Dimension,
    /// All of the entry's.
    pub dimensions: &'a [Dimension],
    /// Whether its rows share a quantization range, which is put right later.
    pub is_quantized: bool,
    /// By the address of their subject.
    pub loaded: HashMap<*const Subject, Executable>,
}

impl Prober<'_, '_> {
    /// Gives `large` the inputs of `small`, with zeros after them. If the two are one, it gives it the
    /// same rows but the last, after another.
    pub fn compare(&mut self, [small, large]: [&Subject; 2]) -> Result<Option<Mismatch>> {
        let first = self.compare_with([small, large], None)?;
        if first.is_some() && self.dimension.declared == Declaration::Pad {
            for mask in self.float_masks(small) {
                if self.compare_with([small, large], Some(mask))?.is_none() {
                    return Ok(None);
                }
            }
        }
        Ok(first)
    }

    /// The float inputs that could be masks for another: they have nothing but dimensions.
    fn float_masks(&self, subject: &Subject) -> Vec<usize> {
        let is_bare = |input: &Parameter| {
            let is_dimension = |axis: usize| {
                self.dimensions
                    .iter()
                    .any(|it| axes(&it.inputs, &input.name).any(|own| own == axis))
            };
            input.shape.sizes().enumerate().all(|(axis, size)| size == 1 || is_dimension(axis))
        };
        let could_be = |(_, input): &(usize, &Parameter)| {
            input.shape.dtype().is_float()
                && axes(&self.dimension.inputs, &input.name).next().is_some()
                && is_bare(input)
                && !self.is_on_one_input()
        };
        subject.signature().inputs().enumerate().filter(could_be).map(|it| it.0).collect()
    }

    fn is_on_one_input(&self) -> bool {
        self.dimension.inputs.iter().all(|place| place.0 == self.dimension.inputs[0].0)
    }

    fn compare_with(
        &mut self,
        [small, large]: [&Subject; 2],
        mask: Option<usize>,
    ) -> Result<Option<Mismatch>> {
        let (mut rng, tolerance, mut is_tested) = (Rng::with_seed(1), self.tolerance(large), false);
        let (dimension, is_shifted) = (self.dimension, std::ptr::eq(small, large));
        // The part of an array that both calls have, and where that lies in the second call's.
        let shared = |places: &[(String, usize)], name: &str, array: &Array| {
            let mut common = Vec::from_iter(array.shape().sizes().map(|size| (0, size)));
            let mut there = common.clone();
            for axis in axes(places, name).filter(|_| is_shifted) {
                common[axis].1 -= 1;
                there[axis] = (1, common[axis].1);
            }
            [common, there]
        };
        let mut failure = None;
        for signs in [Signs::Both, Signs::Positive, Signs::Negative] {
            let mut inputs: [Vec<Array>; 2] = Default::default();
            let pairs = small.signature().inputs().zip(large.signature().inputs());
            for (at, (own, other)) in pairs.enumerate() {
                let content = self.content(small, own, mask == Some(at));
                let drawn = values::input(&own.shape, content, signs, &mut rng)?;
                let mut all = AlignedBytes::zeroed(other.shape.byte_size())?;
                if is_shifted {
                    let others = values::input(&other.shape, content, signs, &mut rng)?;
                    all.copy_from_slice(others.bytes());
                }
                let [_, there] = shared(&dimension.inputs, &own.name, &drawn);
                window::insert(&mut all, &other.shape, &there, &drawn);
                inputs[0].push(drawn);
                inputs[1].push(Array::from_bytes(other.shape.clone(), all)?);
            }
            let expected = match call(&self.load(small)?, &inputs[0]) {
                Ok(expected) => expected,
                Err(error) => {
                    failure = Some(error);
                    continue;
                }
            };
            let given = call(&self.load(large)?, &inputs[1])?;
            for (at, output) in small.signature().outputs().iter().enumerate() {
                let [common, there] = shared(&dimension.outputs, &output.name, &expected[at]);
                let shape =
                    zmlc_runtime::Shape::new(output.shape.dtype(), common.iter().map(|it| it.1));
                let expected = window::extract(&expected[at], &common, shape.clone())?;
                is_tested |=
                    shape.is_empty() || expected.scalars().any(|it| it.to_f64().is_finite());
                let given = window::extract(&given[at], &there, shape)?;
                if let Some(values) = tolerance.difference(&expected, &given) {
                    return Ok(Some(Mismatch { output: at, values, inputs, tolerance }));
                }
            }
        }
        let name = Escaped(&dimension.name);
        let untested = || Error::Invalid(format!("no result was finite on the probes of `{name}`"));
        if is_tested { Ok(None) } else { Err(failure.unwrap_or_else(untested)) }
    }

    /// An integer is drawn as a number only where it can be neither an index nor a mask.
    fn content(&self, subject: &Subject, input: &Parameter, is_mask: bool) -> Content {
        let (dtype, is_batch) =
            (input.shape.dtype(), self.dimension.declared == Declaration::Batch);
        let own = axes(&self.dimension.inputs, &input.name).last();
        let indexes = |node: &Node| matches!(node.op, Op::Gather(_) | Op::Scatter(_));
        let is_number = match dtype.integer_range() {
            None => !is_mask,
            Some(_) => {
                dtype != DType::Bool
                    && own.is_some()
                    && (is_batch || self.is_on_one_input())
                    && subject.graph().is_some_and(|graph| !graph.main.any(&indexes))
            }
        };
        match own {
            _ if is_number => Content::Numbers,
            Some(own) if is_batch => Content::Flags((0..input.shape.rank()).rfind(|&it| it != own)),
            _ => Content::Flags(own.or(input.shape.rank().checked_sub(1))),
        }
    }

    fn load(&mut self, subject: &Subject) -> Result<Executable> {
        if let Some(known) = self.loaded.get(&(subject as *const _)) {
            return Ok(known.clone());
        }
        let program = subject.graph().map(|graph| subject.runnable(graph.clone())).transpose()?;
        let executable = self.runner.load(program.as_ref().unwrap_or(&subject.program))?;
        Ok(self.loaded.entry(subject).or_insert(executable).clone())
    }

    /// That of the coarsest rounding in the program.
    fn tolerance(&self, subject: &Subject) -> Tolerance {
        fn of_type(dtype: DType) -> f64 {
            match dtype {
                DType::F16 => 5e-3,
                DType::BF16 => 3e-2,
                DType::F8E4M3FN | DType::F8E5M2 => 1e-1,
                _ => 2e-4,
            }
        }
        fn of_block(block: &Block) -> f64 {
            let of_node = |node: &Node| match &node.op {
                // The kernels round what meets such a weight to 8 bits.
                Op::Unary(Unary::Round | Unary::RoundAway)
                | Op::Composite(Composite::Decode(_) | Composite::Blocks { .. }) => 3e-2,
                _ => {
                    let own = node.results.iter().map(|&id| of_type(block.types[id].dtype()));
                    own.chain(node.regions.iter().map(|it| of_block(&it.block))).fold(0.0, f64::max)
                }
            };
            block.nodes.iter().map(of_node).fold(0.0, f64::max)
        }
        let outputs = subject.signature().outputs().iter().map(|it| of_type(it.shape.dtype()));
        let coarsest = outputs.chain(subject.graph().map(|it| of_block(&it.main)));
        Tolerance(coarsest.fold(if self.is_quantized { 0.15 } else { 0.0 }, f64::max))
    }
}
