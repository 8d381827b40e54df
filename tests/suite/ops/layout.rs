use zmlc::{
    ops::{PadMode, Span},
    prelude::{DType::*, *},
};

use super::*;

const DTYPES: &[DType] = &[F32, F32, BF16, I32, U8, I4, Bool];

#[test]
fn axes_are_reordered_merged_and_split() {
    seeded(16, |g| {
        let (dtype, dims) = (g.pick(DTYPES), g.dims(3));
        let (x, mut order) = (g.values(dtype, &dims), [0, 1, 2]);
        g.0.shuffle(&mut order);
        let (spelled, [p, q, r]) = (order.map(|axis| g.spell(axis, 3)), order);
        let source = |at: [usize; 3]| {
            x.at(&[0, 1, 2].map(|axis| at[order.iter().position(|&from| from == axis).unwrap()]))
        };
        let transposed =
            Nd::new(dtype, &order.map(|axis| dims[axis]), |i| source([i[0], i[1], i[2]]));
        let merged = match p.min(q) < r {
            true => Nd::new(dtype, &[dims[p] * dims[q], dims[r]], |i| {
                source([i[0] / dims[q], i[0] % dims[q], i[1]])
            }),
            false => Nd::new(dtype, &[dims[r], dims[p] * dims[q]], |i| {
                source([i[1] / dims[q], i[1] % dims[q], i[0]])
            }),
        };
        let at = g.below(4);
        check([&x], |[t]| {
            let joined = t.merge([spelled[0], spelled[1]], "m");
            vec![
                (t.transpose(spelled), transposed.clone()),
                (joined, merged),
                (
                    joined
                        .split_axis("m", [("p", dims[p]), ("q", dims[q])])
                        .transpose(["p", "q", NAMES[r]]),
                    transposed,
                ),
                (
                    t.expand(at as isize - 4, 2),
                    Nd::new(dtype, &inserted(&dims, at, 2), |i| x.at(&without(i, at))),
                ),
                (
                    t.unsqueeze(at as isize).squeeze(at).flatten(),
                    Nd { dims: vec![x.data.len()], ..x.clone() },
                ),
                (
                    t.move_axis(spelled[0], 0),
                    Nd::new(dtype, &inserted(&without(&dims, p), 0, dims[p]), |i| {
                        x.at(&inserted(&i[1..], p, i[0]))
                    }),
                ),
            ]
        });
    });
}

#[test]
fn parts_are_cut_joined_and_repeated() {
    seeded(24, |g| {
        let x = g.some_values(DTYPES);
        let ((axis, spelled), dtype) = (g.axis(x.dims.len()), x.dtype);
        let size = x.dims[axis];
        let (to, step, shift) = (g.below(size + 1), 1 + g.below(3), g.below(15) as isize - 7);
        let (from, other) = (g.below(to + 1), g.below(3));
        let y = g.values(dtype, &with(&x.dims, axis, other));
        let lines = |len, f: &dyn Fn(Vec<f64>) -> Vec<f64>| x.relined(dtype, axis, len, f);
        let start =
            if from < size && g.0.bool() { from as isize - size as isize } else { from as isize };
        check([&x, &y], |[t, u]| {
            let backwards = u.transpose((0..u.rank()).rev().collect::<Vec<_>>());
            let joined = |i: &[usize]| {
                if i[axis] < size { x.at(i) } else { y.at(&with(i, axis, i[axis] - size)) }
            };
            vec![
                (
                    t.slice(spelled, Span::stepped(start..to as isize, step)),
                    lines((to - from).div_ceil(step), &|v| {
                        v[from..to].iter().copied().step_by(step).collect()
                    }),
                ),
                (
                    t.split(spelled, [from, size - from])[1],
                    lines(size - from, &|v| v[from..].to_vec()),
                ),
                (
                    Tensor::concat([t, backwards], spelled),
                    Nd::new(dtype, &with(&x.dims, axis, size + other), joined),
                ),
                (
                    Tensor::stack([t, t.reverse(spelled)], 0, "s"),
                    Nd::new(dtype, &inserted(&x.dims, 0, 2), |i| {
                        x.at(&with(&i[1..], axis, [i[axis + 1], size - 1 - i[axis + 1]][i[0]]))
                    }),
                ),
                (t.repeat(spelled, other), lines(size * other, &|v| v.repeat(other))),
                (
                    t.repeat_interleave(spelled, 2).chunk::<2>(spelled)[1],
                    lines(size, &|v| v.iter().flat_map(|&v| [v, v]).skip(size).collect()),
                ),
                (
                    t.roll(spelled, shift),
                    Nd::new(dtype, &x.dims, |i| {
                        x.at(&with(
                            i,
                            axis,
                            (i[axis] as isize - shift).rem_euclid(size as isize) as usize,
                        ))
                    }),
                ),
            ]
        });
    });
}

