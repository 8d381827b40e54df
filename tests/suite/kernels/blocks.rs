//! Every block format that stays packed, from a GGUF file to a product and a look-up.

use zmlc::{
    LoadOptions,
    nn::{Embedding, Linear},
    runtime::shapes::{Quantization, f16},
};

use super::*;

/// Each with GGML's number for it, the places of its f16 scales, and the size of its largest code times its small scale.
const FORMATS: [(Quantization, u32, &[usize], f32); 6] = [
    (Quantization::Q4_0, 2, &[0], 8.0),
    (Quantization::Q5_0, 6, &[0], 16.0),
    (Quantization::Q8_0, 8, &[0], 128.0),
    (Quantization::Q4K, 12, &[0, 2], 1000.0),
    (Quantization::Q5K, 13, &[0, 2], 2000.0),
    (Quantization::Q6K, 14, &[208], 4096.0),
];

/// A file with a random matrix `NAME.weight` of these sizes for each format.
pub fn gguf(sandbox: &Sandbox, [rows, columns]: [usize; 2]) -> Weights {
    let wide = |number: usize| (number as u64).to_le_bytes();
    let (mut random, mut data) = (Rng::with_seed(0), Vec::new());
    let mut file = [&b"GGUF\x03\0\0\0"[..], &wide(FORMATS.len()), &wide(0)].concat();
    for (format, number, scales, largest) in FORMATS {
        let name = format!("{format}.weight");
        file.extend(
            [
                &wide(name.len())[..],
                name.as_bytes(),
                &2u32.to_le_bytes(),
                &wide(columns),
                &wide(rows),
            ]
            .concat(),
        );
        file.extend([&number.to_le_bytes()[..], &wide(data.len())].concat());
        let start = data.len();
        // Later rows repeat these.
        for _ in 0..rows.min(64) * columns / format.block_len() {
            let mut block: Vec<u8> = (0..format.block_size()).map(|_| random.u8(..)).collect();
            for &at in scales {
                block[at..at + 2]
                    .copy_from_slice(&f16::from_f32((random.f32() - 0.3) / largest).to_le_bytes());
            }
            data.extend(block);
        }
        let (drawn, end) =
            (data.len(), start + rows * columns / format.block_len() * format.block_size());
        while data.len() < end {
            data.extend_from_within(start..drawn.min(start + end - data.len()));
        }
        data.resize(end.next_multiple_of(32), 0);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    sandbox.write("blocks.gguf", [file, data].concat());
    Weights::open(sandbox.path("blocks.gguf")).unwrap()
}

fn decoded(weights: &Weights) -> Weights {
    Weights::from_arrays(weights.iter().map(|(name, _)| (name, weights.read(name).unwrap())))
}

/// Each matrix times `x`, side by side.
fn products(weights: &Weights, x: &Shape) -> Program {
    let layers = FORMATS.map(|it| Linear::from_weights(&weights.at(it.0)).unwrap()).to_vec();
    trace(
        &layers,
        |layers, x: Tensor| Tensor::concat(layers.iter().map(|it| it.forward(x)), -1),
        x.clone(),
    )
    .unwrap()
}

/// Values that rounding to 8 bits leaves as they are.
pub fn whole_numbers(shape: Shape) -> Array {
    let values =
        (0..shape.len()).map(|at| if at % 32 == 5 { 127 } else { at as i32 * 37 % 255 - 127 });
    Array::from_scalars(shape, values.map(|value| f64::from(value) / 128.0)).unwrap()
}

#[test]
fn both_forms_read_every_format_as_it_is_decoded() {
    let sandbox = Sandbox::new();
    let weights = gguf(&sandbox, [19, 512]);
    for tokens in [1, 18] {
        let x = [whole_numbers(shape![s = tokens, d = 512; f32])];
        let ([_, expected], _) =
            both_ways(&products(&decoded(&weights), x[0].shape()), &decoded(&weights), &x);
        let ([kernels, portable], calls) =
            both_ways(&products(&weights, x[0].shape()), &weights, &x);
        assert_close(&kernels, &expected, 5e-5);
        assert_close(&portable, &expected, 5e-5);
        let calls = Vec::from_iter(calls.into_iter().filter(|call| !super::is_map(call)));
        // Formats share a call, three at a time.
        assert!(
            calls.len() == 2
                && FORMATS.iter().all(|it| calls.concat().contains(&format!("{}[19, 512]", it.0))),
            "{calls:?}"
        );
    }

    let tables = FORMATS.map(|it| Embedding::from_weights(&weights.at(it.0)).unwrap()).to_vec();
    let look_up = trace(
        &tables,
        |tables, ids| Vec::from_iter(tables.iter().map(|it| it.forward(ids))),
        shape![s = 2; i32],
    );
    let (both, calls) = both_ways(&look_up.unwrap(), &weights, &[vector(&[17, 3])]);
    let rows = FORMATS.iter().flat_map(|it| {
        let all: Vec<f32> = weights.read(&format!("{}.weight", it.0)).unwrap().to_vec().unwrap();
        [17, 3].map(|row| all[512 * row..][..512].to_vec()).concat()
    });
    let expected: Vec<f32> = rows.collect();
    assert_eq!((&both[0], calls.len()), (&expected, 1));
    assert_close(&both[1], &expected, 1e-7);
}

#[test]
fn an_artifact_keeps_them_packed_and_a_program_that_wants_floats_gets_those() {
    let (sandbox, x) = (Sandbox::new(), whole_numbers(shape![d = 256; f32]));
    let weights = gguf(&sandbox, [32, 256]);
    let artifact = Artifact::builder()
        .entry("f", &products(&weights, x.shape()))
        .weights(&weights)
        .build()
        .unwrap();
    for (format, ..) in FORMATS {
        let name = format!("{format}.weight");
        let sizes = [artifact.weight(&name).unwrap(), weights.read_stored(&name).unwrap()]
            .map(|it| it.bytes().len());
        assert_eq!((artifact.quantization(&name), sizes[0]), (Some(format), sizes[1]));
    }
    let expected: Vec<f32> =
        artifact.load(cpu()).entry("f").unwrap().call(&x).unwrap().to_vec().unwrap();

    // As the first release traced them.
    let widened = weights.stored_as(|_, _, now| {
        (!matches!(now?, Quantization::Q4_0 | Quantization::Q8_0))
            .then_some(zmlc::runtime::weights::Storage::Dense(DType::F32))
    });
    let program = products(&widened.unwrap(), x.shape());
    let (bare, unbound) = (
        Artifact::builder().entry("f", &program).build().unwrap(),
        program.compile(cpu()).unwrap(),
    );
    for executable in [
        bare.load_with(cpu(), LoadOptions::default().weights(&weights)).entry("f"),
        Artifact::builder()
            .include(&bare)
            .weights(&weights)
            .build()
            .unwrap()
            .load(cpu())
            .entry("f"),
        unbound.bind(&cpu().upload(&weights).unwrap()),
        unbound.bind(&unbound.upload_weights(&weights).unwrap()),
    ] {
        assert_close(&executable.unwrap().call(&x).unwrap().to_vec().unwrap(), &expected, 5e-5);
    }
}
