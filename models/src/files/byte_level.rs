//! The ways in which byte-level BPE tokenizers prepare text and split it into words.

use serde_json::{Value, json};

/// A `tokenizer.json` without its model, for the family that GGUF calls `name`. Also tells whether that is Llama 3's.
pub(crate) fn steps(name: &str) -> Option<(Value, bool)> {
    let bytes = |use_regex: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex });
    let (ending, lead) = (r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?");
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let (any_case, by_case) = (
        format!(r"{ending}|{lead}\p{{L}}+"),
        format!("{lead}{upper}*{lower}+{ending}?|{lead}{upper}+{lower}*{ending}?"),
    );
    let words = |letters: &str, digits: &str, slash: &str| {
        let pattern = format!(
            r"{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{slash}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        vec![
            json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }),
            bytes(false),
        ]
    };
    let (steps, llama3) = match name {
        "gpt-2" => (vec![bytes(true)], false),
        "smollm" => {
            (vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)], false)
        }
        "llama-bpe" | "llama3" | "llama-v3" => (words(&any_case, r"\p{N}{1,3}", ""), true),
        "gpt-4o" => (words(&by_case, r"\p{N}{1,3}", "/"), false),
        "qwen2" | "deepseek-r1-qwen" => (words(&any_case, r"\p{N}", ""), false),
        _ => return None,
    };
    let tokenizer = json!({
        "normalizer": name.contains("qwen").then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes(true),
    });
    Some((tokenizer, llama3))
}
