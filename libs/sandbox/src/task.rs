//! Helpers for async work on the one thread that runs a sandbox.

use std::pin::{Pin, pin};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::error::{Error, Result};

/// A future that borrows nothing, so that the sandbox's owner can poll it beside other work.
pub(crate) type BoxFuture<T> = Pin<Box<dyn Future<Output = T>>>;

/// Gives `work` up if it takes longer than `limit`. The error then names it as `step`.
pub(crate) async fn with_timeout<T>(
    limit: Duration,
    step: &'static str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, work).await.unwrap_or(Err(Error::Timeout(step, limit)))
}

/// Runs `work` on another thread. Slow file operations go there, and so does every system call on a path that
/// a user has named, since such a path may be on a network filesystem that hangs.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic aborts the process")
}

/// Waits until `deadline`, or for ever if there is none.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

/// Tells slow work that the task is stopping, so that the kill does not have to wait for the work.
#[derive(Clone, Default)]
pub(crate) struct Cancellation(watch::Sender<bool>);

impl Cancellation {
    /// Cancels the work that is running under [`Self::run`], and all later work until [`Self::reset`].
    pub fn cancel(&self) {
        self.0.send_replace(true);
    }

    /// Lets work run again, for a new task.
    pub fn reset(&self) {
        self.0.send_replace(false);
    }

    /// Runs `work`, and drops it if the task is killed first.
    pub async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut is_cancelled = self.0.subscribe();
        tokio::select! {
            biased;
            _ = is_cancelled.wait_for(|&is_cancelled| is_cancelled) => Err(Self::error()),
            result = work => result,
        }
    }

    /// Runs `work`, and drops it if it is still unfinished `grace` after the task was killed.
    pub async fn run_with_grace<T>(&self, grace: Duration, work: impl Future<Output = T>) -> Result<T> {
        let mut work = pin!(work);
        match self.run(async { Ok(work.as_mut().await) }).await {
            Ok(output) => Ok(output),
            Err(cancelled) => tokio::time::timeout(grace, work).await.map_err(|_| cancelled),
        }
    }

    /// Returns the error with which cancelled work fails.
    pub fn error() -> Error {
        Error::WrongState("the task is stopping")
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn after_a_kill_only_work_that_ends_within_its_grace_is_finished() {
        let [short, grace, long] = [1, 2, 3].map(Duration::from_secs);
        let cancellation = Cancellation::default();
        assert!(cancellation.run_with_grace(grace, sleep(long)).await.is_ok());
        cancellation.cancel();
        assert!(cancellation.run_with_grace(grace, sleep(short)).await.is_ok());
        assert!(cancellation.run_with_grace(grace, sleep(long)).await.is_err());
    }
}
