//! Letting a plugin read the caller's memory where it lies.

use std::sync::mpsc::{Receiver, Sender, channel};

use crate::{Array, Bytes, Result, Shape};

/// Up to this many bytes, a copy costs less than a loan.
pub(crate) const SMALL: usize = 4096;

/// Its drop waits until nothing has any of its arrays. A plugin may let go of them some time after a call.
#[derive(Default)]
pub(crate) struct Loans(Option<(Sender<()>, Receiver<()>)>);

struct Loan {
    bytes: &'static [u8],
    _open: Sender<()>,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self.bytes
    }
}

impl Loans {
    /// Runs `body` with a way to make arrays of memory that outlives it. It must not return one, or what shares one's memory.
    pub fn scope<'a, R>(
        body: impl FnOnce(&mut dyn FnMut(Shape, &'a [u8]) -> Result<Array>) -> R,
    ) -> R {
        let mut loans = Loans::default();
        body(&mut |shape, bytes| {
            if bytes.len() <= SMALL {
                return Ok(Array::from_bytes(shape, Bytes::copy_from_slice(bytes))?);
            }
            // SAFETY: `loans` is dropped before `'a` ends, and waits for this to be dropped.
            let bytes = unsafe { std::mem::transmute::<&'a [u8], &'static [u8]>(bytes) };
            let _open = loans.0.get_or_insert_with(channel).0.clone();
            Ok(Array::from_bytes(shape, Bytes::from_owner(Loan { bytes, _open }))?)
        })
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        if let Some((own, closed)) = self.0.take() {
            drop(own);
            let _ = closed.recv();
        }
    }
}
