//! `zmlc verify`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;
use zmlc_runtime::{Artifact, PlatformKind, Target, shapes::Escaped};

use super::{
    console::{bytes, say, say_json},
    run::platform_for,
};

/// Check every checksum of an artifact, and say whether it would load without compiling
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc verify model.zmlc --target cpu:x86-64-v2 --strict")]
pub(super) struct Args {
    /// The artifact
    #[arg(value_parser = super::stdin::or_path())]
    file: PathBuf,
    /// Ask about the least machine of this target, instead of this one
    #[arg(long)]
    target: Option<String>,
    /// Fail unless every entry would load natively
    #[arg(long)]
    strict: bool,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let target: Option<Target> = args.target.as_deref().map(str::parse).transpose()?;
    let artifact = Artifact::browse(&args.file)?;
    artifact.verify()?;
    if !args.json {
        say!("checksums: ok ({})", bytes(artifact.size()))?;
    }

    let platform = target.is_none().then(|| platform_for(&artifact)).transpose()?;
    if target.as_ref().and_then(Target::platform) == Some(PlatformKind::Cpu) {
        crate::ensure_plugin(PlatformKind::Cpu)?;
    }
    let place = target.as_ref().map_or("here".to_owned(), |target| format!("on {target}"));
    let (kind, kernels) = match &platform {
        Some(platform) => (platform.kind(), platform.kernel_isa().is_some()),
        None => (target.as_ref().and_then(Target::platform).unwrap_or(PlatformKind::Cpu), true),
    };
    let (mut rows, mut all_native) = (Vec::new(), true);
    for entry in artifact.entries() {
        let verdicts =
            entry.buckets().filter(|it| it.meant_for().includes(kind, kernels)).map(|bucket| {
                match &platform {
                    Some(platform) => bucket.native_on(platform),
                    None => bucket.native_on_target(&target.clone().unwrap_or_default()),
                }
            });
        let mismatch = verdicts.collect::<Result<Vec<_>, _>>()?.into_iter().find_map(Result::err);
        all_native &= mismatch.is_none();
        let name = Escaped(entry.name());
        match mismatch {
            _ if args.json => {
                let reason = mismatch
                    .map(|mismatch| json!({ "needs": mismatch.needs, "has": mismatch.has }));
                rows.push(
                    json!({ "name": entry.name(), "native": reason.is_none(), "mismatch": reason }),
                );
            }
            None => say!("{name}: loads natively {place}")?,
            Some(mismatch) => say!("{name}: must be compiled {place}\n{mismatch}")?,
        }
    }
    if args.json {
        say_json(&json!({ "checksums": "ok", "native": all_native, "entries": rows }))?;
    }
    ensure!(all_native || !args.strict, "{} would not load natively {place}", args.file.display());
    Ok(())
}
