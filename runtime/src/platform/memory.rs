//! Counting the bytes that each device holds.

use std::{
    borrow::Cow,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{DType, Device, Error, Result, Shape};

/// A device's memory use in bytes, from [`Device::memory_stats`].
///
/// zmlc counts these itself, in the same way on every platform. A buffer counts in full even if it
/// shares host memory or is still untouched zeros. Programs, and whatever the plugin keeps for
/// itself, do not count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Live buffers, and the temporaries and consumed arguments of calls that are under way.
    pub in_use: u64,
    /// The most that has been in use since the platform was built or [`Device::reset_peak_memory`].
    pub peak: u64,
    /// The [limit](crate::PlatformOptions::memory_limit), if there is one.
    pub limit: Option<u64>,
}

/// What the plugin's own allocator reports of a device, in bytes, from [`Device::allocator_stats`].
///
/// Unlike [`MemoryStats`], it includes padding and the memory of the plugin's libraries that comes
/// from this allocator. A figure that the plugin does not keep is `None`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct AllocatorStats {
    /// What is allocated now.
    pub in_use: u64,
    /// The most that has been. [`Device::reset_peak_memory`] does not lower it.
    pub peak: Option<u64>,
    /// The most that it may allocate.
    pub limit: Option<u64>,
    /// What it has taken from the driver, in use or not.
    pub pool: Option<u64>,
}

/// One device's counters. They guard no data, so relaxed ordering is enough. The alignment keeps
/// them off the cache lines of anything else.
#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct Ledger {
    in_use: AtomicU64,
    peak: AtomicU64,
    limit: Option<u64>,
}

impl Ledger {
    pub fn new(limit: Option<u64>) -> Ledger {
        Ledger { in_use: AtomicU64::new(0), peak: AtomicU64::new(0), limit }
    }

    pub fn stats(&self) -> MemoryStats {
        let in_use = self.in_use.load(Relaxed);
        MemoryStats { in_use, peak: self.peak.load(Relaxed).max(in_use), limit: self.limit }
    }

    pub fn reset_peak(&self) {
        // In two steps, so as not to lose a peak that another thread reaches meanwhile.
        self.peak.store(0, Relaxed);
        self.peak.fetch_max(self.in_use.load(Relaxed), Relaxed);
    }

    /// Counts `bytes` if they fit, and otherwise gives the bytes in use. A refused request never
    /// shows in the count, so it cannot make another one fail.
    #[inline]
    fn acquire(&self, bytes: u64) -> Result<(), u64> {
        let limit = self.limit.unwrap_or(u64::MAX);
        let grow = |in_use: u64| in_use.checked_add(bytes).filter(|&total| total <= limit);
        let total = self.in_use.fetch_update(Relaxed, Relaxed, grow)? + bytes;
        if total > self.peak.load(Relaxed) {
            self.peak.fetch_max(total, Relaxed);
        }
        Ok(())
    }

    #[inline]
    pub fn release(&self, bytes: u64) {
        if bytes != 0 {
            self.in_use.fetch_sub(bytes, Relaxed);
        }
    }
}

/// Counted bytes that no buffer owns. Buffers take theirs from it, and dropping it releases the rest.
pub(crate) struct Reservation<'a> {
    ledger: Cow<'a, Arc<Ledger>>,
    bytes: u64,
}

impl<'a> Reservation<'a> {
    /// `request` completes "cannot ..." in the error.
    #[inline]
    pub fn new(device: &'a Device, bytes: u64, request: fmt::Arguments<'_>) -> Result<Self> {
        let ledger = device.ledger();
        match ledger.acquire(bytes) {
            Ok(()) => Ok(Reservation { ledger: Cow::Borrowed(ledger), bytes }),
            Err(in_use) => Err(refusal(device, request, bytes, in_use)),
        }
    }

    /// Hands over bytes, which the caller must release in the end.
    #[inline]
    pub fn take(&mut self, bytes: u64) -> u64 {
        debug_assert!(bytes <= self.bytes, "{bytes} bytes were not reserved");
        let taken = bytes.min(self.bytes);
        self.bytes -= taken;
        taken
    }

    /// Takes over bytes that are already counted.
    #[inline]
    pub fn absorb(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    pub fn into_owned(mut self) -> Reservation<'static> {
        let ledger = Cow::Owned(Arc::clone(&self.ledger));
        Reservation { ledger, bytes: std::mem::take(&mut self.bytes) }
    }
}

impl Drop for Reservation<'_> {
    #[inline]
    fn drop(&mut self) {
        self.ledger.release(self.bytes);
    }
}

#[cold]
fn refusal(device: &Device, request: fmt::Arguments<'_>, needed: u64, in_use: u64) -> Error {
    Error::MemoryLimit {
        device: device.to_string(),
        request: request.to_string(),
        needed,
        in_use,
        limit: device.ledger().limit.unwrap_or(u64::MAX),
    }
}

/// The bytes that an array takes on a device, where 4-bit integers are packed.
#[inline]
pub(crate) fn device_bytes(shape: &Shape) -> u64 {
    match shape.dtype() {
        DType::I4 | DType::U4 => shape.len().div_ceil(2) as u64,
        _ => shape.byte_size() as u64,
    }
}
