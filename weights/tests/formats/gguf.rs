//! GGUF files built here, and changes of name and storage.

use serde_json::json;
use zmlc_shape::{Array, DType, Quantization, shape};
use zmlc_weights::{Format, Storage};

use crate::open_bytes;

pub fn word(n: u32) -> Vec<u8> {
    n.to_le_bytes().into()
}

pub fn long(n: u64) -> Vec<u8> {
    n.to_le_bytes().into()
}

pub fn text(bytes: &[u8]) -> Vec<u8> {
    [&long(bytes.len() as u64), bytes].concat()
}

/// Holds `a.dense`, an `i8[2, 3]`, and `a.blocks`, one block of GGML type `kind`.
pub fn sample(version: u32, kind: u32) -> Vec<u8> {
    let mut bytes = [
        [b"GGUF".to_vec(), word(version), long(2), long(2)].concat(),
        [text(b"general.alignment"), word(4), word(64)].concat(),
        [text(b"tokens"), word(9), word(8), long(2), text(b"a"), text(b"\xff")].concat(),
        [text(b"a.dense"), word(2), long(3), long(2), word(24), long(0)].concat(),
        [text(b"a.blocks"), word(1), long(32), word(kind), long(64)].concat(),
    ]
    .concat();
    // The block's scale is one half.
    for data in [vec![1, 2, 3, 4, 5, 6], [0x00, 0x38].into_iter().chain(0..32).collect()] {
        bytes.resize(bytes.len().next_multiple_of(64), 0);
        bytes.extend(data);
    }
    bytes
}

#[test]
fn tensors_and_metadata_load() {
    for version in [2, 3] {
        let weights = open_bytes(&sample(version, 8)).unwrap().at("a");
        assert_eq!(weights.format(), Some(Format::Gguf));
        assert_eq!(weights.metadata()["tokens"], json!(["a", "\u{fffd}"]));
        let dense = Array::from_scalars(shape![2, 3; i8], 1..7).unwrap();
        assert_eq!(weights.read("dense").unwrap(), dense);
        let halves = Array::from_scalars(shape![32; f32], (0..32).map(|i| f64::from(i) / 2.0));
        assert_eq!(weights.read("blocks").unwrap(), halves.unwrap());
        assert_eq!(weights.quantization("blocks").unwrap(), Some(Quantization::Q8_0));
        assert_eq!(weights.read_stored("blocks").unwrap().shape(), &shape![1, 34; u8]);
    }
}

#[test]
fn refusals_name_their_cause() {
    for (bytes, cause) in [
        (sample(1, 8), "version 1"),
        (sample(3 << 24, 8), "big-endian"),
        (sample(3, 16), "tensor `a.blocks`: GGML type IQ2_XXS"),
        (sample(3, 12), "multiple of 256"),
        (sample(3, 0), "truncated"),
    ] {
        let message = open_bytes(&bytes).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn renaming_makes_a_new_root() {
    let weights = open_bytes(&sample(3, 8)).unwrap().at("a");
    let renamed = weights.renamed(|name| (name == "blocks").then(|| "b".into())).unwrap();
    assert_eq!((renamed.len(), renamed.prefix(), renamed.metadata()), (1, "", weights.metadata()));
    assert_eq!(renamed.read_stored("b").unwrap(), weights.read_stored("blocks").unwrap());
    let collision = weights.renamed(|_| Some("x".into())).unwrap_err().to_string();
    assert!(collision.contains("both be renamed `x`"), "{collision}");
}

#[test]
fn storage_changes_show_everywhere() {
    let weights = open_bytes(&sample(3, 8)).unwrap().at("a");
    let to = |storage| weights.stored_as(|_, _, blocks| blocks.map(|_| storage));
    let same = to(Storage::Blocks(Quantization::Q8_0)).unwrap();
    let [old, new] = [&weights, &same].map(|weights| weights.read_stored("blocks").unwrap());
    assert_eq!(old.bytes().as_ptr(), new.bytes().as_ptr());

    let narrow = to(Storage::Blocks(Quantization::Q4_0)).unwrap();
    assert_eq!(narrow.read_stored("blocks").unwrap().shape(), &shape![1, 18; u8]);
    assert_eq!(narrow.read("blocks").unwrap().shape(), &shape![32; f32]);
    let dense = to(Storage::Dense(DType::F16)).unwrap();
    assert_eq!(dense.quantization("blocks").unwrap(), None);
    assert_eq!(dense.read_stored("blocks").unwrap().shape(), &shape![32; f16]);
    assert!(to(Storage::Blocks(Quantization::Q5_0)).is_err());
}
