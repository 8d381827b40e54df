//! The op for each HLO instruction. XLA has checked their types, and the graph is verified afterwards.

use zmlc_runtime::{Array, Shape, shape};

use super::{
    lift::{Site, Value},
    literal,
    proto::{self, ConvAxes, Instruction, list},
};
use crate::{
    error::{Fault, ensure, refuse},
    ir::{
        Binary, Compare, Conv, Dot, Fft, Foreign, Op, Orientation, Precision, Unary, ValueId,
        WindowAxis,
    },
};

/// The custom calls that only say where a value should lie, of which one CPU has no choice.
const ANNOTATIONS: [&str; 4] =
    ["Sharding", "xla.sdy.FuncResultSharding", "annotate_device_placement", "LayoutConstraint"];

impl Site<'_> {
    pub fn lift(&mut self) -> Result<Value, Fault> {
        let it = self.instruction;
        ensure!(it.predecessors.is_empty(), "it is ordered by a control dependency");
        let (mut operands, axes) = (self.arrays(), list(&it.axes));
        let part = || Fault("a part of it is missing".into());
        let axis = axes.first().copied().ok_or_else(part);
        let op = match &*it.opcode {
            "constant" => {
                let literal = it.literal.as_ref().ok_or_else(part)?;
                return literal::constant(&mut self.build(), literal).map(Value::Array);
            }
            "copy" => return self.operands.pop().ok_or_else(part),
            "opt-barrier" if operands.is_empty() => return self.operands.pop().ok_or_else(part),
            "custom-call" if ANNOTATIONS.contains(&&*it.target) => {
                return Ok(Value::Array(self.exactly::<1>()?[0]));
            }
            "custom-call" => Op::Foreign(Box::new(custom_call(it, operands.len())?)),
            "gather" => return self.gather(it.gather.as_ref().ok_or_else(part)?),
            "scatter" => return self.scatter(it.scatter.as_ref().ok_or_else(part)?),
            "convolution" => return self.convolve(it.conv.as_ref().ok_or_else(part)?),
            "batch-norm-inference" => return self.batch_norm(),
            "dot" => {
                let axes = it.dot.as_ref().ok_or_else(part)?;
                operands = self.factors()?.into();
                Op::Dot(Dot {
                    batch: [list(&axes.left_batch), list(&axes.right_batch)],
                    summed: [list(&axes.left_summed), list(&axes.right_summed)],
                    precision: precision(&it.precision)?,
                })
            }
            "select" | "clamp" => {
                let sizes = list(&it.shape.sizes);
                operands.iter_mut().for_each(|id| *id = self.build().broadcast(*id, &sizes));
                if it.opcode == "select" { Op::Select } else { Op::Clamp }
            }
            "compare" if it.comparison == "TOTALORDER" => {
                Op::Foreign(Box::new(Foreign::TotalOrder(direction(it)?)))
            }
            "compare" => Op::Compare(direction(it)?),
            "iota" => Op::Iota { axis: axis? },
            "convert" => Op::Convert,
            "bitcast-convert" => Op::Bitcast,
            "reduce-precision" => Op::ReducePrecision {
                exponent_bits: it.exponent_bits.try_into().unwrap_or(u8::MAX),
                mantissa_bits: it.mantissa_bits.try_into().unwrap_or(u8::MAX),
            },
            "map" => Op::Map,
            "reshape" => Op::Reshape,
            "transpose" => Op::Transpose { order: axes },
            "broadcast" => Op::Broadcast { places: axes },
            "reverse" => Op::Reverse { axes },
            "concatenate" => Op::Concat { axis: axis? },
            "slice" => Op::Slice {
                starts: it.slice.iter().map(|range| range.start as usize).collect(),
                limits: it.slice.iter().map(|range| range.limit as usize).collect(),
                steps: it.slice.iter().map(|range| range.step as usize).collect(),
            },
            "dynamic-slice" => Op::DynamicSlice,
            "dynamic-update-slice" => Op::DynamicUpdate,
            "pad" => Op::Pad {
                low: it.padding.axes.iter().map(|axis| axis.low).collect(),
                high: it.padding.axes.iter().map(|axis| axis.high).collect(),
                interior: it.padding.axes.iter().map(|axis| axis.interior as usize).collect(),
            },
            "reduce" => Op::Reduce { axes },
            "reduce-window" => Op::ReduceWindow(window(it)),
            "select-and-scatter" => Op::SelectAndScatter(window(it)),
            "sort" => Op::Sort { axis: axis? },
            "topk" if it.largest => Op::TopK,
            "fft" => {
                let kinds = [Fft::Forward, Fft::Inverse, Fft::RealForward, Fft::RealInverse];
                let kind = *kinds.get(it.fft as usize).ok_or_else(part)?;
                Op::Fft { kind, lengths: list(&it.fft_lengths) }
            }
            "cholesky" if it.cholesky.lower => Op::Cholesky,
            "triangular-solve" => {
                let proto::Solve { left, lower, unit_diagonal, transpose } = it.solve;
                let matrix = match transpose {
                    2 => Orientation::Transposed,
                    3 => Orientation::Adjoint,
                    _ => Orientation::Plain,
                };
                Op::TriangularSolve { left, lower, unit_diagonal, matrix }
            }
            "rng-bit-generator" if it.algorithm == 1 => Op::RandomBits,
            "rng-bit-generator" => {
                Op::Foreign(Box::new(Foreign::RandomBits { philox: it.algorithm == 2 }))
            }
            "rng" => {
                let sizes = &it.shape.sizes;
                let sizes = Array::from_scalars(shape![sizes.len(); i64], sizes.iter().copied())?;
                operands.push(self.build().constant(sizes));
                Op::Foreign(Box::new(Foreign::Random { normal: it.distribution == 2 }))
            }
            "opt-barrier" => Op::Barrier,
            other => match unary(other).map(Op::Unary).or(binary(other).map(Op::Binary)) {
                Some(op) => op,
                None => refuse!("zmlc's graph has no such op"),
            },
        };
        self.emit(op, operands)
    }

    /// The operands of a product. Where their dtypes differ, both get the result's, as in XLA.
    fn factors(&mut self) -> Result<[ValueId; 2], Fault> {
        let factors @ [left, right] = self.exactly()?;
        if self.block.types[left].dtype() == self.block.types[right].dtype() {
            return Ok(factors);
        }
        let dtype = literal::shape(&self.instruction.shape)?.dtype();
        let holds = |id: &ValueId| {
            let own = self.block.types[*id].dtype();
            own == dtype || own.bits() < dtype.bits() || !own.is_float()
        };
        ensure!(factors.iter().all(holds), "an operand is more precise than the result");
        Ok(factors.map(|id| self.build().converted(id, dtype)))
    }

    fn convolve(&mut self, axes: &ConvAxes) -> Result<Value, Fault> {
        let (it, [mut input, mut filter]) = (self.instruction, self.factors()?);
        let roles = |first: [u64; 2], spatial: &[u64]| list(&[&first[..], spatial].concat());
        let window = window(it);
        let mut conv = Conv {
            input: roles([axes.input_batch, axes.input_features], &axes.input_spatial),
            filter: roles([axes.filter_outputs, axes.filter_inputs], &axes.filter_spatial),
            output: roles([axes.output_batch, axes.output_features], &axes.output_spatial),
            strides: window.iter().map(|axis| axis.stride).collect(),
            padding: window.iter().map(|axis| axis.padding).collect(),
            spread: window.iter().map(|axis| axis.spread).collect(),
            dilation: window.iter().map(|axis| axis.dilation).collect(),
            groups: it.feature_groups.max(1) as usize,
            precision: precision(&it.precision)?,
        };
        let reversed = it.window.axes.iter().zip(&conv.filter[2..]).filter(|it| it.0.reversed);
        let reversed: Vec<usize> = reversed.map(|it| *it.1).collect();
        if !reversed.is_empty() {
            let sizes = self.sizes(filter);
            filter = self.build().apply(Op::Reverse { axes: reversed }, &[filter], &sizes);
        }
        // Groups of images, as in a grouped filter's gradient, become groups of features.
        if let groups @ 2.. = it.batch_groups as usize {
            let mut build = self.build();
            let turned = build.transposed(input, &conv.input);
            let mut sizes = build.sizes(turned);
            sizes[0] /= groups;
            let split = build.reshaped(turned, &[&[groups], &sizes[..]].concat());
            let order = Vec::from_iter([1, 0].into_iter().chain(2..=sizes.len()));
            let inside = build.transposed(split, &order);
            sizes[1] *= groups;
            input = build.reshaped(inside, &sizes);
            (conv.input, conv.groups) = ((0..sizes.len()).collect(), groups);
        }
        self.emit(Op::Conv(conv), vec![input, filter])
    }

    fn batch_norm(&mut self) -> Result<Value, Fault> {
        let ([mut x, scale, offset, mean, variance], it) = (self.exactly()?, self.instruction);
        let (sizes, features, dtype) =
            (self.sizes(x), self.sizes(scale), self.block.types[x].dtype());
        let mut build = self.build();
        let eps = build.constant(Array::from_scalars(Shape::scalar(dtype), [it.epsilon])?);
        let eps = build.broadcast(eps, &features);
        let padded = build.apply(Op::Binary(Binary::Add), &[variance, eps], &features);
        let inverse = build.apply(Op::Unary(Unary::Rsqrt), &[padded], &features);
        let factor = build.apply(Op::Binary(Binary::Multiply), &[inverse, scale], &features);
        let steps = [(Binary::Subtract, mean), (Binary::Multiply, factor), (Binary::Add, offset)];
        for (function, vector) in steps {
            let places = vec![it.feature_axis as usize];
            let spread = build.apply(Op::Broadcast { places }, &[vector], &sizes);
            x = build.apply(Op::Binary(function), &[x, spread], &sizes);
        }
        Ok(Value::Array(x))
    }
}

