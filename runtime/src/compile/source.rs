//! What goes into XLA.

use crate::{Bytes, CompileOptions, Signature};

/// A StableHLO module, and what the runtime must know about it.
#[derive(Debug, Clone)]
pub struct Source {
    /// Text or bytecode.
    pub code: Bytes,
    /// Stands for `code` in cache keys: the same module without its debug locations, where that is known.
    pub essence: Bytes,
    /// Must describe the module's `main` exactly.
    pub signature: Signature,
    /// XLA's options.
    pub options: CompileOptions,
}
