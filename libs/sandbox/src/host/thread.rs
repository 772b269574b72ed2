//! Threads for work that changes its thread's namespaces.

use std::io;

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
