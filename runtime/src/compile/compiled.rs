//! What comes out of XLA.

#![allow(missing_docs)]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{MemoryNeeds, platform::machine::Machine};

/// Native code for an artifact.
pub struct Compiled {
    /// The serialized executable.
    pub code: Vec<u8>,
    pub needs: Machine,
    pub memory: MemoryNeeds,
    pub contents: Contents,
    /// XLA's `DebugOptions` message.
    pub debug_options: Vec<u8>,
}

/// How many of some ops the optimized program holds, by name.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Contents {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub collectives: BTreeMap<String, usize>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub custom_calls: BTreeMap<String, usize>,
    /// XLA's estimate for one call, if an accelerator's plugin gives one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes_accessed: Option<u64>,
    /// The products of a GPU's code that XLA wrote itself, with tiles that it could not time. They are
    /// slow, and wrong in int8. The first releases did not count them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub untimed_products: Option<usize>,
}

impl Contents {
    /// Whether it calls a vendor's convolution, for which a compile with no device names no algorithm.
    pub fn lacks_algorithms(&self) -> bool {
        self.custom_calls.keys().any(|target| target.starts_with("__cudnn$conv"))
    }
}
