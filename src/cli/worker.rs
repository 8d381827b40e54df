//! Compiling in a child process. XLA aborts on some malformed programs, and that should be an error.

use std::{os::unix::process::ExitStatusExt, path::PathBuf, process::Command};

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};

use super::console::Reported;

const MARK: &str = "ZMLC_COMPILE_WORKER";

/// The child's exit code once it has printed an error. XLA exits with 1 when it gives up.
pub(super) const EXPLAINED: u8 = 3;

/// In the child, this also arranges for it to end with its parent.
pub(super) fn is_worker() -> bool {
    std::env::var_os(MARK).is_some() && {
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
        true
    }
}

/// Runs this same command again as a child.
pub(super) fn rerun(sources: &[PathBuf]) -> Result<()> {
    let sources: Vec<_> = sources.iter().map(|path| path.to_string_lossy()).collect();
    let sources = sources.join(", ");
    let mut child = Command::new(std::env::current_exe().context("cannot find the zmlc program")?);
    let status = child
        .args(std::env::args_os().skip(1))
        .env(MARK, "1")
        .status()
        .context("cannot start the compiler")?;
    match status.signal() {
        None if status.success() => Ok(()),
        None if status.code() == Some(EXPLAINED.into()) => Err(Reported.into()),
        Some(signal) if signal == Signal::KILL.as_raw() => {
            bail!("compiling {sources} was killed, perhaps for lack of memory")
        }
        Some(signal) if signal == Signal::BUS.as_raw() => {
            bail!("compiling {sources} failed, probably because a file was overwritten meanwhile")
        }
        _ => bail!(
            "XLA gave up while compiling {sources} ({status}); the program may be damaged or invalid"
        ),
    }
}
