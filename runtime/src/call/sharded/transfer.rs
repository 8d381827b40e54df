//! Splitting arrays on upload, and gathering them on download.

use std::{fmt, ops::Range, sync::Arc};

use zmlc_shape::AlignedBytes;

use super::Placement;
use crate::{
    Array, Buffer, Device, Pending, Result, Shape, pjrt::RawBuffer, platform::memory::Reservation,
};

/// The same number of bytes on each of some devices.
pub(crate) struct Reservations<'a> {
    devices: &'a [Device],
    pub each: Vec<Reservation<'a>>,
}

impl<'a> Reservations<'a> {
    pub fn new(devices: &'a [Device], bytes: u64, request: fmt::Arguments<'_>) -> Result<Self> {
        let each = devices.iter().map(|device| Reservation::new(device, bytes, request));
        Ok(Reservations { devices, each: each.collect::<Result<_>>()? })
    }

    /// Starts an upload: whole to the one device, or else as `placement` says.
    pub fn upload(&mut self, array: &Array, placement: Option<&Arc<Placement>>) -> Result<Buffer> {
        let Some(placement) = placement else {
            return self.devices[0].enqueue_reserved(array, &mut self.each[0]);
        };
        let mut parts: Vec<Array> = Vec::new();
        for device in 0..placement.devices {
            let known = parts.get(placement.original(device)).cloned();
            parts.push(known.map_or_else(|| placement.cut(array, device), Ok)?);
        }
        self.fill(array.shape(), Some(placement), |device, _| {
            RawBuffer::upload(&device.client, device.index, &parts[device.index])
        })
    }

    /// A buffer whose shard on each device, of the given shape, `make` makes.
    pub fn fill(
        &mut self,
        shape: &Shape,
        placement: Option<&Arc<Placement>>,
        mut make: impl FnMut(&Device, &Shape) -> Result<RawBuffer>,
    ) -> Result<Buffer> {
        let part = placement.map_or_else(|| shape.clone(), |placement| placement.part(shape));
        let shards =
            self.devices.iter().map(|device| make(device, &part)).collect::<Result<_>>()?;
        Ok(Buffer::from_shards(shape.clone(), placement.cloned(), shards, &mut self.each))
    }
}

impl Placement {
    /// The runs of a row-major array's bytes that make up a device's part, in order.
    fn runs(&self, whole: &Shape, device: usize) -> impl Iterator<Item = Range<usize>> {
        let (sizes, corner): (Vec<usize>, _) = (whole.sizes().collect(), self.corner(device));
        let part: Vec<usize> = self.part(whole).sizes().collect();
        // Past the last axis that is cut, a part's elements are adjacent.
        let last = self.cuts.iter().rposition(|&(parts, _)| parts > 1).unwrap_or(0);
        let size = whole.dtype().size();
        let len = size * part.iter().skip(last).product::<usize>();
        let count = if len == 0 { 0 } else { part[..last].iter().product() };
        (0..count).map(move |mut index: usize| {
            let (mut start, mut stride) = (0, size);
            for axis in (0..sizes.len()).rev() {
                start += corner[axis] * part[axis] * stride;
                if axis < last {
                    start += index % part[axis] * stride;
                    index /= part[axis];
                }
                stride *= sizes[axis];
            }
            start..start + len
        })
    }

    fn cut(&self, array: &Array, device: usize) -> Result<Array> {
        let shape = self.part(array.shape());
        let mut runs = self.runs(array.shape(), device).peekable();
        if let Some(only) = runs.next_if(|run| run.len() == shape.byte_size()) {
            return Ok(Array::from_bytes(shape, array.bytes().slice(only))?);
        }
        let (mut bytes, mut at) = (AlignedBytes::zeroed(shape.byte_size())?, 0);
        for run in runs {
            bytes[at..][..run.len()].copy_from_slice(&array.bytes()[run.clone()]);
            at += run.len();
        }
        Ok(Array::from_bytes(shape, bytes)?)
    }

    /// Starts downloading each distinct part, to be joined into an array of shape `whole`.
    pub fn gather(self: &Arc<Self>, whole: &Shape, shards: &[RawBuffer]) -> Result<Pending<Array>> {
        let devices: Vec<usize> = (0..self.devices).filter(|&at| self.original(at) == at).collect();
        let downloads = devices.iter().map(|&device| shards[device].download(&self.part(whole)));
        let (downloads, placement, whole) =
            (downloads.collect::<Result<_>>()?, self.clone(), whole.clone());
        Ok(Pending::join(downloads, move |parts: Vec<Array>| {
            if let [only] = &parts[..] {
                return Ok(only.clone());
            }
            let mut bytes = AlignedBytes::zeroed(whole.byte_size())?;
            for (device, part) in devices.into_iter().zip(parts) {
                let mut at = 0;
                for run in placement.runs(&whole, device) {
                    bytes[run.clone()].copy_from_slice(&part.bytes()[at..][..run.len()]);
                    at += run.len();
                }
            }
            Ok(Array::from_bytes(whole, bytes)?)
        }))
    }
}
