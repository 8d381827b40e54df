//! Every level against plain loops, which it must equal.

use fastrand::Rng;
use zmlc_kernel_abi::{BlockCall, Byte, IntegerMatrices, QuantizeCall, ZeroPoints};

use super::*;
use crate::{Activation, Blocks, Float, Floats, Isa, simd::Portable, tests::CPUS};

fn cpus() -> Vec<&'static Cpu> {
    CPUS.iter().skip(1).step_by(2).collect()
}

fn value(byte: Byte, bits: u8) -> i32 {
    if byte == Byte::U8 { bits.into() } else { bits.cast_signed().into() }
}

/// Bytes that are anything, only extremes, all the same, or near `centre` with a few outliers.
fn bytes(rng: &mut Rng, len: usize, centre: u8) -> Vec<u8> {
    let (kind, reach, extremes) = (rng.u8(..6), rng.i8(1..70), [0, 127, 128, 255]);
    let same = extremes[rng.usize(..4)];
    let draw = |_| match kind {
        0 => rng.u8(..),
        1 => extremes[rng.usize(..4)],
        2 => same,
        _ if rng.u8(..50) == 0 => rng.u8(..),
        _ => centre.wrapping_add_signed(rng.i8(-reach..=reach)),
    };
    (0..len).map(draw).collect()
}

fn packed(cpu: &Cpu, matrices: &IntegerMatrices, weights: &[u8]) -> Vec<i32> {
    let mut packed = vec![f32::NAN; IntegerMatrices::packed_len(matrices.sizes)];
    cpu.pack_integers(matrices, weights, (&mut packed).into()).unwrap();
    bytemuck::cast_slice(&packed).to_vec()
}

fn room<T: bytemuck::Pod>(values: &mut [T]) -> OutBytes<'_> {
    bytemuck::cast_slice_mut::<T, u8>(values).into()
}

/// Checks the sums at every level, and in the form that VNNI takes.
#[track_caller]
fn check(
    cpus: &[&Cpu],
    input: &IntegerInput<'_>,
    matrices: &IntegerMatrices,
    weights: &[u8],
    zeros: &[u8],
) {
    let &IntegerMatrices { byte, sizes: [batch, outputs, depth], strides } = matrices;
    let tokens = input.values.len() / depth / batch;
    let sum = |at: usize| {
        let (row, column) = (at / outputs, at % outputs);
        let term = |k: usize| {
            let weight = weights[row / tokens * strides[0] + column * strides[1] + k * strides[2]];
            (value(input.byte, input.values[row * depth + k]) - value(input.byte, input.zero))
                * (value(byte, weight) - value(byte, zeros[column % zeros.len()]))
        };
        (0..depth).map(term).fold(0, i32::wrapping_add)
    };
    let expected: Vec<i32> = (0..batch * tokens * outputs).map(sum).collect();
    for (cpu, whole) in cpus.iter().map(|cpu| (cpu, false)).chain([(&cpus[0], true)]) {
        let (packed, mut got) = (&packed(cpu, matrices, weights), vec![-7; expected.len()]);
        let branch =
            IntegerBranch { outputs, packed, zeros: (byte, zeros), offsets: None, rescale: None };
        let (sizes, branches) = ([batch, tokens, depth], vec![(branch, room(&mut got))]);
        match whole {
            true => multiply(
                Portable,
                cpu,
                sizes,
                Source { input, windows: None, group: 0, whole: true },
                branches,
            )
            .unwrap(),
            false => cpu.multiply_integers(sizes, input, branches).unwrap(),
        }
        assert!(got == expected, "{:?}, whole: {whole}, {tokens} tokens, {matrices:?}", cpu.isa());
    }
}

