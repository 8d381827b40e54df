//! Random operators.

use zmlc::LoadOptions;

use super::{writer::*, *};
use crate::support::cpu;

const COUNT: usize = 40_000;

/// A model of these nodes, which read `x`, and make `a` and `b`.
fn artifact(nodes: &[Message]) -> Artifact {
    let (model, mut builder) =
        (model_of(graph(&[value("x", FLOAT, "n 4")], &[], nodes, "a b"), 22), Artifact::builder());
    import(&model, &["n=1..20000"]).unwrap().add_to(&mut builder, "main");
    builder.platform(cpu()).build().unwrap()
}

/// `a` and `b` of each of two calls, with rows of 0.1, 0.2, 0.3 and 0.4.
fn draws(artifact: &Artifact, options: LoadOptions) -> [[Vec<f64>; 2]; 2] {
    let entry = artifact.load_with(cpu(), options).entry_point("main").unwrap();
    let x = Array::from_scalars(shape![COUNT / 4, 4; f32], [0.1, 0.2, 0.3, 0.4].repeat(COUNT / 4))
        .unwrap();
    [(); 2].map(|()| {
        let results = entry.call(&x).unwrap();
        ["a", "b"].map(|name| {
            results.get(name).unwrap().to_array().unwrap().scalars().map(|it| it.to_f64()).collect()
        })
    })
}

fn float(value: f32) -> Message {
    let mut attribute = message().int(20, 1);
    attribute.0.extend([2 << 3 | 5].into_iter().chain(value.to_le_bytes()));
    attribute
}

/// Within five standard errors.
#[track_caller]
fn assert_moments(values: &[f64], mean: f64, deviation: f64) {
    let average =
        |f: &dyn Fn(f64) -> f64| values.iter().map(|&it| f(it)).sum::<f64>() / values.len() as f64;
    let (own, error) = (average(&|it| it), 5.0 * deviation / (values.len() as f64).sqrt());
    let spread = average(&|it| (it - own).powi(2)).sqrt();
    assert!((own - mean).abs() < error && (spread - deviation).abs() < error, "{own} and {spread}");
}

#[test]
fn each_call_and_node_draws_anew_unless_it_is_seeded() {
    let normal = |output: &str| node(&format!("{output} = RandomNormalLike x"));
    let artifact = artifact(&[normal("a"), normal("b").with("seed", float(3.0))]);
    let [free, other] = [(); 2].map(|()| draws(&artifact, LoadOptions::default()));
    assert!(free[0][0] != free[1][0] && free[0][0] != other[0][0] && free[0][0] != free[0][1]);
    // A node's own seed fixes its sequence.
    assert!(free[0][1] != free[1][1] && [&free[0][1], &free[1][1]] == [&other[0][1], &other[1][1]]);
    let [first, again, third] =
        [7, 7, 8].map(|seed| draws(&artifact, LoadOptions::default().seed(seed)));
    assert!(first == again && first[0][0] != first[1][0] && first[0][0] != third[0][0]);
}

#[test]
fn draws_have_their_distributions() {
    let normal = node("a = RandomNormalLike x").with("mean", float(2.0)).with("scale", float(3.0));
    let uniform = node("b = RandomUniformLike x").with("low", float(-1.0)).with("high", float(5.0));
    let [[a, b], _] = draws(&artifact(&[normal, uniform]), LoadOptions::default().seed(1));
    assert_moments(&a, 2.0, 3.0);
    assert_moments(&b, 2.0, 3f64.sqrt());
    let nodes = ["a = Bernoulli x", "logs = Log x", "b = Multinomial logs"].map(node);
    let [[a, b], _] = draws(&artifact(&nodes), LoadOptions::default().seed(1));
    assert_moments(&a, 0.25, 0.1875f64.sqrt());
    assert_moments(&b, 2.0, 1.0);
}

#[test]
fn dropout_that_never_draws_leaves_a_model_static() {
    let (model, mut builder) =
        (model(&[value("x", FLOAT, "n 4")], &[], &["y = Dropout x"], "y"), Artifact::builder());
    import(&model, &["n=1,4"]).unwrap().add_to(&mut builder, "main");
    let artifact = builder.batch("n").platform(cpu()).build().unwrap();
    let x = ramp(shape![7, 4; f32]);
    assert_eq!(
        artifact.load(cpu()).entry_point("main").unwrap().call(&x).unwrap().to_array().unwrap(),
        x
    );
}
