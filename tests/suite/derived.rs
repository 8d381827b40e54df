//! Derived weights, with plans and StableHLO that are written by hand.

use std::sync::Arc;

use zmlc::{
    CompileOptions, LoadOptions,
    prelude::*,
    runtime::{
        Form, Output, Parameter, Params, Role, Signature,
        internal::{self, BucketRecord, LoweredRecord, Source, Writer},
    },
};
use zmlc_kernel_abi::{Argument, Derivation, Float, Plan, Step, UnaryStep};

use crate::support::*;

/// `x` plus the transpose of the square weight `w`, which comes after `unused` others. The program
/// takes only `x` and the transpose.
fn source(side: usize, unused: &[&str]) -> Source {
    let square = shape![side, side; f32];
    let weights =
        unused.iter().chain(&["w"]).map(|&name| Parameter::new(name, square.clone(), Role::Weight));
    let parameters =
        [Parameter::new("arg0", square.clone(), Role::Input)].into_iter().chain(weights);
    let signature =
        Signature::new(parameters.collect(), vec![Output::new("result0", square.clone())]);
    let step = |derivation, operands| Step {
        derivation,
        operands,
        float: Some(Float::F32),
        sizes: vec![side; 2],
    };
    let steps = vec![
        step(Derivation::Weight(1 + unused.len()), vec![]),
        step(Derivation::View { start: 0, strides: vec![1, side as i64] }, vec![0]),
    ];
    let code = "func.func @main(%x: T, %w: T) -> T {
        %y = stablehlo.add %x, %w : T
        return %y : T
    }"
    .replace('T', &format!("tensor<{side}x{side}xf32>"));
    Source {
        code: code.clone().into(),
        essence: code.into(),
        signature: signature.unwrap(),
        options: CompileOptions::default(),
        kernels: 0,
        plan: Some(Arc::new(Plan {
            workspace: 0,
            steps,
            arguments: vec![Argument::Parameter(0), Argument::Derived(1)],
        })),
    }
}

fn edited(source: Source, edit: impl FnOnce(&mut Plan)) -> Source {
    let mut plan = Plan::clone(source.plan.as_ref().unwrap());
    edit(&mut plan);
    Source { plan: Some(Arc::new(plan)), ..source }
}

fn result(executable: &Executable) -> Vec<f32> {
    let zeros = executable.zeros("arg0").unwrap();
    executable.call(zeros).unwrap().to_vec().unwrap()
}

fn in_use(platform: &Platform) -> u64 {
    platform.default_device().memory_stats().in_use
}

const TRANSPOSED: [f32; 4] = [0.0, 2.0, 1.0, 3.0];

#[test]
fn programs_share_what_they_derive_from_one_params_until_it_changes() {
    let platform = Platform::new(&options().cpu_devices(2)).unwrap();
    let [short, long] = [source(2, &[]), source(2, &["spare"])]
        .map(|it| internal::compile(&platform, &it).unwrap());
    let weights = Weights::from_arrays(["w", "spare"].map(|name| (name, ramp(shape![2, 2; f32]))));
    let mut params = long.upload_weights(&weights).unwrap();
    let bound = [short.bind(&params).unwrap(), long.bind(&params.clone()).unwrap()];
    assert_eq!(bound.each_ref().map(result), [TRANSPOSED; 2]);
    assert_eq!(in_use(&platform), 3 * 16, "two weights and one transpose");
    assert_eq!(bound[1].signature().weights().count(), 2);
    let mut profiler = bound[0].profiler().unwrap();
    assert_eq!(
        profiler.call(ramp(shape![2, 2; f32])).unwrap().to_vec::<f32>().unwrap(),
        [0.0, 3.0, 3.0, 6.0]
    );

    let filled =
        |value| platform.upload(&Array::new(shape![2, 2; f32], &[value; 4]).unwrap()).unwrap();
    params.insert("w", filled(7f32));
    let sevens = short.bind(&params).unwrap();
    params.merge(&Params::from_iter([("w", filled(8f32))]));
    assert_eq!([result(&sevens), result(&short.bind(&params).unwrap())], [[7.0; 4], [8.0; 4]]);
    assert_eq!(result(&bound[0]), TRANSPOSED);

    let second = &platform.devices()[1];
    let moved = bound[0].on(second).unwrap();
    assert_error(moved.call(ramp(shape![2, 2; f32])), "weight `w` is not bound");
    assert_error(moved.bind(&params), "weight `w` is on cpu:0");
    assert_eq!(result(&moved.bind(&second.upload(&weights).unwrap()).unwrap()), TRANSPOSED);

    let loaded = platform.deserialize(short.serialize().unwrap()).unwrap();
    assert_eq!(result(&loaded.bind(&params).unwrap()), [8.0; 4]);
    params.insert("w", platform.upload(&ramp(shape![4; f32])).unwrap());
    assert_error(short.bind(&params), "weight `w` must be f32[2, 2], but is f32[4]");
    drop((params, bound, profiler, sevens));
    assert_eq!(in_use(&platform), 0);
}

