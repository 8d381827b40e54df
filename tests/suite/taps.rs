//! Finding the layer that differs from PyTorch.

use zmlc::{
    custom::{Taps, Tolerance},
    prelude::*,
};

use crate::support::*;

#[derive(Module)]
struct Net {
    layers: Vec<Block>,
}

#[derive(Module)]
struct Block {
    norm: nn::LayerNorm,
    fc: nn::Linear,
    /// A porting mistake: the wrong GELU.
    #[module(skip)]
    mistaken: bool,
}

impl Block {
    fn forward(&self, x: Tensor) -> Tensor {
        let hidden = self.fc.tap("", self.fc.forward(self.norm.forward(x).tap("norm")));
        (x + if self.mistaken { hidden.quick_gelu() } else { hidden.gelu() }.tap("activation"))
            .tap("")
    }
}

impl Net {
    fn forward(&self, x: Tensor) -> Tensor {
        self.layers.iter().fold(x, |x, layer| layer.call(Block::forward, x))
    }
}

fn fixture(name: &str) -> std::path::PathBuf {
    repository(&format!("tests/fixtures/torch/{name}.safetensors"))
}

fn record<M: Tree>(
    model: &M,
    forward: impl FnOnce(&M, Tensor) -> Tensor,
    weights: &Weights,
) -> Taps {
    let (taps, program) =
        (Taps::new(), trace_with_taps(model, forward, shape![s = 2, d = 4; f32]).unwrap());
    let run = program.compile(cpu()).unwrap().bind(&cpu().upload(weights).unwrap()).unwrap();
    run.bind_op(taps.clone())
        .unwrap()
        .call(Weights::open(fixture("blocks")).unwrap().read("input").unwrap())
        .unwrap();
    taps
}

fn expected_names() -> Vec<String> {
    (0..3).flat_map(|i| [".norm", ".fc", ""].map(|name| format!("layers.{i}{name}"))).collect()
}

#[test]
fn the_first_mismatch_is_named_also_in_shared_layers() {
    let weights = Weights::open(fixture("blocks")).unwrap();
    let mut net = Net::from_weights(&weights).unwrap();
    let report = record(&net, Net::forward, &weights)
        .compare(fixture("taps"), Tolerance::default())
        .unwrap();
    assert_eq!((report.matched, report.skipped.len()), (expected_names(), 3));

    net.layers[1].mistaken = true;
    let taps = record(&net, Net::forward, &weights);
    assert_error(
        taps.compare(fixture("taps"), Tolerance::default()),
        "tap `layers.1` differs from the reference: ",
    );
    assert_error(
        taps.compare(fixture("taps"), Tolerance::default()),
        "the last tap that matched is `layers.1.fc`",
    );
    assert_error(
        taps.compare(fixture("conventions"), Tolerance::default()),
        "no tap has a name that",
    );
}

#[test]
fn a_table_measures_every_tap_under_a_prefix() {
    let (weights, sandbox) = (Weights::open(fixture("blocks")).unwrap(), Sandbox::new());
    let mut net = Net::from_weights(&weights).unwrap();
    net.layers[1].mistaken = true;
    let (taps, theirs) =
        (record(&net, Net::forward, &weights), Weights::open(fixture("taps")).unwrap());
    theirs
        .renamed(|name| Some(format!("model.{name}")))
        .unwrap()
        .save(sandbox.path("longer"))
        .unwrap();
    theirs.at("layers").save(sandbox.path("shorter")).unwrap();
    for (file, prefix) in [("longer", "model"), ("shorter", "layers.")] {
        let table = taps.table(sandbox.path(file), prefix, Tolerance::default()).unwrap();
        assert_eq!(Vec::from_iter(table.rows.iter().map(|row| row.name.clone())), expected_names());
        let (good, bad) = (&table.rows[4], &table.rows[5]);
        assert!(
            good.largest_error < 1e-5
                && bad.largest_error > bad.mean_error
                && bad.mean_error > 1e-4,
            "{table}"
        );
        let lines = Vec::from_iter(table.to_string().lines().map(|line| line.ends_with("differs")));
        assert_eq!(lines[5..7], [false, true]);
        assert_error(table.check(), "tap `layers.1` differs");
    }
}

#[test]
fn only_the_default_tolerance_scales_with_the_tensor() {
    let (taps, sandbox) = (Taps::new(), Sandbox::new());
    let program = trace_with_taps(&(), |(), x: Tensor| x.tap("x"), shape![2; f32]).unwrap();
    let run = program.compile(cpu()).unwrap().bind_op(taps.clone()).unwrap();
    let passes = |got: [f32; 2], expected: [f32; 2], tolerance| {
        taps.clear();
        run.call(vector(&got)).unwrap();
        Weights::from_arrays([("x", vector(&expected))]).save(sandbox.path("x")).unwrap();
        taps.compare(sandbox.path("x"), tolerance).is_ok()
    };
    assert!(passes([30.0, 2e-4], [30.0, 0.0], Tolerance::default()));
    assert!(!passes([30.0, 2e-2], [30.0, 0.0], Tolerance::default()));
    assert!(!passes([1e-3, 5e-5], [1e-3, 0.0], Tolerance::default()));
    assert!(!passes([30.0, 2e-4], [30.0, 0.0], Tolerance { absolute: 1e-4, relative: 1e-3 }));
}

#[test]
fn scanned_layers_get_their_step_in_the_path() {
    #[derive(Module)]
    struct Stacked {
        layers: Block,
    }
    let file = Weights::open(fixture("blocks")).unwrap();
    let stack = |(name, shape): (&str, &Shape)| {
        let bytes: Vec<u8> = (0..3)
            .flat_map(|i| file.read(&format!("layers.{i}.{name}")).unwrap().bytes().to_vec())
            .collect();
        (
            format!("layers.{name}"),
            Array::from_bytes(Shape::new(DType::F32, [3].into_iter().chain(shape.sizes())), bytes)
                .unwrap(),
        )
    };
    let weights = Weights::from_arrays(file.at("layers.0").iter().map(stack));
    let first = Block::from_weights(&file.at("layers.0")).unwrap();
    let restack = |weight: Tensor| {
        let name = weight.weight_name().unwrap().replace(".0.", ".");
        Tensor::weight(&name, weights.shape(&name).unwrap().clone())
    };
    let model = Stacked { layers: first.map_each(restack) };
    let taps = record(
        &model,
        |model, x| scan(x, &model.layers, 0, |x, layer| (layer.forward(x), ())).0,
        &weights,
    );
    assert_eq!(
        taps.compare(fixture("taps"), Tolerance::default()).unwrap().matched,
        expected_names()
    );
}

#[test]
fn taps_leave_no_trace_when_off_and_repeats_are_numbered() {
    let text = |forward: fn(Tensor) -> Tensor| {
        trace_fn(forward, shape![2; f32]).unwrap().stablehlo().unwrap()
    };
    assert_eq!(text(|x| x.tap("in").exp().tap("out")), text(Tensor::exp));

    let none = Weights::from_arrays(Vec::<(String, Array)>::new());
    let taps = record(&(), |(), x| x.tap("x").exp().tap("x"), &none);
    assert_eq!(taps.values().into_iter().map(|(name, _)| name).collect::<Vec<_>>(), ["x", "x#1"]);
}
