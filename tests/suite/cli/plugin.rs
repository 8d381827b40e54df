use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use zmlc::runtime::{
    PlatformKind,
    plugins::{self, Pin},
};

use super::sandbox;
use crate::support::*;

/// The real wheel, downloaded once into the target folder.
fn wheel() -> &'static Path {
    static WHEEL: LazyLock<PathBuf> = LazyLock::new(|| {
        let Pin { package, version, .. } = Pin::of(PlatformKind::Cpu).unwrap();
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{package}-{version}"));
        let find = || Some(std::fs::read_dir(&dir).ok()?.next()?.ok()?.path());
        find().unwrap_or_else(|| {
            Command::new("python3")
                .args([
                    "-m",
                    "pip",
                    "download",
                    "--no-deps",
                    &format!("{package}=={version}"),
                    "--dest",
                ])
                .arg(&dir)
                .succeeds();
            find().unwrap()
        })
    });
    &WHEEL
}

/// `zmlc` with no plugin, and with pip confined to a folder.
fn bare(sandbox: &Sandbox, args: &str, wheels: &Path) -> Command {
    let mut command = sandbox.zmlc(args);
    command.env_remove("ZMLC_CPU_PLUGIN").env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", wheels);
    command
}

#[test]
fn the_plugin_is_installed_on_first_need_once_even_by_several_processes() {
    let (sandbox, wheels) = (sandbox(), wheel().parent().unwrap());
    let installed = || bare(&sandbox, "plugin list --json", wheels).succeeds().json()[0].clone();
    assert_eq!(installed()["installed"], false);

    let logs = std::thread::scope(|scope| {
        let commands = ["devices", "compile double.mlir -o f.zmlc", "plugin install cpu"];
        commands
            .map(|args| scope.spawn(|| bare(&sandbox, args, wheels).succeeds().err))
            .map(|thread| thread.join().unwrap())
            .concat()
    });
    assert!(logs.contains("the cpu plugin is not installed; installing it now"), "{logs}");
    assert_eq!(logs.matches("unpacking xla-cpu-pjrt").count(), 1, "{logs}");
    assert_eq!(installed()["id"], cpu().plugin().id().unwrap());

    // A library that was cut short is an error to load, and installing again mends it.
    let library = PathBuf::from(installed()["path"].as_str().unwrap());
    std::fs::File::options().write(true).open(&library).unwrap().set_len(1 << 20).unwrap();
    bare(&sandbox, "run f.zmlc --input in", wheels).fails(&["truncated"]);
    bare(&sandbox, "plugin install cpu --from", wheels).arg(wheel()).env("PATH", "").succeeds();
    bare(&sandbox, "run f.zmlc --input in --strict", wheels).succeeds();
}

#[test]
fn a_killed_install_or_a_full_disk_leaves_what_was_there() {
    let (sandbox, zmlc) = (sandbox(), env!("CARGO_BIN_EXE_zmlc"));
    let install = format!("plugin install cpu --from {}", wheel().display());
    bare(&sandbox, &install, wheel()).succeeds();
    let listed = bare(&sandbox, "plugin list --json", wheel()).succeeds().json();
    // A library that differs from the pinned one is replaced by the next install.
    let library = PathBuf::from(listed[0]["path"].as_str().unwrap());
    std::fs::write(&library, "old").unwrap();

    // The kernel kills a process that writes past its limit.
    let mut killed =
        sandbox.command("prlimit", &format!("--fsize=1000000 --core=0 {zmlc} {install}"));
    assert_eq!(killed.env_remove("ZMLC_CPU_PLUGIN").output().unwrap().status.code(), None);
    assert_eq!(std::fs::read(&library).unwrap(), b"old");

    let script =
        r#"mount -t tmpfs -o size=2m none "${1%/*}" && printf old > "$1" && ! "$0" $2 && cat "$1""#;
    let mut full = unshared(&sandbox, "m");
    full.args(["sh", "-c", script, zmlc]).arg(&library).arg(&install).env_remove("ZMLC_CPU_PLUGIN");
    let printed = full.succeeds();
    assert!(printed.out == "old" && printed.err.contains("No space left"), "{}", printed.err);

    bare(&sandbox, &install, wheel()).succeeds();
    assert_eq!(bare(&sandbox, "plugin list --json", wheel()).succeeds().json(), listed);
}

