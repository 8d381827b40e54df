//! Rust callbacks inside compiled programs.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use serde::{Deserialize, Serialize};
use zmlc::{
    LoadOptions,
    custom::{AnyIn, AnyOut, CustomOp, In, InOut, OpError, Out, Print},
    prelude::*,
};

use crate::support::*;

/// Adds its state. A first element of -1 is an error, and -2 a panic.
struct Offset<const VERSION: u32 = 1>(i32);

impl<const VERSION: u32> CustomOp for Offset<VERSION> {
    const NAME: &'static str = "test.offset";
    const VERSION: u32 = VERSION;
    type Inputs<'a> = In<'a, i32>;
    type Outputs<'a> = Out<'a, i32>;
    type Attributes = ();

    fn cpu(&self, x: In<'_, i32>, mut y: Out<'_, i32>, (): ()) -> Result<(), OpError> {
        match x.first() {
            Some(-1) => return Err("minus one is not welcome".into()),
            Some(-2) => panic!("minus two is worse"),
            _ => y.iter_mut().zip(x.iter()).for_each(|(y, x)| *y = x + self.0),
        }
        Ok(())
    }
}

fn offset(len: usize) -> Program {
    trace_fn(|x| Offset::<1>::apply(x * 1, x.shape(), &()) * 1, shape![len; i32]).unwrap()
}

#[test]
fn errors_and_panics_come_back_and_the_executable_lives_on() {
    // XLA runs the small program on the caller's thread, and the large one on its own.
    for len in [1, 1 << 20] {
        let run = offset(len).compile(cpu()).unwrap().bind_op(Offset::<1>(10)).unwrap();
        let filled = |value| vector(&vec![value; len]);
        assert_error(
            run.call(filled(-1)),
            "custom op `test.offset` failed: minus one is not welcome",
        );
        assert_error(run.call(filled(-2)), "custom op `test.offset` panicked: minus two is worse");
        assert_error(
            run.launch(filled(-1)).and_then(|pending| pending.detach()?.to_array()),
            "not welcome",
        );
        assert_eq!(run.call(filled(5)).unwrap().to_array().unwrap(), filled(15));
    }
}

#[test]
fn executables_with_different_state_never_mix_it() {
    let unbound = offset(4096).compile(cpu()).unwrap();
    let bound = &[100, 200].map(|state| (state, unbound.bind_op(Offset::<1>(state)).unwrap()));
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                for (state, run) in bound.iter().cycle().skip(thread).take(200) {
                    assert_eq!(
                        run.call(vector(&[thread as i32; 4096])).unwrap().to_vec::<i32>().unwrap(),
                        [state + thread as i32; 4096]
                    );
                }
            });
        }
    });
}

/// [`Offset`] under another name, or with another dtype.
struct Mistaken<const IS_MISSPELT: bool>;

impl<const IS_MISSPELT: bool> CustomOp for Mistaken<IS_MISSPELT> {
    const NAME: &'static str = if IS_MISSPELT { "test.ofset" } else { "test.offset" };
    type Inputs<'a> = In<'a, i32>;
    type Outputs<'a> = Out<'a, f32>;
    type Attributes = ();

    fn cpu(&self, _: In<'_, i32>, _: Out<'_, f32>, (): ()) -> Result<(), OpError> {
        Err("it must not run".into())
    }
}

#[test]
fn an_op_that_is_missing_or_does_not_fit_fails_before_any_call() {
    let artifact = Artifact::builder().entry("f", &offset(1)).platform(cpu()).build().unwrap();
    let (plain, run) = (LoadOptions::default, artifact.load(cpu()).entry("f").unwrap());
    let (name, dtype) =
        ("`test.offset` is not bound\n  bound: `test.ofset`", "output 0 must be f32, but is i32");
    assert_error(run.bind_op(Mistaken::<true>), name);
    assert_error(run.bind_op(Mistaken::<false>), dtype);
    assert_error(artifact.load(cpu()).entry_point("f"), "`test.offset` is not bound");
    for (options, cause) in [
        (plain().strict(true), "`test.offset` is not bound"),
        (plain().bind_op(Mistaken::<true>), name),
        (plain().bind_op(Mistaken::<false>), dtype),
        (plain().bind_op(Offset::<2>(0)), "is bound in version 2"),
    ] {
        let loaded = artifact.load_with(cpu(), options);
        assert_error(loaded.entry("f"), cause);
        assert_error(loaded.entry_point("f"), cause);
    }
    let later = artifact.load_with(cpu(), plain().strict(true).bind_later()).entry("f").unwrap();
    let sum = later.bind_op(Offset::<1>(2)).unwrap().call(vector(&[1])).unwrap();
    assert_eq!(sum.item::<i32>().unwrap(), 3);
}

