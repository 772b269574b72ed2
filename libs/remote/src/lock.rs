//! Keeps a garbage collection from deleting the chunks of a push whose manifest has not been written yet.
//!
//! Each side writes its own lock and then lists all locks. S3 shows a finished write to every later listing, so at least
//! one side sees the other. A push then waits, and a collection gives way. Pushes do not exclude each other.
//!
//! A holder renews its lock under a new key, and so notices if the old one has been deleted. Each new key sorts after the
//! old one, so a listing that runs meanwhile sees at least one of the two.
//!
//! A lock that has not been renewed for a while, by the store's clock, is stale. Whoever finds a push's stale lock deletes
//! it, and that push then fails. A collection's stale lock is deleted only after [`SIGNATURE_LIFETIME`] more, because until then S3 could
//! still carry out a deletion that the collection has sent. Pushes fail meanwhile.

use std::time::{Duration, SystemTime};

use chrono::{DateTime, Utc};
use futures_util::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::deadline::SIGNATURE_LIFETIME;
use crate::error::{Error, found};
use crate::repository::Repository;

const LOCKS: &str = "locks";
/// How long after its last renewal a lock becomes stale.
pub const LIFETIME: Duration = if cfg!(test) { Duration::from_secs(15) } else { Duration::from_secs(300) };
const RENEWALS_PER_LIFETIME: u32 = 10;
/// S3 has no way to wait for a change, so a push looks this often for the end of a collection.
const WAIT_INTERVAL: Duration = Duration::from_secs(1);
const PUSH: &str = "push";
const COLLECTION: &str = "collection";

/// A lock in the bucket. Dropping this value leaves the lock there.
pub struct Lock<'a> {
    repository: &'a Repository,
    /// The start of the lock's key, which no renewal changes.
    owner: String,
    renewals: u64,
    renewed: SystemTime,
    taken_at: DateTime<Utc>,
}

impl<'a> Lock<'a> {
    /// Waits until no collection is under way.
    pub async fn for_push(repository: &'a Repository) -> Result<Self, Error> {
        let mut lock = Self::write(repository, PUSH).await?;
        if let Err(error) = lock.wait_for_collections().await {
            lock.release().await;
            return Err(error);
        }
        Ok(lock)
    }

    /// Returns `None` if a push or another collection is under way.
    pub async fn for_collection(repository: &'a Repository) -> Result<Option<Self>, Error> {
        let mut lock = Self::write(repository, COLLECTION).await?;
        let is_busy = lock.sees_other("").await;
        if let Ok(false) = is_busy {
            return Ok(Some(lock));
        }
        lock.release().await;
        is_busy.map(|_| None)
    }

    /// Returns when the lock was taken, by the store's clock.
    pub fn taken_at(&self) -> DateTime<Utc> {
        self.taken_at
    }

    /// Returns when the lock becomes stale, unless it is renewed.
    pub fn stale_at(&self) -> SystemTime {
        self.renewed + LIFETIME
    }

    pub async fn renew_if_due(&mut self) -> Result<(), Error> {
        if self.renewed.elapsed().is_ok_and(|age| age < LIFETIME / RENEWALS_PER_LIFETIME) {
            return Ok(());
        }
        self.renew().await
    }

    /// Fails with [`Error::LockLost`] unless the lock has been held without a break.
    pub async fn renew(&mut self) -> Result<(), Error> {
        let old = self.key();
        self.renewals += 1;
        self.renewed = SystemTime::now();
        self.repository.store().put(&self.key(), "".into()).await?;
        found(self.repository.store().head(&old).await)?.ok_or(Error::LockLost)?;
        // An old key that stays is later handled as any stale lock is.
        let _ = self.repository.delete(&old).await;
        Ok(())
    }

    /// A failure is ignored, since the lock then becomes stale.
    pub async fn release(self) {
        let _ = self.repository.delete(&self.key()).await;
    }

    async fn write(repository: &'a Repository, kind: &str) -> Result<Self, Error> {
        let owner = format!("{kind}-{}", smolder_vm_snapshot::random_id());
        let lock = Self {
            repository,
            owner,
            renewals: 0,
            renewed: SystemTime::now(),
            taken_at: DateTime::UNIX_EPOCH,
        };
        repository.store().put(&lock.key(), "".into()).await?;
        Ok(lock)
    }

    async fn wait_for_collections(&mut self) -> Result<(), Error> {
        while self.sees_other(COLLECTION).await? {
            tokio::time::sleep(WAIT_INTERVAL).await;
            self.renew_if_due().await?;
        }
        Ok(())
    }

    fn key(&self) -> Path {
        self.repository.key(LOCKS, &format!("{}-{:012}", self.owner, self.renewals))
    }

    /// Deletes the stale locks, and returns whether another owner has a lock whose key begins with `kind`.
    async fn sees_other(&mut self, kind: &str) -> Result<bool, Error> {
        loop {
            let mut locks: Vec<_> = self.repository.objects(LOCKS).try_collect().await?;
            // Other tools may have put objects here, such as a marker for the directory.
            locks.retain(|lock| {
                lock.location
                    .filename()
                    .is_some_and(|name| name.starts_with(PUSH) || name.starts_with(COLLECTION))
            });
            let own = locks.iter().find(|lock| lock.location == self.key()).ok_or(Error::LockLost)?;
            self.taken_at = own.last_modified;
            let age =
                |modified| own.last_modified.signed_duration_since(modified).to_std().unwrap_or_default();
            let expired: Vec<_> = locks.iter().filter(|lock| age(lock.last_modified) > LIFETIME).collect();
            let is_collection = |key: &Path| key.filename().is_some_and(|name| name.starts_with(COLLECTION));
            let collections = expired.iter().filter(|lock| is_collection(&lock.location));
            let waits = collections
                .filter_map(|lock| (LIFETIME + SIGNATURE_LIFETIME).checked_sub(age(lock.last_modified)));
            if let Some(wait) = waits.max() {
                return Err(Error::StaleCollection { minutes: wait.as_secs() / 60 + 1 });
            }
            if expired.is_empty() {
                let mut names = locks.iter().filter_map(|lock| lock.location.filename());
                return Ok(names.any(|name| name.starts_with(kind) && !name.starts_with(&self.owner)));
            }
            // An owner may renew its lock just before this deletion, so the locks are listed again.
            for lock in expired {
                self.repository.delete(&lock.location).await?;
            }
        }
    }
}
