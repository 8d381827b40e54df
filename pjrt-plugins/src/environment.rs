//! Showing a plugin an environment variable for a moment. Some settings can reach XLA no other way.

use std::{
    ffi::{CString, c_char},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicPtr, Ordering},
    },
};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// An environment table: the added `NAME=value`, the addresses of all entries, and a null.
struct Table {
    setting: CString,
    entries: Vec<usize>,
}

/// Runs `body` while `getenv(name)` gives `value`. `body` must not call this again.
///
/// `setenv` may free the table under another thread's `getenv`. Swapping in a longer copy cannot.
pub fn with_variable<T>(name: &str, value: &str, body: impl FnOnce() -> T) -> T {
    /// Never freed, since another thread may still be reading one, but reused.
    static TABLES: Mutex<Vec<Table>> = Mutex::new(Vec::new());

    let Ok(setting) = CString::new(format!("{name}={value}")) else { return body() };
    let mut tables = TABLES.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: `environ` is an aligned pointer that lives for the whole process.
    let slot = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    let original = slot.load(Ordering::SeqCst);
    let mut entries = Vec::new();
    // SAFETY: the table ends with a null. Changing it from another thread is that thread's unsafety.
    unsafe {
        while !original.is_null() && !original.add(entries.len()).read().is_null() {
            entries.push(original.add(entries.len()).read().expose_provenance());
        }
    }
    entries.push(0);
    let known =
        tables.iter().position(|table| table.setting == setting && table.entries[1..] == entries);
    let index = known.unwrap_or_else(|| {
        entries.insert(0, setting.as_ptr().expose_provenance());
        tables.push(Table { setting, entries });
        tables.len() - 1
    });
    let table = tables[index].entries.as_mut_ptr().cast();
    slot.store(table, Ordering::SeqCst);
    let result = body();
    let _ = slot.compare_exchange(table, original, Ordering::SeqCst, Ordering::SeqCst);
    result
}

#[test]
fn the_variable_is_visible_only_inside() {
    let read = || std::env::var("ZMLC_TEST_VARIABLE").ok();
    let inside = with_variable("ZMLC_TEST_VARIABLE", "3", || (read(), std::env::var_os("PATH")));
    assert_eq!((inside, read()), ((Some("3".into()), std::env::var_os("PATH")), None));
}
