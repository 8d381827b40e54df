//! A mixture of experts reads the chosen ones where they lie.

use zmlc::{models::ModelOptions, prelude::*, runtime::shapes::Quantization};

use super::blocks::whole_numbers;
use crate::support::*;

const EXPERTS: usize = 5;

/// The sum over all experts, each weighed by how much it was chosen.
fn dense(layer: &nn::Experts, (x, choices, weights): (Tensor, Tensor, Tensor)) -> Tensor {
    let each = (0..EXPERTS as isize).map(|expert| {
        let times = |stack: Tensor, x| nn::Linear::new(stack.at(0, expert), None).forward(x);
        let y = times(layer.down_proj, times(layer.gate_proj, x).silu() * times(layer.up_proj, x));
        y * choices.eq(expert as i32).select(weights, 0).sum(1).unsqueeze(-1)
    });
    each.reduce(|a, b| a + b).unwrap()
}

#[test]
fn experts_give_their_weighted_sum_without_a_copy_of_any() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut draw = |shape: Shape| {
        Array::from_scalars(shape.clone(), (0..shape.len()).map(|_| (random.f32() - 0.5) / 40.0))
            .unwrap()
    };
    let stacks = [("gate_proj", [512, 256]), ("up_proj", [512, 256]), ("down_proj", [256, 512])];
    let plain =
        Weights::from_arrays(stacks.map(|(name, [out, d])| {
            (format!("experts.{name}"), draw(shape![EXPERTS, out, d; f32]))
        }));
    let options = ModelOptions::default;
    for (options, tokens, share) in [
        (options(), 1, 1e-5),
        (options().dtype(DType::BF16), 3, 1e-5),
        (options(), 37, 1e-5),
        (options().quantize(Quantization::Q4_0), 1, 2e-2),
        (options().quantize(Quantization::Q8_0), 6, 2e-2),
    ] {
        let weights = options.store(&plain).unwrap();
        let layer = nn::Experts::from_weights(&weights.at("experts")).unwrap();
        // One expert is never chosen, and another more often than a block holds.
        let choices = Array::from_scalars(
            shape![tokens, 2; i32],
            (0..tokens).flat_map(|at| [4, [0, 1, 3][at % 3]]),
        )
        .unwrap();
        let inputs =
            [whole_numbers(shape![tokens, 256; f32]), choices, draw(shape![tokens, 2; f32])];
        let run = |forward: fn(&nn::Experts, (Tensor, Tensor, Tensor)) -> Tensor, kernels: bool| {
            let program =
                trace(&layer, forward, (inputs[0].shape(), inputs[1].shape(), inputs[2].shape()))
                    .unwrap();
            let artifact = Artifact::builder()
                .entry("main", &program)
                .weights(&weights)
                .kernels(kernels)
                .platform(cpu())
                .build();
            let executable = artifact.unwrap().load(cpu()).entry("main").unwrap();
            (executable.call(&inputs[..]).unwrap().to_vec::<f32>().unwrap(), executable)
        };
        let (expected, _) = run(dense, false);
        let largest = expected.iter().fold(0f32, |most, it| most.max(it.abs()));
        assert_close(
            &run(|layer, (x, choices, weights)| layer.forward(x, choices, weights), false).0,
            &expected,
            largest * 1e-5,
        );
        let (got, executable) =
            run(|layer, (x, choices, weights)| layer.forward(x, choices, weights), true);
        assert_close(&got, &expected, largest * share);
        let (room, smallest) =
            (executable.memory_needs().unwrap().temporaries as usize, 512 * 256 / 2);
        assert!(room < smallest / 2 + tokens * (16 << 10), "{room} bytes for {tokens} tokens");
    }
}
