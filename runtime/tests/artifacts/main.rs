//! Artifacts whose checksums are right and whose manifests are not. None of this needs a plugin.

#[path = "../../../weights/tests/formats/capped.rs"]
mod capped;
mod probe;

use capped::capped;
use serde_json::{Value, json};
use zmlc_runtime::{
    Artifact,
    artifact::Declaration,
    internal::{ARTIFACT, Manifest, Writer},
};

const SIGNATURE: &str = "/entries/0/buckets/0/signature";

fn manifest() -> Value {
    serde_json::from_str(include_str!("manifest.json")).unwrap()
}

fn with(pointer: &str, value: Value) -> Vec<u8> {
    let mut manifest = manifest();
    *manifest.pointer_mut(pointer).unwrap() = value;
    probe::sealed(manifest)
}

fn with_signature(pointer: &str, value: Value) -> Vec<u8> {
    with(&format!("{SIGNATURE}{pointer}"), value)
}

#[track_caller]
fn refused(file: Vec<u8>, cause: &str) {
    let message = Artifact::from_bytes(file).unwrap_err().to_string();
    assert!(message.starts_with("the artifact is damaged"), "{message:.500}");
    assert!(message.contains(cause), "{message:.500}");
}

#[test]
fn changed_manifests_are_refused_or_consistent() {
    Artifact::from_bytes(probe::sealed(manifest())).unwrap().verify().unwrap();
    let (mut random, mut opened) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..1000 {
        let mut manifest = manifest();
        (0..random.u8(1..4)).for_each(|_| probe::mutate(&mut manifest, &mut random));
        let mut file = probe::sealed(manifest);
        if random.u8(..4) == 0 {
            let at = random.usize(..file.len());
            file[at] = random.u8(..);
            probe::reseal(&mut file);
        }
        opened += usize::from(probe::exercise(file));
    }
    assert!((100..900).contains(&opened), "{opened}");
}

#[test]
fn contradictions_are_refused_on_opening() {
    refused(with("/entries/1/name", json!("step")), "two entries are named `step`");
    refused(with("/weights/1/name", json!("w")), "two weights are named `w`");
    refused(with("/assets/0/name", json!("config.json")), "two assets are named");
    refused(with("/weights/1/dims", json!([33])), "weight `q` does not fit its encoding");
    for (name, cause) in [("cache.0.keys", "used twice"), ("", "`` is not a usable name")] {
        refused(with_signature("/parameters/0/name", json!(name)), cause);
    }
    for (field, value, cause) in [
        ("inputs", json!([]), "`b` is on no input"),
        ("inputs/0/0", json!("\x1b"), r"axis 0 of input `\u{1b}`, which does not exist"),
        ("inputs/0/1", json!(2), "axis 2 of input `arg0`, which does not exist"),
        ("inputs/0/1", json!(1), "is 28 where axis 0 of output `result0` is 1"),
        ("inputs", json!([["arg0", 0], ["arg0", 0]]), "already has a dimension"),
        ("outputs", json!([]), "could not be joined"),
    ] {
        refused(with(&format!("/dimensions/classify/0/{field}"), value), cause);
    }
    refused(
        with("/entries/1/buckets/1/signature/outputs/0/name", json!("y")),
        "differ in the names",
    );
    refused(
        with("/entries/1/buckets/1/signature/outputs/0/dtype", json!("i8")),
        "cannot be cut back",
    );
    refused(with_signature("/parameters/1/split", json!(["model"])), "its split has 1 axes");
    refused(with_signature("/parameters/1/split/0", json!("x")), "which the mesh");
    refused(with_signature("/mesh/1/1", json!(3)), "does not divide");
}

#[test]
fn an_unknown_declaration_allows_nothing() {
    let artifact = Artifact::from_bytes(with("/dimensions/classify/0/declared", json!("wrap")));
    let dimension = artifact.unwrap().entry("classify").unwrap().dimensions()[0].clone();
    assert_eq!((dimension.declared, dimension.sizes), (Declaration::Exact, vec![1, 4]));
}

#[test]
fn claims_and_counts_are_limited() {
    capped("claims_and_counts_are_limited", || {
        for (at, cause) in [(16, "truncated"), (24, "manifest claims")] {
            let mut file = probe::sealed(manifest());
            file[at..at + 8].copy_from_slice(&(1u64 << 40).to_le_bytes());
            probe::reseal(&mut file);
            refused(file, cause);
        }
        refused(with("/sections/2/size", json!(u64::MAX)), "out of place");
        refused(with("/sections/2/offset", json!(u64::MAX)), "out of place");
        refused(with("/weights/0/dims", json!([1u64 << 40])), "its shape's size");
        refused(with("/weights/0/dims", json!(vec![1; 33])), "32 axes");
        refused(probe::around("[".repeat(100_000).as_bytes()), "levels of nesting");
        refused(probe::around("0,".repeat(5 << 20).as_bytes()), "keys and values");

        for list in ["/targets", "/entries", "/entries/1/buckets", "/assets"] {
            let item = match list {
                "/entries" => json!({"name": "", "buckets": []}),
                _ => manifest().pointer(list).unwrap()[0].clone(),
            };
            refused(with(list, vec![item; 4097].into()), "may have 4096 items");
        }
        let dimensions = vec![manifest()["dimensions"]["classify"][0].clone(); 4097];
        refused(with("/dimensions/classify", dimensions.into()), "4097 dimensions");
        let axes: Vec<Value> = (0..50_000).map(|at| json!([at.to_string(), 1])).collect();
        refused(with_signature("/mesh", axes.into()), "a mesh may have 32 axes");
        refused(with_signature("/mesh/0/1", json!(u64::MAX)), "1024 devices");
        refused(with_signature("/outputs/0/name", ["a"; 65].join(".").into()), "1 to 64 parts");
        let tail = ".a".repeat(63);
        let outputs =
            (0..4097).map(|at| json!({"name": format!("{at}{tail}"), "dtype": "u8", "dims": []}));
        refused(with_signature("/outputs", outputs.collect()), "262144 arrays and groups");
    });
}

#[test]
fn what_could_not_be_read_is_not_written() {
    let manifest = Manifest { targets: vec![String::new(); 4097], ..Manifest::default() };
    let error = Writer::default().to_bytes(&ARTIFACT, &manifest).unwrap_err();
    assert!(error.to_string().contains("may have 4096 items"), "{error}");
}
