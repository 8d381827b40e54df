//! Convolutions and pooling, against loops over the definition of a [`Slide`].

use zmlc_kernel_abi::{ConvLayout, Filter, Method, PackCall, PoolLayout, Pooling, Slide};

use super::{
    packed::{any_activation, shuffled},
    *,
};

pub(super) fn slide(rng: &mut Rng, longest: usize, winograd: bool) -> Slide {
    let inputs = rng.usize(1..=longest);
    slide_over(rng, inputs, winograd)
}

/// Its outputs may reach past the input, or stop short of its end.
fn slide_over(rng: &mut Rng, inputs: usize, winograd: bool) -> Slide {
    let mut step = |most| if winograd || rng.bool() { 1 } else { rng.usize(1..=most) };
    let (taps, step, dilation) = (step(7), step(4), step(3).pow(2));
    let (taps, pad) =
        (if winograd { 3 } else { taps }, if rng.bool() { 0 } else { rng.i64(-1..5) });
    let (stride, spread) = if rng.usize(..3) > 0 { (step, 1) } else { (1, step) };
    let room = ((inputs - 1) * spread + 1) as i64 + pad + rng.i64(0..=pad.max(0))
        - ((taps - 1) * dilation + 1) as i64;
    Slide {
        after: 0,
        inputs,
        outputs: room.max(0) as usize / stride + 1,
        taps,
        stride,
        dilation,
        spread,
        pad,
    }
}

/// Each tap of an output that meets the input, and where.
fn taps(slide: Slide, output: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
    (0..slide.taps).filter_map(move |tap| {
        let at = usize::try_from((output * slide.stride + tap * slide.dilation) as i64 - slide.pad)
            .ok()?;
        (at.is_multiple_of(slide.spread) && at / slide.spread < slide.inputs)
            .then_some((tap, at / slide.spread))
    })
}

/// The value of each output, from its image, its channel, and the taps and inputs of its window.
pub(super) fn outputs(
    images: usize,
    [down, across]: [Slide; 2],
    channels: usize,
    value: impl Fn(usize, usize, &[[(usize, usize); 2]]) -> f64,
) -> Vec<f64> {
    let mut all = Vec::new();
    for pixel in 0..images * down.outputs * across.outputs {
        let (row, x) = (pixel / across.outputs, pixel % across.outputs);
        let window: Vec<_> = taps(down, row % down.outputs)
            .flat_map(|y| taps(across, x).map(move |x| [y, x]))
            .collect();
        all.extend((0..channels).map(|channel| value(row / down.outputs, channel, &window)));
    }
    all
}

