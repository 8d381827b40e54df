use zmlc::{
    nn::{Attention, KvCache, Rope, RopeLayout, RopeScaling},
    prelude::{DType::*, *},
};

use super::*;

#[test]
fn linear_embedding_and_norms() {
    seeded(12, |g| {
        let (dims, (axis, spelled), outputs) = (g.dims(3), g.axis(3), 1 + g.below(4));
        let size = dims[axis];
        let (x, weight, bias) =
            (g.values(F32, &dims), g.finite(BF16, &[outputs, size]), g.finite(BF16, &[outputs]));
        let (scale, shift, ids) = (
            g.finite(F32, &[size]),
            g.finite(F32, &[size]),
            g.finite(U8, &[2, 3]).map(I64, |id| id % outputs as f64),
        );
        let each = |f: &dyn Fn(f64, Vec<f64>, f64, f64) -> f64| {
            Nd::new(F32, &dims, |i| {
                f(x.at(i), x.line(i, axis), scale.data[i[axis]], shift.data[i[axis]])
            })
        };
        let mean = |values: Vec<f64>| values.iter().sum::<f64>() / size as f64;
        let projected = |v: Vec<f64>| {
            (0..outputs)
                .map(|o| bias.data[o] + (0..size).map(|k| v[k] * weight.at(&[o, k])).sum::<f64>())
                .collect()
        };
        check([&x, &weight, &bias, &scale, &shift, &ids], |[t, w, b, gamma, beta, tokens]| {
            let layer_norm = |x: f64, line: Vec<f64>, gamma: f64, beta: f64| {
                let centre = mean(line.clone());
                (x - centre)
                    / (mean(line.iter().map(|v| (v - centre).powi(2)).collect()) + 0.25).sqrt()
                    * gamma
                    + beta
            };
            vec![
                (
                    nn::Linear::new(w, Some(b)).forward_along(t, spelled),
                    x.relined(F32, axis, outputs, projected),
                ),
                (
                    nn::Embedding::new(w).forward(tokens),
                    Nd::new(BF16, &[2, 3, size], |i| weight.at(&[ids.at(&i[..2]) as usize, i[2]])),
                ),
                (
                    nn::LayerNorm::new(gamma, Some(beta)).with_eps(0.25).forward_along(t, spelled),
                    each(&layer_norm),
                ),
                (
                    nn::RmsNorm::new(gamma).with_eps(0.25).forward_along(t, spelled),
                    each(&|x, line, gamma, _| {
                        x * gamma / (mean(line.iter().map(|v| v * v).collect()) + 0.25).sqrt()
                    }),
                ),
                (
                    nn::BatchNorm::new(beta, gamma.abs(), Some(gamma), Some(beta))
                        .with_eps(0.25)
                        .forward(t, spelled),
                    each(&|x, _, gamma, beta| {
                        (x - beta) / (gamma.abs() + 0.25).sqrt() * gamma + beta
                    }),
                ),
            ]
        });
    });
}

#[test]
fn rope_in_both_layouts_and_every_scaling() {
    seeded(12, |g| {
        let (len, heads, pairs, still) =
            (g.below(4), 1 + g.below(2), 1 + g.below(6), g.pick(&[0, 0, 3]));
        let (x, positions) = (
            g.finite(F64, &[len, heads, 2 * pairs + still]),
            g.finite(U8, &[len]).map(I32, |at| at * 37.0),
        );
        let llama3 = RopeScaling::Llama3 {
            factor: 8.0,
            low_freq_factor: 1.0,
            high_freq_factor: 4.0,
            original_context: 64,
        };
        let (layout, scaling) = (
            g.pick(&[RopeLayout::Halves, RopeLayout::Interleaved]),
            [RopeScaling::None, RopeScaling::Linear(4.0), llama3][g.below(3)].clone(),
        );
        let frequency = |pair: usize| {
            let plain = 500f64.powf(-2.0 * pair as f64 / (2 * pairs) as f64);
            match (&scaling, std::f64::consts::TAU / plain) {
                (RopeScaling::Linear(_), _) => plain / 4.0,
                (RopeScaling::None, _) | (_, ..16.0) => plain,
                (_, 64.0..) => plain / 8.0,
                (_, wavelength) => {
                    plain / 8.0 + (plain - plain / 8.0) * (64.0 / wavelength - 1.0) / 3.0
                }
            }
        };
        let expected = Nd::new(F64, &x.dims, |i| {
            let (pair, first, partner) = match (layout, i[2]) {
                (_, feature) if feature >= 2 * pairs => return x.at(i),
                (RopeLayout::Halves, feature) => {
                    (feature % pairs, feature < pairs, (feature + pairs) % (2 * pairs))
                }
                (_, feature) => (feature / 2, feature % 2 == 0, feature ^ 1),
            };
            let (sin, cos) = (positions.data[i[0]] * frequency(pair)).sin_cos();
            x.at(i) * cos + x.at(&with(i, 2, partner)) * if first { -sin } else { sin }
        });
        let rope = Rope::new(500.0).layout(layout).scaling(scaling.clone()).partial(2 * pairs);
        check([&x, &positions], |[t, at]| vec![(rope.apply(t, at), expected)]);
    });
}

