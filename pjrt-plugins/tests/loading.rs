//! The loader, on small stand-in libraries. No vendor's plugin is loaded here.
#![allow(unsafe_code)]

use std::{env, fs, path::Path, process::Command, ptr};

use zmlc_pjrt_plugins::{Error, PlatformKind, Plugin, PluginFile, internal::with_variable, locate};

/// Loading changes the whole process, so each test runs again alone, in a folder of its own.
fn alone(body: impl FnOnce()) {
    if env::var_os("ZMLC_TEST_ALONE").is_some() {
        return body();
    }
    let dir = tempfile::tempdir().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .current_dir(&dir)
        .envs([
            ("ZMLC_TEST_ALONE", "1"),
            ("ZMLC_CPU_PLUGIN", "plugin.so"),
            ("TPU_SKIP_MDS_QUERY", "0"),
        ])
        .env_remove("TPU_LOG_DIR")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

fn build(name: &str, flags: &[&str]) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stand_in.c");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-DLOG=\"log\"", "-L.", "-Wl,--no-as-needed", "-o", name]);
    assert!(cc.arg(source).args(flags).status().unwrap().success());
}

fn plugin(flags: &[&str]) -> PluginFile {
    build("plugin.so", flags);
    locate(PlatformKind::Cpu).unwrap()
}

fn log_and_variable() -> String {
    fs::read_to_string("log").unwrap() + "after=" + &env::var("TPU_SKIP_MDS_QUERY").unwrap()
}

fn signal_state() -> ([usize; 3], usize) {
    // SAFETY: zeros are valid for both structs, and null new values change nothing.
    unsafe {
        let handlers = [libc::SIGINT, libc::SIGTERM, libc::SIGSEGV].map(|signal| {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action.sa_sigaction
        });
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(ptr::null(), &mut stack);
        (handlers, stack.ss_sp.addr())
    }
}

#[test]
fn compiling_for_tpu_sets_lasting_variables_and_keeps_signal_handlers() {
    alone(|| {
        extern "C" fn on_interrupt(_: i32) {}
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGINT, on_interrupt as *const () as usize) };
        let (file, before) = (plugin(&["-DLIBTPU"]), signal_state());
        let load = || Plugin::load_for_compiling(PlatformKind::Tpu, &file).unwrap();
        assert!(ptr::eq(load(), load()));
        with_variable("ZMLC_TEST_OTHER", "1", || ());
        assert_eq!(log_and_variable(), "load=1 start=1 after=1");
        assert_eq!(env::var("ALLOW_MULTIPLE_LIBTPU_LOAD").unwrap(), "1");
        assert_eq!(env::var("TPU_LOG_DIR").unwrap(), "disabled");
        assert_eq!(signal_state(), before);
    });
}

#[test]
fn libtpu_is_kept_from_its_query_under_any_name() {
    alone(|| {
        if PlatformKind::Tpu.probe_hardware().is_err() {
            build("libinner.so", &["-DLIBTPU"]);
            Plugin::load(&plugin(&["-linner", "-Wl,-rpath,$ORIGIN"])).unwrap();
            assert_eq!(log_and_variable(), "load=1 load=1 start=1 after=1");
        }
    });
}

#[test]
fn another_plugin_leaves_the_environment_as_it_was() {
    alone(|| {
        let (file, before) = (plugin(&[]), env::vars_os().collect::<Vec<_>>());
        Plugin::load_for_compiling(PlatformKind::Cuda, &file).unwrap();
        assert_eq!(env::vars_os().collect::<Vec<_>>(), before);
    });
}

#[test]
fn every_missing_library_is_named() {
    alone(|| {
        let absent = ["libamdhip64.so.99", "libabsent.so"];
        absent.iter().chain(&["libbeside.so"]).for_each(|name| build(name, &[]));
        let file = plugin(&[
            "-l:libamdhip64.so.99",
            "-lbeside",
            "-lresolv",
            "-labsent",
            "-Wl,-rpath,$ORIGIN",
        ]);
        absent.iter().for_each(|name| fs::remove_file(name).unwrap());
        let error = Plugin::load(&file).unwrap_err();
        assert!(
            matches!(&error, Error::MissingLibraries { libraries, .. } if *libraries == absent),
            "{error}"
        );
        assert!(error.to_string().contains("install ROCm 99"), "{error}");
    });
}
