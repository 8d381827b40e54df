//! The routes under `/v2`.

use super::*;

const INFER: &str = "/v2/models/rows/infer";

/// A request for `rows` rows that count up from `first`, and the outputs that it must get.
pub fn case(first: usize, rows: usize, gain: f64) -> (Json, Json) {
    let x: Vec<[f64; 3]> = (first..first + rows).map(|row| [row as f64, 0.5, -1.0]).collect();
    let counts: Vec<i64> = (first..first + rows).flat_map(|row| [1 << 60, row as i64]).collect();
    let inputs = json!([
        { "name": "counts", "datatype": "INT64", "shape": [rows, 2], "data": counts },
        { "name": "x", "datatype": "FP32", "shape": [rows, 3], "data": x },
        { "name": "gain", "datatype": "FP32", "shape": [], "data": [gain] },
    ]);
    let scaled: Vec<f64> =
        (0..3).flat_map(|column| x.iter().map(move |row| row[column] * gain)).collect();
    let outputs = json!([
        { "name": "scaled", "datatype": "FP32", "shape": [3, rows], "data": scaled },
        { "name": "total", "datatype": "INT64", "shape": [rows], "data": Vec::from_iter(counts.chunks(2).map(|it| it[0] + it[1])) },
    ]);
    (json!({ "id": first.to_string(), "inputs": inputs }), outputs)
}

#[test]
fn requests_are_joined_only_where_that_changes_nothing() {
    let sandbox = with_files();
    let served = Served::new(&sandbox, "rows.zmlc");
    let metric = |name: &str| served.client.metric(&format!("zmlc_batch_requests_{name}"));
    eventually(|| {
        together(24, |index| {
            // The long ones keep the model busy while others gather.
            let (mut request, outputs) =
                case(100 * index, [3000, 1, 2, 3, 0, 1][index % 6], [2.0, 2.0, 4.0][index % 5 % 3]);
            if index == 11 {
                request["inputs"][1] = case(0, 2, 2.0).0["inputs"][1].take();
                return drop(served.client.post(INFER, &request).fails(400, "`n`"));
            }
            let answer = served.client.post(INFER, &request).json();
            assert_eq!((&answer["outputs"], &answer["id"]), (&outputs, &request["id"]));
        });
        metric("sum") > metric("count")
    });
}

#[test]
fn requests_within_ranges_are_joined_only_if_their_rows_are_independent() {
    let (sandbox, shape) = (Sandbox::new(), shape![rows = 1..=4000, n = 1..=9; f32]);
    let programs = [
        ("apart", trace_fn(|x| x - x.mean(1).unsqueeze(1), shape.unnamed())),
        ("mixed", trace_fn(|x| x - x.mean(..), shape.unnamed())),
    ];
    for (name, program) in programs {
        let program = program.unwrap().with_input_names(["x"]).unwrap();
        Artifact::builder()
            .entry("main", &program)
            .platform(cpu())
            .write(sandbox.path(&format!("{name}.zmlc")))
            .unwrap();
    }
    for (name, joins) in [("apart", true), ("mixed", false)] {
        let served = Served::new(&sandbox, &format!("{name}.zmlc"));
        assert_eq!(
            served.client.get(&format!("/v2/models/{name}")).json()["inputs"][0]["shape"],
            json!([-1, -1])
        );
        let metric = |name: &str| served.client.metric(&format!("zmlc_batch_requests_{name}"));
        eventually(|| {
            together(24, |index| {
                let (rows, width) = ([2048, 1, 2, 4][index % 4], [2, 2, 4, 10][index % 7 % 4]);
                let x = Vec::from_iter((0..rows * width).map(|at| index + 2 * (at % 2)));
                let input =
                    json!({ "name": "x", "datatype": "FP32", "shape": [rows, width], "data": x });
                let answer = served
                    .client
                    .post(&format!("/v2/models/{name}/infer"), &json!({ "inputs": [input] }));
                if width == 10 {
                    return drop(answer.fails(400, "outside its range 1..9"));
                }
                let output = &answer.json()["outputs"][0];
                assert_eq!(
                    (&output["shape"], &output["data"]),
                    (&json!([rows, width]), &json!([-1.0, 1.0].repeat(rows * width / 2)))
                );
            });
            (metric("sum") > metric("count")) == joins
        });
    }
}

