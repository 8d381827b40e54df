//! Checking what C hands over. Each error names the parameter.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    mem::MaybeUninit,
};

use crate::error::{Result, wrong};

/// What the caller's own functions get back.
#[derive(Clone, Copy)]
pub(crate) struct UserData(pub *mut c_void);

// SAFETY: the header says that those functions are called on any thread.
unsafe impl Send for UserData {}
// SAFETY: as above.
unsafe impl Sync for UserData {}

impl UserData {
    pub fn get(self) -> *mut c_void {
        self.0
    }
}

pub(crate) fn given<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| wrong(format!("`{name}` is NULL")))
}

/// Makes a handle, unless there is nowhere to put it.
pub(crate) fn hand_over<T>(
    out: Option<&mut MaybeUninit<Box<T>>>,
    make: impl FnOnce() -> Result<T>,
) -> Result {
    given("out", out)?.write(Box::new(make()?));
    Ok(())
}

/// A NUL in the text is spelled out.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// # Safety
/// `text` is NULL or a C string that lives for `'a`.
pub(crate) unsafe fn optional<'a>(name: &str, text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|cause| wrong(format!("`{name}` is not UTF-8: {cause}")))
}

/// # Safety
/// As for [`optional`].
pub(crate) unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    given(name, unsafe { optional(name, text) }?)
}

/// # Safety
/// `start` is NULL, or has `count` values that live for `'a`.
pub(crate) unsafe fn items<'a, T>(name: &str, start: *const T, count: usize) -> Result<&'a [T]> {
    // SAFETY: the caller's promise, and it was checked.
    Ok(unsafe { std::slice::from_raw_parts(checked(name, start.cast_mut(), count)?, count) })
}

/// # Safety
/// `start` is NULL, or has room for `count` values that nothing else uses for `'a`.
pub(crate) unsafe fn room<'a, T>(
    name: &str,
    start: *mut T,
    count: usize,
) -> Result<&'a mut [MaybeUninit<T>]> {
    // SAFETY: the caller's promise, and it was checked.
    Ok(unsafe { std::slice::from_raw_parts_mut(checked(name, start, count)?.cast(), count) })
}

fn checked<T>(name: &str, start: *mut T, count: usize) -> Result<*mut T> {
    match std::alloc::Layout::array::<T>(count) {
        _ if count == 0 => Ok(std::ptr::dangling_mut()),
        Err(_) => Err(wrong(format!("`{name}` cannot have {count} items"))),
        _ if !start.is_aligned() => Err(wrong(format!("`{name}` is not aligned"))),
        _ => given(name, Some(start).filter(|it| !it.is_null())),
    }
}
