//! The staged directories of container 0. Each is a FUSE filesystem, which a [`helper`] process serves.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::Arc;

use anyhow::Result;
use rustix::event::{EventfdFlags, eventfd};
use smolder_fuse::client::ChangeSignal;
use smolder_fuse::staged::{self, Layers};
use smolder_proto::{SHARES_DIR, Stage};

use crate::overlay::{Overlay, RootAttributes, STAGED};
use crate::shares::mount_fuse;
use crate::{helper, kmsg};

/// What the agent keeps of the staged directories.
#[derive(Default)]
pub struct StagedDirs {
    /// An eventfd to which the helpers write when an upper has grown. Their writes are charged to no container, so no
    /// cgroup would report that memory runs short.
    growth: Option<OwnedFd>,
    /// The numbers of the trees that are mounted.
    mounted: HashSet<u32>,
}

impl StagedDirs {
    /// Mounts a staged directory, unless it is mounted. Its first use waits until the helper is ready.
    pub fn mount(&mut self, Stage { tree, share }: Stage, signal: Arc<ChangeSignal>) -> Result<()> {
        if self.mounted.contains(&tree) {
            return Ok(());
        }
        let growth = match &self.growth {
            Some(growth) => growth,
            None => self.growth.insert(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?),
        };
        // A store to a mapping reaches the upper, and so a save, only when the kernel writes its page back.
        fs::write("/proc/sys/vm/dirty_expire_centisecs", "100")?;
        let overlay = Overlay::new(0, tree);
        let device = mount_fuse(STAGED, &overlay.merged_path())?;
        let [changed, unwatched] = signal.descriptors();
        let kept = [device.as_fd(), growth.as_fd(), changed, unwatched].map(|fd| fd.as_raw_fd());
        helper::spawn(&kept, |_socket| {
            fs::write("/proc/self/oom_score_adj", "-1000")?;
            let layers = open_layers(overlay, share)?;
            std::env::set_current_dir("/proc/self/fd")?;
            let growth = growth.try_clone()?;
            let report_growth =
                move || rustix::io::write(&growth, &1_u64.to_ne_bytes()).map(drop).unwrap_or_default();
            Ok(staged::serve(device, layers, signal, report_growth)?)
        })?;
        self.mounted.insert(tree);
        Ok(())
    }

    /// Returns the descriptor that is readable when an upper has grown since [`Self::take_growth`].
    pub fn growth(&self) -> Option<BorrowedFd<'_>> {
        self.growth.as_ref().map(AsFd::as_fd)
    }

    pub fn take_growth(&self) {
        // The read fails only if nothing has been reported.
        let _ = self.growth().map(|growth| rustix::io::read(growth, &mut [0; 8]));
    }
}

/// Writes the mapped pages of all staged directories to their uppers. This can wait for a share, so only a helper may
/// call it.
pub fn flush_all() {
    for tree in 1.. {
        match staged::flush(Overlay::new(0, tree).merged_path().as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return,
            Err(error) => kmsg::log(&format!("cannot write a staged directory's mapped pages back: {error}")),
            Ok(()) => {}
        }
    }
}

/// Opens the share and the upper. A new upper gets the owner and the mode of the share.
fn open_layers(overlay: Overlay, share: u32) -> Result<Layers> {
    let lower =
        File::options().read(true).custom_flags(libc::O_PATH).open(format!("{SHARES_DIR}/{share}"))?;
    let metadata = lower.metadata()?;
    overlay.create_upper(RootAttributes {
        uid: metadata.uid(),
        gid: metadata.gid(),
        mode: metadata.mode() & 0o7777,
    })?;
    Ok(Layers {
        lower: lower.into(),
        upper: File::open(overlay.upper_path())?.into(),
        work: File::open(overlay.work_path())?.into(),
    })
}
