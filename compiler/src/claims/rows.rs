//! Running a batch one row at a time, for a model whose rows would otherwise share a quantization range.

use zmlc_runtime::{Array, DType, Role, Signature, artifact::Dimension};

use super::subject::{Subject, axes};
use crate::{
    Program, Result,
    ir::{Binary, Block, Compare, Graph, Node, Op, Region, ValueId},
    passes::{Builder, append},
};

/// A program like `bucket` that loops over `row`, in which the dimension is 1. Both have graphs.
pub(super) fn looped(bucket: &Subject, row: &Subject, dimension: &Dimension) -> Result<Program> {
    let [whole, one] = [bucket, row].map(|it| it.graph().expect("it was followed"));
    let (own, location, mut main) = (bucket.signature(), whole.location, Block::default());
    main.arguments = own_values(&mut main, &whole.main, &whole.main.arguments);
    main.captures = own_values(&mut main, &one.main, &one.main.captures);

    // The loop carries the row's number, then the outputs.
    let mut build = Builder { types: &mut main.types, nodes: &mut main.nodes, location };
    let mut carried = vec![index(&mut build, 0)];
    for output in own.outputs() {
        let zero = build.constant(Array::zeros(zmlc_runtime::Shape::scalar(output.shape.dtype()))?);
        carried.push(build.broadcast(zero, &Vec::from_iter(output.shape.sizes())));
    }
    let mut condition = Block::default();
    condition.arguments = own_values(&mut condition, &main, &carried);
    let mut body = condition.clone();

    let mut build = Builder { types: &mut condition.types, nodes: &mut condition.nodes, location };
    let (end, goes_on) = (index(&mut build, bucket.size(dimension)), build.value(DType::Bool, &[]));
    build.define(goes_on, Op::Compare(Compare::Lt), &[0, end]);
    condition.results = vec![goes_on];

    let captured = [&main.arguments[..], &main.captures].concat();
    body.captures = own_values(&mut body, &main, &captured);
    let mut given = body.captures.clone();
    let mut build = Builder { types: &mut body.types, nodes: &mut body.nodes, location };
    let (zero, step) = (index(&mut build, 0), index(&mut build, 1));
    let starts =
        |rank: usize, axis: usize| (0..rank).map(move |at| if at == axis { 0 } else { zero });
    for (value, input) in given.iter_mut().zip(row.signature().inputs()) {
        if let Some(axis) = axes(&dimension.inputs, &input.name).next() {
            let operands =
                Vec::from_iter([*value].into_iter().chain(starts(input.shape.rank(), axis)));
            *value = build.value(input.shape.dtype(), &Vec::from_iter(input.shape.sizes()));
            build.define(*value, Op::DynamicSlice, &operands);
        }
    }
    let made = append(&mut body, &one.main, &given, &[]);
    let mut build = Builder { types: &mut body.types, nodes: &mut body.nodes, location };
    body.results = vec![build.apply(Op::Binary(Binary::Add), &[0, step], &[])];
    for ((so_far, output), part) in (1..).zip(own.outputs()).zip(made) {
        let axis =
            axes(&dimension.outputs, &output.name).next().expect("a batch is on each output");
        let operands = [so_far, part].into_iter().chain(starts(output.shape.rank(), axis));
        let updated = build.value(output.shape.dtype(), &Vec::from_iter(output.shape.sizes()));
        build.define(updated, Op::DynamicUpdate, &Vec::from_iter(operands));
        body.results.push(updated);
    }

    let results = own_values(&mut main, &body, &body.results);
    main.results = results[1..].to_vec();
    let regions =
        vec![Region { block: condition, captured: Vec::new() }, Region { block: body, captured }];
    main.nodes.push(Node { op: Op::While, operands: carried, results, regions, location });

    let weights = row.signature().parameters().iter().filter(|it| it.role == Role::Weight);
    let signature =
        Signature::new(own.inputs().chain(weights).cloned().collect(), own.outputs().to_vec())?
            .with_custom_ops(own.custom_ops().to_vec());
    let graph = Graph { main, ..whole.clone() };
    Ok(Program::traced(graph.into(), signature).with_options(bucket.program.source()?.options))
}

/// New values of `block` with the types of these values of `other`.
fn own_values(block: &mut Block, other: &Block, values: &[ValueId]) -> Vec<ValueId> {
    other.shapes(values).into_iter().map(|shape| block.value(shape)).collect()
}

fn index(build: &mut Builder<'_>, value: usize) -> ValueId {
    build.constant(Array::scalar(value as i64))
}
