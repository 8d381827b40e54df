//! Ranges, and sizes that follow the data.

use zmlc::{
    CompileOptions,
    ops::{Convolution, Interpolation, PadMode, Span, Window},
    prelude::*,
};

use crate::support::{
    Expect, Sandbox, assert_close, assert_error, compiled, cpu, product_error, vector,
};

fn waves(shape: Shape) -> Array {
    Array::from_scalars(shape.clone(), (0..shape.len()).map(|at| (at as f64 * 0.7).sin())).unwrap()
}

fn weights(shape: Shape) -> Tensor {
    Tensor::constant(&waves(shape)) / 4
}

/// At each of these sizes, `f` must give within the ranges what it gives when it is traced for just that size.
#[track_caller]
fn assert_exact(ranged: Shape, sizes: &[&[usize]], f: impl Fn(Tensor) -> Vec<Tensor>) {
    let program = trace_fn(&f, ranged.unnamed()).unwrap();
    let forms = [true, false].map(|it| {
        compiled(&program.clone().with_options(CompileOptions::default().kernels(it))).unwrap()
    });
    for &sizes in sizes {
        let x = waves(Shape::new(DType::F32, sizes.iter().copied()));
        let expected =
            trace_fn(&f, x.shape().clone()).unwrap().compile(cpu()).unwrap().call(&x).unwrap();
        for results in forms.iter().map(|it| it.call(&x).unwrap()) {
            for output in program.signature().outputs() {
                let [got, expected] = [&results, &expected]
                    .map(|it| it.get(&output.name).unwrap().to_array().unwrap());
                assert_eq!(got.shape(), expected.shape(), "{} at {sizes:?}", output.name);
                let [got, expected] = [got, expected]
                    .map(|it| it.convert(DType::F32).unwrap().to_vec::<f32>().unwrap());
                let largest = expected.iter().fold(1f32, |most, it| most.max(it.abs()));
                let is_close = got
                    .iter()
                    .zip(&expected)
                    .all(|(a, b)| (a - b).abs() <= largest * (2e-5 + product_error() as f32));
                assert!(
                    is_close,
                    "{} at {sizes:?}: {:?}",
                    output.name,
                    got.iter().zip(&expected).filter(|(a, b)| a != b).take(12).collect::<Vec<_>>()
                );
            }
        }
    }
}

#[test]
fn padding_reaches_no_result_along_one_axis() {
    assert_exact(shape![3, n = 2..=700, 8; f32], &[&[3, 2, 8], &[3, 333, 8], &[3, 700, 8]], |x| {
        let (n, shifted) = (x.size(1), x - 3);
        vec![
            shifted.max(1),
            shifted.mean(1),
            shifted.variance(1, 1),
            shifted.softmax(1),
            shifted.argmax(1),
            shifted.cumsum(1),
            x.reverse(1),
            x.sort(1),
            shifted.top_k(1, 2).1,
            x.top_k(1, n / 2).0,
            x.slice(1, Span::stepped(1.., 3)),
            x.slice(1, n / 2..),
            x.at(1, -1),
            x.pad(1, 2, 3, 5),
            x.pad_with(1, 1, 1, PadMode::Reflect),
            x.roll(1, 5),
            Tensor::concat([x, shifted, x, x], 1),
            x.flatten().slice(0, 5..),
            x.transpose([0, 2, 1]).reshape([n * 3, 8.into()]),
            x.repeat(1, 2),
            (shifted * weights(shape![8; f32]))
                .slice(1, Span::stepped(.., 3))
                .matmul(weights(shape![8, 64; f32])),
            x.transpose([0, 2, 1]).matmul(shifted),
            x + weights(shape![700, 8; f32]).slice(0, ..n),
        ]
    });
}

