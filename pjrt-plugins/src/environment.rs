//! Showing a plugin environment variables. Some settings can reach XLA no other way.
//!
//! `setenv` may free the table under another thread's `getenv`. Swapping in a changed copy cannot. The host gets its own
//! table back, since some hosts free or grow the one that they made.

use std::{
    ffi::{CStr, CString, c_char},
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicPtr, Ordering::SeqCst},
    },
};

unsafe extern "C" {
    static mut environ: *mut Entry;
}

/// The address of a `NAME=value`.
type Entry = *mut c_char;

/// Never freed, since another thread may still be reading one. The elements are atomic because `setenv` and `unsetenv` write to the current table.
type Table = &'static [AtomicPtr<c_char>];

/// The tables that were only lent, and that nothing else can have changed or freed.
static SPARE: Mutex<Vec<Table>> = Mutex::new(Vec::new());

/// Runs `body` while `getenv(name)` gives `value`. `body` must not call this again.
pub fn with_variable<T>(name: &str, value: &str, body: impl FnOnce() -> T) -> T {
    with_variables(&[(name, value)], body)
}

/// [`with_variable`] for several. What `body`, the plugin or another thread sets meanwhile stays set.
pub(crate) fn with_variables<T>(variables: &[(&str, &str)], body: impl FnOnce() -> T) -> T {
    /// One caller at a time, so that each sees its own values.
    static TURN: Mutex<()> = Mutex::new(());

    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let (original, mut entries) = current();
    let differs =
        |&&(name, value): &&(&str, &str)| std::env::var_os(name).is_none_or(|it| it != value);
    let changes = variables.iter().filter(differs).filter_map(|(name, value)| {
        let ours = entry(name, value, false)?;
        Some((ours, put(&mut entries, name, ours)))
    });
    let changes = Vec::from_iter(changes);
    let _undo =
        (!changes.is_empty()).then(|| Undo { original, lent: install(&entries), entries, changes });
    body()
}

/// Makes `getenv(name)` give `value` from now on, also when called inside [`with_variable`].
pub(crate) fn keep_variable(name: &str, value: &str) {
    if let Some(entry) = entry(name, value, true) {
        let mut entries = current().1;
        put(&mut entries, name, entry);
        install(&entries);
    }
}

/// Takes passing values back, unless something has replaced them since.
struct Undo {
    original: *mut Entry,
    lent: Table,
    entries: Vec<Entry>,
    /// Each passing entry, and the one that it hides.
    changes: Vec<(Entry, Option<Entry>)>,
}

impl Drop for Undo {
    fn drop(&mut self) {
        let (table, entries) = current();
        if ptr::addr_eq(table, self.lent) && entries == self.entries {
            slot().store(self.original, SeqCst);
            return SPARE.lock().unwrap_or_else(PoisonError::into_inner).push(self.lent);
        }
        let undo =
            |entry| self.changes.iter().find(|it| it.0 == entry).map_or(Some(entry), |it| it.1);
        install(&Vec::from_iter(entries.into_iter().filter_map(undo)));
    }
}

/// Never freed, since `getenv` hands out pointers into it, but reused.
/// A lasting entry has its own address, by which [`Undo`] tells it from an equal passing one.
fn entry(name: &str, value: &str, lasting: bool) -> Option<Entry> {
    static ENTRIES: Mutex<Vec<(&CStr, bool)>> = Mutex::new(Vec::new());

    let text = CString::new(format!("{name}={value}")).ok()?;
    let mut entries = ENTRIES.lock().unwrap_or_else(PoisonError::into_inner);
    let index = entries.iter().position(|&known| known == (&*text, lasting)).unwrap_or_else(|| {
        entries.push((Box::leak(text.into_boxed_c_str()), lasting));
        entries.len() - 1
    });
    Some(entries[index].0.as_ptr().cast_mut())
}

/// Sets `name`, and returns the entry that it had.
fn put(entries: &mut Vec<Entry>, name: &str, ours: Entry) -> Option<Entry> {
    let (prefix, mut previous) = (format!("{name}="), None);
    for entry in &mut *entries {
        // SAFETY: every entry of the current table is a C string.
        if unsafe { CStr::from_ptr(*entry) }.to_bytes().starts_with(prefix.as_bytes()) {
            previous.get_or_insert(std::mem::replace(entry, ours));
        }
    }
    entries.extend(previous.is_none().then_some(ours));
    previous
}

fn slot() -> &'static AtomicPtr<Entry> {
    // SAFETY: `environ` is an aligned pointer that lives for the whole process.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }
}

/// The table, and its entries.
fn current() -> (*mut Entry, Vec<Entry>) {
    let (table, mut entries) = (slot().load(SeqCst), Vec::new());
    // SAFETY: the table ends with a null. Changing it at this moment is another thread's unsafety, as under any `getenv`.
    unsafe {
        while !table.is_null() && !table.add(entries.len()).read().is_null() {
            entries.push(table.add(entries.len()).read());
        }
    }
    (table, entries)
}

fn install(entries: &[Entry]) -> Table {
    let wanted = || entries.iter().copied().chain([ptr::null_mut()]);
    let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
    let known = spare.iter().position(|table| table.iter().map(|it| it.load(SeqCst)).eq(wanted()));
    let table: Table = known.map_or_else(
        || &*Vec::leak(wanted().map(AtomicPtr::new).collect()),
        |at| spare.swap_remove(at),
    );
    slot().store(table.as_ptr().cast_mut().cast(), SeqCst);
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(name: &str) -> Option<String> {
        std::env::var(name).ok()
    }

    /// As one test, since the table is the whole process's.
    #[test]
    fn passing_variables_leave_no_trace_and_others_stay() {
        let before = current();
        let inside = with_variable("ZMLC_TEST_A", "3", || (read("ZMLC_TEST_A"), read("PATH")));
        assert_eq!((inside, current()), ((Some("3".into()), read("PATH")), before));

        with_variables(&[("ZMLC_TEST_B", "1"), ("ZMLC_TEST_C", "1")], || {
            keep_variable("ZMLC_TEST_B", "1");
            keep_variable("ZMLC_TEST_D", "kept");
        });
        assert_eq!((read("ZMLC_TEST_B"), read("ZMLC_TEST_C")), (Some("1".into()), None));
        let inside = with_variable("ZMLC_TEST_D", "passing", || read("ZMLC_TEST_D"));
        assert_eq!((inside, read("ZMLC_TEST_D")), (Some("passing".into()), Some("kept".into())));

        let before = current();
        assert_eq!(with_variable("ZMLC_TEST_D", "kept", current), before);
    }
}
