//! Measuring programs as they run.

pub(crate) mod device_trace;
pub(crate) mod profiler;
