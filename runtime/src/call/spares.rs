//! Using the CPU's buffers for small inputs again. Making and destroying one is a fifth of a small call.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Array, Buffer, Bytes, Device, PlatformKind, Result, Shape};

use super::loan::SMALL;

const MOST: usize = 16;

/// A buffer that only the calls of one entry read, one at a time.
pub(crate) struct Spare {
    pub buffer: Buffer,
    address: usize,
}

pub(crate) struct Spares {
    device: Device,
    idle: Mutex<Vec<Spare>>,
}

impl Spares {
    /// `None` unless its memory is the host's.
    pub fn on(device: Device) -> Option<Spares> {
        (device.platform_kind() == PlatformKind::Cpu)
            .then(|| Spares { device, idle: Mutex::default() })
    }

    /// One that holds `bytes`, if they are few and a device stores them as they are.
    pub fn filled(&self, shape: &Shape, bytes: &[u8]) -> Result<Option<Spare>> {
        if !(1..=SMALL).contains(&bytes.len())
            || bytes.len() != shape.byte_size()
            || shape.dtype().bits() < 8
        {
            return Ok(None);
        }
        let mut idle = self.idle();
        if let Some(at) = idle.iter().position(|it| it.buffer.shape() == shape) {
            let spare = idle.swap_remove(at);
            let start = std::ptr::with_exposed_provenance_mut(spare.address);
            // SAFETY: that many bytes lie there in row-major order, in memory that was made for this buffer alone. The calls that read it are over.
            unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
            return Ok(Some(spare));
        }
        drop(idle);
        let buffer = self
            .device
            .upload(&Array::from_bytes(shape.clone(), Bytes::copy_from_slice(bytes))?)?;
        Ok(Some(Spare { address: buffer.address()?, buffer }))
    }

    /// Only once the call that it was lent to has succeeded. After a failure, a program may still be running.
    pub fn give_back(&self, spare: Spare) {
        let mut idle = self.idle();
        // The oldest make way for the shapes that are in use now.
        let _oldest = (idle.len() == MOST).then(|| idle.remove(0));
        idle.push(spare);
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Spare>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
