//! What native code needs of a machine. PJRT would load it on the wrong one without complaint.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};
use zmlc_kernel_abi::VERSION;
use zmlc_shape::Escaped;

use crate::{
    PlatformKind, Result, Target,
    pjrt::{Client, Described},
};

/// What a machine offers, or what an executable needs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    /// A platform's name. It is a string, so that a file with a newer platform still opens.
    pub platform: String,
    /// The content hash of the plugin.
    pub plugin: String,
    /// The processor's or the GPU's architecture, or the TPU's model.
    pub device: String,
    /// How many devices.
    pub devices: usize,
    /// The arrangement of a TPU's chips, such as `2x2x1`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topology: Option<String>,
    /// Instruction-set features; empty for accelerators.
    #[serde(default)]
    pub features: BTreeSet<String>,
}

impl Machine {
    pub(crate) fn of(client: &Client) -> Result<Machine> {
        let (plugin, devices) = (client.plugin.id()?, client.devices.len());
        Ok(match client.kind {
            PlatformKind::Cpu => "cpu:native".parse::<Target>()?.machine(plugin, devices),
            kind => Machine::of_accelerator(kind, plugin, &client.described()?),
        })
    }

    /// There must be at least one of `devices`.
    pub(crate) fn of_accelerator(
        kind: PlatformKind,
        plugin: &str,
        devices: &[Described],
    ) -> Machine {
        let device = match (kind, &devices[0].capability) {
            (PlatformKind::Cuda, Some(version)) => {
                format!("sm_{}", version.replace(|c: char| !c.is_ascii_digit(), ""))
            }
            (PlatformKind::Rocm, Some(name)) => name.split(':').next().unwrap_or(name).to_owned(),
            _ => devices[0].model.clone(),
        };
        let extent = |axis: usize| {
            let places = devices.iter().filter_map(|device| device.coordinates.get(axis));
            places.collect::<BTreeSet<_>>().len().max(1)
        };
        Machine {
            platform: kind.name().to_owned(),
            plugin: plugin.to_owned(),
            device,
            devices: devices.len(),
            topology: (kind == PlatformKind::Tpu).then(|| Machine::topology([0, 1, 2].map(extent))),
            features: BTreeSet::new(),
        }
    }

    pub(crate) fn topology([x, y, z]: [usize; 3]) -> String {
        format!("{x}x{y}x{z}")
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
        } else if self.topology != host.topology {
            differ(|machine| {
                format!("the topology {}", machine.topology.as_deref().unwrap_or("of one device"))
            })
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

/// A runtime serves every version of the kernels up to its own.
pub(crate) fn check_kernels(version: u32) -> Result<(), Mismatch> {
    let describe = |version| format!("version {version} of zmlc's kernels");
    match version {
        ..=VERSION => Ok(()),
        _ => Err(Mismatch { needs: describe(version), has: describe(VERSION) }),
    }
}
