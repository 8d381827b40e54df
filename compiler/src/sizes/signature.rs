//! The signature of a bounded program, with what the runtime needs to pad its inputs and to cut its outputs.

use std::collections::HashMap;

use zmlc_runtime::{
    DType, Parameter, Range, Result, Role, Shape, Signature, Size,
    internal::{Extent, Function, Requirement, Varying},
    shapes::Step,
};

use super::bound::plain_shape;
use crate::{emit::stable_path, ir::Place};

pub(super) struct Needs {
    /// How many of the parameters come before the hidden one.
    pub count: usize,
    pub parameters: Vec<(DType, Vec<Size>)>,
    pub outputs: Vec<(DType, Vec<Size>)>,
    pub requirements: Vec<(Size, Place, &'static str)>,
    pub limit: Option<usize>,
}

/// Whether only the program can compute it.
pub(super) fn follows_data(size: Size) -> bool {
    size.symbols().iter().any(|it| it.serial > 0)
}

/// `hidden` has the ranges, and the name of one along which rows are independent.
pub(super) fn bounded(
    open: &Signature,
    needs: Needs,
    hidden: Option<(&Vec<Size>, Option<&str>)>,
) -> Result<Signature> {
    let named = |shape: &Shape, (dtype, sizes): &(DType, Vec<Size>)| {
        let bounds = plain_shape(*dtype, sizes);
        Shape::new(
            *dtype,
            shape.dims().iter().zip(bounds.sizes()).map(|(dim, size)| dim.with_size(size)),
        )
    };
    let (mut parameters, mut outputs) = (open.parameters().to_vec(), open.outputs().to_vec());
    parameters
        .iter_mut()
        .zip(&needs.parameters)
        .for_each(|(it, own)| it.shape = named(&it.shape, own));
    outputs.iter_mut().zip(&needs.outputs).for_each(|(it, own)| it.shape = named(&it.shape, own));

    let varying = hidden.map(|(ranges, batch)| {
        let (mut steps, mut known) = (Vec::new(), HashMap::new());
        let mut step = |size: Size| {
            let at = size.compute(&mut known, &mut |step| {
                steps.push(match step {
                    Step::Number(number) => (Function::Number, [number, 0, 0]),
                    Step::Symbol(it) => (
                        Function::Range,
                        [
                            ranges
                                .iter()
                                .position(|&range| range == Size::from(it))
                                .map_or(-1, |at| at as i64),
                            0,
                            0,
                        ],
                    ),
                    Step::Add([a, b]) => (Function::Add, [a, b, 0]),
                    Step::Multiply([a, b]) => (Function::Multiply, [a, b, 0]),
                    Step::Quotient([a, b]) => (Function::Quotient, [a, b, 0]),
                    Step::Least([a, b]) => (Function::Least, [a, b, 0]),
                    Step::Greatest([a, b]) => (Function::Greatest, [a, b, 0]),
                    Step::Choice(three) => (Function::Choice, three),
                });
                steps.len() as i64 - 1
            });
            at as usize
        };
        let is_input = |it: &(&Parameter, _)| it.0.role.is_input();
        let inputs = Vec::from_iter(
            open.parameters().iter().zip(&needs.parameters).filter(is_input).map(|it| it.1.clone()),
        );
        let [inputs, outputs] = [&inputs, &needs.outputs].map(|arrays| {
            let axes = arrays.iter().enumerate().flat_map(|(array, it)| {
                it.1.iter().enumerate().map(move |(axis, &size)| (array, axis, size))
            });
            let extent = |(array, axis, size): (usize, usize, Size)| Extent {
                array,
                axis,
                text: size.to_string(),
                step: (!follows_data(size)).then(|| step(size)),
            };
            axes.filter(|it| it.2.fixed().is_none()).map(extent).collect()
        });
        let requirement = |&(slack, place, problem): &(Size, Place, &str)| {
            let op = match place {
                Place::Label(label) => label.to_owned(),
                Place::Line(line) => format!("{}:{}", stable_path(line.file()), line.line()),
            };
            Requirement { op, problem: problem.into(), step: step(slack) }
        };
        let requirements = needs.requirements.iter().map(requirement).collect();
        let ranges = Vec::from_iter(
            ranges
                .iter()
                .filter_map(|it| it.symbol())
                .map(|it| Range::new(it.name.into(), it.least as usize, it.most.most() as usize)),
        );
        let batch = ranges.iter().position(|it| Some(&*it.name) == batch);
        Varying { ranges, steps, inputs, outputs, requirements, limit: needs.limit, batch }
    });
    if let Some(varying) = &varying {
        parameters
            .insert(needs.count, Parameter::new("sizes", varying.hidden_shape(), Role::Hidden));
    }
    Signature::new(parameters, outputs)?
        .with_custom_ops(open.custom_ops().to_vec())
        .with_varying(varying)
}
