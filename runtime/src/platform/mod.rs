//! Platforms, their devices and memory, and the machines that code is compiled for.

pub(crate) mod cpu;
pub(crate) mod device;
pub(crate) mod gpu;
pub(crate) mod machine;
pub(crate) mod memory;
pub(crate) mod select;
pub(crate) mod target;

use std::{fmt, path::PathBuf, sync::Arc};

use self::{gpu::GpuOptions, machine::Machine};
use crate::{
    CompileCache, Device, Error, PlatformKind, Result, Upload,
    pjrt::Client,
    plugins::{self, Plugin},
};

/// How to build a [`Platform`].
///
/// ```
/// use zmlc_runtime::{Platform, PlatformKind, PlatformOptions};
///
/// let options = PlatformOptions::default().kind(PlatformKind::Cpu).cpu_devices(2).threads(2);
/// assert_eq!(Platform::new(&options)?.devices().len(), 2);
/// # Ok::<(), zmlc_runtime::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct PlatformOptions {
    pub(crate) kind: Option<PlatformKind>,
    threads: Option<usize>,
    cpu_devices: Option<usize>,
    memory_limit: Option<u64>,
    gpu: GpuOptions,
    no_cache: bool,
    pub(crate) cache_dir: Option<PathBuf>,
    pub(crate) cache_limit: Option<u64>,
}

impl PlatformOptions {
    /// Uses this platform. The default is `ZMLC_PLATFORM`, else an accelerator that works, else the CPU.
    pub fn kind(mut self, kind: PlatformKind) -> Self {
        self.kind = Some(kind);
        self
    }

    /// The threads of XLA's CPU client and of the kernels. The default is as many as the affinity mask and the
    /// container's CPU quota allow, or `ZMLC_THREADS` within twice that, or 4.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Presents the CPU as this many devices, each with at least one thread. The default is 1.
    pub fn cpu_devices(mut self, count: usize) -> Self {
        self.cpu_devices = Some(count);
        self
    }

    /// Allows each device this many bytes, as [`MemoryStats`](crate::MemoryStats) counts them. The
    /// default is no limit.
    ///
    /// An upload, copy or call that would pass it is an [`Error::MemoryLimit`] and allocates nothing.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// The share of each CUDA or ROCm device's memory that the plugin may take, above 0 and at most
    /// 1. The default is `ZMLC_GPU_MEMORY_FRACTION`, else the plugin's own, 0.75.
    pub fn gpu_memory_fraction(mut self, fraction: f32) -> Self {
        self.gpu.memory_fraction = Some(fraction);
        self
    }

    /// Whether the plugin takes that share all at once, which avoids fragmentation, or as it is
    /// needed, which suits a shared GPU. The default is `ZMLC_GPU_PREALLOCATE`, else true.
    pub fn gpu_preallocate(mut self, enabled: bool) -> Self {
        self.gpu.preallocate = Some(enabled);
        self
    }

    /// Uses only these CUDA or ROCm devices, as the driver numbers them. They become devices 0, 1, ...
    /// in ascending order. The default is `ZMLC_VISIBLE_GPUS`, else all.
    pub fn visible_gpus(mut self, gpus: impl IntoIterator<Item = usize>) -> Self {
        self.gpu.visible = Some(gpus.into_iter().collect());
        self
    }

    /// Whether compiled programs are kept on disk and reused. The default is true.
    pub fn cache(mut self, enabled: bool) -> Self {
        self.no_cache = !enabled;
        self
    }

    /// Keeps the compile cache here, instead of in `cache` under [`plugins::home`].
    pub fn cache_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.cache_dir = Some(dir.into());
        self
    }

    /// The most bytes that the compile cache keeps. The default is `ZMLC_CACHE_LIMIT`, else 2 GiB.
    pub fn cache_limit(mut self, bytes: u64) -> Self {
        self.cache_limit = Some(bytes);
        self
    }

    fn thread_count(&self) -> Result<usize> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        match (self.threads, select::variable("ZMLC_THREADS")) {
            (Some(threads), _) => count("the thread count", &threads.to_string()),
            (None, Some(text)) => {
                // Threads that wait for a core hold up every step of the others.
                let (asked, most) = (count("ZMLC_THREADS", &text)?, (2 * cores()).max(4));
                if asked > most {
                    tracing::warn!(
                        "ZMLC_THREADS is {asked}, but this process has {} cores; using {most} threads",
                        cores()
                    );
                }
                Ok(asked.min(most))
            }
            (None, None) => Ok(cores()),
        }
    }
}

