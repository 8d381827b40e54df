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
}
