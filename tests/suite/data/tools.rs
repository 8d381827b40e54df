//! Calls of tools that users have seen misread.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::data;
use crate::{models::families::read_json, server::tools::arguments};

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn reported_calls_reach_the_client() {
    for name in ["in_thought", "after_text", "long_number", "strict_auto", "with_format"] {
        let path = data(&format!("reports/tools/{name}.json"));
        let case = read_json(&path);
        let [template, written] =
            ["chat_template", "model_writes"].map(|it| case[it].as_str().unwrap());
        let got = arguments(template, &case["request"], written);
        // As text, since parsing would round a long integer on both sides.
        let fields: BTreeMap<String, Box<RawValue>> =
            serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let expected: String = fields["expected_arguments"].get().split_whitespace().collect();
        assert_eq!(format!("[{}]", got.join(",")), expected, "{name}");
    }
}
