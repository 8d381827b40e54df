//! Holds every instruction set to the portable path, and that to plain f64 arithmetic, on awkward sizes.

mod bytes;
mod linked;
mod maps;
mod packed;
mod recurrent;
mod steps;
mod windows;

use std::sync::LazyLock;

use fastrand::Rng;
use proptest::prelude::*;
use zmlc_shape::{Array, DType, Quantization, shape};

use crate::{pool::Pool, simd::Level, *};

/// The portable path on one thread, then each instruction set of this machine on one and on three.
pub(crate) static CPUS: LazyLock<Vec<Cpu>> = LazyLock::new(|| {
    // Past the test harness's capture, so that a passing run says it too.
    let say = |notice: String| {
        std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes()).unwrap()
    };
    let levels =
        Isa::ALL.into_iter().filter_map(|isa| match (Level::best(isa), Level::with_stand_in()) {
            (level, _) if level.isa() == isa => Some(level),
            (_, Some(level)) if level.isa() == isa => {
                say(format!("TESTED WITH A STAND-IN: this processor has no {}\n", isa.name()));
                Some(level)
            }
            _ => {
                say(format!("NOT TESTED: this processor lacks {}\n", isa.name()));
                None
            }
        });
    levels.flat_map(|level| [1, 3].map(|threads| Cpu { level, pool: Pool::new(threads) })).collect()
});

const ENCODINGS: [Encoding; 23] = [
    Encoding::Dense(Float::F32),
    Encoding::Dense(Float::F16),
    Encoding::Dense(Float::BF16),
    Encoding::Q4,
    Encoding::Q8,
    Encoding::Q5,
    Encoding::Q4K,
    Encoding::Q5K,
    Encoding::Q6K,
    Encoding::Q4_1,
    Encoding::Q5_1,
    Encoding::Q2K,
    Encoding::Q3K,
    Encoding::IQ4NL,
    Encoding::IQ4XS,
    Encoding::MXFP4,
    Encoding::Int4G32,
    Encoding::Int4G64,
    Encoding::Int4G128,
    Encoding::Int8G32,
    Encoding::Int8G128,
    Encoding::Fp8G32,
    Encoding::Fp8G128,
];
const FLOATS: [Float; 3] = [Float::F32, Float::F16, Float::BF16];
const ACTIVATIONS: [Activation; 5] = [
    Activation::Relu,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::QuickGelu,
];

/// Runs `kernel` on every CPU, over outputs that start as NaN.
#[track_caller]
fn check(expected: &[f64], tolerance: f64, kernel: impl Fn(&Cpu, &mut [f32])) {
    let run = |cpu: &Cpu| {
        let mut out = vec![f32::NAN; expected.len()];
        kernel(cpu, &mut out);
        out
    };
    let portable: Vec<f64> = run(&CPUS[0]).into_iter().map(f64::from).collect();
    for pair in CPUS.chunks(2) {
        let (got, isa) = (run(&pair[0]), pair[0].isa());
        for (name, wanted) in [("f64", expected), ("portable", &portable[..])] {
            for (index, (&got, &wanted)) in got.iter().zip(wanted).enumerate() {
                let got = f64::from(got);
                let close = (got - wanted).abs() <= tolerance * (1.0 + wanted.abs());
                let same = got == wanted || got.is_nan() && wanted.is_nan();
                assert!(close || same, "{isa:?}[{index}] is {got}, but {name} gives {wanted}");
            }
        }
        let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
        assert_eq!(bits(&got), bits(&run(&pair[1])), "{isa:?} depends on the thread count");
    }
}

fn random(rng: &mut Rng, len: usize, size: f32) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() * 2.0 - 1.0) * size).collect()
}

/// Values that products in bf16 take as they are.
fn narrowed(values: Vec<f32>) -> Vec<f32> {
    values.into_iter().map(|it| half::bf16::from_f32(it).into()).collect()
}

