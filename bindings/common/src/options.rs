//! Options that arrive as numbers and names.

use zmlc_runtime::{
    Artifact, Error, LoadOptions, LoadedArtifact, Platform, Result, shapes::Escaped,
};
use zmlc_text::GenerateOptions;

/// On the platform's device with this number.
pub fn load(
    artifact: &Artifact,
    platform: &Platform,
    device: usize,
    options: LoadOptions,
) -> Result<LoadedArtifact> {
    let devices = platform.devices();
    let missing = || {
        Error::Unsupported(format!(
            "there is no device {device}: {} has {}",
            platform.kind(),
            devices.len()
        ))
    };
    let chosen = devices.get(device).ok_or_else(missing)?;
    // A sharded artifact takes no device.
    Ok(artifact.load_with(platform, if device == 0 { options } else { options.device(chosen) }))
}

/// Sets one of the options whose value is a float.
pub fn with_number(options: GenerateOptions, name: &str, value: f64) -> Result<GenerateOptions> {
    Ok(match name {
        "temperature" => options.temperature(value),
        "top_p" => options.top_p(value),
        "min_p" => options.min_p(value),
        "repetition_penalty" => options.repetition_penalty(value),
        "frequency_penalty" => options.frequency_penalty(value),
        "presence_penalty" => options.presence_penalty(value),
        _ => return Err(Error::Unsupported(format!("there is no option `{}`", Escaped(name)))),
    })
}
