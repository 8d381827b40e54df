//! Convolutions and pooling, and what is fused with them.

use zmlc::{
    nn::{BatchNorm, Conv},
    ops::{Convolution, Interpolation, Precision, Window},
    prelude::*,
};

use super::{
    ACTIVATIONS, Function,
    lowering::{Lowering, Supply, spoiled},
    noise,
};

/// Sums of a few hundred terms, in another order.
const REORDERED: f32 = 16.0 * f32::EPSILON;

/// Winograd's transforms scale values by up to 100 before they cancel.
const WINOGRAD: f32 = 100.0 * f32::EPSILON;

/// A name in the profile, the sizes of the input and of the filter, and the options.
type Case = (&'static str, &'static [usize], &'static [usize], Convolution<'static>);

fn cases() -> Vec<Case> {
    let plain = Convolution::new;
    vec![
        ("x conv [19, 24, 1, 1]", &[2, 24, 7, 9], &[19, 24, 1, 1], plain()),
        ("x conv [19, 24, 1, 1]", &[2, 24, 7, 9], &[19, 24, 1, 1], plain().stride(2)),
        ("x conv [17, 3, 7, 7]", &[1, 3, 23, 20], &[17, 3, 7, 7], plain().stride(2).pad(3)),
        ("x conv [8, 5, 3, 2]", &[5, 11, 12], &[8, 5, 3, 2], plain().dilation([2, 3]).pad_same()),
        ("x conv [8, 5, 3, 3]", &[2, 9, 8, 5], &[8, 5, 3, 3], plain().axes(3, [1, 2]).pad(1)),
        ("in 3 groups", &[2, 12, 9, 9], &[18, 4, 3, 3], plain().groups(3).pad(1)),
        ("in 6 groups", &[2, 6, 9, 9], &[12, 1, 3, 3], plain().groups(6).pad(1)),
        ("in 9 groups", &[2, 36, 9, 17], &[36, 4, 3, 3], plain().groups(9).pad(1)),
        ("in 5 groups", &[1, 15, 6, 7], &[15, 8, 2, 2], plain().stride(2).groups(5).transposed(0)),
        ("depthwise", &[2, 21, 9, 10], &[21, 1, 3, 3], plain().groups(21).pad(1)),
        ("depthwise", &[1, 32, 11, 11], &[32, 1, 5, 5], plain().groups(32).stride(2).pad(2)),
        ("to 12x14", &[2, 9, 6, 7], &[9, 17, 4, 4], plain().stride(2).pad(1).transposed(0)),
        ("in 2 groups", &[1, 8, 5, 5], &[8, 3, 3, 3], plain().stride(3).groups(2).transposed(1)),
        ("to 1x15", &[2, 10, 30], &[19, 10, 3], plain().stride(2).pad(1)),
        ("to 1x30", &[2, 10, 30], &[19, 10, 3], plain().dilation(4).pad_unevenly(8, 0)),
        ("depthwise", &[2, 20, 30], &[20, 1, 4], plain().groups(20).pad_unevenly(3, 0)),
        ("to 1x60", &[2, 10, 15], &[10, 6, 8], plain().stride(4).pad(2).transposed(0)),
    ]
}

fn image(sizes: &[usize]) -> Shape {
    Shape::new(DType::F32, sizes.iter().copied())
}

fn batch_norm(supply: &Supply, x: Tensor) -> Tensor {
    let [mean, root, scale, shift] = [(); 4].map(|()| supply.weight(&[x.dim(1)]));
    BatchNorm::new(mean, root * root + 0.5, Some(scale), Some(shift)).forward(x, 1)
}

/// A convolution that keeps the image's size, and its batch norm.
fn normed(supply: &Supply, x: Tensor, outputs: usize, taps: usize, groups: usize) -> Tensor {
    let filter = supply.weight(&[outputs, x.dim(1) / groups, taps, taps]);
    batch_norm(supply, x.conv(filter, &Convolution::new().pad(taps / 2).groups(groups)))
}

#[test]
fn every_kind_of_convolution_is_one_call() {
    for (name, input, filter, options) in cases() {
        println!("{input:?} by {filter:?}, {options:?}");
        let lowering = Lowering::of(&[noise(0, image(input))], |supply, x| {
            x[0].conv(supply.weight(filter), &options)
        });
        lowering.assert_is_one_call(name);
        lowering.assert_agrees(REORDERED);
    }
}

