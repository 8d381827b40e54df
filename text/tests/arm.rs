//! Artifacts that were built on x86-64, run on aarch64. `scripts/test-arm.sh` builds them and runs this under QEMU.

use std::{path::PathBuf, sync::LazyLock};

use serde_json::{Value as Json, json};
use zmlc_runtime::{
    Array, Artifact, Error, Executable, Form, LoadOptions, LoadedArtifact, Platform,
    PlatformOptions, Role, Shape, Signature, Value,
    internal::{ARTIFACT, Writer},
    shape,
};
use zmlc_text::{GenerateOptions, Generator};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");

static PLATFORM: LazyLock<Platform> = LazyLock::new(|| {
    assert_eq!(std::env::consts::ARCH, "aarch64");
    let platform = Platform::new(&PlatformOptions::default()).unwrap();
    assert_eq!(platform.kernel_isa(), Some(&*variable("ZMLC_TEST_ISA")));
    platform
});

/// Transformers' results.
static EXPECTED: LazyLock<Json> = LazyLock::new(|| {
    let bytes = std::fs::read(format!("{FIXTURES}/models/expected.json")).unwrap();
    serde_json::from_slice(&bytes).unwrap()
});

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `make test-arm`"))
}

fn built(name: &str) -> LoadedArtifact {
    let path = PathBuf::from(variable("ZMLC_TEST_ARTIFACTS")).join(format!("{name}.zmlc"));
    Artifact::open(path).unwrap().load(&PLATFORM)
}

fn inputs(signature: &Signature) -> Vec<Shape> {
    let inputs = signature.parameters().iter().filter(|it| it.role != Role::Weight);
    inputs.map(|it| it.shape.clone()).collect()
}

/// Each bucket of an entry, whose x86-64 code must give way to its lowered form.
fn lowered(model: &LoadedArtifact, entry: &str) -> Vec<Executable> {
    let strict = model.artifact().load_with(&PLATFORM, LoadOptions::default().strict(true));
    let buckets = model.artifact().entry(entry).unwrap().buckets().map(|bucket| {
        assert_eq!(Vec::from_iter(bucket.native_code().map(|code| code.device())), ["x86_64"]);
        let inputs = inputs(bucket.signature());
        assert!(matches!(strict.entry_for(entry, &inputs), Err(Error::Incompatible { .. })));
        let executable = model.entry_for(entry, &inputs).unwrap();
        assert_eq!(executable.form(), Some(Form::Lowered));
        executable
    });
    buckets.collect()
}

/// The results of one call, which must run a kernel with each of the `wanted` in its name.
#[track_caller]
fn call(executable: &Executable, inputs: &[Array], wanted: &[&str]) -> Value {
    let mut profiler = executable.profiler().unwrap();
    let results = profiler.call(inputs).unwrap();
    let kernels = Vec::from_iter(profiler.ops().into_iter().map(|op| op.name));
    for part in wanted {
        assert!(kernels.iter().any(|name| name.contains(part)), "{part}: {kernels:?}");
    }
    results
}

/// A generator, each of whose buckets is lowered and runs this product.
fn generator(name: &str, product: &str) -> Generator {
    let model = built(name);
    for bucket in lowered(&model, "generate") {
        let zeros = inputs(bucket.signature()).into_iter().map(|it| Array::zeros(it).unwrap());
        call(&bucket, &Vec::from_iter(zeros), &[product, "attention"]);
    }
    Generator::new(&model).unwrap()
}

fn parsed<T: serde::de::DeserializeOwned>(json: &Json) -> Vec<T> {
    serde_json::from_value(json.clone()).unwrap()
}

fn sines(shape: Shape, size: f64) -> Array {
    let values = (0..shape.len()).map(|at| size * (at as f64).sin());
    Array::from_scalars(shape, values).unwrap()
}

/// The greatest difference, or NaN.
fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

#[test]
#[ignore = "needs aarch64: make test-arm"]
fn resnets_match_transformers() {
    for name in ["resnet_basic", "resnet_bottleneck"] {
        let [classify] = &lowered(&built(name), "classify")[..] else { panic!("several buckets") };
        let logits =
            call(classify, &[sines(shape![1, 3, 16, 16; f32], 1.0)], &["conv", "max pool"]);
        let off = distance(&logits.to_vec().unwrap(), &parsed(&EXPECTED[name]));
        assert!(off <= 1e-4, "{name} is off by {off}");
    }
}

#[test]
#[ignore = "needs aarch64: make test-arm"]
fn a_llama_matches_transformers() {
    let (llama, expected) = (generator("llama", "matmul bf16"), &EXPECTED["decoders"]["llama3"]);
    let prompt = llama.encode(EXPECTED["prompt"].as_str().unwrap()).unwrap();
    assert_eq!(json!(prompt), expected["prompt_ids"]);
    let off = distance(&llama.logits(&prompt).unwrap(), &parsed(&expected["logits"]));
    assert!(off <= 1e-4, "off by {off}");
    let mut generation =
        llama.generate(&prompt, &GenerateOptions::default().max_tokens(12)).unwrap();
    let text: String = generation.by_ref().collect::<Result<_, _>>().unwrap();
    assert_eq!([&json!(generation.ids()), &json!(text)], [&expected["ids"], &expected["text"]]);
}

