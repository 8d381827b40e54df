pub(crate) mod accelerators;
pub(crate) mod cards;

use std::{collections::BTreeSet, fmt, str::FromStr};

use self::accelerators::{ACCELERATORS, Accelerator};
use crate::{
    Error, PlatformKind, Result,
    platform::{cpu, machine::Machine},
};

/// What an artifact is compiled for, parsed from the spelling that `--target` takes.
///
/// | Name | Native code for |
/// |---|---|
/// | `cpu` | x86-64-v3 if this machine has it, else x86-64-v2; on other architectures, this machine |
/// | `cpu:x86-64-v2`, `cpu:x86-64-v3` | that level: SSE4.2, or AVX2 with FMA |
/// | `cpu:native` | everything that this machine's processor has |
/// | `cuda:h100`, `rocm:gfx942`, ... | that GPU, and others of its architecture |
/// | `tpu:v5e:2x2`, ... | that TPU, in that arrangement of chips |
/// | `portable` | nothing: the program is compiled where it is loaded |
///
/// [`Target::all`] lists them. An accelerator's needs its plugin, and no device.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Target {
    name: String,
    kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Cpu,
    X86Level(u8),
    Native,
    Portable,
    /// With a TPU's topology, or else an empty string.
    Accelerator(&'static Accelerator, &'static str),
}

const HOSTS: [(&str, Kind); 5] = [
    ("cpu", Kind::Cpu),
    ("cpu:x86-64-v2", Kind::X86Level(2)),
    ("cpu:x86-64-v3", Kind::X86Level(3)),
    ("cpu:native", Kind::Native),
    ("portable", Kind::Portable),
];

impl Target {
    /// Every target.
    pub fn all() -> impl Iterator<Item = Target> {
        let accelerators = ACCELERATORS.iter().flat_map(|it| {
            let topologies = if it.topologies.is_empty() { &[""] } else { it.topologies };
            topologies.iter().map(move |topology| {
                let name = format!("{}:{}:{topology}", it.platform, it.name);
                let name = name.trim_end_matches(':').to_owned();
                Target { name, kind: Kind::Accelerator(it, topology) }
            })
        });
        HOSTS.into_iter().map(|(name, kind)| Target { name: name.into(), kind }).chain(accelerators)
    }

    /// The platform that runs its native code; `None` for `portable`.
    pub fn platform(&self) -> Option<PlatformKind> {
        match self.kind {
            Kind::Portable => None,
            Kind::Accelerator(accelerator, _) => Some(accelerator.platform),
            _ => Some(PlatformKind::Cpu),
        }
    }

    /// A few words on the hardware.
    pub fn description(&self) -> String {
        match (self.kind, self.chips()) {
            (Kind::Cpu, _) => "x86-64-v3 if this machine has it, else x86-64-v2".into(),
            (Kind::X86Level(2), _) => "x86-64 with SSE4.2".into(),
            (Kind::X86Level(_), _) => "x86-64 with AVX2 and FMA".into(),
            (Kind::Native, _) => "this machine's processor".into(),
            (Kind::Portable, _) => "no native code".into(),
            (Kind::Accelerator(it, _), Some(chips)) => format!("{chips} x {}", it.model),
            (Kind::Accelerator(it, _), None) => format!("{} ({})", it.model, it.architecture),
        }
    }

    /// The bytes of memory on each device, for an accelerator.
    pub fn device_memory(&self) -> Option<u64> {
        self.accelerator().map(|(accelerator, _)| accelerator.memory)
    }

    /// The one for a platform's first device: that model, or else the listed one with the most memory that it has too.
    pub fn nearest(platform: &crate::Platform) -> Target {
        if platform.kind() == PlatformKind::Cpu {
            return Target::default();
        }
        let device = platform.default_device();
        let memory = device.allocator_stats().and_then(|it| it.limit);
        let likeness = |target: &Target| {
            let fitting = target.device_memory().filter(|&it| memory.is_some_and(|own| it <= own));
            (target.accelerator().is_some_and(|it| it.0.model == device.model()), fitting)
        };
        let own = Vec::from_iter(Target::all().filter(|it| it.platform() == Some(platform.kind())));
        own.into_iter().rev().max_by_key(likeness).unwrap_or_default()
    }

    pub(crate) fn accelerator(&self) -> Option<(&'static Accelerator, &'static str)> {
        if let Kind::Accelerator(it, topology) = self.kind { Some((it, topology)) } else { None }
    }

    /// A TPU's chips along each of three dimensions.
    fn extent(&self) -> Option<[usize; 3]> {
        let (_, topology) = self.accelerator().filter(|(_, topology)| !topology.is_empty())?;
        let mut sizes = topology.split('x').filter_map(|size| size.parse().ok());
        Some([(); 3].map(|()| sizes.next().unwrap_or(1)))
    }

    pub(crate) fn chips(&self) -> Option<usize> {
        self.extent().map(|sizes| sizes.iter().product())
    }

    /// The x86-64 level that the code is limited to, if it is limited.
    pub(crate) fn level(&self) -> Option<u8> {
        match self.kind {
            Kind::X86Level(level) => Some(level),
            Kind::Cpu => [3, 2].into_iter().find(|&level| cpu::host_has_level(level)),
            _ => None,
        }
    }

    /// The least machine of this target that has the plugin with this hash, and `devices` if it can.
    pub(crate) fn machine(&self, plugin: &str, devices: usize) -> Machine {
        let (device, features) = match (self.accelerator(), self.level()) {
            (Some((accelerator, _)), _) => (accelerator.architecture, BTreeSet::new()),
            (None, Some(level)) => ("x86_64", cpu::level_features(level)),
            (None, None) => (std::env::consts::ARCH, cpu::host_features()),
        };
        Machine {
            platform: self.platform().map_or("", PlatformKind::name).to_owned(),
            plugin: plugin.to_owned(),
            device: device.to_owned(),
            devices: devices.min(self.chips().unwrap_or(devices)),
            topology: self.extent().map(Machine::topology),
            features,
        }
    }

    /// The names to offer in place of an unknown one: those of its platform, or else all.
    pub(crate) fn alternatives(unknown: &str) -> String {
        let platform = unknown.split(':').next().and_then(|first| first.parse().ok());
        let fits = |target: &Target| platform.is_none() || target.platform() == platform;
        Target::all().filter(fits).map(|target| target.name).collect::<Vec<_>>().join(", ")
    }
}

/// `cpu`.
impl Default for Target {
    fn default() -> Target {
        Target { name: "cpu".into(), kind: Kind::Cpu }
    }
}

/// Case is ignored. A TPU without a topology is its usual host of four chips.
impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Target> {
        let is_named = |target: &Target| {
            let short = target.chips().and(target.name.rsplit_once(':')).map(|(short, _)| short);
            [Some(&*target.name), short]
                .into_iter()
                .flatten()
                .any(|known| known.eq_ignore_ascii_case(name))
        };
        Target::all().find(is_named).ok_or_else(|| Error::UnknownTarget(name.to_owned()))
    }
}

impl AsRef<str> for Target {
    fn as_ref(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}
