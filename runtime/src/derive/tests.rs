use std::cell::RefCell;

use zmlc_kernel_abi::{
    Argument, BinaryStep, Call, Derivation, Description, Float, NormCall, Plan, Step, UnaryStep,
};

use super::{check, evaluate::evaluate, pages::filled, schedule::schedule, shape};
use crate::{Array, Mesh, Parameter, Role, Signature, bf16, f16, kernels};

const F32: Option<Float> = Some(Float::F32);

fn step(derivation: Derivation, operands: &[usize], float: Option<Float>, sizes: &[usize]) -> Step {
    Step { derivation, operands: operands.to_vec(), float, sizes: sizes.to_vec() }
}

fn constant(sizes: &[usize], values: &[f32]) -> Step {
    step(Derivation::Constant(bytemuck::cast_slice(values).to_vec()), &[], F32, sizes)
}

fn view(start: usize, strides: &[i64]) -> Derivation {
    Derivation::View { start, strides: strides.to_vec() }
}

fn norm(buffers: Vec<u8>) -> Derivation {
    let call = Call::Norm(NormCall { centered: false, eps: 0.0, weight: Float::F32, bias: None });
    Derivation::Kernel(Description::new(buffers, Vec::new(), call).encode())
}

/// `x` and the weight `w`.
fn signature() -> Signature {
    let parameter = |name, role| Parameter::new(name, crate::shape![2, 3; f32], role);
    Signature::new(vec![parameter("x", Role::Input), parameter("w", Role::Weight)], vec![]).unwrap()
}

fn plan(steps: Vec<Step>) -> Plan {
    Plan {
        arguments: vec![Argument::Parameter(0), Argument::Derived(steps.len() - 1)],
        steps,
        workspace: 0,
    }
}

/// The last step's result, where `w` is 0 to 5.
fn try_run(plan: &Plan) -> crate::Result<Array> {
    check(plan, &signature(), "it")?;
    let w = Array::from_scalars(crate::shape![2, 3; f32], 0..6)?;
    let (host, mut result) = (kernels::Kernels::new(&kernels::cpu(1)?, Default::default()), None);
    evaluate(
        plan,
        &[plan.steps.len() - 1],
        Some(&host),
        &|_| Ok(w.bytes().clone()),
        |_, array| {
            result = Some(array);
            Ok(())
        },
    )?;
    Ok(result.unwrap())
}

fn run(steps: Vec<Step>) -> Array {
    try_run(&plan(steps)).unwrap()
}

fn floats(steps: Vec<Step>) -> Vec<f32> {
    run(steps).to_vec().unwrap()
}

fn w() -> Step {
    step(Derivation::Weight(1), &[], F32, &[2, 3])
}

#[test]
fn random_views_of_each_width_match_their_definition() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..300 {
        let float = [None, Some(Float::F16), F32][round % 3];
        let (width, rank) = (float.map_or(1, Float::size), random.usize(0..5));
        let longest = if rank <= 2 { 80 } else { 6 };
        let whole: Vec<usize> = (0..rank).map(|_| random.usize(1..longest)).collect();
        let (mut start, mut axes) = (0, Vec::new());
        for (axis, &size) in whole.iter().enumerate() {
            let stride = whole[axis + 1..].iter().product::<usize>() as i64;
            axes.push(match random.usize(0..7) {
                0 => (size, 0),
                1 => (size.div_ceil(2), 2 * stride),
                2 => (size, -stride),
                _ => (size, stride),
            });
            start += if axes[axis].1 < 0 { (size - 1) * stride as usize } else { 0 };
        }
        random.shuffle(&mut axes);
        let (sizes, strides): (Vec<usize>, Vec<i64>) = axes.iter().copied().unzip();
        let bytes: Vec<u8> =
            (0..whole.iter().product::<usize>() * width).map(|_| random.u8(..)).collect();
        let element = |mut index: usize| {
            let mut at = start as i64;
            for &(size, stride) in axes.iter().rev() {
                (at, index) = (at + (index % size) as i64 * stride, index / size);
            }
            bytes[at as usize * width..][..width].to_vec()
        };
        let expected: Vec<u8> = (0..sizes.iter().product()).flat_map(element).collect();
        let got = run(vec![
            step(Derivation::Constant(bytes.clone()), &[], float, &whole),
            step(view(start, &strides), &[0], float, &sizes),
        ]);
        assert!(got.bytes()[..] == expected, "{whole:?} as {sizes:?} by {strides:?}");
    }
}

