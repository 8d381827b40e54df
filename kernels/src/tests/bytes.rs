//! Windows over bytes. Every number is a small multiple of a power of two, so nothing rounds but what should.

use zmlc_kernel_abi::{
    Byte, ConvLayout, Filter, IntegerMatrices, Method, PackCall, PoolLayout, Pooling, QuantizeCall,
    Slide,
};

use super::{
    windows::{outputs, slide},
    *,
};

/// Random bytes, and what they stand for.
struct Bytes {
    bits: Vec<u8>,
    scaling: Scaling,
}

impl Bytes {
    fn new(rng: &mut Rng, len: usize, scale: f32) -> Bytes {
        let byte = if rng.bool() { Byte::U8 } else { Byte::I8 };
        let zero = [0, 128, rng.u8(..)][rng.usize(..3)];
        Bytes {
            bits: (0..len).map(|_| rng.u8(..)).collect(),
            scaling: Scaling { byte, zero, scale },
        }
    }

    fn at(&self, index: usize) -> f64 {
        let value = |bits: u8| {
            if self.scaling.byte == Byte::U8 { f64::from(bits) } else { bits.cast_signed().into() }
        };
        (value(self.bits[index]) - value(self.scaling.zero)) * f64::from(self.scaling.scale)
    }
}

/// Holds `kernel` to `values` after some random steps.
fn check_with_tail(
    rng: &mut Rng,
    mut values: Vec<f64>,
    kernel: impl Fn(&Cpu, &Tail<'_>, OutBytes<'_>),
) {
    let (added, bytes) = (Bytes::new(rng, values.len(), 0.5), Bytes::new(rng, values.len(), 0.25));
    let floats = Vec::from_iter((0..values.len()).map(|at| added.at(at) as f32));
    let table = Vec::from_iter((0..256).map(|_| rng.u8(..)));
    let quantize =
        |scale: f32| Quantize::new(QuantizeCall { low: -128, high: 127 }, scale, 3.0).inverted();
    let steps_of = |y: f64, scale: f64| ((y / scale).round_ties_even() + 3.0).clamp(-128.0, 127.0);
    let all = [
        Step::Round(quantize(0.5), Scaling { byte: Byte::I8, zero: 0xfe, scale: 0.25 }),
        Step::Add(&floats),
        Step::AddBytes(&bytes.bits, bytes.scaling),
        Step::Activate(Activation::Relu),
        Step::Activate(Activation::Clamp((-7.25f32).to_bits(), 20f32.to_bits())),
    ];
    let (steps, ending) =
        (Vec::from_iter((0..rng.usize(..4)).map(|_| all[rng.usize(..5)])), rng.usize(..3));
    for (at, y) in values.iter_mut().enumerate() {
        for step in &steps {
            *y = match *step {
                Step::Round(..) => (steps_of(*y, 0.5) + 2.0) * 0.25,
                Step::Add(_) => *y + added.at(at),
                Step::AddBytes(..) => *y + bytes.at(at),
                Step::Activate(activation) => activate(activation, *y),
            };
        }
        let bits = (steps_of(*y, 0.25) as i8).cast_unsigned();
        *y = [*y, bits.into(), table[usize::from(bits)].into()][ending];
    }
    let tail = Tail::new(steps, (ending > 0).then(|| quantize(0.25)));
    let tail = if ending == 2 { tail.with_table(&table).unwrap() } else { tail };
    check(&values, 0.0, |cpu, out| {
        let mut narrow = vec![7; out.len()];
        let room: &mut [u8] = if ending == 0 { bytemuck::cast_slice_mut(out) } else { &mut narrow };
        kernel(cpu, &tail, room.into());
        out.iter_mut().zip(narrow).filter(|_| ending > 0).for_each(|(to, byte)| *to = byte.into());
        // The sign of a zero is not promised.
        out.iter_mut().for_each(|y| *y += 0.0);
    });
}

fn layout(
    rng: &mut Rng,
    longest: [usize; 2],
    [outputs, inputs, groups]: [usize; 3],
    method: Method,
) -> ConvLayout {
    let (is_pointwise, is_usual) = (rng.usize(..4) == 0, method == Method::Depthwise && rng.bool());
    let slides @ [down, across] = longest.map(|longest| match is_pointwise {
        true => Slide::pointwise(rng.usize(1..=longest)),
        false if is_usual => Slide {
            taps: [3, 3, 5][rng.usize(..3)],
            stride: rng.usize(1..3),
            pad: rng.i64(0..3),
            ..Slide::pointwise(rng.usize(1..=longest))
        },
        false => Slide { spread: 1, ..slide(rng, longest, false) },
    });
    let (filter, row) = (
        Filter { sizes: [outputs, inputs, down.taps, across.taps], groups, method },
        across.inputs * inputs * groups,
    );
    ConvLayout {
        images: rng.usize(1..4),
        slides,
        filter,
        strides: [down.inputs * row, row, inputs * groups, 1],
    }
}

