//! The memory and the calls that a card's sizes take.

use std::io::Write;

use super::*;

/// One layer of Llama-8B's width, whose weights are zeros that take no room on the disk.
fn layer() -> Sandbox {
    let sandbox = crate::models::with_model("llama3");
    let config = json!({
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
        "num_hidden_layers": 1, "vocab_size": 1024, "max_position_embeddings": 8192, "tie_word_embeddings": true,
    });
    sandbox.write("model/config.json", config.to_string());
    let own = [
        ("input_layernorm", &[4096][..]),
        ("post_attention_layernorm", &[4096]),
        ("self_attn.q_proj", &[4096, 4096]),
        ("self_attn.k_proj", &[1024, 4096]),
        ("self_attn.v_proj", &[1024, 4096]),
        ("self_attn.o_proj", &[4096, 4096]),
        ("mlp.gate_proj", &[14336, 4096]),
        ("mlp.up_proj", &[14336, 4096]),
        ("mlp.down_proj", &[4096, 14336]),
    ];
    let ends = [("embed_tokens".to_owned(), &[1024, 4096][..]), ("norm".into(), &[4096])];
    let (mut header, mut end) = (serde_json::Map::new(), 0);
    for (name, sizes) in own.map(|it| (format!("layers.0.{}", it.0), it.1)).into_iter().chain(ends)
    {
        let start = end;
        end += 2 * sizes.iter().product::<u64>();
        header.insert(
            format!("model.{name}.weight"),
            json!({"dtype": "BF16", "shape": sizes, "data_offsets": [start, end]}),
        );
    }
    let (header, mut file) = (
        json!(header).to_string(),
        std::fs::File::create(sandbox.path("model/model.safetensors")).unwrap(),
    );
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    sandbox
}

fn megabytes(code: &Json) -> f64 {
    code["memory"]["temporaries"].as_f64().unwrap() / 1e6
}

