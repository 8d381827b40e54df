//! Every block format that stays packed, from a GGUF file to a product and a look-up.

use zmlc::{
    LoadOptions,
    nn::{Embedding, Linear},
    runtime::shapes::{Quantization, f16},
};

use super::*;

const FORMATS: &[Quantization] = Quantization::ALL;

/// GGML's, each with its number, the places of its f16 scales, and the size of its largest code times its small scale.
const NUMBERED: [(Quantization, u32, &[usize], f32); 13] = [
    (Quantization::Q4_0, 2, &[0], 8.0),
    (Quantization::Q5_0, 6, &[0], 16.0),
    (Quantization::Q8_0, 8, &[0], 128.0),
    (Quantization::Q4K, 12, &[0, 2], 1000.0),
    (Quantization::Q5K, 13, &[0, 2], 2000.0),
    (Quantization::Q6K, 14, &[208], 4096.0),
    (Quantization::Q4_1, 3, &[0, 2], 16.0),
    (Quantization::Q5_1, 7, &[0, 2], 32.0),
    (Quantization::Q2K, 10, &[80, 82], 48.0),
    (Quantization::Q3K, 11, &[108], 128.0),
    (Quantization::IQ4NL, 20, &[0], 128.0),
    (Quantization::IQ4XS, 23, &[0], 4096.0),
    (Quantization::MXFP4, 39, &[], 1.0),
];

/// A random matrix `NAME.weight` of these sizes for each format whose blocks fit, from a file if GGUF has that.
pub fn gguf(sandbox: &Sandbox, [rows, columns]: [usize; 2]) -> Weights {
    let wide = |number: usize| (number as u64).to_le_bytes();
    let (mut random, mut data) = (Rng::with_seed(0), Vec::new());
    let fitting =
        Vec::from_iter(NUMBERED.into_iter().filter(|it| columns.is_multiple_of(it.0.block_len())));
    let mut file = [&b"GGUF\x03\0\0\0"[..], &wide(fitting.len()), &wide(0)].concat();
    for (format, number, scales, largest) in fitting {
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
            if format == Quantization::MXFP4 {
                block[0] = random.u8(122..125);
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
    let weights = Weights::open(sandbox.path("blocks.gguf")).unwrap();
    let packed = FORMATS.iter().filter(|it| it.number().is_none()).map(|&format| {
        let stored = format.storage_shape(&shape![rows, columns; f32]).unwrap();
        let (mut bytes, is_short) = (vec![0; stored.len()], format.name().starts_with("int4"));
        for block in bytes.chunks_mut(format.block_size()) {
            let mut code =
                || if is_short { random.u8(..16) } else { random.u8(..127) | random.u8(..2) << 7 };
            let (codes, zero) = (Vec::from_iter((0..format.block_len()).map(|_| code())), code());
            format.pack(
                &codes,
                (random.f32() - 0.3) / if is_short { 16.0 } else { 256.0 },
                zero,
                block,
            );
        }
        let kind = (&[rows, columns][..], zmlc::runtime::weights::Storage::Blocks(format), 0);
        let made = weights
            .lazy("q4_0.weight")
            .unwrap()
            .computed(&[], kind, move |_| Ok(Array::new(stored.clone(), &bytes).unwrap()));
        (format!("{format}.weight"), made.unwrap())
    });
    weights.with(Vec::from_iter(packed))
}

fn decoded(weights: &Weights) -> Weights {
    Weights::from_arrays(weights.iter().map(|(name, _)| (name, weights.read(name).unwrap())))
}

/// Each matrix times `x`, side by side.
fn products(weights: &Weights, x: &Shape) -> Program {
    let layers =
        Vec::from_iter(FORMATS.iter().map(|it| Linear::from_weights(&weights.at(it)).unwrap()));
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
            calls.len() == FORMATS.len().div_ceil(3)
                && FORMATS.iter().all(|it| calls.concat().contains(&format!("{it}[19, 512]"))),
            "{calls:?}"
        );
    }

    let tables =
        Vec::from_iter(FORMATS.iter().map(|it| Embedding::from_weights(&weights.at(it)).unwrap()));
    let look_up = trace(
        &tables,
        |tables, ids| Vec::from_iter(tables.iter().map(|it| it.forward(ids))),
        shape![s = 2; i32],
    );
    let (both, calls) = both_ways(&look_up.unwrap(), &weights, &[vector(&[17, 3])]);
    let rows = FORMATS.iter().flat_map(|it| {
        let all: Vec<f32> = weights.read(&format!("{it}.weight")).unwrap().to_vec().unwrap();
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
    for &format in FORMATS {
        let name = format!("{format}.weight");
        let sizes = [artifact.weight(&name).unwrap(), weights.read_stored(&name).unwrap()]
            .map(|it| it.bytes().len());
        // The small scales of these take a byte each in an artifact.
        let more = match format {
            Quantization::Q3K | Quantization::IQ4XS => {
                32 * (format.planar_size() - format.block_size())
            }
            // Its exponent becomes a bf16.
            Quantization::MXFP4 => 32 * 8,
            _ => 0,
        };
        assert!(more * 16 < sizes[1]);
        assert_eq!((artifact.quantization(&name), sizes[0]), (Some(format), sizes[1] + more));
    }
    let expected: Vec<f32> =
        artifact.load(cpu()).entry("f").unwrap().call(&x).unwrap().to_vec().unwrap();

    // As the first release traced them.
    let widened = weights.stored_as(|_, _, now| {
        use Quantization::*;
        matches!(now?, Q4_1 | Q5_0 | Q5_1 | Q4K | Q5K | Q6K)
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

#[test]
fn ggufs_formats_are_decoded_as_its_own_library_does() {
    let [blocks, values] = ["blocks.gguf", "blocks.npz"]
        .map(|it| Weights::open(crate::models::families::fixture(it)).unwrap());
    for (format, ..) in NUMBERED {
        let [ours, theirs] =
            [&blocks, &values].map(|it| it.read(format.name()).unwrap().to_vec::<f32>().unwrap());
        assert_eq!(blocks.quantization(format.name()).unwrap(), Some(format));
        assert_close(&ours, &theirs, 1e-6);
    }
}
