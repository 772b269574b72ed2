//! Tests against a real S3 server. `SEED` chooses the pages, and the requests at which the faults strike.

mod claims;
mod credentials;
mod faults;
mod model;
mod pages;
mod server;

use std::io::ErrorKind;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use self::model::{Model, PAGE, random_bytes};
use self::server::Server;
use crate::repository::CHUNKS;
use crate::{Collected, Pull, Repository};

async fn collect(repository: &Repository) -> std::io::Result<Option<Collected>> {
    crate::collect(repository, || false).await
}

fn seeded() -> fastrand::Rng {
    fastrand::Rng::with_seed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()))
}

async fn chunk_keys(repository: &Repository) -> Vec<Path> {
    repository.objects(CHUNKS).map_ok(|object| object.location).try_collect().await.unwrap()
}

async fn get(repository: &Repository, key: &Path) -> Vec<u8> {
    repository.store().get(key).await.unwrap().bytes().await.unwrap().into()
}

#[tokio::test]
async fn a_child_costs_what_has_changed_and_outlives_its_parent() {
    let (server, mut random) = (Server::start(), seeded());
    for (tenant, key) in [("plain", None), ("encrypted", Some(0xab))] {
        let repository = server.repository(tenant, key);
        let parent = Model::random(&mut random, 20);
        let mut child = parent.clone();
        child.head[0] ^= 1;
        child.files[2].insert(0, random_bytes(&mut random, PAGE));

        let first = parent.push(&repository, "parent").await.unwrap();
        assert_eq!(first.sent_chunks, first.chunks);
        assert_eq!(parent.push(&repository, "parent").await.unwrap().sent_chunks, 0);
        assert_eq!(child.push(&repository, "parent").await.unwrap_err().kind(), ErrorKind::AlreadyExists);
        // These are a chunk of the head, the new page's chunk, and its index.
        assert_eq!(child.push(&repository, "child").await.unwrap().sent_chunks, 3);
        let names: Vec<_> =
            repository.list().await.unwrap().into_iter().map(|listed| listed.unwrap().name).collect();
        assert_eq!(names, ["child", "parent"]);
        parent.check(&repository, "parent").await.unwrap();

        repository.forget("parent").await.unwrap();
        assert_eq!(repository.forget("parent").await.unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(collect(&repository).await.unwrap().unwrap().chunks, 2);
        child.check(&repository, "child").await.unwrap();
        repository.forget("child").await.unwrap();
        collect(&repository).await.unwrap().unwrap();
        assert_eq!(repository.store().list(None).count().await, 0);
    }
}

#[tokio::test]
async fn a_forgotten_checkpoint_stays_whole_for_a_host_that_is_still_fetching_it() {
    let (server, mut random) = (Server::start(), seeded());
    let mut config = server.config();
    config.keep_forgotten = smolder_config::Span(Duration::from_hours(1));
    let repository = server::open(&config, &server::ACCESS_KEY, "tenant");
    let [old, new] = [(); 2].map(|()| Model::random(&mut random, 5));
    old.push(&repository, "a-b").await.unwrap();
    let chunks = tempfile::tempdir().unwrap();
    let pull = Pull::start(&repository, "a-b", chunks.path().into()).await.unwrap();

    repository.forget("a-b").await.unwrap();
    assert_eq!(collect(&repository).await.unwrap().unwrap().chunks, 0);
    new.push(&repository, "a-b").await.unwrap();
    pull.finish(u64::MAX, |_, _| Ok(())).await.unwrap();
    new.check(&repository, "a-b").await.unwrap();

    // A collection succeeds even if a forgotten checkpoint's chunks are damaged.
    repository.forget("a-b").await.unwrap();
    for key in chunk_keys(&repository).await {
        repository.store().put(&key, "damaged".into()).await.unwrap();
    }
    collect(&repository).await.unwrap().unwrap();
    collect(&server.repository("tenant", None)).await.unwrap().unwrap();
    assert_eq!(repository.store().list(None).count().await, 0);
}

#[tokio::test]
async fn no_chunk_is_collected_until_an_unreadable_forgotten_checkpoint_has_expired() {
    let (server, model) = (Server::start(), Model::random(&mut seeded(), 5));
    let open = |key: u8, keep_forgotten| {
        let mut config = server.config();
        config.keep_forgotten = smolder_config::Span(keep_forgotten);
        config.key_file = Some(server.write_file("key", &hex::encode([key; 32])).into());
        server::open(&config, &server::ACCESS_KEY, "tenant")
    };
    let [right, wrong] = [1, 2].map(|key| open(key, Duration::from_hours(1)));
    for (forgetting, collecting) in [(&right, &wrong), (&wrong, &wrong), (&wrong, &right)] {
        model.push(&right, "a").await.unwrap();
        let chunks = chunk_keys(&right).await;
        forgetting.forget("a").await.unwrap();
        let refusal = collect(collecting).await.unwrap_err();
        assert!(
            refusal.to_string().contains(r#""a" is damaged or was encrypted with another key"#),
            "{refusal}"
        );
        assert_eq!(chunk_keys(&right).await, chunks);

        tokio::time::sleep(Duration::from_millis(1100)).await;
        collect(&open(1, Duration::from_secs(1))).await.unwrap().unwrap();
        assert_eq!(right.store().list(None).count().await, 0);
    }
}

#[tokio::test]
async fn tenants_share_nothing_and_a_key_hides_everything() {
    let (server, model) = (Server::start(), Model::random(&mut seeded(), 2));
    let [one, two] = ["one", "two"].map(|tenant| server.repository(tenant, Some(1)));
    for repository in [&one, &two] {
        let pushed = model.push(repository, "a").await.unwrap();
        assert_eq!(pushed.sent_chunks, pushed.chunks);
    }
    let theirs = chunk_keys(&two).await;
    for key in chunk_keys(&one).await {
        assert!(theirs.iter().all(|other| other.filename() != key.filename()));
        assert!(!get(&one, &key).await.windows(16).any(|bytes| *bytes == model.head[100..116]));
    }
    model.push(&server.repository("plain", None), "a").await.unwrap();
    for (tenant, key, words) in [
        ("one", Some(2), "another key"),
        ("one", None, "set remote.key_file"),
        ("plain", Some(1), "is not encrypted"),
    ] {
        let repository = server.repository(tenant, key);
        assert!(model.check(&repository, "a").await.unwrap_err().to_string().contains(words));
        assert!(model.push(&repository, "b").await.unwrap_err().to_string().contains(words));
        assert!(collect(&repository).await.is_err());
    }
    model.check(&one, "a").await.unwrap();
}

#[tokio::test]
async fn of_two_pushes_under_one_name_only_one_succeeds() {
    let (server, mut random) = (Server::start(), seeded());
    let repository = server.repository("t", None);
    let [a, b] = [(); 2].map(|()| Model::random(&mut random, 5));
    match tokio::join!(a.push(&repository, "x"), b.push(&repository, "x")) {
        (Ok(_), Err(_)) => a.check(&repository, "x").await.unwrap(),
        (Err(_), Ok(_)) => b.check(&repository, "x").await.unwrap(),
        outcomes => panic!("{outcomes:?}"),
    }
}

#[tokio::test]
async fn a_collection_goes_through_more_than_one_page_and_spares_foreign_objects() {
    let server = Server::start();
    let repository = server.repository("t", None);
    let foreign = repository.key(CHUNKS, "other").join("0".repeat(64));
    let keys =
        (0..1100).map(|number| repository.key(CHUNKS, &format!("{number:064}"))).chain([foreign.clone()]);
    let put = async |key: Path| drop(repository.store().put(&key, "x".into()).await.unwrap());
    stream::iter(keys).for_each_concurrent(16, put).await;
    assert_eq!(collect(&repository).await.unwrap(), Some(Collected { chunks: 1100, bytes: 1100 }));
    assert_eq!(chunk_keys(&repository).await, [foreign]);
}

#[tokio::test]
async fn a_checkpoint_beyond_the_limit_is_refused_before_its_pages_are_fetched() {
    let (server, dir) = (Server::start(), tempfile::tempdir().unwrap());
    let repository = server.repository("t", None);
    Model::random(&mut seeded(), 50).push(&repository, "a").await.unwrap();
    let pull = Pull::start(&repository, "a", dir.path().into()).await.unwrap();
    assert_eq!(pull.finish(1 << 20, |_, _| Ok(())).await.unwrap_err().kind(), ErrorKind::QuotaExceeded);
    // The head has two chunks, and the files have at most eleven indexes.
    assert!(dir.path().read_dir().unwrap().count() <= 13);
}
