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

#[test]
fn a_generator_that_a_loop_captures_never_repeats_a_draw() {
    use zmlc::ops::Rng;

    fn draw(rng: &mut Rng) -> Tensor {
        rng.bits(shape![; u64])
    }
    fn carry(mut rng: Rng) -> (Rng, Tensor) {
        let drawn = draw(&mut rng);
        (rng, drawn)
    }
    let draws = || {
        eval(|| {
            let (mut rng, steps) = (Rng::new(7), Tensor::arange(3, DType::I32));
            let twice = scan((), &steps, 0, |(), _| ((), [draw(&mut rng), draw(&mut rng)])).1;
            let nested =
                scan((), &steps, 0, |(), _| scan((), &steps, 0, |(), _| ((), draw(&mut rng)))).1;
            let fill = |(at, all): (Tensor, Tensor)| {
                let drawn = cond(at.ge(0), || draw(&mut rng), || Tensor::new(0u64));
                (at + 1, all.dynamic_update(drawn.unsqueeze(0), [(0, at)]))
            };
            let start = (Tensor::new(0), Tensor::zeros(shape![3; u64]));
            let looped = while_loop(start, |(at, _)| at.lt(3), fill).1;
            let other = Rng::new(8);
            let handed_on =
                scan((), &steps, 0, |(), _| ((), scan(other, &steps, 0, |it, _| carry(it)).1)).1;
            let all = [twice[0], twice[1], nested, looped, handed_on, draw(&mut rng)];
            Tensor::concat(all.map(|it| it.unnamed().flatten()), 0)
        })
    };
    let all = draws().unwrap().to_vec::<u64>().unwrap();
    assert_eq!(std::collections::BTreeSet::from_iter(&all).len(), 28, "{all:?}");
    assert_eq!(draws().unwrap().to_vec::<u64>().unwrap(), all);

    // A condition that repeated its draw would end at once, or only at the limit.
    let turns = eval(|| {
        let mut rng = Rng::new(1);
        while_loop(
            Tensor::new(0),
            |n| rng.uniform(shape![; f32]).lt(0.99) & n.lt(10_000),
            |n| n + 1,
        )
    });
    assert!((1..10_000).contains(&turns.unwrap().item::<i32>().unwrap()));
}

#[test]
fn a_float_is_refused_where_integers_would_give_another_answer() {
    let with = |dtype, f: fn(Tensor) -> Tensor| {
        eval(|| f(Tensor::new(100).convert(dtype)).convert(DType::F32))
    };
    let wrong: [fn(Tensor) -> Tensor; 5] =
        [|x| x / 255.0, |x| 1.0 / x, |x| x - 128.0, |x| x * 3.0f32, |x| x.pow(2.0)];
    for f in wrong {
        assert_error(with(DType::U8, f), "a float is given, but the result would be u8");
    }
    assert_error(with(DType::I32, |x| x / 8.0), "`convert` the tensor to floats");
    assert_eq!(
        with(DType::I32, |x| (x * 3.0).minimum(250.0) / 8).unwrap().item::<f32>().unwrap(),
        31.0
    );
}

#[test]
fn layers_do_not_take_another_axis_for_a_named_one_of_its_size() {
    let (x, kernel) = (ramp(shape![2, 3, 3; f32]), ramp(shape![3, 3, 2; f32]));
    let conv = |names: [&'static str; 3], order: [usize; 3]| {
        eval(|| {
            let layer =
                nn::Conv::new(Tensor::constant(&kernel), Some(Tensor::new([1f32, 2.0, 3.0])));
            layer
                .forward(Tensor::constant(&x).transpose(order).named(names))
                .unnamed()
                .transpose(order)
        })
    };
    let expected = conv(["_"; 3], [0, 1, 2]).unwrap();
    assert_eq!(conv(["b", "t", "d"], [0, 2, 1]).unwrap(), expected);
    assert_eq!(conv(["c", "b", "x"], [1, 0, 2]).unwrap(), expected);
    assert_eq!(conv(["b", "c", "d"], [0, 1, 2]).unwrap(), expected);
    assert_error(conv(["b", "t", "mel"], [0, 2, 1]), "would be taken for the channels");

    let layers: [fn(Tensor, Tensor) -> Tensor; 4] = [
        |w, x| nn::Linear::new(w, None).forward(x),
        |w, x| nn::Embedding::new(w).unembed(x),
        |w, x| nn::LayerNorm::new(w.at(0, 0), None).forward(x),
        |w, x| nn::RmsNorm::new(w.at(0, 0)).forward(x),
    ];
    for layer in layers {
        let traced = |x| trace_fn(|(w, x)| layer(w, x), (shape![3, 3; f32], x));
        assert_error(traced(shape![d = 3, t = 3; f32]), "axis `d` has the same size");
        traced(shape![t = 3, d = 3; f32]).unwrap();
    }
}
