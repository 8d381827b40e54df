use std::{
    mem::{ManuallyDrop, offset_of},
    path::{Path, PathBuf},
    ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use libloading::Library;
use zmlc_pjrt_sys::pjrt as sys;

use crate::{
    Error, PlatformKind, PluginFile, elf::Elf, environment::with_variables, fork, missing,
    signals::Handlers, toolkit, tpu,
};

const LOG_LEVEL: &str = "TF_CPP_MIN_LOG_LEVEL";

/// A loaded and initialized plugin. It stays for the life of the process: unloading one crashes.
pub struct Plugin {
    path: PathBuf,
    /// A copy of the plugin's table, in which functions that it is too old to have are `None`.
    api: sys::PJRT_Api,
    id: OnceLock<String>,
    /// It is libtpu, started with settings that do not describe this machine.
    tpu_without_device: bool,
    /// The count of forks when it was loaded.
    forks: u32,
}

// SAFETY: the table holds only function pointers and the plugin's immutable extension list.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

/// What to do about libtpu.
#[derive(Clone, Copy, PartialEq)]
enum Tpu {
    /// Let it find the hardware.
    Use,
    /// Start it without a device, should the file be libtpu.
    Avoid,
    /// The file is libtpu: start it without a device.
    Expect,
}

impl Plugin {
    /// Loads a plugin, or returns the one already loaded from that file.
    ///
    /// Where no TPU is visible, libtpu is loaded as by [`Plugin::load_for_compiling`], whichever
    /// platform it was found for.
    pub fn load(file: &PluginFile) -> Result<&'static Plugin, Error> {
        let tpu_visible = PlatformKind::Tpu.probe_hardware().is_ok();
        let plugin = Self::load_once(file, if tpu_visible { Tpu::Use } else { Tpu::Avoid })?;
        if tpu_visible && plugin.tpu_without_device {
            let reason = "this process has loaded it to compile without a device\n  \
                          help: open the TPU platform before compiling for a TPU target";
            return Err(Error::Load { path: plugin.path.clone(), reason: reason.into() });
        }
        Ok(plugin)
    }

    /// Loads the plugin for `kind` in order to compile with no device, or returns the one already
    /// loaded from that file.
    ///
    /// libtpu takes its settings from the environment, so for the rest of the process
    /// `TPU_SKIP_MDS_QUERY=1` keeps it from querying a cloud metadata address, and
    /// `ALLOW_MULTIPLE_LIBTPU_LOAD=1` from taking its lock file. Child processes inherit these and
    /// a few other `TPU_` variables. It writes no logs unless `TPU_LOG_DIR` is set, and the signal
    /// handlers that it replaces are put back.
    ///
    /// It starts only once: to also run on this machine's TPU, call [`Plugin::load`] first.
    pub fn load_for_compiling(
        kind: PlatformKind,
        file: &PluginFile,
    ) -> Result<&'static Plugin, Error> {
        Self::load_once(file, if kind == PlatformKind::Tpu { Tpu::Expect } else { Tpu::Avoid })
    }

    fn load_once(file: &PluginFile, tpu: Tpu) -> Result<&'static Plugin, Error> {
        static LOADED: Mutex<Vec<&'static Plugin>> = Mutex::new(Vec::new());

        let path = file.path.canonicalize().map_err(Error::io("open", &file.path))?;
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        fork::watch();
        stay_loaded();
        let library = match loaded.iter().rfind(|plugin| plugin.path == path) {
            None => path.clone(),
            // An accelerator's driver does not survive a fork either, and only the CPU's plugin needs no file beside it.
            Some(plugin) if is_inherited(plugin) && file.kind == PlatformKind::Cpu => {
                fork::copy(&path).map_err(Error::io("copy", &path))?
            }
            Some(plugin) => return Ok(plugin),
        };
        match file.kind {
            PlatformKind::Cuda => toolkit::check(&path)?,
            PlatformKind::Rocm => missing::preload_rocm(&path),
            _ => {}
        }
        // XLA reads this as it loads, and by default writes notes of no interest to stderr.
        let log_level = std::env::var(LOG_LEVEL).unwrap_or_else(|_| "1".into());
        let mut variables = vec![(LOG_LEVEL, log_level.as_str())];
        // Any file may turn out to be libtpu, or to link it, and its code runs before that is known.
        variables.extend((tpu != Tpu::Use).then_some(tpu::NO_METADATA_QUERY));
        let plugin =
            Box::leak(Box::new(with_variables(&variables, || start(path, &library, tpu))?));
        loaded.push(plugin);
        Ok(plugin)
    }

    /// The library's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder of the `ptxas` that was installed with a CUDA plugin, if there is one.
    #[doc(hidden)]
    pub fn cuda_toolkit(&self) -> Option<PathBuf> {
        toolkit::installed_with(&self.path)
    }

    /// The same as [`PluginFile::id`].
    pub fn id(&self) -> Result<&str, Error> {
        if let Some(id) = self.id.get() {
            return Ok(id);
        }
        let id = crate::identity::identify(&self.path)?;
        Ok(self.id.get_or_init(|| id))
    }

    /// The major and minor version of the PJRT API that the plugin implements.
    pub fn api_version(&self) -> (i32, i32) {
        (self.api.pjrt_api_version.major_version, self.api.pjrt_api_version.minor_version)
    }
}

