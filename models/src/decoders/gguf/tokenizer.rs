//! Writes a `tokenizer.json` for the vocabulary in a GGUF file.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use zmlc_compiler::Result;

use crate::{Json, files::byte_level};

const NORMAL: u32 = 1;
const UNKNOWN: u32 = 2;
const CONTROL: u32 = 3;
const USER_DEFINED: u32 = 4;

pub(super) fn build(json: &Json, tokens: &[String]) -> Result<Value> {
    let kinds: Vec<u32> = json.or("tokenizer.ggml.token_type", vec![NORMAL; tokens.len()])?;
    // Reversed, so that of two equal tokens the first keeps its id.
    let vocab: HashMap<&str, usize> =
        tokens.iter().enumerate().rev().map(|(id, token)| (token.as_str(), id)).collect();
    let (mut tokenizer, starts_with_bos) =
        match json.get::<String>("tokenizer.ggml.model")?.as_str() {
            "gpt2" => byte_level(json)?,
            "llama" => {
                (with_spaces(json, tokens, &kinds, by_scores(json, tokens, &kinds, &vocab)?)?, true)
            }
            "gemma4" => (with_spaces(json, tokens, &kinds, listed(json)?)?, true),
            _ => return Err(json.unsupported("tokenizer.ggml.model", "gpt2, llama and gemma4")),
        };
    tokenizer["model"]["type"] = "BPE".into();
    tokenizer["model"]["vocab"] = json!(BTreeMap::from_iter(vocab));

    let added = tokens
        .iter()
        .zip(&kinds)
        .enumerate()
        .filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    // Phi-3's tokenizer drops the spaces after the tokens of its chat format, which a file does not record.
    let is_phi = json.or("general.architecture", String::new())? == "phi3"
        && tokenizer["normalizer"].is_object();
    let strips = |token: &str| is_phi && !["<unk>", "<s>", "<|endoftext|>"].contains(&token);
    let describe = |(id, (token, &kind)): (usize, (&String, &u32))| json!({ "id": id, "content": token, "special": kind != USER_DEFINED, "single_word": false, "lstrip": false, "rstrip": strips(token), "normalized": false });
    tokenizer["added_tokens"] = added.map(describe).collect();

    json.expect("tokenizer.ggml.add_eos_token", false)?;
    if json.or("tokenizer.ggml.add_bos_token", starts_with_bos)? {
        let id: usize = json.get("tokenizer.ggml.bos_token_id")?;
        let single = json!([{ "SpecialToken": { "id": "bos", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
        let bos = json!({ "id": "bos", "ids": [id], "tokens": [tokens.get(id).cloned().unwrap_or_default()] });
        tokenizer["post_processor"] = json!({ "type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": { "bos": bos } });
    }
    Ok(tokenizer)
}

/// Also tells whether this family starts a text with BOS. The file names its way of splitting words, and does not hold it.
fn byte_level(json: &Json) -> Result<(Value, bool)> {
    let is_gpt2 = json.or("general.architecture", String::new())? == "gpt2";
    let family = if is_gpt2 {
        json.or("tokenizer.ggml.pre", "gpt-2".to_owned())?
    } else {
        json.get("tokenizer.ggml.pre")?
    };
    let unknown = || json.unsupported("tokenizer.ggml.pre", byte_level::NAMES);
    let (mut tokenizer, is_whole) = byte_level::steps(&family).ok_or_else(unknown)?;
    tokenizer["model"] = json!({ "merges": json.get::<Vec<String>>("tokenizer.ggml.merges")?, "ignore_merges": is_whole });
    Ok((tokenizer, is_whole && family != "glm4"))
}

/// SentencePiece merges whichever neighbours make the piece with the best score, so every way to cut
/// a piece in two becomes a merge, ranked by that piece's score.
fn by_scores(
    json: &Json,
    tokens: &[String],
    kinds: &[u32],
    vocab: &HashMap<&str, usize>,
) -> Result<Value> {
    let scores: Vec<f64> = json.get("tokenizer.ggml.scores")?;
    let mut merges = Vec::new();
    for ((token, &score), _) in
        tokens.iter().zip(&scores).zip(kinds).filter(|(_, kind)| **kind == NORMAL)
    {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        merges.extend(
            halves
                .filter(|(left, right)| vocab.contains_key(left) && vocab.contains_key(right))
                .map(|pair| (score, pair)),
        );
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0));
    Ok(merges.into_iter().map(|(_, pair)| json!(pair)).collect())
}

/// The file's own merges, whose first part may be a space.
fn listed(json: &Json) -> Result<Value> {
    let pair = |merge: &String| {
        merge
            .char_indices()
            .skip(1)
            .find(|it| it.1 == ' ')
            .map(|(at, _)| json!([merge[..at], merge[at + 1..]]))
    };
    Ok(json.get::<Vec<String>>("tokenizer.ggml.merges")?.iter().filter_map(pair).collect())
}

/// A tokenizer that spells spaces as SentencePiece does, and unknown characters as bytes.
fn with_spaces(json: &Json, tokens: &[String], kinds: &[u32], merges: Value) -> Result<Value> {
    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let (mut normalizers, mut decoders) = (
        vec![replace(" ", "▁")],
        vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })],
    );
    if json.or("tokenizer.ggml.add_space_prefix", true)? {
        normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let unknown =
        tokens.iter().zip(kinds).find(|(_, kind)| **kind == UNKNOWN).map(|(token, _)| token);
    Ok(json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "decoder": { "type": "Sequence", "decoders": decoders },
        "model": { "merges": merges, "unk_token": unknown, "fuse_unk": true, "byte_fallback": true },
    }))
}
