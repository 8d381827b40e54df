//! zmlc's CUDA kernels as NVIDIA's assembler sees them. Otherwise only the driver would, as a program loads.

use std::collections::BTreeSet;

use zmlc::{
    models::{ModelOptions, add_model},
    nn::{Attention, Experts, KvCache, Linear, Step},
    runtime::{shapes::Quantization, weights::Storage},
};

use super::*;
use crate::{
    gpu::cuda::kernels_of,
    kernels::{blocks::gguf, noise},
};

fn step(dtype: DType, [tokens, width]: [usize; 2]) -> Program {
    let forward = |([q, k], cache, [starts, pages]): ([Tensor; 2], KvCache, [Tensor; 2])| {
        let step = Step::paged(tokens, starts, starts, pages, 32);
        step.attend(&Attention::new().sliding_window(4096), [q, k, k], cache)
    };
    let rows = [32, 8].map(|heads| shape![s = tokens, h = heads, hd = width; f32]);
    let cache = KvCache::placeholder(shape![h = 8, s = 8192, hd = width; dtype]);
    trace_fn(forward, (rows, cache, [shape![4; i32], shape![4, 256; i32]])).unwrap()
}

fn encoder(dtype: DType, width: usize) -> Program {
    let forward = |[x, bias, padding]: [Tensor; 3]| {
        Attention::new().mask(bias).mask(padding.gt(0)).forward(x, -x, x * x)
    };
    trace_fn(
        forward,
        [shape![8, 12, 384, width; dtype], shape![12, 384, 384; dtype], shape![8, 1, 1, 384; i32]],
    )
    .unwrap()
}

fn codes(bits: usize) -> Program {
    let forward = |[x, codes, scales, zeros]: [Tensor; 4]| {
        Linear::new(codes.dequantize_blocks(bits, scales, Some(zeros)), None).forward(x)
    };
    trace_fn(
        forward,
        [
            shape![512, 1024; f32],
            shape![256, 32, 4 * bits; u8],
            shape![256, 32; f16],
            shape![256, 4 * bits; u8],
        ],
    )
    .unwrap()
}

/// Each kind, at the sizes that take the most registers.
fn kernels(is_thorough: bool) -> BTreeSet<String> {
    let (sandbox, mut builder) = (crate::models::with_model("llama3"), Artifact::builder());
    let gelu = trace_fn(|x| x.matmul(x).gelu(), shape![512, 512; f16]).unwrap();
    let mut programs = vec![
        gelu,
        step(DType::BF16, [2048, 128]),
        step(DType::BF16, [4, 128]),
        encoder(DType::F16, 64),
        codes(4),
    ];
    let weights = gguf(&sandbox, [40, 512]);
    let layer = |name: &str| Linear::from_weights(&weights.at(name.trim_end_matches(".weight")));
    let layers = Vec::from_iter(weights.iter().map(|(name, _)| layer(name).unwrap()));
    let forward =
        |layers: &Vec<Linear>, x| Vec::from_iter(layers.iter().map(|it| it.forward(x).gelu()));
    programs
        .extend([11, 512].map(|tokens| trace(&layers, forward, shape![tokens, 512; f32]).unwrap()));
    if is_thorough {
        for (dtype, widths) in [
            (DType::F16, &[64, 80, 96, 256][..]),
            (DType::F8E4M3FN, &[64, 128, 256]),
            (DType::F32, &[64, 128]),
        ] {
            programs.extend(
                widths.iter().flat_map(|&width| [1, 64].map(|tokens| step(dtype, [tokens, width]))),
            );
        }
        programs.extend([
            encoder(DType::F32, 64),
            encoder(DType::F32, 128),
            encoder(DType::BF16, 128),
            encoder(DType::F16, 192),
            codes(2),
            codes(8),
        ]);
        let dense = Weights::from_arrays(
            ["gate_proj", "up_proj", "down_proj"]
                .map(|name| (name, noise(1, shape![4, 512, 512; f32]))),
        );
        for storage in [
            Storage::Dense(DType::BF16),
            Storage::Dense(DType::F16),
            Storage::Blocks(Quantization::Q4_0),
        ] {
            let experts =
                Experts::from_weights(&dense.stored_as(move |_, _, _| Some(storage)).unwrap())
                    .unwrap();
            let forward = |experts: &Experts, [x, choices]: [Tensor; 2]| {
                experts.forward(x, choices, x.slice(1, ..2))
            };
            programs.push(
                trace(&experts, forward, [shape![512, 512; f32], shape![512, 2; i32]]).unwrap(),
            );
        }
    }
    let mut artifacts =
        Vec::from_iter(programs.iter().map(|it| {
            Artifact::builder().entry("f", it).target("portable").unwrap().build().unwrap()
        }));
    add_model(
        &mut builder,
        sandbox.path("model"),
        &ModelOptions::default().dtype(DType::F16).lengths([4]).batches([2]),
    )
    .unwrap();
    artifacts.push(builder.target("portable").unwrap().build().unwrap());
    let buckets = artifacts.iter().flat_map(|it| it.entries()).flat_map(|it| it.buckets());
    buckets.flat_map(kernels_of).collect()
}

/// With no warning, and no register spilled.
fn assemble(kernels: BTreeSet<String>, architectures: &[&str]) {
    let (sandbox, mut faults) = (Sandbox::new(), Vec::new());
    let ptxas =
        plugin(PlatformKind::Cuda).ancestors().nth(3).unwrap().join("nvidia/cu13/bin/ptxas");
    for kind in ["project", "attend", "join", "flash", "tiled", "gelu"] {
        assert!(kernels.iter().any(|it| it.contains(&format!(".entry zmlc_{kind}"))), "{kind}");
    }
    for kernel in kernels {
        sandbox.write("kernel.ptx", kernel);
        for architecture in architectures {
            let mut command = sandbox
                .command(&ptxas, &format!("-Werror -warn-spills -arch={architecture} kernel.ptx"));
            let output = command.output().unwrap();
            if !output.status.success() {
                faults.push(format!("{architecture}: {}", String::from_utf8_lossy(&output.stderr)));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.concat());
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn the_kernels_assemble_for_the_first_architecture() {
    assemble(kernels(false), &["sm_80"]);
}

#[test]
#[ignore = "needs the vendors' plugins, and minutes"]
fn thoroughly_every_kernel_assembles_for_every_architecture() {
    let cards = Target::all().filter(|it| it.platform() == Some(PlatformKind::Cuda));
    let architectures =
        BTreeSet::from_iter(cards.map(|it| zmlc::runtime::internal::architecture_of(&it)));
    assemble(kernels(true), &Vec::from_iter(architectures.iter().map(String::as_str)));
}
