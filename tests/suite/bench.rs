//! `zmlc bench`.

use std::sync::LazyLock;

use serde_json::json;
use zmlc::{
    custom::{CustomOp, In, OpError, Out},
    prelude::*,
};

use crate::support::*;

#[derive(Module)]
struct Scale {
    gain: Tensor,
}

struct Absent;

impl CustomOp for Absent {
    const NAME: &'static str = "test.absent";
    type Inputs<'a> = In<'a, i32>;
    type Outputs<'a> = Out<'a, i32>;
    type Attributes = ();

    fn cpu(&self, _: In<'_, i32>, _: Out<'_, i32>, (): ()) -> Result<(), OpError> {
        Ok(())
    }
}

fn scale(len: usize) -> (Weights, Program) {
    static WEIGHTS: LazyLock<Weights> =
        LazyLock::new(|| Weights::from_arrays([("gain", Array::scalar(3f32))]));
    let weights = WEIGHTS.clone();
    let model = Scale::from_weights(&weights).unwrap();
    (weights, trace(&model, |model, x| x * model.gain, shape![len; f32]).unwrap())
}

/// Holds `m.zmlc`. Its entry `scale` has two buckets, and `count` prints and increments a donated counter.
fn sandbox() -> Sandbox {
    let (sandbox, (weights, short), (_, long)) = (Sandbox::new(), scale(10), scale(5000));
    let count = trace_fn(|n| n.print("count") + 1, donated(shape![; i32])).unwrap();
    let mut builder = Artifact::builder();
    builder.buckets("scale", [&short, &long]).entry("count", &count).weights(&weights);
    builder.platform(cpu()).write(sandbox.path("m.zmlc")).unwrap();
    sandbox
}

/// The values that `count` printed.
fn counted(printed: &Printed) -> Vec<&str> {
    printed.err.lines().filter_map(|line| line.rsplit(' ').next()).collect()
}

#[test]
fn every_bucket_is_measured_and_donations_are_fed_back() {
    let sandbox = sandbox();
    let printed = sandbox.zmlc("bench m.zmlc --runs 3 --strict --json").succeeds();
    assert_eq!(counted(&printed), ["0", "1", "2", "3"]);
    let report = printed.json();
    assert_eq!(
        (&report["device"], &report["entries"][1]["name"]),
        (&json!("cpu:0"), &json!("count"))
    );
    let buckets = report["entries"][0]["buckets"].as_array().unwrap();
    assert_eq!(buckets.len(), 2);
    for (bucket, len) in buckets.iter().zip([10, 5000]) {
        assert_eq!(
            bucket["memory"],
            json!({ "peak": 8 * len + 4, "weights": 4, "temporaries": 0 })
        );
        assert_eq!(
            json!([
                bucket["form"],
                bucket["compiled"],
                bucket["runs"],
                bucket["inputs"][0]["name"]
            ]),
            json!(["native", false, 3, "arg0"])
        );
        let times = ["min", "p50", "p90", "p99", "max"]
            .map(|at| bucket["latency_ms"][at].as_f64().unwrap());
        assert!(
            times.is_sorted() && bucket["load_ms"].is_f64() && bucket["first_call_ms"].is_f64()
        );
    }

    let text = sandbox.zmlc("bench m.zmlc --entry scale --time 0.001").succeeds().out;
    for expected in ["scale(arg0: f32[5000]) -> ", "(native)", "p99 ", "peak 84 B, weights 4 B"] {
        assert!(text.contains(expected) && !text.contains("count"), "{text}");
    }
}

#[test]
fn inputs_pick_the_bucket_and_bad_usage_is_explained() {
    let sandbox = sandbox();
    let save =
        |name, array| Weights::from_arrays([("arg0", array)]).save(sandbox.path(name)).unwrap();
    save("long", ramp(shape![5000; f32]));
    save("seven", Array::scalar(7));
    let report =
        sandbox.zmlc("bench m.zmlc --entry scale -i long --runs 1 --json").succeeds().json();
    let buckets = report["entries"][0]["buckets"].as_array().unwrap();
    assert_eq!((buckets.len(), &buckets[0]["memory"]["peak"]), (1, &json!(40_004)));
    let printed = sandbox.zmlc("bench m.zmlc --entry count -i seven --runs 2").succeeds();
    assert_eq!(counted(&printed), ["7", "8", "9"]);

    sandbox.zmlc("bench m.zmlc -i long").fails(&["pick one with --entry"]);
    sandbox.zmlc("bench m.zmlc --entry count -i long").fails(&["must be i32[], but is f32[5000]"]);
    sandbox.zmlc("bench m.zmlc --entry scale -i seven").fails(&["no bucket of entry `scale`"]);
    sandbox.zmlc("bench m.zmlc --entry scael").fails(&["there is no entry `scael`"]);
    sandbox.zmlc("bench long").fails(&["long is not a zmlc"]);
    for flags in
        ["--runs 0", "--time 0", "--time=-1", "--time nan", "--time 1e99", "--runs 1 --time 1"]
    {
        sandbox.zmlc(&format!("bench m.zmlc {flags}")).exits(2);
    }
}

