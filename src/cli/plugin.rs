//! `zmlc plugin`, and installing the CPU plugin on first need.

use std::{
    io::{self, Write},
    mem::discriminant,
    path::PathBuf,
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use zmlc_runtime::{
    Platform, PlatformKind, PlatformOptions,
    plugins::{self, Installer, Origin, Pin, PluginFile, Progress},
};

use super::console::{say, say_json};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Install the pinned build of a plugin, after checking its sha256
    #[command(after_help = "Example:\n  zmlc plugin install cpu")]
    Install {
        /// cpu, cuda, rocm or tpu
        platform: PlatformKind,
        /// Take the wheel from this file instead of downloading it with pip
        #[arg(long, value_name = "WHEEL")]
        from: Option<PathBuf>,
    },
    /// Show which plugins are present
    #[command(after_help = "Example:\n  zmlc plugin list --json")]
    List {
        /// Print one JSON value
        #[arg(long)]
        json: bool,
    },
}

pub(super) fn run(command: &Command) -> Result<()> {
    match command {
        Command::Install { platform, from } => {
            Ok(say!("{}", install(*platform, from.clone())?.path.display())?)
        }
        Command::List { json } => list(*json),
    }
}

/// Installs the pinned plugin for `kind` if there is none, saying so and showing progress on stderr.
///
/// This downloads through pip. Nothing else in the library does.
pub fn ensure_plugin(kind: PlatformKind) -> crate::Result<()> {
    if let Err(plugins::Error::NotInstalled { .. }) = plugins::locate(kind) {
        note(format_args!("the {kind} plugin is not installed; installing it now"));
        install(kind, None)?;
    }
    Ok(())
}

/// The platform that options and the environment select, with the CPU plugin installed if that is what it lacks.
pub(super) fn platform(options: &PlatformOptions) -> Result<Platform> {
    match Platform::new(options) {
        Err(zmlc_runtime::Error::Plugin(plugins::Error::NotInstalled {
            kind: PlatformKind::Cpu,
        })) => {
            ensure_plugin(PlatformKind::Cpu)?;
            Ok(Platform::new(options)?)
        }
        other => Ok(other?),
    }
}

pub(super) fn cpu() -> Result<Platform> {
    platform(&PlatformOptions::default().kind(PlatformKind::Cpu))
}

fn note(text: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{text}");
}

fn install(kind: PlatformKind, wheel: Option<PathBuf>) -> Result<PluginFile, plugins::Error> {
    let Pin { package, version, licence, .. } = Pin::of(kind)?;
    let installer = wheel.into_iter().fold(Installer::new(kind), Installer::wheel);
    // Each stage gets a line, which is all that a log file sees; a terminal gets a bar as well.
    let (mut stage, mut bar, mut unpacked) = (None, ProgressBar::hidden(), false);
    let installed = installer.install(|progress| {
        let (doing, done, total) = match progress {
            Progress::Downloading { done } => ("downloading", done, None),
            Progress::Checking { done, total } => ("checking the sha256 of", done, Some(total)),
            Progress::Unpacking { done, total } => ("unpacking", done, Some(total)),
            _ => ("waiting for another process to install", 0, None),
        };
        if stage.replace(discriminant(&progress)) != Some(discriminant(&progress)) {
            bar.finish_and_clear();
            note(format_args!("{doing} {package} {version}"));
            let template = if total.is_some() {
                "  {bar:40} {decimal_bytes}/{decimal_total_bytes}"
            } else {
                "  {spinner} {decimal_bytes}"
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
        }
        unpacked |= matches!(progress, Progress::Unpacking { .. });
        bar.set_position(done);
    });
    bar.finish_and_clear();
    let file = installed?;
    let state = if unpacked { "installed" } else { "already installed" };
    note(format_args!("{state}: the {kind} plugin, {package} {version} ({licence})"));
    Ok(file)
}

fn list(json: bool) -> Result<()> {
    let mut rows = Vec::new();
    for &kind in PlatformKind::ALL.iter().rev() {
        let (found, pin) = (plugins::locate(kind), Pin::of(kind).ok());
        let file = found.as_ref().ok();
        let pinned = pin.map(|pin| format!("{} {}", pin.package, pin.version));
        let state = match &found {
            Ok(file) if file.origin == Origin::Variable => {
                format!("{} (from {})", file.path.display(), kind.plugin_variable())
            }
            Ok(file) => format!(
                "installed: {} at {}",
                pinned.clone().unwrap_or_default(),
                file.path.display()
            ),
            Err(plugins::Error::NotInstalled { .. } | plugins::Error::NotPinned { .. }) => {
                "not installed".to_owned()
            }
            Err(error) => error.to_string().lines().next().unwrap_or_default().to_owned(),
        };
        if !json {
            say!("{kind:4}  {state}")?;
            continue;
        }
        rows.push(json!({
            "name": kind,
            "installed": file.is_some(),
            "pinned": pinned,
            "path": file.map(|file| file.path.to_string_lossy()),
            "id": file.map(PluginFile::id).transpose()?,
        }));
    }
    if json { say_json(&rows.into()) } else { Ok(()) }
}
