use zmlc::prelude::{DType::*, *};

use super::*;

type Unary = (fn(Tensor) -> Tensor, fn(f64) -> f64);
type Binary = (fn(Tensor, Tensor) -> Tensor, fn(f64, f64) -> f64);

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// By its Taylor series, which is accurate for the small inputs here.
fn erf(x: f64) -> f64 {
    let terms = (0..90).scan(x, |term, n| {
        Some(std::mem::replace(term, -*term * x * x / f64::from(n + 1)) / f64::from(2 * n + 1))
    });
    terms.sum::<f64>() * std::f64::consts::FRAC_2_SQRT_PI
}

#[test]
fn functions_of_floats() {
    #[rustfmt::skip]
    let functions: &[Unary] = &[
        (Tensor::exp, f64::exp), (Tensor::expm1, f64::exp_m1), (Tensor::log, f64::ln), (Tensor::log1p, f64::ln_1p),
        (Tensor::log2, f64::log2), (Tensor::log10, f64::log10), (Tensor::sqrt, f64::sqrt), (Tensor::cbrt, f64::cbrt),
        (Tensor::rsqrt, |x| 1.0 / x.sqrt()), (Tensor::recip, f64::recip), (Tensor::square, |x| x * x),
        (Tensor::sin, f64::sin), (Tensor::cos, f64::cos), (Tensor::tan, f64::tan), (Tensor::asin, f64::asin),
        (Tensor::acos, f64::acos), (Tensor::atan, f64::atan), (Tensor::sinh, f64::sinh), (Tensor::cosh, f64::cosh),
        (Tensor::tanh, f64::tanh), (Tensor::asinh, f64::asinh), (Tensor::acosh, f64::acosh), (Tensor::atanh, f64::atanh),
        (Tensor::floor, f64::floor), (Tensor::ceil, f64::ceil), (Tensor::trunc, f64::trunc), (Tensor::round_away, f64::round),
        (Tensor::round, f64::round_ties_even), (Tensor::abs, f64::abs), (|x| -x, |x| -x), (Tensor::erf, erf),
        (Tensor::sign, |x| if x == 0.0 { 0.0 } else { x.signum() }), (Tensor::erfc, |x| 1.0 - erf(x)),
        (Tensor::sigmoid, sigmoid), (Tensor::relu, |x| nan_max(x, 0.0)), (Tensor::silu, |x| x * sigmoid(x)),
        (Tensor::gelu, |x| x * (1.0 + erf(x / 2f64.sqrt())) / 2.0), (Tensor::quick_gelu, |x| x * sigmoid(1.702 * x)),
        (Tensor::gelu_tanh, |x| x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0),
        (Tensor::softplus, |x| x.exp().ln_1p()), (Tensor::mish, |x| x * x.exp().ln_1p().tanh()),
        (Tensor::log_sigmoid, |x| sigmoid(x).ln()), (|x| x.elu(2.0), |x| if x > 0.0 { x } else { 2.0 * x.exp_m1() }),
        (|x| x.leaky_relu(0.25), |x| if x < 0.0 { x / 4.0 } else { x }), (|x| x.clamp(-1, 2), |x| x.clamp(-1.0, 2.0)),
        (Tensor::hard_swish, |x| x * (x + 3.0).clamp(0.0, 6.0) / 6.0), (|x| 2.0 - x, |x| 2.0 - x),
    ];
    for dtype in [F16, BF16, F32, F64] {
        seeded(2, |g| {
            let dims = [1 + g.below(3), 23];
            let x = g.values(dtype, &dims);
            check([&x], |[t]| {
                functions.iter().map(|(ours, theirs)| (ours(t), x.map(dtype, theirs))).collect()
            });
        });
    }
}

