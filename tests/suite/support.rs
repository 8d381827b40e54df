//! What the tests share.

use std::{ffi::OsStr, fmt::Display, path::PathBuf, process::Command, sync::LazyLock};

use zmlc::{
    LoadedArtifact, PlatformKind, PlatformOptions,
    prelude::*,
    runtime::{Element, plugins::locate},
};

/// The CPU, except in the device checks, which run some of the tests on the platform that they find.
pub fn platform_kind() -> PlatformKind {
    std::env::var("ZMLC_TEST_PLATFORM").map_or(PlatformKind::Cpu, |name| name.parse().unwrap())
}

/// The folder of the device checks, which stands in for both the repository and its build.
fn bundle() -> Option<PathBuf> {
    std::env::var_os("ZMLC_TEST_BUNDLE").map(PathBuf::from)
}

fn zmlc_program() -> PathBuf {
    bundle().map_or(env!("CARGO_BIN_EXE_zmlc").into(), |bundle| bundle.join("bin/zmlc"))
}

/// The device checks may have no network, and so no other plugin than their platform's.
fn ensure_plugin() {
    if platform_kind() == PlatformKind::Cpu {
        zmlc::ensure_plugin(PlatformKind::Cpu).unwrap();
    }
}

/// An accelerator rounds the f32 factors of a product to 10 bits or fewer, which moves a sum by this share of its terms.
pub fn product_error() -> f64 {
    match platform_kind() {
        PlatformKind::Cpu => 0.0,
        PlatformKind::Tpu => 1.6e-2,
        _ => 2e-3,
    }
}

/// Loads what a GPU without zmlc's kernels would, on the CPU too.
pub fn as_on_a_gpu(artifact: &Artifact, platform: &Platform) -> LoadedArtifact {
    match platform.kind() {
        PlatformKind::Cpu | PlatformKind::Cuda => artifact
            .load_with(platform, zmlc::runtime::internal::imitating(PlatformKind::Cuda, "sm_75")),
        _ => artifact.load(platform),
    }
}

/// Without the cache, so that every test really compiles.
pub fn options() -> PlatformOptions {
    ensure_plugin();
    PlatformOptions::default().kind(platform_kind()).cache(false)
}

/// The platform of [`platform_kind`].
pub fn cpu() -> &'static Platform {
    static CPU: LazyLock<Platform> = LazyLock::new(|| Platform::new(&options()).unwrap());
    &CPU
}

/// For [`cpu`]. If `ZMLC_TEST_TARGET` names a target, such as `cuda:h100`, it must compile for that too.
pub fn compiled(program: &Program) -> zmlc::Result<Executable> {
    if let Ok(target) = std::env::var("ZMLC_TEST_TARGET") {
        Artifact::builder().entry("f", program).target(target)?.build()?;
    }
    program.compile(cpu())
}

pub fn vector<T: Element>(values: &[T]) -> Array {
    Array::new(shape![values.len(); T::DTYPE], values).unwrap()
}

/// 0, 1, 2, ... in the given shape.
pub fn ramp(shape: Shape) -> Array {
    Array::from_scalars(shape.clone(), 0..shape.len()).unwrap()
}

#[track_caller]
pub fn assert_error<T>(result: Result<T, impl Display>, expected: &str) {
    let Err(error) = result else { panic!("it succeeded, but should have said: {expected}") };
    let message = error.to_string();
    assert!(message.contains(expected), "the error lacks {expected:?}:\n{message}");
}

/// Every number in a JSON value, however deep.
pub fn numbers(json: &serde_json::Value) -> Vec<f32> {
    match json.as_array() {
        Some(items) => items.iter().flat_map(numbers).collect(),
        None => vec![json.as_f64().unwrap() as f32],
    }
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
    assert!(
        got.len() == expected.len() && !got.is_empty(),
        "{} values instead of {}",
        got.len(),
        expected.len()
    );
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((got - expected).abs() <= tolerance, "value {at} is {got} instead of {expected}");
    }
}

pub fn repository(path: &str) -> PathBuf {
    bundle().unwrap_or(env!("CARGO_MANIFEST_DIR").into()).join(path)
}

/// A scratch folder in which programs run, with a compile cache of its own and the real plugin.
pub struct Sandbox(tempfile::TempDir);

impl Sandbox {
    pub fn new() -> Sandbox {
        let parent = bundle().map_or(env!("CARGO_TARGET_TMPDIR").into(), |_| std::env::temp_dir());
        Sandbox(tempfile::tempdir_in(parent).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// For a command's standard input.
    pub fn input(&self, content: impl AsRef<[u8]>) -> std::fs::File {
        self.write("stdin", content);
        std::fs::File::open(self.path("stdin")).unwrap()
    }

    pub fn command(&self, program: impl AsRef<OsStr>, args: &str) -> Command {
        let mut command = Command::new(program);
        command.args(args.split_whitespace()).current_dir(self.0.path());
        ensure_plugin();
        let kind = platform_kind();
        command.env(kind.plugin_variable(), locate(kind).unwrap().path.canonicalize().unwrap());
        command.env("ZMLC_HOME", self.path("home")).env("ZMLC_PLATFORM", platform_kind().name());
        command.env_remove("ZMLC_THREADS").env_remove("ZMLC_LOG");
        command
    }

    pub fn zmlc(&self, args: &str) -> Command {
        self.command(zmlc_program(), args)
    }

    pub fn example(&self, name: &str, args: &str) -> Command {
        let path = zmlc_program().with_file_name("examples").join(name);
        assert!(
            path.is_file(),
            "{} is not built: run `make test`, or `cargo build --examples` first",
            path.display()
        );
        self.command(path, args)
    }
}

/// `unshare` with these namespaces, such as `n` for an empty network, ready for a program and its arguments.
pub fn unshared(sandbox: &Sandbox, namespaces: &str) -> Command {
    let as_root = if rustix::process::geteuid().is_root() { "" } else { "r" };
    sandbox.command("unshare", &format!("-{as_root}{namespaces}"))
}

pub struct Printed {
    pub out: String,
    pub err: String,
}

impl Printed {
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

pub trait Expect {
    fn exits(&mut self, code: i32) -> Printed;

    #[track_caller]
    fn succeeds(&mut self) -> Printed {
        self.exits(0)
    }

    /// Exit code 1, and every one of `causes` on stderr.
    #[track_caller]
    fn fails(&mut self, causes: &[&str]) -> Printed {
        let printed = self.exits(1);
        for cause in causes.iter().chain(&["error: "]) {
            assert!(printed.err.contains(cause), "stderr lacks {cause:?}:\n{}", printed.err);
        }
        assert!(!printed.err.contains("panicked"), "{}", printed.err);
        printed
    }
}

impl Expect for Command {
    #[track_caller]
    fn exits(&mut self, code: i32) -> Printed {
        let output = self.output().unwrap_or_else(|error| panic!("cannot run {self:?}: {error}"));
        let [out, err] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert_eq!(output.status.code(), Some(code), "{self:?}\nstdout:\n{out}\nstderr:\n{err}");
        Printed { out, err }
    }
}
