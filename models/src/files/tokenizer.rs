//! A folder's tokenizer as one `tokenizer.json`, and the names of its special tokens.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use zmlc_compiler::{Error, Result};

use super::{Folder, Json, TOKENIZER, byte_level};

const ROLES: [&str; 7] = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"];
const TEXT_END: &str = "<|endoftext|>";

/// The class that transformers would use, such as `bert`.
fn class(files: &Folder, config: &Json) -> Result<String> {
    let family = files.json("config.json")?.or("model_type", String::new())?;
    let name = match config.find::<String>("tokenizer_class")? {
        // For these, transformers does not trust the folder.
        _ if ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"].contains(&family.as_str()) => {
            "qwen3_5".into()
        }
        Some(name) => name.to_lowercase(),
        None if family.starts_with("qwen3_5") => "qwen3_5".into(),
        None if family.starts_with("qwen") => "qwen2".into(),
        None => family.replace('-', ""),
    };
    Ok(match name.trim_end_matches("fast").trim_end_matches("tokenizer") {
        // Models that were distilled into Qwen2 name this class by mistake.
        "llama" if family == "qwen2" => family,
        "bart" => "roberta".into(),
        name => name.into(),
    })
}

/// By names such as `bos_token`.
pub(crate) fn special_tokens(files: &Folder) -> Result<BTreeMap<String, String>> {
    let config = files.json("tokenizer_config.json")?;
    let defaults = match class(files, &config)?.as_str() {
        "bert" | "distilbert" => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
        "roberta" | "xlmroberta" => ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"],
        "mpnet" => ["<s>", "</s>", "[UNK]", "</s>", "<pad>", "<s>", "<mask>"],
        "gpt2" | "whisper" => [TEXT_END, TEXT_END, TEXT_END, "", "", "", ""],
        "clip" => ["<|startoftext|>", TEXT_END, TEXT_END, "", TEXT_END, "", ""],
        "qwen2" | "qwen3_5" => ["", TEXT_END, TEXT_END, "", TEXT_END, "", ""],
        "llama" => ["<s>", "</s>", "<unk>", "", "", "", ""],
        "gemma" => ["<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"],
        "t5" => ["", "</s>", "<unk>", "", "<pad>", "", ""],
        _ => [""; 7],
    };
    let named =
        ROLES.map(|role| format!("{role}_token")).into_iter().zip(defaults.map(String::from));
    let (mut tokens, mut sources): (BTreeMap<_, _>, _) = (named.collect(), vec![config]);
    // A newer config, which lists the added tokens, is complete.
    if sources[0].value("added_tokens_decoder").is_none() {
        sources.push(files.json("special_tokens_map.json")?);
    }
    for source in &sources {
        let extras = ["extra_special_tokens", "model_specific_special_tokens"];
        let extras = extras.iter().filter_map(|key| source.value(key)?.as_object()).flatten();
        let own = source
            .fields
            .iter()
            .filter(|(key, value)| key.ends_with("_token") && !value.is_boolean());
        tokens.extend(own.chain(extras).map(|(key, token)| (key.clone(), content(token).into())));
    }
    tokens.retain(|_, token| !token.is_empty());
    Ok(tokens)
}

/// No token has a space at its end.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(|line| line.trim_end_matches(' '))
}

fn content(token: &Value) -> &str {
    token.get("content").unwrap_or(token).as_str().unwrap_or_default()
}

pub(super) fn read(files: &Folder) -> Result<Value> {
    let (config, special) = (files.json("tokenizer_config.json")?, special_tokens(files)?);
    let class = class(files, &config)?;
    config.forbid("fast_tokenizer_files")?;
    let mut tokenizer = match object(files, TOKENIZER)? {
        Some(fields) if fields.get("model").is_some_and(Value::is_object) => Value::Object(fields),
        Some(_) => return Err(Error::Invalid(format!("{} has no `model`", files.path(TOKENIZER)))),
        None => from_vocabulary(files, &class, &special)?,
    };
    // These classes build their own steps around the file's vocabulary.
    let kind = |step: &str| tokenizer[step]["type"].as_str().unwrap_or_default();
    match (class.as_str(), kind("normalizer"), kind("pre_tokenizer")) {
        ("bert" | "distilbert" | "mpnet", "BertNormalizer", _) => {
            let steps = &mut tokenizer["normalizer"];
            steps["lowercase"] = config.or("do_lower_case", true)?.into();
            steps["handle_chinese_chars"] = config.or("tokenize_chinese_chars", true)?.into();
            steps["strip_accents"] = config.find::<bool>("strip_accents")?.into();
        }
        ("roberta" | "gpt2", _, "ByteLevel") => {
            tokenizer["pre_tokenizer"]["add_prefix_space"] =
                config.or("add_prefix_space", false)?.into();
        }
        ("qwen2" | "qwen3_5", ..) => {
            let (mut steps, _) = byte_level::steps(&class.replace('_', "")).unwrap_or_default();
            steps["pre_tokenizer"]["pretokenizers"][1]["add_prefix_space"] =
                config.or("add_prefix_space", false)?.into();
            for step in ["normalizer", "pre_tokenizer", "decoder"] {
                tokenizer[step] = steps[step].take();
            }
            tokenizer["model"]["ignore_merges"] = false.into();
        }
        ("t5" | "xlmroberta", _, "Metaspace") => {
            let words = [json!({ "type": "WhitespaceSplit" }), tokenizer["pre_tokenizer"].take()];
            tokenizer["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": words });
        }
        ("llama", ..)
            if tokenizer["model"]["byte_fallback"] == true
                && files.json("config.json")?.or("model_type", String::new())? == "llama" =>
        {
            let scheme = match (config.or("add_prefix_space", true)?, config.or("legacy", false)?) {
                (false, _) => "never",
                (true, true) => "always",
                (true, false) => "first",
            };
            tokenizer["normalizer"] = Value::Null;
            tokenizer["pre_tokenizer"] = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
        }
        _ => {}
    }
    add_tokens(files, &config, &special, &mut tokenizer)?;
    Ok(tokenizer)
}

