//! Compiles the calls of llama.cpp's own speculation, which is in C++, against the headers in its crate.

use std::{env, error::Error, path::Path, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/speculation.cpp");
    let arguments = ["metadata", "--format-version=1", "--filter-platform", &env::var("TARGET")?];
    let described = Command::new(env::var("CARGO")?).args(arguments).output()?;
    let described: serde_json::Value = serde_json::from_slice(&described.stdout)?;
    let mut packages = described["packages"].as_array().into_iter().flatten();
    let manifest = packages
        .find(|it| it["name"] == "llama-cpp-sys-2")
        .and_then(|it| it["manifest_path"].as_str());
    let source =
        Path::new(manifest.ok_or("llama-cpp-sys-2 is missing")?).with_file_name("llama.cpp");
    let folders = ["common", "include", "ggml/include", "vendor"].map(|it| source.join(it));
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .warnings(false)
        .includes(folders)
        .file("src/speculation.cpp")
        .compile("speculation");
    Ok(())
}
