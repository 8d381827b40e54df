use zmlc::Weights;

use super::data;
use crate::support::*;

/// The cases in the formats that zmlc reads.
const CASES: &[&str] = &[
    "burn_mixed_types",
    "burn_nested_dict",
    "burn_special_values",
    "candle_fortran",
    "safetensors_lfs_pointer",
    "safetensors_truncated",
    "safetensors_unaligned",
    "torch_checkpoint",
    "torch_protocol",
    "torch_truncated",
    "torch_views",
    "torch_zip",
];

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn each_case_loads_as_expected_or_is_refused_as_stated() {
    for case in CASES {
        let folder = data("weights").join(case);
        let mut files = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        let input = files
            .find(|path| path.file_name().unwrap().to_string_lossy().starts_with("input."))
            .unwrap();
        if let Ok(word) = std::fs::read_to_string(folder.join("refuse.txt")) {
            assert_error(Weights::open(input), word.trim());
            continue;
        }
        let [got, expected] = [input, folder.join("expected.safetensors")].map(|path| {
            let weights = Weights::open(path).unwrap();
            weights
                .iter()
                .map(|(name, _)| (name.to_owned(), weights.read(name).unwrap()))
                .collect::<Vec<_>>()
        });
        assert_eq!(got, expected, "{case}");
    }
}
