use std::{fmt, sync::Arc};

use crate::{
    Array, Buffer, Params, Pending, PlatformKind, Result, Weights,
    blocks::device_array,
    pjrt::{Client, RawBuffer},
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
        Ok(Buffer::new(array.shape().clone(), RawBuffer::upload(&self.client, self.index, array)?))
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

/// Host data that [`Device::upload`] accepts.
pub trait Upload {
    /// Its counterpart on the device.
    type Output;

    /// Uploads, and waits until the data has arrived.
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

/// Uploads every tensor under the prefix, under its full name. Q4_0 and Q8_0 tensors stay blocks of bytes.
impl Upload for Weights {
    type Output = Params;

    fn upload_to(&self, device: &Device) -> Result<Params> {
        let start =
            |(name, _)| Ok((self.full_name(name), device.enqueue(&device_array(self, name)?)?));
        let params: Params = self.iter().map(start).collect::<Result<_>>()?;
        params.iter().try_for_each(|(_, buffer)| buffer.wait())?;
        Ok(params)
    }
}
