//! Programs whose buffers or dependencies make fusion delicate.

use zmlc::{
    nn::{Attention, KvCache, Linear},
    prelude::*,
};

use super::{calls_of, no_weights, noise};
use crate::support::*;

const FUSED: &str = "cache update, attention";

fn attend(queries: Tensor, cache: &KvCache) -> Tensor {
    Attention::new().forward(queries, cache.keys(), cache.values())
}

fn cache_of(keys: Tensor, values: Tensor) -> KvCache {
    let mut parts = [keys, values].into_iter();
    KvCache::placeholder(keys.shape().clone()).map_each(|_| parts.next().unwrap())
}

fn layers() -> (Weights, [Linear; 2]) {
    let weights = Weights::from_arrays([
        ("a", noise(1, shape![16, 16; f32])),
        ("b", noise(2, shape![16, 16; f32])),
    ]);
    let layers =
        ["a", "b"].map(|name| Linear::new(Tensor::load(&weights.at(name), &()).unwrap(), None));
    (weights, layers)
}

#[test]
fn equal_updates_of_equal_caches_stay_two_caches() {
    let inputs = [1, 2, 3].map(|seed| noise(seed, shape![2, 16; f32]));
    let calls = calls_of(&no_weights(), &inputs, 1e-5, |x| {
        let cache = KvCache::zeros(shape![6, 16; f32]).update(0, Tensor::new(0), x[0], x[0]);
        vec![attend(x[0], &cache.update(0, Tensor::new(2), x[1], x[2]))]
    });
    assert_eq!(calls, [format!("1 x {FUSED}, 1 heads, 2 by 6"), "2 x cache update".into()]);
}

/// XLA finds each pair equal, though the graph does not show it.
#[test]
fn a_cache_never_shares_its_buffer_with_another_operand() {
    let twins: [fn(Tensor) -> [Tensor; 2]; 7] = [
        |x| [x, x],
        |x| [-x, -x],
        |x| [x, x * 1],
        |x| [x.full_like(0), x.full_like(0)],
        |x| [x, Tensor::barrier(x)],
        |x| [x, Tensor::concat([x, -x], 0).slice(0, ..4)],
        |x| [x, cond(Tensor::new(1).gt(0), || x, || -x)],
    ];
    let inputs = [1, 2, 3, 4].map(|seed| noise(seed, shape![4, 16; f32]));
    for twins in twins {
        for role in 0..4 {
            let calls = calls_of(&no_weights(), &inputs, 1e-5, |x| {
                let ([a, b], start) = (twins(x[0]), Tensor::new(1));
                let [keys, values] = [x[2], x[3]].map(|rows| rows.slice(0, ..2));
                let (queries, cache) = match role {
                    0 => (keys, cache_of(a, b).update(0, start, keys, values)),
                    1 => (b, cache_of(a, x[1]).update(0, start, keys, values)),
                    2 => (keys, cache_of(a, x[1]).update(0, start, b, x[3])),
                    _ => (keys, cache_of(a, x[1]).update(0, start, x[2], b)),
                };
                vec![attend(queries, &cache), cache.keys(), cache.values()]
            });
            assert!(calls.concat().contains("cache update"), "{calls:?}");
        }
    }
}

#[test]
fn caches_that_a_loop_carries_stay_apart() {
    let inputs = [noise(1, shape![2, 16; f32]), noise(2, shape![2, 16; f32])];
    // XLA replaces a loop of one step with its body.
    for (steps, equal) in [(1, false), (1, true), (3, false), (3, true)] {
        let calls = calls_of(&no_weights(), &inputs, 1e-5, |x| {
            let initial = (Tensor::new(0), x[0], KvCache::zeros(shape![6, 16; f32]));
            let (_, y, cache) = while_loop(
                initial,
                |(step, ..)| step.lt(steps),
                |(step, y, cache)| {
                    let cache = cache.update(0, step * 2, y, if equal { y } else { x[1] });
                    (step + 1, attend(y, &cache), cache)
                },
            );
            vec![y, cache.keys(), cache.values()]
        });
        assert!(calls.concat().contains(&format!("{steps} x {FUSED}")), "{calls:?}");
    }
}

#[test]
fn one_buffer_may_be_passed_as_both_caches_and_the_queries() {
    let step = |x: Vec<Tensor>| {
        let [keys, values] = [0, 2].map(|first| x[2].slice(0, first..first + 2));
        attend(x[2], &cache_of(x[0], x[1]).update(0, Tensor::new(1), keys, values))
    };
    let program = trace_fn(step, vec![shape![4, 16; f32]; 3]).unwrap();
    let [got, expected] = [true, false].map(|kernels| {
        let options = zmlc::CompileOptions::default().kernels(kernels);
        let run = program.clone().with_options(options).compile(cpu()).unwrap();
        let array = noise(1, shape![4, 16; f32]);
        let buffer = cpu().upload(&array).unwrap();
        let result = run.call((&buffer, &buffer, &buffer)).unwrap().to_vec::<f32>().unwrap();
        assert_eq!(buffer.to_vec::<f32>().unwrap(), array.to_vec::<f32>().unwrap());
        result
    });
    assert_close(&got, &expected, 1e-5);
}

#[test]
fn two_fusions_that_would_wait_for_each_other_are_not_both_made() {
    let (weights, [a, b]) = layers();
    let inputs = [1, 2, 3, 4, 5].map(|seed| noise(seed, shape![4, 16; f32]));
    let calls = calls_of(&weights, &inputs, 1e-4, |x| {
        let cache = cache_of(x[1], x[2]).update(0, Tensor::new(0), x[3], x[4]);
        vec![attend(a.forward(x[0]), &cache), b.forward(x[0]) + cache.keys()]
    });
    let products = "1 x matmul f32[16, 16] and f32[16, 16] + residual";
    assert_eq!(calls, ["1 x attention, 1 heads, 4 by 4", products, "2 x cache update"]);
}

#[test]
fn products_share_a_call_wherever_their_operands_are_made() {
    let (weights, [a, b]) = layers();
    let calls = calls_of(&weights, &[noise(0, shape![4, 16; f32])], 1e-5, |x| {
        let first = a.forward(x[0]);
        vec![first, b.forward(x[0]) + x[0].sin(), b.forward(x[0]) + first.sin()]
    });
    assert_eq!(
        calls,
        ["1 x matmul f32[16, 16] + residual", "1 x matmul f32[16, 16] and f32[16, 16] + residual"]
    );
}

#[test]
fn a_long_chain_of_transposes_needs_no_deep_stack() {
    let run = || {
        let (weights, [a, b]) = layers();
        let chain = |x: Tensor| (0..20_000).fold(x, |x, _| x.swap_axes(0, 1));
        let given = noise(0, shape![4, 16; f32]);
        let results = [&chain as &dyn Fn(Tensor) -> Tensor, &|x| x].map(|through| {
            let function = |x: Tensor| {
                let bias = through(b.weight.slice(0, ..1)).squeeze(0);
                let y = Linear::new(a.weight, Some(bias)).forward(through(x));
                Attention::new().forward(through(y), through(x), through(y))
            };
            let run = trace_fn(function, given.shape().clone()).unwrap().compile(cpu()).unwrap();
            let run = run.bind(&cpu().upload(&weights).unwrap()).unwrap();
            run.call(&given).unwrap().to_vec::<f32>().unwrap()
        });
        assert_eq!(results[0], results[1]);
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(run).unwrap().join().unwrap();
}