#[test]
fn two_operands_broadcast_by_name_and_by_position() {
    let numeric: &[Binary] = &[
        (|a, b| a + b, |a, b| a + b),
        (|a, b| a - b, |a, b| a - b),
        (|a, b| a * b, |a, b| a * b),
        (|a, b| a.maximum(b), nan_max),
        (|a, b| a.minimum(b), nan_min),
        (|a, b| a % (b.abs() + 1), |a, b| a % (b.abs() + 1.0)),
        (|a, b| a.rem_floor(-b.abs() - 1), |a, b| -(-a).rem_euclid(b.abs() + 1.0)),
        (|a, b| a.div_floor(b.abs() + 1), |a, b| (a / (b.abs() + 1.0)).floor()),
        (|a, b| a.lt(b).select(a, 3), |a, b| if a < b { a } else { 3.0 }),
        (|a, b| a.masked_fill(b.gt(0), -1), |a, b| if b > 0.0 { -1.0 } else { a }),
    ];
    let floats: &[Binary] = &[
        (|a, b| a / b, |a, b| a / b),
        (|a, b| a.atan2(b), f64::atan2),
        (|a, b| a.abs().pow(b), |a, b| a.abs().powf(b)),
    ];
    let comparisons: &[Binary] = &[
        (|a, b| a.eq(b), |a, b| f64::from(a == b)),
        (|a, b| a.ne(b), |a, b| f64::from(a != b)),
        (|a, b| a.lt(b) | a.is_nan(), |a, b| f64::from(a < b || a.is_nan())),
        (|a, b| a.le(b) ^ a.gt(b), |a, b| f64::from((a <= b) != (a > b))),
        (|a, b| a.ge(b) & !a.eq(0), |a, b| f64::from(a >= b && a != 0.0)),
    ];
    seeded(16, |g| {
        let a = g.some_values(&[F32, F32, F64, BF16, F16, I8, I32, I64]);
        // The second operand has some of the first's axes: by name in any order, or the last ones by position.
        let (by_name, mut axes): (_, Vec<usize>) = (g.0.bool(), (0..a.dims.len()).collect());
        if by_name {
            g.0.shuffle(&mut axes);
        }
        axes.drain(..g.below(axes.len() + 1));
        let dims: Vec<usize> =
            axes.iter().map(|&axis| if g.below(4) == 0 { 1 } else { a.dims[axis] }).collect();
        let b = g.values(a.dtype, &dims);
        let beside = |index: &[usize]| {
            b.at(&axes
                .iter()
                .zip(&dims)
                .map(|(&axis, size)| index[axis] % size)
                .collect::<Vec<_>>())
        };
        check([&a, &b], |[x, y]| {
            let y =
                if by_name { y.named(axes.iter().map(|&axis| NAMES[axis])) } else { y.unnamed() };
            let arithmetic = numeric
                .iter()
                .chain(floats.iter().filter(|_| a.dtype.is_float()))
                .map(|op| (op, a.dtype));
            let ops = arithmetic.chain(comparisons.iter().map(|op| (op, Bool)));
            ops.map(|((ours, theirs), dtype)| {
                (ours(x, y), Nd::new(dtype, &a.dims, |i| theirs(a.at(i), beside(i))))
            })
            .collect()
        });
    });
}

#[test]
fn integers_of_every_width_wrap_and_shift() {
    for dtype in [I4, I8, I16, I32, I64, U4, U8, U16, U32, U64] {
        let (bits, range) = (dtype.bits() as u32, dtype.integer_range().unwrap());
        let wrap =
            |value: i128| ((value - range.start()).rem_euclid(1 << bits) + range.start()) as f64;
        let unsigned = move |value: i128| value.rem_euclid(1 << bits);
        seeded(1, |g| {
            let (a, b) =
                (g.finite(dtype, &[40]), g.finite(U8, &[40]).map(dtype, |value| value % 3.0 + 1.0));
            let both = |f: &dyn Fn(i128, i128) -> i128| {
                Nd::new(dtype, &[40], |i| wrap(f(a.at(i) as i128, b.at(i) as i128)))
            };
            check([&a, &b], |[x, y]| {
                vec![
                    (x * x * x * x + y, both(&|a, b| a.pow(4) + b)),
                    (y - x, both(&|a, b| b - a)),
                    (x / y, both(&|a, b| a / b)),
                    (x % y, both(&|a, b| a % b)),
                    (x.pow(y), both(&|a, b| a.pow(b as u32))),
                    ((x & y) | (x ^ 5), both(&|a, b| (a & b) | (a ^ 5))),
                    (!x & 7, both(&|a, _| !a & 7)),
                    (x << y, both(&|a, b| a << b)),
                    (x >> y, both(&|a, b| a >> b)),
                    (x.shr_logical(y), both(&|a, b| unsigned(a) >> b)),
                    (x.count_ones(), both(&|a, _| unsigned(a).count_ones().into())),
                    (
                        x.leading_zeros(),
                        both(&|a, _| (unsigned(a).leading_zeros() + bits - 128).into()),
                    ),
                    (x.abs() + x.sign(), both(&|a, _| a.abs() + a.signum())),
                ]
            });
        });
    }
}

