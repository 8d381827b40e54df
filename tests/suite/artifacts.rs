//! Building, loading and damaging artifacts.

use zmlc::{
    LoadOptions,
    prelude::*,
    runtime::{
        Form,
        internal::{self, LoweredRecord, Manifest, Writer},
    },
};

use crate::support::*;

#[derive(Module)]
struct Recurrent {
    #[axes(out, d)]
    weight: Tensor,
}

#[derive(Tree)]
struct State {
    hidden: Tensor,
    steps: Tensor,
}

impl Recurrent {
    fn start(&self, x: Tensor) -> State {
        State { hidden: self.weight.dot(x, "d").rename("out", "d"), steps: Tensor::new(1) }
    }

    fn step(&self, (gain, state): (Tensor, State)) -> (Tensor, State) {
        let hidden = self.start(state.hidden).hidden * gain;
        (hidden.sum("d"), State { hidden, steps: state.steps + 1 })
    }
}

const WIDTH: usize = 64;

/// The weight is twice the identity, and large enough to be shared instead of copied.
fn recurrent() -> (Weights, Program, Program) {
    let diagonal = (0..WIDTH * WIDTH).map(|at| if at % (WIDTH + 1) == 0 { 2 } else { 0 });
    let weight = Array::from_scalars(shape![WIDTH, WIDTH; f32], diagonal).unwrap();
    let weights = Weights::from_arrays([("weight", weight), ("spare", Array::scalar(0u8))]);
    let model = Recurrent::from_weights(&weights).unwrap();
    let state = State {
        hidden: Tensor::placeholder(shape![d = WIDTH; f32]),
        steps: Tensor::placeholder(shape![; i32]),
    };
    let start = trace(&model, Recurrent::start, shape![d = WIDTH; f32]).unwrap();
    let step = trace(&model, Recurrent::step, (shape![; f32], donated(state))).unwrap();
    (weights, start, step)
}

fn assert_state_flows(start: &Executable, step: &Executable) {
    let state = start.call(vector(&[1f32; WIDTH])).unwrap();
    let address = |state: &Value| state.get("hidden").unwrap().buffer().unwrap().address().unwrap();
    let first = address(&state);
    assert_error(step.call((1f32, &state)), "`arg1.hidden` is donated");
    let [_, state] = step.call((1f32, state)).unwrap().unpack().unwrap();
    let [sum, state] = step.call((3f32, state)).unwrap().unpack().unwrap();
    assert_eq!(sum.item::<f32>().unwrap(), 24.0 * WIDTH as f32);
    assert_eq!(state.get("steps").unwrap().item::<i32>().unwrap(), 3);
    assert_eq!(address(&state), first, "the state left its place on the device");
    let [sum, _] = step.call((1f32, step.zeros("arg1").unwrap())).unwrap().unpack().unwrap();
    assert_eq!(sum.item::<f32>().unwrap(), 0.0);
}

#[test]
fn two_entries_share_one_upload_and_pass_a_struct_on_the_device() {
    let (weights, start, step) = recurrent();
    let params = cpu().upload(&weights).unwrap();
    let [compiled_start, compiled_step] =
        [&start, &step].map(|program| program.compile(cpu()).unwrap().bind(&params).unwrap());
    assert_state_flows(&compiled_start, &compiled_step);

    let file = tempfile::NamedTempFile::new().unwrap();
    let report = Artifact::builder()
        .entry("start", &start)
        .entry("step", &step)
        .weights(&weights)
        .platform(cpu())
        .write(&file)
        .unwrap();
    assert_eq!(report.unused_weights, ["spare"]);
    assert_eq!(report.size, file.path().metadata().unwrap().len());

    let artifact = Artifact::open(&file).unwrap();
    let model = artifact.load_with(cpu(), LoadOptions::default().strict(true));
    assert_eq!(
        (artifact.weights().len(), model.params().iter().len()),
        (1, 0),
        "entries load lazily"
    );
    let start = model.entry("start").unwrap();
    let uploaded = model.params();
    assert_state_flows(&start, &model.entry("step").unwrap());
    let weight = uploaded.get("weight").unwrap();
    assert!(
        std::ptr::eq(weight, model.params().get("weight").unwrap()),
        "the second entry uploaded again"
    );
    assert_eq!(
        weight.address().unwrap(),
        artifact.weight("weight").unwrap().bytes().as_ptr().addr(),
        "the mapping was copied"
    );
    assert_error(model.entry("stop"), "there is no entry `stop`\n  there are: `start`, `step`");
}

