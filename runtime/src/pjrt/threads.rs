//! Sizing the CPU client's thread pool, which XLA does only from `PJRT_NPROC` or the affinity mask.

use std::{
    ffi::{CString, c_char},
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicPtr, Ordering},
    },
};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

/// Runs `create` so that a CPU client made in it gets `threads` threads.
pub(super) fn with_pool_size<T>(threads: usize, create: impl FnOnce() -> T) -> T {
    /// Also keeps each table that was ever installed, which another thread may still be reading.
    static TABLES: Mutex<Vec<(usize, Vec<usize>)>> = Mutex::new(Vec::new());

    let mut tables = TABLES.lock().unwrap_or_else(PoisonError::into_inner);
    let overridden = ["PJRT_NPROC", "NPROC"].iter().any(|name| std::env::var_os(name).is_some());
    if !overridden && schedulable_cpus() == Some(threads) {
        return create();
    }

    // `setenv` may free the table under another thread's `getenv`. Swapping in a longer copy cannot.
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
    let known = tables.iter().position(|(size, table)| *size == threads && table[1..] == entries);
    let index = known.unwrap_or_else(|| {
        let setting = CString::new(format!("PJRT_NPROC={threads}")).unwrap_or_default();
        entries.insert(0, setting.into_raw().expose_provenance());
        tables.push((threads, entries));
        tables.len() - 1
    });
    let table = tables[index].1.as_mut_ptr().cast();
    slot.store(table, Ordering::SeqCst);
    let client = create();
    let _ = slot.compare_exchange(table, original, Ordering::SeqCst, Ordering::SeqCst);
    client
}

fn schedulable_cpus() -> Option<usize> {
    // SAFETY: a zeroed set is valid, and the kernel writes no more than the size given.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        let status = libc::sched_getaffinity(0, size_of_val(&set), ptr::from_mut(&mut set));
        (status == 0).then(|| libc::CPU_COUNT(&set) as usize)
    }
}
