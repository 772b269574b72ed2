//! Memory that is fetched chunk by chunk.

use super::model::{Model, PAGE};
use super::seeded;
use super::server::{Fault, Server};
use crate::{CHUNK_BYTES, Pages, Pull, Repository};

/// Returns the pages with the directory of their chunks.
async fn open(repository: &Repository) -> (Pages, tempfile::TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let pull = Pull::start(repository, "a", dir.path().into()).await.unwrap();
    (Pages::open(pull, 2 << 30).await.unwrap(), dir)
}

fn chunk_of(offset: u64) -> u64 {
    offset - offset % CHUNK_BYTES as u64
}

#[tokio::test]
async fn each_page_is_right_or_fails_and_the_working_set_needs_no_further_request() {
    let (server, model) = (Server::start(), Model::random(&mut seeded(), 10));
    for (tenant, key) in [("plain", None), ("encrypted", Some(1))] {
        let repository = server.repository(tenant, key);
        model.push(&repository, "a").await.unwrap();
        let memory = &model.files[Pages::FILE];
        let first = chunk_of(*memory.keys().next().unwrap());

        let (pages, _dir) = open(&repository).await;
        server.plan(Some((Fault::Alter, 1)));
        assert!(pages.read(first).await.unwrap_err().to_string().contains("/chunks/"));
        server.plan(None);
        assert_eq!(pages.next_data(0), Some(first));
        for (&offset, page) in memory {
            let start = usize::try_from(offset - chunk_of(offset)).unwrap();
            assert!(pages.read(chunk_of(offset)).await.unwrap()[start..][..PAGE] == page[..], "at {offset}");
        }
        pages.record_working_set(&[first]).await.unwrap();

        let (pages, _dir) = open(&repository).await;
        server.plan(None);
        pages.read(first).await.unwrap();
        assert_eq!(server.plan(None), 0);
    }
}
