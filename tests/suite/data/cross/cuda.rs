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

/// The temporaries of products with each block format, in bytes for each element of one matrix.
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
            builder.entry(format!("{count} by {} {sizes:?}", names.concat()), &program);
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
        assert!(all.len() == 6 * tokens.len() && all.iter().all(|it| it.1 < 0.5), "{all:#.2?}");
    }
    let [(_, bytes)] = temporaries([2048, 2048], &[64], true)[..] else {
        panic!("it is one chain")
    };
    assert!(bytes < 4.0, "{bytes}");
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
