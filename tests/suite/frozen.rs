//! The kernels of artifacts that releases wrote. The files are never written again: see the README beside them.

use zmlc::{
    prelude::*,
    runtime::{Form, LoadOptions, include_artifact},
};

use crate::{deployment::edited, kernels::blocks::whole_numbers, support::*};

/// The results of an entry, and the names of the kernels that it ran.
fn run(artifact: &Artifact, entry: &str, input: &Array, form: Form) -> (Vec<f32>, Vec<String>) {
    let artifact = edited(artifact, |manifest| {
        for bucket in manifest.entries.iter_mut().flat_map(|entry| &mut entry.buckets) {
            bucket.native.retain(|_| form == Form::Native);
            bucket.lowered.retain(|_| form != Form::Portable);
        }
    });
    let options = LoadOptions::default().strict(form == Form::Native);
    let executable = artifact.load_with(cpu(), options).entry(entry).unwrap();
    assert_eq!(executable.form(), Some(form));
    let mut profiler = executable.profiler().unwrap();
    let results = profiler.call(input).unwrap().to_vec().unwrap();
    (results, profiler.ops().into_iter().map(|op| op.name).collect())
}

#[test]
fn kernels_of_version_1_run_in_strict_mode() {
    let frozen = include_artifact!("../fixtures/frozen/v1.zmlc").unwrap();
    let ones = Array::from_scalars(shape![32; f32], [1; 32]).unwrap();
    let (results, kernels) = run(&frozen, "rows", &ones, Form::Native);
    assert_close(&results, &Vec::from_iter((0..32).map(|row| 64.0 * row as f32)), 0.6);
    assert!(kernels.iter().any(|name| name.contains("matmul q8_0[32, 32]")), "{kernels:?}");
}

#[test]
fn kernels_of_version_2_run_in_each_form_and_agree_with_the_portable_one() {
    let frozen = include_artifact!("../fixtures/frozen/kernels-v2.zmlc").unwrap();
    frozen.verify().unwrap();
    let image: &[&str] =
        &["conv [32, 3, 3, 3]", "winograd", "depthwise", "groups", "max pool", "sum pool"];
    let cases = [
        ("image", shape![1, 3, 24, 24; f32], image),
        ("tiles", shape![32, 64, 2, 2; f32], &["winograd"]),
        ("tokens", shape![2, 8, 16; f32], &["matmul f32[16, 16]", "dot f32[8, 16] by f32[16, 8]"]),
        ("many", shape![16; f32], &["and a chain of"]),
    ];
    for (entry, shape, wanted) in cases {
        // That entry averages its images, which leaves little of them.
        let size = if entry == "tiles" { 8.0 } else { 1.0 };
        forms_agree(&frozen, entry, (shape, size), wanted);
    }
}

#[test]
fn kernels_of_version_3_run_in_each_form_and_agree_with_the_portable_one() {
    let frozen = include_artifact!("../fixtures/frozen/kernels-v3.zmlc").unwrap();
    frozen.verify().unwrap();
    let bytes = [
        "min and max",
        "quantize, matmul",
        "+ offset * scale + bias relu quantize",
        "u8[8, 32] * scale",
        "+ residual",
    ];
    forms_agree(&frozen, "bytes", (shape![8, 32; f32], 1.0), &bytes);
    let codes = ["u2[8, 32]", "u4[8, 32]", "u8[8, 32]", "matmul f32[24, 32]"];
    forms_agree(&frozen, "codes", (shape![8, 32; f32], 1.0), &codes);

    let frozen = include_artifact!("../fixtures/frozen/strips-v3.zmlc").unwrap();
    frozen.verify().unwrap();
    let strips = ["then depthwise conv", "then conv [4, 32, 1, 1]", "+ residual"];
    forms_agree(&frozen, "main", (shape![1, 4, 48, 48; f32], 1.0), &strips);
}

#[test]
fn kernels_of_version_4_run_in_each_form_and_agree_with_the_portable_one() {
    let frozen = include_artifact!("../fixtures/frozen/kernels-v4.zmlc").unwrap();
    frozen.verify().unwrap();
    let formats = ["q5_0[16, 256]", "q4_k[16, 256]", "q5_k[16, 256]", "q6_k[16, 256]"];
    forms_agree_on(&frozen, "blocks", &whole_numbers(shape![2, 256; f32]), &formats);
    forms_agree(
        &frozen,
        "steps",
        (shape![6, 4, 8; f32], 1.0),
        &["rope, cache update, attention", "6 by 16 in pages"],
    );
}

#[test]
fn kernels_of_version_5_run_in_each_form_and_agree_with_the_portable_one() {
    let frozen = include_artifact!("../fixtures/frozen/kernels-v5.zmlc").unwrap();
    frozen.verify().unwrap();
    forms_agree(
        &frozen,
        "main",
        (shape![6, 4, 8; f32], 2.0),
        &["6 by 16, capped at 0.5", "in pages, capped at 0.5"],
    );
}