#[test]
fn narrow_floats_are_summed_in_f32() {
    for dtype in [DType::F16, DType::BF16] {
        for channels in [3, 20] {
            let lowering =
                Lowering::of(&[noise(0, shape![2, channels, 9, 9; dtype])], |supply, x| {
                    let filter = supply.scaled(shape![17, channels, 3, 3; dtype], 1.0);
                    x[0].conv(filter, &Convolution::new().pad(1).accumulate(DType::F32))
                });
            lowering.assert_is_one_call("x conv");
            lowering.assert_agrees(REORDERED);
        }
    }
}

#[test]
fn a_filter_that_is_an_input_is_packed_on_each_call() {
    let inputs = [noise(0, shape![1, 32, 12, 12; f32]), noise(1, shape![32, 32, 3, 3; f32])];
    let lowering = Lowering::of(&inputs, |_, x| x[0].conv(x[1], &Convolution::new().pad(1)));
    let calls = ["1 x conv [32, 32, 3, 3], 12x12 to 12x12", "1 x pack f32[32, 32, 3, 3]"];
    assert_eq!(lowering.calls, calls);
    lowering.assert_agrees(REORDERED);
}

#[test]
fn wide_filters_of_three_by_three_use_winograd_unless_precision_is_asked_for() {
    for (channels, side, precision, name, share) in [
        (64, 28, Precision::Default, "x winograd conv", WINOGRAD),
        (33, 15, Precision::Default, "x winograd conv", WINOGRAD),
        (64, 28, Precision::Highest, "x conv", REORDERED),
        (12, 28, Precision::Default, "x conv", REORDERED),
    ] {
        let lowering = Lowering::of(&[noise(0, image(&[2, channels, side, side]))], |supply, x| {
            let options = Convolution::new().pad(1).precision(precision);
            x[0].conv(supply.weight(&[channels, channels, 3, 3]), &options)
        });
        lowering.assert_is_one_call(name);
        lowering.assert_agrees(share);
    }
}

#[test]
fn wide_groups_use_winograd_too() {
    let lowering = Lowering::of(&[noise(0, image(&[2, 72, 20, 20]))], |supply, x| {
        x[0].conv(supply.weight(&[72, 24, 3, 3]), &Convolution::new().pad(1).groups(3))
    });
    lowering.assert_is_one_call("x winograd conv");
    lowering.assert_agrees(WINOGRAD);
}

#[test]
fn a_pointwise_layer_computes_the_map_that_only_it_reads() {
    let functions: [fn(&Supply, Tensor) -> Tensor; 4] = [
        |supply, x| batch_norm(supply, Tensor::concat([x, x * 0.5, x.slice(1, 3..)], 1)).relu(),
        |_, x| x * x.mean([2, 3]).sigmoid().reshape([2, 24, 1, 1]),
        |_, x| (x + x.abs()).tanh(),
        |_, x| {
            Tensor::concat(
                [
                    x,
                    x.slice(2, ..6)
                        .slice(3, ..5)
                        .resize([(2, 12), (3, 10)], Interpolation::Nearest),
                ],
                1,
            )
        },
    ];
    for (function, is_shared) in functions.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let lowering = Lowering::of(&[noise(0, image(&[2, 8, 12, 10]))], |supply, x| {
            let between = function(supply, normed(supply, x[0], 24, 3, 1));
            let y = normed(supply, between, 20, 1, 1);
            if is_shared { y + normed(supply, between, 20, 3, 1) } else { y }
        });
        let is_linked = lowering.maps.iter().any(|it| it.ends_with(", linked"));
        assert_eq!(is_linked, !is_shared, "{:?}", lowering.maps);
        lowering.assert_agrees(WINOGRAD);
    }
}

#[test]
fn a_bias_a_batch_norm_and_any_activation_are_fused() {
    // Wide enough to reach both ends of `relu6`.
    let values = noise(0, shape![2, 20, 7, 7; f32]);
    let input =
        Array::from_scalars(values.shape().clone(), values.scalars().map(|it| 16.0 * it.to_f64()));
    let inputs = [input.unwrap()];
    for (name, activation) in ACTIVATIONS {
        for groups in [1, 20] {
            let lowering = Lowering::of(&inputs, |supply, x| {
                let layer =
                    Conv::new(supply.weight(&[20, 20 / groups, 3, 3]), Some(supply.weight(&[20])));
                let y = layer.with(Convolution::new().groups(groups)).forward(x[0]);
                activation(batch_norm(supply, y))
            });
            lowering.assert_is_one_call(&format!("+ bias {name}"));
            assert_eq!(["add", "multiply", "rsqrt"].map(|op| lowering.count(op)), [0; 3]);
            assert!(lowering.maps.iter().all(|it| it.contains("copy")), "{:?}", lowering.maps);
            lowering.assert_agrees(2.0 * REORDERED);
        }
    }
}