#[test]
fn attention_with_masks_and_grouped_heads() {
    seeded(20, |g| {
        let (batch, shared, group, len, span) =
            (g.below(3), 1 + g.below(2), 1 + g.below(3), g.below(4), g.below(6));
        let (width, features, window, dtype) =
            (1 + g.below(4), 1 + g.below(3), 1 + g.below(3), g.pick(&[F32, F32, F64]));
        let q = g.finite(dtype, &[batch, len, shared * group, width]);
        let (k, v) = (
            g.finite(dtype, &[batch, span, shared, width]),
            g.finite(dtype, &[batch, span, shared, features]),
        );
        let (padding, bias, start) =
            (g.finite(Bool, &[batch, span]), g.finite(F32, &[len, span]), g.finite(U8, &[batch]));
        // `adjust` gets a batch, a query and a key, and gives what to add to their score.
        let attend = |scale: f64, adjust: &dyn Fn(usize, usize, usize) -> f64| {
            Nd::new(dtype, &[batch, len, shared * group, features], |i| {
                let (b, query, head) = (i[0], i[1], i[2]);
                let score = |key| {
                    scale
                        * (0..width)
                            .map(|d| q.at(&[b, query, head, d]) * k.at(&[b, key, head / group, d]))
                            .sum::<f64>()
                };
                let weights: Vec<f64> =
                    (0..span).map(|key| (score(key) + adjust(b, query, key)).exp()).collect();
                let total: f64 = weights.iter().sum();
                if total == 0.0 {
                    0.0
                } else {
                    (0..span)
                        .map(|key| weights[key] / total * v.at(&[b, key, head / group, i[3]]))
                        .sum()
                }
            })
        };
        let (usual, only) =
            (
                (width as f64).powf(-0.5),
                |visible: bool| if visible { 0.0 } else { f64::NEG_INFINITY },
            );
        check([&q, &k, &v, &padding, &bias, &start], |[q, k, v, mask, added, first]| {
            let [q, k, v] = [q, k, v].map(|tensor| tensor.named(["b", "s", "h", "hd"]));
            let [pq, pk, pv] = [q, k, v].map(|tensor| tensor.swap_axes("s", "h").unnamed());
            let masked =
                Attention::new().scale(0.5).mask(mask.named(["b", "k"])).mask(added.unnamed());
            let windowed =
                Attention::new().axes(1, -2).sliding_window(window).start(first.named(["b"]));
            vec![
                (
                    Attention::new().forward(pq, pk, pv).swap_axes(1, 2),
                    attend(usual, &|_, _, _| 0.0),
                ),
                (
                    Attention::new().causal().forward(q, k, v),
                    attend(usual, &|_, query, key| only(key + len <= query + span)),
                ),
                (
                    masked.forward(q, k, v),
                    attend(0.5, &|b, query, key| {
                        only(padding.at(&[b, key]) > 0.0) + bias.at(&[query, key])
                    }),
                ),
                (
                    windowed.forward(q, k, v),
                    attend(usual, &|b, query, key| {
                        only(
                            (0.0..window as f64)
                                .contains(&(start.data[b] + query as f64 - key as f64)),
                        )
                    }),
                ),
            ]
        });
    });
}

#[test]
fn decoding_through_a_donated_cache_equals_causal_attention_and_never_copies_it() {
    const CONTEXT: usize = 1 << 14;
    for dtype in [F32, F16, BF16, F8E4M3FN] {
        let step = |(x, position, cache): (Tensor, Tensor, KvCache)| {
            let cache = cache.update("s", position, x, -x);
            let [keys, values] =
                [cache.keys(), cache.values()].map(|all| all.slice("s", ..8).convert(F32));
            (Attention::new().causal().start(position).forward(x, keys, values), cache)
        };
        let cache = KvCache::placeholder(shape![h = 2, s = CONTEXT, hd = 4; dtype]);
        let step =
            trace_fn(step, (shape![s = 1, h = 2, hd = 4; f32], shape![; i32], donated(cache)))
                .and_then(|program| compiled(&program))
                .unwrap();
        let needs = step.memory_needs().unwrap();
        assert!(
            needs.temporaries < CONTEXT as u64
                && needs.aliased == (16 * CONTEXT * dtype.size()) as u64,
            "{dtype}: {needs:?}"
        );

        let (x, mut cache, mut decoded) = (
            Gen(fastrand::Rng::with_seed(1)).finite(F32, &[5, 2, 4]),
            step.zeros("arg2").unwrap(),
            Vec::new(),
        );
        for (position, token) in x.data.chunks(8).enumerate() {
            let output;
            [output, cache] = step
                .call((
                    Nd { dtype: F32, dims: vec![1, 2, 4], data: token.into() }.array(),
                    position as i32,
                    cache,
                ))
                .unwrap()
                .unpack()
                .unwrap();
            decoded.extend(output.to_vec::<f32>().unwrap().into_iter().map(f64::from));
        }
        check([&x], |[t]| {
            vec![(
                Attention::new().axes("a", "b").causal().forward(t, t, -t),
                Nd { data: decoded, ..x.clone() },
            )]
        });
    }
}
