//! Products with packed matrices, and of operands at any strides.

use zmlc_kernel_abi::{DotLayout, Filter, Method, PackCall};

use super::*;

/// Those that came after [`ACTIVATIONS`].
pub(super) const BOUNDED: [Activation; 5] = [
    Activation::Clamp((-0.5f32).to_bits(), 1f32.to_bits()),
    Activation::LeakyRelu(0.1f32.to_bits()),
    Activation::HardSigmoid,
    Activation::HardSwish,
    Activation::Sigmoid,
];

pub(super) fn any_activation(rng: &mut Rng) -> Option<Activation> {
    rng.bool().then(|| [ACTIVATIONS, BOUNDED][rng.usize(..2)][rng.usize(..5)])
}

/// The strides of axes that lie in a random order, and the elements that they cover.
pub(super) fn shuffled(rng: &mut Rng, sizes: &[usize]) -> (Vec<usize>, usize) {
    let (mut order, mut strides, mut len) = (Vec::from_iter(0..sizes.len()), sizes.to_vec(), 1);
    rng.shuffle(&mut order);
    for axis in order {
        (strides[axis], len) = (len, len * sizes[axis]);
    }
    (strides, len)
}

impl Stored {
    pub(super) fn float(&self) -> Float {
        let Encoding::Dense(float) = self.encoding else { panic!("not floats") };
        float
    }

