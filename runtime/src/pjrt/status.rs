use zmlc_pjrt_plugins::Plugin;
use zmlc_pjrt_sys::pjrt as sys;

use crate::{Error, Result};

const CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// Turns the result of a PJRT call into ours, and destroys it.
///
/// # Safety
/// `error` must be null, or an error of `plugin` that nothing else will use.
#[inline]
pub(super) unsafe fn check(
    plugin: &Plugin,
    action: &'static str,
    error: *mut sys::PJRT_Error,
) -> Result<()> {
    if error.is_null() {
        Ok(())
    } else {
        // SAFETY: the caller's promise.
        Err(unsafe { take(zmlc_pjrt_plugins::internal::api(plugin), action, error) })
    }
}

#[cold]
unsafe fn take(api: &sys::PJRT_Api, action: &'static str, error: *mut sys::PJRT_Error) -> Error {
    let mut text = sys::PJRT_Error_Message_Args { error, ..Default::default() };
    let mut code = sys::PJRT_Error_GetCode_Args { error, ..Default::default() };
    let mut destroy = sys::PJRT_Error_Destroy_Args { error, ..Default::default() };
    (text.struct_size, code.struct_size, destroy.struct_size) =
        (size_of_val(&text), size_of_val(&code), size_of_val(&destroy));
    let mut message = String::new();
    if let (Some(get_text), Some(get_code), Some(free)) =
        (api.PJRT_Error_Message, api.PJRT_Error_GetCode, api.PJRT_Error_Destroy)
    {
        // SAFETY: the error is live until `free`, and its text is copied before that.
        unsafe {
            get_text(&mut text);
            get_code(&mut code);
            message = super::string(text.message, text.message_size);
            free(&mut destroy);
        }
    }
    if let Some(at) = message.find(zmlc_ffi::internal::FAILURE) {
        return Error::Callback(readable(&message[at..]));
    }
    Error::Xla {
        action,
        code: CODES.get(code.code as usize).unwrap_or(&"UNKNOWN"),
        message: readable(&message),
    }
}

/// XLA may append a whole module, or quote bytes of a binary file.
fn readable(message: &str) -> String {
    const MAX_LINES: usize = 12;
    const MAX_WIDTH: usize = 600;
    let shorten = |line: &str| {
        let kept = &line[..line.floor_char_boundary(MAX_WIDTH)];
        format!("{}{}", zmlc_shape::Escaped(kept), if kept.len() < line.len() { "..." } else { "" })
    };
    let mut lines = message.lines().filter(|line| !line.trim().is_empty());
    let mut kept: Vec<String> = lines.by_ref().take(MAX_LINES).map(shorten).collect();
    kept.extend(lines.next().map(|_| "...".to_owned()));
    kept.join("\n  ")
}

#[cold]
pub(super) fn lacking(plugin: &Plugin, function: &str) -> Error {
    Error::Unsupported(format!(
        "the plugin {} does not implement {function}",
        plugin.path().display()
    ))
}
