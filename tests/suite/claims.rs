//! `pad` and `batch` are tested when an artifact is built.

use zmlc::{
    ArtifactBuilder,
    custom::{CustomOp, In, OpError, Out},
    labelled,
    ops::Convolution,
    prelude::*,
};

use crate::support::*;

fn builder(programs: impl IntoIterator<Item = Program>) -> ArtifactBuilder {
    let mut builder = Artifact::builder();
    builder.buckets("f", &Vec::from_iter(programs)).platform(cpu()).target("portable").unwrap();
    builder
}

fn over(sizes: &[usize], forward: impl Fn(Tensor) -> Tensor) -> ArtifactBuilder {
    builder(sizes.iter().map(|&n| trace_fn(&forward, shape![n = n, d = 6; f32]).unwrap()))
}

fn culprit(forward: impl FnOnce() -> Tensor) -> Tensor {
    labelled("the culprit", forward).unwrap()
}

#[track_caller]
fn assert_blamed(builder: &ArtifactBuilder, problem: &str) {
    let message = builder.build().map(drop).unwrap_err().to_string();
    assert!(message.contains(problem) && message.contains("\n  at the culprit\n"), "{message}");
}

type Layer = fn(Tensor) -> Tensor;

#[test]
fn a_batch_whose_rows_meet_is_refused_by_the_node() {
    let combined: [Layer; 5] = [
        |x| x - x.mean("n"),
        |x| x.softmax("n"),
        |x| x.cumsum("n"),
        |x| x.unnamed().matmul(x.unnamed().swap_axes(0, 1)).matmul(x.unnamed()),
        // No probe would take this branch.
        |x| cond(x.max(..).gt(1e6), || -x, || x),
    ];
    for layer in combined {
        assert_blamed(over(&[1, 4], |x| culprit(|| layer(x.tanh())).sin()).batch("n"), "combined");
    }
    let moved: [Layer; 5] = [
        |x| x.reverse("n"),
        |x| x.roll("n", 1),
        |x| x - x.at("n", 0),
        |x| x + Tensor::arange(("n", x.dim("n")), DType::F32),
        |x| x.reshape([6, x.dim(0)]).swap_axes(0, 1),
    ];
    for layer in moved {
        for sizes in [&[4][..], &[2, 4]] {
            let forward = |x: Tensor| culprit(|| layer(x.tanh())).sin().named(["n", "d"]);
            assert_blamed(over(sizes, forward).batch("n"), "a value of output `result0` goes from");
        }
    }
    assert_blamed(over(&[2, 4], |x| culprit(|| x / x.dim("n"))).batch("n"), "padded to 4");
}

#[test]
fn a_batch_is_followed_through_merged_axes_loops_and_experts() {
    let layers: [Layer; 4] = [
        |x| x.reshape([x.dim(0) * 2, 3]).softmax(1).reshape(x.shape().dims()),
        |x| scan(Tensor::zeros(shape![n = x.dim(0); f32]), &x, "d", |sum, &it| (sum + it, ())).0,
        |x| x.take_along("d", x.argsort("d")),
        |x| {
            let stack = |name| Tensor::weight(name, shape![e = 3, out = 6, d = 6; f32]);
            let (weights, choices) = x.slice("d", ..3).top_k("d", 2);
            nn::Experts::new(stack("gate"), stack("up"), stack("down")).forward(x, choices, weights)
        },
    ];
    for layer in layers {
        over(&[2, 4], layer).batch("n").build().unwrap();
    }
    // Only running it shows that each row picks from itself.
    let flat = |x: Tensor| {
        let rows = Tensor::arange(("n", x.dim("n")), DType::I32);
        x.flatten().take(0, rows * 6 + x.argmax("d"))
    };
    let entry = over(&[2, 4], flat).batch("n").build().unwrap().load(cpu()).entry_point("f");
    let got = entry.unwrap().call(ramp(shape![3, 6; f32])).unwrap();
    assert_eq!(got.to_vec::<f32>().unwrap(), [5.0, 11.0, 17.0]);
}

