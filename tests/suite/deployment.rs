//! Bundles, embedded artifacts, and the artifact that every release must go on reading.

use std::{os::unix::fs::PermissionsExt, path::Path, process::Command};

use zmlc::{
    prelude::*,
    runtime::{
        Form, include_artifact,
        internal::{self, Manifest, Writer},
    },
    text::{GenerateOptions, Generator},
};

use crate::support::*;

/// A program with no network, no variables but an empty PATH, and a home that it cannot write to.
fn isolated(sandbox: &Sandbox, program: &Path, args: &str) -> Command {
    std::fs::create_dir_all(sandbox.path("frozen")).unwrap();
    let script = r#"mount -t tmpfs -o ro none frozen && exec env -i PATH= HOME="$PWD/frozen" "$@""#;
    let mut command = unshared(sandbox, "nm");
    command.args(["sh", "-c", script, "sh"]).arg(program).args(args.split_whitespace());
    command
}

fn with_artifact() -> Sandbox {
    let (sandbox, program) = (Sandbox::new(), trace_fn(|x| x * 2, shape![2; f32]).unwrap());
    Artifact::builder().entry("f", &program).platform(cpu()).write(sandbox.path("m.zmlc")).unwrap();
    Weights::from_arrays([("arg0", vector(&[1f32, 2.0]))]).save(sandbox.path("in")).unwrap();
    sandbox
}

#[test]
fn a_moved_bundle_runs_with_no_network_no_path_and_a_read_only_home() {
    let sandbox = with_artifact();
    let run = "run moved/m.zmlc --input in --strict";
    assert!(!sandbox.zmlc("bundle m.zmlc -o made/here").succeeds().err.contains("warning"));
    std::fs::rename(sandbox.path("made/here"), sandbox.path("moved")).unwrap();
    let (zmlc, plugin) = (sandbox.path("moved/zmlc"), sandbox.path("moved/xla_cpu_pjrt.so"));
    assert_eq!(isolated(&sandbox, &zmlc, run).succeeds().out, "result0: f32[2] = [2, 4]\n");
    assert!(
        String::from_utf8(sandbox.read("moved/PLUGINS.txt"))
            .unwrap()
            .contains("xla-cpu-pjrt 0.0.1 (Apache-2.0)")
    );

    // The recorded hash counts only for the file that it was taken from.
    let mut file = std::fs::File::options().append(true).open(&plugin).unwrap();
    std::io::Write::write_all(&mut file, b"another build").unwrap();
    isolated(&sandbox, &zmlc, run).fails(&["plugin build"]);
    std::fs::remove_file(plugin).unwrap();
    isolated(&sandbox, &zmlc, run).fails(&[]);
}

#[test]
fn a_bundle_refuses_damage_and_warns_of_missing_code() {
    let sandbox = with_artifact();
    let mut damaged = sandbox.read("m.zmlc");
    *damaged.last_mut().unwrap() ^= 1;
    sandbox.write("damaged.zmlc", damaged);
    sandbox.zmlc("bundle damaged.zmlc -o out").fails(&["is damaged"]);
    sandbox.zmlc("bundle m.zmlc -o out --program absent").fails(&["absent is not a file"]);
    sandbox.zmlc("bundle m.zmlc -o out --program m.zmlc").fails(&["are called m.zmlc"]);
    sandbox.zmlc("bundle m.zmlc -o out --platform npu").exits(2);
    sandbox.write("PLUGINS.txt", sandbox.read("m.zmlc"));
    sandbox.zmlc("bundle PLUGINS.txt -o out").fails(&["are called PLUGINS.txt"]);
    assert!(!sandbox.path("out").exists());
    sandbox.zmlc("bundle m.zmlc -o in").fails(&["the output in is not a folder"]);
    sandbox.zmlc("bundle m.zmlc -o in/below").fails(&["cannot copy", "Not a directory"]);

    let program = trace_fn(|x| x * 2, shape![2; f32]).unwrap();
    Artifact::builder()
        .entry("f", &program)
        .target("portable")
        .unwrap()
        .write(sandbox.path("p.zmlc"))
        .unwrap();
    let before = sandbox.read("p.zmlc");
    assert!(
        sandbox.zmlc("bundle p.zmlc -o . --program in").succeeds().err.contains("no native code")
    );
    assert_eq!(sandbox.read("p.zmlc"), before);
}

