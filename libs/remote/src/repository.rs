//! One tenant's part of the bucket, and the reading and writing of its single objects.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use smolder_config::RemoteConfig;

use crate::codec::{Codec, DAMAGED, Id, Key, max_object_bytes};
use crate::error::{Error, found};
use crate::manifest::{CHUNK_BYTES, MAX_MANIFEST_BYTES, Manifest, Summary};
use crate::s3;

/// How many requests one operation has under way at once.
pub const CONCURRENCY: usize = 16;
pub const CHECKPOINTS: &str = "checkpoints";
pub const CHUNKS: &str = "chunks";

/// The checkpoints of one tenant in a bucket.
#[derive(Clone)]
pub struct Repository {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    codec: Codec,
    manifest_codec: Codec,
}

impl Repository {
    /// Prepares the use of a tenant's repository, and makes no request. `env` has the variables of the AWS tools.
    pub fn open(config: &RemoteConfig, env: &BTreeMap<String, String>, tenant: &str) -> io::Result<Self> {
        let key = config.key_file.as_deref().map(read_key).transpose()?;
        let (store, prefix) = s3::open(config, env)?;
        Ok(Self::new(Arc::new(store), prefix, key.as_ref(), tenant))
    }

    /// Names a tenant's repository beneath `prefix` in any store.
    pub fn new(store: Arc<dyn ObjectStore>, prefix: Path, key: Option<&Key>, tenant: &str) -> Self {
        Self {
            store,
            prefix: prefix.join(tenant),
            codec: Codec::new(key, tenant, CHUNKS),
            manifest_codec: Codec::new(key, tenant, CHECKPOINTS),
        }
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

    /// Removes a checkpoint. Its chunks stay until [`collect`](crate::collect) runs.
    pub async fn forget(&self, name: &str) -> io::Result<()> {
        let key = self.key(CHECKPOINTS, name);
        // S3 reports success for the deletion of an object that does not exist.
        found(self.store.head(&key).await)?.ok_or_else(|| Error::NotFound(name.into()))?;
        Ok(self.delete(&key).await?)
    }

    pub(crate) fn store(&self) -> &dyn ObjectStore {
        &self.store
    }

    pub(crate) fn codec(&self) -> &Codec {
        &self.codec
    }

    pub(crate) fn key(&self, directory: &str, name: &str) -> Path {
        self.prefix.clone().join(directory).join(name)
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

    /// A manifest's object begins with its ID, since its key is the checkpoint's name.
    pub(crate) async fn manifest(&self, name: &str) -> Result<Option<Manifest>, Error> {
        let key = self.key(CHECKPOINTS, name);
        let Some(object) = self.download(&key, MAX_MANIFEST_BYTES).await? else { return Ok(None) };
        let (id, object) = object.split_first_chunk().ok_or_else(|| damaged(&key, DAMAGED))?;
        let json =
            self.manifest_codec.decode(Id(*id), object, MAX_MANIFEST_BYTES).map_err(
                |problem| match problem {
                    DAMAGED => damaged(&key, problem),
                    problem => Error::OtherKey { key: key.to_string(), problem },
                },
            )?;
        let problem = "is not this checkpoint's manifest, or is that of a later release";
        Manifest::parse(&json, name).map(Some).ok_or_else(|| damaged(&key, problem))
    }

    /// Returns false, and writes nothing, if a manifest of this name exists.
    pub(crate) async fn create_manifest(&self, manifest: &Manifest) -> Result<bool, Error> {
        let json = serde_json::to_vec(manifest).expect("a manifest can be serialized");
        if json.len() > MAX_MANIFEST_BYTES {
            return Err(Error::TooLarge);
        }
        let id = self.manifest_codec.id(&json);
        let object = [&id.0[..], &self.manifest_codec.encode(id, &json)].concat();
        let key = self.key(CHECKPOINTS, &manifest.summary.name);
        match self.store.put_opts(&key, object.into(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            written => Ok(written.map(|_| true)?),
        }
    }

    /// Returns a chunk's object, which has not been checked.
    pub(crate) async fn download_chunk(&self, id: Id) -> Result<Vec<u8>, Error> {
        let key = self.chunk_key(id);
        self.download(&key, CHUNK_BYTES).await?.ok_or_else(|| damaged(&key, "is missing"))
    }

    /// Checks a chunk's object, and returns its contents.
    pub(crate) fn decode_chunk(&self, id: Id, object: &[u8]) -> Result<Vec<u8>, Error> {
        let decoded = self.codec.decode(id, object, CHUNK_BYTES);
        let whole = decoded
            .and_then(|contents| if contents.len() == CHUNK_BYTES { Ok(contents) } else { Err(DAMAGED) });
        whole.map_err(|problem| damaged(&self.chunk_key(id), problem))
    }

    /// Fails if the object is too long to hold `max_bytes` of contents.
    async fn download(&self, key: &Path, max_bytes: usize) -> Result<Option<Vec<u8>>, Error> {
        let Some(response) = found(self.store.get(key).await)? else { return Ok(None) };
        let mut pieces = response.into_stream();
        let mut object = Vec::new();
        while let Some(piece) = pieces.next().await {
            object.extend_from_slice(&piece?);
            if object.len() > max_object_bytes(max_bytes) {
                return Err(damaged(key, DAMAGED));
            }
        }
        Ok(Some(object))
    }
}

fn damaged(key: &Path, problem: &'static str) -> Error {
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
