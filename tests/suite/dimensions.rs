//! Shapes that vary: named dimensions, their declarations, and calls that pick their buckets.

use zmlc::{
    Arg, ArtifactBuilder, LoadOptions, Mesh, Sharding,
    prelude::*,
    runtime::artifact::{Declaration, Dimension, Dims},
};

use crate::support::*;

/// With no native code, so that only the buckets that are called get compiled.
fn builder(programs: &[Program]) -> ArtifactBuilder {
    let mut builder = Artifact::builder();
    builder.buckets("f", programs).target("portable").unwrap();
    builder
}

fn dimensions(builder: &ArtifactBuilder) -> Vec<Dimension> {
    builder.build().unwrap().entry("f").unwrap().dimensions().to_vec()
}

fn places(places: &[(String, usize)]) -> Vec<String> {
    places.iter().map(|(name, axis)| format!("{name}:{axis}")).collect()
}

/// Takes `x[n, b]` and `gain[]`. Gives `gain * x`, and for each row the number of its bucket, `100 b + n`.
/// It shows that only at a gain of 3, which no probe tries.
fn marked(sizes: impl IntoIterator<Item = (usize, usize)>) -> Vec<Program> {
    let program = |(b, n): (usize, usize)| {
        let forward = |(x, gain): (Tensor, Tensor)| {
            (x * gain, gain.eq(3).select(Tensor::full(shape![b; i32], (100 * b + n) as i32), 0))
        };
        let program = trace_fn(forward, (shape![n = n, b = b; i32], shape![; i32])).unwrap();
        program.with_input_names(["x", "gain"]).unwrap()
    };
    sizes.into_iter().map(program).collect()
}

#[test]
fn calls_are_padded_to_the_cheapest_bucket_and_split_past_the_largest() {
    let dims = Dims::parse(["b=4,2", "n=8,3"]).unwrap();
    let mut programs = marked(dims.combinations().map(|it| (it["b"], it["n"])));
    programs.reverse();
    let artifact = builder(&programs).batch("b").pad("n").build().unwrap();
    let entry = artifact.load(cpu()).entry_point("f").unwrap();
    let cases: [(usize, usize, &[i32]); 8] = [
        (2, 3, &[203; 2]),
        (1, 1, &[203]),
        (3, 3, &[403; 3]),
        (2, 4, &[208; 2]),
        (9, 2, &[403, 403, 403, 403, 403, 403, 403, 403, 203]),
        (8, 8, &[408; 8]),
        (0, 5, &[]),
        (1, 0, &[203]),
    ];
    std::thread::scope(|scope| {
        for (b, n, marks) in cases {
            let entry = entry.clone();
            scope.spawn(move || {
                let x = ramp(shape![n, b; i32]);
                let [on_device, gain] = [&x, &Array::scalar(3)].map(|it| cpu().upload(it).unwrap());
                let by_name = Arg::named([("gain", Arg::from(gain)), ("x", (&on_device).into())]);
                for args in [(&x, 3).into(), by_name] {
                    let [y, got] = entry.call(args).unwrap().unpack().unwrap();
                    let tripled = (0..n * b).map(|it| 3 * it);
                    let expected = Array::from_scalars(shape![n = n, b = b; i32], tripled).unwrap();
                    assert_eq!(y.to_array().unwrap(), expected);
                    assert_eq!(got.to_vec::<i32>().unwrap(), marks);
                }
            });
        }
    });
    assert_eq!(
        entry.call((ramp(shape![9, 50; i32]), 3)).unwrap_err().to_string(),
        "no bucket of entry `f` takes `n` = 9\n  the program takes: `n` = 3 or 8, or less"
    );
    assert_error(entry.call((ramp(shape![1, 1; f32]), 3)), "takes `x` as f32[1, 1]");
    assert_error(entry.call((ramp(shape![b = 1, n = 1; i32]), 3)), "`x` as i32[b=1, n=1]");
    assert_error(entry.call(Arg::named([("gain", 3)])), "input `x` was not given");
}

#[test]
fn without_a_declaration_only_what_differs_is_shown() {
    let model = builder(&marked([(1, 8), (4, 3)])).build().unwrap().load(cpu());
    let refusal = |n: usize, b: usize| {
        let result = model.entry_point("f").unwrap().call((ramp(shape![n, b; i32]), 1));
        result.unwrap_err().to_string().replace("no bucket of entry `f` takes ", "")
    };
    assert_eq!(refusal(8, 2), "`b` = 2\n  the program takes: `b` = 1 or 4");
    assert_eq!(refusal(8, 4), "`n` = 8 with `b` = 4\n  the program takes: (8, 1) or (3, 4)");
}

