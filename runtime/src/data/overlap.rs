//! Preparing the next transfer while earlier ones are under way.

use crate::Result;

/// The host memory that uploads of weights may hold at once.
pub(crate) const WINDOW: u64 = 256 << 20;

/// Calls `start` on each item, which prepares it and gives a transfer with its size in bytes, and
/// returns once `wait` has succeeded for them all.
///
/// A transfer holds its host memory until it ends, so the next one is prepared only when at most
/// `window` bytes, or a single transfer, are under way.
pub(crate) fn overlapped<I, T>(
    items: impl IntoIterator<Item = I>,
    window: u64,
    mut start: impl FnMut(I) -> Result<(T, u64)>,
    mut wait: impl FnMut(&T) -> Result<()>,
) -> Result<Vec<T>> {
    let (mut transfers, mut sizes) = (Vec::new(), Vec::new());
    let (mut ended, mut under_way) = (0, 0);
    for item in items {
        while under_way > window && ended + 1 < transfers.len() {
            wait(&transfers[ended])?;
            under_way -= sizes[ended];
            ended += 1;
        }
        let (transfer, bytes) = start(item)?;
        transfers.push(transfer);
        sizes.push(bytes);
        under_way += bytes;
    }
    transfers[ended..].iter().try_for_each(wait)?;
    Ok(transfers)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::overlapped;

    #[test]
    fn preparing_overlaps_transfers_within_the_window() {
        let log = RefCell::new(Vec::new());
        let note = |verb, name| log.borrow_mut().push(format!("{verb} {name}"));
        let items = [('a', 4), ('b', 4), ('c', 4), ('d', 50), ('e', 1), ('f', 1)];
        let start = |(name, bytes)| {
            note("start", name);
            Ok((name, bytes))
        };
        let wait = |&name: &char| {
            note("wait", name);
            Ok(())
        };
        assert_eq!(String::from_iter(overlapped(items, 10, start, wait).unwrap()), "abcdef");
        assert_eq!(
            log.take().join(", "),
            "start a, start b, start c, wait a, start d, wait b, wait c, start e, wait d, start f, \
             wait e, wait f"
        );
    }
}