/// `len` values of up to about `size`, in a format that has no encoder.
fn random_blocks(rng: &mut Rng, format: Quantization, len: usize, size: f32) -> Vec<u8> {
    let (places, largest): (&[usize], f32) = match format {
        Quantization::Q5_0 => (&[0], 16.0),
        Quantization::Q6K => (&[208], 4096.0),
        Quantization::Q4_1 | Quantization::Q5_1 => (&[0, 2], 32.0),
        Quantization::Q2K => (&[80, 82], 64.0),
        Quantization::Q3K => (&[108], 128.0),
        Quantization::IQ4NL => (&[0], 128.0),
        Quantization::IQ4XS => (&[0], 4096.0),
        Quantization::MXFP4 => (&[], 8.0),
        Quantization::Int4G32 | Quantization::Int4G64 | Quantization::Int4G128 => (&[], 16.0),
        _ if format.number().is_none() => (&[], 448.0),
        _ => (&[0, 2], 2048.0),
    };
    let mut bytes = vec![0; len / format.block_len() * format.block_size()];
    rng.fill(&mut bytes);
    for block in bytes.chunks_mut(format.block_size()) {
        if format == Quantization::MXFP4 {
            block[0] = (127.0 + (size / largest).log2()) as u8 - rng.u8(..2);
        } else if format.number().is_none() {
            // None is an 8-bit float's NaN.
            let mut code =
                || if largest == 16.0 { rng.u8(..16) } else { rng.u8(..127) | rng.u8(..2) << 7 };
            let (codes, zero) = (Vec::from_iter((0..format.block_len()).map(|_| code())), code());
            format.pack(&codes, random(rng, 1, size / largest)[0], zero, block);
        }
        for (&at, scale) in places.iter().zip(random(rng, 2, size / largest)) {
            block[at..at + 2].copy_from_slice(&half::f16::from_f32(scale).to_le_bytes());
        }
    }
    bytes
}

/// The least length from `len` on that a row in each of these encodings can have.
fn whole_blocks(len: usize, encodings: &[Encoding]) -> usize {
    let quantized = encodings.iter().filter(|encoding| encoding.is_quantized());
    len.next_multiple_of(quantized.map(|&it| matrix::blocks(it).block_len()).fold(1, usize::max))
}

/// Random values in some encoding, and what they are exactly.
struct Stored {
    encoding: Encoding,
    sizes: [usize; 2],
    array: Array,
    exact: Vec<f64>,
}

impl Stored {
    fn new(rng: &mut Rng, encoding: Encoding, sizes: [usize; 2], size: f32) -> Stored {
        let logical = shape![sizes[0], sizes[1]; f32];
        let plain = Array::new(logical.clone(), &random(rng, logical.len(), size)).unwrap();
        let dense = |dtype| (plain.convert(dtype).unwrap(), plain.convert(dtype).unwrap());
        let mut interleaved = |format: Quantization| {
            let blocks = match format.encode(&plain) {
                Ok(blocks) => blocks.bytes().to_vec(),
                Err(_) => random_blocks(rng, format, logical.len(), size),
            };
            (
                format.interleave(&logical, &blocks).unwrap(),
                format.decode(&logical, &blocks).unwrap(),
            )
        };
        let (array, exact) = match encoding {
            Encoding::Dense(Float::F32) => dense(DType::F32),
            Encoding::Dense(Float::F16) => dense(DType::F16),
            Encoding::Dense(Float::BF16) | Encoding::Paired => dense(DType::BF16),
            Encoding::Packed(_) | Encoding::PackedBF16 => {
                unreachable!("each processor packs for itself")
            }
            _ => interleaved(matrix::blocks(encoding)),
        };
        let exact = exact.convert(DType::F32).unwrap().to_vec::<f32>().unwrap();
        Stored { encoding, sizes, array, exact: exact.into_iter().map(f64::from).collect() }
    }

    fn vector(rng: &mut Rng, len: usize) -> Stored {
        let float = FLOATS[rng.usize(..3)];
        Stored::new(rng, Encoding::Dense(float), [1, len], 1.0)
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix::new(self.encoding, self.sizes, self.array.bytes()).unwrap()
    }

    fn floats(&self) -> Floats<'_> {
        let Encoding::Dense(float) = self.encoding else { panic!("not floats") };
        Floats::new(float, self.array.bytes()).unwrap()
    }

    fn times(&self, x: &[f64], bias: Option<&Stored>, row: usize) -> f64 {
        let product: f64 = self.exact[row * x.len()..].iter().zip(x).map(|(w, x)| w * x).sum();
        product + bias.map_or(0.0, |bias| bias.exact[row])
    }
}

