//! A sandbox's VM. It only ever starts from a [`Snapshot`], and ends in one or for good.

mod api;
mod console;
mod dump;
mod laps;
mod snapshot;
pub mod template;
mod vmm;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::chown;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use smolder_firecracker::Version;
use smolder_proto::{Request, Wake, request};
use smolder_vm_snapshot::Manifest;
use smolder_vm_snapshot::files::{MEMORY, STATE, image_disk_name, writable_disk_name};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

pub use self::api::DeviceMap;
use self::dump::Changes;
pub use self::dump::{Occasion, Unslept};
pub use self::laps::Timings;
pub use self::snapshot::{Progress, Snapshot};
use self::vmm::Vmm;
use crate::agent::AgentClient;
use crate::error::{Context, Result, blocking};
use crate::host::Host;

/// The pages that a guest touches in this time are read ahead when it next wakes.
const WAKING: Duration = Duration::from_secs(2);

pub struct Vm {
    vmm: Vmm,
    pub firecracker: Version,
    /// The sizes that Firecracker found its writable drives to have.
    pub store_bytes: Vec<u64>,
    changes: Changes,
    touched: JoinSet<io::Result<Vec<Range<u64>>>>,
    sleepy: Arc<Notify>,
}

impl Vm {
    /// Returns a guest that is connected to `link` but still frozen: [`wake`] comes next.
    pub async fn restore(
        snapshot: &Snapshot,
        host: &Host,
        link: &AgentClient,
        laps: &mut Timings,
    ) -> Result<Self> {
        snapshot.ready().await?;
        let (files, memory) = (&snapshot.files, snapshot.files.memory_path());
        let manifest = files.check_page_map().and_then(|()| files.manifest());
        let Manifest { firecracker, pod_slots: slots, writable_disks: stores, .. } =
            manifest.context("read the snapshot")?;
        laps.lap("prepare");
        let mut linked = vec![(files.path(STATE), STATE.into()), (memory.clone(), MEMORY.into())];
        linked.extend((0..=slots).map(|drive| (files.image_disk(drive), image_disk_name(drive))));
        linked.extend((0..stores).map(|store| (files.writable_disk(store), writable_disk_name(store))));
        let lend = |store| {
            chown(files.writable_disk(store), Some(host.uid), None)
                .and_then(|()| Ok(files.writable_disk(store).metadata()?.len()))
        };
        let store_bytes =
            (0..stores).map(lend).collect::<io::Result<_>>().context("give Firecracker its disks")?;
        let mut vmm = Vmm::launch(host, &host.cleanup.cgroup, &files.0, &linked).await?;
        laps.lap("spawn");
        let connected = async {
            let listener = vmm.listen()?;
            vmm.api.load(firecracker, link.timeout()).await?;
            laps.lap("load");
            vmm.accept(&listener, link.timeout()).await
        };
        match connected.await {
            Ok(connection) => link.attach(connection),
            Err(error) => {
                let error = vmm.fail(error).await;
                // Firecracker notices the damage, but does not say which file has it.
                return files.check_state().context("use the snapshot").and(Err(error));
            }
        }
        laps.lap("connect");

        let (mut touched, sleepy) = (JoinSet::new(), Arc::new(Notify::new()));
        let (pid, cut_short) = (vmm.pid(), Arc::clone(&sleepy));
        touched.spawn(async move {
            let _ = tokio::time::timeout(WAKING, cut_short.notified()).await;
            blocking(move || smolder_vm_snapshot::memory::working_set::record(pid, &File::open(memory)?))
                .await
        });
        Ok(Self { vmm, firecracker, store_bytes, changes: Changes::InFirecracker, touched, sleepy })
    }

    /// Puts the image's `disk` in a drive that the guest is not using, and returns its size.
    pub async fn insert(
        &mut self,
        snapshot: &Snapshot,
        drive: u32,
        disk: &Path,
        link: &AgentClient,
    ) -> Result<u64> {
        let linked = snapshot.files.set_image_disk(drive, disk).and_then(|path| {
            self.vmm.replace(&path, &image_disk_name(drive))?;
            Ok(path.metadata()?.len())
        });
        let bytes = linked.context("give the guest the image")?;
        self.vmm.api.reopen_drive(drive, link.timeout()).await.map(|()| bytes)
    }

    pub fn set_oom_score(&self, score: i32) -> Result<()> {
        let path = format!("/proc/{}/oom_score_adj", self.vmm.pid());
        std::fs::write(path, score.to_string()).context("set Firecracker's OOM score")
    }

    /// Returns when Firecracker has exited by itself, with its last words.
    pub async fn died(&mut self) -> String {
        self.vmm.died().await
    }

    /// Stops the guest now. [`Self::end`] waits for that.
    pub fn kill(&mut self) {
        self.vmm.kill();
    }

    pub async fn end(self) {
        self.vmm.end().await;
    }

    /// The last of what Firecracker and the guest's serial console wrote.
    pub fn serial(&self) -> watch::Receiver<Vec<u8>> {
        self.vmm.serial()
    }
}

/// The request that gives a frozen guest the time, fresh randomness and what it missed, and thaws it.
pub fn wake(deferred: Vec<Request>) -> Result<request::Kind> {
    waking(deferred).map(request::Kind::Wake)
}

pub fn waking(deferred: Vec<Request>) -> Result<Wake> {
    let mut entropy = vec![0; 32];
    getrandom(&mut entropy[..], GetRandomFlags::empty()).context("get random bytes")?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let unix_nanos = now.as_nanos().try_into().unwrap_or(u64::MAX);
    Ok(Wake { unix_nanos, entropy, deferred, stay_frozen: false })
}
