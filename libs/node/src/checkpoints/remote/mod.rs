//! Uses the configured bucket. Each containerd namespace is a tenant there, and so is each Kubernetes namespace.
//!
//! | Module | Job |
//! |---|---|
//! | This one | `push`, `pull`, and the listing and removal of the bucket's checkpoints |
//! | `cache` | The chunks and the checkpoints that this host keeps only to save fetching them again |
//! | `pager` | Starting a clone before its checkpoint has arrived |
//! | `revalidation` | Checking a cached checkpoint against the bucket |
//! | [`sleepers`] | Moving a sleeping sandbox's memory to the bucket and back |
//! | [`states`] | The states of pods that have `smolder.resume` |

mod cache;
mod pager;
mod revalidation;
pub mod sleepers;
pub mod states;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use smolder_config::{Config, RemoteConfig};
pub use smolder_remote::{Collected, Pushed, Summary};
use smolder_remote::{Pull, Repository};
use smolder_store::ignore_not_found;
use smolder_store::reserve::Reserve;
use smolder_vm_snapshot::archive::{self, Header};
use smolder_vm_snapshot::files::CACHED;
pub use smolder_vm_snapshot::transfer;
use smolder_vm_snapshot::{Checkpoint, Name, Record};

use self::cache::Chunks;
pub(super) use self::cache::remove_unused_chunks;
pub use self::pager::page;
pub use self::revalidation::revalidate;
use super::store::{Store, namespace_of};
use super::transfer::{Import, name_for};
use crate::error::{Error, Result, require_root};
use crate::namespace::{KUBERNETES_NAMESPACE, Namespace};

/// A namespace's checkpoints in the bucket.
pub struct Remote<'a> {
    namespace: &'a Namespace<'a>,
}

impl<'a> Remote<'a> {
    /// Fails unless a bucket is configured.
    pub fn open(namespace: &'a Namespace<'a>) -> Result<Self> {
        settings(namespace.config()).map(|_| Self { namespace })
    }

    /// Stores a checkpoint in the bucket. `progress` is told the bytes done and the bytes in all.
    pub async fn push(&self, name: &str, progress: impl FnMut(u64, u64)) -> Result<Pushed> {
        let name = Name::parse(name)?;
        let store = Store::open(self.namespace.config(), namespace_of(self.namespace, &name))?;
        push(&self.repository_of(&name)?, name.local(), store.checkpoints.open(&name)?, &name, progress).await
    }

    /// Fetches a checkpoint, and returns its name on this host. It is checked as an import is, before its pages are fetched.
    pub async fn pull(
        &self,
        name: &str,
        local_name: &str,
        any_kernel: bool,
        progress: impl FnMut(u64, u64),
    ) -> Result<String> {
        let config = self.namespace.config();
        let name = Name::parse(name)?;
        let chunks = Chunks::open(config, namespace_of(self.namespace, &name), &name)?;
        let _turn = chunks.wait_for_turn()?;
        let pull = Pull::start(&self.repository_of(&name)?, name.local(), chunks.dir()).await?;
        let header = header_of(&pull)?;
        let local_name = name_for(&header, Some(local_name))?;
        let import =
            Import::check(config, namespace_of(self.namespace, &local_name), &header, any_kernel).await?;
        match import.checkpoints().open(&local_name) {
            // The user has now asked for the checkpoint, so the cache may no longer remove it.
            Ok(cached) if cached.files.path(CACHED).exists() && is_same(&cached, &header)? => {
                ignore_not_found(std::fs::remove_file(cached.files.path(CACHED)))?;
                cached.files.sync_dir()?;
            }
            other => {
                // A cached checkpoint with other contents is out of date. It cannot be removed while it is open.
                drop(other);
                cache::remove_checkpoint(
                    &Store::open(config, namespace_of(self.namespace, &local_name))?,
                    &local_name,
                )
                .await?;
                import.checkpoints().check_free(&local_name)?;
                let temporary = import.create_temporary(&header)?;
                import.unpack(
                    fetch_rest(config, pull, &temporary, progress).await?,
                    &temporary,
                    |_, _| {},
                )?;
                import.commit(temporary, &local_name).await?;
            }
        }
        chunks.remove_unless_used()?;
        Ok(local_name.to_string())
    }

    /// Returns the checkpoints from the oldest on, and an error for each whose manifest cannot be read.
    pub async fn list(&self) -> Result<(Vec<Summary>, Vec<Error>)> {
        let mut summaries = Vec::new();
        let mut errors = Vec::new();
        for (prefix, repository) in self.repositories().await? {
            for listed in repository.list().await? {
                match listed {
                    Ok(summary) => {
                        summaries.push(Summary { name: format!("{prefix}{}", summary.name), ..summary })
                    }
                    Err(error) => errors.push(error.into()),
                }
            }
        }
        summaries.sort_by_key(|summary| summary.created_unix_millis);
        Ok((summaries, errors))
    }

    /// Removes a checkpoint from the bucket. [`Self::collect`] then frees its space.
    pub async fn forget(&self, name: &str) -> Result<()> {
        let name = Name::parse(name)?;
        Ok(self.repository_of(&name)?.forget(name.local()).await?)
    }

