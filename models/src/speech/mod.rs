//! Whisper.

mod languages;
mod mel;
mod model;
pub(crate) mod wav2vec2;

use std::collections::BTreeMap;

use serde_json::{Value, json};
use zmlc_compiler::{
    ArtifactBuilder, Result,
    nn::{KvCache, Linear},
    prelude::*,
};

use self::{
    mel::Mel,
    model::{Config, Decoder, Encoder},
};
use crate::{
    Folder, Json, ModelOptions,
    blocks::{activation, tie},
    files::{TOKENIZER, generation, unused},
    options::{context_within, not_for},
};

/// What a text generator applies or has no use for, and transcribing does not.
const REFUSED: [(&str, f64); 13] = [
    ("repetition_penalty", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("do_sample", 0.0),
    ("condition_on_prev_tokens", 0.0),
    ("sequence_bias", f64::NAN),
    ("bad_words_ids", f64::NAN),
    ("forced_bos_token_id", f64::NAN),
    ("stop_strings", f64::NAN),
    ("no_speech_threshold", f64::NAN),
    ("logprob_threshold", f64::NAN),
    ("compression_ratio_threshold", f64::NAN),
];

pub(crate) fn add(
    builder: &mut ArtifactBuilder,
    files: &Folder,
    options: &ModelOptions,
) -> Result<()> {
    let json = files.config()?;
    options.check_for("a whisper model", true)?;
    not_for(&options.shapes.lengths, "a length", "a whisper model")?;
    not_for(&options.shapes.embeds.then_some(()), "embedding", "a whisper model")?;
    json.expect_architecture(&["ForConditionalGeneration"])?;
    let [encoding, decoding] = ["encoder", "decoder"].map(|side| -> Result<Config> {
        Ok(Config {
            layers: json.layers(&format!("{side}_layers"), Some(4))?,
            heads: json.size(&format!("{side}_attention_heads"), Some(6))?,
            activation: activation(&json, "activation_function", "gelu")?,
        })
    });
    let mel = Mel::new(
        &files.preprocessor("feature_extractor")?,
        json.layers("num_mel_bins", Some(80))?,
    )?;
    let generation = generation::read(files, options)?;
    let (settings, tokenizer) = (settings(&generation, &json, &mel)?, files.tokenizer()?);

    let ends = ["model.decoder.embed_tokens.weight", "proj_out.weight"];
    let (weights, tied) = tie(files.weights()?, ends, json.or("tie_word_embeddings", true)?)?;
    let weights = options.store(&weights)?;
    let encoder = Encoder::from_weights_with(&weights.at("model.encoder"), &encoding?)?;
    let decoder = Decoder::from_weights_with(&weights.at("model.decoder"), &decoding?)?;
    let head = Linear::from_weights(&weights.at(if tied {
        "model.decoder.embed_tokens"
    } else {
        "proj_out"
    }))?;
    let (heard, positions) =
        (encoder.positions.dim("s"), decoder.embed_positions.weight.dim("vocab"));
    let (context, dtype) = (
        context_within(options.shapes.context, positions, positions)?,
        options.memory_dtype_for(&weights, &decoder.rows(&encoder))?,
    );

    let (frames, scalar) = (2 * heard, |dtype| Shape::scalar(dtype));
    let samples = shape![frames.saturating_sub(1) * mel.hop + mel.frame; f32];
    let spectrogram = trace_fn(|samples| mel.forward(samples), samples)?
        .with_input_names(["samples"])?
        .with_output_names(["log_mel"])?;
    let encode = |encoder: &Encoder, (log_mel, peak, frames)| {
        let encoded = encoder.forward(Mel::features(log_mel, peak, frames));
        Vec::from_iter(decoder.layers.iter().map(|layer| layer.encoder_attn.memory(encoded, dtype)))
    };
    let encode = trace(
        &encoder,
        encode,
        (shape![s = frames, d = mel.bands; f32], scalar(DType::F32), scalar(DType::I32)),
    )?;
    let rows = |decoder: &Decoder, (ids, starts, memories, caches)| {
        let (x, caches) = decoder.forward([ids, starts], memories, caches);
        (head.forward(x).rename("d", "vocab"), caches)
    };
    let step = |decoder: &Decoder, (ids, start, memory, caches): (_, Tensor, _, _)| {
        let (logits, mut caches) =
            rows(decoder, (ids, start.expand(0, ("s", 1)), vec![memory], vec![caches]));
        (logits.squeeze("s"), caches.remove(0))
    };
    let memory = Vec::from_iter(
        decoder.layers.iter().map(|it| [(); 2].map(|()| it.encoder_attn.shape(heard, dtype))),
    );
    let caches = Vec::from_iter(
        decoder
            .layers
            .iter()
            .map(|it| KvCache::placeholder(it.own.self_attn.shape(context, dtype))),
    );
    let batched = |b: usize| {
        let inputs = (
            shape![s = b; i32],
            shape![s = b; i32],
            vec![memory.clone(); b],
            donated(vec![caches.clone(); b]),
        );
        trace(&decoder, rows, inputs)?
            .with_input_names(["ids", "starts", "memory", "cache"])?
            .with_output_names(["logits", "cache"])
    };
    let batches = options.row_counts()?.into_iter().map(batched).collect::<Result<Vec<_>>>()?;
    // Where the folder names none, the first heads of the later layers stand in.
    let (layers, each) = (decoder.layers.len(), decoder.layers[0].encoder_attn.sizes()[0]);
    let later = (layers / 2..layers).flat_map(|layer| (0..each).map(move |head| [layer, head]));
    let heads: Vec<[usize; 2]> = generation.or("alignment_heads", later.take(32).collect())?;
    if heads.is_empty() || heads.iter().any(|it| it[0] >= layers || it[1] >= each) {
        return Err(generation.unsupported("alignment_heads", "some heads of the decoder"));
    }
    let align = |len: usize| {
        trace(
            &decoder,
            |decoder, (ids, memory)| decoder.align(ids, memory, &heads),
            (shape![s = len; i32], memory.clone()),
        )?
        .with_input_names(["ids", "memory"])?
        .with_output_names(["weights"])
    };
    let lengths = [context / 4, context]
        .into_iter()
        .filter(|&it| it >= 8 && !settings["no_timestamps"].is_null());
    let aligners = lengths.map(align).collect::<Result<Vec<_>>>()?;
    let step =
        trace(&decoder, step, (shape![s = 1; i32], scalar(DType::I32), memory, donated(caches)))?;
    unused::refuse(&weights, [&encode, &step])?;
    builder
        .entry("spectrogram", &spectrogram)
        .entry("encode", &encode.with_input_names(["log_mel", "peak", "frames"])?)
        .entry(
            "transcribe",
            &step
                .with_input_names(["ids", "start", "memory", "cache"])?
                .with_output_names(["logits", "cache"])?,
        )
        .weights(&weights)
        .asset(TOKENIZER, tokenizer)
        .asset("transcribe.json", settings.to_string());
    for (name, programs) in [("transcribe_rows", batches), ("align", aligners)] {
        if !programs.is_empty() {
            builder.buckets(name, &programs);
        }
    }
    Ok(())
}

/// The asset `transcribe.json`.
fn settings(json: &Json, config: &Json, mel: &Mel) -> Result<Value> {
    generation::refuse(json, &REFUSED)?;
    let code = |token: &str| token.trim_matches(['<', '|', '>']).to_lowercase();
    let languages: BTreeMap<String, u32> = json.or("lang_to_id", BTreeMap::new())?;
    let languages =
        BTreeMap::from_iter(languages.into_iter().map(|(token, id)| (code(&token), id)));
    let names =
        BTreeMap::from_iter(languages::names().filter(|(_, code)| languages.contains_key(*code)));
    let key = "forced_decoder_ids";
    let forced: Vec<(usize, Option<u32>)> = json.or(key, config.or(key, Vec::new())?)?;
    if !forced.iter().map(|it| it.0).eq(1..=forced.len()) {
        return Err(json.unsupported(key, "one for each position from 1"));
    }
    let defaults = generation::defaults(json)?;
    let stops: Vec<u32> =
        if json.value("eos_token_id").is_some() { json } else { config }.list("eos_token_id")?;
    Ok(json!({
        "rate": mel.rate,
        "frame": mel.frame,
        "hop": mel.hop,
        "start": json.or::<u32>("decoder_start_token_id", config.or("decoder_start_token_id", 50_257)?)?,
        "forced": Vec::from_iter(forced.iter().map(|it| it.1)),
        "stop_ids": stops,
        "languages": languages,
        "language_names": names,
        "language": json.find::<String>("language")?.map(|it| code(&it)),
        "tasks": json.or::<BTreeMap<String, u32>>("task_to_id", BTreeMap::new())?,
        "task": json.find::<String>("task")?,
        "no_timestamps": json.find::<u32>("no_timestamps_token_id")?,
        "timestamps": json.or("return_timestamps", false)?,
        "max_initial_timestamp": json.find::<u32>("max_initial_timestamp_index")?,
        "suppress_tokens": defaults.suppress_tokens,
        "begin_suppress_tokens": defaults.begin_suppress_tokens,
        "max_new_tokens": defaults.max_new_tokens.or(defaults.max_length),
    }))
}
