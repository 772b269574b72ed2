//! Credit-based flow control for the streams between the shim and the guest agent.

/// The most bytes that one [`crate::Data`] message of a process's stream carries.
pub const MAX_DATA_BYTES: usize = 32 << 10;
/// How many bytes a sender may run ahead of the receiver's last [`crate::Credit`]. Each stream has its own
/// window, so a stream that nobody reads holds up no other.
pub const WINDOW: u64 = 256 << 10;
/// How far output may exceed the window when the guest is quiesced, so that killing a paused task loses
/// no output. The value is the size of the largest pipe that an unprivileged process can make.
pub const QUIESCE_RESERVE: u64 = 1 << 20;
/// How far output may exceed the window when its process has exited, so that the report of the exit need
/// not wait for a reader.
pub const EXIT_RESERVE: u64 = 2 * QUIESCE_RESERVE;

/// Decides when a receiver sends [`crate::Credit`]: often enough to keep the sender going, and no more.
#[derive(Default)]
pub struct FlowControl {
    /// The count of delivered bytes that the sender was last told.
    announced: u64,
}

impl FlowControl {
    /// Resumes a stream whose sender knows that `announced` bytes have been delivered.
    pub fn after(announced: u64) -> Self {
        Self { announced }
    }

    /// Returns whether the receiver must send credit, now that it has delivered `delivered` bytes in all.
    pub fn due(&mut self, delivered: u64) -> bool {
        let due = delivered - self.announced >= WINDOW / 4;
        if due {
            self.announced = delivered;
        }
        due
    }
}

/// Returns how many bytes the next [`crate::Data`] may carry, on a stream that has reached the offset `sent`
/// and may go up to the offset `limit`.
pub fn allowance(sent: u64, limit: u64) -> usize {
    usize::try_from(limit.saturating_sub(sent)).map_or(MAX_DATA_BYTES, |room| room.min(MAX_DATA_BYTES))
}
