//! What keeps a sandbox awake, and wakes it from standby.

use tokio::sync::watch;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeReason {
    Packet,
    Exec,
    /// On a process's stdin, or room for output that was held up.
    Input,
    Signal,
    /// The host looks at the container's files.
    Files,
    /// A process was ending as the guest froze.
    Exit,
    Request,
    Resume,
    Start,
    Rollback,
}

/// Any number of them come out as the latest.
pub type Activity = watch::Sender<Option<(WakeReason, Instant)>>;

impl WakeReason {
    pub fn report(self, stirs: &Activity) {
        stirs.send_replace(Some((self, Instant::now())));
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