#[test]
fn a_reshape_shares_its_bytes_and_a_slice_does_not() {
    let source = Array::from_scalars(crate::shape![2, 3; f32], 0..6).unwrap();
    let shares = |last| {
        let mut shared = None;
        evaluate(
            &plan(vec![w(), last]),
            &[1],
            None,
            &|_| Ok(source.bytes().clone()),
            |_, array| {
                shared = Some(array.bytes().as_ptr() == source.bytes().as_ptr());
                Ok(())
            },
        )
        .unwrap();
        shared.unwrap()
    };
    assert!(shares(step(view(0, &[2, 99, 1]), &[0], F32, &[3, 1, 2])));
    assert!(!shares(step(view(0, &[1]), &[0], F32, &[5])));
}

#[test]
fn functions_of_one_and_two_numbers() {
    use {BinaryStep::*, UnaryStep::*};
    let unary =
        |op, x| floats(vec![constant(&[], &[x]), step(Derivation::Unary(op), &[0], F32, &[])])[0];
    let cases = [
        (Convert, 4.0, 4.0),
        (Negate, 4.0, -4.0),
        (Abs, -4.0, 4.0),
        (Sqrt, 4.0, 2.0),
        (Rsqrt, 4.0, 0.5),
        (Exp, 2.0, 7.389056),
        (Log, 4.0, 1.3862944),
        (Tanh, 1.0, 0.7615942),
    ];
    for (op, x, expected) in cases {
        assert!((unary(op, x) - expected).abs() < 1e-6, "{op:?}");
    }
    let binary = |op, x, y| {
        let last = step(Derivation::Binary(op), &[0, 1], F32, &[]);
        floats(vec![constant(&[], &[x]), constant(&[], &[y]), last])[0]
    };
    let all = [Add, Subtract, Multiply, Divide, Maximum, Minimum];
    assert_eq!(all.map(|op| binary(op, 6.0, 2.0)), [8.0, 4.0, 12.0, 3.0, 6.0, 2.0]);
    for op in [Maximum, Minimum] {
        assert!(binary(op, f32::NAN, 1.0).is_nan() && binary(op, 1.0, f32::NAN).is_nan());
    }
}

#[test]
fn arithmetic_is_in_f32_and_rounds_once_to_each_type() {
    let values: Vec<f32> = (0..2500).map(|n| n as f32 / 7.0).collect();
    let convert = |float| step(Derivation::Unary(UnaryStep::Convert), &[0], Some(float), &[2500]);
    let sum = step(Derivation::Binary(BinaryStep::Add), &[1, 2], Some(Float::F16), &[2500]);
    let got = run(vec![constant(&[2500], &values), convert(Float::F16), convert(Float::BF16), sum]);
    let expected = |&x: &f32| f16::from_f32(f16::from_f32(x).to_f32() + bf16::from_f32(x).to_f32());
    assert_eq!(got.to_vec::<f16>().unwrap(), values.iter().map(expected).collect::<Vec<_>>());
}

#[test]
fn sums_over_any_axes() {
    let values: Vec<f32> = (0..12).map(|n| n as f32).collect();
    let sum = |axes: &[usize], sizes: &[usize]| {
        floats(vec![
            constant(&[2, 3, 2], &values),
            step(Derivation::Sum(axes.to_vec()), &[0], F32, sizes),
        ])
    };
    assert_eq!(sum(&[0], &[3, 2]), [6.0, 8.0, 10.0, 12.0, 14.0, 16.0]);
    assert_eq!(sum(&[1], &[2, 1, 2]), [6.0, 9.0, 24.0, 27.0]);
    assert_eq!(sum(&[2, 0], &[3]), [14.0, 22.0, 30.0]);
    assert_eq!(sum(&[0, 1, 2], &[]), [66.0]);
    assert_eq!(sum(&[], &[2, 3, 2]), values);
    let over =
        |from, axis, len| floats(vec![from, step(Derivation::Sum(vec![axis]), &[0], F32, &[len])]);
    assert_eq!(over(constant(&[2, 3000], &[1.0; 6000]), 1, 2), [3000.0; 2]);
    assert_eq!(over(constant(&[2, 3000], &[1.0; 6000]), 0, 3000), [2.0; 3000]);
    assert_eq!(over(constant(&[2, 0], &[]), 1, 2), [0.0; 2]);
}