/// These files are large, and hold no number that only Python writes.
fn object(files: &Folder, name: &str) -> Result<Option<Map<String, Value>>> {
    let parsed = files.large_text(name)?.map(|text| serde_json::from_str(&text)).transpose();
    parsed.map_err(|error| Error::Invalid(format!("cannot read {}: {error}", files.path(name))))
}

fn from_vocabulary(
    files: &Folder,
    class: &str,
    special: &BTreeMap<String, String>,
) -> Result<Value> {
    let help =
        "help: load the tokenizer with transformers and call save_pretrained, which writes one";
    let missing = || Error::Invalid(format!("{}\n  {help}", files.lacks(TOKENIZER)));
    let mut tokenizer = match class {
        "bert" | "distilbert" | "mpnet" => {
            let words = files.large_text("vocab.txt")?.ok_or_else(missing)?;
            let vocab =
                Map::from_iter(lines(&words).zip(0..).map(|(word, id)| (word.into(), id.into())));
            json!({
                "normalizer": { "type": "BertNormalizer", "clean_text": true },
                "pre_tokenizer": { "type": "BertPreTokenizer" },
                "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
                "model": {
                    "type": "WordPiece", "unk_token": special.get("unk_token"), "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100, "vocab": vocab,
                },
            })
        }
        "roberta" | "gpt2" | "whisper" | "qwen2" => {
            let vocab = object(files, "vocab.json")?.ok_or_else(missing)?;
            let merges =
                files.large_text("merges.txt")?.ok_or_else(|| files.lacks("merges.txt"))?;
            let merges = Vec::from_iter(
                lines(&merges).filter(|it| !it.is_empty() && !it.starts_with("#version")),
            );
            if merges.is_empty() {
                return Err(Error::Invalid(format!(
                    "merges.txt of {} lists no merges",
                    files.origin()
                )));
            }
            let bytes =
                json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
            json!({ "pre_tokenizer": bytes, "decoder": bytes, "model": { "type": "BPE", "vocab": vocab, "merges": merges } })
        }
        _ => return Err(missing()),
    };
    if let (Some(cls), Some(sep)) = (special.get("cls_token"), special.get("sep_token")) {
        let entry = |token: &String| match tokenizer["model"]["vocab"].get(token) {
            Some(id) => Ok(json!([token, id])),
            None => {
                Err(Error::Invalid(format!("the vocabulary of {} lacks {token:?}", files.origin())))
            }
        };
        let kind = if class.ends_with("bert") { "BertProcessing" } else { "RobertaProcessing" };
        let mut around = json!({ "type": kind, "sep": entry(sep)?, "cls": entry(cls)? });
        if !class.ends_with("bert") {
            (around["trim_offsets"], around["add_prefix_space"]) = (true.into(), false.into());
        }
        tokenizer["post_processor"] = around;
    }
    Ok(tokenizer)
}

/// Adds the tokens that only the other files list.
fn add_tokens(
    files: &Folder,
    config: &Json,
    special: &BTreeMap<String, String>,
    tokenizer: &mut Value,
) -> Result<()> {
    let mut named = Vec::from_iter(special.values().cloned());
    for source in [config, &files.json("special_tokens_map.json")?] {
        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let listed = lists.iter().filter_map(|key| source.value(key)?.as_array()).flatten();
        named.extend(listed.map(|token| content(token).to_owned()));
    }
    let entry = |id: &Value, content: &str, special: bool| {
        json!({
            "id": id, "content": content, "single_word": false, "lstrip": false, "rstrip": false, "normalized": !special, "special": special,
        })
    };
    let mut more = Vec::new();
    for (id, token) in config.object("added_tokens_decoder")?.fields {
        let mut whole =
            entry(&id.parse::<u32>().ok().into(), content(&token), token["special"] == true);
        let flags = ["single_word", "lstrip", "rstrip", "normalized"];
        flags
            .iter()
            .filter(|flag| token[flag].is_boolean())
            .for_each(|&flag| whole[flag] = token[flag].clone());
        more.push(whole);
    }
    let older = object(files, "added_tokens.json")?.unwrap_or_default();
    more.extend(older.iter().map(|(token, id)| entry(id, token, named.contains(token))));
    let vocab = &tokenizer["model"]["vocab"];
    more.extend(named.iter().filter_map(|token| Some(entry(vocab.get(token)?, token, true))));

    let mut added = tokenizer["added_tokens"].as_array().cloned().unwrap_or_default();
    let mut known =
        std::collections::HashSet::<String>::from_iter(added.iter().map(|it| content(it).into()));
    added.extend(
        more.into_iter().filter(|it| it["id"].is_u64() && known.insert(content(it).into())),
    );
    added.sort_by_key(|token| token["id"].as_u64());
    tokenizer["added_tokens"] = added.into();
    Ok(())
}