fn activate(activation: Activation, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Clamp(low, high) => {
            x.clamp(f32::from_bits(low).into(), f32::from_bits(high).into())
        }
        Activation::LeakyRelu(slope) => {
            x * if x < 0.0 { f32::from_bits(slope).into() } else { 1.0 }
        }
        Activation::HardSigmoid => (x + 3.0).clamp(0.0, 6.0) / 6.0,
        Activation::HardSwish => x * activate(Activation::HardSigmoid, x),
        Activation::Sigmoid => sigmoid(x),
        Activation::Silu => x * sigmoid(x),
        Activation::QuickGelu => x * sigmoid(1.702 * x),
        Activation::GeluTanh => {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + inner.tanh())
        }
        Activation::Gelu => {
            // The normal distribution function by its series, which has converged by 8.
            let z = x.clamp(-8.0, 8.0);
            let terms = (0..200).scan(z, |term, n| {
                Some(std::mem::replace(term, *term * z * z / f64::from(2 * n + 3)))
            });
            let density = (-z * z / 2.0).exp() / std::f64::consts::TAU.sqrt();
            x * (0.5 + density * terms.sum::<f64>())
        }
    }
}

fn normalized(row: &[f32], centered: bool, weight: &Stored, bias: Option<&Stored>) -> Vec<f64> {
    let len = row.len() as f64;
    let mean = if centered { row.iter().copied().map(f64::from).sum::<f64>() / len } else { 0.0 };
    let row: Vec<f64> = row.iter().map(|&x| f64::from(x) - mean).collect();
    let spread = (row.iter().map(|x| x * x).sum::<f64>() / len + 1e-3).sqrt();
    let shift = |at: usize| bias.map_or(0.0, |bias| bias.exact[at]);
    row.iter().enumerate().map(|(at, x)| x / spread * weight.exact[at] + shift(at)).collect()
}

/// What a product with quantized weights makes of its input.
fn rounded(row: &[f32]) -> Vec<f64> {
    let block = |block: &[f32]| {
        let largest = block.iter().fold(0f32, |most, x| most.max(x.abs()));
        let round =
            |x: &f32| f64::from((x * (127.0 / largest)).round_ties_even() * largest / 127.0);
        block.iter().map(round).collect::<Vec<_>>()
    };
    row.chunks(32).flat_map(block).collect()
}

