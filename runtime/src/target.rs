use std::{collections::BTreeSet, fmt, str::FromStr};

use crate::{Error, PlatformKind, Result, cpu};

/// What an artifact is compiled for, parsed from the spelling that `--target` takes.
///
/// | Name | Native code for |
/// |---|---|
/// | `cpu` | x86-64-v3 if this machine has it, else x86-64-v2; on other architectures, this machine |
/// | `cpu:x86-64-v2`, `cpu:x86-64-v3` | that level: SSE4.2, or AVX2 with FMA |
/// | `cpu:native` | everything that this machine's processor has |
/// | `portable` | nothing: the program is compiled where it is loaded |
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Target(Kind);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Cpu,
    X86Level(u8),
    Native,
    Portable,
}

const TARGETS: [(&str, Kind); 5] = [
    ("cpu", Kind::Cpu),
    ("cpu:x86-64-v2", Kind::X86Level(2)),
    ("cpu:x86-64-v3", Kind::X86Level(3)),
    ("cpu:native", Kind::Native),
    ("portable", Kind::Portable),
];

impl Target {
    pub(crate) const NAMES: [&str; 5] =
        [TARGETS[0].0, TARGETS[1].0, TARGETS[2].0, TARGETS[3].0, TARGETS[4].0];

    /// The platform that runs its native code; `None` for `portable`.
    pub fn platform(&self) -> Option<PlatformKind> {
        (self.0 != Kind::Portable).then_some(PlatformKind::Cpu)
    }

    /// The x86-64 level that the code is limited to, if it is limited.
    pub(crate) fn level(&self) -> Option<u8> {
        match self.0 {
            Kind::X86Level(level) => Some(level),
            Kind::Cpu => [3, 2].into_iter().find(|&level| cpu::host_has_level(level)),
            Kind::Native | Kind::Portable => None,
        }
    }

    /// The processor features that every machine of this target has.
    pub(crate) fn cpu_features(&self) -> BTreeSet<String> {
        self.level().map_or_else(cpu::host_features, cpu::level_features)
    }
}

/// `cpu`.
impl Default for Target {
    fn default() -> Target {
        Target(Kind::Cpu)
    }
}

impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Target> {
        let found = TARGETS.iter().find(|(known, _)| *known == name);
        found.map(|&(_, kind)| Target(kind)).ok_or_else(|| Error::UnknownTarget(name.to_owned()))
    }
}

impl AsRef<str> for Target {
    fn as_ref(&self) -> &str {
        TARGETS.iter().find(|(_, kind)| *kind == self.0).map_or("", |(name, _)| name)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_ref())
    }
}
