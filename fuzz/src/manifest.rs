//! Fuzzes a pull. An input is the JSON of a manifest, which is stored with the right digest beside a few real chunks.

use std::io::{self, Read};
use std::sync::Arc;

use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use sha2::{Digest, Sha256};
use smolder_remote::{Pull, Repository, Summary, collect, push};
use smolder_vm_snapshot::archive::Sink;

const KEY: &str = "tenant/checkpoints/a";
/// The digest and the byte `P` come before the manifest's LZ4 block.
const PREFIX_BYTES: usize = 33;
const MAX_BYTES: u64 = 1 << 20;

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

async fn bucket_with_a_checkpoint() -> (Arc<InMemory>, Repository) {
    let store = Arc::new(InMemory::new());
    let repository = Repository::new(store.clone(), "".into(), None, "tenant");
    let source = |sink: &mut dyn Sink| {
        sink.head(b"head", 8192)?;
        for offset in [4096, 1 << 30] {
            sink.run(offset, &[7; 4096])?;
            sink.end_file()?;
        }
        Ok(())
    };
    push(&repository, Summary { name: "a".into(), ..Summary::default() }, source, |_, _| {}).await.unwrap();
    (store, repository)
}

pub fn seeds() -> Vec<Vec<u8>> {
    block_on(async {
        let object =
            bucket_with_a_checkpoint().await.0.get(&KEY.into()).await.unwrap().bytes().await.unwrap();
        vec![lz4_flex::block::decompress(&object[PREFIX_BYTES..], 4096).unwrap()]
    })
}

pub fn run(json: &[u8]) -> bool {
    block_on(async {
        let (store, repository) = bucket_with_a_checkpoint().await;
        let object = [&Sha256::digest(json)[..], b"P", &lz4_flex::block::compress(json)].concat();
        store.put(&KEY.into(), object.into()).await.unwrap();
        assert_eq!(repository.list().await.unwrap().len(), 1);
        let Ok(frame) = pull(&repository).await else { return false };
        // A collection keeps all that a sound checkpoint needs.
        collect(&repository, || false).await.unwrap().unwrap();
        assert!(pull(&repository).await.unwrap() == frame);
        true
    })
}

async fn pull(repository: &Repository) -> io::Result<Vec<u8>> {
    let dir = tempfile::tempdir()?;
    let pull = Pull::start(repository, "a", dir.path().into()).await?;
    let check_progress = |done, total| {
        assert!(done <= total && total <= MAX_BYTES);
        Ok(())
    };
    pull.finish(MAX_BYTES, check_progress).await?;
    let mut frame = Vec::new();
    pull.frame().read_to_end(&mut frame).expect("a finished pull has every chunk");
    Ok(frame)
}
