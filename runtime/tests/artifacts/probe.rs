//! Artifacts that are wrong under right checksums, and what must hold for any. The fuzz target
//! shares this module.

use std::{collections::HashSet, fmt::Display};

use serde_json::{Value, json};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};
use zmlc_runtime::{Array, Artifact, Shape, Signature, artifact::Entry};

/// The bytes after the manifest, as many as the sections of `manifest.json` take.
const BODY: [u8; 416] = [3; 416];

/// A file around `manifest`, with the checksum of each of its sections filled in.
pub fn sealed(mut manifest: Value) -> Vec<u8> {
    for section in manifest.get_mut("sections").and_then(Value::as_array_mut).into_iter().flatten()
    {
        if let Some(content) = section["size"].as_u64().and_then(|size| BODY.get(..size as usize)) {
            section["checksum"] = format!("{:032x}", xxh3_128(content)).into();
        }
    }
    around(manifest.to_string().as_bytes())
}

/// A file whose manifest is these bytes.
pub fn around(manifest: &[u8]) -> Vec<u8> {
    let mut file = [b"\x89ZMLC\r\n\x1a\x01", &[0; 55][..], manifest].concat();
    file.resize(file.len().next_multiple_of(64), 0);
    file.extend(BODY);
    let size = file.len() as u64;
    file[16..24].copy_from_slice(&size.to_le_bytes());
    file[24..32].copy_from_slice(&(manifest.len() as u64).to_le_bytes());
    reseal(&mut file);
    file
}

/// Makes the checksums of the manifest and the prefix right.
pub fn reseal(file: &mut [u8]) {
    let Some((prefix, rest)) = file.split_first_chunk_mut::<64>() else { return };
    if let Some(manifest) = rest.get(..usize::from_le_bytes(prefix[24..32].try_into().unwrap())) {
        prefix[32..48].copy_from_slice(&xxh3_128(manifest).to_le_bytes());
    }
    let checksum = xxh3_64(&prefix[..56]);
    prefix[56..].copy_from_slice(&checksum.to_le_bytes());
}

/// Changes one value somewhere in `json`, mostly to another of its type.
pub fn mutate(json: &mut Value, random: &mut fastrand::Rng) {
    const TEXTS: [&str; 12] = [
        "",
        "a..b",
        "ids",
        "cache",
        "w",
        "step",
        "data",
        "model",
        "i4",
        "bool",
        "q8_0x16",
        "\x1b[2J\u{202e}",
    ];
    const NUMBERS: [u64; 10] = [0, 1, 2, 3, 32, 64, 1 << 31, 1 << 32, u64::MAX >> 1, u64::MAX];
    let descend = random.u8(..10) > 0;
    match json {
        Value::Object(fields) if !fields.is_empty() => {
            let key = random.choice(fields.keys()).unwrap().clone();
            if descend { mutate(&mut fields[&key], random) } else { _ = fields.remove(&key) }
        }
        Value::Array(items) if !items.is_empty() => match random.usize(..items.len()) {
            at if descend => mutate(&mut items[at], random),
            at if random.bool() => items.push(items[at].clone()),
            at => _ = items.remove(at),
        },
        Value::Number(_) if descend => *json = random.choice(NUMBERS).into(),
        Value::String(_) | Value::Null if descend => *json = random.choice(TEXTS).into(),
        _ => *json = random.choice([json!(null), json!(-1), json!([]), json!({})]).unwrap(),
    }
}

/// Uses all that needs no plugin, and tells whether the file opened. Panics if the artifact
/// contradicts itself, or a message is unfit for a terminal.
pub fn exercise(file: Vec<u8>) -> bool {
    let Some(artifact) = shown(Artifact::from_bytes(file)) else { return false };
    shown(artifact.verify());
    _ = (artifact.producer(), artifact.size(), artifact.format_version(), artifact.targets().len());
    assert!((1..=1024).contains(&artifact.device_count()));
    let mut names = HashSet::new();
    for entry in artifact.entries() {
        assert!(names.insert(entry.name()) && artifact.entry(entry.name()).is_ok());
        shown(entry.bucket_for(&[]));
        for bucket in entry.buckets() {
            let signature = bucket.signature();
            printable(signature);
            let inputs: Vec<Shape> = signature.inputs().map(|input| input.shape.clone()).collect();
            entry.bucket_for(&inputs).unwrap();
            let small =
                |shape: &Shape| Shape::new(shape.dtype(), shape.sizes().map(|it| it % 7 + 2));
            let inputs: Vec<Shape> = inputs.iter().map(small).collect();
            shown(entry.bucket_for(&inputs));
            if inputs.iter().all(|shape| shape.rank() < 4) && is_small(entry) {
                let zeros = inputs.into_iter().map(|shape| Array::zeros(shape).unwrap());
                shown(entry.runs_for(signature, &zeros.collect::<Vec<_>>()));
            }
            rebuild(signature).unwrap();
            shown(bucket.stablehlo());
            for code in bucket.native_code() {
                _ = (code.target(), code.plugin(), code.device(), code.memory_needs().total());
                _ = (code.features().last(), code.collectives().last(), code.custom_calls().last());
            }
        }
    }
    for (name, shape) in artifact.weights() {
        let stored = artifact.quantization(name).map(|it| it.interleaved_shape(shape).unwrap());
        if let Some(array) = shown(artifact.weight(name)) {
            assert_eq!(array.shape(), stored.as_ref().unwrap_or(shape));
            printable(&array);
        }
    }
    for (name, size) in artifact.assets() {
        assert!(shown(artifact.asset(name)).is_none_or(|content| content.len() == size));
    }
    _ = (shown(artifact.entry("?")), shown(artifact.weight("?")), shown(artifact.asset("?")));
    true
}

/// Whether padding to any of its buckets is cheap.
fn is_small(entry: Entry<'_>) -> bool {
    entry.buckets().flat_map(|it| it.signature().inputs()).all(|it| it.shape.len() < 1 << 16)
}

/// A file must not yield a signature that the constructors would refuse.
fn rebuild(signature: &Signature) -> zmlc_runtime::Result<Signature> {
    let plain = Signature::new(signature.parameters().to_vec(), signature.outputs().to_vec())?;
    match signature.mesh() {
        Some(mesh) => plain.with_mesh(mesh.clone()),
        None => Ok(plain),
    }
}

fn shown<T>(result: zmlc_runtime::Result<T>) -> Option<T> {
    result.inspect_err(printable).ok()
}

fn printable(text: &impl Display) {
    // Our own further lines are indented.
    let text = text.to_string().replace("\n  ", "");
    assert!(!text.contains(|c: char| c.is_control() || c == '\u{202e}'), "{text:?}");
}