#[test]
fn an_op_must_be_bound_in_its_own_version() {
    let (program, x) = (offset(1), vector(&[1]));
    let artifact = Artifact::builder().entry("f", &program).platform(cpu()).build().unwrap();
    let run = artifact.load(cpu()).entry("f").unwrap();
    assert_error(run.call(&x), "custom op `test.offset` is not bound");
    assert_error(
        run.bind_op(Offset::<2>(0)),
        "is bound in version 2, but the program needs version 1",
    );
    let loaded = artifact.load_with(cpu(), LoadOptions::default().bind_op(Offset::<1>(6)));
    assert_eq!(loaded.entry("f").unwrap().call(&x).unwrap().item::<i32>().unwrap(), 7);

    // As plain text, the module no longer says beforehand what it calls.
    let text = cpu().compile_stablehlo(program.stablehlo().unwrap(), &Default::default()).unwrap();
    assert_error(text.call(&x), "custom op `test.offset` is not bound");
    assert_eq!(text.bind_op(Offset::<1>(1)).unwrap().call(&x).unwrap().item::<i32>().unwrap(), 2);

    let state = Arc::new(Offset::<1>(0));
    drop(run.bind_op(state.clone()).unwrap().call(&x));
    assert_eq!(Arc::strong_count(&state), 1, "the state outlived its executable");
}

#[test]
fn attributes_of_every_kind_arrive_intact() {
    #[derive(Debug, Clone, Serialize, Deserialize)]
    enum Mode {
        Plain,
        Scaled { by: f32 },
    }

    #[derive(Debug, Clone, Serialize, Deserialize)]
    struct Settings {
        flag: bool,
        integers: (i8, i64, u64),
        floats: (f32, f64, String),
        integer_lists: (Vec<i32>, Vec<u64>),
        float_lists: (Vec<f64>, Vec<f32>, [f64; 20]),
        words: Vec<Option<String>>,
        modes: [Mode; 2],
        maps: (BTreeMap<String, u8>, BTreeMap<String, u8>),
    }

    struct Record(Mutex<String>);

    impl CustomOp for Record {
        const NAME: &'static str = "test.record \"odd\"";
        const SIDE_EFFECTS: bool = true;
        type Inputs<'a> = ();
        type Outputs<'a> = ();
        type Attributes = Settings;

        fn cpu(&self, (): (), (): (), settings: Settings) -> Result<(), OpError> {
            *self.0.lock().unwrap() = format!("{settings:?}");
            Ok(())
        }
    }

    let settings = Settings {
        flag: true,
        integers: (-3, i64::MIN, u64::MAX),
        floats: (f32::NEG_INFINITY, 0.1, "quote \" slash \\ é \n \0".into()),
        integer_lists: (vec![1, -2], vec![u64::MAX]),
        float_lists: (vec![f64::NAN, 1e-300], vec![], [0.5; 20]),
        words: (0..12).map(|i| (i != 3).then(|| "w".repeat(i))).collect(),
        modes: [Mode::Plain, Mode::Scaled { by: 0.1 }],
        maps: ([("a b".into(), 1)].into(), [].into()),
    };
    let program = trace_fn(|()| Record::apply((), (), &settings), ()).unwrap();
    let artifact = Artifact::builder().entry("f", &program).platform(cpu()).build().unwrap();
    let record = Arc::new(Record(Mutex::default()));
    artifact.load(cpu()).entry("f").unwrap().bind_op(record.clone()).unwrap().call(()).unwrap();
    assert_eq!(*record.0.lock().unwrap(), format!("{settings:?}"));
}

/// Adds its first input to a total in place, and gives the old total's sum and a copy of each further input.
struct Accumulate(AtomicUsize);