#[test]
fn each_row_is_quantized_by_its_own_range() {
    let rounded = |x: Tensor| {
        let scale = culprit(|| x.abs().max(..)) / 127;
        (x / scale).round() * scale
    };
    let entry = over(&[1, 4], rounded).batch("n").build().unwrap().load(cpu()).entry_point("f");
    let call = |values: &[f32]| {
        let x = Array::new(shape![values.len() / 6, 6; f32], values).unwrap();
        entry.as_ref().unwrap().call(x).unwrap().to_vec::<f32>().unwrap()
    };
    let rows =
        [0.01, 1000.0, 3.0].map(|size| [0.1, -0.7, 0.33, 1.0, 0.0, 0.52].map(|it| it * size));
    assert_eq!(call(&rows.concat()), rows.map(|row| call(&row)).concat());
    assert_blamed(over(&[2, 4], rounded).batch("n"), "quantized by one range");
    assert_blamed(over(&[2, 4], rounded).pad("n"), "would change the range");
}

fn smoothed(x: Tensor) -> Tensor {
    let filter = Tensor::full(shape![6, 6, 3; f32], 0.1);
    let image = x.unnamed().swap_axes(0, 1);
    image.conv(filter, &Convolution::new().pad(1)).swap_axes(0, 1).named(["n", "d"])
}

#[test]
fn padding_that_changes_a_result_is_refused_by_the_node() {
    let changed: [Layer; 6] = [
        |x| x.mean("n"),
        |x| x.max("n"),
        |x| x.min("n"),
        |x| x.softmax("n"),
        |x| x.at("n", -1),
        |x| smoothed(x + 1),
    ];
    for layer in changed {
        // What comes before it is harmless, though it mixes positions too.
        let forward = |x: Tensor| {
            let before = x + x.sum("n") * x.abs() * 0.01;
            culprit(|| layer(before)).sin()
        };
        assert_blamed(over(&[3, 8], forward).pad("n"), "when a size of 3 is padded to 8");
    }
    let harmless: [Layer; 3] = [|x| x.cumsum("n"), |x| x.relu().max("n"), smoothed];
    for layer in harmless {
        over(&[3, 8], layer).pad("n").build().unwrap();
    }
    over(&[8], |x| x.softmax("d")).pad("n").build().unwrap();
    assert_blamed(over(&[8], |x| culprit(|| x.mean("n"))).pad("n"), "add a bucket");
}

#[test]
fn a_mask_must_have_zero_for_padding() {
    let attention = |mask: DType, bias: Layer| {
        builder([3, 8].map(|n| {
            let forward = |(x, mask): (Tensor, Tensor)| {
                let keys = x.rename("n", "k");
                let scores = x.dot(keys, "d") + bias(mask.convert(DType::F32)).rename("n", "k");
                culprit(|| scores.softmax("k")).dot(keys, "k")
            };
            trace_fn(forward, (shape![n = n, d = 6; f32], shape![n = n; mask])).unwrap()
        }))
    };
    for mask in [DType::Bool, DType::I64, DType::F32] {
        attention(mask, |attends| (1.0 - attends) * -1e4).pad("n").build().unwrap();
        assert_blamed(attention(mask, |ignores| ignores * -1e4).pad("n"), "cannot be padded");
    }
}

#[test]
fn a_declaration_on_an_included_artifact_is_tested() {
    let again = |forward: Layer| {
        let mut builder = Artifact::builder();
        builder.include(&over(&[2, 4], forward).build().unwrap()).platform(cpu());
        builder.target("portable").unwrap().batch("n").build()
    };
    again(|x| x.softmax("d")).unwrap();
    assert_error(again(|x| x.softmax("n")), "its rows are combined");
}

/// Adds to each number the one that lies this far before it.
struct Echo(usize);

impl CustomOp for Echo {
    const NAME: &'static str = "test.echo";
    type Inputs<'a> = In<'a, f32>;
    type Outputs<'a> = Out<'a, f32>;
    type Attributes = ();

    fn cpu(&self, x: In<'_, f32>, mut y: Out<'_, f32>, (): ()) -> Result<(), OpError> {
        for (at, y) in y.iter_mut().enumerate() {
            *y = x[at] + at.checked_sub(self.0).map_or(0.0, |before| x[before]);
        }
        Ok(())
    }
}

#[test]
fn a_custom_op_is_run_to_see_what_it_does() {
    let echoing = || over(&[2, 4], |x| culprit(|| Echo::apply(x, x.shape(), &())));
    assert_blamed(echoing().batch("n"), "bind_op");
    assert_blamed(echoing().batch("n").bind_op(Echo(6)), "in another row");
    echoing().batch("n").bind_op(Echo(0)).build().unwrap();
    over(&[2, 4], |x| x.print("x") + 1).batch("n").build().unwrap();
}
