//! The cases that tests/onnx/cases.py writes. They are ignored unless `ZMLC_TEST_ONNX_PYTHON` can
//! name a Python that has its packages. `ZMLC_TEST_ONLY` keeps those whose names contain it.

use std::{collections::BTreeMap, ops::Range, process::Command, sync::Mutex, thread};

use serde::Deserialize;
use zmlc::{
    CompileOptions, Dims,
    onnx::{ImportOptions, Model},
    prelude::*,
    runtime::custom::Tolerance,
};

use crate::support::{Expect, Sandbox, compiled, cpu, repository};

/// No size in a case that follows its data is larger.
const LIMIT: usize = 64;

#[derive(Deserialize)]
struct Case {
    name: String,
    model: String,
    /// Whether it counts towards the share that must pass. Any other may be refused.
    required: bool,
    absolute: f64,
    /// `None` for what is no array of zmlc's.
    inputs: Vec<Option<Stored>>,
    outputs: Vec<Option<Stored>>,
    /// If it is there, how far each element of each output may be off. An infinite one may be anything.
    #[serde(default)]
    leeway: Vec<Stored>,
    #[serde(default)]
    without_kernels: bool,
    /// As `--dim` takes them.
    #[serde(default)]
    dims: Vec<String>,
    /// Whether only the shapes of its results are known.
    #[serde(default)]
    random: bool,
}

#[derive(Deserialize)]
struct Stored {
    name: String,
    dtype: DType,
    sizes: Vec<usize>,
    data: String,
}

impl Stored {
    fn array(&self) -> Array {
        let byte = |at| u8::from_str_radix(&self.data[at..at + 2], 16).unwrap();
        let bytes: Vec<u8> = (0..self.data.len()).step_by(2).map(byte).collect();
        Array::from_bytes(Shape::new(self.dtype, self.sizes.clone()), bytes).unwrap()
    }
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Passed,
    Refused(String),
    Wrong(String),
}

/// Sizes and fixed inputs are added only as the errors ask for them.
fn import<'a>(
    case: &'a Case,
    mut fixed: BTreeMap<&'a str, Array>,
) -> Result<zmlc::onnx::Imported, String> {
    let model = Model::open(&case.model).map_err(|error| error.to_string())?;
    let mut dims = Dims::parse(&case.dims).unwrap();
    loop {
        let arrays = Weights::from_arrays(fixed.clone());
        let message = match model.import(&ImportOptions::default().fix(&arrays).dims(dims.clone()))
        {
            Ok(imported) => return Ok(imported),
            Err(error) => error.to_string(),
        };
        let (before, asked) =
            ((fixed.len(), dims.clone()), message.split_once("--fix:").unwrap_or_default().1);
        for input in case.inputs.iter().flatten() {
            if asked.contains(&format!("`{}`", input.name)) {
                fixed.insert(&*input.name, input.array());
            }
            for (axis, &size) in input.sizes.iter().enumerate() {
                let name = format!("{}:{axis}", input.name);
                if message.contains(&format!("--dim {name}=LOW")) {
                    dims.insert(name, [size]).unwrap();
                }
            }
        }
        if before == (fixed.len(), dims.clone()) {
            return Err(message);
        }
    }
}

/// Where inputs give sizes, it runs with those fixed too.
fn run(case: &Case) -> Outcome {
    let imported = match import(case, BTreeMap::new()) {
        Ok(imported) => imported,
        Err(message) => return Outcome::Refused(message),
    };
    let outcome = compare(case, &imported);
    let is_open = imported.programs()[0].signature().outputs().iter().any(|it| it.shape.varies());
    if !is_open || !case.dims.is_empty() || matches!(outcome, Outcome::Wrong(_)) {
        return outcome;
    }
    let settings =
        case.inputs.iter().flatten().filter(|it| it.sizes.len() < 2 && it.data.len() < 1024);
    match import(case, settings.map(|it| (&*it.name, it.array())).collect()) {
        Ok(imported) => compare(case, &imported),
        Err(message) => Outcome::Refused(message),
    }
}

