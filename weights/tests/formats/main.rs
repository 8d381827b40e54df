//! Files written by PyTorch and NumPy (see `fixtures/generate.py`), whole and damaged.

mod folders;
mod gguf;

use std::{fs, path::PathBuf};

use proptest::{prelude::*, test_runner::RngSeed};
use zmlc_shape::{Array, DType, shape};
use zmlc_weights::{Error, Weights};

const READABLE: &[&str] = &[
    "views.pt",
    "views.protocol5.pt",
    "views.deflated.pt",
    "views.expected",
    "legacy.pt",
    "legacy.protocol4.pt",
    "window.pt",
    "module.pt",
    "nested.pt",
    "arrays.npz",
    "arrays.deflated.npz",
    "single.npy",
];

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn read_all(weights: &Weights) -> Result<Vec<(String, Array)>, Error> {
    weights.iter().map(|(name, _)| Ok((name.to_owned(), weights.read(name)?))).collect()
}

fn open_bytes(bytes: &[u8]) -> Result<Weights, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Weights::open(&file)
}

#[test]
fn files_load_as_their_writers_meant() {
    for name in READABLE {
        let expected = fixture(&format!("{}.expected", name.split('.').next().unwrap()));
        let expected = read_all(&Weights::open(expected).unwrap()).unwrap();
        assert!(!expected.is_empty());
        assert_eq!(read_all(&Weights::open(fixture(name)).unwrap()).unwrap(), expected, "{name}");
    }
    let sliced = Weights::open(fixture("views.pt")).unwrap().read("sliced").unwrap();
    assert_eq!(sliced.as_slice::<f32>().unwrap(), [16.0, 18.0, 20.0, 22.0]);
}

#[test]
fn saved_files_read_back() {
    let weights = Weights::open(fixture("views.pt")).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    weights.save(&file).unwrap();
    assert_eq!(read_all(&Weights::open(&file).unwrap()).unwrap(), read_all(&weights).unwrap());

    let one = |dtype: DType| {
        Weights::from_arrays([("x", Array::from_scalars(shape![; dtype], [-3]).unwrap())])
    };
    one(DType::I4).save(&file).unwrap();
    assert_eq!(Weights::open(&file).unwrap().read("x").unwrap().item::<i8>().unwrap(), -3);
    assert!(
        one(DType::Complex128)
            .save(&file)
            .unwrap_err()
            .to_string()
            .contains("cannot hold complex128")
    );
}

#[test]
fn a_prefix_matches_whole_path_segments() {
    let weights = Weights::from_arrays(
        ["a.1", "a.1.w", "a.1-x.w", "a.10.w"].map(|name| (name, Array::scalar(0u8))),
    );
    let scoped = weights.at("a").at(1);
    assert_eq!(scoped.iter().map(|(name, _)| name).collect::<Vec<_>>(), ["", "w"]);
    assert_eq!(
        scoped.read("v").unwrap_err().to_string(),
        "no weight `a.1.v` in the given arrays\n  nearest names: `a.1.w` (u8[]), `a.1` (u8[]), `a.10.w` (u8[])"
    );
}

#[test]
fn refusals_name_their_cause() {
    let sparse = fs::read(fixture("sparse.pt")).unwrap();
    let (safetensors, torch) =
        (fs::read(fixture("views.expected")).unwrap(), fs::read(fixture("views.pt")).unwrap());
    let cases: [(&[u8], &str); 7] = [
        (&sparse, "tensor `graph`: only dense tensors"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"hello", "not a safetensors"),
        (&safetensors[..safetensors.len() - 1], "truncated"),
        (&torch[..torch.len() / 2], "unfinished download"),
    ];
    for (bytes, cause) in cases {
        let message = open_bytes(bytes).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn every_truncation_of_a_sequential_format_is_refused() {
    for bytes in [gguf::sample(3, 8), fs::read(fixture("legacy.pt")).unwrap()] {
        assert!((0..bytes.len()).all(|len| open_bytes(&bytes[..len]).is_err()));
    }
}

fn samples() -> Vec<Vec<u8>> {
    let files = READABLE.iter().map(|name| fs::read(fixture(name)).unwrap());
    files.chain([gguf::sample(3, 8)]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damage_gives_an_error_or_tensors_of_the_listed_shape(
        mut bytes in prop::sample::select(samples()),
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(weights) = open_bytes(&bytes) {
            for (name, shape) in weights.iter().filter(|(_, shape)| shape.len() < 1 << 20) {
                prop_assert!(weights.read(name).map_or(true, |array| array.shape() == shape));
            }
        }
    }
}
