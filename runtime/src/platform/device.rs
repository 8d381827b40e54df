use std::{fmt, sync::Arc};

use crate::{
    AllocatorStats, Array, Buffer, MemoryStats, Params, Pending, PlatformKind, Result, Weights,
    data::{
        blocks::{array_to_upload, device_blocks},
        overlap::{WINDOW, overlapped},
    },
    pjrt::{Client, RawBuffer},
    platform::memory::{Ledger, Reservation, device_bytes},
};

/// One processor or accelerator of a [`Platform`](crate::Platform). Displays as `cpu:0`.
#[derive(Clone)]
pub struct Device {
    pub(crate) client: Arc<Client>,
    pub(crate) index: usize,
}

impl Device {
    /// The device's position among its platform's devices.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The platform that it belongs to.
    pub fn platform_kind(&self) -> PlatformKind {
        self.client.kind
    }

    /// The model, as the plugin names it.
    pub fn model(&self) -> &str {
        &self.client.devices[self.index].model
    }

    /// The memory that is in use on it now, and the most that has been.
    ///
    /// ```
    /// use zmlc_runtime::{Array, Platform, shape};
    ///
    /// let device = Platform::cpu()?.default_device();
    /// drop(device.upload(&Array::zeros(shape![256; f32])?)?);
    /// let stats = device.memory_stats();
    /// assert_eq!((stats.in_use, stats.peak), (0, 1024));
    /// # Ok::<(), zmlc_runtime::Error>(())
    /// ```
    pub fn memory_stats(&self) -> MemoryStats {
        self.ledger().stats()
    }

    /// The plugin's own figures, or `None` if it keeps none, as on the CPU.
    pub fn allocator_stats(&self) -> Option<AllocatorStats> {
        let stats = self.client.allocator_stats(self.index);
        stats
            .inspect_err(|error| tracing::debug!("{self} has no allocator statistics: {error}"))
            .ok()
    }

    /// Lowers [`MemoryStats::peak`] to what is in use now.
    pub fn reset_peak_memory(&self) {
        self.ledger().reset_peak();
    }

    /// Puts an [`Array`] on the device as a [`Buffer`], or [`Weights`] as [`Params`].
    ///
    /// The CPU shares data that is aligned to 64 bytes instead of copying it. Arrays that zmlc
    /// allocates, and the weights of artifacts and PyTorch files, are so aligned.
    pub fn upload<T: Upload + ?Sized>(&self, source: &T) -> Result<T::Output> {
        source.upload_to(self)
    }

    /// Starts uploading an array, and returns at once.
    pub fn start_upload(&self, array: &Array) -> Result<Pending<Buffer>> {
        self.enqueue(array)?.into_pending()
    }

    /// Starts an upload that only later work will wait for.
    pub(crate) fn enqueue(&self, array: &Array) -> Result<Buffer> {
        let (shape, bytes) = (array.shape(), device_bytes(array.shape()));
        let mut reserved = Reservation::new(self, bytes, format_args!("upload {shape}"))?;
        self.enqueue_reserved(array, &mut reserved)
    }

    /// Like [`enqueue`](Self::enqueue), for an array whose bytes are in `reserved`.
    pub(crate) fn enqueue_reserved(
        &self,
        array: &Array,
        reserved: &mut Reservation<'_>,
    ) -> Result<Buffer> {
        let shard = RawBuffer::upload(&self.client, self.index, array)?;
        Ok(Buffer::new(array.shape().clone(), shard, reserved))
    }

    #[inline]
    pub(crate) fn ledger(&self) -> &Arc<Ledger> {
        &self.client.devices[self.index].ledger
    }

    pub(crate) fn holds(&self, shard: &RawBuffer) -> bool {
        Arc::ptr_eq(&self.client, &shard.client) && self.index == shard.device
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.client, &other.client) && self.index == other.index
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.client.kind, self.index))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for crate::Array {}
    impl Sealed for crate::Weights {}
}

/// Host data that [`Device::upload`] accepts: an [`Array`] or [`Weights`].
pub trait Upload: sealed::Sealed {
    /// Its counterpart on the device.
    type Output;

    /// Uploads, and waits until the data has arrived.
    #[doc(hidden)]
    fn upload_to(&self, device: &Device) -> Result<Self::Output>;
}

impl Upload for Array {
    type Output = Buffer;

    fn upload_to(&self, device: &Device) -> Result<Buffer> {
        let buffer = device.enqueue(self)?;
        buffer.wait()?;
        Ok(buffer)
    }
}

/// Uploads every tensor under the prefix, under its full name. A quantized one stays bytes.
///
/// Each tensor is read and repacked while up to 256 MiB of earlier ones are still on their way.
impl Upload for Weights {
    type Output = Params;

    fn upload_to(&self, device: &Device) -> Result<Params> {
        let mut bytes = 0u64;
        for (name, shape) in self.iter() {
            bytes = bytes.saturating_add(match device_blocks(self, name, None)? {
                Some(blocks) => device_bytes(&blocks.interleaved_shape(shape)?),
                None => device_bytes(shape),
            });
        }
        let mut reserved = Reservation::new(device, bytes, format_args!("upload the weights"))?;
        let start = |(name, _)| {
            let array = array_to_upload(self, name, None, device)?;
            let buffer = device.enqueue_reserved(&array, &mut reserved)?;
            Ok(((self.full_name(name), buffer), array.bytes().len() as u64))
        };
        let buffers = overlapped(self.iter(), WINDOW, start, |(_, buffer)| buffer.wait())?;
        Ok(Params::from_iter(buffers).uploaded_from(self))
    }
}
