//! One tenant's part of the bucket, and the reading and writing of its single objects.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use serde::Serialize;
use smolder_config::RemoteConfig;

use crate::codec::{Codec, DAMAGED, Id, Key, max_object_bytes};
use crate::error::{Error, found};
use crate::manifest::{CHUNK_BYTES, MAX_MANIFEST_BYTES, Manifest, Summary};
use crate::{forgotten, s3};

/// How many requests one operation has under way at once.
pub const CONCURRENCY: usize = 16;
pub const CHECKPOINTS: &str = "checkpoints";
pub const CHUNKS: &str = "chunks";
pub const WORKING_SETS: &str = "working-sets";
const PODS: &str = "pods";
const SLEEPERS: &str = "sleepers";

/// The checkpoints of one tenant in a bucket.
#[derive(Clone)]
pub struct Repository {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    /// The repository's path beneath the configured prefix, from which its keys are derived.
    tenant: String,
    key: Option<Key>,
    codec: Codec,
    keep_forgotten: Duration,
}

impl Repository {
    /// Prepares the use of a tenant's repository, and makes no request. `env` has the variables of the AWS tools.
    pub fn open(config: &RemoteConfig, env: &BTreeMap<String, String>, tenant: &str) -> io::Result<Self> {
        let key = config.key_file.as_deref().map(read_key).transpose()?;
        let (store, prefix) = s3::open(config, env)?;
        Ok(Self {
            keep_forgotten: config.keep_forgotten.0,
            ..Self::new(Arc::new(store), prefix, key.as_ref(), tenant)
        })
    }

    /// Names a tenant's repository beneath `prefix` in any store.
    pub fn new(store: Arc<dyn ObjectStore>, prefix: Path, key: Option<&Key>, tenant: &str) -> Self {
        Self {
            store,
            prefix: prefix.join(tenant),
            tenant: tenant.into(),
            key: key.copied(),
            codec: Codec::new(key, tenant, CHUNKS),
            keep_forgotten: Duration::ZERO,
        }
    }

    /// Returns the repository for the checkpoints of a Kubernetes namespace.
    pub fn of_pods(&self, namespace: &str) -> Self {
        self.child(PODS, namespace)
    }

    /// Returns the Kubernetes namespaces that have a repository.
    pub async fn pod_namespaces(&self) -> io::Result<Vec<String>> {
        let pods = self.prefix.clone().join(PODS);
        let listing = self.store.list_with_delimiter(Some(&pods)).await.map_err(Error::Store)?;
        Ok(listing.common_prefixes.iter().filter_map(Path::filename).map(Into::into).collect())
    }

    /// Returns the repository for the memory of one sleeping sandbox.
    pub fn of_sleeper(&self, id: &str) -> Self {
        self.child(SLEEPERS, id)
    }

    /// Deletes the whole repository. Nobody else may be writing to it.
    pub async fn purge(&self) -> io::Result<()> {
        let keys = self.store.list(Some(&self.prefix)).map_ok(|object| object.location);
        let deleted = self.store.delete_stream(keys.boxed()).try_for_each(async |_| Ok(())).await;
        Ok(deleted.map_err(Error::Store)?)
    }

    pub(crate) fn child(&self, directory: &str, name: &str) -> Self {
        let tenant = format!("{}/{directory}/{name}", self.tenant);
        let codec = Codec::new(self.key.as_ref(), &tenant, CHUNKS);
        Self { prefix: self.key(directory, name), tenant, codec, ..self.clone() }
    }

    /// Returns each checkpoint's summary, or why its manifest cannot be read, in order of name.
    pub async fn list(&self) -> io::Result<Vec<io::Result<Summary>>> {
        let read = async |object: ObjectMeta| match self
            .manifest(object.location.filename().unwrap_or_default())
            .await
        {
            Err(error @ (Error::Damaged { .. } | Error::OtherKey { .. })) => Ok(Some(Err(error.into()))),
            read => Ok::<_, Error>(read?.map(|manifest| Ok(manifest.summary))),
        };
        let summaries: Vec<_> =
            self.objects(CHECKPOINTS).map_ok(read).try_buffered(CONCURRENCY).try_collect().await?;
        Ok(summaries.into_iter().flatten().collect())
    }

    /// Returns a checkpoint's summary, if the repository has the checkpoint.
    pub async fn summary(&self, name: &str) -> io::Result<Option<Summary>> {
        Ok(self.manifest(name).await?.map(|manifest| manifest.summary))
    }

    /// Removes a checkpoint. Its chunks stay for `remote.keep_forgotten`, and then until [`collect`](crate::collect) runs.
    pub async fn forget(&self, name: &str) -> io::Result<()> {
        let key = self.key(CHECKPOINTS, name);
        // S3 reports success for the deletion of an object that does not exist.
        found(self.store.head(&key).await)?.ok_or_else(|| Error::NotFound(name.into()))?;
        forgotten::keep(self, name).await?;
        self.delete(&self.key(WORKING_SETS, name)).await?;
        Ok(self.delete(&key).await?)
    }

    pub(crate) fn store(&self) -> &dyn ObjectStore {
        &self.store
    }

    pub(crate) fn keep_forgotten(&self) -> Duration {
        self.keep_forgotten
    }

    pub(crate) fn codec(&self) -> &Codec {
        &self.codec
    }

    pub(crate) fn key(&self, directory: &str, name: &str) -> Path {
        name.split('/').fold(self.prefix.clone().join(directory), Path::join)
    }

