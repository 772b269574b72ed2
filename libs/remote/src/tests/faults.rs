//! Damage in the bucket, a failing store, killed hosts, and a collection beside a push.

use std::io::ErrorKind;
use std::time::Duration;

use object_store::ObjectStoreExt;

use super::model::Model;
use super::server::{Fault, Server};
use super::{chunk_keys, collect, get, seeded};
use crate::deadline::{self, SIGNATURE_LIFETIME};
use crate::error::Error;
use crate::lock::{LIFETIME, Lock};
use crate::repository::CHECKPOINTS;

#[tokio::test]
async fn no_damaged_object_is_ever_used() {
    let (server, mut random) = (Server::start(), seeded());
    for (tenant, key) in [("plain", None), ("encrypted", Some(7))] {
        let repository = server.repository(tenant, key);
        let model = Model::random(&mut random, 2);
        model.push(&repository, "a").await.unwrap();
        let mut keys = chunk_keys(&repository).await;
        keys.push(repository.key(CHECKPOINTS, "a"));
        for (key, other) in keys.iter().zip(keys.iter().cycle().skip(1)) {
            let sound = get(&repository, key).await;
            let mut altered = sound.clone();
            // An LZ4 block ends with literal bytes, so this changes its contents.
            altered[sound.len() - random.usize(1..5)] ^= 1 << random.u8(..8);
            for damaged in
                [altered, sound[..random.usize(..sound.len())].into(), get(&repository, other).await]
            {
                repository.store().put(key, damaged.into()).await.unwrap();
                let error = model.check(&repository, "a").await.unwrap_err();
                assert!(
                    error.kind() == ErrorKind::InvalidData && error.to_string().contains(key.as_ref()),
                    "{error}"
                );
            }
            repository.delete(key).await.unwrap();
            model.check(&repository, "a").await.unwrap_err();
            model.push(&repository, "a").await.unwrap();
        }
        model.check(&repository, "a").await.unwrap();
    }
}

#[tokio::test]
async fn a_throttled_or_truncated_reply_only_delays_a_transfer() {
    let (server, mut random) = (Server::start(), seeded());
    let repository = server.repository("t", None);
    let model = Model::random(&mut random, 5);
    model.push(&server.repository("counted", None), "a").await.unwrap();
    let requests = server.plan(None);
    // The write of the manifest is the fifth request from the end.
    for (number, fault) in
        [(Fault::Truncate, requests - 4), (Fault::Truncate, random.usize(1..20)), (Fault::Throttle, 1)]
            .into_iter()
            .enumerate()
    {
        let name = number.to_string();
        server.plan(Some(fault));
        model.push(&repository, &name).await.unwrap_or_else(|error| panic!("{fault:?}: {error}"));
        server.plan(Some((fault.0, random.usize(1..15))));
        model.check(&repository, &name).await.unwrap_or_else(|error| panic!("{fault:?}: {error}"));
    }
}

#[tokio::test]
async fn an_interrupted_transfer_goes_on_where_it_stopped() {
    let (server, mut random) = (Server::start(), seeded());
    for is_killed in [false, true] {
        let (repository, dir) =
            (server.repository(&is_killed.to_string(), None), tempfile::tempdir().unwrap());
        let impatient = server.repository_with_timeout(&is_killed.to_string(), None, Duration::from_secs(4));
        let model = Model::random(&mut random, 100);
        let mut interrupt = async |transfer: &mut (dyn Future<Output = bool> + Unpin)| {
            let step = random.usize(60..120);
            server.plan(Some((Fault::CutOff, step)));
            tokio::select! {
                has_succeeded = transfer => assert!(!has_succeeded),
                () = server.await_requests(step), if is_killed => {}
            }
            server.plan(None);
        };
        interrupt(&mut Box::pin(async { model.push(&impatient, "a").await.is_ok() })).await;
        assert!(repository.list().await.unwrap().is_empty());
        let pushed = model.push(&repository, "a").await.unwrap();
        assert!(pushed.sent_chunks < pushed.chunks);

        interrupt(&mut Box::pin(async { model.check_through(&impatient, "a", dir.path()).await.is_ok() }))
            .await;
        std::fs::write(dir.path().read_dir().unwrap().next().unwrap().unwrap().path(), "torn").unwrap();
        model.check_through(&repository, "a", dir.path()).await.unwrap();
        assert!((server.plan(None) as u64) < pushed.chunks);
    }
}

