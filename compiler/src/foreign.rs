//! Importing StableHLO that something else wrote.

use zmlc_runtime::{Bytes, Platform, Signature, internal};

use crate::{Error, Result};

pub(crate) fn is_bytecode(code: &[u8]) -> bool {
    code.starts_with(b"ML\xefR")
}

pub(crate) fn import(code: Bytes, platform: &Platform) -> Result<(Bytes, Signature)> {
    let signature = internal::learn_signature(platform, &code).map_err(Error::from)?;
    Ok((code, signature))
}
