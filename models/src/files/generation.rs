//! `generation_config.json`: whatever in it changes the text is applied or refused.

use serde_json::Value;
use zmlc_compiler::{Error, Result};
use zmlc_text::{Beams, GenerateDefaults};

use super::{Folder, Json};
use crate::ModelOptions;

/// What is not implemented, with any number or flag that turns it off.
const REFUSED: [(&str, f64); 13] = [
    ("num_beam_groups", 1.0),
    ("penalty_alpha", 0.0),
    ("guidance_scale", 1.0),
    ("encoder_repetition_penalty", 1.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("token_healing", 0.0),
    ("diversity_penalty", 0.0),
    ("exponential_decay_length_penalty", f64::NAN),
    ("force_words_ids", f64::NAN),
    ("constraints", f64::NAN),
    ("dola_layers", f64::NAN),
    ("watermarking_config", f64::NAN),
    ("max_time", f64::NAN),
];

/// The file, or the model's config if there is none, without the keys that are to be ignored.
pub(crate) fn read(files: &Folder, options: &ModelOptions) -> Result<Json> {
    let json = read_with_beams(files, options)?;
    refuse(&json, &[("num_beams", 1.0)]).map(|()| json)
}

/// Likewise for a family that can search beams.
pub(crate) fn read_with_beams(files: &Folder, options: &ModelOptions) -> Result<Json> {
    let has_own = files.text("generation_config.json")?.is_some();
    let mut json = files.json(if has_own { "generation_config.json" } else { "config.json" })?;
    for key in &options.shapes.ignored {
        if json.fields.shift_remove(key).is_none() {
            return Err(Error::Invalid(format!(
                "{} has no setting {key:?} to ignore",
                json.origin
            )));
        }
    }
    refuse(&json, &REFUSED)?;
    Ok(json)
}

fn is_on(json: &Json, &(key, off): &(&str, f64)) -> bool {
    let is_off = |value: &Value| {
        value.as_f64().or(value.as_bool().map(f64::from)) == Some(off)
            || value.as_array().is_some_and(Vec::is_empty)
    };
    json.value(key).is_some_and(|value| !is_off(value))
}

pub(crate) fn refuse(json: &Json, settings: &[(&str, f64)]) -> Result<()> {
    settings.iter().find(|it| is_on(json, it)).map_or(Ok(()), |(key, _)| {
        let refusal = json.unsupported(key, "generating without it");
        Err(Error::Invalid(format!("{refusal}\n  help: --ignore-setting {key} does so, and may give other text than transformers")))
    })
}

pub(crate) fn defaults(json: &Json) -> Result<GenerateDefaults> {
    let mut defaults = GenerateDefaults::default();
    (defaults.temperature, defaults.top_p, defaults.min_p) =
        (json.find("temperature")?, json.find("top_p")?, json.find("min_p")?);
    // Some folders turn it off with -1, and others sampling with a share of 0.
    defaults.top_k = json.find::<i64>("top_k")?.map(|count| count.max(0) as usize);
    defaults.top_p = defaults.top_p.map(|share| share.clamp(f64::MIN_POSITIVE, 1.0));
    (defaults.top_h, defaults.typical_p) = (json.find("top_h")?, json.find("typical_p")?);
    (defaults.epsilon_cutoff, defaults.eta_cutoff) =
        (json.find("epsilon_cutoff")?, json.find("eta_cutoff")?);
    if defaults.top_h.is_some_and(|share| share <= 0.0 || share > 1.0) {
        return Err(json.unsupported("top_h", "shares above 0, up to 1"));
    }
    defaults.repetition_penalty = json.find("repetition_penalty")?;
    if defaults.repetition_penalty.is_some_and(|factor| !(1e-6..=1e6).contains(&factor)) {
        return Err(json.unsupported("repetition_penalty", "factors from 1e-6 to 1e6"));
    }
    defaults.no_repeat_ngram_size = json.find("no_repeat_ngram_size")?;
    defaults.sequence_bias = json.or("sequence_bias", Vec::new())?;
    defaults.bad_words_ids = json.or("bad_words_ids", Vec::new())?;
    defaults.suppress_tokens = json.list("suppress_tokens")?;
    defaults.begin_suppress_tokens = json.list("begin_suppress_tokens")?;
    defaults.forced_bos_token_id = json.find("forced_bos_token_id")?;
    defaults.forced_eos_token_id = json.list("forced_eos_token_id")?;
    (defaults.min_new_tokens, defaults.min_length) =
        (json.find("min_new_tokens")?, json.find("min_length")?);
    (defaults.max_new_tokens, defaults.max_length) =
        (json.find("max_new_tokens")?, json.find("max_length")?);
    // Older releases of transformers wrote their own default into every config.
    defaults.max_length.take_if(|&mut most| most == 20);
    defaults.stop_strings = json.list("stop_strings")?;
    Ok(defaults)
}

/// How beams are searched, if there are several.
pub(crate) fn beams(json: &Json) -> Result<Option<Beams>> {
    let count = json.size("num_beams", Some(1))?;
    if count > 16 {
        return Err(json.unsupported("num_beams", "up to 16"));
    }
    json.expect("renormalize_logits", false)?;
    let mut beams = Beams::new(count, json.or("length_penalty", 1.0)?);
    if json.value("early_stopping").is_some_and(|it| it == "never") {
        beams.is_exhaustive = true;
    } else {
        beams.stops_early = json.or("early_stopping", false)?;
    }
    Ok((count > 1).then_some(beams))
}