#[test]
fn weights_may_stay_outside_and_are_checked_when_stored() {
    let (weights, start, _) = recurrent();
    let build = |weights: Option<Weights>| {
        let mut builder = Artifact::builder();
        weights
            .iter()
            .fold(builder.entry("start", &start).target("portable").unwrap(), |builder, weights| {
                builder.weights(weights)
            })
            .build()
    };
    let bare = build(None).unwrap();
    assert_error(
        bare.load(cpu()).entry("start"),
        "stores no weights, and its program takes `weight`",
    );
    assert_error(bare.load(cpu()).entry_point("start"), "stores no weights");
    let later = zmlc::LoadOptions::default().bind_later();
    let unbound = bare.load_with(cpu(), later).entry("start").unwrap();
    assert_error(unbound.call(vector(&[1f32; WIDTH])), "not bound");
    let state = unbound
        .bind(&cpu().upload(&weights).unwrap())
        .unwrap()
        .call(vector(&[1f32; WIDTH]))
        .unwrap();
    assert_eq!(state.get("hidden").unwrap().to_vec::<f32>().unwrap(), [2.0; WIDTH]);

    let only = |name| Some(Weights::from_arrays([(name, Array::scalar(0f32))]));
    assert_error(build(only("weights")), "no weight `weight`");
    assert_error(build(only("weight")), "expected: f32[out=64, d=64]");
}

#[test]
fn buckets_and_assets() {
    let programs = [2, 4].map(|n| trace_fn(|x| x.sum(0), shape![n = n; i32]).unwrap());
    let artifact = Artifact::builder()
        .buckets("sum", &programs)
        .asset("note.txt", "hello")
        .platform(cpu())
        .build()
        .unwrap();
    let model = artifact.load(cpu());
    assert_eq!(
        model
            .entry_for("sum", &[shape![4; i32]])
            .unwrap()
            .call(ramp(shape![4; i32]))
            .unwrap()
            .item::<i32>()
            .unwrap(),
        6
    );
    assert_error(model.entry_for("sum", &[shape![3; i32]]), "`n` = 2 or 4");
    assert_error(model.entry("sum"), "several buckets");
    assert_eq!(artifact.asset("note.txt").unwrap(), "hello");

    assert_error(Artifact::builder().build(), "at least one entry");
    assert_error(
        Artifact::builder().entry("f", &programs[0]).entry("f", &programs[1]).build(),
        "entry `f` is added twice",
    );
    assert_error(
        Artifact::builder().buckets("f", [&programs[0]; 2]).build(),
        "the same input shapes",
    );
    assert_error(Artifact::builder().target("gpu"), "the targets are cpu, ");
}

/// An artifact whose native, lowered and portable forms add 1, 2 and 3, so that a result tells which ran.
fn three_forms(edit: impl FnOnce(&mut Manifest)) -> Result<Artifact, zmlc::runtime::Error> {
    let [native, lowered, portable] =
        [1, 2, 3].map(|n| trace_fn(|x| x + n, shape![; i32]).unwrap());
    let built = Artifact::builder().entry("f", &native).platform(cpu()).build().unwrap();
    let (mut manifest, mut writer) = (built.manifest().clone(), Writer::default());
    let bucket = &mut manifest.entries[0].buckets[0];
    bucket.native[0].section =
        writer.add("native".into(), built.section(bucket.native[0].section).unwrap());
    bucket.portable = writer.add("portable".into(), portable.stablehlo().unwrap().into());
    let section = writer.add("lowered".into(), lowered.stablehlo().unwrap().into());
    bucket.lowered.push(LoweredRecord { platform: "cpu".into(), kernels: 0, section });
    edit(&mut manifest);
    Artifact::from_bytes(writer.to_bytes(&internal::ARTIFACT, &manifest).unwrap())
}

#[test]
fn native_code_that_the_plugin_refuses_is_passed_over() {
    let spoiled = three_forms(|manifest| {
        let bucket = &mut manifest.entries[0].buckets[0];
        bucket.native[0].section = bucket.portable;
    });
    let (spoiled, strict) = (spoiled.unwrap(), LoadOptions::default().strict(true));
    assert_eq!(spoiled.load(cpu()).entry("f").unwrap().call(0).unwrap().item::<i32>().unwrap(), 2);
    assert_error(
        spoiled.load_with(cpu(), strict).entry("f"),
        "a plugin that takes its code for cpu",
    );
}

#[test]
fn an_earlier_releases_convolution_without_an_algorithm_is_never_loaded() {
    let earlier = three_forms(|manifest| {
        let calls = &mut manifest.entries[0].buckets[0].native[0].contents.custom_calls;
        calls.insert("__cudnn$convForward".into(), 1);
    });
    assert_eq!(earlier.unwrap().load(cpu()).entry("f").unwrap().form(), Some(Form::Lowered));
}

