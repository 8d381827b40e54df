//! The accelerators that the pinned plugins can compile for without a device.

use crate::PlatformKind::{self, Cuda, Rocm, Tpu};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Accelerator {
    pub platform: PlatformKind,
    /// What follows the platform in a target's name.
    pub name: &'static str,
    /// What the plugin calls it.
    pub model: &'static str,
    /// What native code depends on: cards with the same one run each other's.
    pub architecture: &'static str,
    /// The bytes on one device.
    pub memory: u64,
    /// For a TPU, the usual arrangements of chips on one host. The first is the default.
    pub topologies: &'static [&'static str],
}

const fn gpu(
    platform: PlatformKind,
    name: &'static str,
    model: &'static str,
    architecture: &'static str,
    memory: u64,
) -> Accelerator {
    Accelerator { platform, name, model, architecture, memory, topologies: &[] }
}

const fn tpu(
    name: &'static str,
    model: &'static str,
    gibibytes: u64,
    topologies: &'static [&'static str],
) -> Accelerator {
    Accelerator { topologies, ..gpu(Tpu, name, model, model, gibibytes << 30) }
}

/// The plugin also describes the P100 and the V100, which CUDA 13 no longer compiles for.
pub(crate) const ACCELERATORS: &[Accelerator] = &[
    gpu(Cuda, "a100", "NVIDIA A100-SXM4-80GB", "sm_80", 85_100_068_864),
    gpu(Cuda, "a100-40gb", "NVIDIA A100-SXM4-40GB", "sm_80", 42_298_834_944),
    gpu(Cuda, "a100-pcie", "NVIDIA A100 80GB PCIe", "sm_80", 79_050_250_240),
    gpu(Cuda, "a6000", "NVIDIA RTX A6000", "sm_86", 51_041_271_808),
    gpu(Cuda, "h100", "NVIDIA H100 80GB HBM3", "sm_90", 84_942_979_072),
    gpu(Cuda, "h100-pcie", "NVIDIA H100 PCIe", "sm_90", 84_942_979_072),
    gpu(Cuda, "h100-mig", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "sm_90", 10_468_982_784),
    gpu(Cuda, "h200", "NVIDIA H200 141GB HBM3e", "sm_90", 151_397_597_184),
    gpu(Cuda, "b200", "NVIDIA B200", "sm_100", 191_502_876_672),
    gpu(Cuda, "b200-mig", "NVIDIA B200 MIG 1g.23gb", "sm_100", 22_011_707_392),
    gpu(Cuda, "gb200", "NVIDIA GB200", "sm_100", 197_897_617_408),
    gpu(Cuda, "b300", "NVIDIA B300", "sm_103", 287_416_123_392),
    gpu(Cuda, "gb300", "NVIDIA GB300", "sm_103", 297_020_948_480),
    gpu(Cuda, "vr-nvl72", "NVIDIA VR NVL72", "sm_107", 299_103_551_488),
    gpu(Cuda, "rtx6000pro", "NVIDIA RTX PRO 6000 Blackwell", "sm_120", 103_079_215_104),
    gpu(Rocm, "gfx90a", "MI250", "gfx90a", 67_628_957_696),
    gpu(Rocm, "gfx942", "MI300X", "gfx942", 206_158_430_208),
    gpu(Rocm, "gfx950", "MI350X", "gfx950", 270_566_162_432),
    tpu("v4", "TPU v4", 32, &["2x2x1"]),
    tpu("v5e", "TPU v5 lite", 16, &["2x2", "1x1", "2x4"]),
    tpu("v5p", "TPU v5", 95, &["2x2x1"]),
    tpu("v6e", "TPU v6 lite", 32, &["2x2", "1x1", "2x4"]),
];