#[test]
fn padding() {
    seeded(20, |g| {
        let x = g.some_values(DTYPES);
        let ((axis, spelled), dtype) = (g.axis(x.dims.len()), x.dtype);
        let (size, before, after) = (x.dims[axis], g.below(4), g.below(7));
        let cut = g.below(size + 1);
        let lines = |len, f: &dyn Fn(Vec<f64>) -> Vec<f64>| x.relined(dtype, axis, len, f);
        check([&x], |[t]| {
            let mut results = vec![
                (
                    t.pad(spelled, before as isize, -(cut as isize), 1),
                    lines(before + size - cut, &|v| [vec![1.0; before], v].concat()),
                ),
                (
                    t.pad_between(spelled, 1, 1),
                    lines((2 * size).saturating_sub(1), &|v| {
                        v.iter().flat_map(|&v| [v, 1.0]).collect()
                    }),
                ),
            ];
            for mode in
                [PadMode::Edge, PadMode::Wrap, PadMode::Reflect].into_iter().filter(|_| size > 0)
            {
                let last = size as isize - 1;
                let source = |mut at: isize| {
                    while !(0..=last).contains(&at) {
                        at = match mode {
                            PadMode::Wrap => at - at.signum() * (last + 1),
                            PadMode::Reflect if last > 0 => {
                                if at < 0 {
                                    -at
                                } else {
                                    2 * last - at
                                }
                            }
                            _ => at.clamp(0, last),
                        };
                    }
                    at as usize
                };
                let len = before + size + after;
                results.push((
                    t.pad_with(spelled, before, after, mode),
                    lines(len, &|v| {
                        (0..len).map(|i| v[source(i as isize - before as isize)]).collect()
                    }),
                ));
            }
            results
        });
    });
}

#[test]
fn dynamic_starts_are_moved_to_where_they_fit() {
    seeded(20, |g| {
        let x = g.some_values(DTYPES);
        let (axis, spelled) = g.axis(x.dims.len());
        let (len, start_dtype) = (g.below(x.dims[axis] + 1), g.pick(&[I32, U8, I64]));
        let (start, update) =
            (g.finite(start_dtype, &[]), g.values(x.dtype, &with(&x.dims, axis, len)));
        let from = (start.data[0].max(0.0) as usize).min(x.dims[axis] - len);
        let updated = |i: &[usize]| {
            if (from..from + len).contains(&i[axis]) {
                update.at(&with(i, axis, i[axis] - from))
            } else {
                x.at(i)
            }
        };
        check([&x, &start, &update], |[t, start, new]| {
            vec![
                (
                    t.dynamic_slice(spelled, start, len),
                    x.relined(x.dtype, axis, len, |v| v[from..].to_vec()),
                ),
                (t.dynamic_update(new, [(spelled, start)]), Nd::new(x.dtype, &x.dims, updated)),
            ]
        });
    });
}

#[test]
fn masks_and_ranges() {
    seeded(12, |g| {
        let (dims, offset) = (g.dims(3), g.below(5) as isize - 2);
        let (x, lengths) = (g.values(F32, &dims), g.finite(I8, &dims[..1]));
        let keep = |test: fn(&isize, &isize) -> bool| {
            Nd::new(F32, &dims, |i| {
                if test(&(i[0] as isize - i[2] as isize), &offset) { x.at(i) } else { 0.0 }
            })
        };
        check([&x, &lengths], |[t, n]| {
            vec![
                (t.tril((-1, "a"), offset), keep(isize::le)),
                (t.triu(("c", 0), offset), keep(isize::ge)),
                (Tensor::iota(t.shape().clone(), "b"), Nd::new(F32, &dims, |i| i[1] as f64)),
                (
                    Tensor::causal_mask(dims[0], dims[1]),
                    Nd::new(Bool, &dims[..2], |i| f64::from(i[1] + dims[0] <= i[0] + dims[1])),
                ),
                (
                    n.length_mask(dims[1]),
                    Nd::new(Bool, &dims[..2], |i| f64::from((i[1] as f64) < lengths.at(&i[..1]))),
                ),
                (
                    n.one_hot(200, F16),
                    Nd::new(F16, &[dims[0], 200], |i| {
                        f64::from(i[1] as f64 == lengths.at(&i[..1]))
                    }),
                ),
            ]
        });
    });
}