#[test]
fn loading_tries_native_then_lowered_then_portable() {
    let run = |artifact: &Artifact| {
        let f = artifact.load(cpu()).entry("f").unwrap();
        (f.form().unwrap(), f.was_compiled(), f.call(0).unwrap().item::<i32>().unwrap())
    };
    assert_eq!(run(&three_forms(|_| {}).unwrap()), (Form::Native, false, 1));

    type Spoil = fn(&mut internal::NativeRecord);
    let plugin = format!(
        "it needs:  cpu plugin build 0123\n  this host: cpu plugin build {}",
        cpu().plugin().id().unwrap()
    );
    let mismatches: [(Spoil, &str); 7] = [
        (|native| native.needs.topology = Some("2x4x1".into()), "it needs:  the topology 2x4x1"),
        (|native| native.needs.plugin = "0123".into(), &plugin),
        (|native| _ = native.needs.features.insert("avx9".into()), "without avx9"),
        (|native| native.needs.device = "riscv64".into(), "it needs:  riscv64"),
        (
            |native| native.needs.platform = "npu".into(),
            "it needs:  the npu platform\n  this host: the cpu platform",
        ),
        (
            |native| native.needs.devices = 4,
            "it needs:  4 cpu device(s)\n  this host: 1 cpu device(s)",
        ),
        (|native| native.kernels = 99, "version 99 of zmlc's kernels"),
    ];
    for (spoil, reason) in mismatches {
        let artifact =
            three_forms(|manifest| spoil(&mut manifest.entries[0].buckets[0].native[0])).unwrap();
        assert_eq!(run(&artifact), (Form::Lowered, true, 2), "{reason}");
        assert_error(
            artifact.load_with(cpu(), LoadOptions::default().strict(true)).entry("f"),
            reason,
        );
    }

    for (platform, kernels) in [("cuda", 0), ("cpu", 99)] {
        let artifact = three_forms(|manifest| {
            let bucket = &mut manifest.entries[0].buckets[0];
            bucket.native.clear();
            (bucket.lowered[0].platform, bucket.lowered[0].kernels) = (platform.into(), kernels);
        });
        assert_eq!(run(&artifact.unwrap()), (Form::Portable, true, 3));
    }
    assert_error(
        three_forms(|manifest| manifest.requires.push("teleport".into())),
        "uses `teleport`, which this zmlc does not know",
    );
}

#[test]
fn every_flipped_byte_and_every_truncation_is_caught() {
    let weights = Weights::from_arrays([("w", ramp(shape![3; f32]))]);
    let program = trace_fn(|x| x + Tensor::weight("w", shape![3; f32]), shape![3; f32]).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    Artifact::builder()
        .entry("f", &program)
        .weights(&weights)
        .platform(cpu())
        .write(&file)
        .unwrap();
    let whole = std::fs::read(&file).unwrap();
    let check = |bytes: Vec<u8>| Artifact::from_bytes(bytes).and_then(|artifact| artifact.verify());
    check(whole.clone()).unwrap();

    for at in 0..whole.len() {
        assert_error(check(whole[..at].to_vec()), "truncated");
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        assert!(check(flipped).is_err(), "a flip in byte {at} went unnoticed");
    }
    assert_error(check([&whole[..], b"\n"].concat()), "1 bytes after its end");
    assert_error(
        check([&whole[..8], &[2, 0, 0, 0], &whole[12..]].concat()),
        "has format version 2, and this zmlc reads up to version 1",
    );

    // Loading checks the sections that it uses, without `verify`.
    let mut flipped = whole;
    let weight = ramp(shape![3; f32]);
    let at = flipped.windows(12).position(|window| window == weight.bytes()).unwrap();
    flipped[at] ^= 1;
    assert_error(
        Artifact::from_bytes(flipped).unwrap().load(cpu()).entry("f"),
        "the checksum of its section `weights/w` is wrong",
    );
}

/// XLA uses LZCNT here, which the target lacks, so the program is compiled twice.
#[test]
#[cfg(target_arch = "x86_64")]
fn holding_code_to_its_level_leaves_stderr_to_the_program() {
    let program = trace_fn(|x| x.leading_zeros(), shape![; u64]).unwrap();
    let mut builder = Artifact::builder();
    builder.entry("f", &program).target("cpu:x86-64-v2").unwrap().platform(cpu());
    let needs_lzcnt = |builder: &zmlc::ArtifactBuilder| {
        let artifact = builder.build().unwrap();
        let bucket = artifact.entry("f").unwrap().buckets().next().unwrap();
        bucket.native_code().flat_map(|code| code.features()).any(|name| name == "lzcnt")
    };

    let stderr = || std::fs::read_link("/proc/self/fd/2").unwrap();
    let before = stderr();
    std::thread::scope(|scope| {
        let building = scope.spawn(|| assert!(!needs_lzcnt(&builder)));
        while !building.is_finished() {
            assert_eq!(stderr(), before);
            std::thread::yield_now();
        }
    });
    assert!(!needs_lzcnt(builder.around_recompiling(|compile| compile())));
    assert!(needs_lzcnt(builder.around_recompiling(|_| ())));
}
