//! Layers that are spelled out in plain ops, and near misses that must be left as they are.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use zmlc::{ops::Span, prelude::*};

use super::{Function, both_ways, no_weights, noise, traced};
use crate::support::cpu;

/// With the name of what each is, or none for a near miss.
pub const ACTIVATIONS: [(&str, Function); 24] = [
    ("gelu", |x| x * ((x / SQRT_2).erf() + 1) * 0.5),
    ("gelu", |x| 0.5 * x * (-x * FRAC_1_SQRT_2).erfc()),
    ("gelu_tanh", |x| x * 0.5 * (((x + x.pow(3) * 0.044715) * 0.797_884_56).tanh() + 1)),
    ("gelu_tanh", |x| 0.5 * x * (1 + (x * 0.797_884_56 * (1 + 0.044715 * x * x)).tanh())),
    ("quick_gelu", |x| (x * 1.702).sigmoid() * x),
    ("silu", |x| x * x.sigmoid()),
    ("silu", |x| x / (1 + (-x).exp())),
    ("sigmoid", |x| 1 / ((-x).exp() + 1)),
    ("relu", |x| x.lt(0).select(0, x)),
    ("clamp", |x| x.relu().minimum(6)),
    ("leaky_relu", |x| x.ge(0).select(x, 0.2 * x)),
    ("leaky_relu", |x| x.maximum(x * 0.1)),
    ("hard_sigmoid", |x| (x * (1.0 / 6.0) + 0.5).clamp(0, 1)),
    ("hard_swish", |x| x * x.hard_sigmoid()),
    ("hard_swish", |x| x * (x + 3).maximum(0).minimum(6) / 6),
    ("", |x| x * ((x / 1.414).erf() + 1) * 0.5),
    ("", |x| x * ((x / SQRT_2).erf() + 1)),
    ("", |x| 0.5 * x * (x * FRAC_1_SQRT_2).erfc()),
    ("", |x| x * 0.5 * (((x + x.pow(2) * 0.044715) * 0.797_884_56).tanh() + 1)),
    ("", |x| x * (x * 1.7).sigmoid()),
    ("", |x| x / (1 + x.exp())),
    // It drops NaN.
    ("", |x| x.gt(0).select(x, 0)),
    ("", |x| x.maximum(x * 2)),
    ("", |x| (x * 0.2 + 0.5).clamp(0, 1)),
];

fn mean(x: Tensor) -> Tensor {
    x.mean(-1).unsqueeze(-1)
}

fn variance(x: Tensor) -> Tensor {
    mean((x - mean(x)).pow(2))
}

/// Of the input, a weight and a bias.
type Norm = fn(Tensor, Tensor, Tensor) -> Tensor;

const EPS: f64 = 0.25;

pub const NORMS: [(&str, Norm); 16] = [
    ("layer_norm", |x, w, b| (x - mean(x)) / (variance(x) + EPS).sqrt() * w + b),
    ("layer_norm", |x, _, _| x.standardize(-1, EPS)),
    ("layer_norm", |x, w, b| {
        let variance = (mean(x * x) - mean(x) * mean(x)).maximum(0);
        b + (x - mean(x)) * ((variance + EPS).rsqrt() * w)
    }),
    ("layer_norm", |x, w, b| {
        let scale = (variance(x) + EPS).rsqrt() * w;
        x * scale + (b - mean(x) * scale)
    }),
    ("layer_norm", |x, w, _| w * (x - mean(x)) * (EPS + variance(x)).pow(-0.5)),
    ("rms_norm", |x, w, _| w * (x * (mean(x.pow(2)) + EPS).sqrt().recip())),
    ("rms_norm", |x, w, b| (x * 2).rms_normalize(-1, EPS) * (1 + w) + b),
    ("rms_norm", |x, w, _| (x / (mean(x * x) + EPS).sqrt()) / (w.abs() + 1)),
    ("", |x, w, b| (x - mean(x)) / (variance(x).sqrt() + EPS) * w + b),
    ("", |x, w, _| (x - mean(x)) / (x.variance(-1, 1).unsqueeze(-1) + EPS).sqrt() * w),
    ("", |x, w, _| x / (variance(x) + EPS).sqrt() * w),
    ("", |x, w, _| (x - mean(x)) * (mean(x * x) + EPS).rsqrt() * w),
    ("", |x, w, _| x * (mean(x * x) + EPS).sqrt() * w),
    ("", |x, w, _| x * (x.square().sum(-1).unsqueeze(-1) + EPS).rsqrt() * w),
    ("", |x, w, _| x * (mean(x * x.reverse(-1)).abs() + EPS).rsqrt() * w),
    ("", |x, w, _| x.reverse(0) * (mean(x * x) + EPS).rsqrt() * w),
];

