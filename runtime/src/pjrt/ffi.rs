//! PJRT's FFI extension: registering handlers, and the context that carries an executable's state to them.
//!
//! No wheel ships this extension's header, so its structs are declared here.

use std::{
    ffi::c_void,
    ops::RangeInclusive,
    ptr::{self, NonNull},
    sync::{Arc, Mutex, PoisonError},
};

use zmlc_ffi::internal::{BINDINGS_TYPE, Bindings, Handler};
use zmlc_pjrt_plugins::{Plugin, internal::PerProcess};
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

/// The PJRT versions whose layouts are known. The structs above, the call frame and the slots of XLA's
/// function table that handlers use are the same in 0.81 (FFI 0.2) as in 0.116 and 0.118 (FFI 0.5).
/// The table's size alone proves nothing: earlier plugins have the same one, with other arguments.
const CHECKED: RangeInclusive<(i32, i32)> = (0, 81)..=(0, 118);

/// Why a table of this size in this version of PJRT must not be called.
fn objection(version: (i32, i32), size: usize) -> Option<String> {
    let [ours, first, last] = [version, *CHECKED.start(), *CHECKED.end()]
        .map(|(major, minor)| format!("{major}.{minor}"));
    if !CHECKED.contains(&version) {
        return Some(format!(
            "it implements PJRT {ours}, and zmlc knows the FFI extension of {first} to {last}"
        ));
    }
    let known = size_of::<Extension>();
    (size != known).then(|| format!("its FFI extension has {size} bytes instead of {known}"))
}

fn extension(plugin: &'static Plugin) -> Result<&'static Extension> {
    let base = find_extension(plugin, sys::PJRT_Extension_Type_FFI)
        .ok_or_else(|| refusal(plugin, "it has no FFI extension"))?;
    // SAFETY: an extension lives as long as its plugin, and is read whole only if its layout is known.
    unsafe {
        match objection(plugin.api_version(), base.as_ref().struct_size) {
            Some(reason) => Err(refusal(plugin, &reason)),
            None => Ok(base.cast().as_ref()),
        }
    }
}

fn refusal(plugin: &Plugin, reason: &str) -> Error {
    let path = plugin.path().display();
    Error::Unsupported(format!("the plugin {path} cannot call custom ops: {reason}"))
}

/// The start of one of the plugin's tables, which is immutable and lives as long as the plugin.
pub(super) fn find_extension(
    plugin: &'static Plugin,
    type_: sys::PJRT_Extension_Type,
) -> Option<NonNull<sys::PJRT_Extension_Base>> {
    // SAFETY: every link of the list is such a table.
    let read = |base: &NonNull<sys::PJRT_Extension_Base>| unsafe { base.read() };
    let first = NonNull::new(zmlc_pjrt_plugins::internal::api(plugin).extension_start);
    std::iter::successors(first, |base| NonNull::new(read(base).next))
        .find(|base| read(base).type_ == type_)
}

/// The targets of each plugin. XLA keeps the first handler of a name, silently.
static TARGETS: PerProcess<Mutex<Vec<(&'static Plugin, &'static str)>>> =
    PerProcess::new(Mutex::default);

/// Makes `handler` serve the custom-call target `name` in this plugin, for the life of the process.
/// It needs no client, and so no device.
pub(crate) fn register(
    plugin: &'static Plugin,
    kind: PlatformKind,
    name: &'static str,
    handler: Handler,
) -> Result<()> {
    let platform = match kind {
        PlatformKind::Cpu => "host",
        PlatformKind::Cuda => "CUDA",
        PlatformKind::Rocm => "ROCM",
        _ => return Err(refusal(plugin, &format!("they have no bodies for {kind}"))),
    };
    super::check_not_forked(plugin)?;
    let extension = extension(plugin)?;
    let mut targets = TARGETS.get().lock().unwrap_or_else(PoisonError::into_inner);
    let mut ours = targets.iter().filter(|(owner, _)| ptr::eq(*owner, plugin)).peekable();
    if ours.peek().is_none() {
        register_bindings_type(plugin, extension)?;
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
        status::check(plugin, "register a custom op", (extension.register_handler)(&mut args))?
    };
    targets.push((plugin, name));
    Ok(())
}

pub(crate) fn is_registered(plugin: &Plugin, name: &str) -> bool {
    let targets = TARGETS.get().lock().unwrap_or_else(PoisonError::into_inner);
    targets.iter().any(|(owner, known)| ptr::eq(*owner, plugin) && *known == name)
}

impl Client {
    pub fn is_registered(&self, name: &str) -> bool {
        is_registered(self.plugin, name)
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
        if !client.is_registered(zmlc_ffi::internal::TARGET) {
            return Ok(this);
        }
        let extension = extension(client.plugin)?;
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

#[cfg(test)]
mod tests {
    use super::objection;

    #[test]
    fn only_checked_layouts_are_called() {
        for minor in [81, 116, 118] {
            assert_eq!(objection((0, minor), 48), None);
        }
        assert!(objection((0, 80), 48).unwrap().contains("PJRT 0.80"));
        assert!(objection((0, 119), 48).unwrap().contains("0.81 to 0.118"));
        assert!(objection((0, 118), 56).unwrap().contains("56 bytes instead of 48"));
    }
}