fn sizes(edges: &'static [usize], most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![prop::sample::select(edges), 1..=most]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 192, failure_persistence: None, ..Default::default() })]

    #[test]
    fn products(
        seed: u64,
        encoding in prop::sample::select(&ENCODINGS[..]),
        tokens in sizes(&[1, 1, 1, 4, 5, 16, 17, 64, 129, 257], 50),
        rows in sizes(&[1, 15, 16, 17, 33, 65, 129], 70),
        depth in sizes(&[1, 32, 33, 385, 769, 1600], 130),
    ) {
        let (rng, dense) = (&mut Rng::with_seed(seed), matches!(encoding, Encoding::Dense(_)));
        let kin = if dense { ENCODINGS[rng.usize(..3)] } else { ENCODINGS[rng.usize(3..ENCODINGS.len())] };
        let depth = whole_blocks(depth, &[encoding, kin]);
        let size = 2.0 / (depth as f32).sqrt();
        let main = Stored::new(rng, encoding, [rows, depth], size);
        let other = Stored::new(rng, kin, [rows / 2 + 1, depth], size);
        let factor = rng.bool().then(|| Stored::new(rng, kin, [rows, depth], size));
        let [bias, factor_bias] = [(); 2].map(|()| rng.bool().then(|| Stored::vector(rng, rows)));
        let activation = rng.bool().then(|| ACTIVATIONS[rng.usize(..5)]);
        let residual = rng.bool().then(|| random(rng, tokens * rows, 1.0));
        let (input, scale) = (random(rng, tokens * depth, 2.0), Stored::vector(rng, depth));
        // A norm's last bit can change how an input rounds, so that pairing has a test of its own.
        let norm = (dense && rng.bool())
            .then(|| Norm { centered: rng.bool(), eps: 1e-3, weight: scale.floats(), bias: None });

        let (mut expected, mut second) = (Vec::new(), Vec::new());
        for row in input.chunks(depth) {
            let x = match norm {
                Some(norm) => normalized(row, norm.centered, &scale, None),
                None if dense => row.iter().copied().map(f64::from).collect(),
                None => rounded(row),
            };
            for row in 0..rows {
                let y = main.times(&x, bias.as_ref(), row);
                let y = activation.map_or(y, |activation| activate(activation, y));
                let y = y * factor.as_ref().map_or(1.0, |factor| factor.times(&x, factor_bias.as_ref(), row));
                expected.push(y + residual.as_ref().map_or(0.0, |all| f64::from(all[expected.len()])));
            }
            second.extend((0..other.sizes[0]).map(|row| other.times(&x, None, row)));
        }
        check(&[expected, second].concat(), 2e-5, |cpu, out| {
            let (first, second) = out.split_at_mut(tokens * rows);
            let mut branch = Branch::new(Affine { matrix: main.matrix(), bias: bias.as_ref().map(Stored::floats) }, first);
            let bias = factor_bias.as_ref().map(Stored::floats);
            branch.factor = factor.as_ref().map(|factor| Affine { matrix: factor.matrix(), bias });
            (branch.activation, branch.residual) = (activation, residual.as_deref());
            let plain = Branch::new(Affine { matrix: other.matrix(), bias: None }, second);
            cpu.project(&input, norm.as_ref(), &mut [branch, plain]).unwrap();
        });
    }

    #[test]
    fn lone_quantized_products_on_both_sides_of_small(
        seed: u64,
        encoding in prop::sample::select(&ENCODINGS[3..]),
        tokens in prop::sample::select(&[1usize, 1, 1, 2][..]),
        rows in sizes(&[16, 48, 128, 256, 272], 40),
        blocks in 1..=10usize,
    ) {
        let (rng, depth) = (&mut Rng::with_seed(seed), whole_blocks(32 * blocks, &[encoding]));
        let (matrix, input) = (Stored::new(rng, encoding, [rows, depth], 0.2), random(rng, tokens * depth, 2.0));
        let product = |x: Vec<f64>| (0..rows).map(|row| matrix.times(&x, None, row)).collect::<Vec<_>>();
        let expected: Vec<f64> = input.chunks(depth).map(rounded).flat_map(product).collect();
        check(&expected, 2e-5, |cpu, out| {
            let project = |input, out: &mut [f32]| {
                cpu.project(input, None, &mut [Branch::new(Affine { matrix: matrix.matrix(), bias: None }, out)])
            };
            assert!(project(&input[1..], out).is_err() && project(&input, &mut out[1..]).is_err());
            project(&input, out).unwrap();
        });
    }

    #[test]
    fn norms_alone_and_before_a_quantized_product(seed: u64, centered: bool, rows in 1..70usize, width in 1..200usize) {
        let rng = &mut Rng::with_seed(seed);
        let width = if rng.bool() { width.next_multiple_of(32) } else { width };
        let input: Vec<f32> = random(rng, rows * width, 3.0).iter().map(|x| x + 2.0).collect();
        let (weight, bias) = (Stored::vector(rng, width), rng.bool().then(|| Stored::vector(rng, width)));
        let norm = Norm { centered, eps: 1e-3, weight: weight.floats(), bias: bias.as_ref().map(Stored::floats) };
        let expected: Vec<f64> = input.chunks(width).flat_map(|row| normalized(row, centered, &weight, bias.as_ref())).collect();
        check(&expected, 2e-5, |cpu, out| cpu.normalize(&norm, &input, out).unwrap());

        if width.is_multiple_of(32) {
            let matrix = Stored::new(rng, Encoding::Q4, [19, width], 1.0);
            for cpu in &*CPUS {
                let project = |input: &[f32], norm| {
                    let mut out = vec![f32::NAN; rows * 19];
                    cpu.project(input, norm, &mut [Branch::new(Affine { matrix: matrix.matrix(), bias: None }, &mut out)]).unwrap();
                    out
                };
                let mut apart = input.clone();
                cpu.normalize(&norm, &input, &mut apart).unwrap();
                assert_eq!(project(&input, Some(&norm)), project(&apart, None));
            }
        }
    }

    #[test]
    fn attention(
        seed: u64,
        (batch, shared, group) in (1..3usize, 1..3usize, 1..6usize),
        len in sizes(&[1, 1, 3, 4, 16, 17, 33], 40),
        span in sizes(&[1, 127, 128, 129, 300, 513], 40),
        widths in [sizes(&[32, 64, 65], 20), sizes(&[32, 64, 65], 20)],
        (heads_inside, may_narrow) in (any::<bool>(), prop::bool::weighted(0.3)),
    ) {
        let (rng, heads) = (&mut Rng::with_seed(seed), shared * group);
        let len = if may_narrow { len + 31 } else { len };
        let mut strides = |heads: usize, len: usize, width: usize| match rng.bool() {
            true => [heads * len * width, len * width, width],
            false => [heads * len * width, width, heads * width],
        };
        let strides = [strides(heads, len, widths[0]), strides(shared, span, widths[0]), strides(shared, span, widths[1])];
        let layout = AttentionLayout { queries: [batch, heads, len], keys: [shared, span], widths, strides, heads_inside };
        let queries = random(rng, batch * heads * len * widths[0], 2.0);
        let [keys, values] = widths.map(|width| match (may_narrow, batch * shared * span * width) {
            (true, len) => Stored::new(rng, Encoding::Dense(Float::BF16), [1, len], 1.0),
            (false, len) => Stored::vector(rng, len),
        });
        let queries = if may_narrow { narrowed(queries) } else { queries };
        let starts: Vec<i32> = (0..if rng.bool() { 1 } else { batch }).map(|_| rng.i32(-3..span as i32 + 3)).collect();
        let window = if rng.bool() { u32::MAX } else { rng.u32(0..150) };
        let causal = rng.bool().then_some(Causal { starts: &starts, window });
        let mask_strides = [heads * len * span, len * span, span, 1].map(|stride| if rng.bool() { stride } else { 0 });
        let visible: Vec<u8> = (0..batch * heads * len * span).map(|_| rng.u8(..3)).collect();
        let added: Vec<f32> = visible.iter().map(|&visible| if visible == 0 { f32::NEG_INFINITY } else { rng.f32() }).collect();
        let mask = [None, Some(Mask::Visible(&visible, mask_strides)), Some(Mask::Added(&added, mask_strides))][rng.usize(..3)];

        let mut expected = vec![0.0; batch * heads * len * widths[1]];
        for (row, out) in expected.chunks_mut(widths[1]).enumerate() {
            let b = row / (heads * len);
            let (h, q) = if heads_inside { (row % heads, row / heads % len) } else { (row / len % heads, row % len) };
            let at = |operand: usize, h: usize, s: usize| b * strides[operand][0] + h * strides[operand][1] + s * strides[operand][2];
            let weight = |k: usize| {
                let behind = i64::from(starts[b % starts.len()]) + q as i64 - k as i64;
                let place = [b, h, q, k].iter().zip(mask_strides).map(|(index, stride)| index * stride).sum::<usize>();
                let pairs = queries[at(0, h, q)..][..widths[0]].iter().zip(&keys.exact[at(1, h / group, k)..]);
                let score = 0.5 * pairs.map(|(&q, k)| f64::from(q) * k).sum::<f64>();
                match mask {
                    _ if causal.is_some() && !(0..window.into()).contains(&behind) => 0.0,
                    Some(Mask::Visible(..)) if visible[place] == 0 => 0.0,
                    Some(Mask::Added(..)) => (score + f64::from(added[place])).exp(),
                    _ => score.exp(),
                }
            };
            let weights: Vec<f64> = (0..span).map(weight).collect();
            let total: f64 = weights.iter().sum();
            for (k, weight) in weights.iter().enumerate().filter(|_| total > 0.0) {
                out.iter_mut().zip(&values.exact[at(2, h / group, k)..]).for_each(|(out, value)| *out += weight / total * value);
            }
        }
        let attention = Attention { layout, queries: &queries, keys: keys.floats(), values: values.floats(), scale: 0.5, causal, mask, may_narrow };
        // Each weight is then rounded to bf16, and no value passes 1.
        check(&expected, if may_narrow { 1.0 / 256.0 } else { 1e-5 }, |cpu, out| cpu.attend(&attention, out).unwrap());
    }

    #[test]
    fn rotations(seed: u64, interleaved: bool, (pairs, still) in (1..40usize, 0..3usize), [outer, positions, run] in [1..4usize, 1..30, 1..5]) {
        let (rng, width) = (&mut Rng::with_seed(seed), 2 * pairs + still);
        let input = random(rng, outer * positions * run * width, 1.0);
        let [cos, sin] = [(); 2].map(|()| random(rng, positions * pairs, 1.0));
        let mut expected: Vec<f64> = input.iter().copied().map(f64::from).collect();
        for (row, x) in expected.chunks_mut(width).enumerate() {
            for pair in 0..pairs {
                let (a, b) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
                let [cos, sin] = [&cos, &sin].map(|table| f64::from(table[row / run % positions * pairs + pair]));
                (x[a], x[b]) = (x[a] * cos - x[b] * sin, x[b] * cos + x[a] * sin);
            }
        }
        let layout = RopeLayout { width, pairs, interleaved, run };
        check(&expected, 1e-6, |cpu, out| cpu.rotate(&layout, &input, [&cos, &sin], out).unwrap());
    }

    #[test]
    fn lookups(seed: u64, encoding in prop::sample::select(&ENCODINGS[..]), rows in 1..40usize, width in 1..100usize) {
        let width = whole_blocks(width, &[encoding]);
        let table = Stored::new(&mut Rng::with_seed(seed), encoding, [rows, width], 1.0);
        let ids: Vec<i32> = (0..rows as i32).chain([-1, i32::MAX, i32::MIN]).collect();
        let (first, last) = (&table.exact[..width], &table.exact[(rows - 1) * width..]);
        check(&[&table.exact, last, last, first].concat(), 0.0, |cpu, out| cpu.look_up(&[LookUp::new(table.matrix(), &ids, out)]).unwrap());

        let wide = [7, i64::MAX, 7, 1 << 32, 7, i64::MIN];
        check(&[last, last, first, last].concat(), 0.0, |cpu, out| {
            let (three, one) = out.split_at_mut(3 * width);
            let spaced = |places, out| LookUp { table: table.matrix(), ids: Ids::I64(&wide), places, out };
            assert_eq!(cpu.look_up(&[spaced([6, 1, 1], (&mut *one).into())]), Err(Misfit("list of ids")));
            let spaced = LookUp { table: table.matrix(), ids: Ids::I64(&wide), places: [1, 3, 2], out: three.into() };
            cpu.look_up(&[spaced, LookUp::new(table.matrix(), &[-1], one)]).unwrap();
        });
    }

    #[test]
    fn rows_of_bf16_that_may_round_their_input(seed: u64, tokens in sizes(&[5, 48, 300], 20), rows in 1..80usize, depth in sizes(&[2, 64, 1700], 70)) {
        let rng = &mut Rng::with_seed(seed);
        let (matrix, input) = (Stored::new(rng, Encoding::Paired, [rows, depth], 0.1), narrowed(random(rng, tokens * depth, 1.0)));
        let wide = Vec::from_iter(input.iter().copied().map(f64::from));
        let expected = Vec::from_iter((0..tokens * rows).map(|at| matrix.times(&wide[at / rows * depth..][..depth], None, at % rows)));
        check(&expected, 1e-5, |cpu, out| {
            cpu.project(&input, None, &mut [Branch::new(Affine { matrix: matrix.matrix(), bias: None }, out)]).unwrap()
        });
    }
}