fn twice(table: Tensor) -> Tensor {
    Tensor::concat([table, table], -1)
}

fn rotate_half(x: Tensor) -> Tensor {
    let [a, b] = x.chunk(-1);
    Tensor::concat([-b, a], -1)
}

fn neighbours(x: Tensor) -> [Tensor; 2] {
    [0, 1].map(|start| x.slice(-1, Span::stepped(start.., 2)))
}

fn interleaved(pair: [Tensor; 2], like: Tensor) -> Tensor {
    Tensor::stack(pair, -1, "_").reshape(like.shape().sizes())
}

/// Of the input and the angles, which have half its features.
type Rope = fn(Tensor, Tensor) -> Tensor;

pub const ROPES: [(&str, Rope); 9] = [
    ("rope", |x, t| x * twice(t).cos() + rotate_half(x) * twice(t).sin()),
    ("rope", |x, t| twice(t.cos()) * x - rotate_half(x) * twice(t.sin())),
    ("rope", |x, t| {
        let ([a, b], cos, sin) = (x.chunk(-1), t.cos(), t.sin());
        Tensor::concat([a * cos - b * sin, a * sin + b * cos], -1)
    }),
    ("rope", |x, t| {
        let ([a, b], cos, sin) = (neighbours(x), t.cos(), t.sin());
        interleaved([a * cos - b * sin, b * cos + a * sin], x)
    }),
    ("rope", |x, t| {
        let ([a, b], t) = (neighbours(x), t.repeat_interleave(-1, 2));
        x * t.cos() + interleaved([-b, a], x) * t.sin()
    }),
    ("", |x, t| x * Tensor::concat([t, t * 2], -1).cos() + rotate_half(x) * twice(t).sin()),
    ("", |x, t| x * twice(t).cos() + rotate_half(x * x) * twice(t).sin()),
    ("", |x, t| x * twice(t).cos() + rotate_half(x) * Tensor::concat([t.sin(), t.cos()], -1)),
    ("", |x, t| {
        let ([a, b], cos, sin) = (x.chunk(-1), t.cos(), t.sin());
        Tensor::concat([a * cos + b * sin, a * sin + b * cos], -1)
    }),
];

/// Of `[batch, heads, positions, features]`, and floats that broadcast to the scores.
#[derive(Clone, Copy)]
pub struct Heads {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub bias: Tensor,
}

impl Heads {
    fn repeated(self, x: Tensor) -> Tensor {
        x.repeat_interleave(1, self.q.dim(1) / x.dim(1))
    }

    fn scores(self) -> Tensor {
        self.q.matmul(self.repeated(self.k).swap_axes(2, 3))
    }

    fn mix(self, weights: Tensor) -> Tensor {
        weights.matmul(self.repeated(self.v))
    }

    fn attend(self, scores: Tensor) -> Tensor {
        self.mix(scores.softmax(-1))
    }

    fn visible(self) -> Tensor {
        self.bias.gt(-0.5)
    }

    /// 0 where a key is visible, and else `fill`.
    fn added(self, fill: f64) -> Tensor {
        self.visible().select(self.bias.full_like(0), fill)
    }

