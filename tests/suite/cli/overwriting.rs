//! Files that are overwritten while they are open, and the snapshots that make it harmless.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use zmlc::{LoadOptions, prelude::*, runtime::weights::internal::file};

use crate::support::*;

/// Enough for a snapshot.
const LEN: usize = 400_000;

fn weights(value: f32) -> Weights {
    Weights::from_arrays([("w", vector(&vec![value; LEN]))])
}

fn program() -> Program {
    trace_fn(|x| x * Tensor::weight("w", shape![LEN; f32]), shape![; f32]).unwrap()
}

fn write(sandbox: &Sandbox, name: &str, value: f32) {
    let mut builder = Artifact::builder();
    builder.entry("f", &program()).weights(&weights(value)).platform(cpu());
    builder.write(sandbox.path(name)).unwrap();
    Weights::from_arrays([("arg0", Array::scalar(1f32))]).save(sandbox.path("in")).unwrap();
}

fn last(f: &Executable) -> f32 {
    f.call(1f32).unwrap().to_vec::<f32>().unwrap()[LEN - 1]
}

#[test]
fn an_open_artifact_keeps_its_answers_and_a_new_one_has_the_new() {
    let sandbox = Sandbox::new();
    write(&sandbox, "m.zmlc", 2.0);
    write(&sandbox, "new.zmlc", 3.0);
    let open = || Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu());
    let (running, unused) = (open().entry("f").unwrap(), open());
    let unshared = Artifact::browse(sandbox.path("m.zmlc")).unwrap();
    sandbox.command("cp", "new.zmlc m.zmlc").succeeds();
    assert_eq!((last(&running), last(&open().entry("f").unwrap())), (2.0, 3.0));
    assert_error(unshared.weight("w"), "m.zmlc is damaged");
    sandbox.write("m.zmlc", "");
    assert_eq!((last(&running), last(&unused.entry("f").unwrap())), (2.0, 2.0));
    assert_error(unshared.weight("w"), "truncated after it was opened");
}

#[test]
fn bound_weights_keep_their_values_and_later_reads_fail() {
    let sandbox = Sandbox::new();
    // NumPy aligns the array, so the CPU could use it in place.
    let path = sandbox.path("w.npy");
    weights(2.0).save(&path).unwrap();
    let opened = Weights::open(&path).unwrap();
    let array = opened.read("w").unwrap();
    assert!(file::is_mapped(array.bytes()) && array.bytes().as_ptr().addr().is_multiple_of(64));
    let artifact = Artifact::builder().entry("f", &program()).platform(cpu()).build().unwrap();
    let load = || artifact.load_with(cpu(), LoadOptions::default().weights(&opened)).entry("f");
    let unbound = program().compile(cpu()).unwrap();
    let params = [cpu().upload(&opened).unwrap(), unbound.upload_weights(&opened).unwrap()];
    let [a, b] = params.map(|it| unbound.bind(&it).unwrap());
    let running = [a, b, load().unwrap()];

    sandbox.write("w.npy", "");
    assert_eq!(running.each_ref().map(last), [2.0; 3]);
    assert_error(load(), "w.npy was overwritten after it was opened");
    let mut builder = Artifact::builder();
    assert_error(builder.entry("f", &program()).weights(&opened).build(), "was overwritten");
}

fn snapshots(sandbox: &Sandbox, parent: &str) -> Vec<PathBuf> {
    let folder = format!("{parent}/zmlc-snapshots-{}", rustix::process::geteuid().as_raw());
    let files = fs::read_dir(sandbox.path(&folder)).into_iter().flatten();
    let files = files.map(|it| it.unwrap().path());
    files.filter(|it| it.extension().is_some_and(|it| it == "zmlc")).collect()
}

#[test]
fn snapshots_are_shared_bounded_private_and_never_trusted() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("tmp")).unwrap();
    let zmlc = |args: &str, limit: &str| {
        let variables = [("TMPDIR", sandbox.path("tmp")), ("ZMLC_SNAPSHOT_LIMIT", limit.into())];
        sandbox.zmlc(args).envs(variables).succeeds()
    };
    let run = |name: &str, limit: &str| {
        let printed = zmlc(&format!("run {name}.zmlc --input in"), limit);
        assert!(printed.out.ends_with("2]\n") && printed.err.is_empty(), "{}", printed.out);
        (snapshots(&sandbox, "home/cache"), snapshots(&sandbox, "tmp"))
    };
    write(&sandbox, "a.zmlc", 2.0);
    zmlc("inspect a.zmlc", "1G");
    assert_eq!(run("a", "0"), (vec![], vec![]));
    let first = run("a", "1G");
    assert_eq!((first.0.len(), &first), (1, &run("a", "1G")));

    // A damaged snapshot is passed over and dropped.
    let mut damaged = fs::read(&first.0[0]).unwrap();
    damaged[4096..].fill(7);
    fs::set_permissions(&first.0[0], PermissionsExt::from_mode(0o600)).unwrap();
    fs::write(&first.0[0], damaged).unwrap();
    assert_eq!((run("a", "1G").0, &run("a", "1G")), (vec![], &first));

    // That of a file's earlier content goes, and past the limit another file's, unless it is in use.
    for name in ["b.zmlc", "c.zmlc", "a.zmlc"] {
        fs::copy(
            sandbox.path(if name == "a.zmlc" { "b.zmlc" } else { "a.zmlc" }),
            sandbox.path(name),
        )
        .unwrap();
    }
    let second = run("a", "1G").0;
    assert!(second.len() == 1 && second != first.0);
    let third = run("b", "2MB").0;
    assert!(third.len() == 1 && third != second);
    let in_use = fs::File::open(&third[0]).unwrap();
    in_use.lock_shared().unwrap();
    assert_eq!(run("c", "2MB").0, third);
    assert_eq!(zmlc("cache clean --json", "1G").json()["snapshots"]["entries"], 1);
    assert_eq!(zmlc("cache info --json", "1G").json()["snapshots"]["entries"], 1);

    // A folder that others can write to is not used.
    fs::set_permissions(third[0].parent().unwrap(), PermissionsExt::from_mode(0o777)).unwrap();
    assert_eq!(run("b", "1G").1.len(), 1);
}