#[test]
fn a_program_may_take_more_than_its_signature_has() {
    let mut source = edited(source(2, &[]), |plan| {
        plan.steps[0].derivation = Derivation::Constant(ramp(shape![4; f32]).bytes().to_vec());
    });
    let (inputs, outputs) = (source.signature.inputs().cloned(), source.signature.outputs());
    source.signature = Signature::new(inputs.collect(), outputs.to_vec()).unwrap();
    let platform = Platform::new(&options().cpu_devices(2)).unwrap();
    let executable = internal::compile(&platform, &source).unwrap();
    assert_eq!(
        [result(&executable), result(&executable.on(&platform.devices()[1]).unwrap())],
        [TRANSPOSED; 2]
    );
}

#[test]
fn a_failure_leaves_nothing_on_the_device() {
    let platform = Platform::new(&options().memory_limit(31)).unwrap();
    let params = platform.upload(&Weights::from_arrays([("w", ramp(shape![2, 2; f32]))])).unwrap();
    let executable = internal::compile(&platform, &source(2, &[])).unwrap();
    assert_error(executable.bind(&params), "cannot derive the weights within the memory limit");
    assert_eq!(in_use(&platform), 16);

    // The first argument is on the device by the time that the second finds its source damaged.
    let both = edited(source(2, &["spare"]), |plan| {
        plan.steps.push(Step { derivation: Derivation::Weight(1), ..plan.steps[0].clone() });
        plan.arguments.push(Argument::Derived(2));
    });
    let mut bytes = file(&both, |_| {});
    let spare = stored("spare", 2);
    let at = bytes.windows(16).position(|window| window == spare.bytes()).unwrap();
    bytes[at] ^= 1;
    let platform = Platform::new(&options()).unwrap();
    let model = Artifact::from_bytes(bytes).unwrap().load(&platform);
    assert_error(model.entry("f"), "the checksum of its section `spare` is wrong");
    let stats = platform.default_device().memory_stats();
    assert_eq!((stats.in_use, stats.peak, model.params().iter().len()), (0, 32, 0));

    let outside = edited(source(2, &[]), |plan| plan.steps[1].sizes[0] = 3);
    assert_error(
        internal::compile(cpu(), &outside),
        "step 1 is f32[3, 2], which is not a view within f32[2, 2]",
    );
}

fn stored(name: &str, side: usize) -> Array {
    let first = if name == "w" { 0.0 } else { 100.0 };
    Array::new(shape![side, side; f32], &Vec::from_iter((0..side * side).map(|n| first + n as f32)))
        .unwrap()
}

/// An artifact whose entries `f` and `g` both have `source` as their lowered form. Their portable
/// form does not transpose, so that a result tells which ran.
fn file(source: &Source, edit: impl FnOnce(&mut BucketRecord)) -> Vec<u8> {
    let mut writer = Writer::default();
    let code = writer.add("code".into(), source.code.clone());
    let plan = writer.add("plan".into(), source.plan.as_ref().unwrap().encode().into());
    let mut bucket = BucketRecord {
        on_device: Default::default(),
        signature: source.signature.clone(),
        options: CompileOptions::default(),
        portable: code,
        lowered: vec![LoweredRecord {
            platform: "cpu".into(),
            kernels: source.version(),
            section: code,
        }],
        native: Vec::new(),
        plans: [("cpu".to_owned(), plan)].into(),
    };
    edit(&mut bucket);
    let entry =
        |name: &str| internal::EntryRecord { name: name.into(), buckets: vec![bucket.clone()] };
    let weights =
        source.signature.weights().map(|Parameter { name, shape, .. }| internal::WeightRecord {
            name: name.clone(),
            shape: shape.clone(),
            encoding: internal::PLAIN.into(),
            section: writer.add(name.clone(), stored(name, shape.dims()[0].size()).bytes().clone()),
        });
    let manifest = internal::Manifest {
        entries: vec![entry("f"), entry("g")],
        weights: weights.collect(),
        ..Default::default()
    };
    writer.to_bytes(&internal::ARTIFACT, &manifest).unwrap().into()
}

