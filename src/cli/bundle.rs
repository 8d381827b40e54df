//! `zmlc bundle`.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use zmlc_runtime::{
    Artifact, PlatformKind, Target,
    artifact::Entry,
    plugins::{self, Origin, Pin},
    shapes::Escaped,
    weights::internal::file,
};

use super::{compile::same_file, console::bytes, stdin};

/// The file that lists the plugins' licences.
const NOTICE: &str = "PLUGINS.txt";

/// Gather an artifact, its plugins and a program to run it into a folder that needs nothing else
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc bundle model.zmlc -o dist --platform cpu")]
pub(super) struct Args {
    /// The artifact
    #[arg(value_parser = stdin::or_path())]
    file: PathBuf,
    /// The folder, which is created if need be; files of other names in it are left alone
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// A platform whose plugin to include; may be repeated. The default is those of the artifact's targets
    #[arg(long = "platform", value_name = "PLATFORM")]
    platforms: Vec<PlatformKind>,
    /// Your own program to include, instead of zmlc
    #[arg(long, value_name = "FILE")]
    program: Option<PathBuf>,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let (artifact, dir) = (Artifact::open(&args.file)?, &args.output);
    ensure!(dir.is_dir() || !dir.exists(), "the output {} is not a folder", dir.display());
    artifact.verify()?;
    let own = || std::env::current_exe().context("cannot find the zmlc program");
    let program = args.program.clone().map_or_else(own, Ok)?;
    ensure!(program.is_file(), "the program {} is not a file", program.display());
    let name_of = |path: &Path| PathBuf::from(path.file_name().unwrap_or_default());
    let program_name = if args.program.is_some() { name_of(&program) } else { "zmlc".into() };
    let name = if stdin::is_stdin(&args.file) { "model.zmlc".into() } else { name_of(&args.file) };
    let mut files = vec![(args.file.clone(), name), (program, program_name)];

    let (mut libraries, mut notice) =
        (Vec::new(), String::from("The plugins in this folder come from:\n"));
    for kind in platforms(args, &artifact) {
        crate::ensure_plugin(kind)?;
        let plugin = plugins::locate(kind)?;
        plugin.check_runnable()?;
        warn_of_other_builds(&artifact, kind, &plugin.id()?);
        let members = plugins::internal::bundled_files(&plugin, kind)?;
        libraries.extend(members.first().map(|(_, name)| dir.join(name)));
        files.extend(members);
        let wheels = Pin::of(kind)?.wheels.iter();
        notice
            .extend(wheels.map(|it| format!("  {} {} ({})\n", it.package, it.version, it.licence)));
        if plugin.origin == Origin::Variable {
            notice += &format!(
                "  or in place of those, the {kind} plugin that {} named\n",
                kind.plugin_variable()
            );
        }
    }
    let mut names = HashSet::from([Path::new(NOTICE)]);
    for (_, name) in &files {
        ensure!(names.insert(name), "two of the bundle's files are called {}", name.display());
    }

    let mut total = 0;
    for (from, name) in &files {
        let to = dir.join(name);
        total += copy(from, &to)
            .with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))?;
    }
    libraries.iter().try_for_each(|library| plugins::internal::record_identity(library))?;
    let path = dir.join(NOTICE);
    file::replace(&path, |out| out.write_all(notice.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))?;
    tracing::info!("wrote {} ({})", dir.display(), bytes(total));
    Ok(())
}

fn platforms(args: &Args, artifact: &Artifact) -> Vec<PlatformKind> {
    let built: Vec<_> =
        artifact.targets().filter_map(|name| name.parse::<Target>().ok()?.platform()).collect();
    let wanted = [&args.platforms[..], &built, &[PlatformKind::Cpu]]
        .into_iter()
        .find(|list| !list.is_empty());
    PlatformKind::ALL
        .iter()
        .copied()
        .filter(|kind| wanted.is_some_and(|list| list.contains(kind)))
        .collect()
}

/// A bundle often has no cache to write to, and would then compile at every start.
fn warn_of_other_builds(artifact: &Artifact, kind: PlatformKind, plugin: &str) {
    let lacks_code = |entry: &Entry<'_>| {
        entry
            .buckets()
            .filter(|it| it.meant_for().includes(kind, true))
            .any(|bucket| bucket.native_code().all(|code| code.plugin() != plugin))
    };
    if let Some(entry) = artifact.entries().find(lacks_code) {
        tracing::warn!(
            "`{}` has no native code for this {kind} plugin, so the bundle will compile it when it starts\n  help: add a {kind} target with `zmlc compile`",
            Escaped(entry.name())
        );
    }
}

/// Replaces `to` whole or not at all, and gives its size.
fn copy(from: &Path, to: &Path) -> io::Result<u64> {
    let metadata = fs::metadata(from)?;
    if !same_file(from, to) {
        fs::create_dir_all(file::folder_of(to))?;
        file::replace(to, |out| io::copy(&mut File::open(from)?, out).map(drop))?;
        fs::set_permissions(to, metadata.permissions())?;
    }
    Ok(metadata.len())
}
