//! Compiling a Cargo package whose `main` is `export_main`.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use super::compile::Flags;

pub(super) fn compile(source: &Path, flags: &Flags) -> Result<()> {
    let manifest = if source.is_dir() { source.join("Cargo.toml") } else { source.to_owned() };

    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .args(["run", "--manifest-path"])
        .arg(&manifest)
        .args(["--", "--output"])
        .arg(&flags.output);
    cargo.args(flags.targets.iter().flat_map(|target| ["--target", target]));
    for (flag, path) in [("--weights", &flags.weights), ("--fix", &flags.fix)] {
        cargo.args(path.iter().flat_map(|path| [flag.as_ref(), path.as_os_str()]));
    }
    cargo.args(flags.examples.iter().flat_map(|path| ["--calibrate".as_ref(), path.as_os_str()]));
    for (flag, values) in [("dim", &flags.dims), ("pad", &flags.padded), ("batch", &flags.batched)]
    {
        cargo.args(values.iter().map(|value| format!("--{flag}={value}")));
    }
    cargo.args(flags.dtype.map(|dtype| format!("--dtype={dtype}")));
    cargo.args(flags.quantize.map(|blocks| format!("--quantize={blocks}")));
    cargo.args(flags.limit.map(|most| format!("--limit={most}")));
    cargo.args(flags.context.map(|tokens| format!("--context={tokens}")));
    cargo.args(flags.precision.map(|precision| format!("--precision={precision}")));
    cargo.args(flags.no_kernels.then_some("--no-kernels"));
    point_at_llvm(&mut cargo);

    // Artifacts arrive by rename, so a new one is a new file.
    let identity =
        || fs::metadata(&flags.output).ok().filter(fs::Metadata::is_file).map(|file| file.ino());
    let before = identity();
    let status = cargo.stdout(std::io::stderr()).status().context("cannot run cargo")?;
    ensure!(
        status.success(),
        "the package {} failed to build or to export ({status})",
        source.display()
    );
    ensure!(
        identity() != before || flags.output.metadata().is_ok_and(|output| !output.is_file()),
        "the package {} wrote no artifact\n  help: its `main` must call `zmlc::export_main`",
        source.display()
    );
    Ok(())
}

/// The package builds melior, which must be told where LLVM is.
fn point_at_llvm(cargo: &mut Command) {
    let Ok(found) = Command::new("llvm-config-22").arg("--prefix").output() else { return };
    let prefix = String::from_utf8_lossy(&found.stdout).trim().to_owned();
    for (name, suffix) in
        [("MLIR_SYS_220_PREFIX", ""), ("TABLEGEN_220_PREFIX", ""), ("LIBCLANG_PATH", "/lib")]
    {
        if found.status.success() && std::env::var_os(name).is_none() {
            cargo.env(name, format!("{prefix}{suffix}"));
        }
    }
}
