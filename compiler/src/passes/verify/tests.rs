use zmlc_runtime::{DType, shape};

use super::verify;
use crate::{
    Tensor, cond, intern,
    ir::{Graph, KernelCall, Op},
    ops::{Convolution, Window},
    passes::testing::{overwrite, traced},
    while_loop,
};

/// `graph` is sound, and has the `expected` fault after `spoil`.
#[track_caller]
fn catches(mut graph: Graph, spoil: impl FnOnce(&mut Graph), expected: &str) {
    verify(&graph).unwrap();
    spoil(&mut graph);
    let fault = verify(&graph).expect_err(expected).0;
    assert!(fault.contains(expected), "{fault}");
}

fn of(function: impl FnOnce(Tensor) -> Tensor) -> Graph {
    traced([shape![2, 3; f32]], |x| vec![function(x[0])])
}

fn last_op(graph: &mut Graph) -> &mut Op {
    &mut graph.main.nodes.last_mut().unwrap().op
}

#[test]
fn values_are_defined_once_and_before_their_use() {
    let chain = || of(|x| x.exp().sin());
    catches(chain(), |graph| graph.main.nodes.reverse(), "value 1 is used before");
    catches(chain(), |graph| drop(graph.main.nodes.pop()), "value 2 is used before");
    catches(chain(), |graph| graph.main.nodes[1].results[0] = 1, "value 1 is defined twice");
    catches(chain(), |graph| graph.main.nodes[1].results[0] = 9, "value 9 has no type");
    let branch = of(|x| cond(x.sum(..).gt(0), || x, || -x));
    let captures_itself = |graph: &mut Graph| {
        let node = graph.main.nodes.last_mut().unwrap();
        node.regions[0].captured[0] = node.results[0];
    };
    catches(branch, captures_itself, "is used before");
}

#[test]
fn results_have_the_types_that_their_ops_give() {
    let functions: [fn(Tensor) -> Tensor; 14] = [
        |x| x + x,
        |x| x.lt(x),
        |x| x.flatten(),
        |x| x.swap_axes(0, 1),
        |x| x.slice(1, 1..),
        |x| x.pad(0, 1, 2, 0),
        |x| x.bitcast(DType::U8),
        |x| Tensor::concat([x, x], 0),
        |x| x.dynamic_update(x, [(0, Tensor::new(0))]),
        |x| x.take(0, Tensor::new([1])),
        |x| x.dot(x, 0),
        |x| x.sum(0),
        |x| x.max_pool(1, Window::new(2)),
        |x| x.sort(0),
    ];
    for function in functions {
        let grow = |graph: &mut Graph| {
            let shape = &mut graph.main.types[graph.main.results[0]];
            *shape = intern::shape(zmlc_runtime::Shape::new(
                shape.dtype(),
                shape.sizes().map(|size| size + 1),
            ));
        };
        catches(of(function), grow, "it cannot make");
    }
    catches(
        of(|x| -x),
        |graph| graph.main.types[1] = intern::shape(shape![2, 3; f16]),
        "it cannot make",
    );
}

#[test]
fn attributes_fit_the_operands() {
    let wrong = [
        Op::Transpose { order: vec![1, 1] },
        Op::Transpose { order: vec![1, 2] },
        Op::Broadcast { places: vec![0, 1] },
        Op::Slice { starts: vec![0, 0], limits: vec![3, 2], steps: vec![1, 1] },
        Op::Concat { axis: 2 },
        Op::Call { function: 0 },
        Op::Select,
    ];
    for op in wrong {
        catches(of(|x| x.swap_axes(0, 1)), |graph| *last_op(graph) = op, "it cannot make");
    }
    let conv = traced([shape![1, 2, 9; f32], shape![4, 2, 3; f32]], |x| {
        vec![x[0].conv(x[1], &Convolution::new())]
    });
    let spoils: [fn(&mut crate::ir::Conv); 3] =
        [|it| it.strides[0] = 2, |it| it.groups = 2, |it| it.output.swap(1, 2)];
    for spoil in spoils {
        let spoil = |graph: &mut Graph| {
            if let Op::Conv(conv) = last_op(graph) {
                spoil(conv)
            }
        };
        catches(conv.clone(), spoil, "it cannot make");
    }
}

#[test]
fn regions_fit_their_ops() {
    let looped = || of(|x| while_loop(x, |y| y.sum(..).lt(9), |y| y + x));
    catches(looped(), |graph| graph.main.nodes[0].regions.reverse(), "its regions have the types");
    catches(looped(), |graph| graph.main.nodes[0].regions[1].captured.clear(), "a region captures");
    catches(looped(), |graph| graph.main.nodes[0].regions[1].block.nodes.clear(), "is used before");
    catches(looped(), |graph| graph.aliases = vec![Some(1)], "result 1 cannot reuse input 0");
}

#[test]
fn nothing_else_has_what_a_kernel_overwrites() {
    let graph = || {
        traced([shape![4; f32], shape![4; f32], shape![2; f32]], |x| {
            vec![-x[0], -x[0], x[0].reshape([2, 2])]
        })
    };
    let [a, b, short, of_a, twin, view] = [0, 1, 2, 3, 4, 5];
    let shared: [[&[usize]; 2]; 4] =
        [[&[], &[a, a]], [&[a], &[a]], [&[view], &[a]], [&[], &[of_a, twin]]];
    for [read, written] in shared {
        catches(graph(), |graph| drop(overwrite(graph, read, written)), "may share its buffer");
    }

    let mut sound = graph();
    overwrite(&mut sound, &[short], &[a, b]);
    let faults: [(fn(&mut KernelCall), _); 4] = [
        (|call| call.in_place[1].1 = 1, "is in two in-place pairs"),
        (|call| call.in_place[1].1 = 0, "result 1 cannot overwrite operand 0"),
        (|call| call.description.buffers.push(2), "buffer 2 is read while it is overwritten"),
        (|call| call.description.buffers.push(4), "there is no buffer 4"),
    ];
    for (spoil, expected) in faults {
        catches(
            sound.clone(),
            |graph| {
                if let Op::Kernel(call) = last_op(graph) {
                    spoil(call)
                }
            },
            expected,
        );
    }
}
