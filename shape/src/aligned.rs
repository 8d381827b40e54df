use std::ops::{Deref, DerefMut, Range};

use crate::{Bytes, Error};

/// The alignment, in bytes, at which XLA's CPU client uses host memory without copying it.
pub const ALIGNMENT: usize = 64;

/// Writable bytes that start at a multiple of [`ALIGNMENT`].
#[derive(Debug)]
pub struct AlignedBytes {
    storage: Vec<u8>,
    range: Range<usize>,
}

impl AlignedBytes {
    /// Allocates `len` zero bytes. Running out of memory is an error, not an abort.
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        // Over-allocating bytes gets lazily zeroed pages; an aligned layout would be cleared eagerly.
        let storage: Vec<u8> = bytemuck::try_zeroed_vec(len.saturating_add(ALIGNMENT - 1))
            .map_err(|()| Error::OutOfMemory { bytes: len })?;
        let start = storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self { storage, range: start..start + len })
    }

    /// Copies `bytes` into aligned memory.
    pub fn copy_of(bytes: &[u8]) -> Result<Self, Error> {
        let mut copy = Self::zeroed(bytes.len())?;
        copy.copy_from_slice(bytes);
        Ok(copy)
    }
}

impl Deref for AlignedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.range.clone()]
    }
}

impl DerefMut for AlignedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.range.clone()]
    }
}

impl From<AlignedBytes> for Bytes {
    fn from(aligned: AlignedBytes) -> Bytes {
        Bytes::from(aligned.storage).slice(aligned.range)
    }
}
