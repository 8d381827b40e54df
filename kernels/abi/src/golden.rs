//! The bytes of each version.
