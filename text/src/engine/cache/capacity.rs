//! How much memory a cache may take, which is decided when a model is loaded.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use zmlc_runtime::{LoadedArtifact, PlatformKind};

/// The bytes that a model's caches may have.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Budget {
    pub bytes: u64,
    /// Whether the caller chose them.
    pub is_given: bool,
    /// Whether an array takes memory only where it is written, as on the CPU.
    pub is_lazy: bool,
    /// What the platform's memory limit leaves. Arrays count against that in full.
    allowed: u64,
}

impl Budget {
    pub fn new(model: &LoadedArtifact, given: Option<u64>) -> Budget {
        let (artifact, device) = (model.artifact(), model.device());
        let (weights, devices) = (artifact.size(), artifact.device_count() as u64);
        // The rest is for a call's temporaries.
        let left = |limit: u64, in_use: u64| {
            (limit.saturating_sub(in_use.max(weights / devices)) / 5 * 4).saturating_mul(devices)
        };
        let is_lazy = device.platform_kind() == PlatformKind::Cpu;
        let free = || match device.allocator_stats().filter(|_| !is_lazy) {
            Some(stats) => stats.limit.map_or(0, |limit| left(limit, stats.in_use)),
            None if is_lazy => {
                // Weights that are mapped count as free, and those that were read do not.
                let free = free_host_memory();
                (free.saturating_sub(weights) / 2).max(free / 4)
            }
            None => 0,
        };
        let stats = device.memory_stats();
        let allowed = stats.limit.map_or(u64::MAX, |limit| left(limit, stats.in_use));
        Budget { bytes: given.unwrap_or_else(free), is_given: given.is_some(), is_lazy, allowed }
    }

    /// Whether arrays of this size can be made.
    pub fn admits(&self, bytes: u64) -> bool {
        let has_addresses = || {
            let len = usize::try_from(bytes).unwrap_or(usize::MAX).saturating_add(1 << 30);
            memmap2::MmapOptions::new().len(len).no_reserve_swap().map_anon().is_ok()
        };
        bytes <= self.allowed && if self.is_lazy { has_addresses() } else { bytes <= self.bytes }
    }

    /// So many eighths of it.
    pub fn eighths(self, count: u64) -> Budget {
        Budget { bytes: self.bytes / 8 * count, allowed: self.allowed / 8 * count, ..self }
    }
}

/// What the system can give without swapping, within the limit of this process's control group.
fn free_host_memory() -> u64 {
    let Ok(mut system) = System::new() else { return u64::MAX };
    system.refresh_memory();
    let group = sysinfo::get_current_pid().ok().and_then(|own| {
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
        system.process(own)?.cgroup_limits()
    });
    // The group's own figure for what is free leaves out its cached files.
    let within = group.map_or(u64::MAX, |it| it.total_memory.saturating_sub(it.rss));
    Some(system.available_memory()).filter(|&it| it > 0).unwrap_or(u64::MAX).min(within)
}
