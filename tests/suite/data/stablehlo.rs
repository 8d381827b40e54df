//! StableHLO's own test programs, each through compile, artifact, load and run. A program compares
//! its result with an expected value by calling `check.*`, which are Rust custom calls here.
//!
//! Few of them have a use for a kernel, so the graph that each is lifted into is asked for by name.
//! With `ZMLC_TEST_FULL` set, all are fully optimized, and they also run as they came.

use std::{
    io::Read,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use zmlc::{
    CompileOptions, LoadOptions,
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

fn quick_to_compile() -> CompileOptions {
    CompileOptions::default()
        .xla_flag("xla_backend_optimization_level", 0)
        .xla_flag("xla_cpu_use_fusion_emitters", false)
}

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

/// Which form of a program runs.
#[derive(Clone, Copy)]
enum Form {
    /// The graph that it is lifted into, with any kernels that this gets.
    Lifted,
    /// The module as it came.
    Portable,
}

struct Harness {
    form: Form,
    platform: Platform,
    sandbox: Sandbox,
}

impl Harness {
    fn new(form: Form) -> Harness {
        let (sandbox, platform) = (Sandbox::new(), Platform::new(&options()).unwrap());
        platform.register_target::<Check<0>>().unwrap();
        platform.register_target::<Check<1>>().unwrap();
        platform.register_target::<Check<2>>().unwrap();
        Harness { form, platform, sandbox }
    }

    fn run(&self, name: &str, text: &str, options: CompileOptions) -> anyhow::Result<()> {
        let module = text.replace(
            "{has_side_effect = true}",
            "{has_side_effect = true, api_version = 4 : i32, backend_config = {}}",
        );
        let (path, ran) = (self.sandbox.path(name), Arc::new(AtomicUsize::new(0)));
        let imported = Program::from_stablehlo(module.clone(), &self.platform)?;
        let program = match self.form {
            Form::Lifted => imported.lifted()?.with_options(options),
            Form::Portable => imported.with_options(options.kernels(false)),
        };
        let is_lifted = program.stablehlo()? != module;
        anyhow::ensure!(is_lifted == matches!(self.form, Form::Lifted), "the other form would run");
        Artifact::builder().entry("main", &program).platform(&self.platform).write(&path)?;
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
fn every_program_passes_lifted_but_the_known_failures() {
    if std::env::var_os("ZMLC_TEST_FULL").is_none() {
        return run_all(Form::Lifted, 4);
    }
    run_all(Form::Lifted, 1);
    run_all(Form::Portable, 1);
}

/// LLVM optimizes one program in every `period`, since that takes most of the time.
fn run_all(form: Form, period: usize) {
    let (programs, harness, failures) = (programs(), Harness::new(form), Mutex::new(Vec::new()));
    assert_eq!(programs.len(), 1765);
    let queue = Mutex::new(programs.iter().enumerate());
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..harness.platform.threads() {
            scope.spawn(|| {
                while let Some((index, (name, text))) = next() {
                    let options = if index % period == 0 {
                        CompileOptions::default()
                    } else {
                        quick_to_compile()
                    };
                    if let Err(error) = harness.run(name, text, options) {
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
    assert_eq!(programs.len() - failures.len(), 1764);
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
    let harness = Harness::new(Form::Lifted);
    let run = |name, text: &str| harness.run(name, text, CompileOptions::default());
    for target in CHECKS {
        let check = format!(
            "stablehlo.custom_call @{target}(%y, %e) {{has_side_effect = true}} : (tensor<2xf32>, tensor<2xf32>) -> ()"
        );
        run("right", &program("4.0", &check)).unwrap();
        assert_error(run("wrong", &program("4.01", &check)), "element 1 is 4, expected 4.01");
        assert_error(run("nan", &program("0x7FC00000", &check)), "expected NaN");
    }
    assert_error(run("unchecked", &program("4.0", "")), "0 of 0 checks ran");
}
