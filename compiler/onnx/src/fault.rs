//! What went wrong, before it is known in which file.

use zmlc_runtime::{shapes, weights};

pub(crate) type Result<T> = std::result::Result<T, Fault>;

/// Lines after the first are indented by whoever wrote them.
#[derive(Debug)]
pub(crate) struct Fault {
    pub message: String,
    /// Whether it names its node already.
    pub is_placed: bool,
}

impl Fault {
    pub fn new(message: impl ToString) -> Fault {
        Fault { message: message.to_string(), is_placed: false }
    }
}

impl From<shapes::Error> for Fault {
    fn from(error: shapes::Error) -> Fault {
        Fault::new(error)
    }
}

impl From<weights::Error> for Fault {
    fn from(error: weights::Error) -> Fault {
        Fault::new(error)
    }
}

macro_rules! fault {
    ($($format:tt)*) => { $crate::fault::Fault::new(format_args!($($format)*)) };
}

macro_rules! refuse {
    ($($format:tt)*) => { return Err($crate::fault::fault!($($format)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($format:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $crate::fault::refuse!($($format)*);
        }
    };
}

pub(crate) use {ensure, fault, refuse};