/// Those of an entry's last bucket, with zmlc's kernels and in the plain form that other cards get.
fn temporaries(sandbox: &Sandbox, entry: &str) -> [f64; 2] {
    let artifact = Artifact::open(sandbox.path("m.zmlc")).unwrap();
    let bucket = artifact.entry(entry).unwrap().buckets().last().unwrap();
    let text = bucket.lowered_stablehlo(PlatformKind::Rocm).unwrap().unwrap();
    let plain = Program::from_stablehlo(text, cpu()).unwrap();
    Artifact::builder()
        .kernels(false)
        .entry(entry, &plain)
        .target("portable")
        .unwrap()
        .write(sandbox.path("p.zmlc"))
        .unwrap();
    offline(sandbox, "compile p.zmlc -o plain.zmlc --target cuda:h100").succeeds();
    ["m.zmlc", "plain.zmlc"].map(|file| {
        megabytes(
            native(sandbox, file, "cuda:h100").iter().rfind(|it| it["entry"] == entry).unwrap(),
        )
    })
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn a_chunk_for_many_sequences_takes_room_for_its_tokens_alone() {
    let sandbox = layer();
    offline(&sandbox, "compile model -o m.zmlc --context 8192 --batches 128 --lengths 2048 --cache-tokens 131072 --target cuda:h100").succeeds();
    let all = Vec::from_iter(native(&sandbox, "m.zmlc", "cuda:h100").iter().map(megabytes));
    let [_, plain] = temporaries(&sandbox, "generate_batch");
    assert!(all.iter().all(|&it| it < 300.0) && plain < 600.0, "{all:?}, {plain}");
}

/// As an exporter spells it.
fn encoder_layer(tokens: usize) -> Program {
    let forward = |[x, padding, mixing, output, up, down]: [Tensor; 6]| {
        let [q, k, v] =
            x.matmul(mixing).chunk(2).map(|it| it.reshape([4, tokens, 8, 64]).swap_axes(1, 2));
        let weights = (q.matmul(k.swap_axes(2, 3)) * 0.125 + padding).softmax(3);
        let x = (x + weights.matmul(v).swap_axes(1, 2).reshape([4, tokens, 512]).matmul(output))
            .standardize(2, 1e-5);
        (x + x.matmul(up).gelu().matmul(down)).standardize(2, 1e-5)
    };
    let shapes = [
        &[4, tokens, 512][..],
        &[4, 1, 1, tokens],
        &[512, 1536],
        &[512, 512],
        &[512, 2048],
        &[2048, 512],
    ];
    trace_fn(forward, shapes.map(|it| Shape::new(DType::F16, it.iter().copied()))).unwrap()
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn an_encoders_temporaries_grow_as_its_tokens_do() {
    let sandbox = Sandbox::new();
    let [short, long] = [2048, 8192].map(|tokens| {
        compile(&sandbox, &encoder_layer(tokens), "cuda:h100").succeeds();
        temporaries(&sandbox, "f")
    });
    assert!(short[0] < 60.0 && (0..2).all(|at| long[at] < 4.1 * short[at]), "{short:?}, {long:?}");
}

#[test]
#[ignore = "needs the vendors' plugins, and minutes"]
fn thoroughly_a_card_gets_its_own_batches_chunks_and_cache() {
    let sandbox = layer();
    offline(
        &sandbox,
        "compile model -o m.zmlc --target cuda:a100-40gb --cache-dtype fp8 --precision fp8",
    )
    .succeeds();
    offline(&sandbox, "verify m.zmlc --strict --target cuda:a100-40gb").succeeds();
    let artifact = Artifact::open(sandbox.path("m.zmlc")).unwrap();
    let sizes = |bucket: zmlc::runtime::artifact::Bucket<'_>| {
        let inputs = Vec::from_iter(bucket.signature().inputs());
        [(0, 0), (1, 0), (4, 1)].map(|(at, axis)| inputs[at].shape.dim(axis).unwrap())
    };
    let largest = artifact.entry("generate_batch").unwrap().buckets().map(sizes).max().unwrap();
    assert!(largest[..2] == [2048, 256] && largest[2] > 1 << 20, "{largest:?}");
}

/// The thunks of a program as it runs, of which those within a CUDA graph are indented.
fn thunks(sandbox: &Sandbox, mut command: Command) -> String {
    command.env("XLA_FLAGS", "--xla_dump_to=dump").succeeds();
    sandbox
        .command("grep", "-rhE ^.{0,9}[0-9]{3}: dump --include=*after_thunk_passes*")
        .succeeds()
        .out
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn convolutions_join_the_graph_and_no_weight_is_copied() {
    let (sandbox, filter) = (Sandbox::new(), crate::kernels::noise(1, shape![64, 64, 3, 3; f16]));
    let weights = Weights::from_arrays([("weight", filter)]);
    let forward = |layer: &nn::Conv, x| (0..6).fold(x, |x, _| layer.forward(x).relu());
    let program =
        trace(&nn::Conv::from_weights(&weights).unwrap(), forward, shape![8, 64, 32, 32; f16])
            .unwrap();
    let thunks = thunks(&sandbox, compile(&sandbox, &program, "cuda:h100"));
    let count =
        |part: &str| thunks.lines().filter(|it| it.starts_with(' ') && it.contains(part)).count();
    // Only the images are transposed, on their way in and out.
    assert_eq!((count("kConvolution"), count("transpose")), (6, 2), "{thunks}");
}

#[test]
#[ignore = "needs the vendors' plugins"]
fn fp8_products_go_to_cublas_with_their_weights_as_they_are_bound() {
    let sandbox = Sandbox::new();
    let layers = ["a", "b"]
        .map(|name| nn::Linear::new(Tensor::weight(name, shape![4096, 4096; bf16]), None));
    for tokens in [1, 64] {
        let program = trace(
            &layers,
            |[a, b]: &[nn::Linear; 2], x| b.forward(a.forward(x)),
            shape![tokens, 4096; f32],
        )
        .unwrap();
        let fp8 = zmlc::CompileOptions::default().precision(zmlc::runtime::ProductType::Fp8);
        compile(&sandbox, &program.with_options(fp8), "cuda:h100").succeeds();
        let code = &native(&sandbox, "m.zmlc", "cuda:h100")[0];
        assert!(
            code["custom_calls"]["__cublas$lt$matmul$f8"] == 1 && megabytes(code) < 8.0,
            "{code}"
        );
    }
}
