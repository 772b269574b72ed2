//! What keeps a sandbox awake, and what wakes it from standby.

use tokio::sync::watch;
use tokio::time::Instant;

/// Why a sandbox is woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeReason {
    /// A packet or a forwarded connection arrived.
    Packet,
    /// A process or a pod container is being added or started.
    Exec,
    /// A process has input, its terminal was resized, or its client has made room for output that was held up.
    Input,
    /// A process is being sent a signal.
    Signal,
    /// A program on the host is reading or writing the container's files.
    Files,
    /// A process was exiting when the guest froze, and its exit status has yet to be collected.
    Exit,
    /// A timer of one of the guest's processes has fallen due.
    Timer,
    /// A client asked for a wake, or for something else that needs a running guest.
    Request,
    /// A paused task is being resumed.
    Resume,
    /// A new task starts from an existing snapshot.
    Start,
    /// The sandbox goes back to a checkpoint.
    Rollback,
}

impl WakeReason {
    /// Returns the name that the control API and the log use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Packet => "packet",
            Self::Exec => "exec",
            Self::Input => "input",
            Self::Signal => "signal",
            Self::Files => "files",
            Self::Exit => "exit",
            Self::Timer => "timer",
            Self::Request => "request",
            Self::Resume => "resume",
            Self::Start => "start",
            Self::Rollback => "rollback",
        }
    }

    /// Records that the guest is needed now, for this reason.
    pub(crate) fn report(self, activity: &Activity) {
        activity.0.send_replace(Some((self, Instant::now())));
    }
}

/// What has last kept a running sandbox out of standby.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AwakeReason {
    /// The guest has started or woken only recently.
    #[default]
    Start,
    Cpu,
    /// A process has written to an attached client.
    Output,
    /// A container has been asked to stop, and has not done so yet.
    Stopping,
    /// A process holds the sandbox awake.
    Hold,
    /// Part of the guest's memory is still only in the bucket.
    Paging,
    /// Something has happened that would also wake a sleeping sandbox.
    Activity(WakeReason),
}

impl AwakeReason {
    /// Returns the name that the control API uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Cpu => "cpu",
            Self::Output => "output",
            Self::Stopping => "stopping",
            Self::Hold => "hold",
            Self::Paging => "paging",
            Self::Activity(reason) => reason.name(),
        }
    }
}

/// The latest cause on which something needed the guest. All clones of this value share one record.
#[derive(Clone, Default)]
pub(crate) struct Activity(watch::Sender<Option<(WakeReason, Instant)>>);

impl Activity {
    /// Returns why and when the guest was last needed.
    pub fn latest(&self) -> Option<(WakeReason, Instant)> {
        *self.0.borrow()
    }

    /// Waits until the guest has been needed at some time after `since`, and returns the latest reason.
    pub async fn after(&self, since: Instant) -> WakeReason {
        let mut reports = self.0.subscribe();
        let report = reports.wait_for(|report| report.is_some_and(|(_, time)| time > since)).await;
        report.ok().and_then(|report| *report).expect("`self` is a sender, and a report has come").0
    }
}
