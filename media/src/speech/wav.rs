//! The header of a WAV file that was written before its length was known.

/// A program that writes to a pipe cannot go back, so it states a length of zero or a huge one.
fn is_placeholder(length: u32) -> bool {
    length == 0 || length >= 0x7fff_0000
}

/// The name and the length of the chunk that `bytes` start with.
fn chunk(bytes: &[u8]) -> Option<(&[u8; 4], u32)> {
    let (name, rest) = bytes.split_first_chunk()?;
    Some((name, u32::from_le_bytes(*rest.first_chunk()?)))
}

/// What follows the content of a chunk, which is padded to an even length.
fn after(content: &[u8], length: u32) -> Option<&[u8]> {
    Some(content.get(length as usize..)?.get(length as usize % 2..).unwrap_or_default())
}

/// Whether `bytes` are whole chunks, and so no samples.
fn are_chunks(mut bytes: &[u8]) -> bool {
    while let Some((name, length)) = chunk(bytes) {
        match after(&bytes[8..], length) {
            Some(rest) if name.iter().all(|it| (b' '..=b'~').contains(it)) => bytes = rest,
            _ => return false,
        }
    }
    bytes.is_empty()
}

/// The bytes before the samples with true lengths in them, if this is a WAV file that lacks those. It is under 4 GiB.
pub(super) fn finished_header(file: &[u8]) -> Option<Vec<u8>> {
    let (_, total) = chunk(file).filter(|it| it.0 == b"RIFF")?;
    let mut rest = file[8..].strip_prefix(b"WAVE")?;
    let stated = loop {
        match chunk(rest)? {
            (b"data", length) => break length,
            (_, length) => rest = after(&rest[8..], length)?,
        }
    };
    let (header, samples) = file.split_at(file.len() - rest.len() + 8);
    let is_open = is_placeholder(stated) && !after(samples, stated).is_some_and(are_chunks);
    if !is_open && (total != 0 || stated as usize > samples.len()) {
        return None;
    }
    let (mut header, length) =
        (header.to_vec(), if is_open { samples.len() as u32 } else { stated });
    header[4..8].copy_from_slice(&(file.len() as u32 - 8).to_le_bytes());
    *header.last_chunk_mut()? = length.to_le_bytes();
    Some(header)
}
