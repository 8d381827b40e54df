//! Folders with the quirks of real ones, against transformers.

use super::data;
use crate::{models::families::read_json, support::*};

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn quirky_folders_give_transformers_tokens() {
    let (sandbox, folders) = (Sandbox::new(), Vec::from_iter(data("folders").read_dir().unwrap()));
    assert!(folders.len() >= 7);
    for folder in folders.into_iter().map(|entry| entry.unwrap().path()) {
        let expected = read_json(&folder.join("expected.json"));
        sandbox.zmlc("compile -o m.zmlc --target portable --batches 1").arg(&folder).succeeds();
        let mut command = sandbox.zmlc("generate m.zmlc --chat --json --max-tokens 24 --prompt");
        let got = command.arg(expected["prompt"].as_str().unwrap()).succeeds().json();
        for key in ["prompt_ids", "ids"] {
            assert_eq!(got[key], expected[key], "{key} of {}", folder.display());
        }
    }
}
