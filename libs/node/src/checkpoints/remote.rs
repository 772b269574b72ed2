//! Pushes checkpoints to the configured bucket, and pulls them from it. Each containerd namespace is a tenant there.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use smolder_config::Config;
pub use smolder_remote::{Collected, Pushed, Summary};
use smolder_remote::{Pull, Repository};
use smolder_store::layout::store::PULLS;
use smolder_store::reserve::Reserve;
use smolder_store::{ignore_not_found, lock_dir};
use smolder_vm_snapshot::{Name, Record, archive};

use super::store::{Store, namespace_of};
use super::transfer::import_from;
use crate::error::{Error, Result, require_root};
use crate::namespace::Namespace;

/// A namespace's checkpoints in the bucket.
pub struct Remote<'a> {
    namespace: &'a Namespace<'a>,
    repository: Repository,
}

impl<'a> Remote<'a> {
    /// Reads the settings and the credentials for the bucket.
    pub fn open(namespace: &'a Namespace<'a>) -> Result<Self> {
        require_root()?;
        let config = namespace.config().remote.as_ref();
        let config =
            config.ok_or_else(|| Error::precondition("no bucket is configured; set url under [remote]"))?;
        let env = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Ok(Self {
            namespace,
            repository: Repository::open(config, &env.collect(), namespace.name().as_str())?,
        })
    }

    /// Stores a checkpoint in the bucket. `progress` is told the bytes done and the bytes in all.
    pub async fn push(&self, name: &str, progress: impl FnMut(u64, u64)) -> Result<Pushed> {
        let name = Name::parse(name)?;
        let store = Store::open(self.namespace.config(), namespace_of(self.namespace, &name))?;
        let checkpoint = store.checkpoints.open(&name)?;
        let Record { origin, image, .. } = checkpoint.record()?;
        let summary = Summary {
            name: name.to_string(),
            created_unix_millis: origin.unix_millis,
            sandbox: origin.sandbox,
            image: image.reference,
            baked: origin.is_baked,
        };
        let source = move |sink: &mut dyn archive::Sink| archive::send(checkpoint, &name.to_string(), sink);
        Ok(smolder_remote::push(&self.repository, summary, source, progress).await?)
    }

    /// Fetches a checkpoint, and keeps it under `local_name`. It is checked as an import is, before its pages are fetched.
    pub async fn pull(
        &self,
        name: &str,
        local_name: &str,
        any_kernel: bool,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<()> {
        let config = self.namespace.config();
        let name = Name::within(None, name)?.to_string();
        let dir = config.root.join(PULLS).join(format!("{}+{name}", self.namespace.name().as_str()));
        let _lock = create_locked(&dir)?;
        let pull = Pull::start(&self.repository, &name, dir.clone())
            .await
            .inspect_err(|_| drop(fs::remove_dir(&dir)))?;
        let reserve = Reserve::new(config);
        let fetch_rest = pull.finish(config.limits.import_size.0, |done, total| {
            if total > 0 {
                progress(done, total);
            }
            reserve.check_free_space()
        });
        let reader = archive::Reader::from_frame(pull.frame())?;
        import_from(self.namespace, reader, Some(local_name), any_kernel, fetch_rest, |_, _| {}).await?;
        Ok(fs::remove_dir_all(&dir)?)
    }

    /// Returns the checkpoints from the oldest on, and an error for each whose manifest cannot be read.
    pub async fn list(&self) -> Result<(Vec<Summary>, Vec<Error>)> {
        let (mut summaries, mut errors) = (Vec::new(), Vec::new());
        for listed in self.repository.list().await? {
            match listed {
                Ok(summary) => summaries.push(summary),
                Err(error) => errors.push(error.into()),
            }
        }
        summaries.sort_by_key(|summary| summary.created_unix_millis);
        Ok((summaries, errors))
    }

    /// Removes a checkpoint from the bucket. [`Self::collect`] then frees its space.
    pub async fn forget(&self, name: &str) -> Result<()> {
        Ok(self.repository.forget(&Name::within(None, name)?.to_string()).await?)
    }

    /// Deletes the chunks that no checkpoint uses. Returns `None` if a push or another collection keeps it from running.
    pub async fn collect(&self) -> Result<Option<Collected>> {
        Ok(smolder_remote::collect(&self.repository).await?)
    }
}

/// Creates a pull's directory unless it exists, and waits until no other pull uses it.
fn create_locked(dir: &Path) -> io::Result<File> {
    loop {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        match lock_dir(dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            locked => return locked,
        }
    }
}

/// Removes what interrupted pulls have fetched.
pub(super) fn remove_abandoned_pulls(config: &Config) -> io::Result<()> {
    let entries = fs::read_dir(config.root.join(PULLS)).into_iter().flatten();
    for dir in entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>()? {
        if let Ok(lock) = File::open(&dir)
            && lock.try_lock().is_ok()
        {
            ignore_not_found(fs::remove_dir_all(dir))?;
        }
    }
    Ok(())
}