#[test]
fn windows_and_attention_take_several_ranges_at_once() {
    let sizes: [&[usize]; 4] =
        [&[1, 16, 5, 5], &[2, 16, 23, 40], &[3, 16, 40, 7], &[3, 16, 40, 40]];
    assert_exact(shape![b = 1..=3, 16, h = 5..=40, w = 5..=40; f32], &sizes, |x| {
        let ([b, h, w], filter) =
            ([0, 2, 3].map(|axis| x.size(axis)), weights(shape![16, 16, 3, 3; f32]));
        let y = (x.conv(filter, &Convolution::new().pad(1)) + 1).relu();
        let small = y.conv(filter, &Convolution::new().stride(2).pad_same());
        let tokens =
            small.merge([2, 3], "t").unnamed().swap_axes(1, 2).matmul(weights(shape![16, 32; f32]))
                / 50;
        let heads = tokens.reshape([b, tokens.size(1), 2.into(), 16.into()]);
        vec![
            (-y).max_pool([2, 3], Window::new(3).stride(2).pad(1, 1)),
            y.avg_pool([2, 3], Window::new(2).stride(2).ceil()),
            y.conv(filter, &Convolution::new().stride(2).transposed(1)),
            y.standardize([2, 3], 1e-5),
            ((x - weights(shape![16, 1, 1; f32])) / 3)
                .resize([(2, 9), (3, 11)], Interpolation::Bilinear { align_corners: true }),
            small.resize([(2, h), (3, w)], Interpolation::Bilinear { align_corners: false }) + y,
            nn::Attention::new().axes(1, 2).forward(heads, heads, heads).unnamed(),
            nn::Attention::new().axes(1, 2).causal().forward(heads, heads, heads).unnamed(),
        ]
    });
}

#[test]
fn loops_and_branches_take_ranges_and_an_axis_may_be_empty() {
    assert_exact(shape![n = 0..=90, 40; f32], &[&[0, 40], &[1, 40], &[67, 40]], |x| {
        let step = |state: Tensor, row: &Tensor| ((state + *row).tanh(), state.sum(0));
        let (last, sums) = scan(Tensor::zeros(shape![40; f32]), &x, 0, step);
        let hidden = (x.matmul(weights(shape![40, 64; f32])) + 1).relu();
        vec![
            last,
            sums,
            hidden.sum(0),
            cond(x.sum(..).gt(0), || hidden.softmax(0), || hidden * x.size(0)),
        ]
    });
}

/// Which op comes next depends only on the seed and the rank, so a trace for one size makes the same choices.
fn chain(seed: u64, mut x: Tensor) -> Vec<Tensor> {
    let (mut rng, mut growths, mut results) = (fastrand::Rng::with_seed(seed), 0, Vec::new());
    for _ in 0..rng.usize(4..10) {
        let (rank, axis) = (x.rank(), rng.usize(..x.rank()));
        let (size, other) = (x.size(axis), (axis + 1) % rank);
        let along = |values: Tensor| {
            values.reshape((0..rank).map(|at| if at == axis { values.size(0) } else { 1.into() }))
        };
        let (choice, may_grow) = (rng.usize(..22), growths < 2);
        growths += usize::from(choice < 5);
        x = match choice {
            0 if may_grow => Tensor::concat([x, -x], axis),
            1 if may_grow => x.expand(rng.isize(0..=rank as isize), 3),
            2 if may_grow => x.repeat_interleave(axis, 2),
            3 if may_grow => x.pad(axis, rng.usize(..3), size / 2, 0.5),
            4 if may_grow => x.repeat(axis, 2),
            5 | 6 => x.swap_axes(axis, other),
            7..=9 if axis + 1 < rank => x.merge([axis, axis + 1], "m").unnamed(),
            10 if axis + 1 < rank => x.reshape((0..rank).map(|at| {
                x.size(if at == axis {
                    other
                } else if at == other {
                    axis
                } else {
                    at
                })
            })),
            11 => x.slice(axis, Span::stepped(size / 3.., rng.usize(1..3))),
            12 => x.reverse(axis),
            13 => x - x.max(axis).unsqueeze(axis as isize),
            14 if rank > 1 => x.mean(axis),
            15 => x + along(Tensor::arange(size, DType::F32)) / size,
            16 => {
                results.push(x);
                x.slice(axis, ..1).broadcast_to(x.shape())
            }
            17 => {
                results.push(x);
                along(Tensor::arange(size, DType::F32) / size).broadcast_to(x.shape())
            }
            18 => x.take(axis, (Tensor::arange(size, DType::I32) * 3) % size),
            19 => (x.softmax(axis) * size).tanh(),
            20 => x.max_pool(axis, Window::new(3).stride(2).pad(1, 1)),
            21 if rank > 1 => {
                x.move_axis(axis, -1).matmul(Tensor::iota(shape![size, 16; f32], 0).sin()) / size
            }
            _ => (x * 0.7 + 0.1).abs(),
        };
    }
    results.push(x);
    results
}

