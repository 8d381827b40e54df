//! StableHLO's own test programs, each through compile, artifact, load and run. A program compares
//! its result with an expected value by calling `check.*`, which are Rust custom calls here.

use std::{
    io::Read,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use zmlc::{
    LoadOptions,
    custom::{AnyIn, CustomOp, OpError, Tolerance},
    prelude::*,
};

use super::data;
use crate::support::*;

/// The programs that do not pass, each with its cause and a word of its error.
const KNOWN_FAILURES: &[(&str, &str, &str)] = &[(
    "convert_element_type_int8_100_100.mlir",
    "its i1 constant has a byte for each element, and the plugin's MLIR wants them packed",
    "elements hex data size is invalid",
)];

/// Integers and bools must be equal. Floats get a tolerance even from `expect_eq`, whose expected
/// values came from another backend.
fn tolerance(dtype: DType) -> Tolerance {
    let both = match dtype.real() {
        DType::F64 => 1e-9,
        DType::F32 => 1e-4,
        DType::F16 | DType::BF16 => 2e-2,
        _ => 0.0,
    };
    Tolerance { absolute: both, relative: both }
}

const CHECKS: [&str; 3] = ["check.expect_eq", "check.expect_close", "check.expect_almost_eq"];

/// Counts the checks that ran.
struct Check<const KIND: usize>(Arc<AtomicUsize>);

impl<const KIND: usize> CustomOp for Check<KIND> {
    const NAME: &'static str = CHECKS[KIND];
    const SIDE_EFFECTS: bool = true;
    type Inputs<'a> = (AnyIn<'a>, AnyIn<'a>);
    type Outputs<'a> = ();
    type Attributes = ();

    fn cpu(&self, (got, expected): Self::Inputs<'_>, (): (), (): ()) -> Result<(), OpError> {
        let (got, expected) = (got.to_array()?, expected.to_array()?);
        if got.shape() != expected.shape() {
            return Err(format!("got {}, expected {}", got.shape(), expected.shape()).into());
        }
        let tolerance = tolerance(got.dtype());
        if let Some((at, (got, expected))) = got
            .scalars()
            .zip(expected.scalars())
            .enumerate()
            .find(|&(_, (a, b))| !tolerance.accepts(a, b))
        {
            return Err(format!("element {at} is {got}, expected {expected}").into());
        }
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

struct Harness {
    platform: Platform,
    sandbox: Sandbox,
}

impl Harness {
    fn new() -> Harness {
        // With a cache, learning a program's signature and building its artifact share one compile.
        let sandbox = Sandbox::new();
        let platform =
            Platform::new(&options().cache(true).cache_dir(sandbox.path("cache"))).unwrap();
        platform.register_target::<Check<0>>().unwrap();
        platform.register_target::<Check<1>>().unwrap();
        platform.register_target::<Check<2>>().unwrap();
        Harness { platform, sandbox }
    }

    fn run(&self, name: &str, text: &str) -> anyhow::Result<()> {
        let module = text.replace(
            "{has_side_effect = true}",
            "{has_side_effect = true, api_version = 4 : i32, backend_config = {}}",
        );
        let (path, ran) = (self.sandbox.path(name), Arc::new(AtomicUsize::new(0)));
        Artifact::builder()
            .entry("main", &Program::from_stablehlo(module, &self.platform)?)
            .platform(&self.platform)
            .write(&path)?;
        let options = LoadOptions::default()
            .strict(true)
            .bind_op(Check::<0>(ran.clone()))
            .bind_op(Check::<1>(ran.clone()))
            .bind_op(Check::<2>(ran.clone()));
        Artifact::open(&path)?.load_with(&self.platform, options).entry("main")?.call(())?;
        let (ran, listed) =
            (ran.load(Ordering::Relaxed), text.matches("custom_call @check.").count());
        anyhow::ensure!(ran > 0 && ran == listed, "{ran} of {listed} checks ran");
        Ok(())
    }
}

fn programs() -> Vec<(String, String)> {
    let packed =
        std::io::BufReader::new(std::fs::File::open(data("stablehlo/testdata.tar.xz")).unwrap());
    let (mut archive, mut programs) =
        (tar::Archive::new(lzma_rust2::XzReader::new(packed, true)), Vec::new());
    for mut entry in archive.entries().unwrap().map(Result::unwrap) {
        let (name, mut text) = (
            entry.path().unwrap().file_name().unwrap().to_string_lossy().into_owned(),
            String::new(),
        );
        if name.ends_with(".mlir") {
            entry.read_to_string(&mut text).unwrap();
            programs.push((name, text));
        }
    }
    programs
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn every_program_passes_but_the_known_failures() {
    let (programs, harness, failures) = (programs(), Harness::new(), Mutex::new(Vec::new()));
    assert_eq!(programs.len(), 1765);
    let queue = Mutex::new(programs.iter());
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..harness.platform.threads() {
            scope.spawn(|| {
                while let Some((name, text)) = next() {
                    if let Err(error) = harness.run(name, text) {
                        failures.lock().unwrap().push((name.as_str(), error.to_string()));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    let is_known = |(name, error): &(&str, String)| {
        KNOWN_FAILURES.iter().any(|(known, _, word)| known == name && error.contains(word))
    };
    assert!(
        failures.iter().all(is_known) && failures.len() == KNOWN_FAILURES.len(),
        "{} failed: {failures:#?}",
        failures.len()
    );
    assert!(programs.len() - failures.len() >= 1760);
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn the_gathers_and_maxima_that_xla_gets_wrong_are_right_through_the_cli() {
    let (sandbox, mut count) = (Sandbox::new(), 0);
    let wanted = |name: &str| {
        ["gather_float32_10_10_10", "max_float32", "min_float32"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    for (name, text) in programs().into_iter().filter(|(name, _)| wanted(name)) {
        // The program returns its result and the expected value instead of checking them.
        let (before, rest) = text.split_once("stablehlo.custom_call @check.").unwrap();
        let (check, after) = rest.split_once('\n').unwrap();
        let inside =
            |text: &'_ str| text.split_once('(').unwrap().1.split_once(')').unwrap().0.to_owned();
        let (values, types) = (inside(check), inside(check.split_once(" : ").unwrap().1));
        let (head, body) = before.split_once("func.func public @main()").unwrap();
        let (body, after) = (body.split_once('\n').unwrap().1, after.split_once('\n').unwrap().1);
        sandbox.write(
            "p.mlir",
            format!(
                "{head}func.func @main() -> ({types}) {{\n{body}return {values} : {types}\n{after}"
            ),
        );
        sandbox.zmlc("compile p.mlir -o p.zmlc").succeeds();
        let results = sandbox.zmlc("run p.zmlc --json").succeeds().json();
        assert_eq!(results["result0"], results["result1"], "{name}");
        count += 1;
    }
    assert!(count >= 5);
}

#[test]
fn the_harness_fails_on_a_wrong_expected_value_and_on_a_missing_check() {
    let program = |expected: &str, check: &str| {
        format!(
            "func.func public @main() -> tensor<2xf32> {{
                %x = stablehlo.constant dense<[1.0, 2.0]> : tensor<2xf32>
                %y = stablehlo.add %x, %x : tensor<2xf32>
                %e = stablehlo.constant dense<[2.0, {expected}]> : tensor<2xf32>
                {check}
                return %y : tensor<2xf32>
            }}"
        )
    };
    let harness = Harness::new();
    for target in CHECKS {
        let check = format!(
            "stablehlo.custom_call @{target}(%y, %e) {{has_side_effect = true}} : (tensor<2xf32>, tensor<2xf32>) -> ()"
        );
        harness.run("right", &program("4.0", &check)).unwrap();
        assert_error(
            harness.run("wrong", &program("4.01", &check)),
            "element 1 is 4, expected 4.01",
        );
        assert_error(harness.run("nan", &program("0x7FC00000", &check)), "expected NaN");
    }
    assert_error(harness.run("unchecked", &program("4.0", "")), "0 of 0 checks ran");
}