impl CustomOp for Accumulate {
    const NAME: &'static str = "test.accumulate";
    type Inputs<'a> = (In<'a, f32>, Vec<AnyIn<'a>>);
    type Outputs<'a> = (Out<'a, f32>, InOut<'a, f32>, Vec<AnyOut<'a>>);
    type Attributes = ();

    fn cpu(
        &self,
        (x, rest): Self::Inputs<'_>,
        (mut sum, mut total, copies): Self::Outputs<'_>,
        (): (),
    ) -> Result<(), OpError> {
        self.0.store(total.as_ptr().addr(), Ordering::Relaxed);
        sum[0] += total.iter().sum::<f32>();
        total.iter_mut().zip(x.iter().rev()).for_each(|(total, x)| *total += x);
        copies
            .into_iter()
            .zip(rest)
            .for_each(|(mut copy, input)| copy.bytes_mut().copy_from_slice(input.bytes()));
        Ok(())
    }
}

#[test]
fn several_results_one_of_them_in_place() {
    let forward = |(x, total, matrix): (Tensor, Tensor, Tensor)| {
        let extra = vec![matrix.swap_axes(0, 1), x.gt(0), matrix.slice(0, ..0)];
        let copies: Vec<&Shape> = extra.iter().map(|input| input.shape()).collect();
        Accumulate::apply((x, extra), (shape![; f32], total, copies), &())
    };
    let program =
        trace_fn(forward, (shape![2; f32], donated(shape![2; f32]), shape![2, 3; i64])).unwrap();
    let state = Arc::new(Accumulate(AtomicUsize::new(0)));
    let run = program.compile(cpu()).unwrap().bind_op(state.clone()).unwrap();
    let total = cpu().upload(&vector(&[10f32, 20.0])).unwrap();
    let address = total.address().unwrap();
    let results = run.call((vector(&[0f32, 2.0]), total, ramp(shape![2, 3; i64]))).unwrap();
    let shown: Vec<String> = results
        .leaves()
        .into_iter()
        .map(|(_, buffer)| buffer.to_array().unwrap().to_string())
        .collect();
    assert_eq!(shown, ["30", "[12, 20]", "[[0, 3], [1, 4], [2, 5]]", "[false, true]", "[]"]);
    assert_eq!(state.0.load(Ordering::Relaxed), address, "the donated total was copied");

    // The same tensor as an input, as the in-place operand and in later use keeps its value.
    let aliased = |x: Tensor| Accumulate::apply(x, (shape![; f32], x), &()).1 * 100 + x;
    let run =
        trace_fn(aliased, shape![2; f32]).unwrap().compile(cpu()).unwrap().bind_op(state).unwrap();
    assert_eq!(run.call(vector(&[1f32, 2.0])).unwrap().to_vec::<f32>().unwrap(), [301.0, 302.0]);

    let misuse =
        |outputs: (Shape, Shape)| trace_fn(|x| Accumulate::apply(x, outputs, &()), shape![2; f32]);
    assert_error(misuse((shape![; f32], shape![2; f32])), "test.accumulate: output 1 is in place");
    assert_error(misuse((shape![; i32], shape![2; f32])), "output 0 must be f32, but is i32");
    assert_error(
        trace_fn(|x| Offset::<1>::apply((x, x), x.shape(), &()), shape![; i32]),
        "it has 1 input(s), but 2 were given",
    );
}

#[test]
fn print_runs_for_its_effect_alone_on_every_step_of_a_loop() {
    let forward = |x: Tensor| {
        x.convert(DType::I4).print("unused");
        while_loop(x.sum(0), |n| n.lt(5), |n| n.print("n") + 1)
    };
    let lines = Arc::new(Mutex::new(Vec::new()));
    let sink = lines.clone();
    let run = trace_fn(forward, shape![d = 2; i32]).unwrap().compile(cpu()).unwrap();
    run.bind_op(Print::to(move |line| sink.lock().unwrap().push(line.to_owned())))
        .unwrap()
        .call(vector(&[-1, 4]))
        .unwrap();
    let mut lines = lines.lock().unwrap().clone();
    lines.sort();
    assert_eq!(lines, ["n: i32[] = 3", "n: i32[] = 4", "unused: i4[d=2] = [-1, 4]"]);
}

