//! The rotary embedding that a config describes.

use zmlc_compiler::{
    Result,
    nn::{Rope, RopeScaling},
};

use crate::Json;

/// transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`. This gives them in the newer form.
pub(crate) fn parameters(json: &Json, default_base: f64) -> Result<Json> {
    let (old, new) = (json.object("rope_scaling")?, json.object("rope_parameters")?);
    let base: f64 =
        new.or("rope_theta", old.or("rope_theta", json.or("rope_theta", default_base)?)?)?;
    let mut rope = if old.fields.is_empty() { new } else { old };
    if let Some((nested, _)) = rope.fields.iter().find(|(_, value)| value.is_object()) {
        return Err(rope.unsupported(nested, "one rotary embedding for all layers"));
    }
    rope.fields.insert("rope_theta".into(), base.into());
    if let Some(original) = json.value("original_max_position_embeddings") {
        rope.fields.insert("original_max_position_embeddings".into(), original.clone());
    }
    Ok(rope)
}

/// For a model whose config states `max_context`. Also gives the longest context that it allows.
pub(crate) fn read(json: &Json, max_context: usize) -> Result<(Rope, usize)> {
    let key = if json.value("rope_type").is_some() { "rope_type" } else { "type" };
    let kind = json.or(key, "default".to_owned())?;
    let original_context = json.size("original_max_position_embeddings", Some(max_context))?;
    let factor = json.or("factor", max_context as f64 / original_context as f64)?;
    let (mut rope, mut gain, mut longest) = (Rope::new(json.get("rope_theta")?), 1.0, max_context);
    let scaling = match kind.as_str() {
        // Dynamic scaling starts past the longest context.
        "default" | "dynamic" | "mrope" => RopeScaling::None,
        "linear" => RopeScaling::Linear(json.get("factor")?),
        "llama3" => RopeScaling::Llama3 {
            factor: json.get("factor")?,
            low_freq_factor: json.get("low_freq_factor")?,
            high_freq_factor: json.get("high_freq_factor")?,
            original_context,
        },
        "yarn" if json.value("short_factor").is_none() => {
            let given =
                |key| Ok::<_, zmlc_compiler::Error>(json.find::<f64>(key)?.filter(|&it| it != 0.0));
            let growth = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
            let ratio =
                given("mscale")?.zip(given("mscale_all_dim")?).map(|(a, b)| growth(a) / growth(b));
            gain = json.or("attention_factor", ratio.unwrap_or(growth(1.0)))?;
            longest = longest.max((original_context as f64 * factor).min(2e9) as usize);
            RopeScaling::Yarn {
                factor,
                beta_fast: given("beta_fast")?.unwrap_or(32.0),
                beta_slow: given("beta_slow")?.unwrap_or(1.0),
                truncate: json.or("truncate", true)?,
                original_context,
            }
        }
        // Phi-3 has had all three names for it.
        "longrope" | "su" | "yarn" => {
            let usual = (1.0 + factor.max(1.0).ln() / (original_context as f64).ln()).sqrt();
            gain = json.or("attention_factor", usual)?;
            rope = rope.long(original_context, RopeScaling::PerFrequency(json.get("long_factor")?));
            RopeScaling::PerFrequency(json.get("short_factor")?)
        }
        _ => {
            return Err(
                json.unsupported(key, "default, linear, dynamic, llama3, yarn and longrope")
            );
        }
    };
    Ok((rope.scaling(scaling).gain(gain), longest))
}
