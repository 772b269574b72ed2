//! SIGKILL to the task, which must not wait in line behind calls to a mute guest or a slow client.

use tokio::sync::watch;
use tokio::time::Instant;

use crate::error::{Error, Result};

/// When it was first sent.
#[derive(Clone, Default)]
pub struct Kill(watch::Sender<Option<Instant>>);

impl Kill {
    pub fn send(&self) {
        self.0.send_modify(|sent| *sent = sent.or(Some(Instant::now())));
    }

    pub fn is_sent(&self) -> bool {
        self.0.borrow().is_some()
    }

    pub async fn sent(&self) -> Instant {
        let sent = self.0.subscribe().wait_for(Option::is_some).await.ok().and_then(|sent| *sent);
        sent.expect("the sender is here")
    }

    /// For long work that can be given up. Else the kill would be overdue through no fault of the
    /// guest's, and the container's files be lost with its VM.
    pub async fn cuts_short<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            _ = self.sent() => Err(Error::WrongState("the task is being killed")),
            outcome = work => outcome,
        }
    }
}
