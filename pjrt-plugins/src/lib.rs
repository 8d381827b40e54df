//! Pins, installs, finds, identifies and loads PJRT plugins.
//!
//! Nothing here uses the network except `install`, which needs the `install` feature.

mod error;
mod home;
mod identity;
#[cfg(feature = "install")]
mod install;
mod kind;
#[allow(unsafe_code)]
mod load;
mod locate;
mod pins;

pub use error::Error;
pub use home::home;
#[cfg(feature = "install")]
pub use install::{Installer, Progress};
pub use kind::PlatformKind;
pub use load::Plugin;
pub use locate::{Origin, PluginFile, locate};
pub use pins::Pin;
