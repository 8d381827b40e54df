//! Convolutions whose input or result is not stored in f32, against those whose are.

use zmlc_kernel_abi::{
    Access, BinaryInstruction as B, ConvLayout, Filter, Instruction, MapCall, Method, Nest,
    PackCall, Slide, UnaryInstruction as U, Walk,
};

use super::{packed::any_activation, windows::slide, *};

/// Two blocks of channels side by side: a copy of the first operand, and `relu((x - a) * a)` with an `a` for each image and channel.
fn joining([images, height, width, channels]: [usize; 4], left: usize) -> MapCall {
    let (pixels, right) = (height * width, channels - left);
    let access = |start: usize, strides: [usize; 3]| Access {
        start: start as i64,
        walks: strides.map(|it| Walk::Stride(it as i64)).into(),
    };
    let dense = |start, width| access(start, [pixels * width, width, 1]);
    let code = vec![
        Instruction::Read(0, dense(left, channels)),
        Instruction::Read(1, access(0, [right, 0, 1])),
        Instruction::Binary(B::Subtract, [0, 1]),
        Instruction::Binary(B::Multiply, [2, 1]),
        Instruction::Unary(U::Activation(Activation::Relu), 3),
    ];
    let mut nests = vec![
        Nest {
            sizes: vec![images, pixels, left],
            out: dense(0, channels),
            code: vec![Instruction::Read(0, dense(0, channels))],
        },
        Nest { sizes: vec![images, pixels, right], out: dense(left, channels), code },
    ];
    nests.retain(|it| it.turns() > 0);
    MapCall { operands: Vec::new(), fold: None, nests }
}

fn paired(values: &[f32]) -> Vec<f32> {
    values
        .as_chunks::<2>()
        .0
        .iter()
        .map(|two| bytemuck::cast(two.map(half::bf16::from_f32)))
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 160, failure_persistence: None, ..Default::default() })]

    #[test]
    fn links_change_no_bit(
        seed: u64,
        (images, groups) in (1..4usize, 1..3usize),
        longest in prop::sample::select(&[[1, 300], [5, 5], [20, 20]][..]),
        inputs in sizes(&[8, 17, 35, 600], 8),
        each in sizes(&[8, 33, 65], 12),
        (is_pointwise, is_bf16) in any::<(bool, bool)>(),
    ) {
        let rng = &mut Rng::with_seed(seed);
        let slides @ [down, across] = longest.map(|longest| match is_pointwise || inputs > 100 {
            true => Slide::pointwise(rng.usize(1..=longest)),
            false => slide(rng, longest, false),
        });
        let (outputs, inputs) = (2 * each * groups, 2 * inputs);
        let method = if is_bf16 { Method::BF16 } else { Method::Direct };
        let filter = Filter { sizes: [outputs, inputs, down.taps, across.taps], groups, method };
        let sizes = [images, down.inputs, across.inputs, groups * inputs];
        let layout = ConvLayout { images, slides, filter, strides: [1, 2, 3, 4].map(|next| sizes[next..].iter().product()) };
        let lens = [&sizes[..], &[images, sizes[3]], &filter.sizes, &[outputs]].map(|it| it.iter().product());
        let [given, factors, weights, bias] = lens.map(|len| random(rng, len, 1.0));
        let (map, operands) = (joining(sizes, rng.usize(..sizes[3])), [&given, &factors].map(|it| Elements::Floats(Floats::F32(it))));
        let finish = Finish { bias: Some(Floats::F32(&bias)), activation: any_activation(rng), ..Finish::default() };
        let len: usize = layout.output_sizes().iter().product();

        for cpu in CPUS.iter() {
            let pack = PackCall { filter, float: Float::F32, strides: [1, 2, 3, 4].map(|next| filter.sizes[next..].iter().product()), scaled: false };
            let (mut packed, mut input) = (vec![f32::NAN; filter.packed_len()], vec![f32::NAN; given.len()]);
            cpu.pack(&pack, Floats::F32(&weights), None, &mut packed).unwrap();
            cpu.map(&map, &operands, &mut input).unwrap();
            let (stage, pairs, rounded) = (Stage { layout, weights: &packed, finish }, paired(&input), narrowed(input.clone()));
            let images = [(Image::Wide(&input), &input), (Image::Mapped(&map, &operands), &input), (Image::Narrow(&pairs), &rounded)];
            for (image, same) in images.into_iter().take(2 + usize::from(is_bf16)) {
                let [mut expected, mut wide, mut narrow] = [len, len, len / 2].map(|len| vec![f32::NAN; len]);
                cpu.convolve(&layout, same, &packed, finish, &mut expected).unwrap();
                cpu.convolve_linked(&stage, image, false, &mut wide).unwrap();
                assert!(wide == expected, "{:?}", cpu.isa());
                cpu.convolve_linked(&stage, image, true, &mut narrow).unwrap();
                let halves = |pairs: &[f32]| Vec::from_iter(bytemuck::cast_slice::<_, half::bf16>(pairs).iter().map(|it| it.to_f32()));
                // Some processors round subnormals to 0.
                let is_same = |(a, b): (f32, f32)| (a - b).abs() < f32::MIN_POSITIVE;
                assert!(halves(&narrow).into_iter().zip(narrowed(expected)).all(is_same), "{:?}", cpu.isa());
                assert_eq!(cpu.convolve_linked(&stage, image, true, &mut wide), Err(Misfit("output")));
            }
            let (mut moved, mut out) = (map.clone(), vec![0.0; len]);
            moved.nests[0].out.walks[2] = Walk::STILL;
            assert_eq!(cpu.convolve_linked(&stage, Image::Mapped(&moved, &operands), false, &mut out), Err(Misfit("input")));
        }
    }
}