#[test]
fn sums_are_exact_for_any_sizes_types_and_zero_points() {
    let (cpus, rng) = (cpus(), &mut Rng::with_seed(1));
    for case in 0..300 {
        let tokens = if case % 30 == 0 { rng.usize(90..210) } else { rng.usize(1..16) };
        let (batch, outputs, depth) = (rng.usize(1..3), rng.usize(1..140), rng.usize(1..300));
        let [byte, stored] = [(); 2].map(|()| if rng.bool() { Byte::U8 } else { Byte::I8 });
        let [across, down] = [[depth, 1], [1, outputs], [2, 2 * outputs]][case % 3];
        let strides = [2 * outputs * depth, across, down];
        let matrices = IntegerMatrices { byte: stored, sizes: [batch, outputs, depth], strides };
        let middle = if stored == Byte::U8 { 128 } else { 0 };
        let weights = bytes(rng, batch * strides[0], middle);
        let zeros = if rng.bool() { vec![middle] } else { bytes(rng, outputs, middle) };
        let zero = bytes(rng, 1, 0)[0];
        let values = &bytes(rng, batch * tokens * depth, zero);
        check(
            &cpus,
            &IntegerInput { values, quantize: None, byte, zero },
            &matrices,
            &weights,
            &zeros,
        );
    }
}

/// Equal inputs and equal weights meet the bound on a span's sums, so these cross it.
#[test]
fn sums_are_exact_on_both_sides_of_what_16_bits_hold() {
    let (cpus, values) = (cpus(), Vec::from_iter((0..=255).flat_map(|it| [it; 64])));
    let matrices = IntegerMatrices { byte: Byte::I8, sizes: [1, 1, 64], strides: [0; 3] };
    for weight in [-128i8, -127, -64, -32, -16, 8, 9, 16, 17, 32, 64, 127] {
        for (zero, values) in
            [0, 128, 255].into_iter().flat_map(|it| values.chunks(64).map(move |row| (it, row)))
        {
            let input = IntegerInput { values, quantize: None, byte: Byte::U8, zero };
            check(&cpus, &input, &matrices, &[weight.cast_unsigned()], &[0]);
        }
    }
}