#[test]
fn every_dtype_converts_to_every_other() {
    for &from in DType::ALL {
        seeded(1, |g| {
            let x = g.finite(from, &[30]).map(from, f64::abs);
            let cast = |to: DType| {
                x.map(to, |value| {
                    if to == Bool {
                        f64::from(value != 0.0)
                    } else if to.is_integer() {
                        value.trunc()
                    } else {
                        value
                    }
                })
            };
            check([&x], |[t]| DType::ALL.iter().map(|&to| (t.convert(to), cast(to))).collect());
        });
    }
    let edges =
        Nd { dtype: F32, dims: vec![5], data: vec![f64::NAN, 300.0, -300.0, -1.5, f64::INFINITY] };
    check([&edges], |[t]| {
        vec![
            (t.convert(I8), edges.map(I8, |value| f64::from(value as i8))),
            (t.convert(U8), edges.map(U8, |value| f64::from(value as u8))),
            (t.convert(Bool), edges.map(Bool, |_| 1.0)),
            (t.bitcast(U32), edges.map(U32, |value| f64::from((value as f32).to_bits()))),
            (t.bitcast(U8).bitcast(F32), edges.clone()),
            (t.bitcast(U4).bitcast(F32), edges.clone()),
        ]
    });
}

#[test]
fn narrow_floats_and_complex_numbers_do_arithmetic() {
    for dtype in [F8E4M3FN, F8E5M2] {
        seeded(1, |g| {
            let (a, b) = (g.values(dtype, &[30]), g.finite(dtype, &[30]));
            let both = |f: fn(f64, f64) -> f64| Nd::new(dtype, &[30], |i| f(a.at(i), b.at(i)));
            check([&a, &b], |[x, y]| {
                vec![
                    (x * y, both(|a, b| a * b)),
                    (x.maximum(y), both(nan_max)),
                    (y.max(0), b.reduce(dtype, 0, |v| v.into_iter().fold(-9.0, nan_max))),
                ]
            });
        });
    }
    for dtype in [F32, F64] {
        seeded(1, |g| {
            let (re, im) = (g.finite(dtype, &[20]), g.finite(dtype, &[20]));
            let part = |f: fn(zmlc::ops::Complex<f64>) -> f64| {
                Nd::new(dtype, &[20], |i| f(zmlc::ops::Complex::new(re.at(i), im.at(i))))
            };
            check([&re, &im], |[re, im]| {
                let z = Tensor::complex(re, im);
                let w = z.exp() / (z.conj() + 9) * z;
                vec![
                    (z.abs(), part(|z| z.norm())),
                    (w.real(), part(|z| (z.exp() / (z.conj() + 9.0) * z).re)),
                    (w.imag(), part(|z| (z.exp() / (z.conj() + 9.0) * z).im)),
                ]
            });
        });
    }
}

#[test]
fn random_draws_have_their_distributions_and_follow_the_seed() {
    let draw = |seed: Tensor| {
        let (mut rng, many) = (zmlc::ops::Rng::new(seed), |dtype| shape![100_000; dtype]);
        let (uniform, again, normal) =
            (rng.uniform(many(F32)), rng.uniform(many(F32)), rng.normal(many(F32)));
        let die = rng.integers(many(I8), -2..4).convert(F32);
        let class =
            rng.categorical(Tensor::new([1f32, 3.0]).log().expand(0, 100_000), 1).convert(F32);
        let coin = rng.bernoulli(Tensor::full(many(BF16), 0.25)).convert(F32);
        let narrow = rng.uniform(many(BF16)).lt(1).all(0).convert(F32);
        let moments = [
            uniform.mean(0),
            (uniform * again).mean(0),
            normal.mean(0),
            normal.std(0, 0),
            normal.gt(1).convert(F32).mean(0),
        ];
        Tensor::stack(
            moments.into_iter().chain([
                die.min(0),
                die.max(0),
                die.mean(0),
                class.mean(0),
                coin.mean(0),
                narrow,
            ]),
            0,
            "_",
        )
    };
    let draw = compiled(&trace_fn(draw, shape![; u32]).unwrap()).unwrap();
    let [first, same, other] =
        [1u32, 1, 2].map(|seed| draw.call(seed).unwrap().to_vec::<f32>().unwrap());
    assert!(first == same && first != other);
    for (got, expected) in
        first.into_iter().zip([0.5, 0.25, 0.0, 1.0, 0.1587, -2.0, 3.0, 0.5, 0.75, 0.25, 1.0])
    {
        assert!((got - expected).abs() < 0.015, "{got} is not {expected}");
    }
}
