//! Keeping LLVM's remarks off the terminal.

use std::{
    io::{self, Read, Seek, Write},
    os::fd::AsFd,
    sync::{Mutex, PoisonError},
};

/// While code is held to its x86-64 level, LLVM remarks on each function that is in another module.
/// This holds stderr back while `compile` runs, and then passes on everything else.
pub(super) fn hide(compile: &mut dyn FnMut()) {
    static DIVERTED: Mutex<()> = Mutex::new(());

    let _only = DIVERTED.lock().unwrap_or_else(PoisonError::into_inner);
    let divert = || {
        let (original, held) = (io::stderr().as_fd().try_clone_to_owned()?, tempfile::tempfile()?);
        rustix::stdio::dup2_stderr(&held)?;
        io::Result::Ok((original, held))
    };
    let Ok((original, mut held)) = divert() else { return compile() };
    compile();
    let _ = rustix::stdio::dup2_stderr(original);
    let mut written = Vec::new();
    let _ = held.rewind().and_then(|()| held.read_to_end(&mut written));
    let _ = io::stderr().write_all(others(&String::from_utf8_lossy(&written)).as_bytes());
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
