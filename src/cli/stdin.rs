//! `-` as a file: standard input.

use std::{
    fs::{File, Permissions},
    io::{self, Seek},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{
    ArgMatches,
    builder::{PathBufValueParser, TypedValueParser},
};

const PATH: &str = "/dev/stdin";

/// Parses the path of a file that is read.
pub(super) fn or_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|path| if path.as_os_str() == "-" { PATH.into() } else { path })
}

pub(super) fn is_stdin(path: &Path) -> bool {
    path == Path::new(PATH)
}

fn uses(matches: &ArgMatches) -> usize {
    let paths = matches.ids().filter_map(|id| matches.try_get_many::<PathBuf>(id.as_str()).ok()?);
    paths.flatten().filter(|path| is_stdin(path)).count()
        + matches.subcommand().map_or(0, |(_, matches)| uses(matches))
}

/// If an argument names standard input, makes that a regular file, which can be mapped, opened
/// twice and left to a child process.
pub(super) fn prepare(matches: &ArgMatches) -> Result<()> {
    let count = uses(matches);
    ensure!(count <= 1, "standard input can stand for only one file, and is given for {count}");
    let spool = || -> io::Result<()> {
        let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        if input.metadata()?.is_file() && input.stream_position()? == 0 {
            return Ok(());
        }
        let mut copy = tempfile::tempfile()?;
        // `bundle` gives its copy of a file the same permissions.
        copy.set_permissions(Permissions::from_mode(0o644))?;
        io::copy(&mut input, &mut copy)?;
        copy.rewind()?;
        Ok(rustix::stdio::dup2_stdin(copy)?)
    };
    if count == 0 {
        Ok(())
    } else {
        spool().context("cannot copy standard input to a temporary file")
    }
}