/// Whether it was loaded before this process was forked. Calling it would wait for ever.
#[inline]
pub fn is_inherited(plugin: &Plugin) -> bool {
    plugin.forks != fork::count()
}

/// The raw function table, whose type follows the pinned headers.
pub fn api(plugin: &Plugin) -> &sys::PJRT_Api {
    &plugin.api
}

impl std::fmt::Debug for Plugin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Plugin").field(&self.path).finish()
    }
}

/// Makes `dlclose` leave the library that holds this code. A plugin keeps the addresses of its handlers, and its threads go on.
fn stay_loaded() {
    let mut found = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills in the name if it succeeds, and `dlopen` loads nothing. For a program it finds nothing either.
    unsafe {
        if libc::dladdr(stay_loaded as *const _, found.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(found.assume_init().dli_fname, flags);
            libc::dlerror();
        }
    }
}

fn start(path: PathBuf, library: &Path, tpu: Tpu) -> Result<Plugin, Error> {
    let handlers = Handlers::save();
    if tpu == Tpu::Expect {
        tpu::configure_without_device();
    }
    let library = open(library)?;
    // SAFETY: the symbols are only looked up.
    let exports = |name: &&str| unsafe { library.get::<*const ()>(name.as_bytes()) }.is_ok();
    let found_tpu = tpu == Tpu::Avoid && tpu::SYMBOLS.iter().any(exports);
    if found_tpu {
        tpu::configure_without_device();
    }
    let api = function_table(&library).and_then(|api| initialize(&api).map(|()| api));
    let tpu_without_device = found_tpu || tpu == Tpu::Expect;
    if tpu_without_device {
        handlers.restore();
    }
    match api {
        Ok(api) => {
            Ok(Plugin { path, api, id: OnceLock::new(), tpu_without_device, forks: fork::count() })
        }
        Err(reason) => Err(Error::Load { path, reason }),
    }
}

fn open(path: &Path) -> Result<ManuallyDrop<Library>, Error> {
    // The loader maps segments without checking the file's length, so a partial copy dies of SIGBUS.
    if let Some(elf) = Elf::open(path).filter(|elf| elf.size < elf.whole_size()) {
        let (size, whole) = (elf.size, elf.whole_size());
        let reason = format!("it is truncated ({size} of {whole} bytes); install or copy it again");
        return Err(Error::Load { path: path.to_owned(), reason });
    }
    // SAFETY: loading runs the library's initializers; a plugin is code that the user chose to trust.
    match unsafe { Library::new(path) } {
        Ok(library) => Ok(ManuallyDrop::new(library)),
        Err(error) => Err(missing::explain(path, error.to_string())),
    }
}

fn function_table(library: &Library) -> Result<sys::PJRT_Api, String> {
    // SAFETY: PJRT fixes this symbol's signature.
    let get_api =
        unsafe { library.get::<unsafe extern "C" fn() -> *const sys::PJRT_Api>(b"GetPjrtApi") }
            .map_err(|_| "it is not a PJRT plugin (it has no GetPjrtApi)")?;

    let mut api = sys::PJRT_Api::default();
    // SAFETY: the table starts with its own size, and only that many bytes are read.
    unsafe {
        let theirs = get_api();
        if theirs.is_null() {
            return Err("GetPjrtApi returned nothing".into());
        }
        let size = theirs.cast::<usize>().read().min(size_of::<sys::PJRT_Api>());
        ptr::copy_nonoverlapping(theirs.cast::<u8>(), (&raw mut api).cast::<u8>(), size);
    }
    let version = api.pjrt_api_version;
    if version.major_version != sys::PJRT_API_MAJOR as i32
        || api.struct_size < offset_of!(sys::PJRT_Api, PJRT_Compile)
    {
        return Err(format!(
            "it implements PJRT {}.{}, and zmlc needs a version compatible with {}.{}",
            version.major_version,
            version.minor_version,
            sys::PJRT_API_MAJOR,
            sys::PJRT_API_MINOR
        ));
    }
    Ok(api)
}

fn initialize(api: &sys::PJRT_Api) -> Result<(), String> {
    let (Some(initialize), Some(message)) = (api.PJRT_Plugin_Initialize, api.PJRT_Error_Message)
    else {
        return Err("its function table is incomplete".into());
    };
    let mut args = sys::PJRT_Plugin_Initialize_Args::default();
    args.struct_size = size_of_val(&args);
    // SAFETY: the arguments are sized and zeroed, and `LOADED` makes this the only call.
    let error = unsafe { initialize(&mut args) };
    if error.is_null() {
        return Ok(());
    }
    let mut args = sys::PJRT_Error_Message_Args { error, ..Default::default() };
    args.struct_size = size_of_val(&args);
    // SAFETY: the message lives as long as the error, which is never destroyed.
    let text = unsafe {
        message(&mut args);
        std::slice::from_raw_parts(args.message.cast::<u8>(), args.message_size)
    };
    Err(String::from_utf8_lossy(text).into_owned())
}
