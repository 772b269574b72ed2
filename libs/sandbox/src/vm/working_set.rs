//! Records which pages a guest touches just after a restore.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use smolder_vm_snapshot::memory::working_set;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::task::blocking;

/// The pages that a guest touches within this time after a restore are its working set. They are read ahead when
/// the guest is next restored.
pub const WORKING_SET_WINDOW: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct WorkingSetRecorder {
    task: JoinSet<io::Result<Vec<Range<u64>>>>,
    record_now: Arc<Notify>,
}

impl WorkingSetRecorder {
    pub fn start(vmm_pid: u32, memory: Arc<File>) -> Self {
        let record_now = Arc::new(Notify::new());
        let notified = Arc::clone(&record_now);
        let mut task = JoinSet::new();
        task.spawn(async move {
            let _ = tokio::time::timeout(WORKING_SET_WINDOW, notified.notified()).await;
            blocking(move || working_set::record(vmm_pid, &memory)).await
        });
        Self { task, record_now }
    }

    /// Returns the working set, which is recorded now if its time window has not passed yet.
    pub fn take(&mut self) -> impl Future<Output = Option<Vec<Range<u64>>>> + use<> {
        self.record_now.notify_one();
        let mut task = std::mem::take(&mut self.task);
        async move { task.join_next().await?.ok()?.ok() }
    }
}
