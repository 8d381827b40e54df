//! Describing a GPU to XLA, as a text `GpuTargetConfigProto`.

use memchr::memmem;

use super::accelerators::Accelerator;
use crate::{Error, PlatformKind, Result, plugins::Plugin};

/// For each of NVIDIA's cards: its multiprocessors, their clock in MHz, its memory's GB/s, and its L2 cache in KiB.
const FIGURES: [(&str, [u64; 4]); 15] = [
    ("a100", [108, 1410, 2039, 40_960]),
    ("a100-40gb", [108, 1410, 1555, 40_960]),
    ("a100-pcie", [108, 1110, 2039, 40_960]),
    ("a6000", [84, 1800, 768, 6144]),
    ("h100", [132, 1980, 3352, 51_200]),
    ("h100-pcie", [114, 1755, 2039, 51_200]),
    ("h100-mig", [16, 1980, 419, 6400]),
    ("h200", [132, 1980, 4800, 51_200]),
    ("b200", [148, 1965, 7672, 129_536]),
    ("b200-mig", [18, 1965, 917, 15_488]),
    ("gb200", [152, 2062, 7928, 132_352]),
    ("b300", [148, 2032, 7672, 129_536]),
    ("gb300", [152, 2070, 7928, 132_352]),
    ("vr-nvl72", [212, 2424, 19_160, 129_024]),
    ("rtx6000pro", [188, 2600, 1792, 131_072]),
];

/// The plugin's own description, which has more for XLA's cost model, or else zmlc's.
pub(crate) fn describe(plugin: &Plugin, card: &Accelerator) -> Result<String> {
    let path = plugin.path();
    let library = zmlc_weights::internal::file::map(path).map_err(|cause| Error::Io {
        action: "read",
        path: path.into(),
        cause,
    })?;
    embedded(&library, card).or_else(|| own(card)).ok_or_else(|| {
        let (path, model) = (path.display(), card.model);
        Error::Unsupported(format!("the plugin {path} does not describe the {model}"))
    })
}

/// Code loads only where the capability is equal, and from 9.0 on, a real card's has the suffix `a`.
fn extension(card: &Accelerator) -> &'static str {
    if capability(card) >= Some(90) { "ACCELERATED_FEATURES" } else { "NONE" }
}

fn capability(card: &Accelerator) -> Option<u32> {
    card.architecture.strip_prefix("sm_")?.parse().ok()
}

/// No call hands these out.
fn embedded(library: &[u8], card: &Accelerator) -> Option<String> {
    let name = format!("device_description_str: \"{}\"", card.model);
    memmem::find_iter(library, &name).find_map(|at| {
        let start = memchr::memrchr(0, &library[..at])? + 1;
        let text = str::from_utf8(&library[start..at + memchr::memchr(0, &library[at..])?]).ok()?;
        let real = format!("feature_extension: {}", extension(card));
        text.contains("gpu_device_info").then(|| text.replace("feature_extension: NONE", &real))
    })
}

fn own(card: &Accelerator) -> Option<String> {
    let figures =
        FIGURES.iter().find(|it| card.platform == PlatformKind::Cuda && it.0 == card.name);
    let ([cores, megahertz, bandwidth, cache], version) = (figures?.1, capability(card)?);
    // A multiprocessor's KiB of shared memory, of which it keeps one for itself, and its threads.
    let (shared, threads) = match version {
        80 => (164, 2048),
        86 | 120 => (100, 1536),
        107 => (228, 1024),
        _ => (228, 2048),
    };
    let numbers: [(&str, u64); 16] = [
        ("core_count", cores),
        ("fpus_per_core", if version == 80 { 64 } else { 128 }),
        ("device_memory_size", card.memory),
        ("memory_bandwidth", bandwidth * 1_000_000_000),
        ("l2_cache_size", cache << 10),
        ("shared_memory_per_core", shared << 10),
        ("shared_memory_per_block_optin", (shared - 1) << 10),
        ("shared_memory_per_block", 48 << 10),
        ("threads_per_core_limit", threads),
        ("threads_per_block_limit", 1024),
        ("threads_per_warp", 32),
        ("registers_per_core_limit", 1 << 16),
        ("registers_per_block_limit", 1 << 16),
        ("block_dim_limit_x", i32::MAX as u64),
        ("block_dim_limit_y", 65_535),
        ("block_dim_limit_z", 65_535),
    ];
    let numbers = String::from_iter(numbers.map(|(key, value)| format!("{key}: {value} ")));
    let (clock, major, minor) = (megahertz as f64 / 1e3, version / 10, version % 10);
    Some(format!(
        "platform_name: \"CUDA\" device_description_str: \"{}\" runtime_version {{ major: 13 }}
        gpu_device_info {{ {numbers} clock_rate_ghz: {clock}
            cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {} }} }}",
        card.model,
        extension(card)
    ))
}
