//! The last of what Firecracker and the guest's serial console wrote, kept to explain a death.

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use crate::error::printable;

const KEPT: usize = 16 << 10;

pub struct Console(pub watch::Receiver<Vec<u8>>);

impl Console {
    pub fn follow(mut output: pipe::Receiver) -> Self {
        let (sender, console) = watch::channel(Vec::new());
        tokio::spawn(async move {
            let mut chunk = [0; 2048];
            while let Ok(length @ 1..) = output.read(&mut chunk).await {
                sender.send_modify(|kept| {
                    kept.extend(&chunk[..length]);
                    kept.drain(..kept.len().saturating_sub(KEPT));
                });
            }
        });
        Self(console)
    }

    /// For when Firecracker has exited.
    pub async fn last_words(&mut self) -> String {
        while self.0.changed().await.is_ok() {}
        let text = String::from_utf8_lossy(&self.0.borrow()).into_owned();
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        // A kernel panic ends in a long dump, and says why before it.
        let end =
            lines.iter().position(|line| line.contains("Kernel panic")).map_or(lines.len(), |at| at + 1);
        printable(&lines[end.saturating_sub(4)..end].join(" | "))
    }
}