    /// Deletes the chunks that no checkpoint uses, in the repositories of the checkpoints `names`. With no names, those are all of the
    /// namespace's repositories. Returns `None` if a push or another collection has kept it from running in one of them. This
    /// stops early once `is_interrupted` returns true.
    pub async fn collect(
        &self,
        names: &[String],
        is_interrupted: impl Fn() -> bool,
    ) -> Result<Option<Collected>> {
        let mut repositories = if names.is_empty() { self.repositories().await? } else { BTreeMap::new() };
        for name in names.iter().filter_map(|name| Name::parse(name).ok()) {
            repositories.insert(name.kubernetes.clone().unwrap_or_default(), self.repository_of(&name)?);
        }
        let mut total = Some(Collected::default());
        let mut first_failure = None;
        for (prefix, repository) in &repositories {
            let collected = match smolder_remote::collect(repository, &is_interrupted).await {
                // One Kubernetes namespace's damaged manifest or stale lock must not stop the others' collections.
                Err(error) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::ResourceBusy) => {
                    first_failure.get_or_insert_with(|| match prefix.trim_end_matches('/') {
                        "" => Error::from(error),
                        namespace => Error::from(error)
                            .context(format_args!("in the Kubernetes namespace {namespace}")),
                    });
                    continue;
                }
                collected => collected?,
            };
            total = total
                .zip(collected)
                .map(|(a, b)| Collected { chunks: a.chunks + b.chunks, bytes: a.bytes + b.bytes });
        }
        first_failure.map_or(Ok(total), Err)
    }

    fn repository_of(&self, name: &Name) -> Result<Repository> {
        repository_of(self.namespace.config(), namespace_of(self.namespace, name), name)
    }

    /// Returns the namespace's repositories, each by the text that the names of its checkpoints begin with.
    async fn repositories(&self) -> Result<BTreeMap<String, Repository>> {
        let namespace = self.namespace.name().as_str();
        let own = open_repository(self.namespace.config(), namespace)?;
        let pod_namespaces =
            if namespace == KUBERNETES_NAMESPACE { own.pod_namespaces().await? } else { Vec::new() };
        let of_pods = pod_namespaces.iter().map(|name| (format!("{name}/"), own.of_pods(name)));
        Ok(of_pods.chain([(String::new(), own.clone())]).collect())
    }
}

fn settings(config: &Config) -> Result<&RemoteConfig> {
    require_root()?;
    config
        .remote
        .as_ref()
        .ok_or_else(|| Error::precondition("no bucket is configured; set url under [remote]"))
}

/// Reads the settings and the credentials for a containerd namespace's part of the bucket.
fn open_repository(config: &Config, namespace: &str) -> Result<Repository> {
    let env = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    Ok(Repository::open(settings(config)?, &env.collect(), namespace)?)
}

/// Opens the repository that holds the checkpoint `name`.
fn repository_of(config: &Config, namespace: &str, name: &Name) -> Result<Repository> {
    let repository = open_repository(config, namespace)?;
    Ok(name.kubernetes.as_ref().map_or(repository.clone(), |kubernetes| repository.of_pods(kubernetes)))
}

/// Stores the checkpoint `name` in a repository, as `stored_name`.
async fn push(
    repository: &Repository,
    stored_name: &str,
    checkpoint: Checkpoint,
    name: &Name,
    progress: impl FnMut(u64, u64),
) -> Result<Pushed> {
    let summary = summary_of(&checkpoint.record()?, stored_name);
    let name = name.to_string();
    let source = move |sink: &mut dyn archive::Sink| archive::send(checkpoint, &name, sink);
    Ok(smolder_remote::push(repository, summary, source, progress).await?)
}

fn summary_of(record: &Record, stored_name: &str) -> Summary {
    Summary {
        name: stored_name.into(),
        created_unix_millis: record.origin.unix_millis,
        sandbox: record.origin.sandbox.clone(),
        image: record.image.reference.clone(),
        baked: record.origin.is_baked,
    }
}

fn header_of(pull: &Pull) -> io::Result<Header> {
    Ok(archive::Reader::from_frame(pull.frame())?.header)
}

/// Returns whether `checkpoint` is the one that `header` describes. A lineage ends with a random ID and a count.
fn is_same(checkpoint: &Checkpoint, header: &Header) -> io::Result<bool> {
    let identity = |record: &Record| (record.metadata.lineage.clone(), record.origin.unix_millis);
    Ok(identity(&checkpoint.record()?) == identity(&header.record))
}

/// Fetches all that unpacking into `temporary` needs, and returns the reader for that.
async fn fetch_rest(
    config: &Config,
    mut pull: Pull,
    temporary: &Checkpoint,
    progress: impl FnMut(u64, u64),
) -> io::Result<archive::Reader<Box<dyn io::Read>>> {
    if let Some(modules) = header_of(&pull)?.share_modules(temporary, config)? {
        pull.omit(modules);
    }
    finish_pull(config, &pull, progress).await?;
    archive::Reader::from_frame(Box::new(pull.frame()))
}

/// Fetches the remaining chunks of a pull, within `limits.import_size` and the disk's reserve.
async fn finish_pull(config: &Config, pull: &Pull, mut progress: impl FnMut(u64, u64)) -> io::Result<()> {
    let reserve = Reserve::new(config);
    let proceed = |done, total| {
        if total > 0 {
            progress(done, total);
        }
        reserve.check_free_space()
    };
    pull.finish(config.limits.import_size.0, proceed).await
}
