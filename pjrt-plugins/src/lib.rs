//! Pins, installs, finds, identifies and loads PJRT plugins.
//!
//! Nothing here uses the network except `install`, which needs the `install` feature.

mod elf;
#[allow(unsafe_code)]
mod environment;
mod error;
#[allow(unsafe_code)]
mod fork;
mod home;
mod identity;
#[cfg(feature = "install")]
mod install;
mod kind;
#[allow(unsafe_code)]
mod load;
mod locate;
#[allow(unsafe_code)]
mod missing;
mod pins;
#[allow(unsafe_code)]
mod signals;
#[allow(unsafe_code)]
mod toolkit;
mod tpu;
mod wheels;

pub use error::Error;
pub use home::home;
#[cfg(feature = "install")]
pub use install::{Installer, Progress};
pub use kind::PlatformKind;
pub use load::Plugin;
pub use locate::{Origin, PluginFile, locate};
pub use pins::Pin;
pub use wheels::Wheel;

/// What the runtime and the command line need from this crate. Not public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        environment::with_variable,
        fork::{PerProcess, count as fork_count},
        identity::record_identity,
        load::{api, is_inherited},
        locate::{bundled_files, search_packages},
    };
}