    /// Batch and heads as one axis.
    fn flat(self, x: Tensor) -> Tensor {
        self.repeated(x).reshape([x.dim(0) * self.q.dim(1), x.dim(2), x.dim(3)])
    }
}

fn without_nan(weights: Tensor) -> Tensor {
    weights.is_nan().select(0, weights)
}

const LEAST: f64 = f32::MIN as f64;
const NONE: f64 = f64::NEG_INFINITY;

type Attention = fn(Heads) -> Tensor;

pub const ATTENTIONS: [(&str, Attention); 19] = [
    ("attention", |h| h.attend(h.scores() / 4 + h.bias)),
    ("attention", |h| h.attend(h.added(NONE) + Heads { q: h.q * 0.25, ..h }.scores())),
    ("attention", |h| {
        let scores = Heads { q: h.q * 0.5, k: h.k * 0.5, ..h }.scores();
        h.mix(without_nan((scores + h.added(LEAST)).softmax(-1)))
    }),
    ("attention", |h| h.mix(without_nan((h.scores() * 0.25 + h.added(NONE)).softmax(-1)))),
    ("attention", |h| h.attend(h.visible().select(h.scores(), -1e30) * 0.25)),
    ("attention", |h| h.attend((!h.visible()).select(NONE, h.scores() * 0.25))),
    ("attention", |h| h.mix(without_nan(h.visible().select(h.scores() / 4, -1e9).softmax(-1)))),
    ("attention", |h| h.attend((h.scores() - h.bias) * 0.25 + h.added(NONE))),
    ("attention", |h| {
        let scores = h.flat(h.q).matmul(h.flat(h.k).swap_axes(1, 2)) * 0.25;
        let masked = scores.reshape(h.scores().shape().sizes()) + h.bias;
        let weights = masked.reshape(scores.shape().sizes()).softmax(-1);
        weights.matmul(h.flat(h.v)).reshape([h.q.dim(0), h.q.dim(1), h.q.dim(2), h.v.dim(3)])
    }),
    ("attention", |h| {
        let scores = einsum("bhkd,bhqd->bkhq", [h.repeated(h.k), h.q]) * 0.25;
        let powers = (scores - scores.max(1).unsqueeze(1)).exp();
        let weights = powers * powers.sum(1).unsqueeze(1).recip();
        einsum("bhkd,bkhq->bhqd", [h.repeated(h.v), weights])
    }),
    ("attention", |h| {
        let scores = h.visible().select(h.scores() * 0.25, NONE);
        h.mix(scores.max(-1).eq(NONE).unsqueeze(-1).select(0, scores.softmax(-1)))
    }),
    ("attention", |h| h.attend(h.visible().select(h.scores() * 0.25 + h.bias, LEAST))),
    ("", |h| h.mix((h.scores() * 0.25).softmax(-2))),
    ("", |h| h.attend(h.visible().select(h.scores() * 0.25, -3))),
    ("", |h| h.attend((h.scores() * 0.25).tanh())),
    ("", |h| h.attend(h.scores() * h.bias * 0.25)),
    ("", |h| h.attend(h.visible().select(h.scores(), -1e30) * -0.25)),
    ("", |h| {
        let powers = (h.scores() * 0.25 - (h.scores() * 0.25).max(-1).unsqueeze(-1)).exp();
        h.mix(powers / (powers.sum(-1).unsqueeze(-1) + 1))
    }),
    ("", |h| {
        let weights = (h.scores() * 0.25).softmax(-1);
        h.mix(weights.lt(0.1).select(0, weights))
    }),
];

