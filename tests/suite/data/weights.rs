use zmlc::Weights;

use super::data;
use crate::support::*;

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn each_case_converts_as_expected_or_is_refused_as_stated() {
    let list = |folder: &std::path::Path| {
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>()
    };
    let (sandbox, cases) = (Sandbox::new(), list(&data("weights")));
    assert!(cases.len() >= 21);
    for folder in cases {
        let input = list(&folder)
            .into_iter()
            .find(|path| path.file_name().unwrap().to_string_lossy().starts_with("input."))
            .unwrap();
        let commands = ["inspect", "convert -o out"].map(|args| sandbox.zmlc(args));
        if let Ok(word) = std::fs::read_to_string(folder.join("refuse.txt")) {
            for mut command in commands {
                command.arg(&input).fails(&[word.trim()]);
            }
            continue;
        }
        for mut command in commands {
            command.arg(&input).succeeds();
        }
        let [got, expected] =
            [sandbox.path("out"), folder.join("expected.safetensors")].map(|path| {
                let weights = Weights::open(path).unwrap();
                weights
                    .iter()
                    .map(|(name, _)| (name.to_owned(), weights.read(name).unwrap()))
                    .collect::<Vec<_>>()
            });
        assert_eq!(got, expected, "{}", folder.display());
    }
}
