//! Prints `zmlc.h`. Run it in the repository's root.

use anyhow::{Error, Result};
use cbindgen::{Builder, Config};

fn main() -> Result<()> {
    let config = Config::from_file("bindings/c/cbindgen.toml").map_err(Error::msg)?;
    let header = Builder::new().with_config(config).with_src("bindings/c/src/lib.rs").generate()?;
    header.write(std::io::stdout());
    Ok(())
}