#[test]
fn imported_stablehlo_calls_a_registered_target() {
    #[derive(Serialize, Deserialize)]
    struct Affine {
        scale: f32,
        offsets: Vec<i32>,
    }

    struct Foreign;

    impl CustomOp for Foreign {
        const NAME: &'static str = "test.foreign";
        type Inputs<'a> = In<'a, f32>;
        type Outputs<'a> = Out<'a, f32>;
        type Attributes = Affine;

        fn cpu(&self, x: In<'_, f32>, mut y: Out<'_, f32>, affine: Affine) -> Result<(), OpError> {
            y[0] = x[0] * affine.scale + affine.offsets.iter().sum::<i32>() as f32;
            Ok(())
        }
    }

    let module = "func.func @main(%x: tensor<f32>) -> tensor<f32> {
        %y = stablehlo.custom_call @test.foreign(%x) {api_version = 4 : i32,
            backend_config = {scale = 2.0 : f32, offsets = array<i32: 1, 2>}} : (tensor<f32>) -> tensor<f32>
        return %y : tensor<f32>
    }";
    assert_error(Program::from_stablehlo(module, cpu()), "test.foreign");
    cpu().register_target::<Foreign>().unwrap();
    let run = |module: String, x: f32| {
        Program::from_stablehlo(module, cpu())?
            .compile(cpu())?
            .bind_op(Foreign)?
            .call(x)?
            .item::<f32>()
            .map_err(zmlc::Error::from)
    };
    assert_eq!(run(module.into(), 10.0).unwrap(), 23.0);
    assert_error(run(module.replace("scale", "gain"), 0.0), "missing field `scale`");

    // A process that has not registered the target says so by name.
    let sandbox = Sandbox::new();
    Artifact::builder()
        .entry("f", &Program::from_stablehlo(module, cpu()).unwrap())
        .platform(cpu())
        .write(sandbox.path("f.zmlc"))
        .unwrap();
    Weights::from_arrays([("arg0", Array::scalar(0f32))]).save(sandbox.path("in")).unwrap();
    sandbox.zmlc("run f.zmlc --input in").fails(&["custom op `test.foreign` is not registered"]);
}

#[test]
fn the_example_converts_to_grey_also_from_an_artifact_in_a_fresh_process() {
    let sandbox = Sandbox::new();
    for args in ["--export grey.zmlc", "--load grey.zmlc"] {
        let printed = sandbox.example("custom_call", args).succeeds();
        assert_eq!(printed.out, format!("grey: {:?}\npixels converted: 12\n", [176; 12]));
        assert!(
            printed.err.contains("input: u8[pixel=12, rgb=3] =\n[[255, 170, 0],\n"),
            "{}",
            printed.err
        );
    }
    Weights::from_arrays([("arg0", Array::zeros(shape![12, 3; u8]).unwrap())])
        .save(sandbox.path("in"))
        .unwrap();
    sandbox.zmlc("run grey.zmlc --input in").fails(&["custom op `example.grey` is not bound"]);
    assert!(
        sandbox
            .zmlc("inspect grey.zmlc")
            .succeeds()
            .out
            .contains("needs the custom op example.grey, version 1")
    );
}

#[test]
fn a_layer_runs_its_op_where_that_is_bound_and_its_plain_ops_elsewhere() {
    use zmlc::custom::{CustomOp, In, OpError, Out};

    /// It is a little off, to be told from the plain ops.
    struct Triple;

    impl CustomOp for Triple {
        const NAME: &'static str = "test.triple";
        type Inputs<'a> = In<'a, f32>;
        type Outputs<'a> = Out<'a, f32>;
        type Attributes = f32;

        fn cpu(&self, x: In<'_, f32>, mut y: Out<'_, f32>, error: f32) -> Result<(), OpError> {
            y.iter_mut().zip(x.iter()).for_each(|(y, x)| *y = 3.0 * x + error);
            Ok(())
        }
    }

    let program =
        trace_fn(|x: Tensor| Triple::apply_or(x + 1, &0.5, |x| x * 3) * 2, shape![2; f32]).unwrap();
    let artifact = Artifact::builder().entry("main", &program).build().unwrap();
    let result = |model: zmlc::LoadedArtifact| {
        model
            .entry_point("main")
            .unwrap()
            .call(vector(&[1f32, 2.0]))
            .unwrap()
            .to_vec::<f32>()
            .unwrap()
    };
    assert_eq!(result(artifact.load(cpu())), [12.0, 18.0]);
    assert_eq!(result(as_on_a_gpu(&artifact, cpu())), [12.0, 18.0]);
    let bound = artifact
        .load_with(cpu(), zmlc::LoadOptions::default().bind_op(std::sync::Arc::new(Triple)));
    assert_eq!(
        result(bound),
        if platform_kind() == zmlc::PlatformKind::Cpu { [13.0, 19.0] } else { [12.0, 18.0] }
    );
}
