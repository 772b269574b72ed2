//! Threads for work that changes its thread's namespaces.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

/// The network namespace of a process.
#[derive(Clone)]
pub struct NetworkNamespace(Arc<OwnedFd>);

impl NetworkNamespace {
    pub(super) fn of(pidfd: OwnedFd) -> Self {
        Self(pidfd.into())
    }

    /// Runs `work` on a new thread in the namespace.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let pidfd = Arc::clone(&self.0);
        on_own_thread(move || {
            move_into_thread_name_spaces(pidfd.as_fd(), ThreadNameSpaceType::NETWORK)?;
            work()
        })
        .await
    }
}

/// Runs `work` on a new thread, which ends with it.
///
/// Work that enters another namespace must not use a pooled thread, because later work would inherit the namespace.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, result) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || sender.send(work()))?;
    result.await.expect("a panic aborts the shim")
}
