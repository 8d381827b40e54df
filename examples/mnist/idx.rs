//! Reads IDX files of bytes, gzipped or not.

use std::{io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};

/// The bytes of a file whose items each have the sizes `item`.
pub fn read(path: &Path, what: &str, item: &[usize]) -> Result<Vec<u8>> {
    parse(path, item).with_context(|| format!("cannot read {what} from {}", path.display()))
}

fn parse(path: &Path, item: &[usize]) -> Result<Vec<u8>> {
    let mut bytes = std::fs::read(path)?;
    if bytes.starts_with(b"\x1f\x8b") {
        let packed = std::mem::take(&mut bytes);
        flate2::read::MultiGzDecoder::new(&packed[..])
            .read_to_end(&mut bytes)
            .context("its gzip stream is damaged")?;
    }
    let [0, 0, 0x08, rank, rest @ ..] = &bytes[..] else { bail!("it is not an IDX file of bytes") };
    let (header, data) =
        rest.split_at_checked(4 * usize::from(*rank)).context("its header is truncated")?;
    let sizes: Vec<usize> =
        header.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    ensure!(
        sizes.get(1..) == Some(item),
        "it has the shape {sizes:?}, but each item must have the shape {item:?}"
    );
    let expected: usize = sizes.iter().product();
    ensure!(
        data.len() == expected,
        "its header promises {expected} bytes, but {} follow",
        data.len()
    );
    ensure!(expected > 0, "it is empty");
    Ok(data.to_vec())
}
