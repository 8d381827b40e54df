//! Keeping CPU code within its x86-64 level.
//!
//! XLA's own limit leaves on whatever scalar extensions the build machine has. Where the code turns
//! out to use one, it is compiled again with LLVM told the features of each function that did.

use std::{
    collections::BTreeSet,
    io::{self, Read, Seek, Write},
    os::fd::AsFd,
    sync::{Mutex, PoisonError},
};

use zmlc_runtime::{
    Platform, Target,
    internal::{Compiled, Source, compile_native},
};

use super::machine_code;
use crate::Result;

/// A function that is no longer inlined into a confined one shows up in the next round.
const ROUNDS: usize = 3;

/// Gives the code, and any features beyond the target's that it still needs.
pub(super) fn compile(
    platform: &Platform,
    source: &Source,
    target: &Target,
) -> Result<(Compiled, Vec<String>)> {
    let (mut compiled, mut confined) = (compile_native(platform, source, target)?, BTreeSet::new());
    for _ in 0..ROUNDS {
        let before = confined.len();
        confined.extend(machine_code::functions_beyond_needs(&compiled));
        if confined.len() == before {
            break;
        }
        let features = compiled.needs.features.iter().map(|name| format!("+{}", llvm_name(name)));
        let features = features.collect::<Vec<_>>().join(",");
        let table: String =
            confined.iter().map(|name| format!("{name},target-features={features}\n")).collect();
        let Ok(mut file) = tempfile::NamedTempFile::new() else { break };
        let (Ok(()), Some(path)) = (file.write_all(table.as_bytes()), file.path().to_str()) else {
            break;
        };
        let options = source.options.clone().llvm_option(
            &compiled.debug_options,
            "-forceattrs-csv-path",
            path,
        );
        compiled = without_remarks(|| {
            compile_native(platform, &Source { options, ..source.clone() }, target)
        })?;
    }
    let beyond = machine_code::record_needs(&mut compiled);
    Ok((compiled, beyond))
}

fn llvm_name(feature: &str) -> &str {
    match feature {
        "bmi1" => "bmi",
        "cmpxchg16b" => "cx16",
        other => other,
    }
}

/// LLVM remarks on stderr, for each module, on every listed function that is in another. This holds
/// stderr back while `compile` runs, and then passes on everything else.
fn without_remarks<R>(compile: impl FnOnce() -> R) -> R {
    static DIVERTED: Mutex<()> = Mutex::new(());

    let _only = DIVERTED.lock().unwrap_or_else(PoisonError::into_inner);
    let divert = || {
        let (original, held) = (io::stderr().as_fd().try_clone_to_owned()?, tempfile::tempfile()?);
        rustix::stdio::dup2_stderr(&held)?;
        io::Result::Ok((original, held))
    };
    let Ok((original, mut held)) = divert() else { return compile() };
    let (result, mut written) = (compile(), Vec::new());
    let _ = rustix::stdio::dup2_stderr(original);
    let _ = held.rewind().and_then(|()| held.read_to_end(&mut written));
    let _ = io::stderr().write_all(others(&String::from_utf8_lossy(&written)).as_bytes());
    result
}

/// A remark is written in three parts, and those of several threads mix.
fn others(text: &str) -> String {
    let (start, end) = ("Function in CSV file at line ", " does not exist.\n");
    let is_remark = |line: &&str| {
        line.ends_with(end)
            && line.replace(start, "").replace(end, "").bytes().all(|byte| byte.is_ascii_digit())
    };
    text.split_inclusive('\n').filter(|line| !is_remark(line)).collect()
}

#[test]
fn only_the_remarks_are_dropped() {
    let text = "Function in CSV file at line Function in CSV file at line 12 does not exist.\nkept\n does not exist.\nfile 3 does not exist.\n";
    assert_eq!(others(text), "kept\nfile 3 does not exist.\n");
}