#[test]
fn two_batches_are_tiled_and_a_dimension_may_stand_twice() {
    let outer = |(a, b): (Tensor, Tensor)| a.broadcast_to(&shape![i = 2, j = 3; i32]) * 10 + b;
    let program = trace_fn(outer, (shape![i = 2; i32], shape![j = 3; i32])).unwrap();
    let model = builder(&[program]).batch("i").batch("j").build().unwrap().load(cpu());
    let args = (ramp(shape![5; i32]), ramp(shape![7; i32]));
    let got = model.entry_point("f").unwrap().call(args).unwrap().to_vec::<i32>().unwrap();
    assert_eq!(got, Vec::from_iter((0..35).map(|at| at / 7 * 10 + at % 7)));

    let square = [trace_fn(|x| x + 1, shape![3, 3; i32]).unwrap()];
    let mut builder = builder(&square);
    builder.dimension("f", "s 7", &[("arg0", 0), ("arg0", 1)], &[("result0", 0), ("result0", 1)]);
    let entry = builder.pad("s 7").build().unwrap().load(cpu()).entry_point("f").unwrap();
    assert_eq!(entry.call(ramp(shape![2, 2; i32])).unwrap().to_vec::<i32>().unwrap(), [1, 2, 3, 4]);
    assert_error(entry.call(ramp(shape![2, 3; i32])), "one size for both, which is `s 7`");
    assert_error(builder.batch("s 7").build(), "input `arg0` has it twice");
}

#[test]
fn an_exact_fit_copies_nothing_and_donation_holds_at_any_size() {
    let program = trace_fn(|x| x + 1, donated(shape![b = 4; i32])).unwrap();
    let model = builder(&[program]).batch("b").build().unwrap().load(cpu());
    let entry = model.entry_point("f").unwrap();
    let state = entry.call(ramp(shape![4; i32])).unwrap();
    let address = state.buffer().unwrap().address().unwrap();
    assert_eq!(entry.call(state).unwrap().buffer().unwrap().address().unwrap(), address);

    let state = entry.call(ramp(shape![5; i32])).unwrap();
    assert_error(entry.call(&state), "must be moved");
    assert_eq!(entry.call(state).unwrap().to_vec::<i32>().unwrap(), [2, 3, 4, 5, 6]);
}

#[test]
fn a_sharded_entry_is_padded_and_split() {
    let sharding = Sharding::new(Mesh::new([("data", 2)]).unwrap()).split("b", "data");
    let program = trace_fn(|x| x + 1, shape![b = 4; i32]).unwrap().sharded(&sharding).unwrap();
    let platform = Platform::new(&options().cpu_devices(2)).unwrap();
    let model = builder(&[program]).batch("b").build().unwrap().load(&platform);
    for rows in [1, 5] {
        let got = model.entry_point("f").unwrap().call(ramp(shape![rows; i32])).unwrap();
        assert_eq!(got.to_vec::<i32>().unwrap(), Vec::from_iter(1..=rows as i32));
    }
}

#[test]
fn buckets_load_when_needed_and_share_given_weights() {
    let weights = Weights::from_arrays([("w", ramp(shape![256; i32]))]);
    let programs = [1, 2].map(|b| {
        let program = trace_fn(|(x, w)| x + w.sum(0), (shape![b = b; i32], shape![256; i32]));
        program.unwrap().with_weights([("arg1", "w")]).unwrap()
    });
    let platform = Platform::new(&options()).unwrap();
    let artifact = builder(&programs).batch("b").build().unwrap();
    let model = artifact.load_with(&platform, LoadOptions::default().weights(&weights));
    let (entry, in_use) =
        (model.entry_point("f").unwrap(), || platform.default_device().memory_stats().in_use);
    assert_eq!(in_use(), 0);
    entry.preload().unwrap();
    assert_eq!(in_use(), 1024);
    let got = entry.call(ramp(shape![3; i32])).unwrap().to_vec::<i32>().unwrap();
    assert_eq!((got, in_use()), (vec![32640, 32641, 32642], 1024));
}

