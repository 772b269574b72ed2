//! The protocol between the shim and the guest agent. `agent.proto` describes it.

mod census;
mod frame;

/// The control API, which `control.proto` describes.
#[cfg(feature = "control")]
#[allow(clippy::all, reason = "generated")]
pub mod control {
    include!(concat!(env!("OUT_DIR"), "/smolder.control.v1.rs"));
}

pub use frame::{FrameError, Frames, encode};

include!(concat!(env!("OUT_DIR"), "/smolder.agent.v1.rs"));

pub const VERSION: u32 = 5;
/// The first version whose guests can be rolled back.
pub const CHECKPOINTS_SINCE: u32 = 4;
pub const PORT: u32 = 1024;

/// The process ID whose streams carry the FUSE messages of the bind mounts.
pub const SHARES: u32 = u32::MAX;
/// Where the guest mounts those.
pub const SHARES_DIR: &str = "/shares";
/// And the one for the host's view of the container's root.
pub const ROOTFS_PROXY: u32 = u32::MAX - 1;

/// The most that one [`Data`] message carries.
pub const CHUNK: usize = 32 << 10;
/// How far a sender may run ahead of the receiver's last [`Credit`]. Each stream has its own
/// window, so one that nobody reads holds up no other.
pub const WINDOW: u64 = 256 << 10;
/// How much further output may go at a freeze, so that killing a paused task loses none of it. It is
/// the largest pipe that an unprivileged process can make.
pub const FREEZE_RESERVE: u64 = 1 << 20;
/// And when its process has exited, so that the exit need not wait for a reader.
pub const EXIT_RESERVE: u64 = 2 * FREEZE_RESERVE;

/// Decides when a receiver sends [`Credit`]: often enough to keep the sender going, and no more.
#[derive(Default)]
pub struct FlowControl {
    announced: u64,
}

impl FlowControl {
    /// For a stream of which this much has been passed on.
    pub fn after(announced: u64) -> Self {
        Self { announced }
    }

    pub fn due(&mut self, delivered: u64) -> bool {
        let due = delivered - self.announced >= WINDOW / 4;
        if due {
            self.announced = delivered;
        }
        due
    }
}

/// How many bytes the next [`Data`] may carry.
pub fn allowance(sent: u64, limit: u64) -> usize {
    usize::try_from(limit.saturating_sub(sent)).map_or(CHUNK, |room| room.min(CHUNK))
}
