//! Attention by CUDA's kernels and in blocks, against the portable form.

use zmlc::{
    nn::{Rope, RopeLayout},
    ops::Size,
};

use super::{cuda::*, *};

/// The share of a result that rounding its factors to this dtype may change.
fn rounding(dtype: DType) -> f64 {
    if dtype == DType::BF16 { 2.0 * BF16 } else { BF16 / 4.0 }
}

/// Both lowered forms must be within a `share` of the portable one.
#[track_caller]
fn agrees(
    program: &Program,
    inputs: &[Array],
    kernels: &str,
    share: f64,
    what: impl std::fmt::Debug,
) {
    let [got, expected] = both(program, &no_weights(), inputs, kernels);
    let artifact = portable(Artifact::builder().entry("f", program));
    for (form, got) in
        [("kernels", got), ("blocks", results(&as_on_a_gpu(&artifact, cpu()), inputs))]
    {
        // Padding alone gives zeros, from which there is no relative distance.
        for (got, expected) in got.iter().zip(&expected).filter(|it| it.0 != it.1) {
            let share = if form == "kernels" { share } else { share.max(2.0 * BF16) };
            assert_near(got, expected, share + product_error(), (form, &what));
        }
    }
}

/// One step on a cache that is full of noise. `places` are a start, or starts, counts and pages.
#[track_caller]
fn attends(
    [tokens, heads, key_heads, width, cells]: [usize; 5],
    dtype: DType,
    (attention, rope): (Attention<'_>, Option<Rope>),
    places: &[Array],
    kernels: &str,
) {
    let forward = |([q, k, v], cache, places): ([Tensor; 3], KvCache, Vec<Tensor>)| {
        let step = match places[..] {
            [starts, counts, pages] => Step::paged(tokens, starts, counts, pages, 16),
            _ => Step::single(tokens, places[0], Tensor::new(tokens as i32)),
        };
        let turned = |x| rope.as_ref().map_or(x, |rope| rope.apply(x, step.positions()));
        let (mixed, cache) = step.attend(&attention, [turned(q * 3), turned(k), v], cache);
        [mixed, cache.keys(), cache.values()].map(|it| it.convert(DType::F32))
    };
    let rows = |seed, heads| noise(seed, shape![s = tokens, h = heads, hd = width; f32]);
    let cache = |seed| {
        let floats = noise(seed, shape![h = key_heads, s = cells, hd = width; dtype]);
        let stored = KvCache::placeholder(floats.shape().clone()).tensors()[0].shape().clone();
        Array::from_bytes(stored, floats.bytes().to_vec()).unwrap()
    };
    let inputs =
        [&[rows(0, heads), rows(1, key_heads), rows(2, key_heads), cache(3), cache(4)], places]
            .concat();
    let shapes = Vec::from_iter(inputs.iter().map(|it| it.shape().clone()));
    let cache = KvCache::placeholder(shapes[3].with_dtype(dtype));
    let program =
        trace_fn(forward, ([0, 1, 2].map(|at| shapes[at].clone()), cache, shapes[5..].to_vec()));
    // The kernel for a few tokens rounds nothing, but a new key that lies between two narrow floats may become either.
    let share = match (kernels.contains("flash"), dtype) {
        (true, _) => rounding(dtype),
        (false, DType::F32) => 1e-5,
        (false, _) => 1e-4,
    };
    agrees(&program.unwrap(), &inputs, kernels, share, (width, dtype, places));
}

fn start(at: i32) -> [Array; 1] {
    [Array::from_scalars(shape![; i32], [at]).unwrap()]
}

/// In a cache of 16 times `row` cells for each.
fn paged(starts: &[i32], counts: &[i32], row: usize) -> [Array; 3] {
    let total = starts.len() * row;
    let pages = Array::from_scalars(
        shape![starts.len(), row; i32],
        (0..total).map(|at| (at * 7 % total) as i32),
    );
    [vector(starts), vector(counts), pages.unwrap()]
}

#[test]
fn a_few_tokens_see_what_the_portable_form_does() {
    let (plain, rope) = (Attention::new, || Rope::new(100.0));
    for at in [0, 130, 599] {
        attends(
            [1, 4, 2, 128, 600],
            DType::F16,
            (plain(), Some(rope())),
            &start(at),
            "attend join",
        );
    }
    let interleaved = rope().layout(RopeLayout::Interleaved).partial(32);
    attends(
        [1, 2, 2, 80, 40],
        DType::BF16,
        (plain().soft_cap(2.0), Some(interleaved)),
        &start(39),
        "attend",
    );
    attends([1, 1, 1, 8, 3000], DType::F32, (plain().scale(0.7), None), &start(2500), "attend");
    let windowed = || (plain().sliding_window(150), Some(rope().partial(16)));
    attends([3, 2, 1, 256, 400], DType::F32, windowed(), &start(300), "attend join");
    attends([1, 2, 1, 24, 400], DType::F16, windowed(), &start(151), "attend");

    let three = |counts: [i32; 3]| paged(&[300, 0, 17], &counts, 20);
    attends(
        [5, 2, 1, 128, 960],
        DType::F32,
        (plain(), Some(rope())),
        &three([1, 3, 0]),
        "attend join",
    );
    // A lone token stores its own keys, unless it is padding.
    for counts in [[1, 0, 0], [0, 0, 1], [0; 3]] {
        attends([1, 4, 2, 64, 960], DType::F16, windowed(), &three(counts), "attend");
    }
}

#[test]
fn chunks_and_ragged_batches_see_what_the_portable_form_does() {
    let (plain, fp8) = (|| (Attention::new(), Some(Rope::new(100.0))), DType::F8E4M3FN);
    let windowed = |size| (Attention::new().sliding_window(size).soft_cap(3.0), None);
    for (dtype, width) in [
        (DType::F16, 128),
        (DType::BF16, 72),
        (DType::F32, 40),
        (fp8, 48),
        (DType::F16, 256),
        (fp8, 256),
    ] {
        attends([45, 6, 2, width, 200], dtype, plain(), &start(150), "flash");
        attends(
            [70, 3, 1, width, 720],
            dtype,
            windowed(100),
            &paged(&[130, 0, 17, 97, 5], &[1, 9, 40, 11, 0], 9),
            "flash",
        );
    }
    // Decoding, in which the keys are split.
    for dtype in [DType::F16, fp8] {
        attends(
            [4, 8, 2, 64, 6400],
            dtype,
            plain(),
            &paged(&[1599, 0, 700, 63], &[1, 1, 1, 1], 100),
            "flash join",
        );
        attends(
            [8, 8, 2, 64, 6400],
            dtype,
            windowed(600),
            &paged(&[1500, 0, 700, 63], &[2, 0, 1, 1], 100),
            "flash join",
        );
    }
    attends([1, 2, 2, 64, 3000], fp8, plain(), &start(2999), "flash join");
    attends([33, 80, 1, 16, 2100], DType::BF16, windowed(1030), &start(2000), "flash join");
    attends([6, 2, 2, 8, 64], DType::F16, plain(), &paged(&[3, 9], &[0, 0], 2), "flash");
}

#[test]
fn plain_attention_takes_masks_biases_windows_and_caps() {
    for (index, dtype) in [DType::F16, DType::F32, DType::BF16].into_iter().enumerate() {
        let (tokens, span, [width, wide]) =
            (67 + index, [130, 67, 530][index], [[64, 32], [20, 36], [192, 128]][index]);
        let inputs = [
            noise(0, shape![2, tokens, 4, width; dtype]),
            noise(1, shape![2, span, 2, width; dtype]),
            noise(2, shape![2, span, 2, wide; dtype]),
            noise(3, shape![4, tokens, span; dtype]),
            noise(4, shape![2, 1, 1, span; f32]),
            vector(&[-3, span as i32 - 40]),
        ];
        let cases: [fn(&[Tensor]) -> Attention<'static>; 5] = [
            |_| Attention::new(),
            |given| Attention::new().mask(given[3] * 3).mask(given[4].gt(0)),
            // The second row's keys all have the least float, which leaves their weights equal.
            |given| {
                Attention::new().mask(
                    (given[4].gt(0) | Tensor::new([false, true]).reshape([2, 1, 1, 1]))
                        .select(given[4].full_like(f32::MIN), 0),
                )
            },
            |given| Attention::new().sliding_window(30).start(given[5]).soft_cap(1.5).scale(0.9),
            |_| Attention::new().causal(),
        ];
        for (case, attention) in cases.into_iter().enumerate() {
            let forward = |given: Vec<Tensor>| {
                attention(&given)
                    .axes(1, 2)
                    .forward(given[0] * 2, given[1], given[2])
                    .convert(DType::F32)
            };
            let program =
                trace_fn(forward, Vec::from_iter(inputs.iter().map(|it| it.shape().clone())))
                    .unwrap();
            let kernels = if span > 512 && case != 3 { "flash join" } else { "flash" };
            agrees(&program, &inputs, kernels, rounding(dtype), (dtype, case));
        }
    }
}

/// As an exporter writes it, with one product for the queries, the keys and the values.
fn spelled_out([x, padding]: [Tensor; 2]) -> Tensor {
    let [q, k, v] = x.chunk(2).map(|it| {
        it.unnamed().reshape([x.size(0), x.size(1), 2.into(), 16.into()]).swap_axes(1, 2)
    });
    let scores = q.matmul(k.swap_axes(2, 3)) * 0.25 + padding.unnamed().unsqueeze(1).unsqueeze(1);
    scores.softmax(3).matmul(v).swap_axes(1, 2).convert(DType::F32)
}

#[test]
fn attention_that_is_spelled_out_or_imported_is_fused_too() {
    for (tokens, dtype, kernels) in
        [(50, DType::F16, "flash"), (50, DType::F32, "flash"), (1500, DType::F32, "flash join")]
    {
        let inputs = [noise(0, shape![2, tokens, 96; dtype]), noise(1, shape![2, tokens; dtype])];
        let program =
            trace_fn(spelled_out, inputs.each_ref().map(|it| it.shape().clone())).unwrap();
        let imported = Program::from_stablehlo(program.stablehlo().unwrap(), cpu()).unwrap();
        for program in [program, imported] {
            agrees(&program, &inputs, kernels, rounding(dtype), (tokens, dtype));
            let artifact = portable(Artifact::builder().entry("f", &program));
            let bucket = artifact.entry("f").unwrap().buckets().next().unwrap();
            let loops =
                |it: zmlc::runtime::Bytes| String::from_utf8_lossy(&it).contains("stablehlo.while");
            assert_eq!(
                bucket.lowered_stablehlo(PlatformKind::Tpu).unwrap().is_some_and(loops),
                tokens > 1000
            );
        }
    }
}

#[test]
fn attention_whose_sizes_vary_is_fused_and_sees_no_padding() {
    let (rows, tokens) = (Size::range("rows", 1..=3), Size::range("tokens", 1..=90));
    let program = trace_fn(
        spelled_out,
        [Shape::new(DType::F32, [rows, tokens, 96.into()]), Shape::new(DType::F32, [rows, tokens])],
    )
    .unwrap();
    let [lowered, plain] =
        [true, false].map(|it| portable(Artifact::builder().kernels(it).entry("f", &program)));
    assert_eq!(kernels_of(lowered.entry("f").unwrap().buckets().last().unwrap()).len(), 1);
    let entries = [trusted(&lowered), plain.load(cpu())].map(|it| it.entry_point("f").unwrap());
    for (rows, tokens) in [(1, 5), (3, 90), (2, 71)] {
        let inputs = [noise(0, shape![rows, tokens, 96; f32]), noise(1, shape![rows, tokens; f32])];
        let [got, expected] =
            entries.each_ref().map(|it| it.call(inputs.each_ref()).unwrap().to_vec().unwrap());
        assert_near(&got, &expected, rounding(DType::F32) + product_error(), (rows, tokens));
    }
}

/// Its weights are then equal, and its result is the mean of the values that count.
#[test]
fn a_row_whose_keys_all_have_the_least_float_sees_no_padding_either() {
    let tokens = Size::range("tokens", 1..=90);
    let forward = |[x, seen]: [Tensor; 2]| {
        let x = x.unnamed();
        let scores = x.matmul(x.swap_axes(1, 2));
        seen.unnamed().unsqueeze(1).gt(2).select(scores, f32::MIN).softmax(2).matmul(x)
    };
    let shapes = [
        Shape::new(DType::F32, [2.into(), tokens, 16.into()]),
        Shape::new(DType::F32, [2.into(), tokens]),
    ];
    let program = trace_fn(forward, shapes).unwrap();
    let [lowered, plain] =
        [true, false].map(|it| portable(Artifact::builder().kernels(it).entry("f", &program)));
    let inputs = [noise(0, shape![2, 37, 16; f32]), noise(1, shape![2, 37; f32])];
    let run = |model: LoadedArtifact| {
        model.entry_point("f").unwrap().call(inputs.each_ref()).unwrap().to_vec().unwrap()
    };
    let expected = run(plain.load(cpu()));
    for (form, model) in [("kernels", trusted(&lowered)), ("own", lowered.load(cpu()))] {
        assert_near(&run(model), &expected, rounding(DType::F32) + product_error(), form);
    }
}