#[test]
fn a_stack_of_layers_is_one_call_for_each_with_no_transposes_between() {
    let stack = |blocks: usize| {
        Lowering::of(&[noise(0, shape![2, 3, 24, 24; f32])], |supply, x| {
            let stem = normed(supply, x[0], 32, 5, 1).relu();
            let mut x = stem.max_pool([2, 3], Window::new(3).stride(2).pad(1, 1));
            for _ in 0..blocks {
                let inner = normed(supply, x, 32, 3, 1).relu();
                x = (normed(supply, inner, 32, 3, 1) + x).relu();
                let wide = normed(supply, x, 48, 1, 1).relu6();
                let wide = normed(supply, wide, 48, 3, 48).hard_swish();
                x += normed(supply, wide, 32, 1, 1).silu();
            }
            x
        })
    };
    for blocks in [1, 3] {
        let lowering = stack(blocks);
        let count = |call: &String| call.split(' ').next().unwrap().parse::<usize>().unwrap();
        // That gives the result the model's layout.
        assert_eq!(lowering.maps, ["1 x copy [2, 32, 144]"]);
        let calls = &lowering.calls;
        assert_eq!(calls.iter().map(count).sum::<usize>(), 2 + 5 * blocks, "{calls:#?}");
        for fused in ["+ bias + residual relu", "+ bias silu + residual"] {
            let found = calls.iter().find(|call| call.ends_with(fused));
            assert_eq!(found.map(count), Some(blocks), "{calls:#?}");
        }
        lowering.assert_nothing_heavy_is_left();
        // The result goes back to channels first, and the input may have to leave that order.
        assert!(lowering.count("transpose") <= 2, "{} transposes", lowering.count("transpose"));
        assert_eq!(["add", "multiply", "maximum"].map(|op| lowering.count(op)), [0; 3]);
        lowering.assert_agrees(WINOGRAD);
    }
}

#[test]
fn a_depthwise_layer_of_large_images_shares_a_call_with_its_neighbours() {
    // With the side of the image, whether the first layer's result is read again, and the layers of each call.
    let cases: [(usize, bool, &[usize]); 3] =
        [(45, false, &[3]), (45, true, &[1, 2]), (9, false, &[1, 1, 1])];
    for (side, is_read_again, expected) in cases {
        let lowering = Lowering::of(&[noise(0, image(&[2, 8, side, side]))], |supply, x| {
            let wide = normed(supply, x[0], 48, 1, 1).relu6();
            let mixed = normed(supply, wide, 48, 3, 48).hard_swish();
            normed(supply, mixed, 8, 1, 1) + if is_read_again { wide.slice(1, ..8) } else { x[0] }
        });
        let mut layers =
            Vec::from_iter(lowering.calls.iter().map(|it| it.split(", then ").count()));
        layers.sort_unstable();
        assert_eq!(layers, expected, "{:#?}", lowering.calls);
        lowering.assert_agrees(REORDERED);
    }
}

const POOLS: [(&str, Function); 7] = [
    ("max pool 2x2", |x| x.max_pool([2, 3], Window::new(2))),
    ("max pool 3x3", |x| x.max_pool([2, 3], Window::new(3).stride(2).pad(1, 1))),
    ("max pool 3x2", |x| x.max_pool([2, 3], [Window::new(3).ceil(), Window::new(2).dilation(2)])),
    ("max pool", |x| x.max_pool(3, Window::new(3).stride(2))),
    ("sum pool 2x2", |x| x.avg_pool([2, 3], Window::new(2))),
    ("sum pool 3x3", |x| x.avg_pool([2, 3], Window::new(3).stride(1).pad(1, 1))),
    ("sum pool 3x3", |x| x.avg_pool([2, 3], Window::new(3).stride(2).pad(1, 1).exclude_pad())),
];

/// A pool between two convolutions, where a network has it.
fn pooled(input: Array, pool: Function) -> Lowering {
    Lowering::of(&[input], |supply, x| {
        let pointwise = |x: Tensor| x.conv(supply.weight(&[21, 21, 1, 1]), &Convolution::new());
        pointwise(pool(pointwise(x[0])))
    })
}

