//! Compiling for accelerators with their real plugins and no device. The first run downloads about 530 MB.

mod cuda;
mod kernels;
mod scale;
mod tpu;

use std::{path::PathBuf, process::Command, sync::LazyLock};

use serde_json::{Value as Json, json};
use zmlc::{
    Mesh, PlatformKind, Sharding, Target,
    prelude::*,
    runtime::{plugins, weights::ModelFiles},
};

use super::data;
use crate::support::*;

/// Installed once, in the default home.
fn plugin(kind: PlatformKind) -> PathBuf {
    let installer = plugins::Installer::new(kind).compile_only(true);
    installer.install(|_| {}).unwrap().path
}

/// Targets that go into one artifact, each with the device that its code names.
#[derive(Clone, Copy)]
struct Targets(&'static [(&'static str, &'static str)]);

const CPU: (&str, &str) = ("cpu", std::env::consts::ARCH);
const H100: (&str, &str) = ("cuda:h100", "sm_90");
const TWO: Targets = Targets(&[CPU, H100]);

impl Targets {
    fn flags(self) -> String {
        self.0.iter().map(|(target, _)| format!(" --target {target}")).collect()
    }
}

/// `zmlc` in a network namespace that has no interface up. It has the CUDA plugin, and the TPU's if `args` name one.
fn offline(sandbox: &Sandbox, args: &str) -> Command {
    static CUDA: LazyLock<PathBuf> = LazyLock::new(|| plugin(PlatformKind::Cuda));
    static TPU: LazyLock<PathBuf> = LazyLock::new(|| plugin(PlatformKind::Tpu));
    let mut command = unshared(sandbox, "n");
    command.arg(env!("CARGO_BIN_EXE_zmlc")).args(args.split_whitespace());
    command.env("ZMLC_CUDA_PLUGIN", &*CUDA).env("TPU_SKIP_MDS_QUERY", "1");
    if args.contains("--target tpu:") {
        command.env("ZMLC_TPU_PLUGIN", &*TPU);
    }
    command
}

/// What `inspect` says of every bucket's native code for `target`, with the name of its `entry`.
fn native(sandbox: &Sandbox, file: &str, target: &str) -> Vec<Json> {
    let described = sandbox.zmlc(&format!("inspect {file} --json")).succeeds().json();
    let of_entry = |entry: &Json| {
        let find = |bucket: &Json| {
            let mut all = bucket["native"].as_array().unwrap().iter().cloned();
            let found = all.find(|code| code["target"] == target);
            let mut code = found.unwrap_or_else(|| panic!("no code for {target}"));
            code["entry"] = entry["name"].clone();
            code
        };
        let other =
            if target.starts_with("cpu") { ["others", "accelerators"] } else { ["cpu_kernels"; 2] };
        let buckets = entry["buckets"].as_array().unwrap().iter();
        Vec::from_iter(
            buckets.filter(|it| other.iter().all(|other| it["meant_for"] != *other)).map(find),
        )
    };
    described["entries"].as_array().unwrap().iter().flat_map(of_entry).collect()
}

fn calls_zmlc(code: &Json) -> bool {
    code["custom_calls"].as_object().unwrap().keys().any(|target| target.starts_with("zmlc."))
}

/// ROCm's library goes by cuBLAS's name too.
fn uses_the_vendors_products(code: &Json) -> bool {
    code["custom_calls"].as_object().unwrap().keys().any(|target| target.starts_with("__cublas"))
}

/// Only the CPU's code calls kernels, and each target's holds at least the weights.
fn check_targets(sandbox: &Sandbox, targets: Targets, weight_bytes: u64) {
    for &(target, device) in targets.0 {
        let weighted =
            |code: &Json| ["sample", "penalize", "restrict"].iter().all(|it| code["entry"] != *it);
        for code in native(sandbox, "m.zmlc", target).into_iter().filter(weighted) {
            assert_eq!(
                (&code["device"], calls_zmlc(&code)),
                (&json!(device), target == "cpu"),
                "{code}"
            );
            assert!(code["memory"]["arguments"].as_u64().unwrap() >= weight_bytes, "{code}");
        }
        offline(sandbox, &format!("verify m.zmlc --strict --target {target}")).succeeds();
    }
    let artifact = Artifact::open(sandbox.path("m.zmlc")).unwrap();
    let manifest = serde_json::to_value(artifact.manifest()).unwrap();
    let sections = |value: &Json| -> u64 {
        let ids = value.as_array().unwrap().iter().map(|item| item["section"].as_u64().unwrap());
        let size = |id| artifact.section(serde_json::from_value(json!(id)).unwrap()).unwrap().len();
        std::collections::BTreeSet::from_iter(ids).into_iter().map(size).sum::<usize>() as u64
    };
    let buckets = manifest["entries"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|entry| entry["buckets"].as_array().unwrap());
    let code: u64 =
        buckets.map(|bucket| sections(&bucket["native"]) + sections(&bucket["lowered"])).sum();
    // What is left besides one copy of the weights is the manifest, the portable forms and the tokenizer.
    let rest = artifact.size() - code - weight_bytes;
    assert!(rest < weight_bytes / 10, "{rest} bytes are unaccounted for");
}

/// Leaves `m.zmlc`.
fn mnist_still_runs_here(targets: Targets) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.example("mnist", "--export first.zmlc").arg(data("mnist/mnist.pt")).succeeds();
    let compile = format!("compile first.zmlc -o m.zmlc {}", targets.flags());
    let printed = offline(&sandbox, &compile).succeeds();
    assert!(
        printed.err.lines().all(|line| line.starts_with("compiling") || line.starts_with("wrote")),
        "{}",
        printed.err
    );
    check_targets(&sandbox, targets, 4 * (500 * 785 + 10 * 501));
    let files = ["mnist/t10k-images-idx3-ubyte.gz", "mnist/t10k-labels-idx1-ubyte.gz"].map(data);
    assert!(
        sandbox
            .example("mnist", "m.zmlc")
            .args(files)
            .succeeds()
            .out
            .ends_with("correct: 9826/10000\n")
    );
    sandbox
}