#[test]
fn concatenating_and_joining() {
    let beside = step(Derivation::Concat(1), &[1, 2, 0], F32, &[2, 4]);
    assert_eq!(
        floats(vec![w(), constant(&[2, 1], &[8.0, 9.0]), constant(&[2, 0], &[]), beside]),
        [8.0, 0.0, 1.0, 2.0, 9.0, 3.0, 4.0, 5.0]
    );
    let mut expected = vec![0.0; 32];
    expected[..6].copy_from_slice(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    expected[16] = 7.0;
    for len in [68, 128] {
        let joined =
            run(vec![w(), constant(&[], &[7.0]), step(Derivation::Join, &[0, 1], None, &[len])]);
        assert_eq!(joined.bytes()[..], bytemuck::cast_slice::<f32, u8>(&expected)[..len]);
    }
}

#[test]
fn a_kernel_runs_or_says_what_does_not_fit() {
    let normalized = |len| {
        let (x, scale) = (constant(&[2], &[3.0, -3.0]), constant(&[2], &[2.0, 5.0]));
        try_run(&plan(vec![x, scale, step(norm(vec![1, 2]), &[0, 1], F32, &[len])]))
    };
    let got = normalized(2).unwrap().to_vec::<f32>().unwrap();
    assert!((got[0] - 2.0).abs() < 1e-5 && (got[1] + 5.0).abs() < 1e-5, "{got:?}");
    assert!(normalized(3).unwrap_err().to_string().starts_with("cannot derive a weight: "));
}

#[test]
fn a_long_chain_needs_no_stack_and_keeps_two_arrays() {
    let transpose = |at: usize| match at % 2 {
        0 => step(view(0, &[1, 3]), &[at], F32, &[3, 2]),
        _ => step(view(0, &[1, 2]), &[at], F32, &[2, 3]),
    };
    let chain = plan([w()].into_iter().chain((0..100_000).map(transpose)).collect());
    assert_eq!(try_run(&chain).unwrap().to_vec::<f32>().unwrap(), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    let turns = schedule(&chain, [100_000]);
    assert!(turns[1..100_000].iter().all(|turn| turn.dead == [turn.step - 1]));
}

#[test]
fn one_result_is_finished_and_its_source_dropped_before_the_next_is_read() {
    let negate = |of| step(Derivation::Unary(UnaryStep::Negate), &[of], F32, &[2, 3]);
    let plan = plan(vec![w(), w(), w(), negate(0), negate(1)]);
    let source = crate::Bytes::from(zmlc_shape::AlignedBytes::zeroed(24).unwrap());
    let log = RefCell::new(Vec::new());
    let read = |_| {
        log.borrow_mut().push(format!("read, alone: {}", source.is_unique()));
        Ok(source.clone())
    };
    evaluate(&plan, &[4, 3, 4], None, &read, |step, _| {
        log.borrow_mut().push(format!("step {step}"));
        Ok(())
    })
    .unwrap();
    assert_eq!(log.take(), ["read, alone: true", "step 4", "read, alone: true", "step 3"]);
}

#[test]
fn results_start_as_aligned_zeros() {
    for (len, alignment) in [(1, 64), (100_000, 64), ((2 << 20) + 1, 2 << 20)] {
        let bytes = filled(len, |_| Ok(())).unwrap();
        assert_eq!((bytes.len(), bytes.as_ptr().addr() % alignment), (len, 0));
        assert!(bytes == vec![0; len]);
    }
}

#[test]
fn damaged_plans_are_refused() {
    use Derivation::*;
    let refused = |plan: &Plan, signature: &Signature, expected: &str| {
        let message = check(plan, signature, "it").unwrap_err().to_string();
        assert!(
            message.starts_with("it is damaged: in its plan") && message.contains(expected),
            "{message}"
        );
    };
    let steps = [
        (step(Weight(0), &[], F32, &[2, 3]), "step 1 reads parameter 0, which is not a weight"),
        (step(Weight(9), &[], F32, &[2, 3]), "parameter 9, which is not a weight"),
        (step(Weight(1), &[], F32, &[7]), "is f32[7], but weight `w` is f32[2, 3]"),
        (step(Weight(1), &[], Some(Float::F16), &[12]), "is f16[12], but weight `w`"),
        (step(Weight(1), &[0], F32, &[6]), "cannot have 1 operand(s)"),
        (step(Constant(vec![0; 3]), &[], F32, &[]), "holds 3 bytes"),
        (step(view(0, &[1]), &[1], F32, &[6]), "uses step 1, which is not before it"),
        (step(view(1, &[1]), &[0], F32, &[6]), "is f32[6], which is not a view within f32[2, 3]"),
        (step(view(4, &[-1]), &[0], F32, &[6]), "not a view"),
        (step(view(usize::MAX, &[i64::MIN, i64::MAX]), &[0], F32, &[9, 9]), "not a view"),
        (step(view(0, &[]), &[0], F32, &[6]), "not a view"),
        (step(view(0, &[1]), &[0], None, &[6]), "not a view"),
        (step(view(0, &[0]), &[0], F32, &[1 << 40]), "24 bytes of weights allow 268435840"),
        (step(view(0, &[0, 0]), &[0], F32, &[usize::MAX, 0]), "has no valid shape"),
        (step(view(0, &[0; 33]), &[0], F32, &[1; 33]), "has no valid shape"),
        (step(Unary(UnaryStep::Abs), &[0], None, &[2, 3]), "not a function of"),
        (step(Unary(UnaryStep::Abs), &[0], F32, &[7]), "not a function of"),
        (step(Binary(BinaryStep::Add), &[0, 0], F32, &[3, 2]), "not a function of"),
        (step(Binary(BinaryStep::Add), &[0], F32, &[2, 3]), "cannot have 1 operand(s)"),
        (step(Sum(vec![2]), &[0], F32, &[2, 3]), "not that sum"),
        (step(Sum(vec![0, 0]), &[0], F32, &[3]), "not that sum"),
        (step(Sum(vec![0]), &[0], F32, &[2]), "not that sum"),
        (step(Concat(2), &[0], F32, &[2, 3]), "not that concatenation"),
        (step(Concat(0), &[0, 0], F32, &[2, 6]), "not that concatenation"),
        (step(Concat(0), &[], F32, &[0]), "cannot have 0 operand(s)"),
        (step(Join, &[0, 0], None, &[48]), "not the joined bytes"),
        (step(Kernel(vec![255]), &[0], F32, &[6]), "calls a kernel that is not among"),
        (step(norm(vec![1, 2]), &[0], F32, &[6]), "has 1 operand(s), but its kernel takes 2"),
    ];
    for (last, expected) in steps {
        refused(&plan(vec![w(), last]), &signature(), expected);
    }
    use Argument::{Derived, Parameter};
    let arguments = [
        (vec![], "input `x` is not argument 0"),
        (vec![Derived(0), Parameter(0)], "input `x` is not argument 0"),
        (vec![Parameter(0), Parameter(0)], "argument 1 repeats the input `x`"),
        (vec![Parameter(0), Parameter(2)], "the missing parameter 2"),
        (vec![Parameter(0), Derived(1)], "the missing step 1"),
    ];
    for (arguments, expected) in arguments {
        refused(&Plan { steps: vec![w()], arguments, workspace: 0 }, &signature(), expected);
    }
    let sharded = signature().with_mesh(Mesh::new([("data", 2)]).unwrap()).unwrap();
    refused(&plan(vec![w()]), &sharded, "sharded");
}

#[test]
fn no_change_of_one_byte_makes_a_plan_panic() {
    let whole = plan(vec![
        w(),
        step(view(2, &[-1, 3]), &[0], F32, &[3, 2]),
        step(Derivation::Concat(0), &[1, 1], F32, &[6, 2]),
        step(Derivation::Sum(vec![0]), &[2], Some(Float::BF16), &[2]),
        step(Derivation::Unary(UnaryStep::Exp), &[3], F32, &[2]),
        step(Derivation::Binary(BinaryStep::Add), &[3, 4], F32, &[2]),
        step(Derivation::Join, &[5, 1], None, &[88]),
    ])
    .encode();
    let (mut ran, mut refused) = (0, 0);
    for (at, byte) in
        (0..whole.len()).flat_map(|at| (0..12).chain([127, 255]).map(move |byte| (at, byte)))
    {
        let mut bytes = whole.clone();
        bytes[at] = byte;
        let Some(plan) = Plan::decode(&bytes).filter(|plan| !plan.steps.is_empty()) else {
            continue;
        };
        match try_run(&plan) {
            Ok(array) => {
                assert_eq!(array.shape(), &shape(plan.steps.last().unwrap()));
                ran += 1;
            }
            Err(_) => refused += 1,
        }
    }
    assert!(ran > 50 && refused > 50, "{ran} ran and {refused} were refused");
}
