//! Damaged files, kills, full disks, shared caches, long runs and odd orders of dropping.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use zmlc::{LoadOptions, nn::Linear, prelude::*, runtime::Error};

use crate::support::*;

/// A layer that takes a kernel, with `rows` rows of weights.
fn layer(rows: usize) -> (Program, Weights) {
    let weights = Weights::from_arrays([("weight", ramp(shape![rows, 16; f32]))]);
    let forward = |layer: &Linear, x| layer.forward(x).tanh() + layer.forward(x);
    (trace(&Linear::from_weights(&weights).unwrap(), forward, shape![16; f32]).unwrap(), weights)
}

fn write_layer(sandbox: &Sandbox, name: &str, rows: usize, target: &str) {
    let (program, weights) = layer(rows);
    let mut builder = Artifact::builder();
    builder.entry("f", &program).weights(&weights).asset("note", "unused").platform(cpu());
    builder.target(target).unwrap().write(sandbox.path(name)).unwrap();
    Weights::from_arrays([("arg0", ramp(shape![16; f32]))]).save(sandbox.path("in")).unwrap();
}

#[test]
fn a_thousand_flips_and_truncations_give_a_named_error_or_the_right_result() {
    let sandbox = Sandbox::new();
    write_layer(&sandbox, "m.zmlc", 20, "cpu");
    let run = |bytes: Vec<u8>| {
        Artifact::from_bytes(bytes)?
            .load(cpu())
            .entry("f")?
            .call(ramp(shape![16; f32]))?
            .to_vec::<f32>()
    };
    let (whole, mut rng) = (sandbox.read("m.zmlc"), fastrand::Rng::with_seed(0));
    let (expected, mut outcomes) = (run(whole.clone()).unwrap(), std::collections::BTreeSet::new());
    let parts = [
        "truncated",
        "its prefix",
        "its manifest",
        "`entries/f/0/native/cpu`",
        "`weights/weight`",
        "not a zmlc artifact",
        "format version",
    ];
    for case in 0..1000 {
        // The prefix is a small part of the file, so it gets more than its share.
        let (mut damaged, at) =
            (whole.clone(), rng.usize(..if case % 10 == 0 { 64 } else { whole.len() }));
        if case % 4 == 3 {
            damaged.truncate(at);
        } else {
            damaged[at] ^= 1 << rng.u8(..8);
        }
        outcomes.insert(match run(damaged).map_err(|error| error.to_string()) {
            Ok(result) => (result == expected).then_some("right").expect("a wrong result"),
            Err(error) => parts
                .into_iter()
                .find(|part| error.contains(part))
                .unwrap_or_else(|| panic!("byte {at}: {error}")),
        });
    }
    assert_eq!(outcomes.len(), parts.len() + 1, "only {outcomes:?} came up");
}

#[test]
fn a_newer_format_is_refused_in_either_mode() {
    let sandbox = Sandbox::new();
    write_layer(&sandbox, "m.zmlc", 1, "cpu");
    let mut newer = sandbox.read("m.zmlc");
    newer[8] += 1;
    sandbox.write("m.zmlc", newer);
    for mode in ["", "--strict"] {
        sandbox
            .zmlc(&format!("run m.zmlc --input in {mode}"))
            .fails(&["format version 2", "upgrade zmlc"]);
    }
}

#[test]
fn no_name_can_break_into_a_module() {
    let name = "w\"} : () -> ()\n\u{1b}[2J\\00%0";
    let weights = Weights::from_arrays([(name, ramp(shape![2, 16; f32]))]);
    let weight = Tensor::load(&weights.at(name), &()).unwrap().named([name, "d"]);
    let program = trace_fn(|x| x.dot(weight, "d").print(name), shape![d = 16; f32]).unwrap();
    assert!(!program.stablehlo().unwrap().contains('\u{1b}'));
    let executable =
        program.compile(cpu()).unwrap().bind(&cpu().upload(&weights).unwrap()).unwrap();
    assert_eq!(
        executable.call(ramp(shape![16; f32])).unwrap().to_vec::<f32>().unwrap(),
        [1240.0, 3160.0]
    );

    let mesh = zmlc::Mesh::new([(name, 2)]).unwrap();
    let sharded = trace_fn(|x| x + 1, Shape::new(DType::F32, [(name, 2)])).unwrap();
    let sharded = sharded.sharded(&zmlc::Sharding::new(mesh).split(name, name)).unwrap();
    assert!(!sharded.stablehlo().unwrap().contains("[2J"));
}

