use zmlc::prelude::{DType::*, *};

use super::*;

#[test]
fn loops_and_branches_follow_run_time_values() {
    seeded(10, |g| {
        let dims = g.dims(2);
        let (x, n) = (g.values(F32, &dims), g.finite(I32, &[]));
        let count = n.data[0];
        check([&x, &n], |[t, n]| {
            // The body uses a tensor from outside, nests a branch, and returns its axes in another order.
            let step = |(i, sum): (Tensor, Tensor)| {
                (i + 1, cond((i % 2).eq(0), || sum + t, || sum * 2).swap_axes(0, 1))
            };
            let (_, looped) = while_loop((Tensor::new(0), t.full_like(1)), |(i, _)| i.lt(n), step);
            let chosen = if (0.0..3.0).contains(&count) { count } else { 2.0 };
            vec![
                (
                    looped,
                    x.map(F32, |v| {
                        (0..count as i32)
                            .fold(1.0, |sum, i| if i % 2 == 0 { sum + v } else { sum * 2.0 })
                    }),
                ),
                (switch(n, 3, |branch| t * branch), x.map(F32, |v| v * chosen)),
                (
                    Tensor::map((t, n), |(x, n)| x.gt(n.convert(F32))),
                    x.map(Bool, |v| f64::from(v > count)),
                ),
            ]
        });
    });
}

#[test]
fn scan_carries_state_and_stacks_outputs() {
    seeded(14, |g| {
        let x = g.some_values(&[F32, I32]);
        let ((axis, spelled), dtype) = (g.axis(x.dims.len()), x.dtype);
        let (rest, gain) = (without(&x.dims, axis), g.finite(dtype, &[]));
        let after = |line: Vec<f64>, steps: usize| {
            line[..steps].iter().fold(0.0, |state, v| v * gain.data[0] - state)
        };
        let outputs = Nd::new(dtype, &inserted(&rest, 0, x.dims[axis]), |i| {
            after(x.line(&inserted(&i[1..], axis, 0), axis), i[0])
        });
        check([&x, &gain], |[t, gain]| {
            let (last, before) = scan(t.sum(spelled).full_like(0), &t, spelled, |state, &item| {
                (item * gain - state, state)
            });
            vec![(last, x.reduce(dtype, axis, |v| after(v, x.dims[axis]))), (before, outputs)]
        });
    });
}

#[test]
fn scan_runs_a_module_of_stacked_layers() {
    #[derive(Module)]
    struct Layers {
        #[axes(layer, out, d)]
        weight: Tensor,
    }
    let weight = Array::new(shape![3, 2, 2; i32], &[1, 1, 0, 1, 2, 0, 0, 3, 0, 1, 1, 0]).unwrap();
    let weights = Weights::from_arrays([("weight", weight)]);
    let forward = |layers: &Layers, x| {
        scan(x, layers, "layer", |x: Tensor, layer| {
            (layer.weight.dot(x, "d").rename("out", "d"), ())
        })
        .0
    };
    let program =
        trace(&Layers::from_weights(&weights).unwrap(), forward, shape![d = 2; i32]).unwrap();
    assert_eq!(program.stablehlo().unwrap().matches("dot_general").count(), 1);
    let run = compiled(&program).unwrap().bind(&cpu().upload(&weights).unwrap()).unwrap();
    // [1, 10] -> [11, 10] -> [22, 30] -> [30, 22]
    assert_eq!(
        run.call(crate::support::vector(&[1, 10])).unwrap().to_vec::<i32>().unwrap(),
        [30, 22]
    );
}
