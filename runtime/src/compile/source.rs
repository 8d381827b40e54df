//! What goes into XLA.

use std::sync::Arc;

use zmlc_kernel_abi::Plan;

use crate::{Bytes, CompileOptions, Signature};

/// A StableHLO module, and what the runtime must know about it.
#[derive(Debug, Clone)]
pub struct Source {
    /// Text or bytecode.
    pub code: Bytes,
    /// Stands for `code` in cache keys: the same module without its debug locations, where that is known.
    pub essence: Bytes,
    /// Must describe the module's `main` exactly, but for what `plan` replaces.
    pub signature: Signature,
    /// XLA's options.
    pub options: CompileOptions,
    /// The least version of the kernels that serves its calls and those of its plan; 0 if it has none.
    pub kernels: u32,
    /// What `main` takes in the place of the signature's parameters.
    pub plan: Option<Arc<Plan>>,
}

impl Source {
    /// The least version of the kernels that a runtime must have, which a plan raises by being there.
    pub fn version(&self) -> u32 {
        self.plan.as_ref().map_or(self.kernels, |_| self.kernels.max(Plan::VERSION))
    }
}