#[test]
#[ignore = "needs the program that `make test-embedded` builds"]
fn the_embedded_example_is_small_links_no_llvm_and_runs_beside_its_plugin() {
    let program = std::env::var_os("ZMLC_TEST_EMBEDDED")
        .expect("`make test-embedded` sets ZMLC_TEST_EMBEDDED");
    let (sandbox, bytes) = (with_artifact(), std::fs::read(&program).unwrap());
    let contains = |text: &[u8]| bytes.windows(text.len()).position(|window| window == text);
    // The runtime holds the magic too, but only a real prefix has a version and a size after it.
    let start = contains(b"\x89ZMLC\r\n\x1a\x01\0\0\0\0\0\0\0").unwrap();
    let size = u64::from_le_bytes(bytes[start + 16..][..8].try_into().unwrap()) as usize;
    Artifact::from_bytes(bytes[start..][..size].to_vec()).unwrap().verify().unwrap();
    assert!(bytes.len() - size < 3_000_000, "{} bytes besides the artifact", bytes.len() - size);
    assert_eq!([contains(b"mlir::"), contains(b"llvm::"), contains(b"libLLVM")], [None; 3]);

    sandbox.zmlc("bundle m.zmlc -o out --program").arg(&program).succeeds();
    std::fs::remove_file(sandbox.path("out/m.zmlc")).unwrap();
    let bundled = sandbox.path("out/embedded");
    assert_ne!(bundled.metadata().unwrap().permissions().mode() & 0o100, 0);
    for cycles in [1, 17, 63] {
        let printed = isolated(&sandbox, &bundled, &cycles.to_string()).succeeds();
        assert_eq!(
            printed.out,
            format!("strongest tone: {cycles} cycles\ncompiled at run time: false\n")
        );
    }
    isolated(&sandbox, Path::new(&program), "").fails(&["the cpu plugin is not installed"]);
}

/// `artifact` with its manifest changed. Sections keep their order, so their numbers still hold.
pub fn edited(artifact: &Artifact, edit: impl FnOnce(&mut Manifest)) -> Artifact {
    let (mut manifest, mut writer) = (artifact.manifest().clone(), Writer::default());
    let sections =
        (0..).map_while(|id| artifact.section(serde_json::from_value(id.into()).unwrap()).ok());
    sections.for_each(|content| _ = writer.add(String::new(), content));
    edit(&mut manifest);
    Artifact::from_bytes(writer.to_bytes(&internal::ARTIFACT, &manifest).unwrap()).unwrap()
}

/// The file is never written again: see the README beside it.
#[test]
fn the_frozen_version_1_artifact_loads_in_each_of_its_forms() {
    let frozen = include_artifact!("../fixtures/frozen/v1.zmlc").unwrap();
    frozen.verify().unwrap();
    assert_eq!((frozen.format_version(), frozen.size()), (1, 301_344));
    let without = |lowered: bool| {
        edited(&frozen, |manifest| {
            for bucket in manifest.entries.iter_mut().flat_map(|entry| &mut entry.buckets) {
                bucket.native.clear();
                bucket.lowered.retain(|_| !lowered);
            }
        })
    };
    let (platform, mut forms) = (Platform::new(&options().cpu_devices(2)).unwrap(), Vec::new());
    for artifact in [frozen.clone(), without(false), without(true)] {
        let loaded = artifact.load(&platform);
        let generator = Generator::new(&loaded).unwrap();
        let prompt = generator.encode("hello there").unwrap();
        assert_close(&generator.logits(&prompt).unwrap()[..4], &[0.02, 0.92, -0.71, -1.51], 0.05);
        let mut generation =
            generator.generate(&prompt, &GenerateOptions::default().max_tokens(2)).unwrap();
        assert!(generation.by_ref().all(|piece| piece.is_ok()));
        assert_eq!(generation.ids(), [287, 287]);

        // Row r of each weight is all r, so the two products sum to 2 * 32 * r.
        let ones = Array::from_scalars(shape![32; f32], [1; 32]).unwrap();
        let wanted: Vec<f32> = (0..32).map(|row| 64.0 * row as f32).collect();
        for entry in ["rows", "rows_sharded"] {
            assert_close(
                &loaded.entry(entry).unwrap().call(&ones).unwrap().to_vec().unwrap(),
                &wanted,
                0.6,
            );
        }
        forms.push(loaded.entry("rows").unwrap().form().unwrap());
    }
    assert_eq!(forms[1..], [Form::Lowered, Form::Portable]);

    let weight = frozen.load(cpu());
    weight.entry("rows").unwrap();
    let in_place = frozen.weight("dense").unwrap().bytes().as_ptr().addr();
    assert_eq!(weight.params().get("dense").unwrap().address().unwrap(), in_place);
}