fn names(sandbox: &Sandbox, folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(sandbox.path(folder)).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_kill_while_writing_leaves_the_old_artifact() {
    let sandbox = Sandbox::new();
    write_layer(&sandbox, "large.zmlc", 1 << 16, "portable");
    std::fs::create_dir(sandbox.path("out")).unwrap();
    sandbox.write("out/m.zmlc", "old");
    // The kernel kills a process that writes past its limit, which stops it in the middle of the file.
    let mut limited = sandbox.command("prlimit", "--fsize=1000000 --core=0");
    limited
        .arg(env!("CARGO_BIN_EXE_zmlc"))
        .args("compile large.zmlc -o out/m.zmlc --target portable".split(' '));
    limited.fails(&["SIGXFSZ"]);
    assert_eq!(sandbox.read("out/m.zmlc"), b"old");
    sandbox.zmlc("compile large.zmlc -o out/m.zmlc --target portable").succeeds();
    sandbox.zmlc("verify out/m.zmlc").succeeds();
}

#[test]
fn a_full_disk_leaves_the_old_artifact_and_does_not_stop_a_run() {
    let sandbox = Sandbox::new();
    write_layer(&sandbox, "large.zmlc", 1 << 16, "portable");
    std::fs::create_dir(sandbox.path("small")).unwrap();
    let on_small_disk = |script: &str| {
        let script = format!(
            "mount -t tmpfs -o size=64k none small && printf old > small/m.zmlc && {script}"
        );
        let mut command = unshared(&sandbox, "m");
        command.args(["sh", "-c", &script, env!("CARGO_BIN_EXE_zmlc")]);
        command
    };
    let printed = on_small_disk(
        r#"! "$0" compile large.zmlc -o small/m.zmlc && ls -A small && cat small/m.zmlc"#,
    )
    .succeeds();
    assert!(printed.err.contains("cannot write small/m.zmlc: No space left"), "{}", printed.err);
    assert_eq!(printed.out, "m.zmlc\nold");
    let filled = r#"! cat /dev/zero > small/rest; ZMLC_HOME=small "$0" run large.zmlc --input in"#;
    assert!(on_small_disk(filled).succeeds().out.starts_with("result0: f32[65536]"));
}

#[test]
fn eight_processes_share_a_cache_that_has_a_limit_and_can_be_cleaned() {
    let sandbox = Sandbox::new();
    (1..=2).for_each(|rows| write_layer(&sandbox, &format!("{rows}.zmlc"), rows, "portable"));
    let run = |rows: usize| sandbox.zmlc(&format!("run {rows}.zmlc --input in"));
    let start = |index: usize| {
        run(1 + index % 2).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
    };
    let children: Vec<_> = (0..8).map(start).collect();
    for (index, child) in children.into_iter().enumerate() {
        let printed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        assert_eq!(
            printed,
            ["result0: f32[1] = [1241]\n", "result0: f32[2] = [1241, 3161]\n"][index % 2]
        );
    }
    let cache = |command: &str| sandbox.zmlc(&format!("cache {command} --json")).succeeds().json();
    assert_eq!((names(&sandbox, "home/cache").len(), &cache("info")["entries"]), (2, &2.into()));
    let compiles =
        |command: &mut std::process::Command| command.succeeds().err.contains("being compiled");
    assert!(!compiles(&mut run(1)) && !compiles(&mut run(2)));

    sandbox.write("home/cache/mine.txt", "kept");
    sandbox.write("home/cache/.zmlc-killed", "left by a writer that was killed");
    let size = cache("info")["bytes"].as_u64().unwrap();
    assert_eq!(cache("clean")["entries"], 2);
    assert_eq!(names(&sandbox, "home/cache"), ["mine.txt"]);

    let limit = format!("{}kB", size * 3 / 4000);
    assert!([1, 2, 1].into_iter().all(|rows| compiles(run(rows).env("ZMLC_CACHE_LIMIT", &limit))));
    assert_eq!(cache("info")["entries"], 1);
    run(1).env("ZMLC_CACHE_LIMIT", "lots").fails(&["ZMLC_CACHE_LIMIT is `lots`"]);
    assert_eq!(Sandbox::new().zmlc("cache clean --json").succeeds().json()["entries"], 0);
}

fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kilobytes = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
    1024 * kilobytes.parse::<u64>().unwrap()
}