#[test]
fn unnamed_axes_follow_and_an_included_artifact_keeps_them() {
    let programs = [2, 3].map(|b| {
        let inputs = (shape![b, 3; f32], shape![3, b; f32]);
        trace_fn(|(x, y)| (y, x.sum(1)), inputs).unwrap()
    });
    let artifact = builder(&programs).pad("arg1:1").build().unwrap();
    let mut again = Artifact::builder();
    let [found] = &dimensions(again.include(&artifact).target("portable").unwrap())[..] else {
        panic!()
    };
    assert_eq!(
        (&*found.name, found.declared, &*found.sizes),
        ("arg1:1", Declaration::Pad, &[2, 3][..])
    );
    assert_eq!(places(&found.inputs), ["arg0:0", "arg1:1"]);
    assert_eq!(places(&found.outputs), ["result0:1", "result1:0"]);
    assert_eq!(dimensions(again.batch("arg0:0"))[0].declared, Declaration::Batch);

    let mixed = [2, 3].map(|b| trace_fn(|(_, y)| y, (shape![b; f32], shape![b = b; f32])).unwrap());
    assert_eq!(places(&dimensions(builder(&mixed).batch("b"))[0].inputs), ["arg0:0", "arg1:0"]);

    let lone = [trace_fn(|x| x.sum(1), shape![2, 3; f32]).unwrap()];
    assert_eq!(places(&dimensions(builder(&lone).batch("arg0:0"))[0].outputs), ["result0:0"]);
    assert_error(builder(&lone).pad("arg0:0").build(), "not known whether axis 0 of output");
    assert_error(builder(&programs[..1]).batch("arg0:0").build(), "axis 1 of input `arg1` has it");
}

#[test]
fn declarations_that_cannot_be_honoured_are_refused() {
    let over = |sizes: &[usize], forward: fn(Tensor) -> Tensor| {
        let programs = sizes.iter().map(|&n| trace_fn(forward, shape![n = n, d = 5; f32]).unwrap());
        builder(&programs.collect::<Vec<_>>())
    };
    assert_error(over(&[2, 4], |x| x).pad("m").build(), "no dimension `m`\n  there are: `d`, `n`");
    let twice = |x| Tensor::concat([x, x], "n");
    assert_error(over(&[2, 4], twice).pad("n").build(), "depends on `n` without being equal");
    assert_error(over(&[2], twice).pad("n").build(), "its axis 0 is 4 where `n` is 2");
    over(&[2, 4], twice).build().unwrap();
    over(&[2, 4], |x| x.sum("n")).pad("n").build().unwrap();
    assert_error(over(&[2, 4], |x| x.sum("n")).batch("n").build(), "could not be joined");
    assert_error(
        over(&[2], |x| x).dimension("f", "k", &[("arg0", 2)], &[]).build(),
        "axis 2 of input `arg0`, which does not exist",
    );
    let inputs = (shape![b = 2; f32], donated(shape![2; f32]));
    let counter = [trace_fn(|(x, _)| x, inputs).unwrap()];
    assert_error(builder(&counter).batch("b").build(), "input `arg1` is donated");
}

#[test]
fn any_text_names_an_array() {
    for names in
        [["input.1", "onnx::Conv_0", "input.3"], ["a.b", "a", "/head/x..0."], ["2", "0", "1"]]
    {
        let program =
            trace_fn(|[a, b, c]| [a + 1, b + 2, c + 3], [&shape![b = 2; i32]; 3]).unwrap();
        let program = program.with_input_names(names).unwrap().with_output_names(names).unwrap();
        let model = builder(&[program]).batch("b").build().unwrap().load(cpu());
        let entry = model.entry_point("f").unwrap();
        for rows in [2, 3] {
            let arrays = [10, 20, 30].map(|value| vector(&vec![value; rows]));
            for args in [Arg::named(names.iter().zip(&arrays).rev()), arrays[..].into()] {
                let mut results = entry.call(args).unwrap();
                for (name, value) in names.into_iter().zip([11, 22, 33]) {
                    assert_eq!(
                        results.get(name).unwrap().to_vec::<i32>().unwrap(),
                        vec![value; rows]
                    );
                    results.take(name).unwrap();
                }
            }
        }
    }
}

#[test]
fn fixed_inputs_become_constants() {
    let inputs = (shape![; i32], donated(shape![2; i32]), shape![2; i32]);
    let program = [trace_fn(|(a, x, b)| a * x + b, inputs).unwrap()];
    let fixed = |arrays: &[(&str, Array)]| {
        builder(&program).fix(&Weights::from_arrays(arrays.to_vec())).build()
    };
    let artifact = fixed(&[("arg0", Array::scalar(10)), ("arg2", vector(&[1, 2]))]).unwrap();
    let run = artifact.load(cpu()).entry("f").unwrap();
    assert_eq!(run.signature().parameters().len(), 1);
    assert_eq!(run.call(vector(&[3, 4])).unwrap().to_vec::<i32>().unwrap(), [31, 42]);
    assert_error(
        fixed(&[("arg0", Array::scalar(1i64))]),
        "it is i32[], but the array in the given arrays is i64[]",
    );
    assert_error(fixed(&[("arg1", vector(&[1, 2]))]), "it is donated");
    assert_error(fixed(&[("arg9", vector(&[1, 2]))]), "no such input");
}