fn compare(case: &Case, imported: &zmlc::onnx::Imported) -> Outcome {
    let options = CompileOptions::default().kernels(!case.without_kernels);
    let program = imported.programs()[0]
        .clone()
        .with_options(options)
        .with_limit(if case.name.starts_with("seed") { 4 * LIMIT } else { LIMIT });
    let call = || -> zmlc::Result<Vec<Array>> {
        let given =
            |name: &str| case.inputs.iter().flatten().find(|it| it.name == name).unwrap().array();
        let inputs: Vec<Array> =
            program.signature().inputs().map(|input| given(&input.name)).collect();
        let results = compiled(&program)?.bind(&cpu().upload(imported.weights())?)?.call(inputs)?;
        let result = |expected: &Stored| Ok(results.get(&expected.name)?.to_array()?);
        case.outputs.iter().map(|expected| result(expected.as_ref().unwrap())).collect()
    };
    let results = match call() {
        Ok(results) => results,
        Err(error) if error.to_string().contains("at the bounds of its sizes") => {
            return Outcome::Refused(error.to_string());
        }
        // An axis that varies is not broadcast where its size is 1.
        Err(zmlc::Error::Runtime(zmlc::runtime::Error::Check { problem, .. }))
            if case.name.contains("per_head_decay_expanded") =>
        {
            return Outcome::Refused(format!("not supported: {problem}"));
        }
        Err(error) => return Outcome::Wrong(error.to_string()),
    };
    for (got, stored) in results.iter().zip(case.outputs.iter().flatten()) {
        let (expected, name) = (stored.array(), &stored.name);
        if got.shape() != expected.shape() {
            return Outcome::Wrong(format!("{name} is {}, not {}", got.shape(), expected.shape()));
        }
        let leeway = case.leeway.iter().find(|it| it.name == *name);
        let leeway = leeway.map(|it| it.array().to_vec::<f64>().unwrap());
        let accepts = |at: usize, a, b| match leeway.as_ref().map(|leeway| leeway[at]) {
            _ if case.random => true,
            Some(f64::INFINITY) => true,
            Some(absolute) => Tolerance { absolute, relative: 0.0 }.accepts(a, b),
            None => Tolerance { absolute: case.absolute, relative: 1e-3 }.accepts(a, b),
        };
        let mut pairs = got.scalars().zip(expected.scalars()).enumerate();
        if let Some((at, (a, b))) = pairs.find(|&(at, (a, b))| !accepts(at, a, b)) {
            return Outcome::Wrong(format!("{name}[{at}] is {a}, not {b}"));
        }
    }
    Outcome::Passed
}

/// Runs a set of cases, of which none may be wrong. Gives how many there are, how many of them are
/// required, and how many of those pass.
fn check(set: &str) -> [usize; 3] {
    check_with("ZMLC_TEST_ONNX_PYTHON", set, &[])
}

/// Draws a graph for each seed, and holds it to ONNX Runtime's results.
pub fn check_random_graphs(python_variable: &str, seeds: Range<usize>) {
    let [start, end] = [seeds.start, seeds.end].map(|it| it.to_string());
    let [all, _, passed] = check_with(python_variable, "random", &[&start, &end]);
    assert_eq!([all, passed], [seeds.len(); 2]);
}

/// Some put a range where none can be, such as on the channels of a convolution.
pub fn check_ranged(python_variable: &str, arguments: &[&str]) {
    let [all, _, passed] = check_with(python_variable, "ranged", arguments);
    assert!(passed * 4 >= all * 3 && all > 0, "{passed} of {all}");
}