#[test]
fn an_artifact_keeps_its_plan_and_holds_one_copy_of_each_weight() {
    let lowered = Artifact::from_bytes(file(&source(2, &[]), |_| {})).unwrap();
    let rebuild = |base, target| {
        Artifact::builder().include(base).platform(cpu()).target(target).unwrap().build().unwrap()
    };
    let native = rebuild(&lowered, "cpu");
    let copied = rebuild(&native, "portable");
    assert_eq!(copied.manifest().entries[0].buckets[0].native[0].kernels, Plan::VERSION);
    for (artifact, form) in
        [(&lowered, Form::Lowered), (&native, Form::Native), (&copied, Form::Native)]
    {
        let platform = Platform::new(&options()).unwrap();
        let model = artifact.load(&platform);
        let entries = ["f", "g"].map(|name| model.entry(name).unwrap());
        assert_eq!(platform.default_device().memory_stats().peak, 16);
        assert_eq!(
            (entries[0].form(), entries.each_ref().map(result)),
            (Some(form), [TRANSPOSED; 2].map(Vec::from))
        );

        let params = model.params();
        assert_eq!(params.get("w").unwrap().to_vec::<f32>().unwrap(), [0.0, 1.0, 2.0, 3.0]);
        assert!(std::ptr::eq(params.get("w").unwrap(), model.params().get("w").unwrap()));
        let rebound = entries[0].bind(&params).unwrap();
        assert_eq!(in_use(&platform), 32);
        drop(params);
        assert_eq!((in_use(&platform), result(&rebound)), (16, TRANSPOSED.to_vec()));
    }

    let mut manifest = native.manifest().clone();
    let mut writer = Writer::default();
    let sections =
        (0..).map_while(|id| native.section(serde_json::from_value(id.into()).unwrap()).ok());
    sections.for_each(|content| _ = writer.add(String::new(), content));
    manifest.entries[0].buckets[0].plans.clear();
    let lost =
        Artifact::from_bytes(writer.to_bytes(&internal::ARTIFACT, &manifest).unwrap()).unwrap();
    assert_eq!(lost.load(cpu()).entry("f").unwrap().form(), Some(Form::Portable));
    assert_error(
        lost.load_with(cpu(), LoadOptions::default().strict(true)).entry("f"),
        "without its derived weights",
    );
}

#[test]
fn a_damaged_plan_in_an_artifact_is_an_error() {
    let load = |bytes| Artifact::from_bytes(bytes).unwrap().load(cpu()).entry("f");
    let unreadable =
        file(&source(2, &[]), |bucket| _ = bucket.plans.insert("cpu".into(), bucket.portable));
    assert_error(
        load(unreadable),
        "the artifact is damaged: its plan of derived weights is unreadable",
    );
    let misfit =
        edited(source(2, &[]), |plan| plan.steps[1].derivation = Derivation::Unary(UnaryStep::Abs));
    let misfit = edited(misfit, |plan| plan.steps[1].operands.clear());
    assert_error(
        load(file(&misfit, |_| {})),
        "the artifact is damaged: in its plan of derived weights, step 1 cannot have 0",
    );
}

#[test]
fn the_pages_of_a_consumed_source_are_given_back() {
    const SIDE: usize = 1500;
    let sandbox = Sandbox::new();
    sandbox.write("big.zmlc", file(&source(SIDE, &[]), |_| {}));
    let artifact = Artifact::open(sandbox.path("big.zmlc")).unwrap();
    let resident_kib = || {
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let path = sandbox.path("big.zmlc").canonicalize().unwrap();
        let is_its_snapshot = |line: &str| {
            let mapped = std::path::Path::new(line.find('/').map_or("", |at| &line[at..]));
            mapped.with_extension("source").read_link().is_ok_and(|source| source == path)
        };
        let mut lines = smaps.lines().skip_while(|line| !is_its_snapshot(line));
        let figure = lines.find_map(|line| line.strip_prefix("Rss:")).unwrap();
        figure.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    let f = artifact.load(cpu()).entry("f").unwrap();
    assert!(resident_kib() < 256, "{} KiB of the file are resident", resident_kib());
    assert_eq!(result(&f)[SIDE * SIDE - 2], (SIDE * SIDE - 1 - SIDE) as f32);
    assert!(artifact.weight("w").unwrap() == stored("w", SIDE));
    assert!(resident_kib() > SIDE * SIDE * 4 / 1024 / 2);
}