/// XLA aborts when it cannot start a thread, so absurd counts stop here.
fn count(name: &'static str, text: &str) -> Result<usize> {
    const MAX: usize = 1024;
    let invalid = || Error::Setting {
        name,
        value: text.to_owned(),
        expected: format!("a number from 1 to {MAX}"),
    };
    text.trim().parse().ok().filter(|count| (1..=MAX).contains(count)).ok_or_else(invalid)
}

/// A PJRT client: the devices of one kind, and the compiler for them. Clones share it.
#[derive(Clone)]
pub struct Platform {
    pub(crate) client: Arc<Client>,
    pub(crate) cache: Option<CompileCache>,
    threads: usize,
}

impl Platform {
    /// The platform that `ZMLC_PLATFORM` names, else an accelerator that works, else the CPU.
    pub fn auto() -> Result<Platform> {
        Self::new(&PlatformOptions::default())
    }

    /// The CPU, with default options.
    pub fn cpu() -> Result<Platform> {
        Self::new(&PlatformOptions::default().kind(PlatformKind::Cpu))
    }

    /// A platform built from `options`. It never downloads a plugin.
    pub fn new(options: &PlatformOptions) -> Result<Platform> {
        select::select(options)
    }

    pub(crate) fn open(kind: PlatformKind, options: &PlatformOptions) -> Result<Platform> {
        let unavailable = |reason: String| Error::Unavailable { platform: kind, reason };
        let threads = options.thread_count()?;
        let cpu_devices =
            count("the CPU device count", &options.cpu_devices.unwrap_or(1).to_string())?;
        let gpu = options.gpu.resolve()?;
        // A vendor's plugin may hang or reach for the network when its hardware is absent.
        kind.probe_hardware().map_err(|reason| unavailable(reason.into()))?;
        if kind == PlatformKind::Cuda {
            // Without it, the plugin says only that it found no GPU.
            zmlc_ffi::internal::probe_cuda_driver().map_err(unavailable)?;
        }
        let file = plugins::locate(kind)?;
        file.check_runnable()?;
        let plugin = Plugin::load(&file)?;
        let client = Client::new(plugin, kind, cpu_devices, threads, options.memory_limit, &gpu)?;
        let name = client.platform_name()?;
        if name.parse().is_ok_and(|actual: PlatformKind| actual != kind) {
            return Err(unavailable(format!("{} is a plugin for {name}", plugin.path().display())));
        }
        if client.devices.is_empty() {
            return Err(unavailable("its plugin found no device".into()));
        }
        // The plugin skips the numbers that name no device.
        if let (PlatformKind::Cuda | PlatformKind::Rocm, Some(wanted)) = (kind, &gpu.visible)
            && wanted.len() != client.devices.len()
        {
            let found = client.devices.len();
            return Err(unavailable(format!("its plugin found {found} of the GPUs {wanted:?}")));
        }
        if let Err(error) = crate::custom::register_shared(plugin, kind) {
            tracing::debug!("custom ops are unavailable: {error}");
        }
        let cache = match CompileCache::new(options) {
            Err(Error::Plugin(plugins::Error::NoHome)) => None,
            cache => Some(cache?).filter(|_| !options.no_cache),
        };
        Ok(Platform { client, cache, threads })
    }

    /// Which kind of devices it has.
    pub fn kind(&self) -> PlatformKind {
        self.client.kind
    }

    /// The plugin that serves it.
    pub fn plugin(&self) -> &'static Plugin {
        self.client.plugin
    }

    /// The number of threads that CPU programs may use.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The instruction set that zmlc's kernels use, such as `avx2`; `None` where programs cannot call them.
    pub fn kernel_isa(&self) -> Option<&'static str> {
        let callable = self.client.is_registered(zmlc_ffi::internal::KERNEL_TARGET);
        self.client.kernels.as_ref().filter(|_| callable).map(|cpu| cpu.isa().name())
    }

    /// Its devices; there is at least one.
    pub fn devices(&self) -> Vec<Device> {
        (0..self.client.devices.len())
            .map(|index| Device { client: self.client.clone(), index })
            .collect()
    }

    /// The first device, where uploads go and programs run unless told otherwise.
    pub fn default_device(&self) -> Device {
        Device { client: self.client.clone(), index: 0 }
    }

    /// [`Device::upload`] on the default device.
    pub fn upload<T: Upload + ?Sized>(&self, source: &T) -> Result<T::Output> {
        self.default_device().upload(source)
    }

    pub(crate) fn machine(&self) -> Result<Machine> {
        Machine::of(&self.client)
    }
}

impl fmt::Debug for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Platform")
            .field("devices", &self.devices())
            .field("plugin", self.plugin())
            .finish()
    }
}