#[test]
fn memory_stays_flat_over_many_calls_and_loads() {
    // Other tests would show in this process's memory, so it runs again in one of its own.
    if std::env::var_os("ZMLC_TEST_ALONE").is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.args(["--exact", "hardship::memory_stays_flat_over_many_calls_and_loads"]);
        return assert!(alone.env("ZMLC_TEST_ALONE", "1").succeeds().out.contains("1 passed"));
    }
    let (sandbox, x) = (Sandbox::new(), ramp(shape![16; f32]));
    write_layer(&sandbox, "m.zmlc", 4096, "cpu");
    write_layer(&sandbox, "small.zmlc", 4, "cpu");
    let growth = |rounds: usize, round: &dyn Fn()| {
        (0..rounds / 5).for_each(|_| round());
        let before = resident_bytes();
        (0..rounds).for_each(|_| round());
        resident_bytes().saturating_sub(before)
    };
    let load = |platform: &Platform, file| {
        Artifact::open(sandbox.path(file)).unwrap().load(platform).entry("f").unwrap()
    };

    // The smallest allocation that leaked from each call would come to 3.2 MB.
    let small = load(cpu(), "small.zmlc");
    let calls = growth(100_000, &|| drop(small.call(&x).unwrap().to_array().unwrap()));
    assert!(calls < 1_000_000, "100,000 calls took {calls} more bytes");

    let descriptors_and_threads = || {
        ["fd", "task"].map(|list| std::fs::read_dir(format!("/proc/self/{list}")).unwrap().count())
    };
    let before = descriptors_and_threads();
    let loads = growth(200, &|| {
        drop(load(&Platform::new(&options()).unwrap(), "m.zmlc").call(&x).unwrap())
    });
    assert!(loads < 2_000_000, "200 loads took {loads} more bytes");
    // A kernel's worker ends soon after its platform, and is not waited for.
    let deadline = Instant::now() + Duration::from_secs(60);
    while descriptors_and_threads().iter().zip(before).any(|(&now, before)| now > before) {
        assert!(Instant::now() < deadline, "{before:?} became {:?}", descriptors_and_threads());
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(cpu().default_device().memory_stats().in_use, 4 * 16 * 4);
}

#[test]
fn handles_go_in_every_order_while_a_call_is_in_flight() -> Result<(), Error> {
    let sandbox = Sandbox::new();
    let weights = Weights::from_arrays([(
        "w",
        Array::from_scalars(shape![256, 256; f32], vec![1.0 / 256.0; 1 << 16])?,
    )]);
    let w = Tensor::weight("w", shape![256, 256; f32]);
    let program = trace_fn(
        |x| (0..4).fold(x, |x, _| Linear::new(w, None).forward(x).matmul(w)),
        shape![256, 256; f32],
    )
    .unwrap();
    Artifact::builder()
        .entry("f", &program)
        .weights(&weights)
        .platform(cpu())
        .write(sandbox.path("m.zmlc"))
        .unwrap();
    let ones = Array::from_scalars(shape![256, 256; f32], vec![1; 1 << 16])?;
    for mut order in 0..120 {
        let platform = Platform::new(&options())?;
        let loaded = Artifact::open(sandbox.path("m.zmlc"))?
            .load_with(&platform, LoadOptions::default().strict(true));
        let (executable, input) = (loaded.entry("f")?, platform.upload(&ones)?);
        let (abandoned, kept) = (executable.launch(&input)?, executable.launch(&input)?.detach()?);
        let mut handles: Vec<Box<dyn Send>> = vec![
            Box::new(platform),
            Box::new(loaded),
            Box::new(executable),
            Box::new(input),
            Box::new(abandoned),
        ];
        while let count @ 1.. = handles.len() {
            drop(handles.remove(order % count));
            order /= count;
        }
        assert!(kept.to_vec::<f32>()?.iter().all(|&value| value == 1.0));
    }
    Ok(())
}

#[test]
fn an_artifact_that_was_read_outlives_whatever_happens_to_its_file() {
    let sandbox = Sandbox::new();
    write_layer(&sandbox, "m.zmlc", 2000, "cpu");
    let (whole, read) = (sandbox.read("m.zmlc"), Artifact::read(sandbox.path("m.zmlc")).unwrap());
    let run = |artifact: &Artifact| {
        let f = artifact.load(cpu()).entry("f").unwrap();
        f.call(ramp(shape![16; f32])).unwrap().to_array().unwrap()
    };
    let expected = run(&Artifact::from_bytes(whole.clone()).unwrap());
    for content in [vec![1; whole.len()], Vec::new()] {
        sandbox.write("m.zmlc", content);
        assert_eq!(run(&read), expected);
    }
    sandbox.write("m.zmlc", [&whole[..whole.len() - 1], &[!whole[whole.len() - 1]]].concat());
    assert_error(Artifact::read(sandbox.path("m.zmlc")), "checksum");
}