fn an_onnx_model_compiles(targets: Targets) {
    let sandbox = Sandbox::new();
    let compile = format!("compile -o m.zmlc --dim batch=2 --dim sequence=9{}", targets.flags());
    offline(&sandbox, &compile).arg(data("onnx/gpt2/model.onnx")).succeeds();
    for &(target, device) in targets.0 {
        let [code] = &native(&sandbox, "m.zmlc", target)[..] else { panic!("it has one bucket") };
        assert_eq!((&code["device"], calls_zmlc(code)), (&json!(device), target == "cpu"));
        offline(&sandbox, &format!("verify m.zmlc --strict --target {target}")).succeeds();
    }
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the vendors' plugins"]
fn an_onnx_model_compiles_for_two_platforms() {
    an_onnx_model_compiles(TWO);
}

/// The portable form of the batched entry, and of each block format.
fn batches_and_blocks_compile(targets: Targets) {
    let sandbox = crate::models::with_model("llama3");
    let blocks = repository("tests/fixtures/frozen/kernels-v4.zmlc");
    std::fs::copy(blocks, sandbox.path("blocks.zmlc")).unwrap();
    for source in ["model --lengths 1 --batches 2 --cache-dtype f16", "blocks.zmlc"] {
        offline(&sandbox, &format!("compile {source} -o m.zmlc{}", targets.flags())).succeeds();
        for &(target, _) in &targets.0[1..] {
            assert!(!native(&sandbox, "m.zmlc", target).iter().any(calls_zmlc));
        }
    }
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn batches_and_blocks_compile_for_two_platforms() {
    batches_and_blocks_compile(TWO);
}

fn verdict(sandbox: &Sandbox, target: &str) -> String {
    offline(sandbox, &format!("verify m.zmlc --target {target}")).succeeds().out
}

#[test]
#[ignore = "needs ZMLC_TEST_DATA and the vendors' plugins"]
fn mnist_for_two_platforms_still_runs_here() {
    let sandbox = mnist_still_runs_here(TWO);
    assert!(verdict(&sandbox, "cuda:h200").contains("loads natively"));
    assert!(verdict(&sandbox, "cuda:a100").contains("it needs:  sm_90\n  this host: sm_80"));
}

#[test]
#[ignore = "needs the hub and the vendors' plugins"]
fn smollm2_for_two_platforms_still_generates_here_and_expands_no_matrix() {
    smollm2_still_generates_here(TWO);
}

fn smollm2_still_generates_here(targets: Targets) {
    let files = ModelFiles::open("hf://HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    let names = [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ];
    let paths = names.map(|name| files.file(name).unwrap().unwrap());
    let (matrices, norms) = (134_479_872, 2 * 35_136);
    for (flags, weight_bytes) in [
        ("--quantize q8_0 --context 256", matrices / 32 * 34 + norms),
        ("--quantize q4_0", matrices / 32 * 18 + norms),
    ] {
        let sandbox = Sandbox::new();
        let compile =
            format!("compile -o m.zmlc --lengths 1 --batches 1 {} {flags}", targets.flags());
        offline(&sandbox, &compile).arg(paths[0].parent().unwrap()).succeeds();
        check_targets(&sandbox, targets, weight_bytes);
        if targets.0.contains(&H100) {
            let step = &native(&sandbox, "m.zmlc", H100.0)[0];
            let [temporaries, arguments] =
                ["temporaries", "arguments"].map(|it| step["memory"][it].as_f64().unwrap());
            assert!(temporaries < 12e6, "{step}");
            match step["bytes_accessed"].as_f64() {
                Some(bytes) => assert!(bytes <= 1.3 * arguments, "{step}"),
                None => println!("NOT CHECKED: the plugin gives no estimate of the bytes accessed"),
            }
        }
        let alone = format!("compile -o alone.zmlc --lengths 1 --batches 1 {flags}");
        sandbox.zmlc(&alone).arg(paths[0].parent().unwrap()).succeeds();
        let [text, wanted] = ["m", "alone"].map(|name| {
            let mut generate =
                sandbox.zmlc(&format!("generate {name}.zmlc --strict --max-tokens 8 --prompt"));
            generate.arg("The capital of France is").succeeds().out
        });
        assert_eq!(text, wanted);
        assert!(flags.contains("q4_0") || text.starts_with(" Paris."), "{text}");
    }
}

/// An artifact with no native code and no weights, for the program to add targets to.
fn write_portable(sandbox: &Sandbox, program: &Program) {
    Artifact::builder()
        .entry("f", program)
        .target("portable")
        .unwrap()
        .write(sandbox.path("p.zmlc"))
        .unwrap();
}

fn mlp(hidden: usize) -> Program {
    let up = Tensor::weight("up", shape![hidden = hidden, d = 1024; f32]);
    let down = Tensor::weight("down", shape![d = 1024, hidden = hidden; f32]);
    trace_fn(|x| x.dot(up, "d").gelu().dot(down, "hidden"), shape![b = 8, d = 1024; f32]).unwrap()
}

fn four_ways(program: &Program) -> Program {
    program
        .sharded(&Sharding::new(Mesh::new([("model", 4)]).unwrap()).split("hidden", "model"))
        .unwrap()
}

/// Leaves the portable artifact.
fn sharded_holds_collectives_and_a_quarter_of_its_weights(targets: Targets) -> Sandbox {
    let sandbox = Sandbox::new();
    write_portable(&sandbox, &four_ways(&mlp(4096)));
    offline(&sandbox, &format!("compile p.zmlc -o m.zmlc {}", targets.flags())).succeeds();
    for (target, _) in targets.0 {
        let code = &native(&sandbox, "m.zmlc", target)[0];
        assert_eq!(
            (&code["collectives"], calls_zmlc(code)),
            (&json!({ "all-reduce": 1 }), *target == "cpu"),
            "{code}"
        );
        assert_eq!(code["memory"]["arguments"], 4 * (2 * 1024 * 1024 + 8 * 1024));
    }
    sandbox
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn a_sharded_model_holds_collectives_and_a_quarter_of_its_weights() {
    sharded_holds_collectives_and_a_quarter_of_its_weights(TWO);
}

fn every_target_compiles(platforms: &[PlatformKind]) {
    let sandbox = Sandbox::new();
    write_portable(&sandbox, &trace_fn(|x| x.tanh() + 1, shape![8; f32]).unwrap());
    let wanted = |target: &Target| target.platform().is_some_and(|it| platforms.contains(&it));
    let targets: Vec<Target> = Target::all().filter(wanted).collect();
    let flags: String = targets.iter().map(|target| format!(" --target {target}")).collect();
    offline(&sandbox, &format!("compile p.zmlc -o m.zmlc{flags}")).succeeds();
    // What the plugin said of each must be what zmlc expects of that machine.
    for target in targets {
        offline(&sandbox, &format!("verify m.zmlc --strict --target {target}")).succeeds();
    }
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn every_cuda_target_compiles() {
    every_target_compiles(&[PlatformKind::Cuda]);
}

/// The command that compiles `program` into `m.zmlc`.
fn compile(sandbox: &Sandbox, program: &Program, target: &str) -> Command {
    write_portable(sandbox, program);
    offline(sandbox, &format!("compile p.zmlc -o m.zmlc --target {target}"))
}

/// Small arguments, and 16 GiB in between.
fn wasteful() -> Program {
    let pairs = |x: Tensor| Tensor::barrier(x.outer(x.rename("a", "b"))).sum(..);
    trace_fn(pairs, shape![a = 1 << 16; f32]).unwrap()
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn what_does_not_fit_the_device_is_refused() {
    let sandbox = Sandbox::new();
    compile(&sandbox, &wasteful(), "cuda:h100-mig")
        .fails(&["does not fit in the memory of cuda:h100-mig", "of temporaries"]);
    compile(&sandbox, &wasteful(), "cuda:h100").succeeds();
}

fn printing() -> Program {
    trace_fn(|x| x.print("x") + 1, shape![4; f32]).unwrap()
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn a_custom_op_compiles_where_it_has_a_body() {
    let sandbox = Sandbox::new();
    compile(&sandbox, &printing(), "cuda:h100").succeeds();
    assert_eq!(
        native(&sandbox, "m.zmlc", "cuda:h100")[0]["custom_calls"],
        json!({ "zmlc.call": 1 })
    );
}

/// The real ROCm plugin. Its libraries are absent, or are stand-ins whose functions do nothing.
#[test]
#[ignore = "needs the vendors' plugins"]
fn rocm_names_its_missing_libraries_and_compiles_with_stand_ins() {
    let (sandbox, plugin) = (Sandbox::new(), plugin(PlatformKind::Rocm));
    write_portable(&sandbox, &trace_fn(|x| x.matmul(x).tanh(), shape![64, 64; bf16]).unwrap());
    let zmlc = |args: &str| {
        let mut command = sandbox.zmlc(args);
        command.env("ZMLC_ROCM_PLUGIN", &plugin).env("LD_LIBRARY_PATH", sandbox.path(""));
        command.env("ROCM_PATH", sandbox.path("rocm"));
        command
    };
    let compile =
        "compile p.zmlc -o m.zmlc --target rocm:gfx90a --target rocm:gfx942 --target rocm:gfx950";
    let listed = sandbox.command("ldd", "").arg(&plugin).succeeds().out;
    let missing: Vec<&str> =
        listed.lines().filter_map(|line| line.trim().strip_suffix(" => not found")).collect();
    if !missing.is_empty() {
        zmlc(compile).fails(&[&missing[..], &["ROCm 7.14"]].concat());
        assert!(!sandbox.path("m.zmlc").exists());
        let symbols =
            sandbox.command("nm", "--dynamic --undefined-only").arg(&plugin).succeeds().out;
        let wanted = symbols.lines().filter_map(|line| line.trim().strip_prefix("U "));
        let foreign = wanted
            .filter(|symbol| !["@GLIBC", "@CXXABI", "@GCC"].iter().any(|own| symbol.contains(own)));
        let define = |symbol: &str| {
            format!("int {}(void) {{ return 100; }}\n", symbol.split('@').next().unwrap())
        };
        sandbox.write("stand_in.c", foreign.map(define).collect::<String>());
        // ROCm keeps its copies of the system's libraries where the loader does not look.
        let apart = "rocm/lib/rocm_sysdeps/lib";
        std::fs::create_dir_all(sandbox.path(apart)).unwrap();
        for library in missing {
            let folder = if library.contains("sysdeps") { apart } else { "." };
            sandbox
                .command(
                    "cc",
                    &format!(
                        "-shared -fPIC -w stand_in.c -Wl,-soname,{library} -o {folder}/{library}"
                    ),
                )
                .succeeds();
        }
    }
    zmlc(compile).succeeds();
    zmlc("verify m.zmlc --strict --target rocm:gfx942").succeeds();
    assert_eq!(native(&sandbox, "m.zmlc", "rocm:gfx90a")[0]["device"], "gfx90a");
    assert!(uses_the_vendors_products(&native(&sandbox, "m.zmlc", "rocm:gfx942")[0]));
}
