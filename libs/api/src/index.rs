//! The namespace and the due time of every sandbox. This is only a cache of the records, and is rebuilt at each start.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::{Notify, OwnedMutexGuard};

use crate::record::Record;

#[derive(Default)]
pub struct Index {
    entries: Mutex<HashMap<String, Entry>>,
    changed: Notify,
    locks: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

struct Entry {
    namespace: String,
    due_unix_millis: Option<u64>,
}

impl Index {
    pub fn set(&self, namespace: &str, record: &Record) {
        self.set_within(namespace, record, usize::MAX);
    }

    /// Adds or updates a sandbox, unless the namespace has `limit` others. Returns whether it has done so.
    pub fn set_within(&self, namespace: &str, record: &Record, limit: usize) -> bool {
        let mut entries = lock(&self.entries);
        let others = entries.iter().filter(|(id, entry)| entry.namespace == namespace && **id != record.id);
        if limit <= entries.len() && others.count() >= limit {
            return false;
        }
        entries.insert(
            record.id.clone(),
            Entry { namespace: namespace.into(), due_unix_millis: record.due_unix_millis() },
        );
        self.changed.notify_one();
        true
    }

    pub fn remove(&self, id: &str) {
        lock(&self.entries).remove(id);
    }

    pub fn namespace_of(&self, id: &str) -> Option<String> {
        lock(&self.entries).get(id).map(|entry| entry.namespace.clone())
    }

    pub fn ids_in(&self, namespace: &str) -> Vec<String> {
        lock(&self.entries)
            .iter()
            .filter(|(_, entry)| entry.namespace == namespace)
            .map(|(id, _)| id.clone())
            .collect()
    }

    /// Returns the namespace and the ID of each sandbox that is due at `now`, and makes each due again at `retry_at`.
    pub fn take_due(&self, now: u64, retry_at: u64) -> Vec<(String, String)> {
        let mut due = Vec::new();
        for (id, entry) in lock(&self.entries).iter_mut() {
            if let Some(time) = entry.due_unix_millis.as_mut().filter(|time| **time <= now) {
                *time = retry_at;
                due.push((entry.namespace.clone(), id.clone()));
            }
        }
        due
    }

    pub fn next_due(&self) -> Option<u64> {
        lock(&self.entries).values().filter_map(|entry| entry.due_unix_millis).min()
    }

    /// Waits until a due time may have changed.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Waits until no other request changes the state or the record of this sandbox.
    pub async fn lock_sandbox(&self, namespace: &str, id: &str) -> OwnedMutexGuard<()> {
        let mutex = {
            let mut locks = lock(&self.locks);
            locks.retain(|_, mutex| mutex.strong_count() > 0);
            let slot = locks.entry(format!("{namespace}/{id}")).or_default();
            let mutex = slot.upgrade().unwrap_or_default();
            *slot = Arc::downgrade(&mutex);
            mutex
        };
        mutex.lock_owned().await
    }
}

/// Locks a map. No change to one can be left half done, so a panic elsewhere does not matter.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