#[test]
fn rows_are_written_where_they_fit() {
    let layout = WriteLayout { lanes: [1, 2], capacity: 3, len: 2, row: 1, strides: [0, 1, 2] };
    let written = |start| {
        let mut cache = [0; 6];
        CPUS[0].write_rows(&layout, start, &[1, 2, 3, 4], &mut cache).unwrap();
        cache
    };
    assert_eq!([-5, 0].map(written), [[1, 3, 0, 2, 4, 0]; 2]);
    assert_eq!([1, 9].map(written), [[0, 1, 3, 0, 2, 4]; 2]);
}

#[test]
fn activations_hold_over_their_whole_range() {
    let extremes = [1e-30, 87.5, 88.5, 1e4, 1e9, f32::NAN].into_iter().flat_map(|x| [x, -x]);
    let input: Vec<f32> = (-2000..2000).map(|step| step as f32 / 97.0).chain(extremes).collect();
    let matrix = Matrix::new(ENCODINGS[0], [1, 1], bytemuck::bytes_of(&1f32)).unwrap();
    for activation in ACTIVATIONS {
        let exact = |&x: &f32| match x.abs() > 50.0 {
            true => f64::from(x.max(0.0)),
            false => activate(activation, x.into()),
        };
        check(&input.iter().map(exact).collect::<Vec<_>>(), 5e-7, |cpu, out| {
            let mut branch = Branch::new(Affine { matrix, bias: None }, out);
            branch.activation = Some(activation);
            cpu.project(&input, None, &mut [branch]).unwrap();
        });
    }
}

