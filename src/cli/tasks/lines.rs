//! Reading text as people save it: UTF-8, or UTF-16 with a byte-order mark, and with any line ends.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The most bytes in one text.
const LONGEST: u64 = 64 << 20;

fn decoded(from: impl Read) -> impl BufRead {
    BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(from))
}

fn checked(bytes: Vec<u8>) -> Result<String> {
    ensure!(bytes.len() as u64 <= LONGEST, "it has more than {LONGEST} bytes");
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| anyhow!("it is not UTF-8 text\n  help: save it as UTF-8"))
}

/// All of it, as it is.
pub(super) fn whole(from: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    decoded(from).take(LONGEST + 1).read_to_end(&mut bytes)?;
    checked(bytes)
}

/// Each line, as soon as it has come. `origin` is for messages.
pub(super) fn lines(from: impl Read, origin: String) -> impl Iterator<Item = Result<String>> {
    let (mut reader, mut number) = (decoded(from), 0);
    let runs = std::iter::from_fn(move || {
        let mut bytes = Vec::new();
        let read = reader.by_ref().take(LONGEST + 1).read_until(b'\n', &mut bytes);
        let text = read.map_err(Into::into).and_then(|_| checked(bytes));
        let lines: Vec<Result<String>> =
            match text.with_context(|| format!("cannot read line {} of {origin}", number + 1)) {
                Ok(text) if text.is_empty() => return None,
                Ok(text) => {
                    let text = text.strip_suffix('\n').unwrap_or(&text);
                    text.strip_suffix('\r')
                        .unwrap_or(text)
                        .split('\r')
                        .map(|line| Ok(line.into()))
                        .collect()
                }
                Err(error) => vec![Err(error)],
            };
        number += lines.len();
        Some(lines)
    });
    runs.flatten()
}
