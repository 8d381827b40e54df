//! What every target that has kernels needs to choose them: reading a block by its composites, and replacing its nodes.

pub(crate) mod analysis;
pub(crate) mod branches;
mod dependencies;
pub(crate) mod fixed;
pub(crate) mod matrices;
pub(crate) mod operands;
pub(crate) mod rewrite;
