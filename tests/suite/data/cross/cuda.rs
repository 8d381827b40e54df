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

#[test]
#[ignore = "needs the vendors' plugins"]
fn few_tokens_expand_no_matrix_and_many_expand_one_at_a_time() {
    let (sandbox, [rows, columns]) = (Sandbox::new(), [2048, 2048]);
    let weights = gguf(&sandbox, [rows, columns]);
    let layers = Vec::from_iter(weights.iter().map(|(name, _)| {
        nn::Linear::from_weights(&weights.at(name.trim_end_matches(".weight"))).unwrap()
    }));
    let chain = |layers: &Vec<nn::Linear>, x| layers.iter().fold(x, |x, it| it.forward(x));
    let programs =
        [1, 4, 64].map(|tokens| trace(&layers, chain, shape![tokens, columns; f32]).unwrap());
    let mut builder = Artifact::builder();
    builder
        .buckets("f", &programs)
        .target("portable")
        .unwrap()
        .write(sandbox.path("p.zmlc"))
        .unwrap();
    offline(&sandbox, "compile p.zmlc -o m.zmlc --target cuda:h100").succeeds();
    // In bytes for each element of one matrix.
    for (code, most) in native(&sandbox, "m.zmlc", "cuda:h100").iter().zip([0.25, 0.5, 4.0]) {
        let bytes = code["memory"]["temporaries"].as_f64().unwrap() / (rows * columns) as f64;
        println!("{bytes}");
        assert!(bytes < most, "{code}");
    }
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