/// The push finds its chunks in the bucket, where they are garbage, so it would lose them to a careless collection.
#[tokio::test]
async fn a_collection_beside_a_push_deletes_none_of_its_chunks() {
    let (server, mut random) = (Server::start(), seeded());
    let repository = server.repository("t", None);
    let model = Model::random(&mut random, 10);
    for push_goes_first in [true, false].repeat(3) {
        model.push(&repository, "a").await.unwrap();
        repository.forget("a").await.unwrap();
        server.plan(None);
        let delays = if push_goes_first { [0, random.usize(..30)] } else { [random.usize(..6), 0] };
        let push = async {
            server.await_requests(delays[0]).await;
            model.push(&repository, "a").await.unwrap()
        };
        let collection = async {
            server.await_requests(delays[1]).await;
            collect(&repository).await.unwrap()
        };
        tokio::join!(push, collection);
        model.check(&repository, "a").await.unwrap();
    }
}

#[tokio::test]
async fn a_lock_expires_and_its_stalled_holder_notices() {
    let server = Server::start();
    let repository = server.repository("t", None);
    let mut stalled = Lock::for_push(&repository).await.unwrap();
    assert_eq!(collect(&repository).await.unwrap(), None);
    tokio::time::sleep(LIFETIME + Duration::from_secs(1)).await;
    assert!(collect(&repository).await.unwrap().is_some());
    assert!(matches!(stalled.renew_if_due().await, Err(Error::LockLost)));
}

#[tokio::test]
async fn a_push_passes_a_stalled_collection_only_when_that_can_delete_no_more() {
    let (server, model) = (Server::start(), Model::random(&mut seeded(), 1));
    let repository = server.repository("t", None);
    let mut stalled = Lock::for_collection(&repository).await.unwrap().unwrap();
    tokio::time::sleep(LIFETIME + Duration::from_secs(1)).await;
    assert_eq!(model.push(&repository, "a").await.unwrap_err().kind(), ErrorKind::ResourceBusy);
    assert!(chunk_keys(&repository).await.is_empty());

    tokio::time::sleep(SIGNATURE_LIFETIME).await;
    model.push(&repository, "a").await.unwrap();
    let chunk = chunk_keys(&repository).await.remove(0);
    deadline::until(stalled.stale_at(), repository.delete(&chunk)).await.unwrap_err();
    assert!(matches!(stalled.renew_if_due().await, Err(Error::LockLost)));
    model.check(&repository, "a").await.unwrap();
}

#[tokio::test]
async fn a_deletion_that_gets_no_answer_is_reported() {
    let server = Server::start();
    let repository = server.repository_with_timeout("t", None, Duration::from_secs(1));
    let key = repository.key(CHECKPOINTS, "a");
    server.plan(Some((Fault::Delay(Duration::from_secs(2)), 1)));
    let deletion = deadline::until(std::time::SystemTime::now() + LIFETIME, repository.delete(&key));
    assert!(matches!(deletion.await, Err(Error::Unanswered)));
}

#[tokio::test]
async fn an_interrupted_collection_leaves_no_lock() {
    let (server, model) = (Server::start(), Model::random(&mut seeded(), 1));
    let repository = server.repository("t", None);
    model.push(&repository, "a").await.unwrap();
    assert_eq!(crate::collect(&repository, || true).await.unwrap_err().kind(), ErrorKind::Interrupted);
    assert!(collect(&repository).await.unwrap().is_some());
}
