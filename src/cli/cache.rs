//! `zmlc cache`.

use anyhow::Result;
use serde_json::json;
use zmlc_runtime::{CacheUsage, CompileCache, PlatformOptions, internal::Snapshots};

use super::console::{bytes, say, say_json};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show where compiled programs are kept, and how much room they and the snapshots of artifacts take
    #[command(after_help = "Example:\n  zmlc cache info --json")]
    Info {
        /// Print one JSON value
        #[arg(long)]
        json: bool,
    },
    /// Remove every compiled program, and the snapshots that are not in use; plugins and downloaded models stay
    #[command(after_help = "Example:\n  zmlc cache clean")]
    Clean {
        /// Print one JSON value
        #[arg(long)]
        json: bool,
    },
}

pub(super) fn run(command: &Command) -> Result<()> {
    let (cache, snapshots) = (CompileCache::new(&PlatformOptions::default())?, Snapshots::new()?);
    let (CacheUsage { entries, bytes: size, .. }, copies, json) = match *command {
        Command::Info { json } => (cache.usage()?, snapshots.usage(), json),
        Command::Clean { json } => (cache.clean()?, snapshots.clean(), json),
    };
    let (dir, limit) = (cache.dir().display(), cache.limit());
    if json {
        let snapshots = json!({ "entries": copies.entries, "bytes": copies.bytes });
        return say_json(
            &json!({ "dir": dir.to_string(), "entries": entries, "bytes": size, "limit": limit, "snapshots": snapshots }),
        );
    }
    let copies = format!("{} snapshot(s) of artifacts, {}", copies.entries, bytes(copies.bytes));
    Ok(match command {
        Command::Info { .. } => say!(
            "{dir}: {entries} program(s), {} of at most {}\n{copies}",
            bytes(size),
            bytes(limit)
        ),
        Command::Clean { .. } => {
            say!("removed {entries} program(s), {}, from {dir}\nremoved {copies}", bytes(size))
        }
    }?)
}
