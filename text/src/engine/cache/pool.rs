//! The units of one group of caches: pages of keys and values, or slots for recurrent states.

use std::{collections::BTreeSet, ops::Range};

use crate::settings::CacheKind;

/// The stamp of a unit that nobody is expected to want again.
pub(super) const EXPENDABLE: u64 = 0;

#[derive(Clone)]
pub(super) struct Pool {
    pub kind: CacheKind,
    /// How many unused units it keeps for later prompts, before it reuses them instead of touching new memory.
    keeps: usize,
    /// Those that were never used.
    fresh: Range<usize>,
    /// Those that hold nothing.
    pub free: BTreeSet<usize>,
    /// The nodes whose unit no sequence uses, by when it was left.
    pub unused: BTreeSet<(u64, usize)>,
}

/// Where the next unit comes from.
pub(super) enum Next {
    Unit(usize),
    /// This node must give up its own.
    Evict(usize),
}

impl Pool {
    pub fn new(kind: CacheKind, units: usize, keeps: usize) -> Pool {
        let (free, unused) = Default::default();
        Pool { kind, keeps, fresh: kind.first_unit()..units, free, unused }
    }

    /// How many more units sequences can take.
    pub fn available(&self) -> usize {
        self.fresh.len() + self.free.len() + self.unused.len()
    }

    pub fn next(&mut self) -> Option<Next> {
        if let Some(unit) = self.free.pop_first() {
            return Some(Next::Unit(unit));
        }
        let is_full = self.fresh.is_empty() || self.unused.len() > self.keeps;
        match self.unused.first() {
            Some(&(stamp, node)) if is_full || stamp == EXPENDABLE => Some(Next::Evict(node)),
            _ => self.fresh.next().map(Next::Unit),
        }
    }
}
