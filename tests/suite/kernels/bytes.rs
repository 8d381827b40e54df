//! Quantized convolutional nets, whose images stay bytes. Scales are powers of two, so no two ways to compute them differ.

use zmlc::ops::{Convolution, Window};

use super::*;

/// Through bytes and back, as ONNX's QDQ form has it.
fn stored(x: Tensor, dtype: DType, scale: f64, zero: i32) -> Tensor {
    let (range, zero) =
        (dtype.integer_range().unwrap(), Tensor::scalar(zero, dtype).convert(DType::F32));
    let bytes = ((x / scale).round() + zero)
        .clamp(*range.start() as f64, *range.end() as f64)
        .convert(dtype);
    (bytes.convert(DType::F32) - zero) * scale
}

/// A filter of small signed bytes, with a scale for each output.
fn filter(seed: u64, sizes: [usize; 4]) -> Tensor {
    let (mut rng, shape) = (Rng::with_seed(seed), Shape::new(DType::I8, sizes));
    let bytes =
        Array::from_scalars(shape.clone(), (0..shape.len()).map(|_| rng.i32(-9..=9))).unwrap();
    let scales = (0..sizes[0]).map(|at| 0.5f64.powi(5 + at as i32 % 2));
    let scales = Array::from_scalars(shape![sizes[0], 1, 1, 1; f32], scales).unwrap();
    Tensor::constant(&bytes).convert(DType::F32) * Tensor::constant(&scales)
}

fn net(x: Tensor, dtype: DType) -> Tensor {
    let (bytes, same) = (|x| stored(x, dtype, 0.0625, 5), Convolution::new().pad(1));
    let stem = bytes(bytes(x).conv(filter(1, [24, 3, 3, 3]), &same).relu());
    let pooled = bytes(stem.max_pool([2, 3], [Window::new(2); 2]));
    let inner = bytes(pooled.conv(filter(2, [24, 1, 3, 3]), &same.clone().groups(24)).relu6());
    let inner = bytes(inner.conv(filter(3, [24, 24, 1, 1]), &Convolution::new()));
    let sum = stored((inner + pooled).relu(), dtype, 0.125, 0);
    let gate = bytes(sum.conv(filter(4, [40, 24, 3, 3]), &same.stride(2)));
    bytes(gate * stored(gate.sigmoid(), dtype, 0.0078125, 0))
}

#[test]
fn images_stay_bytes_from_layer_to_layer() {
    for (dtype, images) in [(DType::U8, 1), (DType::I8, 3)] {
        let x = [noise(1, shape![images, 3, 36, 44; f32])];
        let calls = calls_of(&no_weights(), &x, 0.0, |x| vec![net(x[0], dtype)]);
        let (maps, layers): (Vec<_>, Vec<_>) = calls.iter().partition(|it| is_map(it));
        assert_eq!(
            layers,
            [
                "1 x conv i8[24, 24, 1, 1], 18x22 to 18x22 round + BYTE residual relu quantize",
                "1 x conv i8[24, 3, 3, 3], 36x44 to 36x44 relu quantize",
                "1 x conv i8[40, 24, 3, 3], 18x22 to 9x11 quantize look up",
                "1 x widen, depthwise conv [24, 1, 3, 3], 18x22 to 18x22 clamp quantize",
                "1 x widen, max pool 2x2, 24 channels, 36x44 to 18x22 quantize",
            ]
            .map(|it| it.replace("BYTE", &dtype.to_string()))
            .iter()
            .collect::<Vec<_>>()
        );
        assert_eq!(maps.len(), 2, "{maps:?}");
    }
}

#[test]
fn groups_of_eight_outputs_or_more_are_summed_as_integers() {
    for (groups, name) in [
        (2, "conv i8[48, 24, 3, 3]"),
        (6, "conv i8[48, 8, 3, 3]"),
        (12, "widen, conv [48, 4, 3, 3]"),
    ] {
        let calls = calls_of(&no_weights(), &[noise(1, shape![2, 48, 30, 14; f32])], 0.0, |x| {
            let bytes = |x| stored(x, DType::U8, 0.0625, 100);
            let options = Convolution::new().pad(1).groups(groups);
            vec![bytes(bytes(x[0]).conv(filter(1, [48, 48 / groups, 3, 3]), &options))]
        });
        assert!(calls.iter().any(|it| it.contains(name)), "{calls:?}");
    }
}

#[test]
fn what_else_reads_a_value_between_two_layers_still_gets_it() {
    let x = [noise(1, shape![2, 16, 12, 12; f32])];
    calls_of(&no_weights(), &x, 0.0, |x| {
        let bytes = |x| stored(x, DType::U8, 0.0625, 100);
        let sums = bytes(x[0]).conv(filter(1, [16, 16, 1, 1]), &Convolution::new());
        let (first, second) =
            (bytes(sums), bytes(bytes(x[0]).conv(filter(2, [16, 16, 1, 1]), &Convolution::new())));
        let gate = second.hard_sigmoid().gt(0.5).convert(DType::F32);
        vec![sums, bytes(first + second), bytes(second * gate), gate]
    });
}

#[test]
fn bytes_themselves_are_pooled_and_moved() {
    for dtype in [DType::U8, DType::I8] {
        let mut rng = Rng::with_seed(1);
        let bits = Vec::from_iter((0..20 * 30 * 30).map(|_| rng.u8(..)));
        let x = [Array::from_bytes(Shape::new(dtype, [1, 20, 30, 30]), bits).unwrap()];
        let calls = calls_of(&no_weights(), &x, 0.0, |x| {
            let pooled = x[0].max_pool([2, 3], [Window::new(3).stride(2).pad(1, 1); 2]);
            vec![Tensor::concat([pooled, pooled.reverse(2)], 1)]
        });
        assert!(calls.iter().any(|it| it.contains("widen, max pool 3x3")), "{calls:?}");
    }
}

#[test]
fn sums_too_long_for_an_i32_are_left_to_floats() {
    let x = [Array::from_bytes(shape![1, 40_000, 1, 1; u8], vec![255; 40_000]).unwrap()];
    calls_of(&no_weights(), &x, 1e-3, |x| {
        let filter = Array::from_bytes(shape![2, 40_000, 1, 1; u8], vec![255; 80_000]).unwrap();
        let [x, filter] =
            [x[0], Tensor::constant(&filter)].map(|it| it.convert(DType::F32) * 0.0001220703125);
        vec![
            x.conv(filter, &Convolution::new()).flatten(),
            x.flatten().matmul(filter.reshape([2, 40_000]).swap_axes(0, 1)),
        ]
    });
}
