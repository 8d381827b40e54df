//! Having the CPU plugin parse StableHLO without compiling it.
//!
//! PJRT has no such call. But XLA can write a module to a folder before its first pass, and that
//! pass can be made to refuse it.

use std::{fs, path::Path};

use super::options::encode_for_parsing;
use crate::{Bytes, Error, Platform, PlatformKind, Result, pjrt::RawExecutable};

const DUMP: &str = "before_optimizations.hlo.pb";

/// The module as a serialized `HloProto`, with its calls and loops intact.
pub fn parse(platform: &Platform, code: &[u8]) -> Result<Bytes> {
    if platform.kind() != PlatformKind::Cpu {
        let kind = platform.kind().name();
        return Err(Error::Unsupported(format!("it was imported on {kind}, not on the CPU")));
    }
    let failed = |action, path: &Path, cause| Error::Io { action, path: path.to_owned(), cause };
    // Each call has a folder of its own, so calls may overlap.
    let folder = tempfile::Builder::new().prefix("zmlc-").tempdir();
    let folder = folder.map_err(|cause| failed("write in", &std::env::temp_dir(), cause))?;
    let Some(path) = folder.path().to_str() else {
        return Err(Error::Unsupported("the temporary folder's path is not UTF-8".into()));
    };
    let outcome = RawExecutable::compile(&platform.client, code, &encode_for_parsing(path));
    let files = fs::read_dir(path).map_err(|cause| failed("read", folder.path(), cause))?;
    match files.flatten().find(|file| file.file_name().to_string_lossy().ends_with(DUMP)) {
        Some(file) => {
            Ok(fs::read(file.path()).map_err(|cause| failed("read", &file.path(), cause))?.into())
        }
        None => outcome.and(Err(Error::Unsupported("the plugin did not write it as HLO".into()))),
    }
}