/// `arrays` is how many its operands hold.
fn custom_call(it: &Instruction, arrays: usize) -> Result<Foreign, Fault> {
    let target = it.target.escape_debug();
    ensure!(it.callees.is_empty(), "`{target}` is given a function");
    let is_flat =
        arrays == it.operands.len() && it.shape.tuple.iter().all(|it| it.tuple.is_empty());
    ensure!(is_flat, "`{target}` takes or gives tuples");
    let is_row_major = it.operand_layouts.iter().chain([&it.shape]).all(|it| it.is_row_major());
    ensure!(is_row_major, "`{target}` asks for layouts that are not row-major");
    let Ok(config) = String::from_utf8(it.config.to_vec()) else {
        refuse!("the configuration of `{target}` is not text");
    };
    let pair =
        |it: &proto::Alias| (*it.result.first().unwrap_or(&0) as usize, it.parameter as usize);
    Ok(Foreign::Call {
        target: it.target.clone(),
        api_version: it.api_version,
        config,
        row_major: it.has_layouts,
        in_place: it.aliases.iter().map(pair).collect(),
        side_effects: it.side_effects,
    })
}

fn precision(precisions: &proto::Precisions) -> Result<Precision, Fault> {
    const F32_THROUGHOUT: i32 = 11;
    Ok(match (precisions.algorithm, precisions.operands.iter().max()) {
        (0, None | Some(0)) => Precision::Default,
        (0, Some(1)) => Precision::High,
        (0 | F32_THROUGHOUT, _) => Precision::Highest,
        _ => refuse!("it asks for an algorithm of its own"),
    })
}