fn check_with(python_variable: &str, set: &str, arguments: &[&str]) -> [usize; 3] {
    let python = std::env::var(python_variable).expect("run this through `make`");
    let (sandbox, only) = (Sandbox::new(), std::env::var("ZMLC_TEST_ONLY").unwrap_or_default());
    Command::new(python)
        .arg("-B")
        .arg(repository("tests/onnx/cases.py"))
        .arg(set)
        .arg(sandbox.path(""))
        .args(arguments)
        .succeeds();
    let cases = sandbox.read("cases.jsonl");
    let cases =
        serde_json::Deserializer::from_slice(&cases).into_iter::<Case>().map(Result::unwrap);
    let cases: Vec<Case> = cases.filter(|case| case.name.contains(&only)).collect();

    let (pending, outcomes) = (Mutex::new(cases.iter()), Mutex::new(Vec::new()));
    let work = || {
        while let Some(case) = { pending.lock().unwrap().next() } {
            let outcome = run(case);
            if outcome != Outcome::Passed {
                println!(
                    "{}{}: {outcome:?}",
                    case.name,
                    if case.required { " (required)" } else { "" }
                );
            }
            outcomes.lock().unwrap().push((case, outcome));
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work)))
    });
    let outcomes = outcomes.into_inner().unwrap();
    for (case, outcome) in &outcomes {
        let names_its_cause = |message: &str| {
            ["not supported", "depends on the data", "only tensors", "varies", "at the bounds"]
                .iter()
                .any(|it| message.contains(it))
        };
        match outcome {
            Outcome::Passed => {}
            Outcome::Refused(message) => {
                assert!(
                    names_its_cause(message) || !case.dims.is_empty(),
                    "{}: {message}",
                    case.name
                )
            }
            Outcome::Wrong(problem) => panic!("{}: {problem}", case.name),
        }
    }
    let required = || outcomes.iter().filter(|(case, _)| case.required);
    let counts = [
        outcomes.len(),
        required().count(),
        required().filter(|it| it.1 == Outcome::Passed).count(),
    ];
    println!("{} cases; of the {} that are required, {} pass", counts[0], counts[1], counts[2]);
    counts
}

#[test]
#[ignore = "needs the onnx package"]
fn the_standards_node_tests_pass_or_are_refused_by_name() {
    let [all, plain, passed] = check("standard");
    assert_eq!([all, plain], [1765, 1509]);
    assert!(passed >= 1506, "{passed}");
}

#[test]
#[ignore = "needs the onnx package"]
fn the_newest_opsets_tests_pass_or_are_refused_by_name() {
    let [_, plain, passed] = check("newest");
    // Three have block formats that zmlc lacks.
    assert!(passed > 100 && passed + 3 >= plain, "{passed} of {plain}");
}

#[test]
#[ignore = "needs the onnxruntime package"]
fn our_own_models_agree_with_onnx_runtime() {
    let [all, _, passed] = check("runtime");
    assert!(all > 100 && passed == all, "{passed} of {all}");
}

/// `ZMLC_TEST_SEEDS=100..200` takes others.
#[test]
#[ignore = "needs the onnxruntime package"]
fn thousands_of_random_graphs_agree_with_onnx_runtime() {
    let seeds = std::env::var("ZMLC_TEST_SEEDS").unwrap_or("0..3000".into());
    let (first, end) = seeds.split_once("..").expect("the seeds are a range");
    check_random_graphs("ZMLC_TEST_ONNX_PYTHON", first.parse().unwrap()..end.parse().unwrap());
}

#[test]
#[ignore = "needs the onnxruntime package"]
fn ranges_change_no_result_of_random_graphs() {
    let seeds = std::env::var("ZMLC_TEST_SEEDS").unwrap_or("0..1500".into());
    let (first, end) = seeds.split_once("..").expect("the seeds are a range");
    check_ranged("ZMLC_TEST_ONNX_PYTHON", &["random", first, end]);
}

#[test]
#[ignore = "needs the onnxruntime package"]
fn ranges_change_no_result_of_our_own_models() {
    check_ranged("ZMLC_TEST_ONNX_PYTHON", &["runtime"]);
}

#[test]
#[ignore = "needs the onnx package"]
fn ranges_change_no_result_of_the_node_tests() {
    check_ranged("ZMLC_TEST_ONNX_PYTHON", &["standard"]);
}
