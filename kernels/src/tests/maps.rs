//! Maps, against an interpreter that takes one element at a time.

use zmlc_kernel_abi::{
    Access, BinaryInstruction as B, Fold, Instruction, MapCall, Nest, UnaryInstruction as U, Walk,
};

use super::{packed::shuffled, *};

fn turns(sizes: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    let inner = |axis: usize| sizes[axis + 1..].iter().product::<usize>();
    let each =
        move |at: usize| (0..sizes.len()).map(|axis| at / inner(axis) % sizes[axis]).collect();
    (0..sizes.iter().product()).map(each)
}

/// Each result is rounded to f32, as the kernel's are.
fn interpret(call: &MapCall, operands: &[Vec<f32>], len: usize) -> Vec<f64> {
    let extreme = |a: f64, b: f64, pick: fn(f64, f64) -> f64| match a.is_nan() || b.is_nan() {
        true => f64::NAN,
        false => pick(a, b),
    };
    let mut out = vec![None; len];
    for (nest, turn) in
        call.nests.iter().flat_map(|it| turns(&it.sizes).map(move |turn| (it, turn)))
    {
        let place = |it: &Access| {
            it.walks.iter().zip(&turn).fold(it.start, |at, (walk, &turn)| at + walk.at(turn))
                as usize
        };
        let mut values: Vec<f64> = Vec::new();
        for instruction in &nest.code {
            let given =
                Vec::from_iter(instruction.operands().iter().map(|&it| values[usize::from(it)]));
            let value = match (instruction, &given[..]) {
                (Instruction::Read(operand, access), _) => {
                    operands[usize::from(*operand)][place(access)].into()
                }
                (Instruction::Number(bits), _) => f32::from_bits(*bits).into(),
                (Instruction::Unary(function, _), &[x]) => match *function {
                    U::Abs => x.abs(),
                    U::Sqrt => x.sqrt(),
                    U::Exp => x.exp(),
                    U::Tanh => x.tanh(),
                    U::Floor => x.floor(),
                    U::Round => x.round_ties_even(),
                    U::Activation(activation) => activate(activation, x),
                },
                (Instruction::Binary(function, _), &[a, b]) => match function {
                    B::Add => a + b,
                    B::Subtract => a - b,
                    B::Multiply => a * b,
                    B::Divide => a / b,
                    B::Maximum => extreme(a, b, f64::max),
                    B::Minimum => extreme(a, b, f64::min),
                    B::Less => f64::from(a < b),
                    B::LessOrEqual => f64::from(a <= b),
                    B::Equal => f64::from(a == b),
                    B::Quantize(..) => unreachable!("it is tested with bytes"),
                },
                (_, three) => three[if three[0] == 1.0 { 1 } else { 2 }],
            };
            values.push(f64::from(value as f32));
        }
        let (value, out) = (values[values.len() - 1], &mut out[place(&nest.out)]);
        *out = Some(out.map_or(value, |old| match call.fold.unwrap() {
            Fold::Sum => old + value,
            Fold::Max => extreme(old, value, f64::max),
            Fold::Min => extreme(old, value, f64::min),
        }));
    }
    out.into_iter().map(Option::unwrap).collect()
}

fn call(fold: Option<Fold>, nest: Nest) -> MapCall {
    MapCall { operands: Vec::new(), fold, nests: vec![nest] }
}