#[test]
fn extreme_blocks_neither_saturate_nor_hide_a_nan() {
    let logical = shape![1, 32; f32];
    let led_by = |first: f32| std::array::from_fn(|at| [first, 1.0][at.min(1)]);
    let input = [[1.0; 32], [-1.0; 32], [0.0; 32], led_by(f32::NAN), led_by(f32::INFINITY)];
    for (format, encoding, byte, value) in [
        (Quantization::Q4_0, Encoding::Q4, 0xff, 7.0),
        (Quantization::Q4_0, Encoding::Q4, 0x00, -8.0),
        (Quantization::Q8_0, Encoding::Q8, 0x7f, 127.0),
        (Quantization::Q8_0, Encoding::Q8, 0x80, -128.0),
    ] {
        let block =
            [&half::f16::ONE.to_le_bytes()[..], &vec![byte; format.block_size() - 2]].concat();
        let interleaved = format.interleave(&logical, &block).unwrap();
        let affine = Affine {
            matrix: Matrix::new(encoding, [1, 32], interleaved.bytes()).unwrap(),
            bias: None,
        };
        check(&[32.0 * value, -32.0 * value, 0.0, f64::NAN, f64::NAN], 1e-6, |cpu, out| {
            cpu.project(input.as_flattened(), None, &mut [Branch::new(affine, out)]).unwrap();
        });
    }
}

