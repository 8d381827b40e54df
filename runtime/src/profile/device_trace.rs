//! Timelines of what an accelerator does, from the plugin's own profiler.

use std::fmt;

use prost::Message;

use crate::{Platform, Result, pjrt::RawProfiler};

/// A recording in progress, from [`Platform::start_device_trace`]. Dropping it discards it.
///
/// ```no_run
/// # fn example(model: &zmlc_runtime::Executable, platform: &zmlc_runtime::Platform) -> Result<(), Box<dyn std::error::Error>> {
/// let trace = platform.start_device_trace()?;
/// model.call(())?;
/// std::fs::write("model.xplane.pb", trace.finish()?)?;
/// # Ok(()) }
/// ```
pub struct DeviceTrace {
    profiler: RawProfiler,
    /// The profiler watches its devices.
    platform: Platform,
}

impl Platform {
    /// Starts recording every kernel and transfer on the platform's devices.
    ///
    /// A process records one trace at a time. The CPU's plugin has no profiler, so there this is an
    /// error; [`Executable::profiler`](crate::Executable::profiler) works instead.
    pub fn start_device_trace(&self) -> Result<DeviceTrace> {
        let profiler = RawProfiler::start(self.plugin(), self.kind(), &options())?;
        Ok(DeviceTrace { profiler, platform: self.clone() })
    }
}

impl DeviceTrace {
    /// Stops recording, and gives a serialized `XSpace`: the `.xplane.pb` file that XProf and
    /// TensorBoard open. Work that is still under way may be missing from it.
    pub fn finish(self) -> Result<Vec<u8>> {
        let mut space = self.profiler.finish()?;
        space.truncate(message_len(&space));
        Ok(space)
    }
}

impl fmt::Debug for DeviceTrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceTrace").field(&self.platform.kind()).finish()
    }
}

/// The fields of XLA's `ProfileOptions` that matter here.
#[derive(Message)]
struct OptionsProto {
    #[prost(uint32, tag = "2")]
    host_level: u32,
    #[prost(uint32, tag = "3")]
    device_level: u32,
    #[prost(uint32, tag = "5")]
    version: u32,
    #[prost(bool, tag = "7")]
    with_programs: bool,
}

pub(crate) fn options() -> Vec<u8> {
    OptionsProto { host_level: 2, device_level: 1, version: 1, with_programs: true }.encode_to_vec()
}

/// The plugins add a zero byte, which protobuf readers refuse. A message can end in zeros of its
/// own, so its fields are walked; those of an `XSpace` all have a one-byte tag and a length.
pub(crate) fn message_len(bytes: &[u8]) -> usize {
    let mut rest = bytes;
    while let [tag, field @ ..] = rest {
        let mut field = field;
        if *tag == 0 {
            return bytes.len() - rest.len();
        }
        let len = prost::decode_length_delimiter(&mut field).ok().filter(|_| tag & 0x87 == 2);
        rest = len.and_then(|len| field.get(len..)).unwrap_or_default();
    }
    bytes.len()
}

#[cfg(test)]
mod tests {
    use super::message_len;

    #[test]
    fn only_padding_is_cut() {
        assert_eq!(message_len(&[0]), 0);
        assert_eq!(message_len(&[0x0a, 2, 8, 0]), 4);
        assert_eq!(message_len(&[0x0a, 2, 8, 0, 0x22, 0, 0]), 6);
        assert_eq!(message_len(&[0x0a, 9, 0]), 3);
    }
}