fn check_chains(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        println!("seed {seed}");
        // The product is there for a kernel, without which the rest would get none.
        let f = |x: Tensor| chain(seed, x.matmul(weights(shape![16, 6; f32])));
        assert_exact(
            shape![a = 1..=23, b = 2..=31, 16; f32],
            &[&[1, 2, 16], &[1 + seed as usize % 23, 2 + seed as usize % 29, 16]],
            f,
        );
    }
}

#[test]
fn random_chains_of_views_are_exact_within_ranges() {
    check_chains(0..12);
}

#[test]
#[ignore = "slow"]
fn many_random_chains_are_exact_within_ranges() {
    let seeds = std::env::var("ZMLC_TEST_SEEDS").unwrap_or("12..600".into());
    let (first, end) = seeds.split_once("..").expect("the seeds are a range");
    check_chains(first.parse().unwrap()..end.parse().unwrap());
}

#[test]
fn a_constant_piece_is_summed_only_as_far_as_the_size() {
    assert_exact(shape![n = 2..=900, 16; f32], &[&[5, 16], &[601, 16]], |x| {
        let x = x.matmul(weights(shape![16, 16; f32]));
        let (padded, ones) = (x.pad(1, 1, 16, 0.5), Tensor::ones(x.shape().clone()));
        let joined = Tensor::concat([x, ones], 1);
        let rest = joined.slice(1, 16..);
        vec![
            padded.sum(0),
            joined.sum(0),
            rest.swap_axes(0, 1).matmul(rest),
            padded.slice(1, 17..).exp().sum(0),
        ]
    });
}

#[test]
fn rows_that_are_looked_up_may_be_read_backwards() {
    assert_exact(shape![a = 1..=23, b = 2..=31, 16; f32], &[&[2, 5, 16]], |x| {
        let x = x.matmul(weights(shape![16, 6; f32])).expand(1, 3);
        vec![x.pad(2, 2, x.size(2) / 2, 0.5).reverse(3).mean(2)]
    });
}

#[test]
fn a_repeated_row_stays_a_row_when_it_is_merged_and_read() {
    assert_exact(shape![n = 1..=40; f32], &[&[7]], |x| {
        let labels = Tensor::new([1f32, 2.0, 3.0]).expand(0, x.size(0)).flatten();
        vec![labels.take(0, Tensor::new([5, 1, 0]))]
    });
}

#[test]
fn a_size_outside_its_range_or_one_that_does_not_fit_is_named() {
    let pairs = |(x, y): (Tensor, Tensor)| x.reshape([x.size(0) / 2, 2.into()]).sum(1) + y.sum(0);
    let program = trace_fn(pairs, (shape![n = 2..=100; f32], shape![n = 2..=100; f32])).unwrap();
    let artifact = Artifact::builder().entry("f", &program).platform(cpu()).build().unwrap();
    let entry = artifact.load(cpu()).entry_point("f").unwrap();
    let call = |a: usize, b: usize| entry.call((vector(&vec![1f32; a]), vector(&vec![1f32; b])));
    assert_eq!(call(4, 4).unwrap().to_vec::<f32>().unwrap(), [6.0; 2]);
    assert_error(
        call(102, 102),
        "`n` is 102 in axis 0 of input `arg0`, which is outside its range 2..100",
    );
    assert_error(call(4, 6), "axis 0 of input `arg1` is 6, but must be `n`, which is 4");
    assert_error(call(5, 5), "with the sizes n = 5");
    assert_error(trace_fn(|x| x / x.dim(0), shape![n = 1..=9; f32]), "the size n varies");
    let tapped =
        trace_with_taps(&(), |(), x: Tensor| x.tap("x") + 1, shape![n = 1..=9; f32]).unwrap();
    assert_error(tapped.compile(cpu()), "cannot take or give an axis whose size varies");
    assert_error(
        Artifact::builder().entry("f", &program).pad("n").build(),
        "no batch and no padding",
    );
}

