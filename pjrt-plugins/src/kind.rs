use std::{fmt, fs, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Error;

/// A family of devices, served by one plugin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PlatformKind {
    /// The host's processor.
    Cpu,
    /// NVIDIA GPUs.
    Cuda,
    /// AMD GPUs.
    Rocm,
    /// Google TPUs.
    Tpu,
}

impl PlatformKind {
    /// Every platform, in the order that auto-selection tries them.
    pub const ALL: &[PlatformKind] = &[Self::Tpu, Self::Cuda, Self::Rocm, Self::Cpu];

    /// The name used on the command line and in `ZMLC_PLATFORM`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
            Self::Tpu => "tpu",
        }
    }

    /// The environment variable that points at another build of this platform's plugin.
    pub fn plugin_variable(self) -> String {
        format!("ZMLC_{}_PLUGIN", self.name().to_uppercase())
    }

    /// Looks for this platform's hardware without loading anything. The error says what is absent.
    pub fn probe_hardware(self) -> Result<(), &'static str> {
        let exists = |path: &str| Path::new(path).exists();
        match self {
            // /dev/dxg is how WSL exposes a GPU.
            Self::Cuda if !exists("/dev/nvidiactl") && !exists("/dev/dxg") => {
                Err("no NVIDIA driver is visible (/dev/nvidiactl is absent)")
            }
            Self::Rocm if !exists("/dev/kfd") && !exists("/dev/dxg") => {
                Err("no AMD GPU driver is visible (/dev/kfd is absent)")
            }
            Self::Tpu if !tpu_on_pci_bus() => Err("no TPU is visible on the PCI bus"),
            _ => Ok(()),
        }
    }
}

/// Google's vendor id alone proves nothing: every cloud VM has network and disk devices with it.
fn tpu_on_pci_bus() -> bool {
    const GOOGLE: &str = "0x1ae0";
    const TPUS: &[&str] =
        &["0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"];
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let read = |file: &str| fs::read_to_string(device.path().join(file)).unwrap_or_default();
        read("vendor").trim() == GOOGLE && TPUS.contains(&read("device").trim())
    })
}

impl fmt::Display for PlatformKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for PlatformKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.iter().find(|kind| kind.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Error::UnknownPlatform(name.to_owned()))
    }
}