#[test]
fn what_is_fused_rounds_as_plain_arithmetic_does() {
    let (rng, [tokens, outputs, depth]) = (&mut Rng::with_seed(2), [9, 77, 45]);
    let mut floats =
        |len: usize| Vec::from_iter((0..len).map(|_| f32::from(rng.i16(-600..600)) / 8.0));
    let (mut x, scales, bias, residual) =
        (floats(tokens * depth), floats(outputs), floats(1), floats(tokens * outputs));
    x[..3].copy_from_slice(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
    let before = (QuantizeCall { low: -127, high: 127 }, 0.25, 3.0);
    let after = (QuantizeCall { low: 0, high: 255 }, 9e3, 20.0);
    let quantize = |(limits, scale, zero)| Quantize::new(limits, scale, zero);
    let quantized = |(limits, scale, zero): (QuantizeCall, f32, f32), x: f32| {
        ((x / scale).round_ties_even() + zero).clamp(limits.low.into(), limits.high.into()) as i32
    };
    let weights = Vec::from_iter((0..outputs * depth).map(|_| rng.u8(..)));
    let expected = (0..tokens * outputs).map(|at| {
        let terms = x[at / outputs * depth..].iter().zip(&weights[at % outputs * depth..][..depth]);
        let sum: i32 =
            terms.map(|(&x, &w)| (quantized(before, x) - 3) * (i32::from(w) - 120)).sum();
        ((sum + 11) as f32 * scales[at % outputs] + bias[0]).max(0.0) + residual[at]
    });
    let expected: Vec<f32> = expected.collect();
    let matrices =
        IntegerMatrices { byte: Byte::U8, sizes: [1, outputs, depth], strides: [0, depth, 1] };
    for cpu in cpus() {
        let (packed, steps) = (
            &packed(cpu, &matrices, &weights),
            [Step::Activate(Activation::Relu), Step::Add(&residual)],
        );
        let tails = [None, Some(quantize(after))].map(|it| Tail::new(steps.into(), it));
        let branch = |at: usize| {
            let rescale = Some(Rescale {
                factors: &[1.0],
                scales: &scales,
                bias: Some(&bias),
                tail: &tails[at],
            });
            IntegerBranch {
                outputs,
                packed,
                zeros: (Byte::U8, &[120]),
                offsets: Some(&[11]),
                rescale,
            }
        };
        let input = IntegerInput {
            values: bytemuck::cast_slice(&x),
            quantize: Some(quantize(before)),
            byte: Byte::I8,
            zero: 3,
        };
        let (mut wide, mut narrow) = (vec![0f32; expected.len()], vec![0u8; expected.len()]);
        let branches = vec![(branch(0), room(&mut wide)), (branch(1), room(&mut narrow))];
        cpu.multiply_integers([1, tokens, depth], &input, branches).unwrap();
        assert_eq!(wide, expected, "{:?}", cpu.isa());
        assert_eq!(narrow, Vec::from_iter(expected.iter().map(|&y| quantized(after, y) as u8)));
    }
}

#[test]
fn a_range_is_found_wherever_its_ends_lie() {
    for (cpu, len) in cpus().iter().flat_map(|cpu| [2, 63, 200, 40_001].map(|len| (cpu, len))) {
        for at in (0..len).step_by(len / 50 + 1) {
            let mut values = vec![2.0; len];
            (values[at], values[(at + 1) % len]) = (1.0, f32::INFINITY);
            assert_eq!(cpu.range(&values), [1.0, f32::INFINITY]);
            values[at] = f32::NAN;
            assert!(cpu.range(&values).iter().all(|it| it.is_nan()));
        }
    }
}

#[test]
fn bytes_are_widened_by_their_type() {
    for (byte, expected) in [(Byte::U8, [1.0, 255.0]), (Byte::I8, [1.0, -1.0])] {
        let (cpu, mut got) = (Cpu::new(Isa::Portable, 1), [0.0; 2]);
        cpu.widen(byte, &[1, 255], (&mut got).into()).unwrap();
        assert_eq!(got, expected);
        assert_eq!(cpu.widen(byte, &[1], (&mut got).into()), Err(Misfit("output")));
    }
}

#[test]
fn operands_that_do_not_fit_are_refused() {
    let (cpu, mut out) = (Cpu::new(Isa::BEST, 1), [0i32; 6]);
    let matrices = IntegerMatrices { byte: Byte::I8, sizes: [1, 3, 4], strides: [0, 4, 1] };
    let packed = &packed(&cpu, &matrices, &[1; 12]);
    let good =
        IntegerBranch { outputs: 3, packed, zeros: (Byte::I8, &[0]), offsets: None, rescale: None };
    let (tail, short) = (&Tail::default(), &Tail::new(vec![Step::Add(&[0.0; 3])], None));
    let rescale = Rescale { factors: &[1.0], scales: &[1.0], bias: None, tail };
    let input = IntegerInput { values: &[1; 8], quantize: None, byte: Byte::U8, zero: 0 };
    let mut run = |sizes, branch| {
        cpu.multiply_integers(sizes, &input, vec![(branch, room(&mut out))]).err().map(|it| it.0)
    };
    assert_eq!(run([1, 2, 4], good), None);
    for sizes in [[1, 2, 5], [0, 2, 4], [usize::MAX; 3]] {
        assert_eq!(run(sizes, good), Some("input"));
    }
    let rescaled = |rescale| IntegerBranch { rescale: Some(rescale), ..good };
    for (branch, operand) in [
        (IntegerBranch { outputs: usize::MAX, ..good }, "matrix"),
        (IntegerBranch { outputs: 4, ..good }, "output"),
        (IntegerBranch { packed: &packed[1..], ..good }, "matrix"),
        (IntegerBranch { zeros: (Byte::I8, &[]), ..good }, "zero point"),
        (IntegerBranch { offsets: Some(&[0; 2]), ..good }, "offset"),
        (rescaled(Rescale { scales: &[], ..rescale }), "scale"),
        (rescaled(Rescale { bias: Some(&[0.0; 2]), ..rescale }), "bias"),
        (rescaled(Rescale { tail: short, ..rescale }), "residual"),
        (rescaled(Rescale { factors: &[], ..rescale }), "scale"),
    ] {
        assert_eq!(run([1, 2, 4], branch), Some(operand));
    }
    assert_eq!(
        cpu.pack_integers(&matrices, &[1; 11], (&mut [0.0; 1]).into()),
        Err(Misfit("matrix"))
    );
    assert_eq!(
        cpu.pack_integers(&matrices, &[1; 12], (&mut [0.0; 1]).into()),
        Err(Misfit("output"))
    );
}

/// Every number is a small multiple of a quarter, so no order of the sums rounds.
#[test]
fn blocks_of_codes_are_decoded_exactly() {
    let (cpus, rng) = (cpus(), &mut Rng::with_seed(3));
    for case in 0..54 {
        let (bits, block) = ([2, 4, 8][case % 3], [16, 32, 48, 512][rng.usize(..4)]);
        let kind = [ZeroPoints::Middle, ZeroPoints::Codes, ZeroPoints::Floats][case / 3 % 3];
        let (tokens, rows, depth) = (rng.usize(1..14), rng.usize(1..80), rng.usize(1..700));
        let blocks = depth.div_ceil(block);
        let mut floats = |len: usize, step: f32| {
            Vec::from_iter((0..len).map(|_| f32::from(rng.i8(-4..5)) * step))
        };
        let (x, scales, float_zeros) =
            (floats(tokens * depth, 1.0), floats(rows * blocks, 0.25), floats(rows * blocks, 1.0));
        let lens = [blocks * block * bits / 8, (blocks * bits).div_ceil(8)];
        let [codes, zero_codes] =
            lens.map(|len| Vec::from_iter((0..rows * len).map(|_| rng.u8(..))));
        let code = |bytes: &[u8], at: usize| {
            (usize::from(bytes[at * bits / 8]) >> (at * bits % 8)) as f32 % (1 << bits) as f32
        };
        let weight = |row: usize, k: usize| {
            let zero = match kind {
                ZeroPoints::Middle => (1 << (bits - 1)) as f32,
                ZeroPoints::Codes => code(&zero_codes[row * lens[1]..], k / block),
                ZeroPoints::Floats => float_zeros[row * blocks + k / block],
            };
            (code(&codes[row * lens[0]..], k) - zero) * scales[row * blocks + k / block]
        };
        let sum =
            |at: usize| (0..depth).map(|k| x[at / rows * depth + k] * weight(at % rows, k)).sum();
        let expected: Vec<f32> = (0..tokens * rows).map(sum).collect();
        let zeros = [&[], &zero_codes[..], bytemuck::cast_slice(&float_zeros)][case / 3 % 3];
        let call = BlockCall {
            sizes: [rows, depth],
            bits: bits as u8,
            block,
            scales: Float::F32,
            zeros: kind,
        };
        let matrix = Blocks { call, codes: &codes, scales: Floats::F32(&scales), zeros };
        for cpu in &cpus {
            let mut got = vec![f32::NAN; expected.len()];
            cpu.multiply_blocks(&x, &matrix, (&mut got).into()).unwrap();
            assert!(got == expected, "{:?}, {tokens} tokens, {call:?}", cpu.isa());
            for call in [
                BlockCall { bits: 0, ..call },
                BlockCall { block: 0, ..call },
                BlockCall { sizes: [usize::MAX; 2], ..call },
            ] {
                assert_eq!(
                    cpu.multiply_blocks(&x, &Blocks { call, ..matrix }, (&mut got).into()),
                    Err(Misfit("matrix"))
                );
            }
        }
    }
}