#[test]
fn kernels_of_version_6_run_in_each_form_and_agree_with_the_portable_one() {
    let frozen = include_artifact!("../fixtures/frozen/kernels-v6.zmlc").unwrap();
    frozen.verify().unwrap();
    let image = || (shape![1, 16, 16, 16; f32], 1.0);
    forms_agree(&frozen, "maps", image(), &["sum [", "max [", "map [", " parts"]);
    forms_agree(&frozen, "staged", image(), &["max pool 2x2, 16 channels, 192x192"]);
    let bucket = &frozen.manifest().entries[1].buckets[0];
    assert!(bucket.native[0].memory.temporaries > 4 << 20);
    let narrow = ["conv in bf16", "matmul in bf16"];
    forms_agree(&frozen, "narrow", (shape![1, 16, 4, 4; f32], 1.0), &narrow);

    let frozen = include_artifact!("../fixtures/frozen/bytes-v6.zmlc").unwrap();
    frozen.verify().unwrap();
    let bytes =
        ["to bytes", "round + u8 residual", "look up", "widen, depthwise", "widen, max pool"];
    forms_agree(&frozen, "bytes", (shape![1, 3, 36, 44; f32], 1.0), &bytes);
    forms_agree(&frozen, "recurrent", (shape![5, 2, 4; f32], 1.0), &["lstm, 5 steps"]);
    forms_agree(&frozen, "look_ups", (shape![6, 2; f32], 1.0), &["and 1 more"]);
    forms_agree(&frozen, "paired", (shape![6, 32; f32], 1.0), &["matmul in bf16"]);

    let frozen = include_artifact!("../fixtures/frozen/links-v6.zmlc").unwrap();
    frozen.verify().unwrap();
    let links = [", then conv in bf16", "to bf16", "from bf16", "in 8 groups", "winograd"];
    forms_agree(&frozen, "images", image(), &links);
    forms_agree(&frozen, "attention", (shape![2, 40, 16; f32], 0.9), &["40 by 40 in bf16"]);
}

#[test]
fn ranges_run_in_each_form_and_agree_with_the_portable_one() {
    let frozen = include_artifact!("../fixtures/frozen/sizes-v6.zmlc").unwrap();
    frozen.verify().unwrap();
    for [height, width] in [[17, 19], [20, 20]] {
        forms_agree(
            &frozen,
            "image",
            (shape![1, 8, height, width; f32], 1.0),
            &["conv", "max pool", "padding", "attention", "or less"],
        );
    }
    forms_agree(
        &frozen,
        "boxes",
        (shape![29, 4; f32], 1.0),
        &["true positions", "largest", "suppression"],
    );
    forms_agree(&frozen, "trees", (shape![29, 4; f32], 1.0), &["trees"]);
}

#[test]
fn forms_for_gpus_and_for_several_devices_agree_with_the_portable_one() {
    let frozen = include_artifact!("../fixtures/frozen/devices-v6.zmlc").unwrap();
    let (two, x) = (
        Platform::new(&options().cpu_devices(2)).unwrap(),
        crate::kernels::noise(1, shape![8, 32; f32]),
    );
    let plain =
        frozen.load_with(&two, zmlc::runtime::internal::only_portable(LoadOptions::default()));
    for (name, model) in [
        ("fp8", crate::gpu::cuda::trusted_on(&frozen, &two)),
        ("fp8", as_on_a_gpu(&frozen, &two)),
        ("sharded", frozen.load(&two)),
    ] {
        let [lowered, plain] = [&model, &plain].map(|it| it.entry(name).unwrap());
        assert_eq!(lowered.form(), Some(Form::Lowered));
        let [got, expected] = [lowered, plain].map(|it| it.call(&x).unwrap().to_vec().unwrap());
        crate::gpu::assert_near(&got, &expected, 0.05, name);
    }
}

/// On an input with values up to `size`, the forms with kernels call those that are `wanted`.
fn forms_agree(frozen: &Artifact, entry: &str, (shape, size): (Shape, f64), wanted: &[&str]) {
    let values = (0..shape.len()).map(|at| size * (at as f64).sin());
    forms_agree_on(frozen, entry, &Array::from_scalars(shape, values).unwrap(), wanted);
}

fn forms_agree_on(frozen: &Artifact, entry: &str, input: &Array, wanted: &[&str]) {
    let (expected, none) = run(frozen, entry, input, Form::Portable);
    assert!(none.is_empty(), "{entry}: {none:?}");
    assert!(expected.iter().any(|value| value.abs() > 0.1), "{entry}: {expected:?}");
    for form in [Form::Native, Form::Lowered] {
        let (results, kernels) = run(frozen, entry, input, form);
        assert_close(&results, &expected, 2e-5);
        for part in wanted {
            assert!(kernels.iter().any(|name| name.contains(part)), "{part}: {kernels:?}");
        }
    }
}
