//! The ways in which byte-level BPE tokenizers prepare text and split it into words.

use serde_json::{Value, json};

/// For messages.
pub(crate) const NAMES: &str = "gpt-2, gpt-4o, smollm, llama-bpe, smaug-bpe, lfm2, glm4, qwen2, qwen35, tekken and deepseek-v3";

/// A `tokenizer.json` without its model, for the family that GGUF calls `name`. Also tells whether a word that is a token is taken whole.
pub(crate) fn steps(name: &str) -> Option<(Value, bool)> {
    let bytes = |use_regex: bool| json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex });
    let (ending, lead) = (r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?");
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let (any_case, by_case) = (
        format!(r"{ending}|{lead}\p{{L}}+"),
        format!("{lead}{upper}*{lower}+{ending}?|{lead}{upper}+{lower}*{ending}?"),
    );
    let split = |pattern: &str| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let (spaces, marks) =
        (r"\s*[\r\n]+|\s+(?!\S)|\s+", if name == "qwen35" { r"\p{M}" } else { "" });
    let words = |letters: &str, digits: &str, slash: &str| {
        vec![
            split(&format!(
                r"{letters}|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{slash}]*|{spaces}"
            )),
            bytes(false),
        ]
    };
    let (steps, is_whole) = match name {
        "gpt-2" => (vec![bytes(true)], false),
        "smollm" => {
            (vec![json!({ "type": "Digits", "individual_digits": true }), bytes(true)], false)
        }
        "llama-bpe" | "llama3" | "llama-v3" | "lfm2" | "glm4" => {
            (words(&any_case, r"\p{N}{1,3}", ""), true)
        }
        "smaug-bpe" => (words(&any_case, r"\p{N}{1,3}", ""), false),
        "gpt-4o" => (words(&by_case, r"\p{N}{1,3}", "/"), false),
        "tekken" | "pixtral" => {
            (words(&format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*"), r"\p{N}", "/"), true)
        }
        "qwen2" | "deepseek-r1-qwen" => (words(&any_case, r"\p{N}", ""), false),
        "qwen35" => (words(&format!(r"{ending}|{lead}[\p{{L}}\p{{M}}]+"), r"\p{N}", ""), false),
        "deepseek-v3" => {
            let rest = format!(
                r"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{spaces}"
            );
            (
                vec![
                    split(r"\p{N}{1,3}"),
                    split("[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+"),
                    split(&rest),
                    bytes(false),
                ],
                false,
            )
        }
        _ => return None,
    };
    let tokenizer = json!({
        "normalizer": name.contains("qwen").then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes(true),
    });
    Some((tokenizer, is_whole))
}

#[cfg(test)]
mod tests {
    use tokenizers::{
        OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
    };

    #[test]
    fn each_family_cuts_words_its_own_way() {
        let text = "camelCase I'm 12345 a:/\n/b e\u{301}t";
        for (name, words) in [
            ("tekken", "camel|Case| I|'m| |1|2|3|4|5| a|:/\n/|b| e\u{301}t"),
            ("gpt-4o", "camel|Case| I'm| |123|45| a|:/\n/|b| e\u{301}t"),
            ("glm4", "camelCase| I|'m| |123|45| a|:/\n|/b| e|\u{301}t"),
            ("qwen35", "camelCase| I|'m| |1|2|3|4|5| a|:/\n|/b| e\u{301}t"),
            ("deepseek-v3", "camelCase| I|'m| |123|45| a|:/\n|/b| e\u{301}t"),
        ] {
            let steps = super::steps(name).unwrap().0["pre_tokenizer"].to_string();
            let mut cut = PreTokenizedString::from(text);
            serde_json::from_str::<PreTokenizerWrapper>(&steps)
                .unwrap()
                .pre_tokenize(&mut cut)
                .unwrap();
            let parts = cut.get_splits(OffsetReferential::Original, OffsetType::Byte);
            assert_eq!(
                Vec::from_iter(parts.iter().map(|it| &text[it.1.0..it.1.1])).join("|"),
                words,
                "{name}"
            );
        }
    }
}
