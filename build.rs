//! Stamps the commit into `zmlc --version`.

use std::process::Command;

fn git(args: &[&str]) -> Option<String> {
    let output =
        Command::new("git").args(args).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // A copy vendored into another repository must not report that repository's commit.
    let own_repository =
        git(&["rev-parse", "--show-prefix"]).is_some_and(|prefix| prefix.is_empty());
    let mut version = env!("CARGO_PKG_VERSION").to_owned();
    if let Some(commit) = git(&["rev-parse", "--short=10", "HEAD"]).filter(|_| own_repository) {
        version = format!("{version} ({commit})");
        if let Some(log) = git(&["rev-parse", "--git-path", "logs/HEAD"])
            .filter(|log| std::path::Path::new(log).exists())
        {
            println!("cargo::rerun-if-changed={log}");
        }
    }
    println!("cargo::rustc-env=ZMLC_VERSION={version}");
}