/// The sums of a filter that has a row of taps and inputs for each output.
fn sums(layout: &ConvLayout, input: &Bytes, filter: &Bytes) -> Vec<f64> {
    let &ConvLayout {
        images,
        slides,
        filter: Filter { sizes: [channels, inputs, down, across], groups, .. },
        strides,
    } = layout;
    outputs(images, slides, channels, |image, output, window| {
        let tap = |&[(row, y), (column, x)]: &[(usize, usize); 2]| {
            let from = image * strides[0]
                + y * strides[1]
                + x * strides[2]
                + output / (channels / groups) * inputs;
            let first = ((output * down + row) * across + column) * inputs;
            (0..inputs).map(|at| input.at(from + at) * filter.at(first + at)).sum::<f64>()
        };
        window.iter().map(tap).sum()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, failure_persistence: None, ..Default::default() })]

    #[test]
    fn convolutions_of_integers(
        seed: u64,
        longest in prop::sample::select(&[[1, 400], [5, 5], [22, 22]][..]),
        inputs in sizes(&[1, 3, 16, 64, 70], 8),
        channels in sizes(&[1, 16, 24, 48, 65, 130], 20),
    ) {
        let rng = &mut Rng::with_seed(seed);
        let groups = rng.usize(..5).max(2) - 1;
        let (own, channels) = (channels, channels * groups);
        let layout = layout(rng, longest, [channels, inputs, groups], Method::Direct);
        let (depth, images) = (layout.filter.sizes[1..].iter().product::<usize>(), layout.images);
        let (input, mut filter) = (Bytes::new(rng, layout.input_sizes().iter().product(), 1.0), Bytes::new(rng, channels * depth, 1.0));
        // Longer sums would not fit an f32.
        let centre = filter.scaling.zero.clamp(2, 125).max(filter.scaling.zero & 128 | 2);
        if depth > 16 {
            filter.bits.iter_mut().for_each(|it| *it = centre - 2 + *it % 5);
            filter.scaling.zero = centre;
        }
        let power = |rng: &mut Rng, len: usize| Vec::from_iter((0..len).map(|_| 0.5f32.powi(rng.i32(2..5))));
        let lens = [[1, images][rng.usize(..2)], [1, channels][rng.usize(..2)]];
        let ([factors, scales], bias) = (lens.map(|len| power(rng, len)), power(rng, channels));
        let mut values = sums(&layout, &input, &filter);
        let each = values.len() / factors.len();
        for (at, y) in values.iter_mut().enumerate() {
            *y = *y * f64::from(factors[at / each] * scales[at % scales.len()]) + f64::from(bias[at % channels]);
        }
        check_with_tail(rng, values, |cpu, tail, out| {
            let matrix = IntegerMatrices { byte: filter.scaling.byte, sizes: [groups, own, depth], strides: [own * depth, depth, 1] };
            let mut packed = vec![f32::NAN; IntegerMatrices::packed_len(matrix.sizes)];
            cpu.pack_integers(&matrix, &filter.bits, (&mut packed).into()).unwrap();
            let (rescale, zeros) = (Some(Rescale { factors: &factors, scales: &scales, bias: Some(&bias), tail }), [filter.scaling.zero]);
            let branch = IntegerBranch { outputs: channels, packed: bytemuck::cast_slice(&packed), zeros: (matrix.byte, &zeros), offsets: None, rescale };
            let input = IntegerInput { values: &input.bits, quantize: None, byte: input.scaling.byte, zero: input.scaling.zero };
            let short = IntegerInput { values: &input.values[1..], ..input };
            assert_eq!(cpu.convolve_integers(&layout, &short, branch, (&mut [0u8][..]).into()), Err(Misfit("input")));
            cpu.convolve_integers(&layout, &input, branch, out).unwrap();
        });
    }

    #[test]
    fn float_windows_over_bytes(seed: u64, longest in prop::sample::select(&[[1, 90], [7, 7], [40, 40]][..]), groups in sizes(&[16, 24, 70], 9), kind in 0..4) {
        let rng = &mut Rng::with_seed(seed);
        let (each, method) = if kind == 1 { (2, Method::Direct) } else { (1, Method::Depthwise) };
        let layout @ ConvLayout { images, slides, filter, strides } = layout(rng, longest, [groups * each, each, groups], method);
        let input = Bytes::new(rng, layout.input_sizes().iter().product(), 0.25);
        let mut weights = Bytes::new(rng, filter.sizes.iter().product(), 0.125);
        weights.bits.iter_mut().for_each(|it| *it %= 9);
        weights.scaling.zero = 4;
        let pooling = [None, None, Some(Pooling::Max), Some(Pooling::Sum)][kind as usize];
        let values = pooling.map_or_else(|| sums(&layout, &input, &weights), |pooling| {
            outputs(images, slides, groups, |image, channel, window| {
                let all = window.iter().map(|&[(_, y), (_, x)]| input.at(image * strides[0] + y * strides[1] + x * groups + channel));
                if pooling == Pooling::Max { all.fold(f64::NEG_INFINITY, f64::max) } else { all.sum() }
            })
        });
        check_with_tail(rng, values, |cpu, tail, out| {
            let ([_, inputs, down, across], mut packed) = (filter.sizes, vec![f32::NAN; filter.packed_len()]);
            let call = PackCall { filter, float: Float::F32, strides: [down * across * inputs, 1, across * inputs, inputs], scaled: false };
            let floats = Vec::from_iter((0..weights.bits.len()).map(|at| weights.at(at) as f32));
            cpu.pack(&call, Floats::F32(&floats), None, &mut packed).unwrap();
            let window = match pooling {
                Some(pooling) => FloatWindow::Pool(PoolLayout { images, slides, channels: groups, pooling }),
                None => FloatWindow::Conv(Stage { layout, weights: &packed, finish: Finish::default() }),
            };
            cpu.slide_over_bytes(&window, (&input.bits, input.scaling), tail, out).unwrap();
        });
    }
}