#[test]
fn pooling_gets_a_kernel_in_the_layout_of_its_neighbours() {
    for (name, pool) in POOLS {
        let lowering = pooled(noise(0, shape![2, 21, 11, 10; f32]), pool);
        assert!(lowering.calls.concat().contains(name), "{:?} has no {name}", lowering.calls);
        lowering.assert_nothing_heavy_is_left();
        assert!(lowering.count("transpose") <= 2, "{} transposes", lowering.count("transpose"));
        lowering.assert_agrees(REORDERED);
    }
}

#[test]
fn global_pooling_needs_no_transpose_of_its_input() {
    let pools: [Function; 4] = [
        |x| x.adaptive_avg_pool([(2, 1), (3, 1)]).squeeze([2, 3]),
        |x| x.mean([2, 3]),
        |x| x.max([2, 3]),
        |x| x.avg_pool([2, 3], Window::new(7)).squeeze([2, 3]),
    ];
    for pool in pools {
        let lowering = Lowering::of(&[noise(0, shape![2, 7, 7, 8; f32])], |supply, x| {
            pool(normed(supply, x[0].move_axis(3, 1), 24, 3, 1).relu())
        });
        lowering.assert_nothing_heavy_is_left();
        assert!(!lowering.maps.concat().contains("copy"), "{:?}", lowering.maps);
        assert_eq!(lowering.count("transpose"), 0, "{}", lowering.text);
        lowering.assert_agrees(REORDERED);
    }
}

/// Seven images of 1.3 MB make parts of two, two and three.
#[test]
fn a_large_batch_runs_in_parts() {
    let inputs = [noise(0, shape![7, 3, 100, 100; f32]), noise(1, shape![7, 32; f32])];
    let lowering = Lowering::of(&inputs, |supply, x| {
        let first = normed(supply, x[0], 32, 1, 1).relu();
        let gated = first.tanh() * x[1].reshape([7, 32, 1, 1]);
        let second = normed(supply, gated.reverse(3), 32, 3, 32) + first;
        let both = Tensor::concat([second.slice(1, ..8), first.slice(1, 8..)], 1);
        let small = normed(supply, both.max_pool([2, 3], Window::new(10)), 32, 1, 1);
        // This mixes the images, so it must stay out of the parts.
        small + second.reverse(0).slice(2, ..10).slice(3, ..10)
    });
    lowering.assert_agrees(REORDERED);
    let counts = Vec::from_iter(lowering.calls.iter().map(|call| &call[..8]));
    assert_eq!(counts, ["1 x conv", "3 x conv", "3 x dept", "3 x max "]);
}

#[test]
fn nan_and_infinity_reach_the_windows_that_they_are_in_and_no_others() {
    for (name, input, filter, options) in cases() {
        println!("{input:?} by {filter:?}, {options:?}");
        let lowering = Lowering::of(&[spoiled(image(input))], |supply, x| {
            x[0].conv(supply.weight(filter), &options).relu()
        });
        lowering.assert_is_one_call(name);
        lowering.assert_agrees(REORDERED);
    }
    for (name, pool) in POOLS {
        let lowering =
            Lowering::of(&[spoiled(shape![2, 10, 10, 21; f32])], |_, x| pool(x[0].move_axis(3, 1)));
        lowering.assert_is_one_call(name);
        lowering.assert_agrees(REORDERED);
        assert!(lowering.pairs().any(|(got, _)| got.is_nan()));
    }
}

/// A tile's outputs are sums and differences of all its inputs, so an infinity may become a NaN, and
/// either may reach the rest of the tile.
#[test]
fn winograd_never_hides_nan_or_infinity() {
    let lowering = Lowering::of(&[spoiled(shape![1, 32, 28, 28; f32])], |supply, x| {
        x[0].conv(supply.weight(&[32, 32, 3, 3]), &Convolution::new().pad(1))
    });
    lowering.assert_is_one_call("winograd");
    let (mut hit, mut spread) = (0, 0);
    for (got, expected) in lowering.pairs() {
        assert!(expected.is_finite() || !got.is_finite(), "{expected} became {got}");
        hit += usize::from(!expected.is_finite());
        spread += usize::from(!got.is_finite());
    }
    // Each of three inputs is in at most four tiles of 16 pixels.
    assert!(hit > 0 && spread <= 3 * 4 * 16 * 32, "{hit} values became {spread}");
}