#[test]
fn an_index_past_its_table_fails_only_its_own_request() {
    let look_up = |ids: Tensor| Tensor::new([10, 20, 30, 40]).take(0, ids.check_index(4));
    let bucket = |n: usize| trace_fn(look_up, shape![n = n; i32])?.with_input_names(["ids"]);
    let (sandbox, buckets) = (Sandbox::new(), [1, 8].map(|n| bucket(n).unwrap()));
    let mut builder = Artifact::builder();
    builder
        .buckets("main", &buckets)
        .batch("n")
        .platform(cpu())
        .write(sandbox.path("m.zmlc"))
        .unwrap();
    let served = Served::new(&sandbox, "m.zmlc");
    together(12, |id| {
        let ids = json!({ "name": "ids", "datatype": "INT32", "shape": [1], "data": [id % 5] });
        let answer = served.client.post("/v2/models/m/infer", &json!({ "inputs": [ids] }));
        match id % 5 {
            4 => drop(answer.fails(400, "outside a table of size 4")),
            id => assert_eq!(answer.json()["outputs"][0]["data"][0], 10 * (id + 1)),
        }
    });
}

#[test]
fn models_describe_themselves_and_bad_tensors_are_named() {
    let sandbox = with_files();
    let served = Served::new(&sandbox, "rows.zmlc bert.zmlc");
    let described = served.client.get("/v2/models/rows/versions/1").json();
    assert_eq!(
        described["inputs"][0],
        json!({ "name": "x", "datatype": "FP32", "shape": [-1, 3] })
    );
    assert_eq!(described["outputs"][0]["shape"], json!([3, -1]));
    let halves = json!({ "inputs": [{ "name": "arg0", "datatype": "FP16", "shape": [2], "data": [-1.5, "Infinity"] }] });
    let answer = served.client.post("/v2/models/rows:negative/infer", &halves).json();
    assert_eq!(
        [0, 1].map(|at| answer["outputs"][at]["data"].clone()),
        [json!([1.5, "-Infinity"]), json!([true, false])]
    );

    for (change, cause) in [
        (json!({ "name": "y" }), "there is no input `y`; there are: `x`, `counts`, `gain`"),
        (json!({ "name": "counts", "datatype": "INT64", "data": [1, 2, 3] }), "given twice"),
        (json!({ "datatype": "FP64" }), "it must be FP32"),
        (json!({ "shape": [1, 4] }), "has 4 values, but `data` has 3"),
        (json!({ "shape": [3, 1] }), "`x`"),
        (json!({ "shape": [1u64 << 62, 1u64 << 62] }), "input `x`"),
        (json!({ "shape": [1u64 << 40, 0], "data": [] }), "fewer rows"),
        (json!({ "shape": [-1, 3] }), "no inference request"),
        (json!({ "data": ["a", 1, 2] }), "expected f32 values"),
        (json!({ "data": null }), "either `data` or"),
        (json!({ "data": null, "parameters": { "binary_data_size": 12 } }), "the body ends"),
        (json!({ "parameters": { "shared_memory_region": "r" } }), "shared memory"),
    ] {
        let mut request = case(0, 1, 1.0).0;
        request["inputs"][1] = with(request["inputs"][1].take(), change);
        assert!(served.client.post(INFER, &request).fails(400, cause).is_string());
    }
    served.client.post(INFER, &json!({ "inputs": [] })).fails(400, "input `x` is missing");
    served
        .client
        .post(INFER, &with(case(0, 1, 1.0).0, json!({ "outputs": [{ "name": "z" }] })))
        .fails(400, "no output `z`");
    let beyond = served.client.send(
        &format!("POST {INFER}"),
        "Inference-Header-Content-Length: 3\r\n",
        b"{}",
    );
    Response::read(beyond).fails(400, "within the body");
    served.client.get("/v2/models/rows/versions/2/ready").fails(404, "only version 1");
    served.client.get("/v2/models/bert").fails(400, "served at /v1/embeddings");
}
