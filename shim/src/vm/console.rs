//! The last of what Firecracker and the guest's serial console wrote, kept to explain a death.

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

use crate::error::printable;

const KEPT: usize = 16 << 10;

pub struct Console(Option<JoinHandle<Vec<u8>>>);

impl Console {
    pub fn follow(mut output: pipe::Receiver) -> Self {
        Self(Some(tokio::spawn(async move {
            let mut kept = Vec::new();
            while let Ok(1..) = output.read_buf(&mut kept).await {
                kept.drain(..kept.len().saturating_sub(KEPT));
            }
            kept
        })))
    }

    /// For when Firecracker has exited.
    pub async fn last_words(&mut self) -> String {
        let Some(follower) = &mut self.0 else { return String::new() };
        let bytes = follower.await.unwrap_or_default();
        self.0 = None;
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        // A kernel panic ends in a long dump, and says why before it.
        let end =
            lines.iter().position(|line| line.contains("Kernel panic")).map_or(lines.len(), |at| at + 1);
        printable(&lines[end.saturating_sub(4)..end].join(" | "))
    }
}