    fn packed(&self, cpu: &Cpu, method: Method) -> Vec<f32> {
        let (filter, strides) = (Filter::matrix(self.sizes, method), [self.sizes[1], 1, 0, 0]);
        let mut out = vec![f32::NAN; filter.packed_len()];
        let call = PackCall { filter, float: self.float(), strides, scaled: false };
        cpu.pack(&call, self.floats(), None, &mut out).unwrap();
        out
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 192, failure_persistence: None, ..Default::default() })]

    #[test]
    fn packed_products(
        seed: u64,
        tokens in sizes(&[1, 6, 7, 49, 257], 50),
        rows in sizes(&[1, 8, 16, 17, 48, 64, 65, 129], 70),
        depth in sizes(&[1, 256, 257, 700], 130),
    ) {
        let (rng, size) = (&mut Rng::with_seed(seed), 2.0 / (depth as f32).sqrt());
        let method = if seed % 3 == 0 { Method::BF16 } else { Method::Direct };
        let (is_narrow, depth) = (method == Method::BF16, depth + usize::from(method == Method::BF16) * (depth % 2));
        let matrix = |rng: &mut Rng, rows| {
            let encoding = ENCODINGS[if is_narrow { 2 } else { rng.usize(..3) }];
            Stored::new(rng, encoding, [rows, depth], size)
        };
        let (main, other) = (matrix(rng, rows), matrix(rng, rows / 2 + 1));
        let factor = rng.bool().then(|| matrix(rng, rows));
        let [bias, factor_bias] = [(); 2].map(|()| rng.bool().then(|| Stored::vector(rng, rows)));
        let (activation, residual) = (any_activation(rng), rng.bool().then(|| random(rng, tokens * rows, 1.0)));
        let (input, scale) = (random(rng, tokens * depth, 2.0), Stored::vector(rng, depth));
        let input = if is_narrow { narrowed(input) } else { input };
        let norm = rng.bool().then(|| Norm { centered: true, eps: 1e-3, weight: scale.floats(), bias: None });

        let (mut expected, mut second) = (Vec::new(), Vec::new());
        for row in input.chunks(depth) {
            let plain = || row.iter().copied().map(f64::from).collect();
            let x = norm.map_or_else(plain, |_| normalized(row, true, &scale, None));
            for row in 0..rows {
                let y = main.times(&x, bias.as_ref(), row);
                let y = activation.map_or(y, |activation| activate(activation, y));
                let y = y * factor.as_ref().map_or(1.0, |factor| factor.times(&x, factor_bias.as_ref(), row));
                expected.push(y + residual.as_ref().map_or(0.0, |all| f64::from(all[expected.len()])));
            }
            second.extend((0..other.sizes[0]).map(|row| other.times(&x, None, row)));
        }
        // Only a norm's results are rounded.
        check(&[expected, second].concat(), if is_narrow && norm.is_some() { 5e-2 } else { 2e-5 }, |cpu, out| {
            let stored = [&main, &other, factor.as_ref().unwrap_or(&main)];
            let packed = stored.map(|matrix| matrix.packed(cpu, method));
            let [main, other, gate] = [(0, &bias), (1, &None), (2, &factor_bias)].map(|(at, bias)| {
                let (encoding, bytes) = (if is_narrow { Encoding::PackedBF16 } else { Encoding::Packed(stored[at].float()) }, bytemuck::cast_slice(&packed[at]));
                Affine { matrix: Matrix::new(encoding, stored[at].sizes, bytes).unwrap(), bias: bias.as_ref().map(Stored::floats) }
            });
            let (first, second) = out.split_at_mut(tokens * rows);
            let mut branch = Branch::new(main, first);
            (branch.activation, branch.residual) = (activation, residual.as_deref());
            branch.factor = factor.is_some().then_some(gate);
            cpu.project(&input, norm.as_ref(), &mut [branch, Branch::new(other, second)]).unwrap();
        });
    }

    #[test]
    fn dots_at_any_strides(
        seed: u64,
        batch in prop::collection::vec(1..3usize, 0..3),
        rows in sizes(&[1, 3, 4, 12, 13, 257], 40),
        columns in sizes(&[1, 16, 64, 65, 130], 70),
        depth in sizes(&[1, 33, 257], 40),
    ) {
        let rng = &mut Rng::with_seed(seed);
        let [left, right] = [rows, columns].map(|lines| {
            let (mut strides, len) = shuffled(rng, &[&[lines, depth], &batch[..]].concat());
            let repeated = rng.usize(..4 * strides.len());
            strides.get_mut(repeated).into_iter().for_each(|stride| *stride = 0);
            (strides, Stored::vector(rng, len))
        });
        let layout = DotLayout {
            batch: batch.iter().zip(2..).map(|(&size, axis)| [size, left.0[axis], right.0[axis]]).collect(),
            sizes: [rows, columns, depth],
            floats: [left.1.float(), right.1.float()],
            strides: [&left.0, &right.0].map(|strides| [strides[0], strides[1]]),
        };
        let element = |index: usize| {
            let (mut item, mut starts) = (index / columns / rows, [index / columns % rows * left.0[0], index % columns * right.0[0]]);
            for axis in layout.batch.iter().rev() {
                (starts, item) = ([0, 1].map(|side| starts[side] + item % axis[0] * axis[1 + side]), item / axis[0]);
            }
            (0..depth).map(|k| left.1.exact[starts[0] + k * left.0[1]] * right.1.exact[starts[1] + k * right.0[1]]).sum()
        };
        let expected: Vec<f64> = (0..batch.iter().product::<usize>() * rows * columns).map(element).collect();
        check(&expected, 2e-5, |cpu, out| {
            let operands = [left.1.floats(), right.1.floats()];
            assert_eq!(cpu.dot(&layout, operands, &mut out[1..]), Err(Misfit("output")));
            assert_eq!(cpu.dot(&layout, [operands[0], Floats::F32(&[])], &mut *out), Err(Misfit("right operand")));
            cpu.dot(&layout, operands, out).unwrap();
        });
    }
}

#[test]
fn an_output_can_be_read_only_once_it_is_filled() {
    let matrix = Matrix::new(ENCODINGS[0], [1, 1], bytemuck::bytes_of(&3f32)).unwrap();
    let mut room = [0.0; 4];
    let [_, half] = Out::from(&mut room).halves();
    assert!(half.values().is_err());
    let mut work = [Branch::new(Affine { matrix, bias: None }, half.resized(1).unwrap())];
    CPUS[0].project(&[2.0], None, &mut work).unwrap();
    let [out] = work.map(Branch::into_output);
    assert_eq!(out.values(), Ok(&[6.0][..]));
    let out = out.resized(2).unwrap();
    assert!(out.values().is_err() && out.resized(3).is_err());
}
