//! Choosing a platform, and explaining the choice.

use std::sync::Once;

use crate::{Error, Platform, PlatformKind, PlatformOptions, Result};

/// An empty variable counts as unset.
pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn requested(options: &PlatformOptions) -> Result<Option<PlatformKind>> {
    let parse = |value: String| match value.trim().parse() {
        Ok(kind) => Ok(Some(kind)),
        Err(_) if value.trim() == "auto" => Ok(None),
        Err(_) => Err(Error::Setting {
            name: "ZMLC_PLATFORM",
            value,
            expected: "auto, cpu, cuda, rocm or tpu".into(),
        }),
    };
    match options.kind {
        Some(kind) => Ok(Some(kind)),
        None => variable("ZMLC_PLATFORM").map_or(Ok(None), parse),
    }
}

pub(crate) fn select(options: &PlatformOptions) -> Result<Platform> {
    if let Some(kind) = requested(options)? {
        return Platform::open(kind, options);
    }
    let mut failures = Vec::new();
    for &kind in PlatformKind::ALL.iter().filter(|&&kind| kind != PlatformKind::Cpu) {
        match Platform::open(kind, options) {
            Ok(platform) => return Ok(platform),
            Err(error) if kind.probe_hardware().is_ok() => failures.push((kind, error)),
            Err(error) => tracing::debug!("not using {kind}: {error}"),
        }
    }
    let cpu = Platform::open(PlatformKind::Cpu, options)?;
    if !failures.is_empty() {
        static WARNING: Once = Once::new();
        WARNING.call_once(|| {
            for (kind, error) in &failures {
                let reason = reason(error);
                tracing::warn!("using the CPU, although {kind} hardware is visible: {reason}");
            }
        });
    }
    Ok(cpu)
}

/// One line, which keeps any advice.
fn reason(error: &Error) -> String {
    let text = match error {
        Error::Unavailable { reason, .. } => reason.clone(),
        other => other.to_string(),
    };
    text.lines().map(str::trim).collect::<Vec<_>>().join("; ")
}

/// Whether one platform can be used here.
#[derive(Debug)]
#[non_exhaustive]
pub struct Availability {
    /// The platform in question.
    pub kind: PlatformKind,
    /// The platform, or why it cannot be had.
    pub platform: Result<Platform>,
    /// Whether [`Platform::new`] picks it.
    pub selected: bool,
}

/// Every platform's [`Availability`], in order of preference.
#[derive(Debug)]
pub struct Survey {
    platforms: Vec<Availability>,
    wanted: PlatformKind,
}

impl Platform {
    /// Tries every platform, to list them or to learn why an accelerator is not used.
    pub fn survey(options: &PlatformOptions) -> Result<Survey> {
        let requested = requested(options)?;
        let open =
            |&kind| Availability { kind, platform: Platform::open(kind, options), selected: false };
        let mut platforms: Vec<Availability> = PlatformKind::ALL.iter().map(open).collect();
        let first = platforms.iter().find(|entry| entry.platform.is_ok()).map(|entry| entry.kind);
        let wanted = requested.or(first).unwrap_or(PlatformKind::Cpu);
        for entry in &mut platforms {
            entry.selected = entry.kind == wanted && entry.platform.is_ok();
        }
        Ok(Survey { platforms, wanted })
    }
}

impl Survey {
    /// One entry for each kind of platform.
    pub fn platforms(&self) -> &[Availability] {
        &self.platforms
    }

    /// What [`Platform::new`] would have returned.
    pub fn into_selected(mut self) -> Result<Platform> {
        let wanted = self.platforms.iter().position(|entry| entry.kind == self.wanted);
        self.platforms.swap_remove(wanted.unwrap_or_default()).platform
    }
}

impl Availability {
    /// One line on why the platform cannot be used.
    pub fn reason(&self) -> Option<String> {
        self.platform.as_ref().err().map(reason)
    }
}

/// A line for each platform, with a star on the selected one, and a line for each device.
impl std::fmt::Display for Survey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for entry in &self.platforms {
            let Ok(platform) = &entry.platform else {
                writeln!(
                    f,
                    "  {:4}  unavailable: {}",
                    entry.kind,
                    entry.reason().unwrap_or_default()
                )?;
                continue;
            };
            let (mark, state) = if entry.selected { ('*', "selected") } else { (' ', "available") };
            writeln!(f, "{mark} {:4}  {state}", entry.kind)?;
            for device in platform.devices() {
                match entry.kind {
                    PlatformKind::Cpu => {
                        writeln!(f, "        {device}  {} threads", platform.threads())?
                    }
                    _ => writeln!(f, "        {device}  {}", device.model())?,
                }
            }
        }
        Ok(())
    }
}