#[test]
fn an_entry_that_cannot_run_is_explained_and_the_rest_are_measured() {
    let (sandbox, (weights, scale)) = (Sandbox::new(), scale(10));
    let custom = trace_fn(|x| Absent::apply(x, x.shape(), &()), shape![2; i32]).unwrap();
    let plain = trace_fn(|x| x + 1, shape![2; i32]).unwrap();
    let mut builder = Artifact::builder();
    builder.entry("scale", &scale).entry("custom", &custom).entry("plain", &plain);
    builder.target("portable").unwrap().write(sandbox.path("m.zmlc")).unwrap();
    weights.save(sandbox.path("weights")).unwrap();

    let causes =
        ["cannot measure scale(", "add --weights", "cannot measure custom(", "`test.absent`"];
    let report = sandbox.zmlc("bench m.zmlc --runs 1 --json").fails(&causes).json();
    let bucket = |entry: usize| &report["entries"][entry]["buckets"][0];
    assert!(bucket(0)["error"].as_str().unwrap().contains("stores no weights"));
    assert_eq!(json!([bucket(2)["form"], bucket(2)["compiled"]]), json!(["portable", true]));

    let text = sandbox.zmlc("bench m.zmlc --entry scale --weights weights --runs 1").succeeds().out;
    assert!(text.contains("weights 4 B"), "{text}");
    sandbox.zmlc("bench m.zmlc --entry plain --strict").fails(&["no executable for this machine"]);
}

#[test]
fn a_donated_input_that_no_result_fits_is_made_afresh() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "m.mlir",
        "func.func @main(%x: tensor<2000xf32> {jax.buffer_donor = true}) -> tensor<2000xi32> {
           %y = stablehlo.convert %x : (tensor<2000xf32>) -> tensor<2000xi32>
           return %y : tensor<2000xi32>
         }",
    );
    sandbox.zmlc("compile m.mlir -o m.zmlc").succeeds();
    let report = sandbox.zmlc("bench m.zmlc --runs 3 --json").succeeds().json();
    let bucket = &report["entries"][0]["buckets"][0];
    // The result reuses the donor, and XLA needs a temporary of the same size.
    assert_eq!(
        json!([bucket["inputs"][0]["role"], bucket["runs"], bucket["memory"]["peak"]]),
        json!(["donated", 3, 16_000])
    );
}

#[test]
fn xla_s_time_is_not_charged_to_the_next_op() {
    let sandbox = Sandbox::new();
    let program =
        trace_fn(|n| n.matmul(n).sum([0, 1]).print("sum"), shape![400, 400; i32]).unwrap();
    Artifact::builder().entry("f", &program).platform(cpu()).write(sandbox.path("m.zmlc")).unwrap();
    let table = sandbox.zmlc("bench m.zmlc --runs 3 --ops").succeeds().out;
    let rows = table.lines().filter_map(|line| line.trim().split_once("% "));
    let rows: Vec<(f32, &str)> = rows.map(|(share, rest)| (share.parse().unwrap(), rest)).collect();
    assert!(rows[0].1.contains("  XLA, before ") && rows[0].1.ends_with("print"), "{table}");
    assert_eq!(rows.iter().filter(|(_, rest)| !rest.contains("XLA")).count(), 1, "{table}");
    assert_close(&[rows.iter().map(|(share, _)| share).sum()], &[100.0], 0.3);

    let report = sandbox.zmlc("bench m.zmlc --runs 3 --ops --json").succeeds().json();
    let bucket = &report["entries"][0]["buckets"][0];
    let parts = numbers(&json!([bucket["ops"][0]["xla_before_ms"], bucket["xla_after_ms"]]));
    assert_close(&numbers(&bucket["xla_ms"]), &[parts.iter().sum()], 1e-2);
}
