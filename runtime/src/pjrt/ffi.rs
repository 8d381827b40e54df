//! PJRT's FFI extension: registering handlers, and the context that carries an executable's state to them.
//!
//! No wheel ships this extension's header, so its structs are declared here as PJRT 0.81 has them.

use std::{
    ffi::c_void,
    ptr,
    sync::{Arc, Mutex, PoisonError},
};

use zmlc_ffi::internal::{BINDINGS_TYPE, Bindings, Handler};
use zmlc_pjrt_plugins::Plugin;
use zmlc_pjrt_sys::pjrt as sys;

use super::{Client, Handle, status};
use crate::{Error, PlatformKind, Result};

#[repr(C)]
struct Extension {
    base: sys::PJRT_Extension_Base,
    type_register: unsafe extern "C" fn(*mut TypeArgs) -> *mut sys::PJRT_Error,
    user_data_add: unsafe extern "C" fn(*mut UserDataArgs) -> *mut sys::PJRT_Error,
    register_handler: unsafe extern "C" fn(*mut HandlerArgs) -> *mut sys::PJRT_Error,
}

#[repr(C)]
struct TypeArgs {
    struct_size: usize,
    extension_start: *mut c_void,
    name: *const u8,
    name_size: usize,
    type_id: i64,
    type_info: *const TypeInfo,
}

#[repr(C)]
struct TypeInfo {
    deleter: extern "C" fn(*mut c_void),
    serialize: *const c_void,
    deserialize: *const c_void,
}

#[repr(C)]
struct UserDataArgs {
    struct_size: usize,
    extension_start: *mut c_void,
    context: *mut sys::PJRT_ExecuteContext,
    type_id: i64,
    data: *const Bindings,
}

#[repr(C)]
struct HandlerArgs {
    struct_size: usize,
    name: *const u8,
    name_size: usize,
    handler: Handler,
    platform: *const u8,
    platform_size: usize,
    traits: u32,
}

/// Earlier plugins lay the arguments out differently, and a table of another size has not been checked.
fn extension(plugin: &'static Plugin) -> Option<&'static Extension> {
    // SAFETY: the plugin's list of extensions is immutable and lives as long as the plugin.
    unsafe {
        let mut list =
            std::iter::successors(plugin.api().extension_start.as_ref(), |base| base.next.as_ref());
        let base = list.find(|base| base.type_ == sys::PJRT_Extension_Type_FFI)?;
        let known = base.struct_size == size_of::<Extension>() && plugin.api_version() >= (0, 81);
        known.then(|| {
            &*plugin.api().extension_start.with_addr(ptr::from_ref(base).addr()).cast::<Extension>()
        })
    }
}

/// The targets of each plugin. XLA keeps the first handler of a name, silently.
static TARGETS: Mutex<Vec<(&'static Plugin, &'static str)>> = Mutex::new(Vec::new());

impl Client {
    /// Makes `handler` serve the custom-call target `name` in this plugin, for the life of the process.
    pub fn register(&self, name: &'static str, handler: Handler) -> Result<()> {
        let platform = match self.kind {
            PlatformKind::Cpu => Some("host"),
            PlatformKind::Cuda => Some("CUDA"),
            PlatformKind::Rocm => Some("ROCM"),
            _ => None,
        };
        let (Some(platform), Some(extension)) = (platform, extension(self.plugin)) else {
            return Err(Error::Unsupported(format!(
                "the plugin {} cannot call custom ops",
                self.plugin.path().display()
            )));
        };
        let mut targets = TARGETS.lock().unwrap_or_else(PoisonError::into_inner);
        let mut ours =
            targets.iter().filter(|(plugin, _)| ptr::eq(*plugin, self.plugin)).peekable();
        if ours.peek().is_none() {
            register_bindings_type(self.plugin, extension)?;
        } else if ours.any(|(_, known)| *known == name) {
            return Ok(());
        }
        let mut args = HandlerArgs {
            struct_size: size_of::<HandlerArgs>(),
            name: name.as_ptr(),
            name_size: name.len(),
            handler,
            platform: platform.as_ptr(),
            platform_size: platform.len(),
            traits: 0,
        };
        // SAFETY: the handler is for this platform, and every execution in this plugin now gets a `Context`.
        unsafe {
            status::check(
                self.plugin,
                "register a custom op",
                (extension.register_handler)(&mut args),
            )?
        };
        targets.push((self.plugin, name));
        Ok(())
    }

    pub fn is_registered(&self, name: &str) -> bool {
        let targets = TARGETS.lock().unwrap_or_else(PoisonError::into_inner);
        targets.iter().any(|(plugin, known)| ptr::eq(*plugin, self.plugin) && *known == name)
    }
}

fn register_bindings_type(plugin: &'static Plugin, extension: &Extension) -> Result<()> {
    // `Context` owns the bindings, so XLA has nothing to delete.
    extern "C" fn keep(_: *mut c_void) {}
    let (name, info) = (
        "zmlc.bindings",
        TypeInfo { deleter: keep, serialize: ptr::null(), deserialize: ptr::null() },
    );
    let mut args = TypeArgs {
        struct_size: size_of::<TypeArgs>(),
        extension_start: ptr::null_mut(),
        name: name.as_ptr(),
        name_size: name.len(),
        type_id: BINDINGS_TYPE,
        type_info: &raw const info,
    };
    // SAFETY: the arguments outlive the call, and the plugin copies them.
    unsafe { status::check(plugin, "register a type", (extension.type_register)(&mut args)) }
}

/// Carries bindings to the handlers. It must outlive every execution that it is given to.
pub(crate) struct Context {
    client: Arc<Client>,
    /// Boxed, since the plugin holds its address.
    bindings: Box<Bindings>,
    /// Null if the plugin cannot call custom ops.
    pub(super) handle: Handle<sys::PJRT_ExecuteContext>,
}

impl Context {
    pub fn new(client: &Arc<Client>, bindings: Bindings) -> Result<Context> {
        let mut this = Context {
            client: client.clone(),
            bindings: Box::new(bindings),
            handle: Handle(ptr::null_mut()),
        };
        let Some(extension) =
            extension(client.plugin).filter(|_| client.is_registered(zmlc_ffi::internal::TARGET))
        else {
            return Ok(this);
        };
        // SAFETY: the context is ours, and is destroyed before the bindings that it points at.
        unsafe {
            this.handle.0 = call!(
                client.plugin,
                "create a context",
                PJRT_ExecuteContext_Create(PJRT_ExecuteContext_Create_Args {})
            )?
            .context;
            let mut args = UserDataArgs {
                struct_size: size_of::<UserDataArgs>(),
                extension_start: ptr::null_mut(),
                context: this.handle.0,
                type_id: BINDINGS_TYPE,
                data: &raw const *this.bindings,
            };
            status::check(client.plugin, "bind custom ops", (extension.user_data_add)(&mut args))?;
        }
        Ok(this)
    }

    pub fn bindings(&self) -> &Bindings {
        &self.bindings
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.handle.0.is_null() {
            // SAFETY: we own the context.
            let _ = unsafe {
                call!(
                    self.client.plugin,
                    "destroy a context",
                    PJRT_ExecuteContext_Destroy(PJRT_ExecuteContext_Destroy_Args {
                        context: self.handle.0
                    })
                )
            };
        }
    }
}
