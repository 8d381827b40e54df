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
    /// Remove every compiled program, the hub models that `serve` compiled, and the snapshots that are not in use; plugins and downloaded models stay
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
    let folders = std::fs::read_dir(super::shelf::cache()?).into_iter().flatten().flatten();
    let files =
        Vec::from_iter(folders.filter_map(|it| it.path().read_dir().ok()).flatten().flatten());
    let room: u64 = files.iter().filter_map(|it| it.metadata().ok()).map(|it| it.len()).sum();
    if matches!(command, Command::Clean { .. }) {
        files.iter().try_for_each(|it| std::fs::remove_file(it.path()))?;
    }
    let (dir, limit) = (cache.dir().display(), cache.limit());
    if json {
        let snapshots = json!({ "entries": copies.entries, "bytes": copies.bytes });
        return say_json(
            &json!({ "dir": dir.to_string(), "entries": entries, "bytes": size, "limit": limit, "snapshots": snapshots, "models": { "entries": files.len(), "bytes": room } }),
        );
    }
    let copies = format!("{} snapshot(s) of artifacts, {}", copies.entries, bytes(copies.bytes));
    let copies = if files.is_empty() {
        copies
    } else {
        format!("{copies}; and {} served hub model(s), {}", files.len(), bytes(room))
    };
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
