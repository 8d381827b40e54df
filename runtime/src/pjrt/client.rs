use std::sync::Arc;

use zmlc_pjrt_plugins::{Plugin, internal::with_variable};
use zmlc_pjrt_sys::pjrt as sys;

use zmlc_kernels::{HAS_PORTABLE, Isa};

use super::{Handle, borrowed, check_not_forked, string};
use crate::{
    AllocatorStats, PlatformKind, Result, kernels,
    platform::{gpu::GpuOptions, memory::Ledger},
};

const THREADS: &str = "PJRT_NPROC";

pub(crate) struct Client {
    pub plugin: &'static Plugin,
    pub kind: PlatformKind,
    pub devices: Vec<RawDevice>,
    /// Only the CPU has them.
    pub kernels: Option<Arc<zmlc_kernels::Cpu>>,
    workspaces: std::sync::Mutex<std::sync::Weak<kernels::Workspaces>>,
    pub(super) handle: Handle<sys::PJRT_Client>,
}

/// Owned by its client.
pub(crate) struct RawDevice {
    /// The model of the device, such as `NVIDIA H100`.
    pub model: String,
    pub ledger: Arc<Ledger>,
    pub(super) handle: Handle<sys::PJRT_Device>,
}

impl Client {
    /// Its executables share them, and they are freed with the last.
    pub fn workspaces(&self) -> Arc<kernels::Workspaces> {
        let mut known = self.workspaces.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let shared = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&shared);
        shared
    }

    pub fn new(
        plugin: &'static Plugin,
        kind: PlatformKind,
        cpu_devices: usize,
        threads: usize,
        memory_limit: Option<u64>,
        gpu: &GpuOptions,
    ) -> Result<Arc<Client>> {
        check_not_forked(plugin)?;
        let kernels = (kind == PlatformKind::Cpu).then(|| kernels::cpu(threads)).transpose()?;
        let kernels = kernels.filter(|it| HAS_PORTABLE || it.isa() != Isa::Portable);
        let handle = match kind {
            PlatformKind::Cpu => {
                let options = [("cpu_device_count", Setting::Integer(cpu_devices as i64))];
                // XLA has no option for the size of its thread pool. Other threads can see the variable, so it is set only if it must be.
                match std::env::var_os(THREADS).is_none() && Some(threads) == allowed_cores() {
                    true => create(plugin, &options)?,
                    false => {
                        with_variable(THREADS, &threads.to_string(), || create(plugin, &options))?
                    }
                }
            }
            PlatformKind::Cuda | PlatformKind::Rocm => {
                gpu.claim(kind, || create(plugin, &gpu_settings(gpu)))?
            }
            _ => create(plugin, &[])?,
        };
        let mut client = Client {
            plugin,
            kind,
            devices: Vec::new(),
            kernels,
            workspaces: Default::default(),
            handle,
        };
        client.devices = client.list_devices(memory_limit)?;
        Ok(Arc::new(client))
    }

    /// What the plugin calls its platform.
    pub fn platform_name(&self) -> Result<String> {
        // SAFETY: the client is live, and owns the name.
        unsafe {
            let args = call!(
                self.plugin,
                "name the platform",
                PJRT_Client_PlatformName(PJRT_Client_PlatformName_Args { client: self.handle.0 })
            )?;
            Ok(string(args.platform_name, args.platform_name_size))
        }
    }

    pub fn allocator_stats(&self, device: usize) -> Result<AllocatorStats> {
        let device = self.devices[device].handle.0;
        // SAFETY: the client is live, and owns the device.
        let args = unsafe {
            call!(
                self.plugin,
                "read memory statistics",
                PJRT_Device_MemoryStats(PJRT_Device_MemoryStats_Args { device })
            )?
        };
        let figure = |bytes: i64, is_set: bool| u64::try_from(bytes).ok().filter(|_| is_set);
        Ok(AllocatorStats {
            in_use: figure(args.bytes_in_use, true).unwrap_or(0),
            peak: figure(args.peak_bytes_in_use, args.peak_bytes_in_use_is_set),
            limit: figure(args.bytes_limit, args.bytes_limit_is_set),
            pool: figure(args.pool_bytes, args.pool_bytes_is_set),
        })
    }

    fn list_devices(&self, memory_limit: Option<u64>) -> Result<Vec<RawDevice>> {
        // SAFETY: the client is live, and owns the list, the devices and their descriptions.
        unsafe {
            let list = call!(
                self.plugin,
                "list devices",
                PJRT_Client_AddressableDevices(PJRT_Client_AddressableDevices_Args {
                    client: self.handle.0,
                })
            )?;
            let mut devices = Vec::new();
            for &device in borrowed(list.addressable_devices, list.num_addressable_devices) {
                let described = call!(
                    self.plugin,
                    "describe a device",
                    PJRT_Device_GetDescription(PJRT_Device_GetDescription_Args { device })
                )?;
                let kind = call!(
                    self.plugin,
                    "describe a device",
                    PJRT_DeviceDescription_Kind(PJRT_DeviceDescription_Kind_Args {
                        device_description: described.device_description,
                    })
                )?;
                devices.push(RawDevice {
                    model: string(kind.device_kind, kind.device_kind_size),
                    ledger: Arc::new(Ledger::new(memory_limit)),
                    handle: Handle(device),
                });
            }
            Ok(devices)
        }
    }
}

