//! The responses that later requests may go on from. They are held in memory, and each key has its own.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, PoisonError},
};

use axum::http::StatusCode;
use serde_json::value::RawValue;

use crate::{
    failure::{Answer, Failure},
    options::Tenant,
};

/// What an entry, or one of its turns, counts for beside its text.
const OVERHEAD: usize = 64;

pub(super) struct Stored {
    pub response: Box<RawValue>,
    /// Its whole conversation, without the instructions. Later responses share these.
    pub turns: Vec<Arc<RawValue>>,
}

impl Stored {
    fn size(&self) -> usize {
        self.response.get().len()
            + self.turns.iter().map(|it| it.get().len() + OVERHEAD).sum::<usize>()
            + 4 * OVERHEAD
    }
}

/// Those of one key.
#[derive(Default)]
struct Shelf {
    /// Each with the time of its last use.
    entries: HashMap<String, (u64, Arc<Stored>)>,
    by_use: BTreeMap<u64, String>,
    clock: u64,
    bytes: usize,
}

impl Shelf {
    fn remove(&mut self, id: &str) -> Option<Arc<Stored>> {
        let (used, stored) = self.entries.remove(id)?;
        self.by_use.remove(&used);
        self.bytes -= stored.size();
        Some(stored)
    }

    fn insert(&mut self, id: &str, stored: Arc<Stored>) {
        (self.clock, self.bytes) = (self.clock + 1, self.bytes + stored.size());
        self.by_use.insert(self.clock, id.into());
        self.entries.insert(id.into(), (self.clock, stored));
    }
}

pub(crate) struct Store {
    /// The most bytes for each key.
    limit: usize,
    shelves: Mutex<HashMap<usize, Shelf>>,
}

impl Store {
    pub fn new(limit: usize) -> Store {
        Store { limit, shelves: Mutex::default() }
    }

    fn with<T>(&self, tenant: Tenant, work: impl FnOnce(&mut Shelf) -> T) -> T {
        work(
            self.shelves
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(tenant.0)
                .or_default(),
        )
    }

    /// Makes room by dropping those that have been unused for longest. It says whether this one fits at all.
    pub(super) fn put(&self, tenant: Tenant, id: &str, stored: Stored) -> bool {
        let Some(room) = self.limit.checked_sub(stored.size()) else { return false };
        self.with(tenant, |shelf| {
            while shelf.bytes > room
                && let Some((_, oldest)) = shelf.by_use.pop_first()
            {
                shelf.remove(&oldest);
            }
            shelf.insert(id, stored.into());
        });
        true
    }

    pub(super) fn get(&self, tenant: Tenant, id: &str) -> Answer<Arc<Stored>> {
        self.with(tenant, |shelf| shelf.remove(id).inspect(|it| shelf.insert(id, it.clone())))
            .ok_or_else(|| missing(id))
    }

    pub(super) fn delete(&self, tenant: Tenant, id: &str) -> Answer<()> {
        self.with(tenant, |shelf| shelf.remove(id)).map(drop).ok_or_else(|| missing(id))
    }
}

fn missing(id: &str) -> Failure {
    let message = format!(
        "there is no response `{id:.100}`: it was not stored here with this key, or has made room for newer ones"
    );
    Failure::new(StatusCode::NOT_FOUND, message)
}

#[test]
fn each_key_keeps_those_that_it_used_last() {
    let (store, [ada, bob]) = (Store::new(600), [0, 1].map(Tenant));
    let stored = |len: usize| Stored {
        response: RawValue::from_string("1".repeat(len)).unwrap(),
        turns: Vec::new(),
    };
    assert!(
        store.put(ada, "a", stored(9))
            && store.put(ada, "b", stored(9))
            && store.put(bob, "x", stored(300))
    );
    assert!(
        store.get(ada, "a").is_ok()
            && store.put(ada, "c", stored(9))
            && !store.put(ada, "d", stored(400))
    );
    assert_eq!(
        ["a", "b", "c", "d", "x"].map(|id| store.get(ada, id).is_ok()),
        [true, false, true, false, false]
    );
    assert!(
        store.delete(ada, "x").is_err()
            && store.delete(bob, "x").is_ok()
            && store.get(bob, "x").is_err()
    );
}
