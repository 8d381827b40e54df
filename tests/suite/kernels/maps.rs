//! What lies between the other kernels: views, elementwise ops and reductions.

use zmlc::ops::{Convolution, Interpolation, Span, Window};

use super::*;

/// The calls for a function of images. It follows a convolution, since a program without a kernel gets no map.
#[track_caller]
fn between(sizes: [usize; 4], function: impl FnOnce(Tensor) -> Tensor) -> Vec<String> {
    let filter = noise(2, shape![sizes[1], sizes[1], 3, 1; f32]);
    let inputs = [noise(1, Shape::new(DType::F32, sizes))];
    let convolve = |x: Tensor| {
        // A pointwise one would compute the last map itself.
        let sums = Tensor::ones(shape![4, x.dim(1), 2, 1; f32]) / x.dim(1);
        x.conv(sums, &Convolution::new())
    };
    let first = |x: Tensor| x.conv(Tensor::constant(&filter), &Convolution::new().pad_same());
    let calls = calls_of(&no_weights(), &inputs, 1e-4, |x| vec![convolve(function(first(x[0])))]);
    calls.into_iter().filter(|it| !it.contains("conv") && !it.contains("pack")).collect()
}

#[test]
fn a_group_norm_and_its_activation_are_two_sums_and_a_map() {
    let norm =
        |x: Tensor| x.reshape([2, 8, 4 * 81]).standardize(2, 1e-5).reshape([2, 32, 9, 9]).silu();
    let calls = between([2, 32, 9, 9], norm);
    let count = |kind| calls.iter().filter(|it| it.contains(kind)).count();
    assert_eq!([count("x sum [2, 81, 32]"), count("x map [2, 81, 32]")], [2, 1], "{calls:?}");
}

#[test]
fn views_in_a_row_are_one_copy() {
    // The input and the result have a change of layout too.
    let functions: [fn(Tensor) -> Tensor; 4] = [
        |x| x.reshape([1, 2, 16, 12, 12]).swap_axes(1, 2).reshape([1, 32, 12, 12]),
        |x| {
            x.roll(2, 3)
                .roll(3, -3)
                .reshape([1, 32, 3, 4, 3, 4])
                .swap_axes(3, 4)
                .reshape([1, 32, 9, 16])
        },
        |x| Tensor::concat([x.resize([(2, 24), (3, 24)], Interpolation::Nearest); 2], 1),
        |x| x.pad(2, 1, 2, 0.5).reverse(3).slice(1, 3..),
    ];
    for function in functions {
        let mut calls = between([1, 32, 12, 12], function);
        calls.retain(|it| !it.contains("copy [4, "));
        assert!(calls.len() == 2 && calls.iter().all(|it| it.starts_with("1 x copy")), "{calls:?}");
    }
}

#[test]
fn attention_reads_slices_of_one_array_where_they_lie() {
    let calls = calls_of(&no_weights(), &[noise(1, shape![2, 40, 3, 4, 16; f32])], 1e-5, |x| {
        let [q, k, v] = [0, 1, 2].map(|at| x[0].transpose([2, 0, 3, 1, 4]).at(0, at));
        vec![(q.matmul(k.swap_axes(2, 3)) / 4).softmax(3).matmul(v).swap_axes(1, 2)]
    });
    assert_eq!(calls, ["1 x attention, 4 heads, 40 by 40"]);
}

#[test]
fn callers_at_once_each_have_a_workspace() {
    let blur = |x: Tensor| {
        (0..4).fold(x, |x, _| x.max_pool([1, 2], Window::new(2).stride(1).pad(1, 0)) * 0.9 - x)
    };
    let inputs = [0, 1, 2].map(|seed| [noise(seed, shape![1, 128, 128, 32; f32])]);
    let program = traced(&inputs[0], |x| vec![blur(x[0])]);
    let executable = program.compile(cpu()).unwrap();
    assert!(executable.memory_needs().unwrap().temporaries >= 4 << 20);
    std::thread::scope(|scope| {
        for input in &inputs {
            let (executable, ([_, expected], _)) =
                (&executable, both_ways(&program, &no_weights(), input));
            scope.spawn(move || {
                for _ in 0..30 {
                    assert!(
                        executable.call(&input[0]).unwrap().to_vec::<f32>().unwrap() == expected
                    );
                }
            });
        }
    });
}

#[test]
fn quantizing_and_back_is_one_map() {
    let values = (0..4096).map(|at| if at == 7 { f64::NAN } else { f64::from(at - 2000) / 8.0 });
    let x = [Array::from_scalars(shape![1, 4, 32, 32; f32], values).unwrap()];
    let calls = calls_of(&no_weights(), &x, 0.0, |x| {
        let y = x[0].max_pool([1, 2], Window::new(2).stride(1));
        let bytes = ((y / 0.75).round() + 3).clamp(-128, 127).convert(DType::I8);
        vec![(bytes.convert(DType::F32) - 3) * 0.75]
    });
    assert!(
        calls.len() == 2 && calls[0].starts_with("1 x map") && calls[0].ends_with("4 ops"),
        "{calls:?}"
    );
}

#[test]
fn a_long_chain_is_cut_into_maps() {
    let calls =
        between([1, 16, 12, 12], |x| (0..300).fold(x, |y, at| (y * 0.9 + x).reverse(2 + at % 2)));
    assert!(calls.iter().any(|it| it.contains("x map")), "{calls:?}");
}

