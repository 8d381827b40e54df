use zmlc::{
    nn::{Attention, KvCache, Rope, RopeLayout},
    prelude::*,
};

use super::{calls_of, no_weights, noise};
use crate::support::*;

fn inputs<const N: usize>(shapes: [Shape; N]) -> Vec<Array> {
    (0..).zip(shapes).map(|(seed, shape)| noise(seed, shape)).collect()
}

#[test]
fn attention_reads_any_layout_of_its_operands() {
    let cases = [
        [shape![b = 2, h = 4, s = 21, f = 8; f32], shape![b = 2, h = 2, s = 30, f = 8; f32]],
        [shape![b = 2, s = 21, h = 4, f = 8; f32], shape![s = 30, h = 2, f = 8; f32]],
        [shape![s = 2, a = 3, b = 2, h = 1, f = 8; f32], shape![b = 2, h = 1, s = 30, f = 8; f32]],
        [shape![s = 1, f = 1; f32], shape![s = 30, f = 1; f32]],
    ];
    for [queries, keys] in cases {
        let calls = calls_of(&no_weights(), &inputs([queries, keys.clone(), keys]), 1e-5, |x| {
            let padding = Tensor::arange(("k", 30), DType::I32).lt(25);
            let added = Tensor::arange(("q", x[0].dim("s")), DType::F16).expand(1, ("k", 30)).sin()
                * Tensor::arange(("k", 30), DType::F16);
            let kinds = [
                Attention::new().scale(2.0),
                Attention::new().causal().mask(padding),
                Attention::new().sliding_window(4).start(-1),
                Attention::new().mask(added),
                // Only XLA takes two masks.
                Attention::new().mask(added).mask(padding),
            ];
            kinds.iter().map(|kind| kind.forward(x[0], x[1], x[2])).collect()
        });
        let calls = Vec::from_iter(calls.into_iter().filter(|call| !super::is_map(call)));
        assert!(matches!(&calls[..], [only] if only.starts_with("4 x attention")), "{calls:?}");
    }
}

#[test]
fn each_item_of_a_batch_has_its_own_start() {
    let mut given =
        inputs([shape![b = 3, h = 2, s = 5, f = 8; f32], shape![b = 3, h = 2, s = 9, f = 8; f32]]);
    given.push(Array::new(shape![b = 3; i32], &[4, 0, -9]).unwrap());
    let attend =
        |x: Vec<Tensor>| vec![Attention::new().causal().start(x[2]).forward(x[0], x[1], x[1])];
    assert_eq!(calls_of(&no_weights(), &given, 1e-5, attend), ["1 x attention, 2 heads, 5 by 9"]);
}

/// Two decoder steps on one cache. `peek` also uses the first step's keys before it attends.
fn two_steps(dtype: DType, tolerance: f32, peek: bool) -> Vec<String> {
    let mut given = inputs([
        shape![s = 5, h = 4, f = 16; f32],
        shape![s = 5, h = 2, f = 16; f32],
        shape![s = 5, h = 2, f = 16; f32],
    ]);
    given.extend([Array::scalar(2), Array::scalar(99)]);
    calls_of(&no_weights(), &given, tolerance, |x| {
        let (mut cache, mut results) =
            (KvCache::zeros(shape![h = 2, s = 12, f = 16; dtype]), Vec::new());
        for start in [x[3], x[4]] {
            let rotate =
                |x| Rope::new(100.0).apply(x, start + Tensor::arange(("s", 5), DType::I32));
            cache = cache.update("s", start, rotate(x[1]), x[2]);
            let [keys, values] = [cache.keys(), cache.values()].map(|all| all.convert(DType::F32));
            results.extend(peek.then(|| cache.keys().convert(DType::F32).sum(..)));
            results.push(Attention::new().causal().start(start).forward(
                rotate(x[0]),
                keys,
                values,
            ));
        }
        [results, vec![cache.keys(), cache.values()]].concat()
    })
}

#[test]
fn a_decoder_step_is_one_call_unless_its_cache_is_needed_sooner() {
    let (apart, fused) =
        ("attention, 4 heads, 5 by 12", "rope, cache update, attention, 4 heads, 5 by 12");
    // The first step's keys and values are the same zeros, which one call cannot update twice. A
    // key's last bit can change how it rounds into a narrower cache.
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-3), (DType::BF16, 8e-3)] {
        let calls = two_steps(dtype, tolerance, false);
        assert!(
            calls.contains(&format!("1 x {apart}")) && calls.contains(&format!("1 x {fused}")),
            "{calls:?}"
        );
    }
    assert_eq!(
        two_steps(DType::F32, 1e-4, true),
        [&format!("2 x {apart}"), "4 x cache update", "4 x rope"]
    );
}

#[test]
fn rope_takes_a_kernel_wherever_the_positions_axes_lie() {
    for shape in [
        shape![b = 2, s = 3, h = 2, f = 12; f32],
        shape![h = 2, b = 2, s = 3, f = 12; f32],
        shape![b = 2, h = 2, s = 3, f = 12; f32],
        shape![s = 3, b = 2, f = 12; f32],
    ] {
        let given = [noise(0, shape), ramp(shape![b = 2, s = 3; i32])];
        let calls = calls_of(&no_weights(), &given, 1e-6, |x| {
            let ropes =
                [Rope::new(50.0), Rope::new(50.0).layout(RopeLayout::Interleaved).partial(8)];
            let positions = [x[1], x[1].at("b", 1), Tensor::new(3)];
            ropes.iter().flat_map(|rope| positions.map(|at| rope.apply(x[0], at))).collect()
        });
        assert_eq!(calls, ["6 x rope"]);
    }
}
