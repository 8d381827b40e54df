use std::{
    fs::File,
    mem::offset_of,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use zmlc_pjrt_sys::pjrt as sys;

use crate::{Error, PluginFile, with_variable};

const LOG_LEVEL: &str = "TF_CPP_MIN_LOG_LEVEL";

/// A loaded and initialized plugin. It stays for the life of the process: unloading one crashes.
pub struct Plugin {
    path: PathBuf,
    /// A copy of the plugin's table, in which functions that it is too old to have are `None`.
    api: sys::PJRT_Api,
    id: OnceLock<String>,
}

// SAFETY: the table holds only function pointers and the plugin's immutable extension list.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

impl Plugin {
    /// Loads a plugin, or returns the one already loaded from that file.
    pub fn load(file: &PluginFile) -> Result<&'static Plugin, Error> {
        static LOADED: Mutex<Vec<&'static Plugin>> = Mutex::new(Vec::new());

        let path = file.path.canonicalize().map_err(Error::io("open", &file.path))?;
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plugin) = loaded.iter().find(|plugin| plugin.path == path) {
            return Ok(plugin);
        }
        // XLA reads this as it loads, and by default writes notes of no interest to stderr.
        let log_level = std::env::var(LOG_LEVEL).unwrap_or_else(|_| "1".into());
        let api = with_variable(LOG_LEVEL, &log_level, || open(&path))
            .map_err(|reason| Error::Load { path: path.clone(), reason })?;
        let plugin = Box::leak(Box::new(Plugin { path, api, id: OnceLock::new() }));
        loaded.push(plugin);
        Ok(plugin)
    }

    /// The library's path.
    pub fn path(&self) -> &Path {
        &self.path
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

    /// The raw function table, whose type follows the pinned headers.
    #[doc(hidden)]
    pub fn api(&self) -> &sys::PJRT_Api {
        &self.api
    }
}

impl std::fmt::Debug for Plugin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Plugin").field(&self.path).finish()
    }
}

fn open(path: &Path) -> Result<sys::PJRT_Api, String> {
    refuse_truncated(path)?;
    // SAFETY: loading runs the library's initializers; a plugin is code that the user chose to trust.
    let library = unsafe { libloading::Library::new(path) }.map_err(|error| error.to_string())?;
    let library = Box::leak(Box::new(library));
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
    initialize(&api)?;
    Ok(api)
}

/// The loader maps segments without checking the file's length, so a partial copy dies of SIGBUS.
/// Section headers come last in an ELF file, which makes their end a cheap test of wholeness.
fn refuse_truncated(path: &Path) -> Result<(), String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    let mut header = [0; 64];
    if file.read_exact_at(&mut header, 0).is_err() || !header.starts_with(b"\x7fELF\x02\x01") {
        return Ok(());
    }
    let field =
        |at: usize, len: usize| header[at..at + len].iter().rfold(0, |n, &b| n << 8 | u64::from(b));
    let end = field(0x28, 8).saturating_add(field(0x3a, 2) * field(0x3c, 2));
    if size < end {
        return Err(format!("it is truncated ({size} of {end} bytes); install or copy it again"));
    }
    Ok(())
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
