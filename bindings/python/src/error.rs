//! Exceptions and warnings.

use std::{
    io::ErrorKind,
    sync::{Mutex, PoisonError},
};

use pyo3::{import_exception, marker::Ungil, prelude::*};
use zmlc_bindings::Kind;
use zmlc_runtime::plugins::internal::PerProcess;

import_exception!(zmlc._errors, ArgumentError);
import_exception!(zmlc._errors, FileError);
import_exception!(zmlc._errors, MissingFileError);
import_exception!(zmlc._errors, PlatformError);
import_exception!(zmlc._errors, RunError);

/// An exception, which zmlc's errors convert into.
pub(crate) struct Failure(PyErr);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

fn failure(kind: Kind, message: impl ToString) -> Failure {
    let raise = match kind {
        Kind::Argument => ArgumentError::new_err,
        Kind::File => FileError::new_err,
        Kind::Platform => PlatformError::new_err,
        Kind::Run => RunError::new_err,
    };
    Failure(raise(message.to_string()))
}

pub(crate) fn wrong(message: impl ToString) -> Failure {
    failure(Kind::Argument, message)
}

impl From<zmlc_runtime::Error> for Failure {
    fn from(error: zmlc_runtime::Error) -> Failure {
        match &error {
            zmlc_runtime::Error::Io { cause, .. } if cause.kind() == ErrorKind::NotFound => {
                Failure(MissingFileError::new_err(error.to_string()))
            }
            _ => failure((&error).into(), error),
        }
    }
}

impl From<zmlc_text::Error> for Failure {
    fn from(error: zmlc_text::Error) -> Failure {
        failure((&error).into(), error)
    }
}

impl From<zmlc_media::Error> for Failure {
    fn from(error: zmlc_media::Error) -> Failure {
        match error {
            zmlc_media::Error::Model(error) => error.into(),
            zmlc_media::Error::Unreadable { .. } => failure(Kind::File, error),
            _ => wrong(error),
        }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> PyErr {
        failure.0
    }
}

/// They wait here, because a thread that gives one may hold a lock that the GIL's holder wants.
static WARNINGS: PerProcess<Mutex<Vec<String>>> = PerProcess::new(Mutex::default);

pub(crate) fn keep_warning(text: String) {
    WARNINGS.get().lock().unwrap_or_else(PoisonError::into_inner).push(text);
}

pub(crate) fn log_warnings(py: Python<'_>) -> PyResult<()> {
    let warnings =
        std::mem::take(&mut *WARNINGS.get().lock().unwrap_or_else(PoisonError::into_inner));
    for text in warnings {
        py.import("logging")?
            .call_method1("getLogger", ("zmlc",))?
            .call_method1("warning", ("%s", text))?;
    }
    Ok(())
}

/// Runs `work` without the GIL, and then logs its warnings.
pub(crate) fn released<T, E: Into<Failure>>(
    py: Python<'_>,
    work: impl Ungil + FnOnce() -> std::result::Result<T, E>,
) -> Result<T>
where
    std::result::Result<T, E>: Ungil,
{
    let outcome = py.detach(work);
    log_warnings(py)?;
    outcome.map_err(Into::into)
}
