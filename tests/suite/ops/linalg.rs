use zmlc::{
    ops::{Complex, Dot, Precision, Triangle},
    prelude::{DType::*, *},
};

use super::*;

#[test]
fn products() {
    seeded(24, |g| {
        let ([batch, rows, inner, cols], dtype) =
            (g.dims(4).try_into().unwrap(), g.pick(&[F32, F32, F64, BF16, I32]));
        let (a, b) =
            (g.values(dtype, &[batch, rows, inner]), g.values(dtype, &[batch, inner, cols]));
        let expected = Nd::new(dtype, &[batch, rows, cols], |i| {
            (0..inner).map(|k| a.at(&[i[0], i[1], k]) * b.at(&[i[0], k, i[2]])).sum()
        });
        let wide = if dtype.is_float() { F64 } else { I64 };
        check([&a, &b], |[x, y]| {
            let by_position = Dot::new()
                .batch(0, -3)
                .contract(-1, 1)
                .precision(Precision::Highest)
                .accumulate(wide);
            vec![
                (x.dot(y.named(["a", "c", "d"]).transpose(["c", "d", "a"]), "c"), expected.clone()),
                (x.matmul(y), expected.clone()),
                (
                    x.unnamed().dot_general(y.unnamed(), by_position),
                    expected.map(wide, |value| value),
                ),
            ]
        });
    });
}

#[test]
fn einsum_agrees_with_summing_over_every_letter() {
    seeded(40, |g| {
        let sizes = g.dims(4).into_iter().map(|size| size.min(4)).collect::<Vec<_>>();
        let terms = [(); 3].map(|()| (0..g.below(4)).map(|_| g.below(4)).collect::<Vec<_>>());
        let mut output: Vec<usize> =
            (0..4).filter(|letter| terms.concat().contains(letter) && g.0.bool()).collect();
        g.0.shuffle(&mut output);
        let select = |letters: &[usize], from: &[usize]| {
            letters.iter().map(|&letter| from[letter]).collect::<Vec<_>>()
        };
        let operands = terms.each_ref().map(|term| g.finite(F32, &select(term, &sizes)));

        let mut expected = Nd::new(F32, &select(&output, &sizes), |_| 0.0);
        let used: Vec<usize> = (0..4)
            .map(|letter| if terms.concat().contains(&letter) { sizes[letter] } else { 1 })
            .collect();
        for all in indices(&used) {
            let at = expected.offset(&select(&output, &all));
            expected.data[at] += terms
                .iter()
                .zip(&operands)
                .map(|(term, operand)| operand.at(&select(term, &all)))
                .product::<f64>();
        }
        let spell = |letters: &Vec<usize>| {
            letters.iter().map(|&letter| ['i', 'j', 'K', 'l'][letter]).collect::<String>()
        };
        let equation = format!("{} -> {}", terms.each_ref().map(spell).join(", "), spell(&output));
        check(operands.each_ref(), |tensors| vec![(einsum(&equation, tensors), expected)]);
    });
    seeded(2, |g| {
        let (a, b) = (g.finite(F32, &[2, 1, 3, 4]), g.finite(F32, &[5, 4, 2]));
        let expected = Nd::new(F32, &[2, 5, 3, 2], |i| {
            (0..4).map(|k| a.at(&[i[0], 0, i[2], k]) * b.at(&[i[1], k, i[3]])).sum()
        });
        check([&a, &b], |[x, y]| {
            vec![
                (einsum("...ij,...jk", [x, y]), expected.clone()),
                (x.unnamed().matmul(y.unnamed()), expected),
            ]
        });
    });
}

#[test]
fn factorizations_and_solves() {
    seeded(12, |g| {
        let ([batch, n, cols], dtype) = (g.dims(3).try_into().unwrap(), g.pick(&[F32, F64]));
        let (noise, x) = (g.finite(dtype, &[batch, n, n]), g.finite(dtype, &[batch, n, cols]));
        let l = Nd::new(dtype, &noise.dims, |i| {
            if i[1] == i[2] {
                8.0 + noise.at(i)
            } else {
                f64::from(i[1] > i[2]) * noise.at(i) / 4.0
            }
        });
        let product = |dims: &[usize], term: &dyn Fn(&[usize], usize) -> f64| {
            Nd::new(dtype, dims, |i| (0..n).map(|k| term(i, k)).sum())
        };
        let square = product(&l.dims, &|i, k| l.at(&[i[0], i[1], k]) * l.at(&[i[0], i[2], k]));
        let lx = product(&x.dims, &|i, k| l.at(&[i[0], i[1], k]) * x.at(&[i[0], k, i[2]]));
        check([&square, &l, &lx], |[square, lower, lx]| {
            let upper = lower.swap_axes(1, 2);
            vec![
                (square.move_axis("a", -1).cholesky(("b", "c")).move_axis("a", 0), l.clone()),
                (lower.triangular_solve(lx, &Triangle::lower()), x.clone()),
                (upper.triangular_solve(lx, &Triangle::upper().transposed()), x.clone()),
                (
                    upper.triangular_solve(
                        lx,
                        &Triangle::upper().right().axes([-2, -1], ["c", "b"]),
                    ),
                    x.clone(),
                ),
            ]
        });
    });
}

#[test]
fn fourier_transforms() {
    seeded(12, |g| {
        let (dims, count) = (g.nonempty_dims(3), 1 + g.below(2));
        let (x, mut axes) = (g.finite(F64, &dims), vec![0, 1, 2]);
        g.0.shuffle(&mut axes);
        axes.truncate(count);
        let (last, spelled) =
            (axes[count - 1], axes.iter().map(|&axis| g.spell(axis, 3)).collect::<Vec<_>>());
        let transform = |k: &[usize]| -> Complex<f64> {
            let turns = |n: &[usize]| {
                axes.iter().map(|&axis| (n[axis] * k[axis]) as f64 / dims[axis] as f64).sum::<f64>()
            };
            let lines = indices(&dims)
                .into_iter()
                .filter(|n| (0..3).all(|axis| axes.contains(&axis) || n[axis] == k[axis]));
            lines.map(|n| Complex::from_polar(x.at(&n), -std::f64::consts::TAU * turns(&n))).sum()
        };
        check([&x], |[t]| {
            let (full, half) = (t.fft(&spelled[..]), t.rfft(&spelled[..]));
            vec![
                (full.real(), Nd::new(F64, &dims, |k| transform(k).re)),
                (full.imag(), Nd::new(F64, &dims, |k| transform(k).im)),
                (
                    half.imag(),
                    Nd::new(F64, &with(&dims, last, dims[last] / 2 + 1), |k| transform(k).im),
                ),
                (
                    t.stft(last, Tensor::ones(Shape::new(F64, [dims[last]])), 3)
                        .squeeze(last)
                        .imag(),
                    Nd::new(F64, &with(&dims, last, dims[last] / 2 + 1), |k| {
                        let term = |n: usize| {
                            x.at(&with(k, last, n))
                                * (-std::f64::consts::TAU * (k[last] * n) as f64
                                    / dims[last] as f64)
                                    .sin()
                        };
                        (0..dims[last]).map(term).sum()
                    }),
                ),
                (full.ifft(&spelled[..]).real(), x.clone()),
                (half.irfft(&spelled[..], dims[last]), x.clone()),
            ]
        });
    });
}
