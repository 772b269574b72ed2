//! Keeps the end of what Firecracker and the guest's serial console wrote, to explain why a VM died.

use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;

const MAX_KEPT_BYTES: usize = 16 << 10;
const TAIL_LINES: usize = 4;

/// The latest output of one Firecracker process. The guest controls it, so it is not safe to show on a terminal.
#[derive(Clone)]
pub struct Console(watch::Receiver<Vec<u8>>);

impl Console {
    /// Reads `output` in a task of its own, until Firecracker closes it.
    pub fn follow(mut output: pipe::Receiver) -> Self {
        let (sender, console) = watch::channel(Vec::new());
        tokio::spawn(async move {
            let mut chunk = [0; 2048];
            while let Ok(length @ 1..) = output.read(&mut chunk).await {
                sender.send_modify(|kept| {
                    kept.extend(&chunk[..length]);
                    kept.drain(..kept.len().saturating_sub(MAX_KEPT_BYTES));
                });
            }
        });
        Self(console)
    }

    /// Returns all the output that is kept.
    pub fn contents(&self) -> Vec<u8> {
        self.0.borrow().clone()
    }

    /// Waits until Firecracker has closed its output, and returns the last few lines joined into one.
    pub async fn tail(&mut self) -> String {
        while self.0.changed().await.is_ok() {}
        let text = String::from_utf8_lossy(&self.0.borrow()).into_owned();
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        // A kernel panic gives its reason first and then a long dump, so the lines up to the reason say more.
        let panic = lines.iter().position(|line| line.contains("Kernel panic"));
        let end = panic.map_or(lines.len(), |index| index + 1);
        lines[end.saturating_sub(TAIL_LINES)..end].join(" | ")
    }
}