#[test]
fn a_missing_or_wrong_plugin_is_explained() {
    let (sandbox, nowhere) = (sandbox(), Path::new("/nonexistent"));
    bare(&sandbox, "plugin install cpu --from double.mlir", nowhere)
        .fails(&["not the pinned wheel", "expected sha256"]);
    bare(&sandbox, "compile double.mlir -o f.zmlc", nowhere)
        .fails(&["cannot download xla-cpu-pjrt", "--from WHEEL"]);
    bare(&sandbox, "devices", nowhere).env("PATH", "").fails(&["python3 does not run"]);
    assert_eq!(
        bare(&sandbox, "plugin list --json", nowhere).succeeds().json()[0]["installed"],
        false
    );

    let with_plugin = |path: &str| {
        sandbox
            .zmlc("compile double.mlir -o f.zmlc")
            .env("ZMLC_CPU_PLUGIN", path)
            .fails(&[path])
            .err
    };
    assert!(with_plugin("absent.so").contains("ZMLC_CPU_PLUGIN"));
    assert!(with_plugin("double.mlir").contains("cannot load the plugin"));
}

#[test]
fn devices_marks_the_selected_platform_and_explains_the_rest() {
    let sandbox = sandbox();
    let capped = sandbox.zmlc("devices").env("ZMLC_THREADS", "1024").succeeds();
    let most = (2 * std::thread::available_parallelism().unwrap().get()).max(4);
    assert!(
        capped.out.contains(&format!(" {most} threads"))
            && capped.err.contains("ZMLC_THREADS is 1024")
    );
    let json = sandbox.zmlc("devices --json").env("ZMLC_THREADS", "3").succeeds().json();
    assert_eq!(json["selected"], "cpu");
    for platform in json["platforms"].as_array().unwrap() {
        assert_eq!(platform["available"] == true, platform["reason"].is_null(), "{platform}");
        assert_eq!(platform["name"] == "cpu", platform["threads"] == 3, "{platform}");
    }
    assert!(sandbox.zmlc("devices").succeeds().out.contains("* cpu   selected\n        cpu:0"));
}

#[test]
fn a_compile_only_cuda_install_has_ptxas_and_says_what_running_needs() {
    // In the default home, so that it is downloaded once.
    let (sandbox, home) = (sandbox(), plugins::home().unwrap());
    let zmlc = |args| {
        let mut command = sandbox.zmlc(args);
        command.env("ZMLC_HOME", &home).env_remove("ZMLC_CUDA_PLUGIN").succeeds()
    };
    let library = PathBuf::from(zmlc("plugin install cuda --compile-only").out.trim());
    let toolkit = library.with_file_name("../../nvidia/cu13");
    Command::new(toolkit.join("bin/ptxas")).arg("--version").succeeds();
    assert!(toolkit.join("nvvm/libdevice/libdevice.10.bc").is_file());

    // This machine may have had the full install already.
    let compile_only = !toolkit.join("lib/libcupti.so.13").exists();
    assert_eq!(zmlc("plugin list --json").json()[2]["compile_only"], compile_only);
    assert_eq!(zmlc("plugin list").out.contains("cuda  installed (compile-only)"), compile_only);
}

#[test]
fn licences_and_sizes_are_named_before_anything_is_downloaded() {
    let (sandbox, nowhere) = (sandbox(), Path::new("/nonexistent"));
    let announced = |args| {
        let log = bare(&sandbox, args, nowhere).fails(&["cannot download"]).err;
        log.split("downloading").next().unwrap().to_owned()
    };
    let least = announced("plugin install cuda --compile-only");
    assert!(least.contains("nvidia-nvvm 13.4.92 (72.60 MB, licence: LicenseRef-NVIDIA"), "{least}");
    assert_eq!(least.lines().count(), 3, "{least}");
    assert!(announced("plugin install cuda").contains("nvidia-cublas"));
    assert!(announced("plugin install tpu").contains("Google-Cloud-Platform-Terms"));
    assert!(announced("plugin install rocm").contains("jax-rocm7-pjrt"));
    bare(&sandbox, "plugin install cuda --compile-only --from .", nowhere).fails(&[
        "not given",
        "jax-cuda13-pjrt==",
        "nvidia-nvvm==",
    ]);
}
