//! `zmlc plugin`, and installing a plugin on first need.

use std::{
    io::{self, Write},
    mem::discriminant,
    path::PathBuf,
};

use anyhow::Result;
use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use serde_json::json;
use zmlc_runtime::{
    Platform, PlatformKind, PlatformOptions,
    plugins::{self, Installer, Origin, Pin, PluginFile, Progress, Wheel},
};

use super::console::{say, say_json};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Install the pinned build of a plugin, after checking its sha256
    #[command(
        after_help = "Examples:\n  zmlc plugin install cpu\n  zmlc plugin install cuda --compile-only"
    )]
    Install {
        /// cpu, cuda, rocm or tpu
        platform: PlatformKind,
        /// Leave out the CUDA libraries that only running on a GPU needs
        #[arg(long)]
        compile_only: bool,
        /// Take the wheels from this file or folder instead of downloading them with pip; may be repeated
        #[arg(long, value_name = "WHEEL", value_parser = super::stdin::or_path())]
        from: Vec<PathBuf>,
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
        Command::Install { platform, compile_only, from } => {
            Ok(say!("{}", install(*platform, *compile_only, from)?.path.display())?)
        }
        Command::List { json } => list(*json),
    }
}

/// Installs the pinned plugin for `kind` if there is none, saying so and showing progress on stderr.
/// A compile-only install gains the libraries needed to run.
///
/// This downloads through pip. Nothing else in the library does.
pub fn ensure_plugin(kind: PlatformKind) -> crate::Result<()> {
    match plugins::locate(kind) {
        Err(plugins::Error::NotInstalled { .. }) => {
            note(format_args!("the {kind} plugin is not installed; installing it now"));
        }
        Ok(file) if file.is_compile_only() => {
            note(format_args!("the {kind} plugin can only compile; adding what running needs"));
        }
        _ => return Ok(()),
    }
    install(kind, false, &[])?;
    Ok(())
}

/// Installs the least that compiling for `kind` needs, if that is not there, saying so on stderr.
pub(crate) fn ensure_compiler(kind: PlatformKind) -> crate::Result<()> {
    if let Err(plugins::Error::NotInstalled { .. }) = plugins::locate(kind) {
        note(format_args!("the {kind} plugin is not installed; installing what compiling needs"));
        install(kind, true, &[])?;
    }
    Ok(())
}

/// The platform that options and the environment select, with the CPU plugin installed if that is what it lacks.
pub(super) fn platform(options: &PlatformOptions) -> Result<Platform> {
    match Platform::new(options) {
        Err(zmlc_runtime::Error::Plugin(plugins::Error::NotInstalled {
            kind: PlatformKind::Cpu,
            ..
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

fn install(
    kind: PlatformKind,
    compile_only: bool,
    wheels: &[PathBuf],
) -> Result<PluginFile, plugins::Error> {
    let pin @ Pin { package, version, licence, .. } = Pin::of(kind)?;
    let installer =
        wheels.iter().fold(Installer::new(kind), Installer::wheel).compile_only(compile_only);
    let mut current = &pin.wheels[0];
    // Each stage gets a line, which is all that a log file sees; a terminal gets a bar as well.
    let (mut stage, mut bar, mut unpacked) = (None, ProgressBar::hidden(), false);
    let installed = installer.install(|progress| {
        let (doing, done, total) = match progress {
            Progress::Needs(Wheel { package, version, licence, size, .. }) => {
                bar.finish_and_clear();
                let size = DecimalBytes(*size);
                note(format_args!("needs {package} {version} ({size}, licence: {licence})"));
                return;
            }
            Progress::Starting(wheel) => {
                (current, stage) = (wheel, None);
                return;
            }
            Progress::Downloading { done, .. } => ("downloading", done, None),
            Progress::Checking { done, total, .. } => ("checking the sha256 of", done, Some(total)),
            Progress::Unpacking { done, total, .. } => ("unpacking", done, Some(total)),
            _ => ("waiting for another process to install", 0, None),
        };
        if stage.replace(discriminant(&progress)) != Some(discriminant(&progress)) {
            bar.finish_and_clear();
            note(format_args!("{doing} {} {}", current.package, current.version));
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
    if file.is_compile_only() {
        note(format_args!("it can only compile; `zmlc plugin install {kind}` adds the rest"));
    }
    if kind == PlatformKind::Rocm {
        note(format_args!("ROCm 7's libraries are not included: it loads the system's"));
    }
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
            Ok(file) if file.origin == Origin::Bundled => {
                format!("{} (beside this program)", file.path.display())
            }
            Ok(file) => format!(
                "installed{}: {} at {}",
                if file.is_compile_only() { " (compile-only)" } else { "" },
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
            "compile_only": file.is_some_and(PluginFile::is_compile_only),
            "pinned": pinned,
            "path": file.map(|file| file.path.to_string_lossy()),
            "id": file.map(PluginFile::id).transpose()?,
        }));
    }
    if json { say_json(&rows.into()) } else { Ok(()) }
}
