//! Owning wrappers around PJRT handles: the only unsafe code in this crate.
//!
//! Every handle holds its client, because PJRT objects must not outlive theirs. PJRT's API is
//! thread-safe, which is why the handles are `Send + Sync`.

/// Calls a PJRT function with sized, zeroed arguments. Gives the arguments back, since they hold the results.
macro_rules! call {
    ($plugin:expr, $action:literal, $function:ident($args:ident { $($field:ident $(: $value:expr)?),* $(,)? })) => {{
        let plugin: &'static zmlc_pjrt_plugins::Plugin = $plugin;
        #[allow(clippy::needless_update)]
        let mut args = sys::$args { struct_size: size_of::<sys::$args>(), $($field $(: $value)?,)* ..Default::default() };
        match $crate::pjrt::check_not_forked(plugin).map(|()| zmlc_pjrt_plugins::internal::api(plugin).$function) {
            Ok(Some(function)) => $crate::pjrt::status::check(plugin, $action, function(&mut args)).map(|()| args),
            Ok(None) => Err($crate::pjrt::status::lacking(plugin, stringify!($function))),
            Err(forked) => Err(forked),
        }
    }};
}

mod buffer;
mod client;
mod event;
mod executable;
mod ffi;
mod profiler;
mod program;
mod status;
mod topology;
#[cfg(test)]
mod without_a_device;

pub(crate) use buffer::RawBuffer;
pub(crate) use client::Client;
pub(crate) use event::Event;
pub(crate) use executable::{ArgumentList, RawExecutable};
pub(crate) use ffi::{Context, is_registered, register};
pub(crate) use profiler::RawProfiler;
pub(crate) use program::RawProgram;
pub(crate) use topology::{Described, Topology};

/// A forked child has none of the plugin's threads, and would wait for them for ever.
#[inline]
pub fn check_not_forked(plugin: &zmlc_pjrt_plugins::Plugin) -> crate::Result<()> {
    if zmlc_pjrt_plugins::internal::is_inherited(plugin) {
        Err(crate::Error::Forked)
    } else {
        Ok(())
    }
}

/// A pointer to a PJRT object.
#[repr(transparent)]
struct Handle<T>(*mut T);

// SAFETY: PJRT objects may be used and destroyed from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: PJRT objects synchronize themselves.
unsafe impl<T> Sync for Handle<T> {}

/// Borrows an array that the plugin owns.
///
/// # Safety
/// Unless `len` is 0, `data` must point at `len` values that live for `'a`.
unsafe fn borrowed<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } }
}

/// Copies a string that the plugin owns.
///
/// # Safety
/// As for [`borrowed`].
unsafe fn string(data: *const std::ffi::c_char, len: usize) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { borrowed(data.cast(), len) }).into_owned()
}
