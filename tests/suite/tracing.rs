//! What a trace records, and how it reports mistakes.

use std::cell::Cell;

use zmlc::prelude::*;

use crate::support::*;

#[test]
fn a_shape_mistake_names_the_op_the_shapes_and_the_line() {
    let weight = Tensor::weight("fc1.weight", shape![out = 500, d = 784; f32]);
    let line = line!() + 1;
    let forward = |x| (weight.dot(x, "d") + x).relu().argmax("nothing");
    let error = trace_fn(forward, shape![d = 768; f32]).unwrap_err();
    let expected = format!(
        "dot: axis `d` is 784 on the left but 768 on the right\n  left:  f32[out=500, d=784] (fc1.weight)\n  \
         right: f32[d=768]\n  at {}:{line}:31",
        file!()
    );
    assert_eq!(error.to_string(), expected);
}

#[test]
fn the_first_mistake_wins_over_the_panic_that_follows_it() {
    let forward = |x: Tensor| x.sum("missing").shape().dims()[3].size().pow(2).eq(&0).then_some(x);
    assert_error(trace_fn(forward, shape![a = 2; f32]), "sum: f32[a=2] has no axis `missing`");
    assert!(
        std::panic::catch_unwind(|| trace_fn(
            |_: Tensor| -> Tensor { panic!("the user's own") },
            shape![; f32]
        ))
        .is_err()
    );
    assert_eq!(
        eval(|| Tensor::new(1) + 1).unwrap().item::<i32>().unwrap(),
        2,
        "the thread can trace again"
    );
}

#[test]
fn a_wrong_axis_while_loading_fails_the_next_trace() {
    let width = Tensor::weight("w", shape![d = 4; f32]).dim("width");
    assert_error(trace_fn(|x| x, shape![width; f32]), "dim: f32[d=4] has no axis `width`");
    trace_fn(|x| x, shape![width; f32]).unwrap();
}

#[test]
fn operands_line_up_by_name() {
    let program = trace_fn(
        |(a, b, c)| a + b * 10 + c * 100,
        (shape![r = 2, c = 3; i32], shape![c = 3, r = 2; i32], shape![r = 2; i32]),
    )
    .unwrap();
    assert_eq!(program.signature().outputs()[0].shape, shape![r = 2, c = 3; i32]);
    let inputs = [shape![2, 3; i32], shape![3, 2; i32], shape![2; i32]].map(ramp);
    assert_eq!(
        program.compile(cpu()).unwrap().call(inputs).unwrap().to_vec::<i32>().unwrap(),
        [0, 21, 42, 113, 134, 155]
    );

    let add = |a: Shape, b: Shape| trace_fn(|(a, b)| a + b, (a, b));
    assert_error(
        add(shape![r = 2; f32], shape![c = 2; f32]),
        "axis `c` of f32[c=2] has no counterpart in f32[r=2]",
    );
    assert_error(add(shape![r = 2; f32], shape![r = 3; f32]), "axis `r` has the sizes 2 and 3");
    assert_error(add(shape![2; f32], shape![2; f16]), "the dtypes f32 and f16 differ");
    assert_error(add(shape![r = 2, r = 2; f32], shape![; f32]), "has two axes named `r`");
    assert_error(trace_fn(|x| x * 0.5, shape![; i32]), "0.5 is not a value of i32");
}

#[test]
fn a_tensor_that_escapes_its_trace_is_an_error() {
    let escaped = Cell::new(None);
    trace_fn(|x| escaped.replace(Some(x + 1)), shape![; f32]).unwrap();
    let escaped = escaped.get().unwrap();
    assert_error(
        trace_fn(|x| x + escaped, shape![; f32]),
        "add: a tensor is used outside the trace",
    );
    assert_error(trace_fn(|_| escaped, shape![; f32]), "outside the trace");

    let outside = escaped * 2;
    assert_error(trace_fn(|x| x + outside.exp(), shape![; f32]), "`mul` ran outside a trace");
    let on_another_thread = |x: Tensor| std::thread::spawn(move || x.exp()).join().unwrap();
    assert_error(trace_fn(on_another_thread, shape![; f32]), "`exp` ran outside a trace");
    assert_error(
        trace_fn(|()| Tensor::placeholder(shape![; f32]) + 1, ()),
        "a placeholder has no value",
    );

    #[derive(Module)]
    struct Nothing;
    let leak = |x: Tensor| {
        let mut inner = x;
        Nothing.call(|_, x: Tensor| inner = x + 1, x);
        inner
    };
    assert_error(trace_fn(leak, shape![; f32]), "outside the trace, loop body or call");
}

#[test]
fn donations_pair_by_name_and_must_be_used() {
    #[derive(Tree)]
    struct Cache {
        keys: Tensor,
        values: Tensor,
    }
    let cache = || Cache {
        keys: Tensor::placeholder(shape![2; f32]),
        values: Tensor::placeholder(shape![2; f32]),
    };
    let text =
        trace_fn(|cache| (cache.values * 2, cache), donated(cache())).unwrap().stablehlo().unwrap();
    assert!(text.contains("%arg0: tensor<2xf32> {tf.aliasing_output = 1 : i32}, %arg1: tensor<2xf32> {tf.aliasing_output = 2 : i32}"), "{text}");
    assert_error(
        trace_fn(|cache| cache.keys, donated(cache())),
        "`values` is donated, but no result",
    );
}

#[test]
fn the_stored_module_is_deterministic_and_points_at_rust_source() {
    let line = line!() + 1;
    let program = || trace_fn(|x| x.tanh(), shape![4; f32]).unwrap();
    let dir = tempfile::tempdir().unwrap();
    let [a, b] = ["a", "b"].map(|name| {
        Artifact::builder()
            .entry("f", &program())
            .target("portable")
            .unwrap()
            .write(dir.path().join(name))
            .unwrap();
        std::fs::read(dir.path().join(name)).unwrap()
    });
    assert_eq!(a, b);
    let text = String::from_utf8_lossy(&a);
    assert!(text.contains(&format!("loc(\"tests/suite/tracing.rs\":{line}:37)")), "{text}");
    assert!(!text.contains(env!("CARGO_MANIFEST_DIR")));
}
