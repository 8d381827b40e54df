//! Errors, warnings, and keeping panics on this side.

use std::{
    ffi::{CString, c_char, c_void},
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Mutex, Once, PoisonError},
};

use zmlc_bindings::{Kind, forward_warnings};

use crate::pointers::{UserData, c_string};

/// A null pointer, a wrong size, name or shape, or a value that the model refuses.
pub const ZMLC_ERROR_ARGUMENT: u32 = 1;
/// A file that cannot be read, is damaged, or does not suit this release or this machine.
pub const ZMLC_ERROR_FILE: u32 = 2;
/// A plugin or a device that is missing or cannot be used.
pub const ZMLC_ERROR_PLATFORM: u32 = 3;
/// A program that failed as it was compiled or ran.
pub const ZMLC_ERROR_RUN: u32 = 4;
/// A fault in zmlc itself.
pub const ZMLC_ERROR_INTERNAL: u32 = 5;

/// What went wrong.
pub struct zmlc_error {
    code: u32,
    message: CString,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Box<zmlc_error>>;

fn error(kind: Kind, message: impl ToString) -> Box<zmlc_error> {
    let code = match kind {
        Kind::Argument => ZMLC_ERROR_ARGUMENT,
        Kind::File => ZMLC_ERROR_FILE,
        Kind::Platform => ZMLC_ERROR_PLATFORM,
        Kind::Run => ZMLC_ERROR_RUN,
    };
    Box::new(zmlc_error { code, message: c_string(&message.to_string()) })
}

pub(crate) fn wrong(message: impl ToString) -> Box<zmlc_error> {
    error(Kind::Argument, message)
}

impl From<zmlc_runtime::Error> for Box<zmlc_error> {
    fn from(cause: zmlc_runtime::Error) -> Self {
        error((&cause).into(), cause)
    }
}

impl From<zmlc_text::Error> for Box<zmlc_error> {
    fn from(cause: zmlc_text::Error) -> Self {
        error((&cause).into(), cause)
    }
}

impl zmlc_error {
    pub(crate) fn text(&self) -> String {
        self.message.to_string_lossy().into_owned()
    }
}

/// The body of every function that can fail or panic.
pub(crate) fn guarded(body: impl FnOnce() -> Result) -> Option<Box<zmlc_error>> {
    static WARNINGS: Once = Once::new();
    WARNINGS.call_once(|| forward_warnings(warn));
    caught(body).map_or_else(
        |panic| {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref().copied());
            let message = c_string(&format!("zmlc panicked: {}", text.unwrap_or("(no message)")));
            Some(Box::new(zmlc_error { code: ZMLC_ERROR_INTERNAL, message }))
        },
        Result::err,
    )
}

pub(crate) fn free<T>(handle: Option<Box<T>>) {
    drop(caught(|| drop(handle)));
}

/// Runs `body`, and catches its panic.
///
/// An `atexit` handler runs after its thread's storage was destroyed, which XLA and other libraries use. It gets a new thread.
fn caught<T: Send>(body: impl FnOnce() -> T) -> std::thread::Result<T> {
    struct Storage;
    impl Drop for Storage {
        fn drop(&mut self) {}
    }
    thread_local!(static STORAGE: Storage = const { Storage });

    #[cold]
    fn on_new_thread<T: Send>(body: &mut dyn FnMut() -> T) -> T {
        struct Lent<'a, T>(&'a mut dyn FnMut() -> T);
        // SAFETY: no handle is tied to a thread, and the thread that lends waits meanwhile.
        unsafe impl<T> Send for Lent<'_, T> {}
        let run = |Lent(body): Lent<'_, T>| body();
        let lent = Lent(body);
        std::thread::scope(|scope| scope.spawn(move || run(lent)).join())
            .unwrap_or_else(|panic| resume_unwind(panic))
    }

    let mut body = Some(body);
    let mut once = || body.take().expect("it runs once")();
    catch_unwind(AssertUnwindSafe(|| match STORAGE.try_with(|_| ()) {
        Ok(()) => once(),
        Err(_) => on_new_thread(&mut once),
    }))
}

/// The library's version, such as "0.1.0". It is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// An error of the caller's own, for a custom op to return. A NULL message is an empty one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_error_new(message: *const c_char) -> Option<Box<zmlc_error>> {
    // SAFETY: it is NULL or a C string.
    let text = (!message.is_null()).then(|| unsafe { std::ffi::CStr::from_ptr(message) });
    Some(error(Kind::Run, text.unwrap_or_default().to_string_lossy()))
}

/// One of the ZMLC_ERROR_ values, or 0 for NULL. Later releases may add more.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_error_code(error: Option<&zmlc_error>) -> u32 {
    error.map_or(0, |it| it.code)
}

/// It lives as long as the error, and is empty for NULL.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_error_message(error: Option<&zmlc_error>) -> *const c_char {
    error.map_or(c"", |it| &it.message).as_ptr()
}

/// Frees an error.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_error_free(error: Option<Box<zmlc_error>>) {
    free(error);
}

type Handler = unsafe extern "C" fn(*mut c_void, *const c_char);

static HANDLER: Mutex<Option<(Handler, UserData)>> = Mutex::new(None);

fn warn(text: String) {
    let handler = *HANDLER.lock().unwrap_or_else(PoisonError::into_inner);
    match handler {
        // SAFETY: the caller gave this function with this data, for any thread.
        Some((handler, data)) => unsafe { handler(data.get(), c_string(&text).as_ptr()) },
        None => drop(writeln!(std::io::stderr(), "zmlc: warning: {text}")),
    }
}

/// Has `handler` called with each warning, on any thread, and keeps `user_data` for it. It must not call zmlc.
/// With NULL, as at first, warnings go to standard error.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_set_warning_handler(
    handler: Option<unsafe extern "C" fn(user_data: *mut c_void, message: *const c_char)>,
    user_data: *mut c_void,
) {
    *HANDLER.lock().unwrap_or_else(PoisonError::into_inner) =
        handler.zip(Some(UserData(user_data)));
}

#[test]
fn a_panic_becomes_an_error() {
    let error = guarded(|| panic!("{} and a \0", 1 + 1)).unwrap();
    assert_eq!((error.code, &*error.text()), (ZMLC_ERROR_INTERNAL, "zmlc panicked: 2 and a \\0"));
}