    pub(crate) fn chunk_key(&self, id: Id) -> Path {
        self.key(CHUNKS, &id.to_string())
    }

    /// Lists a directory of the repository, a page at a time.
    pub(crate) fn objects(
        &self,
        directory: &str,
    ) -> impl futures_util::Stream<Item = Result<ObjectMeta, Error>> + Unpin {
        self.store.list(Some(&self.prefix.clone().join(directory))).err_into()
    }

    pub(crate) async fn delete(&self, key: &Path) -> Result<(), Error> {
        found(self.store.delete(key).await).map(drop)
    }

    pub(crate) async fn manifest(&self, name: &str) -> Result<Option<Manifest>, Error> {
        let Some((json, _)) = self.get_document(CHECKPOINTS, name).await? else { return Ok(None) };
        let problem = "is not this checkpoint's manifest, or is that of a later release";
        Manifest::parse(&json, name).map(Some).ok_or_else(|| damaged(&self.key(CHECKPOINTS, name), problem))
    }

    /// Returns false, and writes nothing, if a manifest of this name exists.
    pub(crate) async fn create_manifest(&self, manifest: &Manifest) -> Result<bool, Error> {
        self.put_document(CHECKPOINTS, &manifest.summary.name, manifest, PutMode::Create).await
    }

    /// Returns the JSON and the version of a *document*: an object whose key is a name. It begins with its ID.
    pub(crate) async fn get_document(
        &self,
        directory: &str,
        name: &str,
    ) -> Result<Option<(Vec<u8>, UpdateVersion)>, Error> {
        let key = self.key(directory, name);
        let Some((object, version)) = self.download(&key, MAX_MANIFEST_BYTES).await? else { return Ok(None) };
        let (id, object) = object.split_first_chunk().ok_or_else(|| damaged(&key, DAMAGED))?;
        match self.document_codec(directory).decode(Id(*id), object, MAX_MANIFEST_BYTES) {
            Ok(json) => Ok(Some((json, version))),
            Err(DAMAGED) => Err(damaged(&key, DAMAGED)),
            Err(problem) => Err(Error::OtherKey { key: key.to_string(), problem }),
        }
    }

    /// Returns false, and writes nothing, if the condition in `mode` does not hold.
    pub(crate) async fn put_document(
        &self,
        directory: &str,
        name: &str,
        document: &impl Serialize,
        mode: PutMode,
    ) -> Result<bool, Error> {
        let json = serde_json::to_vec(document).expect("a document can be serialized");
        if json.len() > MAX_MANIFEST_BYTES {
            return Err(Error::TooLarge);
        }
        let codec = self.document_codec(directory);
        let id = codec.id(&json);
        let object = [&id.0[..], &codec.encode(id, &json)].concat();
        match self.store.put_opts(&self.key(directory, name), object.into(), mode.into()).await {
            Err(object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. }) => {
                Ok(false)
            }
            written => Ok(written.map(|_| true)?),
        }
    }

    fn document_codec(&self, directory: &str) -> Codec {
        Codec::new(self.key.as_ref(), &self.tenant, directory)
    }

    /// Returns a chunk's object, which has not been checked.
    pub(crate) async fn download_chunk(&self, id: Id) -> Result<Vec<u8>, Error> {
        let key = self.chunk_key(id);
        Ok(self.download(&key, CHUNK_BYTES).await?.ok_or_else(|| damaged(&key, "is missing"))?.0)
    }

    /// Checks a chunk's object, and returns its contents.
    pub(crate) fn decode_chunk(&self, id: Id, object: &[u8]) -> Result<Vec<u8>, Error> {
        let decoded = self.codec.decode(id, object, CHUNK_BYTES);
        let whole = decoded
            .and_then(|contents| if contents.len() == CHUNK_BYTES { Ok(contents) } else { Err(DAMAGED) });
        whole.map_err(|problem| damaged(&self.chunk_key(id), problem))
    }

    /// Fails if the object is too long to hold `max_bytes` of contents.
    async fn download(
        &self,
        key: &Path,
        max_bytes: usize,
    ) -> Result<Option<(Vec<u8>, UpdateVersion)>, Error> {
        let Some(response) = found(self.store.get(key).await)? else { return Ok(None) };
        let version = UpdateVersion { e_tag: response.meta.e_tag.clone(), version: None };
        let mut pieces = response.into_stream();
        let mut object = Vec::new();
        while let Some(piece) = pieces.next().await {
            object.extend_from_slice(&piece?);
            if object.len() > max_object_bytes(max_bytes) {
                return Err(damaged(key, DAMAGED));
            }
        }
        Ok(Some((object, version)))
    }
}

pub fn damaged(key: &Path, problem: &'static str) -> Error {
    Error::Damaged { key: key.to_string(), problem }
}

fn read_key(path: &std::path::Path) -> Result<Key, Error> {
    let refusal = |cause: &dyn std::fmt::Display| {
        Error::Settings(format!("cannot use the key in {}: {cause}", path.display()))
    };
    let text = std::fs::read_to_string(path).map_err(|error| refusal(&error))?;
    let mut key = Key::default();
    let decoded = hex::decode_to_slice(text.trim_start_matches('\u{feff}').trim(), &mut key);
    decoded.map_err(|_| refusal(&"it must be 64 hexadecimal digits, as from `openssl rand -hex 32`"))?;
    Ok(key)
}