/// With every byte `code`, but for the floats that scale it.
fn extreme_block(format: Quantization, code: u8) -> Vec<u8> {
    let mut block = vec![code; format.block_size()];
    let halves: &[usize] = match format {
        Quantization::Q4_1 | Quantization::Q5_1 => &[0, 2],
        Quantization::Q2K => &[80, 82],
        Quantization::Q3K => &[108],
        Quantization::IQ4NL | Quantization::IQ4XS => &[0],
        Quantization::MXFP4 => {
            block[0] = 127;
            &[]
        }
        _ => {
            // In fp8, all ones are no number.
            let most = match format.name() {
                it if it.starts_with("int4") => 15,
                it if it.starts_with("fp8") => 0xfe,
                _ => 0xff,
            };
            format.pack(&vec![code & most; format.block_len()], 1.0, !code & most, &mut block);
            &[]
        }
    };
    for &at in halves {
        block[at..at + 2].copy_from_slice(&half::f16::ONE.to_le_bytes());
    }
    block
}

#[test]
fn the_extreme_codes_of_wider_formats_do_not_overflow() {
    let (logical, one) = (shape![1, 256; f32], half::f16::ONE.to_le_bytes());
    let input = [[1.0; 256], [-1.0; 256]];
    for encoding in &ENCODINGS[5..] {
        let format = matrix::blocks(*encoding);
        for code in [0x00, 0xff] {
            let block = match format {
                Quantization::Q5_0 => [&one[..], &[code; 20]].concat().repeat(8),
                Quantization::Q6K => [&[code; 192][..], &[0x80; 16], &one].concat(),
                Quantization::Q4K | Quantization::Q5K => {
                    [&one[..], &one, &[0xff; 12], &vec![code; format.block_size() - 16]].concat()
                }
                _ => extreme_block(format, code).repeat(256 / format.block_len()),
            };
            let sum: f32 =
                format.decode(&logical, &block).unwrap().to_vec::<f32>().unwrap().iter().sum();
            let interleaved = format.interleave(&logical, &block).unwrap();
            let matrix = Matrix::new(*encoding, [1, 256], interleaved.bytes()).unwrap();
            check(&[sum.into(), (-sum).into()], 1e-6, |cpu, out| {
                let branch = Branch::new(Affine { matrix, bias: None }, out);
                cpu.project(input.as_flattened(), None, &mut [branch]).unwrap();
            });
        }
    }
}

#[test]
fn operands_of_the_wrong_size_are_refused() {
    let (cpu, matrix) = (&CPUS[0], Stored::new(&mut Rng::with_seed(0), Encoding::Q8, [3, 32], 1.0));
    let project = |inputs: usize, outputs: usize| {
        let (affine, mut out) =
            (Affine { matrix: matrix.matrix(), bias: None }, vec![0.0; outputs]);
        cpu.project(&vec![0.0; inputs], None, &mut [Branch::new(affine, &mut out)])
    };
    assert_eq!(
        [project(64, 6), project(33, 3), project(64, 3)],
        [Ok(()), Err(Misfit("input")), Err(Misfit("output"))]
    );
    assert!(Matrix::new(Encoding::Q4, [3, 32], matrix.array.bytes()).is_err());
    assert!(Matrix::new(Encoding::Q8, [usize::MAX, 32], matrix.array.bytes()).is_err());
}
