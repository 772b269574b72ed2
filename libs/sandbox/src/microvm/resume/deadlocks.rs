//! Finds new containers that wait for a file lock of a container from the pod's state.
//!
//! Kubelet starts a pod's other containers only when its init containers have ended. Until then those other containers stay frozen with
//! their locks, so an init container would wait for ever. It cannot be given the lock either, because the frozen process would go on
//! as if it still had that lock.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use smolder_proto::LockWait;
use tokio::time::Instant;

use super::held::HeldContainers;
use crate::agent::AgentClient;
use crate::backend::Deadlock;
use crate::error::Result;
use crate::shares::FileServer;

/// The time between two searches. A wait counts only if two searches in a row find it, because kubelet may be about to start the
/// container that has the lock. The guest has no event for such a wait, so it must be searched for.
const INTERVAL: Duration = Duration::from_secs(10);

/// The schedule of the searches, and what the last one has found.
#[derive(Default)]
pub struct DeadlockWatch {
    due_at: Option<Instant>,
    waits: Rc<RefCell<Vec<LockWait>>>,
}

impl DeadlockWatch {
    /// Begins the searches, because a new container starts beside frozen ones. They end when no container of the state is frozen.
    pub fn start(&mut self) {
        self.due_at.get_or_insert(Instant::now() + INTERVAL);
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.due_at
    }

    /// Schedules the next search, and returns a future that does this one.
    pub fn search(
        &mut self,
        held: &HeldContainers,
        agent: AgentClient,
        file_server: Option<&FileServer>,
    ) -> impl Future<Output = Result<Vec<Deadlock>>> + use<> {
        self.due_at = held.has_waiting().then(|| Instant::now() + INTERVAL);
        let frozen = held.iter().filter(|held| !held.is_own);
        let names: BTreeMap<_, _> =
            frozen.map(|held| (held.record.number, held.record.name.clone())).collect();
        let last_waits = Rc::clone(&self.waits);
        let restored_locks = file_server.map(FileServer::restored_locks);
        async move {
            let mut waits = agent.find_lock_waits().await?;
            let locked = match restored_locks.filter(|_| !waits.is_empty()) {
                Some(restored_locks) => restored_locks.await?,
                None => Vec::new(),
            };
            waits.retain(|wait| {
                names.contains_key(&wait.holder)
                    && wait.share_inode.is_none_or(|inode| locked.contains(&inode))
            });
            let earlier = last_waits.replace(waits.clone());
            let lasting = waits.iter().filter(|wait| earlier.iter().any(|earlier| goes_on(earlier, wait)));
            let by_container: BTreeMap<_, _> = lasting.map(|wait| (wait.container, wait)).collect();
            Ok(by_container.values().map(|wait| describe(wait, &names[&wait.holder])).collect())
        }
    }
}

/// Returns whether the same thread is still blocked, or the container has tried again since the `earlier` search and has not given up.
fn goes_on(earlier: &LockWait, wait: &LockWait) -> bool {
    let is_same = *wait
        == LockWait {
            failures: wait.failures,
            has_stopped_retrying: wait.has_stopped_retrying,
            ..earlier.clone()
        };
    is_same && (wait.thread != 0 || (wait.failures > earlier.failures && !wait.has_stopped_retrying))
}

fn describe(wait: &LockWait, holder: &str) -> Deadlock {
    let explanation = format!(
        "this container is killed, because it waits for a lock on {:.200?}, and the last pod's frozen container {holder:.100?} holds that \
         lock; to start that container afresh, name it in smolder.resume.except",
        wait.path
    );
    Deadlock { container: wait.container, explanation }
}
