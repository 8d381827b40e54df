//! Indices past their tables, which fail a call.

use zmlc::{
    CompileOptions, Mesh, Sharding,
    prelude::*,
    runtime::{Error, include_artifact},
};

use crate::support::*;

const OUTSIDE: &str = "is outside a table of size 4";

/// Row `r` is `[2 r, 2 r + 1]`.
fn table() -> (nn::Embedding, Weights) {
    let weights = Weights::from_arrays([("weight", ramp(shape![4, 2; f32]))]);
    (nn::Embedding::from_weights(&weights).unwrap(), weights)
}

fn stored(program: &Program, weights: &Weights) -> Artifact {
    let mut builder = Artifact::builder();
    builder.entry("main", program).weights(weights).target("portable").unwrap().build().unwrap()
}

/// With kernels, without, and as a GPU would have it.
fn forms(program: &Program, weights: &Weights) -> [Executable; 3] {
    let plain = program.clone().with_options(CompileOptions::default().kernels(false));
    let (artifact, plain) = (stored(program, weights), stored(&plain, weights));
    [artifact.load(cpu()), plain.load(cpu()), as_on_a_gpu(&artifact, cpu())]
        .map(|loaded| loaded.entry("main").unwrap())
}

fn floats(results: Result<Value, Error>) -> Vec<f32> {
    results.unwrap().to_vec().unwrap()
}

#[test]
fn an_input_is_checked_on_the_host_and_the_program_stays_as_it_was() {
    let (table, weights) = table();
    let program = trace(&table, |it, ids| it.forward(ids), shape![2; i64]).unwrap();
    let unchecked = trace(&table, |it, ids| it.rows(ids), shape![2; i64]).unwrap();
    assert_eq!(program.stablehlo().unwrap(), unchecked.stablehlo().unwrap());
    for run in forms(&program.with_input_names(["ids"]).unwrap(), &weights) {
        for id in [4, -5, -1_000_000, 1 << 32, i64::MIN] {
            let (ids, cause) =
                (vector(&[0, id]), format!("the index {id} in input `ids` {OUTSIDE}"));
            assert_error(run.call(&ids), "Embedding at tests/suite/runtime/checks.rs:");
            let lent = &cpu().upload(&ids).unwrap();
            assert_error(run.call(lent), &cause);
            assert_error(run.launch(&ids), &cause);
        }
        assert_eq!(floats(run.call(vector(&[3i64, -4]))), [6.0, 7.0, 0.0, 1.0]);
    }
}

#[test]
fn a_computed_index_is_checked_by_the_program_in_every_form() {
    let (table, weights) = table();
    let program =
        trace(&table, |it, ids| it.forward_nonnegative(ids - 1), shape![b = 2; i32]).unwrap();
    let two = Platform::new(&options().cpu_devices(2)).unwrap();
    let sharding = Sharding::new(Mesh::new([("x", 2)]).unwrap()).split("b", "x");
    let sharded = stored(&program.sharded(&sharding).unwrap(), &weights).load(&two).entry("main");
    let copied = cpu().deserialize(program.compile(cpu()).unwrap().serialize().unwrap()).unwrap();
    let copied = copied.bind(&cpu().upload(&weights).unwrap());
    for run in forms(&program, &weights).into_iter().chain([sharded.unwrap(), copied.unwrap()]) {
        assert_eq!(run.signature().outputs().len(), 1);
        assert_error(run.call(vector(&[1, 0])), &format!("the index -1 {OUTSIDE}"));
        let launched = || run.launch(vector(&[2, 9])).unwrap();
        assert_error(launched().wait(), "the index 8 is");
        assert_error(launched().detach(), "the index 8 is");
        assert_eq!(floats(run.call(vector(&[4, 1]))), [6.0, 7.0, 0.0, 1.0]);
    }
}

#[test]
fn a_check_that_cannot_fail_costs_nothing() {
    let (table, _) = table();
    let forward = |it: &nn::Embedding, x: Tensor| {
        let ids = [Tensor::arange(4, DType::I32), x.gt(0).convert(DType::I32) + 2, x.clamp(-4, 3)];
        ids.map(|ids| it.forward(ids))
    };
    assert_eq!(trace(&table, forward, shape![4; i32]).unwrap().signature().checks(), []);
    // Narrowing wraps, so the bounds before it say nothing.
    let wraps = |x: Tensor| x.clamp(0, 200).convert(DType::I8).check_index(256);
    let run = trace_fn(wraps, shape![; i32]).unwrap().compile(cpu()).unwrap();
    assert_error(run.call(200), "the index -56 is");
    assert_error(eval(|| Tensor::new(u64::MAX).check_index(4)), OUTSIDE);
}