#[test]
#[ignore = "needs aarch64: make test-arm"]
fn quantized_llamas_match_xla_alone() {
    for format in ["q4_0", "q8_0"] {
        let llama = generator(format, &format!("matmul {format}"));
        let unrounded = Generator::new(&built(&format!("{format}-no-kernels"))).unwrap();
        // One token and several take different buckets, and different tiles.
        for prompt in [&[0][..], &[0, 5, 300]] {
            let expected = unrounded.logits(prompt).unwrap();
            // The kernels round the input of each quantized product to 8 bits.
            let largest = expected.iter().fold(0f32, |most, logit| most.max(logit.abs()));
            let off = distance(&llama.logits(prompt).unwrap(), &expected);
            assert!(0.0 < off && off <= largest / 32.0, "{format} is off by {off} of {largest}");
        }
    }
}

/// A copy whose buckets have only their portable forms to compile.
fn without_lowered_forms(artifact: &Artifact) -> Artifact {
    let (mut manifest, mut writer) = (artifact.manifest().clone(), Writer::default());
    for id in 0.. {
        let Ok(section) = artifact.section(serde_json::from_value(json!(id)).unwrap()) else {
            break;
        };
        writer.add(String::new(), section);
    }
    manifest.entries.iter_mut().flat_map(|it| &mut it.buckets).for_each(|it| it.lowered.clear());
    Artifact::from_bytes(writer.to_bytes(&ARTIFACT, &manifest).unwrap()).unwrap()
}

/// These call the kernels that the models do not. Their README says what they hold.
#[test]
#[ignore = "needs aarch64: make test-arm"]
fn frozen_artifacts_agree_with_their_portable_forms() {
    // Multiples of one step, with 127 of them in each run of 32, lose nothing to rounding.
    let whole =
        (0..512).map(|at| f64::from(if at % 32 == 0 { 127 } else { at % 199 - 99 }) / 128.0);
    let whole = Array::from_scalars(shape![2, 256; f32], whole).unwrap();
    let cases = [
        ("kernels-v2", "image", sines(shape![1, 3, 24, 24; f32], 1.0), "depthwise"),
        ("kernels-v2", "tiles", sines(shape![32, 64, 2, 2; f32], 8.0), "winograd"),
        ("kernels-v2", "tokens", sines(shape![2, 8, 16; f32], 1.0), "dot f32"),
        ("kernels-v2", "many", sines(shape![16; f32], 1.0), "a chain of"),
        ("kernels-v3", "bytes", sines(shape![8, 32; f32], 1.0), "quantize, matmul"),
        ("kernels-v3", "codes", sines(shape![8, 32; f32], 1.0), "u2[8, 32]"),
        ("strips-v3", "main", sines(shape![1, 4, 48, 48; f32], 1.0), "then depthwise"),
        ("kernels-v4", "blocks", whole, "q6_k"),
        ("kernels-v4", "steps", sines(shape![6, 4, 8; f32], 1.0), "in pages"),
        ("kernels-v5", "main", sines(shape![6, 4, 8; f32], 2.0), "capped"),
        ("kernels-v6", "maps", sines(shape![1, 16, 16, 16; f32], 1.0), "sum ["),
        ("kernels-v6", "staged", sines(shape![1, 16, 16, 16; f32], 1.0), "max pool"),
        ("kernels-v6", "narrow", sines(shape![1, 16, 4, 4; f32], 1.0), "in bf16"),
        ("bytes-v6", "bytes", sines(shape![1, 3, 36, 44; f32], 1.0), "look up"),
        ("bytes-v6", "recurrent", sines(shape![5, 2, 4; f32], 1.0), "lstm"),
        ("bytes-v6", "look_ups", sines(shape![6, 2; f32], 1.0), "and 1 more"),
        ("bytes-v6", "paired", sines(shape![6, 32; f32], 1.0), "in bf16"),
        ("links-v6", "images", sines(shape![1, 16, 16, 16; f32], 1.0), "from bf16"),
        ("links-v6", "attention", sines(shape![2, 40, 16; f32], 0.9), "in bf16"),
    ];
    for (file, entry, input, kernel) in cases {
        let frozen = Artifact::open(format!("{FIXTURES}/frozen/{file}.zmlc")).unwrap();
        let portable = without_lowered_forms(&frozen).load(&PLATFORM).entry(entry).unwrap();
        assert_eq!(portable.form(), Some(Form::Portable));
        let expected = portable.call(&input).unwrap().to_vec().unwrap();
        let got = call(&lowered(&frozen.load(&PLATFORM), entry)[0], &[input], &[kernel]);
        let off = distance(&got.to_vec().unwrap(), &expected);
        assert!(off <= 2e-5, "{entry} of {file} is off by {off}");
    }
}
