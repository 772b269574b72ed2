//! A lock for each key, so that slow work on one snapshot, blob or image holds up no other.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::{Condvar, Mutex};

const NEVER_POISONED: &str = "nothing panics under this lock";

/// Lets one thread at a time hold each key.
#[derive(Default)]
pub struct KeyedMutex<K> {
    held: Mutex<HashSet<K>>,
    released: Condvar,
}

/// Holds one key until it is dropped.
pub struct Guard<'a, K: Eq + Hash> {
    mutex: &'a KeyedMutex<K>,
    key: K,
}

impl<K: Clone + Eq + Hash> KeyedMutex<K> {
    /// Waits until no other thread holds `key`, and takes it.
    pub fn lock(&self, key: K) -> Guard<'_, K> {
        let held = self.held.lock().expect(NEVER_POISONED);
        let mut held = self.released.wait_while(held, |held| held.contains(&key)).expect(NEVER_POISONED);
        held.insert(key.clone());
        Guard { mutex: self, key }
    }
}

impl<K: Eq + Hash> Drop for Guard<'_, K> {
    fn drop(&mut self) {
        self.mutex.held.lock().expect(NEVER_POISONED).remove(&self.key);
        self.mutex.released.notify_all();
    }
}