#[test]
fn a_fault_comes_out_of_calls_branches_and_loops_only_if_it_runs() {
    type Forward = fn(&nn::Embedding, Tensor) -> Tensor;
    fn row(table: &nn::Embedding, id: Tensor) -> Tensor {
        table.call(|it, id| it.forward(id).sum("d"), id)
    }
    let cases: [(Forward, [i32; 2], f32); 5] = [
        (|it, id| cond(id.lt(100), || row(it, id), || Tensor::new(-1f32)), [100, 4], -1.0),
        (|it, id| switch(id % 2, 2, |odd| row(it, id * odd)), [100, 5], 1.0),
        (
            |it, id| {
                let steps = Tensor::new([1, 0, -1]) + id;
                scan(Tensor::new(0f32), &steps, 0, |sum, &at| (sum + row(it, at), ())).0
            },
            [2, 3],
            27.0,
        ),
        // Clamped, the last two would never end.
        (
            |it, id| {
                let step = |(at, _): (Tensor, Tensor)| (at + 1, row(it, at));
                let wanted = id.convert(DType::F32);
                while_loop((Tensor::new(0), Tensor::new(0f32)), |(_, last)| last.lt(wanted), step).1
            },
            [13, 14],
            13.0,
        ),
        (
            |it, id| {
                let goes_on = |at| row(it, at).lt(id.convert(DType::F32));
                while_loop(Tensor::new(0), goes_on, |at| at + 1).convert(DType::F32)
            },
            [13, 14],
            3.0,
        ),
    ];
    let (table, weights) = table();
    for (forward, [good, bad], expected) in cases {
        let [with_kernels, portable, _] =
            forms(&trace(&table, forward, shape![; i32]).unwrap(), &weights);
        for run in [with_kernels, portable] {
            assert_error(run.call(bad), OUTSIDE);
            assert_eq!(floats(run.call(good)), [expected]);
        }
    }
}

#[test]
fn an_input_that_is_fixed_or_made_a_weight_is_still_checked() {
    let program = trace_fn(|ids| ids.check_index(4), shape![; i32]).unwrap();
    let ids = Weights::from_arrays([("arg0", Array::scalar(7))]);
    let mut fixed = Artifact::builder();
    fixed.entry("main", &program).fix(&ids).target("portable").unwrap();
    let weighted = program.with_weights([("arg0", "arg0")]).unwrap();
    for artifact in [fixed.build().unwrap(), stored(&weighted, &ids)] {
        assert_error(artifact.load(cpu()).entry("main").unwrap().call(()), "the index 7 is");
    }
}

fn one_based() -> Artifact {
    let (table, weights) = table();
    let forward = |it: &nn::Embedding, (ids, first)| {
        it.forward_nonnegative(ids - Tensor::new(1)) + it.forward(first)
    };
    let program = trace(&table, forward, (shape![b = 2, s = 3; i32], shape![; i32])).unwrap();
    let mut builder = Artifact::builder();
    builder.entry("main", &program).weights(&weights).batch("b").pad("s").platform(cpu());
    builder.build().unwrap()
}

#[test]
fn the_zeros_that_pad_a_call_are_no_fault() {
    let frozen = include_artifact!("../../fixtures/frozen/checks.zmlc").unwrap();
    for artifact in [one_based(), frozen] {
        let run = artifact.load(cpu()).entry_point("main").unwrap();
        let call =
            |ids: [i32; 6], first: i32| run.call((Array::new(shape![3, 2; i32], &ids)?, first));
        let expected = [0, 2, 2, 4, 4, 6, 6, 8, 0, 2, 0, 2].map(|it: u8| f32::from(it));
        assert_eq!(floats(call([1, 2, 3, 4, 1, 1], 0)), expected);
        assert_error(call([1, 2, 3, 4, 1, 5], 0), "the index 4 is");
        assert_error(call([1, 0, 3, 4, 1, 1], 0), "the index -1 is");
        assert_error(call([1; 6], 4), "the index 4 in input `arg1`");
    }
}

#[test]
fn an_error_that_main_returns_prints_its_message() {
    fn same(error: impl std::error::Error) {
        assert_eq!(format!("{error:?}"), error.to_string());
    }
    same(trace_fn(|x| x.sum("none"), shape![2; f32]).unwrap_err());
    same(Artifact::open("none.zmlc").unwrap_err());
    same(Weights::open("none.safetensors").unwrap_err());
}