const METHODS: [Method; 7] = [
    Method::Grouped,
    Method::BF16,
    Method::Direct,
    Method::Direct,
    Method::Depthwise,
    Method::Winograd2,
    Method::Winograd4,
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, failure_persistence: None, ..Default::default() })]

    #[test]
    fn convolutions(
        seed: u64,
        method in prop::sample::select(&METHODS[..]),
        images in 1..4usize,
        longest in prop::sample::select(&[[1, 400], [5, 5], [9, 9], [24, 24]][..]),
        inputs in sizes(&[1, 3, 16, 33, 70], 8),
        each in sizes(&[1, 16, 48, 65, 130], 20),
    ) {
        let (rng, winograd) = (&mut Rng::with_seed(seed), matches!(method, Method::Winograd2 | Method::Winograd4));
        let slides @ [down, across] = longest.map(|longest| slide(rng, longest, winograd));
        let (groups, inputs, each) = match method {
            Method::Depthwise => (each, 1, 1),
            Method::BF16 => (rng.usize(1..3), inputs.next_multiple_of(2), each),
            Method::Grouped => (each.min(20) + 1, rng.usize(1..=2 << (seed % 3)), 2 << (seed % 3)),
            _ => (if rng.bool() { 1 } else { rng.usize(2..4) }, inputs, each),
        };
        let filter = Filter { sizes: [groups * each, inputs, down.taps, across.taps], groups, method };
        let (filter_strides, len) = shuffled(rng, &filter.sizes);
        let encoding = ENCODINGS[if method == Method::BF16 { 2 } else { rng.usize(..3) }];
        let weights = Stored::new(rng, encoding, [1, len], (len as f32 / filter.sizes[0] as f32).sqrt().recip());
        let sizes = [images, down.inputs, across.inputs, groups * inputs];
        let strides: [usize; 4] = match method == Method::Direct && rng.usize(..3) == 0 {
            true => shuffled(rng, &sizes).0.try_into().unwrap(),
            false => [1, 2, 3, 4].map(|next| sizes[next..].iter().product()),
        };
        let (input, len) = (random(rng, sizes.iter().product(), 2.0), images * down.outputs * across.outputs * groups * each);
        let [scale, bias, before, after] = [groups * each, groups * each, len, len].map(|len| rng.bool().then(|| random(rng, len, 1.0)));
        let activation = any_activation(rng);
        let (input, scale) = if method == Method::BF16 { (narrowed(input), None) } else { (input, scale) };

        let or = |all: &Option<Vec<f32>>, at: usize, default| all.as_ref().map_or(default, |all| f64::from(all[at]));
        let mut expected = outputs(images, slides, groups * each, |image, output, window| {
            let products = window.iter().flat_map(|&[(row, y), (column, x)]| {
                let (input, weights, filter_strides) = (&input, &weights, &filter_strides);
                (0..inputs).map(move |channel| {
                    let at = |indices: [usize; 4], strides: &[usize]| indices.iter().zip(strides).map(|(a, b)| a * b).sum::<usize>();
                    f64::from(input[at([image, y, x, output / each * inputs + channel], &strides)])
                        * weights.exact[at([output, channel, row, column], filter_strides)]
                })
            });
            products.sum::<f64>() * or(&scale, output, 1.0) + or(&bias, output, 0.0)
        });
        for (at, y) in expected.iter_mut().enumerate() {
            *y += or(&before, at, 0.0);
            *y = activation.map_or(*y, |activation| activate(activation, *y)) + or(&after, at, 0.0);
        }
        check(&expected, 2e-5, |cpu, out| {
            let call = PackCall { filter, float: weights.float(), strides: filter_strides.clone().try_into().unwrap(), scaled: scale.is_some() };
            let mut packed = vec![f32::NAN; filter.packed_len()];
            cpu.pack(&call, weights.floats(), scale.as_deref(), &mut packed).unwrap();
            let finish = Finish { bias: bias.as_deref().map(Floats::F32), before: before.as_deref(), activation, after: after.as_deref() };
            let layout = ConvLayout { images, slides, filter, strides };
            assert_eq!(cpu.convolve(&layout, &input[1..], &packed, finish, &mut *out), Err(Misfit("input")));
            assert_eq!(cpu.convolve(&layout, &input, &packed[1..], finish, &mut *out), Err(Misfit("filter")));
            cpu.convolve(&layout, &input, &packed, finish, out).unwrap();
        });
    }

    #[test]
    fn chains_give_what_their_convolutions_give_in_turn(
        seed: u64,
        images in 1..3usize,
        count in 1..4usize,
        // The last has rows so long that a strip holds only one or two.
        longest in prop::sample::select(&[[5, 5], [9, 9], [40, 12], [40, 12], [70, 9], [14, 700]][..]),
    ) {
        let rng = &mut Rng::with_seed(seed);
        let mut sizes = [images, rng.usize(1..=longest[0]), rng.usize(1..=longest[1]), rng.usize(1..5)];
        let (input, mut layers) = (random(rng, sizes.iter().product(), 2.0), Vec::new());
        for index in 0..count {
            let slides = [1, 2].map(|axis| {
                std::iter::repeat_with(|| slide_over(rng, sizes[axis], false)).find(|slide| slide.spread == 1).unwrap()
            });
            let (outputs, inputs, groups, method) = match index > 0 && (sizes[3] > 8 || rng.bool()) {
                true => (sizes[3], 1, sizes[3], Method::Depthwise),
                false => ([3, 16, 70][rng.usize(..3)], sizes[3], 1, Method::Direct),
            };
            let filter = Filter { sizes: [outputs, inputs, slides[0].taps, slides[1].taps], groups, method };
            let strides = match index {
                0 => shuffled(rng, &sizes).0.try_into().unwrap(),
                _ => [1, 2, 3, 4].map(|next| sizes[next..].iter().product()),
            };
            let layout = ConvLayout { images, slides, filter, strides };
            let (strides, len) = shuffled(rng, &filter.sizes);
            let pack = PackCall { filter, float: Float::F32, strides: strides.try_into().unwrap(), scaled: false };
            let weights = random(rng, len, (len as f32 / outputs as f32).sqrt().recip());
            layers.push((layout, pack, weights, random(rng, outputs, 1.0), any_activation(rng)));
            sizes = layout.output_sizes();
        }
        let [before, after] = [(); 2].map(|()| rng.bool().then(|| random(rng, sizes.iter().product(), 1.0)));
        let with_stages = |cpu: &Cpu, run: &mut dyn FnMut(&mut [Stage<'_>])| {
            let packed = Vec::from_iter(layers.iter().map(|(_, pack, weights, ..)| {
                let mut packed = vec![f32::NAN; pack.filter.packed_len()];
                cpu.pack(pack, Floats::F32(weights), None, &mut packed).unwrap();
                packed
            }));
            let mut stages = Vec::from_iter(layers.iter().zip(&packed).map(|((layout, _, _, bias, activation), weights)| {
                let finish = Finish { bias: Some(Floats::F32(bias)), activation: *activation, ..Finish::default() };
                Stage { layout: *layout, weights, finish }
            }));
            (stages[count - 1].finish.before, stages[count - 1].finish.after) = (before.as_deref(), after.as_deref());
            run(&mut stages);
        };

        let mut expected = input.clone();
        with_stages(&CPUS[0], &mut |stages| {
            for Stage { layout, weights, finish } in stages {
                let mut out = vec![f32::NAN; layout.output_sizes().iter().product()];
                CPUS[0].convolve(layout, &expected, weights, *finish, &mut out).unwrap();
                expected = out;
            }
        });
        check(&Vec::from_iter(expected.into_iter().map(f64::from)), 2e-5, |cpu, out| with_stages(cpu, &mut |stages| {
            assert_eq!(cpu.convolve_chain(stages, &input[1..], &mut *out), Err(Misfit("input")));
            assert_eq!(cpu.convolve_chain(stages, &input, &mut out[1..]), Err(Misfit("output")));
            assert_eq!(cpu.convolve_chain(&[], &input, &mut *out), Err(Misfit("output")));
            cpu.convolve_chain(stages, &input, &mut *out).unwrap();
            if let [_, second] = stages {
                second.layout.slides[0].inputs += 1;
                assert!(cpu.convolve_chain(stages, &input, &mut *out).is_err());
            }
        }));
    }

    #[test]
    fn pooling(
        seed: u64,
        pooling in prop::sample::select(&[Pooling::Max, Pooling::Sum][..]),
        images in 1..3usize,
        longest in prop::sample::select(&[[1, 900], [5, 5], [20, 20]][..]),
        channels in sizes(&[1, 16, 33, 70], 20),
    ) {
        let rng = &mut Rng::with_seed(seed);
        let slides @ [down, across] = longest.map(|longest| slide(rng, longest, false));
        let mut input = random(rng, images * down.inputs * across.inputs * channels, 2.0);
        let odd = rng.usize(..input.len());
        input[odd] = f32::NAN;
        let expected = outputs(images, slides, channels, |image, channel, window| {
            let at = |&[(_, y), (_, x)]: &[(usize, usize); 2]| f64::from(input[((image * down.inputs + y) * across.inputs + x) * channels + channel]);
            match pooling {
                Pooling::Sum => window.iter().map(at).sum(),
                Pooling::Max => window.iter().map(at).fold(f64::NEG_INFINITY, |most, x| if x > most || x.is_nan() { x } else { most }),
            }
        });
        check(&expected, 1e-5, |cpu, out| cpu.pool(&PoolLayout { images, slides, channels, pooling }, &input, out).unwrap());
    }
}
