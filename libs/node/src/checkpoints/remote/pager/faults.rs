//! Answers a VM's page faults, a chunk at a time.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use smolder_firecracker::GuestMemory;
use smolder_remote::{CHUNK_BYTES, Pages};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Notify;

const CHUNK: u64 = CHUNK_BYTES as u64;
/// Zeros take no memory, so a fault gets many of them at once.
const MAX_ZERO_BYTES: u64 = 2 << 20;
/// A guest has finished its start when it has needed no stored page for this long.
const QUIET_TIME: Duration = Duration::from_secs(2);

pub struct FaultHandler {
    pages: Pages,
    /// The checkpoint's whole memory file, once this host has it.
    local: Arc<OnceLock<File>>,
    /// The chunks that the guest has touched, in order. This is `None` once they have been recorded.
    touched: RefCell<Option<Vec<u64>>>,
    answered: Notify,
}

impl FaultHandler {
    pub fn new(pages: Pages) -> Self {
        Self { pages, local: Arc::default(), touched: Some(Vec::new()).into(), answered: Notify::new() }
    }

    /// Returns the place for the whole memory file. Once that is set, the bucket is no longer used.
    pub fn local_memory(&self) -> Arc<OnceLock<File>> {
        Arc::clone(&self.local)
    }

    /// Serves the Firecracker that has connected last, because a load that fails is tried again in a new process.
    pub async fn serve(&self, listener: UnixListener) -> io::Result<()> {
        let mut socket = listener.accept().await?.0;
        loop {
            socket = tokio::select! {
                served = self.serve_vm(socket) => return served,
                next = listener.accept() => next?.0,
            };
        }
    }

    /// Waits until the guest has begun to run, and has then stopped touching new chunks.
    pub async fn quiet(&self) {
        self.answered.notified().await;
        while tokio::time::timeout(QUIET_TIME, self.answered.notified()).await.is_ok() {}
    }

    /// Stores the chunks that the guest has touched so far as the checkpoint's working set.
    pub async fn record_working_set(&self) -> io::Result<()> {
        self.pages.record_working_set(&self.touched.take().unwrap_or_default()).await
    }

    async fn serve_vm(&self, socket: UnixStream) -> io::Result<()> {
        let memory = GuestMemory::receive(socket).await?;
        let mut answers = FuturesUnordered::new();
        loop {
            tokio::select! {
                offset = memory.next_fault() => answers.push(self.answer(&memory, offset? / CHUNK * CHUNK)),
                Some(answered) = answers.next() => answered?,
            }
        }
    }

    async fn answer(&self, memory: &GuestMemory, offset: u64) -> io::Result<()> {
        let next_data = self.pages.next_data(offset).unwrap_or(u64::MAX);
        if next_data > offset {
            return memory.zero(offset..next_data.min(offset + MAX_ZERO_BYTES)).await;
        }
        self.touched.borrow_mut().iter_mut().for_each(|touched| touched.push(offset));
        memory.copy(offset, &self.read(offset).await?).await?;
        self.answered.notify_one();
        Ok(())
    }

    async fn read(&self, offset: u64) -> io::Result<Vec<u8>> {
        if self.local.get().is_none() {
            let fetched = self.pages.read(offset).await;
            // The pull may have finished meanwhile, and removed the directory of chunks.
            if self.local.get().is_none() {
                return fetched;
            }
        }
        let mut chunk = vec![0; CHUNK_BYTES];
        self.local.wait().read_exact_at(&mut chunk, offset).map(|()| chunk)
    }
}