#[test]
fn each_instruction_is_right_for_every_kind_of_number() {
    let plain =
        [0.0, 1e-20, 0.3, 0.4999, 0.5, 1.0, 1.5, 2.5, 9.0, 64.5, 87.2, 88.7, 89.0, 8388607.5, 3e38];
    let sizes = plain.into_iter().chain([f32::INFINITY, f32::NAN]);
    let numbers = Vec::from_iter(sizes.flat_map(|it| [it, -it]));
    let access = |strides: [i64; 2]| Access { start: 0, walks: strides.map(Walk::Stride).into() };
    let unary =
        [U::Abs, U::Sqrt, U::Exp, U::Tanh, U::Floor, U::Round].map(|it| Instruction::Unary(it, 1));
    let binary = [
        B::Add,
        B::Subtract,
        B::Multiply,
        B::Divide,
        B::Maximum,
        B::Minimum,
        B::Less,
        B::LessOrEqual,
        B::Equal,
    ];
    for last in unary.into_iter().chain(binary.map(|it| Instruction::Binary(it, [0, 1]))) {
        let code = vec![
            Instruction::Read(0, access([1, 0])),
            Instruction::Read(0, access([0, 1])),
            last.clone(),
        ];
        let count = numbers.len();
        let call = call(None, Nest { sizes: vec![count; 2], out: access([count as i64, 1]), code });
        let expected = interpret(&call, std::slice::from_ref(&numbers), count * count);
        for cpu in CPUS.iter() {
            let mut out = vec![0.0; expected.len()];
            cpu.map(&call, &[Elements::Floats(Floats::F32(&numbers))], &mut out).unwrap();
            let share =
                if matches!(last, Instruction::Unary(U::Exp | U::Tanh, _)) { 4e-7 } else { 0.0 };
            for (at, (got, &wanted)) in out.into_iter().map(f64::from).zip(&expected).enumerate() {
                let is_near =
                    (got - wanted).abs() <= share * wanted.abs() + f64::from(f32::MIN_POSITIVE);
                let operands = [numbers[at / count], numbers[at % count]];
                let is_right = got == wanted
                    || is_near && wanted.is_finite()
                    || got.is_nan() && wanted.is_nan();
                assert!(
                    is_right,
                    "{last:?} of {operands:?} is {got}, not {wanted}, at {:?}",
                    cpu.isa()
                );
            }
        }
    }
}

