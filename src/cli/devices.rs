//! `zmlc devices`.

use anyhow::Result;
use serde_json::json;
use zmlc_runtime::{Availability, Device, Platform, PlatformKind, PlatformOptions};

use super::console::{say, say_json};

/// List platforms and devices, mark the selected one, and say why others are unavailable
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc devices --json")]
pub(super) struct Args {
    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    // The list is most wanted when something is wrong, so it is printed before any failure.
    // A machine that was set up for another platform may have no network.
    let named = std::env::var("ZMLC_PLATFORM").ok().and_then(|name| name.parse().ok());
    let installed = match named {
        None | Some(PlatformKind::Cpu) => crate::ensure_plugin(PlatformKind::Cpu),
        Some(_) => Ok(()),
    };
    let survey = Platform::survey(&PlatformOptions::default())?;
    if args.json {
        let selected =
            survey.platforms().iter().find(|entry| entry.selected).map(|entry| entry.kind);
        let platforms: Vec<_> = survey.platforms().iter().map(describe).collect();
        say_json(&json!({ "selected": selected, "platforms": platforms }))?;
    } else {
        say!("{}", survey.to_string().trim_end())?;
    }
    if let Err(unavailable) = survey.into_selected() {
        installed?;
        return Err(unavailable.into());
    }
    Ok(())
}

fn describe(entry: &Availability) -> serde_json::Value {
    let platform = entry.platform.as_ref().ok();
    let devices = platform.map(Platform::devices).unwrap_or_default();
    let devices: Vec<_> = devices.iter().map(describe_device).collect();
    json!({
        "name": entry.kind,
        "available": platform.is_some(),
        "selected": entry.selected,
        "reason": entry.reason(),
        "plugin": platform.map(|platform| platform.plugin().path().to_string_lossy()),
        "threads": platform.filter(|_| entry.kind == PlatformKind::Cpu).map(Platform::threads),
        "devices": devices,
    })
}

fn describe_device(device: &Device) -> serde_json::Value {
    let limit = device.allocator_stats().and_then(|stats| stats.limit);
    json!({ "name": device.to_string(), "model": device.model(), "memory_limit": limit })
}
