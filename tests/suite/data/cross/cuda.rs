//! What CUDA's code must be like to load and to be fast, as far as that shows without a card.

use super::*;
use crate::kernels::blocks::gguf;

#[test]
#[ignore = "needs the vendors' plugins"]
fn a_convolution_is_left_to_be_compiled_on_the_card() {
    let sandbox = Sandbox::new();
    let compile = format!("compile -o m.zmlc{}", TWO.flags());
    let printed =
        offline(&sandbox, &compile).arg(crate::models::families::fixture("resnet")).succeeds();
    assert!(printed.err.contains("will be compiled on the card"), "{}", printed.err);
    offline(&sandbox, "compile m.zmlc -o again.zmlc --target portable").succeeds();
    for name in ["m", "again"] {
        let verify =
            |target| offline(&sandbox, &format!("verify {name}.zmlc --strict --target {target}"));
        assert!(verify("cuda:h100").fails(&[]).out.contains("its convolutions' algorithms"));
        verify("cpu").succeeds();
    }
    assert!(!sandbox.zmlc("inspect m.zmlc --json").succeeds().out.contains("__cudnn"));
}

/// The temporaries of products with each block format, in bytes for each element of one matrix. They are
/// in the form without zmlc's kernels, which is also that of older cards and of sharded programs.
fn temporaries(sizes: [usize; 2], tokens: &[usize], chained: bool) -> Vec<(String, f64)> {
    let sandbox = Sandbox::new();
    let (weights, mut builder) = (gguf(&sandbox, sizes), Artifact::builder());
    let names = Vec::from_iter(weights.iter().map(|it| it.0.trim_end_matches(".weight")));
    for names in names.chunks(if chained { names.len() } else { 1 }) {
        let layers = Vec::from_iter(
            names.iter().map(|name| nn::Linear::from_weights(&weights.at(name)).unwrap()),
        );
        for &count in tokens {
            let chain = |layers: &Vec<nn::Linear>, x| layers.iter().fold(x, |x, it| it.forward(x));
            let program = trace(&layers, chain, shape![count, sizes[1]; f32]).unwrap();
            let both = Artifact::builder()
                .entry("f", &program)
                .target("portable")
                .unwrap()
                .build()
                .unwrap();
            let bucket = both.entry("f").unwrap().buckets().next().unwrap();
            let plain = bucket.lowered_stablehlo(PlatformKind::Rocm).unwrap().unwrap();
            let plain = Program::from_stablehlo(plain, cpu()).unwrap();
            builder
                .kernels(false)
                .entry(format!("{count} by {} {sizes:?}", names.concat()), &plain);
        }
    }
    builder.target("portable").unwrap().write(sandbox.path("p.zmlc")).unwrap();
    offline(&sandbox, "compile p.zmlc -o m.zmlc --target cuda:h100").succeeds();
    let bytes = |code: &Json| {
        code["memory"]["temporaries"].as_f64().unwrap() / (sizes[0] * sizes[1]) as f64
    };
    native(&sandbox, "m.zmlc", "cuda:h100")
        .iter()
        .map(|code| (code["entry"].to_string(), bytes(code)))
        .collect()
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn few_tokens_expand_no_matrix_and_many_expand_one_at_a_time() {
    for (sizes, tokens) in [([512, 2048], &[1, 8][..]), ([1024, 4096], &[1]), ([14336, 4096], &[1])]
    {
        let all = temporaries(sizes, tokens, false);
        assert!(all.len() == 20 * tokens.len() && all.iter().all(|it| it.1 < 0.5), "{all:.2?}");
    }
    let [(_, bytes)] = temporaries([2048, 2048], &[64], true)[..] else {
        panic!("it is one chain")
    };
    assert!(bytes < 4.0, "{bytes}");
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn a_step_is_one_graph_of_zmlcs_kernels() {
    let sandbox = crate::models::with_model("llama3");
    let flags = "--quantize q4_0 --lengths 1 --batches 1 --target cuda:h100";
    offline(&sandbox, &format!("compile model -o m.zmlc {flags}"))
        .env("XLA_FLAGS", "--xla_dump_to=dump")
        .succeeds();
    let thunks = sandbox
        .command("grep", "-rhE ^000.*kCommandBuffer|zmlc_ dump --include=*after_thunk_passes*")
        .succeeds()
        .out;
    // Those in a graph are indented. Each of two layers has four products and its attention, and there is the head.
    let kernels = Vec::from_iter(thunks.lines().filter(|it| it.contains("zmlc_")));
    assert!(kernels.len() == 11 && kernels.iter().all(|it| it.starts_with(' ')), "{thunks}");
}

fn product() -> Program {
    trace_fn(|x| x.matmul(x).tanh(), shape![64, 64; bf16]).unwrap()
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn a_plugin_that_describes_no_card_compiles_for_all() {
    let (sandbox, real) = (Sandbox::new(), plugin(PlatformKind::Cuda));
    let root = real.ancestors().nth(3).unwrap();
    let copy = sandbox.path("plugin").join(real.strip_prefix(root).unwrap());
    std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(root.join("nvidia"), sandbox.path("plugin/nvidia")).unwrap();
    // The same text with another space, where zmlc does not look.
    let edit = r#"s/device_description_str: "NVIDIA/device_description_str:\t"NVIDIA/g"#;
    let file = std::fs::File::create(&copy).unwrap();
    sandbox.command("sed", "").arg(edit).arg(&real).env("LC_ALL", "C").stdout(file).succeeds();

    write_portable(&sandbox, &product());
    let cards =
        Vec::from_iter(Target::all().filter(|it| it.platform() == Some(PlatformKind::Cuda)));
    let flags = String::from_iter(cards.iter().map(|card| format!(" --target {card}")));
    let zmlc = |args: &str| offline(&sandbox, args).env("ZMLC_CUDA_PLUGIN", &copy).succeeds();
    zmlc(&format!("compile p.zmlc -o m.zmlc{flags}"));
    for card in cards {
        zmlc(&format!("verify m.zmlc --strict --target {card}"));
    }
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn code_is_for_a_real_cards_capability_and_from_the_plugins_own_ptxas() {
    let sandbox = Sandbox::new();
    let ptxas =
        plugin(PlatformKind::Cuda).ancestors().nth(3).unwrap().join("nvidia/cu13/bin/ptxas");
    sandbox.write("ptxas", format!("#!/bin/sh\n: >used\nexec {} \"$@\"\n", ptxas.display()));
    sandbox.command("chmod", "+x ptxas").succeeds();
    let path = format!("{}:{}", sandbox.path("").display(), std::env::var("PATH").unwrap());
    let mut command = compile(&sandbox, &product(), "cuda:rtx6000pro");
    command.env("PATH", path).env("XLA_FLAGS", "--xla_dump_to=dump").succeeds();
    assert!(!sandbox.path("used").exists());
    assert!(sandbox.command("ls", "dump").succeeds().out.contains("sm_12.0a"));
}

fn byte_product() -> Program {
    let forward = |(a, b): (Tensor, Tensor)| a.matmul_integer(b, [None, None]);
    trace_fn(forward, (shape![64, 256; i8], shape![256, 256; i8])).unwrap()
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn products_go_to_cublas_or_are_left_to_the_card() {
    let sandbox = Sandbox::new();
    let verify =
        |file: &str| offline(&sandbox, &format!("verify {file} --strict --target cuda:h100"));
    for program in [product(), byte_product()] {
        compile(&sandbox, &program, "cuda:h100").succeeds();
        assert!(uses_the_vendors_products(&native(&sandbox, "m.zmlc", "cuda:h100")[0]));
        verify("m.zmlc").succeeds();

        let triton = zmlc::CompileOptions::default().xla_flag("xla_gpu_enable_triton_gemm", true);
        let printed = compile(&sandbox, &program.with_options(triton), "cuda:h100").succeeds();
        assert!(printed.err.contains("that it gave to Triton"), "{}", printed.err);
        verify("m.zmlc").fails(&[]);
    }
}

/// The file is never written again: see the README beside it.
#[test]
#[ignore = "needs the vendors' plugins"]
fn stored_code_with_untimed_products_is_passed_over() {
    let sandbox = Sandbox::new();
    std::fs::copy(repository("tests/fixtures/frozen/triton.zmlc"), sandbox.path("old.zmlc"))
        .unwrap();
    let verify =
        |file: &str| offline(&sandbox, &format!("verify {file} --strict --target cuda:h100"));
    assert!(verify("old.zmlc").fails(&[]).out.contains("code that was never timed"));
    offline(&sandbox, "compile old.zmlc -o copy.zmlc --target portable").succeeds();
    verify("copy.zmlc").fails(&[]);
    offline(&sandbox, "compile old.zmlc -o new.zmlc --target cuda:h100").succeeds();
    verify("new.zmlc").succeeds();
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn what_xla_refuses_on_a_gpu_is_written_another_way() {
    let sandbox = Sandbox::new();
    let forward = |(packed, image): (Tensor, Tensor)| {
        let filter = image.slice(2, ..2).unsqueeze(0);
        (
            packed.pad(1, 1, -2, 0),
            packed.sort(1),
            image.conv(filter, &zmlc::ops::Convolution::new()),
        )
    };
    let wide =
        |x: Tensor| x.dot_general(x, zmlc::ops::Dot::new().contract(1, 0).accumulate(DType::F64));
    for program in [
        trace_fn(forward, (shape![3, 5; i4], shape![2, 4, 5; i32])),
        trace_fn(wide, shape![32, 32; f32]),
    ] {
        compile(&sandbox, &program.unwrap(), "cuda:h100").succeeds();
        offline(&sandbox, "verify m.zmlc --strict --target cuda:h100").succeeds();
    }
}
