//! Files as they are found: cut, wrapped, and with their data beside them.

use std::{fs, os::unix::fs::symlink};

use super::*;
use crate::{
    cli::hub::serve,
    support::{Expect, Sandbox, assert_error, cpu},
};

const SIZES: &[&str] = &["batch=1", "length=2"];

fn open(sandbox: &Sandbox, name: &str) -> zmlc::Result<Imported> {
    Model::open(sandbox.path(name))?.import(&ImportOptions::default().dims(Dims::parse(SIZES)?))
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused_as_such() {
    let whole = stored_layer().0;
    for length in 3..whole.len() {
        assert_error(import(&Message(whole[..length].into()), SIZES), "truncated");
    }
}

#[test]
fn no_changed_byte_causes_a_panic() {
    let (whole, mut refused) = (stored_layer().0, 0);
    for (at, value) in (0..whole.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|value| (at, value))) {
        let mut changed = whole.clone();
        changed[at] = value;
        refused += usize::from(import(&Message(changed), SIZES).is_err());
    }
    assert!(refused > whole.len(), "{refused}");
}

#[test]
fn what_is_not_a_model_is_named() {
    let sandbox = Sandbox::new();
    for (content, cause) in [
        (&b""[..], "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"\x14\0\0\0ORTM", "`.ort` format"),
        (b"some text", "not an ONNX model"),
    ] {
        sandbox.write("model.onnx", content);
        sandbox.zmlc("compile model.onnx -o m.zmlc").fails(&["model.onnx", cause]);
    }
    // Sparse, so that it takes no room.
    fs::File::create(sandbox.path("large.onnx")).unwrap().set_len(3 << 30).unwrap();
    assert_error(open(&sandbox, "large.onnx"), "larger than the 2 GiB");
}

#[test]
fn external_data_is_read_from_the_models_folder_alone() {
    let sandbox = Sandbox::new();
    let data = [&[9; 3][..], ramp(shape![4, 3; f32]).bytes()].concat();
    fs::create_dir_all(sandbox.path("model/sub")).unwrap();
    for name in ["outside", "model/sub/data"] {
        sandbox.write(name, &data);
    }
    sandbox.write("model/short", &data[..50]);
    sandbox.write(
        "model/pointer",
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 51\n",
    );
    symlink("../outside", sandbox.path("model/link")).unwrap();
    let with = |location: &str| {
        sandbox.write("model/m.onnx", layer(external("onnx::w", &[4, 3], location, 3)));
        open(&sandbox, "model/m.onnx")
    };

    let imported = with("./sub/data").unwrap();
    let program = imported.programs()[0]
        .compile(cpu())
        .unwrap()
        .bind(&cpu().upload(imported.weights()).unwrap());
    assert_eq!(
        program.unwrap().call(ramp(shape![1, 2, 4; f32])).unwrap().to_vec::<f32>().unwrap(),
        layer_results(2)
    );
    for (location, cause) in [
        ("absent", "its data file `absent` is missing"),
        ("short", "`short` is truncated: it has 50 bytes, and this array ends at 51"),
        ("pointer", "Git LFS pointer"),
        ("../outside", "does not name a file inside the folder"),
        (sandbox.path("outside").to_str().unwrap(), "does not name a file inside the folder"),
        ("link", "a link that leaves the model's folder"),
    ] {
        assert_error(with(location), cause);
    }
    assert_error(
        import(&layer(external("onnx::w", &[4, 3], "data", 0)), SIZES),
        "not given as a file",
    );

    // As in the hub's cache.
    sandbox.write("blob", layer(external("onnx::w", &[4, 3], "link", 3)));
    symlink("../blob", sandbox.path("model/cached.onnx")).unwrap();
    assert_eq!(open(&sandbox, "model/cached.onnx").unwrap().weights().len(), 1);
}

/// As `huggingface_hub` 2.9 lays it out: a snapshot links to its repository's blobs, and large ones of those to a shared store.
#[test]
fn external_data_comes_from_the_shared_store_only_through_its_own_repository() {
    let (sandbox, snapshot) = (Sandbox::new(), "hub/models--a--b/snapshots/1/onnx");
    let link = |path: &str, target: &str| {
        fs::create_dir_all(sandbox.path(path).parent().unwrap()).unwrap();
        symlink(target, sandbox.path(path)).unwrap();
    };
    let data = ramp(shape![4, 3; f32]);
    for folder in ["hub/blobs/aa", "hub/blobs/bb"] {
        fs::create_dir_all(sandbox.path(folder)).unwrap();
    }
    sandbox.write("hub/blobs/.huggingface-shared-blobs", "1\n");
    for file in ["hub/blobs/bb/bb01", "hub/blobs/aa/aa02", "secret"] {
        sandbox.write(file, data.bytes());
    }
    link("hub/models--a--b/blobs/large", "../../blobs/aa/aa01");
    link("hub/models--a--b/blobs/data", "../../blobs/bb/bb01");
    link("hub/models--a--b/blobs/escape", "../../../secret");
    link("hub/models--c--d/blobs/data", "../../blobs/aa/aa02");
    for name in ["large", "small", "data", "escape"] {
        link(&format!("{snapshot}/{name}"), &format!("../../../blobs/{name}"));
    }
    link(&format!("{snapshot}/theirs"), "../../../../models--c--d/blobs/data");
    link(&format!("{snapshot}/neighbour"), "../../../../blobs/aa/aa02");

    for (name, file) in [("large", "hub/blobs/aa/aa01"), ("small", "hub/models--a--b/blobs/small")]
    {
        let with = |location: &str| {
            sandbox.write(file, layer(external("onnx::w", &[4, 3], location, 0)));
            open(&sandbox, &format!("{snapshot}/{name}"))
        };
        assert_eq!(with("data").unwrap().weights().read("onnx::w").unwrap().bytes(), data.bytes());
        for location in ["escape", "theirs", "neighbour"] {
            assert_error(with(location), "a link that leaves the model's folder");
        }
    }
}

#[test]
fn external_data_may_pass_four_gigabytes_and_is_not_read() {
    let (sandbox, rows) = (Sandbox::new(), 1 << 28);
    fs::File::create(sandbox.path("data")).unwrap().set_len(9 << 30).unwrap();
    let table = external("table", &[rows, 4], "data", 5 << 30);
    sandbox.write(
        "m.onnx",
        model(&[value("ids", INT64, "batch length")], &[table], &["y = Gather table ids"], "y"),
    );
    assert_eq!(
        open(&sandbox, "m.onnx").unwrap().weights().shape("table").unwrap(),
        &shape![rows, 4; f32]
    );
}

#[test]
fn a_model_on_the_hub_comes_with_its_data() {
    let (sandbox, model) = (Sandbox::new(), layer(external("onnx::w", &[4, 3], "model.data", 0)));
    let endpoint = serve(vec![
        ("model.onnx", model.0),
        ("model.data", ramp(shape![4, 3; f32]).bytes().to_vec()),
    ]);
    let compile = |address: &str| {
        let mut command = sandbox
            .zmlc(&format!("compile hf://org/{address} -o m.zmlc --dim batch=1 --dim length=2"));
        command
            .env("HF_ENDPOINT", &endpoint)
            .env("HF_HUB_CACHE", sandbox.path("hub"))
            .env("NO_PROXY", "127.0.0.1");
        command
    };
    compile("name/onnx/other.onnx")
        .fails(&["hf://org/name/onnx/other.onnx: the repository has no such file"]);
    compile("name@refs/pr/1/onnx/model.onnx").succeeds();
    assert!(sandbox.path("hub/models--org--name/refs/refs/pr/1").is_file());
    assert!(sandbox.path("hub/models--org--name/snapshots/c0/onnx/model.data").is_file());
    let entry = Artifact::open(sandbox.path("m.zmlc")).unwrap().load(cpu()).entry("main").unwrap();
    assert_eq!(
        entry.call(ramp(shape![1, 2, 4; f32])).unwrap().to_vec::<f32>().unwrap(),
        layer_results(2)
    );
}
