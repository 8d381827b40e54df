use std::{fmt, sync::Arc};

use smallvec::SmallVec;

use crate::{
    Array, Device, Element, Pending, Result, Shape,
    call::sharded::Placement,
    pjrt::RawBuffer,
    platform::memory::{Reservation, device_bytes},
};

/// An immutable array in device memory.
///
/// It is not `Clone`: a buffer has one owner, so moving it into a call that donates it is safe.
pub struct Buffer {
    shape: Shape,
    /// One for each device that holds the buffer.
    shards: SmallVec<[RawBuffer; 1]>,
    /// `None` if one device holds it.
    pub(crate) placement: Option<Arc<Placement>>,
}

/// What [`Buffer::into_host_memory`] gives. The bytes at its address are its owner's, who may write to them.
#[doc(hidden)]
pub struct HostMemory {
    pub address: usize,
    _buffer: Buffer,
}

impl Buffer {
    /// Takes its bytes from `reserved`, which must be on the shard's device.
    #[inline]
    pub(crate) fn new(
        shape: Shape,
        mut shard: RawBuffer,
        reserved: &mut Reservation<'_>,
    ) -> Buffer {
        shard.counted = reserved.take(device_bytes(&shape));
        Buffer { shape, shards: SmallVec::from_buf([shard]), placement: None }
    }

    /// Like [`new`](Self::new), with a shard and a reservation for each device.
    pub(crate) fn from_shards(
        shape: Shape,
        placement: Option<Arc<Placement>>,
        shards: SmallVec<[RawBuffer; 1]>,
        reserved: &mut [Reservation<'_>],
    ) -> Buffer {
        let mut buffer = Buffer { shape, shards, placement };
        let bytes = device_bytes(&buffer.shard_shape());
        buffer
            .shards
            .iter_mut()
            .zip(reserved)
            .for_each(|(shard, reserved)| shard.counted = reserved.take(bytes));
        buffer
    }

    /// The shape of what each of its devices holds: all of it, unless it is split.
    pub fn shard_shape(&self) -> Shape {
        self.placement.as_ref().map_or_else(|| self.shape.clone(), |it| it.part(&self.shape))
    }

    /// The dtype and axes.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The devices that hold it.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = Device> {
        self.shards.iter().map(|shard| Device { client: shard.client.clone(), index: shard.device })
    }

    /// Blocks until the work that fills the buffer is over, and gives its outcome.
    pub fn wait(&self) -> Result<()> {
        self.shards.iter().try_for_each(|shard| shard.ready()?.wait())
    }

    /// Starts copying the data to the host, and returns at once. A split buffer is gathered.
    pub fn start_download(&self) -> Result<Pending<Array>> {
        match &self.placement {
            Some(placement) => placement.gather(&self.shape, &self.shards),
            None => self.shards[0].download(&self.shape),
        }
    }

    /// Copies the data to the host.
    pub fn to_array(&self) -> Result<Array> {
        match self.placement {
            Some(_) => self.start_download()?.wait(),
            None => self.shards[0].read(&self.shape),
        }
    }

    /// Lends `read` the bytes of [`to_array`](Self::to_array), without a copy if they lie on the host.
    #[doc(hidden)]
    pub fn with_bytes<R>(&self, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        // An array has one spelling for each bool and 4-bit integer.
        let is_plain = self.placement.is_none() && self.shape.dtype().bits() >= 8;
        match is_plain.then(|| self.shards[0].on_host(&self.shape)).flatten() {
            Some(bytes) => Ok(read(bytes)),
            None => Ok(read(self.to_array()?.bytes())),
        }
    }

    /// Gives up a result of a call, for a host array to take its memory, if that holds the bytes of [`to_array`](Self::to_array).
    /// It then no longer counts against the device's limit.
    #[doc(hidden)]
    pub fn into_host_memory(mut self) -> std::result::Result<HostMemory, Box<Buffer>> {
        let dtype = self.shape.dtype();
        let is_plain = self.placement.is_none() && dtype.bits() >= 8;
        let Some(bytes) = is_plain.then(|| self.shards[0].on_host(&self.shape)).flatten() else {
            return Err(Box::new(self));
        };
        let (address, shard) = (bytes.as_ptr().expose_provenance(), &mut self.shards[0]);
        shard.client.devices[shard.device].ledger.release(std::mem::take(&mut shard.counted));
        Ok(HostMemory { address, _buffer: self })
    }

    /// Copies the elements to the host. `T` must be the buffer's own type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(self.to_array()?.to_vec()?)
    }

    /// Copies the only element to the host.
    pub fn item<T: Element>(&self) -> Result<T> {
        Ok(self.to_array()?.item()?)
    }

    /// Makes a whole copy on any device of any platform.
    pub fn copy_to(&self, device: &Device) -> Result<Buffer> {
        let shard = &self.shards[0];
        let (shape, bytes) = (&self.shape, device_bytes(&self.shape));
        let mut reserved = Reservation::new(device, bytes, format_args!("copy {shape}"))?;
        // PJRT copies only between two different devices of one client.
        let direct = self.placement.is_none() && Arc::ptr_eq(&shard.client, &device.client);
        let copy = match direct && !device.holds(shard) {
            true => Buffer::new(shape.clone(), shard.copy_to(device.index)?, &mut reserved),
            false => device.enqueue_reserved(&self.to_array()?, &mut reserved)?,
        };
        copy.wait()?;
        Ok(copy)
    }

    /// Where the first device holds the data. It tells whether an upload or a donation copied.
    pub fn address(&self) -> Result<usize> {
        self.shards[0].address()
    }

    pub(crate) fn shard_on(&self, device: &Device) -> Option<&RawBuffer> {
        self.shards.iter().find(|shard| device.holds(shard))
    }

    /// Leaves its bytes on `device` to a call that consumes it, and that uses them after it is dropped.
    #[inline]
    pub(crate) fn surrender(&mut self, device: &Device, call: &mut Reservation<'_>) {
        if let Some(shard) = self.shards.iter_mut().find(|shard| device.holds(shard)) {
            call.absorb(std::mem::take(&mut shard.counted));
        }
    }

    pub(crate) fn into_pending(self) -> Result<Pending<Buffer>> {
        Ok(Pending::new(self.shards[0].ready()?, Arc::new(()), move || Ok(self)))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {:?}", self.shape, self.devices().collect::<Vec<_>>())
    }
}
