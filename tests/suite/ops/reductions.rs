use zmlc::DType::*;

use super::*;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn variance(values: &[f64], correction: usize) -> f64 {
    values.iter().map(|value| (value - mean(values)).powi(2)).sum::<f64>()
        / values.len().saturating_sub(correction) as f64
}

/// The first position that no other beats, where NaN beats every number.
fn best(values: Vec<f64>, sign: f64) -> f64 {
    (0..values.len()).rev().max_by(|&i, &j| order(sign * values[i], sign * values[j])).unwrap()
        as f64
}

#[test]
fn plain_reductions() {
    seeded(30, |g| {
        let x = g.some_values(&[F32, F32, F64, BF16, F16, I32, U64]);
        let ((axis, spelled), dtype) = (g.axis(x.dims.len()), x.dtype);
        let (least, most) =
            dtype.integer_range().map_or((f64::NEG_INFINITY, f64::INFINITY), |range| {
                (*range.start() as f64, *range.end() as f64)
            });
        check([&x], |[t]| {
            let mut results = vec![
                (t.sum(spelled), x.reduce(dtype, axis, |v| v.iter().sum())),
                (t.sum(..), Nd::new(dtype, &[], |_| x.data.iter().sum())),
                (t.sum([0; 0]), x.clone()),
                (
                    t.minimum(2).maximum(1).product(spelled),
                    x.reduce(dtype, axis, |v| v.iter().map(|v| v.clamp(1.0, 2.0)).product()),
                ),
                (t.max(spelled), x.reduce(dtype, axis, |v| v.into_iter().fold(least, nan_max))),
                (t.min(spelled), x.reduce(dtype, axis, |v| v.into_iter().fold(most, nan_min))),
                (
                    t.gt(0).all(spelled),
                    x.reduce(Bool, axis, |v| f64::from(v.iter().all(|&v| v > 0.0))),
                ),
                (
                    t.gt(2).any(spelled),
                    x.reduce(Bool, axis, |v| f64::from(v.iter().any(|&v| v > 2.0))),
                ),
            ];
            if x.dims[axis] > 0 {
                results.push((t.argmax(spelled), x.reduce(I32, axis, |v| best(v, 1.0))));
                results.push((t.argmin(spelled), x.reduce(I32, axis, |v| best(v, -1.0))));
            }
            results
        });
    });
}

#[test]
fn nan_wins_a_long_maximum_wherever_it_stands() {
    seeded(6, |g| {
        let mut x = g.finite(F32, &[3, 5000]);
        x.data[g.below(5000)] = f64::NAN;
        x.data[5000 + g.below(5000)] = -f64::NAN;
        check([&x], |[t]| {
            vec![
                (t.max(1), x.reduce(F32, 1, |v| v.into_iter().fold(-9.0, nan_max))),
                (t.min(0), x.reduce(F32, 0, |v| v.into_iter().fold(9.0, nan_min))),
                (t.argmax(1), x.reduce(I32, 1, |v| best(v, 1.0))),
                (t.relu(), x.map(F32, |v| nan_max(v, 0.0))),
            ]
        });
    });
}

#[test]
fn statistics() {
    seeded(24, |g| {
        let x = g.some_values(&[F32, F32, F64, BF16]);
        let ((axis, spelled), dtype) = (g.axis(x.dims.len()), x.dtype);
        let total = |v: &[f64]| v.iter().map(|v| v.exp()).sum::<f64>();
        let each = |f: &dyn Fn(f64, &[f64]) -> f64| {
            Nd::new(dtype, &x.dims, |i| f(x.at(i), &x.line(i, axis)))
        };
        let length = |v: &[f64]| v.iter().map(|v| v * v).sum::<f64>().sqrt();
        check([&x], |[t]| {
            vec![
                (t.mean(spelled), x.reduce(dtype, axis, |v| mean(&v))),
                (t.variance(spelled, 1), x.reduce(dtype, axis, |v| variance(&v, 1))),
                (t.std(spelled, 0), x.reduce(dtype, axis, |v| variance(&v, 0).sqrt())),
                (t.norm(spelled), x.reduce(dtype, axis, |v| length(&v))),
                (t.logsumexp(spelled), x.reduce(dtype, axis, |v| total(&v).ln())),
                (t.softmax(spelled), each(&|x, line| x.exp() / total(line))),
                (t.log_softmax(spelled), each(&|x, line| x - total(line).ln())),
                (t.normalize(spelled, 0.125), each(&|x, line| x / nan_max(length(line), 0.125))),
                (
                    t.standardize(spelled, 0.5),
                    each(&|x, line| (x - mean(line)) / (variance(line, 0) + 0.5).sqrt()),
                ),
            ]
        });
    });
}

#[test]
fn narrow_floats_are_summed_in_f32() {
    let ones = Nd::new(BF16, &[4096], |_| 1.0);
    check([&ones], |[t]| {
        vec![
            (t.sum(0), Nd::new(BF16, &[], |_| 4096.0)),
            (t.cumsum(0), Nd::new(BF16, &[4096], |i| i[0] as f64 + 1.0)),
        ]
    });
}

#[test]
fn running_totals() {
    seeded(16, |g| {
        let mut x = g.some_values(&[F32, F64, I64]);
        let (axis, spelled) = g.axis(x.dims.len());
        if g.below(4) == 0 {
            x = g.values(x.dtype, &with(&x.dims, axis, 40));
        }
        let running = |x: &Nd, f: fn(f64, f64) -> f64| {
            Nd::new(x.dtype, &x.dims, |i| {
                x.line(i, axis).into_iter().take(i[axis] + 1).reduce(f).unwrap()
            })
        };
        check([&x], |[t]| {
            vec![
                (t.cumsum(spelled), running(&x, |a, b| a + b)),
                (
                    t.clamp(1, 2).cumprod(spelled),
                    running(&x.map(x.dtype, |v| v.clamp(1.0, 2.0)), |a, b| a * b),
                ),
                (t.cummax(spelled), running(&x, nan_max)),
                (t.cummin(spelled), running(&x, nan_min)),
            ]
        });
    });
}

#[test]
fn sorting_is_stable_and_puts_nan_at_the_top() {
    seeded(30, |g| {
        let mut x = g.some_values(&[F32, F32, F32, BF16, I32, U8, I4, Bool]);
        x.data.iter_mut().filter(|value| **value == -0.5).for_each(|value| *value = -0.0);
        let ((axis, spelled), dtype) = (g.axis(x.dims.len()), x.dtype);
        let (len, k) = (x.dims[axis], g.below(x.dims[axis] + 1));
        let ranks = |v: &[f64], descending: bool| {
            let mut ranks: Vec<usize> = (0..v.len()).collect();
            ranks.sort_by(|&i, &j| if descending { order(v[j], v[i]) } else { order(v[i], v[j]) });
            ranks
        };
        let values = |len, descending| {
            x.relined(dtype, axis, len, |v| {
                ranks(&v, descending).into_iter().map(|i| v[i]).collect()
            })
        };
        let positions = |len, descending| {
            x.relined(I32, axis, len, |v| {
                ranks(&v, descending).into_iter().map(|i| i as f64).collect()
            })
        };
        check([&x], |[t]| {
            let (top, at) = t.top_k(spelled, k);
            vec![
                (t.sort(spelled), values(len, false)),
                (t.sort_descending(spelled), values(len, true)),
                (t.argsort(spelled), positions(len, false)),
                (t.argsort_descending(spelled), positions(len, true)),
                (top, values(k, true)),
                (at, positions(k, true)),
                (t.take_along(spelled, at), values(k, true)),
            ]
        });
    });
}
