//! What native code needs of a machine. PJRT would load it on the wrong one without complaint.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};
use zmlc_shape::Escaped;

use crate::{PlatformKind, Result, Target, cpu, pjrt::Client};

/// What a machine offers, or what an executable needs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    /// A platform's name. It is a string, so that a file with a newer platform still opens.
    pub platform: String,
    /// The content hash of the plugin.
    pub plugin: String,
    /// The processor's architecture, or the accelerator's model.
    pub device: String,
    /// How many devices.
    pub devices: usize,
    /// Instruction-set features; empty for accelerators.
    #[serde(default)]
    pub features: BTreeSet<String>,
}

impl Machine {
    pub(crate) fn of(client: &Client) -> Result<Machine> {
        let (device, features) = match client.kind {
            PlatformKind::Cpu => (std::env::consts::ARCH.to_owned(), cpu::host_features()),
            _ => (client.devices[0].model.clone(), BTreeSet::new()),
        };
        let (platform, plugin) = (client.kind.name().to_owned(), client.plugin.id()?.to_owned());
        Ok(Machine { platform, plugin, device, devices: client.devices.len(), features })
    }

    /// The least machine of `target`, with the same plugin as `self`.
    pub(crate) fn reduced_to(self, target: &Target) -> Machine {
        let device = if target.level().is_some() { "x86_64".to_owned() } else { self.device };
        Machine { device, devices: 1, features: target.cpu_features(), ..self }
    }

    /// Checks `self`, as needs, against `host`, from the coarsest difference to the finest.
    pub(crate) fn check(&self, host: &Machine) -> Result<(), Mismatch> {
        let differ = |describe: fn(&Machine) -> String| {
            Err(Mismatch { needs: describe(self), has: describe(host) })
        };
        let missing: Vec<&str> =
            self.features.difference(&host.features).map(String::as_str).collect();
        if self.platform != host.platform {
            differ(|machine| format!("the {} platform", machine.platform))
        } else if self.device != host.device {
            differ(|machine| machine.device.clone())
        } else if self.devices > host.devices {
            differ(|machine| format!("{} {} device(s)", machine.devices, machine.platform))
        } else if self.plugin != host.plugin {
            differ(|machine| format!("{} plugin build {}", machine.platform, machine.plugin))
        } else if !missing.is_empty() {
            let describe = |word| format!("{} {word} {}", self.device, missing.join(", "));
            Err(Mismatch { needs: describe("with"), has: describe("without") })
        } else {
            Ok(())
        }
    }
}

/// Both sides of the reason why native code cannot run on a machine.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// What the code needs.
    pub needs: String,
    /// What the machine has instead.
    pub has: String,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  it needs:  {}\n  this host: {}", Escaped(&self.needs), Escaped(&self.has))
    }
}