/// Holds the results with kernels to those without, NaN and infinities too. Gives the kernel calls.
#[track_caller]
fn calls(inputs: &[Array], function: impl FnOnce(Vec<Tensor>) -> Vec<Tensor>) -> Vec<String> {
    let ([got, expected], calls) = both_ways(&traced(inputs, function), &no_weights(), inputs);
    assert_eq!(got.len(), expected.len());
    for (at, (&a, &b)) in got.iter().zip(&expected).enumerate() {
        let agrees = a == b
            || (a.is_nan() && b.is_nan())
            || (a - b).abs() <= 1e-5 * b.abs().clamp(1.0, f32::MAX);
        assert!(agrees, "value {at} of {} is {a} instead of {b}\n{calls:#?}", got.len());
    }
    calls
}

/// How many of the calls have `word` in their names.
fn count(calls: &[String], word: &str) -> usize {
    let named = calls.iter().filter(|call| call.split([' ', ',']).any(|it| it == word));
    named.map(|call| call.split(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}

fn spellings<T>(table: &[(&str, T)], name: &str) -> usize {
    table.iter().filter(|it| it.0 == name).count()
}

/// Values near `x`, so that XLA cannot merge the calls of two spellings.
fn distinct(x: Tensor) -> impl Iterator<Item = Tensor> {
    (1..).map(move |at| x + f64::from(at) / 64.0)
}

/// The array with these elements replaced.
fn with(array: Array, changes: &[(usize, f32)]) -> Array {
    let mut values = array.to_vec::<f32>().unwrap();
    changes.iter().for_each(|&(at, value)| values[at] = value);
    Array::new(array.shape().clone(), &values).unwrap()
}

#[test]
fn activations_fuse_with_a_product() {
    let bias = with(
        noise(0, shape![40; f32]),
        &[(0, f32::NAN), (1, f32::INFINITY), (2, 30.0), (3, -30.0)],
    );
    let mut inputs = vec![noise(1, shape![40, 16; f32]), bias];
    inputs.extend((0..ACTIVATIONS.len()).map(|at| noise(at as u64 + 2, shape![3, 16; f32])));
    let calls = calls(&inputs, |x| {
        let layer = nn::Linear::new(x[0], Some(x[1]));
        ACTIVATIONS.iter().zip(&x[2..]).map(|(it, &x)| it.1(layer.forward(x))).collect()
    });
    for (name, _) in ACTIVATIONS.iter().filter(|it| !it.0.is_empty()) {
        assert_eq!(count(&calls, name), spellings(&ACTIVATIONS, name), "{name}: {calls:#?}");
    }
}

#[test]
fn norms_get_their_kernel() {
    for rows in [shape![2, 3, 24; f32], shape![2, 24; f32]] {
        let x = with(noise(0, rows), &[(30, f32::INFINITY)]);
        let inputs = [x, noise(1, shape![24; f32]), noise(2, shape![24; f32])];
        let calls = calls(&inputs, |x| {
            NORMS.iter().zip(distinct(x[0])).map(|(it, input)| it.1(input, x[1], x[2])).collect()
        });
        for name in ["layer_norm", "rms_norm"] {
            assert_eq!(count(&calls, name), spellings(&NORMS, name), "{calls:#?}");
        }
    }
}

#[test]
fn a_norm_of_one_token_fuses_with_its_product() {
    let inputs =
        [shape![1, 1, 24; f32], shape![24; f32], shape![8, 24; f32]].map(|it| noise(3, it));
    let calls =
        calls(&inputs, |x| vec![NORMS[2].1(x[0], x[1], -x[1]).matmul(x[2].swap_axes(0, 1))]);
    assert_eq!(calls, ["1 x layer_norm, matmul f32[8, 24]"]);
}

#[test]
fn a_norm_may_have_channels_first_or_several_axes() {
    let inputs =
        [shape![2, 8, 3, 5; f32], shape![8, 1, 1; f32], shape![3, 5; f32]].map(|it| noise(4, it));
    let calls = calls(&inputs, |x| {
        let channels = x[0].standardize(1, EPS) * x[1] + x[1];
        let pixels = x[0].standardize([2, 3], EPS) * x[2];
        // Its weight runs along the rows, and is left to XLA.
        let instance = x[0].standardize([2, 3], EPS) * x[1];
        // Two transposes would cost more than a kernel saves.
        vec![channels, pixels, instance, x[0].standardize([0, 2, 3], EPS)]
    });
    assert_eq!(calls, ["3 x layer_norm"]);
}

#[test]
fn rotations_get_their_kernel() {
    // The positions lie inside the heads, outside them, and on both sides.
    for angles in [shape![5, 4; f32], shape![2, 1, 1, 4; f32], shape![2, 1, 5, 4; f32]] {
        let inputs = [with(noise(0, shape![2, 3, 5, 8; f32]), &[(9, f32::NAN)]), noise(1, angles)];
        let calls = calls(&inputs, |x| {
            ROPES.iter().zip(distinct(x[0])).map(|(it, input)| it.1(input, x[1])).collect()
        });
        assert_eq!(calls, [format!("{} x rope", spellings(&ROPES, "rope"))]);
    }
}

fn attended(inputs: &[Array], table: &[(&str, Attention)]) {
    let calls = calls(inputs, |x| {
        table
            .iter()
            .zip(distinct(x[0]))
            .map(|(it, q)| it.1(Heads { q, k: x[1], v: x[2], bias: x[3] }))
            .collect()
    });
    assert_eq!(count(&calls, "attention"), spellings(table, "attention"), "{calls:#?}");
}

/// Four heads, which share two. The first two queries of the batch see no key.
fn heads(len: usize) -> [Array; 4] {
    let hidden = Vec::from_iter((0..14).map(|at| (at, -1.0)));
    let bias = with(noise(3, shape![2, 1, len, 7; f32]), &hidden);
    [
        noise(0, shape![2, 4, len, 8; f32]),
        noise(1, shape![2, 2, 7, 8; f32]),
        noise(2, shape![2, 2, 7, 6; f32]),
        bias,
    ]
}

#[test]
fn attention_gets_its_kernel_and_a_query_that_sees_no_key_gives_what_it_did() {
    attended(&heads(5), &ATTENTIONS);
}

#[test]
fn attention_spreads_nan_as_the_plain_ops_do() {
    for len in [3, 5] {
        let [q, k, v, bias] = heads(len);
        // Each spoils another head of the keys.
        let q = with(q, &[(2 * 8, f32::NAN)]);
        let k = with(k, &[(2 * 7 * 8 + 9, f32::NAN)]);
        let v = with(v, &[(7 * 6 + 1, f32::NAN), (3 * 7 * 6, f32::INFINITY)]);
        // Not the one with both a bias and a choice, which cannot hide a NaN.
        attended(&[q, k, v, bias], &ATTENTIONS[..11]);
    }
}

#[test]
fn heads_are_read_and_written_where_they_lie() {
    // As projections give them: the positions outside the heads, of which the keys have half as many.
    let shapes = [shape![2, 64, 4, 32; f32], shape![2, 64, 2, 32; f32], shape![2, 1, 1, 64; f32]];
    let program = traced(&shapes.map(|it| noise(5, it)), |x| {
        let [q, k] = [x[0], x[1]].map(|x| x.swap_axes(1, 2));
        let heads = Heads { q, k, v: k, bias: x[2].broadcast_to(&shape![2, 1, 64, 64; f32]) };
        vec![heads.attend(heads.scores() / 4 + heads.added(LEAST)).swap_axes(1, 2)]
    });
    // Not even the mask is spread over the queries.
    assert!(program.compile(cpu()).unwrap().memory_needs().unwrap().temporaries < 1024);
}

#[test]
fn weights_that_are_also_a_result_are_not_computed_twice() {
    let calls = calls(&heads(5), |x| {
        let heads = Heads { q: x[0], k: x[1], v: x[2], bias: x[3] };
        let weights = heads.scores().softmax(-1);
        vec![heads.mix(weights), weights]
    });
    assert_eq!(count(&calls, "attention"), 0);
}