/// The cores in this thread's affinity mask, which is XLA's own count of threads.
fn allowed_cores() -> Option<usize> {
    // SAFETY: zeros are an empty set, and the call is told its size.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0)
            .then(|| libc::CPU_COUNT(&set) as usize)
    }
}

/// The value of one of a client's options. A plugin refuses, or aborts on, the wrong type.
pub(super) enum Setting {
    Integer(i64),
    Integers(Vec<i64>),
    Float(f32),
    Bool(bool),
}

pub(super) fn gpu_settings(gpu: &GpuOptions) -> Vec<(&'static str, Setting)> {
    let list = |gpus: &Vec<usize>| Setting::Integers(gpus.iter().map(|&gpu| gpu as i64).collect());
    [
        ("memory_fraction", gpu.memory_fraction.map(Setting::Float)),
        ("preallocate", gpu.preallocate.map(Setting::Bool)),
        ("visible_devices", gpu.visible.as_ref().map(list)),
    ]
    .into_iter()
    .filter_map(|(name, setting)| Some((name, setting?)))
    .collect()
}

pub(super) fn create(
    plugin: &'static Plugin,
    settings: &[(&str, Setting)],
) -> Result<Handle<sys::PJRT_Client>> {
    let options: Vec<_> = settings.iter().map(|(name, setting)| named(name, setting)).collect();
    // SAFETY: the options, and the settings that they point into, outlive the call.
    let args = unsafe {
        call!(
            plugin,
            "create a client",
            PJRT_Client_Create(PJRT_Client_Create_Args {
                create_options: options.as_ptr(),
                num_options: options.len(),
            })
        )?
    };
    Ok(Handle(args.client))
}

fn named(name: &str, setting: &Setting) -> sys::PJRT_NamedValue {
    let mut value = sys::PJRT_NamedValue__bindgen_ty_1::default();
    let mut value_size = 1;
    let type_ = match *setting {
        Setting::Integer(integer) => {
            value.int64_value = integer;
            sys::PJRT_NamedValue_kInt64
        }
        Setting::Integers(ref list) => {
            (value.int64_array_value, value_size) = (list.as_ptr(), list.len());
            sys::PJRT_NamedValue_kInt64List
        }
        Setting::Float(float) => {
            value.float_value = float;
            sys::PJRT_NamedValue_kFloat
        }
        Setting::Bool(flag) => {
            value.bool_value = flag;
            sys::PJRT_NamedValue_kBool
        }
    };
    sys::PJRT_NamedValue {
        struct_size: size_of::<sys::PJRT_NamedValue>(),
        name: name.as_ptr().cast(),
        name_size: name.len(),
        type_,
        __bindgen_anon_1: value,
        value_size,
        ..Default::default()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Dropping the kernels would join their threads.
        std::mem::forget(self.kernels.take_if(|_| check_not_forked(self.plugin).is_err()));
        // SAFETY: everything that the client made holds an `Arc` of it, so nothing is left.
        let _ = unsafe {
            call!(
                self.plugin,
                "destroy a client",
                PJRT_Client_Destroy(PJRT_Client_Destroy_Args { client: self.handle.0 })
            )
        };
    }
}