/// One that reaches each of its elements once, but along the loops that stay `still`. Also gives their count.
fn any_access(rng: &mut Rng, sizes: &[usize], still: &[bool]) -> (Access, usize) {
    let own =
        Vec::from_iter(sizes.iter().zip(still).map(|(&size, &still)| if still { 1 } else { size }));
    let dense = Vec::from_iter((0..own.len()).map(|axis| own[axis + 1..].iter().product()));
    let ((strides, len), mut start) = (shuffled(rng, &own), 0);
    let strides = if rng.bool() { strides } else { dense };
    let walk = |axis: usize| {
        let (stride, mut order) = (strides[axis] as i64, Vec::from_iter(0..sizes[axis] as i64));
        match rng.usize(..8) {
            _ if still[axis] => return Walk::STILL,
            0 => rng.shuffle(&mut order),
            1 => {
                start += stride * (sizes[axis] as i64 - 1);
                return Walk::Stride(-stride);
            }
            _ => return Walk::Stride(stride),
        }
        start += stride * order[0];
        Walk::Table(order.iter().map(|it| stride * (it - order[0])).collect())
    };
    let walks = (0..sizes.len()).map(walk).collect();
    (Access { start, walks }, len)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_accesses_of_any_elements(
        seed: u64,
        outer in prop::collection::vec(1..4usize, 0..3),
        rows in sizes(&[1, 8, 33, 70], 20),
        columns in sizes(&[1, 16, 33, 130, 1100], 40),
        fold in prop::sample::select(&[None, None, Some(Fold::Sum), Some(Fold::Max), Some(Fold::Min)][..]),
    ) {
        let (rng, sizes) = (&mut Rng::with_seed(seed), [outer, vec![rows.min(40_000 / columns), columns]].concat());
        let some = |rng: &mut Rng, share: f32| Vec::from_iter(sizes.iter().map(|_| rng.f32() < share));
        let [(a, floats), (b, bytes), (c, flags)] = [0.1, 0.4, 0.4].map(|share| {
            let still = some(rng, share);
            any_access(rng, &sizes, &still)
        });
        let still = some(rng, if fold.is_some() { 0.5 } else { 0.0 });
        let (out, len) = any_access(rng, &sizes, &still);
        let floats = Stored::vector(rng, floats);
        let bytes = Vec::from_iter((0..bytes).map(|_| rng.i8(..)));
        let flags = Vec::from_iter((0..flags).map(|_| rng.u8(..3)));
        let mut code = vec![
            Instruction::Read(0, a),
            Instruction::Read(1, b),
            Instruction::Number(0.01f32.to_bits()),
            Instruction::Binary(B::Multiply, [1, 2]),
            Instruction::Read(2, c),
            Instruction::Select([4, 0, 3]),
            Instruction::Unary(U::Abs, 5),
        ];
        // Sums that cancel would need a tolerance of their own.
        code.truncate(if fold == Some(Fold::Sum) { 7 } else { rng.usize(1..=7) });
        let call = call(fold, Nest { sizes: sizes.clone(), out, code });
        let plain = [
            floats.exact.iter().map(|&it| it as f32).collect(),
            bytes.iter().copied().map(f32::from).collect(),
            flags.iter().map(|&it| f32::from(it != 0)).collect(),
        ];
        check(&interpret(&call, &plain, len), if fold == Some(Fold::Sum) { 5e-6 } else { 0.0 }, |cpu, out| {
            let mut operands = [Elements::Floats(floats.floats()), Elements::Signed(&bytes), Elements::Bools(&flags)];
            assert_eq!(cpu.map(&call, &operands, &mut out[1..]), Err(Misfit("output")));
            cpu.map(&call, &operands, &mut *out).unwrap();
            if fold.is_none() {
                let (mut call, mut bytes) = (call.clone(), vec![7; out.len()]);
                let code = &mut call.nests[0].code;
                let last = code.len() as u8 - 1;
                code.extend([Instruction::Number(3f32.to_bits()), Instruction::Binary(B::Quantize(-100, 127), [last, last + 1])]);
                cpu.map_to_bytes(&call, &operands, (&mut bytes[..]).into()).unwrap();
                let wanted = out.iter().map(|y| ((y.round_ties_even() + 3.0).max(-100.0) as i8).cast_unsigned());
                assert!(wanted.eq(bytes), "{:?}", cpu.isa());
            }
            operands[0] = Elements::Floats(Floats::F32(&plain[0][1..]));
            assert_eq!(cpu.map(&call, &operands, out), Err(Misfit("input")));
        });
    }
}

#[test]
fn chains_that_become_one_step_round_as_their_parts_do() {
    let (rng, functions) = (&mut Rng::with_seed(1), [B::Subtract, B::Multiply, B::Add]);
    let mut numbers = random(rng, 3 * 41, 3.0);
    numbers[..6].copy_from_slice(&[0.0, -0.0, f32::NAN, f32::INFINITY, -3e38, 1e-30]);
    let access = |strides: [i64; 2]| Access { start: 0, walks: strides.map(Walk::Stride).into() };
    for _ in 0..2000 {
        let mut code =
            Vec::from([[41, 1], [0, 1], [1, 0]].map(|it| Instruction::Read(0, access(it))));
        for at in 3..rng.u8(4..12) {
            let mut pair = [if rng.usize(..4) > 0 { at - 1 } else { rng.u8(..at) }, rng.u8(..at)];
            rng.shuffle(&mut pair);
            code.push(match functions.get(rng.usize(..4)) {
                Some(&function) => Instruction::Binary(function, pair),
                None => Instruction::Unary(
                    U::Activation(Activation::Clamp((-2f32).to_bits(), 1f32.to_bits())),
                    at - 1,
                ),
            });
        }
        let call = call(None, Nest { sizes: vec![3, 41], out: access([41, 1]), code });
        check(&interpret(&call, std::slice::from_ref(&numbers), 3 * 41), 0.0, |cpu, out| {
            cpu.map(&call, &[Elements::Floats(Floats::F32(&numbers))], out).unwrap();
        });
    }
}