#[test]
fn padding_is_no_divisor_and_no_index() {
    let f = |(x, ids): (Tensor, Tensor)| x.take(0, ids.check_index(x.size(0)));
    let run =
        compiled(&trace_fn(f, (shape![n = 1..=9; i32], shape![m = 1..=9; i32])).unwrap()).unwrap();
    assert_eq!(
        run.call((vector(&[5, 6, 7]), vector(&[2, 0]))).unwrap().to_vec::<i32>().unwrap(),
        [7, 5]
    );
    assert_error(run.call((vector(&[5, 6, 7]), vector(&[3]))), "outside a table of size n");
    let divide = |x: Tensor| Tensor::new(12) / x.check(zmlc::runtime::internal::Rule::Divisor);
    let run = compiled(&trace_fn(divide, shape![n = 1..=9; i32]).unwrap()).unwrap();
    assert_eq!(run.call(vector(&[3, 4])).unwrap().to_vec::<i32>().unwrap(), [4, 3]);
    assert_error(run.call(vector(&[3, 0])), "divided by zero");
}

#[test]
fn a_size_without_a_bound_finds_a_bucket_up_to_the_limit() {
    let program =
        trace_fn(|count| Tensor::arange(count.to_size(), DType::I32).reverse(0), shape![; i64])
            .unwrap();
    let artifact =
        Artifact::builder().entry("f", &program).limit(1000).platform(cpu()).build().unwrap();
    assert!(artifact.entry("f").unwrap().buckets().len() > 1);
    let entry = artifact.load(cpu()).entry_point("f").unwrap();
    for count in [0, 3, 100, 1000] {
        let got = entry.call(Array::scalar(i64::from(count))).unwrap().to_vec::<i32>().unwrap();
        assert_eq!(got, Vec::from_iter((0..count).rev()));
    }
    assert_error(
        entry.call(Array::scalar(1001i64)),
        "the size 1001, which is above the limit of 1000",
    );
    assert_error(entry.call(Array::scalar(-1i64)), "negative");
}

#[test]
fn the_command_runs_checks_and_measures_a_range_whose_weights_are_stored_once() {
    let (sandbox, matrix) = (Sandbox::new(), waves(shape![256, 512; f32]));
    let stored = Weights::from_arrays([("weight", matrix.clone())]);
    let layer = nn::Linear::new(Tensor::weight("weight", matrix.shape().clone()), None);
    let program =
        trace(&layer, |layer, x| layer.forward(x).mean(0), shape![rows = 1..=300, 512; f32])
            .unwrap();
    Artifact::builder()
        .entry("main", &program)
        .weights(&stored)
        .platform(cpu())
        .write(sandbox.path("m.zmlc"))
        .unwrap();
    assert!(sandbox.read("m.zmlc").len() < 2 * matrix.bytes().len());
    let inspected = sandbox.zmlc("inspect m.zmlc --json").succeeds().json();
    assert_eq!(
        inspected["entries"][0]["buckets"][4]["ranges"],
        serde_json::json!([{ "name": "rows", "least": 1, "most": 300 }])
    );
    let save = |rows: usize| {
        Weights::from_arrays([(
            "arg0",
            Array::from_scalars(shape![rows, 512; f32], vec![1; rows * 512]).unwrap(),
        )])
        .save(sandbox.path("in"))
        .unwrap()
    };
    save(77);
    sandbox.zmlc("run m.zmlc -i in -o out").succeeds();
    let sums =
        Vec::from_iter(matrix.to_vec::<f32>().unwrap().chunks(512).map(|it| it.iter().sum()));
    assert_close(
        &Weights::open(sandbox.path("out")).unwrap().read("result0").unwrap().to_vec().unwrap(),
        &sums,
        1e-3 + 30.0 * product_error() as f32,
    );
    sandbox.zmlc("check m.zmlc").succeeds();
    assert!(
        sandbox.zmlc("bench m.zmlc --input in --runs 1").succeeds().out.contains("rows=1..300")
    );
    save(301);
    sandbox.zmlc("run m.zmlc -i in").fails(&["`rows` is 301", "range 1..300"]);
}