#[test]
fn windows_over_three_axes_get_kernels() {
    let x = [noise(1, shape![2, 6, 5, 7, 8; f32])];
    let cases = [
        ([4, 6, 3, 3, 3], Convolution::new().pad(1)),
        ([4, 3, 2, 3, 1], Convolution::new().stride([2, 1, 2]).dilation([2, 1, 1]).groups(2)),
        ([6, 1, 3, 3, 3], Convolution::new().pad(1).groups(6)),
        ([5, 6, 3, 1, 1], Convolution::new().pad([1, 0, 0]).stride([2, 1, 1])),
        ([2, 6, 9, 2, 2], Convolution::new().pad([4, 0, 0])),
        ([6, 2, 3, 2, 2], Convolution::new().stride(2).pad(1).transposed(1)),
    ];
    for (sizes, options) in cases {
        let filter = noise(2, Shape::new(DType::F32, sizes));
        let calls = calls_of(&no_weights(), &x, 1e-4, |x| {
            let y = x[0].conv(Tensor::constant(&filter), &options).relu();
            vec![y.max_pool([2, 3, 4], Window::new(2).stride(1))]
        });
        let has = |kind| calls.iter().any(|it| it.contains(kind));
        assert!(
            has("conv [") && has("max pool 2x2") && has("max pool 1x2"),
            "{sizes:?}: {calls:?}"
        );
    }
}

/// One op of a random chain. `earlier` has the values so far.
fn step(rng: &mut Rng, x: Tensor, earlier: &[Tensor]) -> Tensor {
    let (rank, len) = (x.rank(), x.shape().len());
    let axis = rng.usize(..rank);
    let (size, sizes) = (x.dim(axis), Vec::from_iter(x.shape().sizes()));
    let alike = earlier.iter().filter(|it| it.shape().same_type(x.shape())).collect::<Vec<_>>();
    let other = *alike[rng.usize(..alike.len())];
    let (may_grow, may_shrink) = (len < 20_000, len > 3000 && size > 1);
    match rng.usize(..22) {
        0 | 1 => x.swap_axes(axis, rng.usize(..rank)),
        2 | 3 => {
            // The same elements, cut at other places.
            let (mut rest, mut sizes) = (len, Vec::new());
            for _ in 0..rng.usize(1..4) {
                let factors = Vec::from_iter((1..70).filter(|&it| rest.is_multiple_of(it)));
                sizes.push(factors[rng.usize(..factors.len())]);
                rest /= sizes[sizes.len() - 1];
            }
            sizes.insert(rng.usize(..=sizes.len()), rest);
            x.reshape(sizes)
        }
        4 if may_shrink => x.slice(axis, Span::stepped(rng.usize(..size / 2).., rng.usize(1..3))),
        5 => x.reverse(axis),
        6 => x.roll(axis, rng.isize(-5..5)),
        7 if may_grow => Tensor::concat([x, other.slice(axis, ..rng.usize(1..=size)), -x], axis),
        8 if may_grow => x.pad(axis, rng.isize(-isize::from(size > 1)..3), rng.isize(0..3), 0.25),
        9 if may_grow => x.repeat_interleave(axis, 2),
        10 if may_grow => x.resize(
            [(axis, size + rng.usize(..=size))],
            Interpolation::Bilinear { align_corners: rng.bool() },
        ),
        11 => {
            let indices =
                Vec::from_iter((0..size).map(|_| rng.i32(-(size as i32)..size as i32 + 2)));
            x.take(axis, Tensor::constant(&vector(&indices)))
        }
        12 => x - x.mean(axis).unsqueeze(axis as isize),
        13 => x.softmax(axis) * size.min(8),
        14 if rank > 1 && len / size > 500 => [Tensor::max, Tensor::min][rng.usize(..2)](x, axis),
        15 => x + x.mean(..),
        16 => {
            let sizes = sizes.iter().map(|&size| if rng.bool() { 1 } else { size });
            let values = noise(len as u64, Shape::new(DType::F32, sizes));
            x * Tensor::constant(&values.convert([DType::F32, DType::F16][rng.usize(..2)]).unwrap())
                .convert(DType::F32)
        }
        17 => (x.gt(other) | other.eq(x)).select(x, other),
        18 => [Tensor::tanh, Tensor::sigmoid, Tensor::gelu, Tensor::abs, Tensor::sin]
            [rng.usize(..5)](x),
        19 => (x.square() + 1).rsqrt().clamp(other.minimum(0.5), 0.9),
        _ => (x + other) / 2,
    }
}

fn random_chains(seeds: std::ops::Range<u64>) {
    let mut kinds = Vec::new();
    for seed in seeds {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let mut size = |sizes: &[usize]| sizes[rng.usize(..sizes.len())];
        let sizes = [size(&[1, 2, 3]), size(&[6, 14, 35]), size(&[8, 12, 21]), size(&[16, 33, 48])];
        let inputs = [noise(seed, Shape::new(DType::F32, sizes))];
        kinds.extend(calls_of(&no_weights(), &inputs, 1e-4, |x| {
            let mut values = vec![x[0].max_pool([1, 2], Window::new(2).stride(1).pad(1, 0))];
            for _ in 0..rng.usize(2..14) {
                values.push(step(rng, values[values.len() - 1], &values));
            }
            vec![values[values.len() - 1], values[rng.usize(..values.len())]]
        }));
    }
    for kind in ["x copy", "x map", "x sum", "x max [", " parts"] {
        assert!(kinds.iter().any(|it| it.contains(kind)), "no chain had a call with {kind:?}");
    }
}

#[test]
fn random_chains_give_the_same_results() {
    random_chains(0..60);
}

#[test]
#[ignore = "takes minutes"]
fn many_more_chains_give_the_same_results() {
    random_chains(1000..2000);
}