fn window(it: &Instruction) -> Vec<WindowAxis> {
    let axis = |axis: &proto::WindowAxis| WindowAxis {
        size: axis.size as usize,
        stride: axis.stride as usize,
        padding: [axis.low, axis.high],
        dilation: axis.dilation as usize,
        spread: axis.spread as usize,
    };
    it.window.axes.iter().map(axis).collect()
}

fn direction(it: &Instruction) -> Result<Compare, Fault> {
    Ok(match &*it.direction {
        "EQ" => Compare::Eq,
        "NE" => Compare::Ne,
        "LT" => Compare::Lt,
        "LE" => Compare::Le,
        "GT" => Compare::Gt,
        "GE" => Compare::Ge,
        other => refuse!("it has the direction {other:?}"),
    })
}

fn unary(opcode: &str) -> Option<Unary> {
    Some(match opcode {
        "exponential" => Unary::Exp,
        "exponential-minus-one" => Unary::Expm1,
        "log" => Unary::Log,
        "log-plus-one" => Unary::Log1P,
        "sqrt" => Unary::Sqrt,
        "rsqrt" => Unary::Rsqrt,
        "cbrt" => Unary::Cbrt,
        "sine" => Unary::Sin,
        "cosine" => Unary::Cos,
        "tan" => Unary::Tan,
        "asin" => Unary::Asin,
        "acos" => Unary::Acos,
        "sinh" => Unary::Sinh,
        "cosh" => Unary::Cosh,
        "tanh" => Unary::Tanh,
        "asinh" => Unary::Asinh,
        "acosh" => Unary::Acosh,
        "atanh" => Unary::Atanh,
        "logistic" => Unary::Sigmoid,
        "erf" => Unary::Erf,
        "floor" => Unary::Floor,
        "ceil" => Unary::Ceil,
        "round-nearest-even" => Unary::Round,
        "round-nearest-afz" => Unary::RoundAway,
        "popcnt" => Unary::CountOnes,
        "count-leading-zeros" => Unary::LeadingZeros,
        "negate" => Unary::Negate,
        "not" => Unary::Not,
        "abs" => Unary::Abs,
        "sign" => Unary::Sign,
        "is-finite" => Unary::IsFinite,
        "real" => Unary::Real,
        "imag" => Unary::Imag,
        _ => return None,
    })
}

fn binary(opcode: &str) -> Option<Binary> {
    Some(match opcode {
        "add" => Binary::Add,
        "subtract" => Binary::Subtract,
        "multiply" => Binary::Multiply,
        "divide" => Binary::Divide,
        "remainder" => Binary::Remainder,
        "maximum" => Binary::Maximum,
        "minimum" => Binary::Minimum,
        "power" => Binary::Power,
        "atan2" => Binary::Atan2,
        "and" => Binary::And,
        "or" => Binary::Or,
        "xor" => Binary::Xor,
        "shift-left" => Binary::ShiftLeft,
        "shift-right-logical" => Binary::ShiftRightLogical,
        "shift-right-arithmetic" => Binary::ShiftRightArithmetic,
        "complex" => Binary::Complex,
        _ => return None,
    })
}
