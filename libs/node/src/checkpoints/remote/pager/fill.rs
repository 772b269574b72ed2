//! Pulls the whole checkpoint behind a clone that is running already.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use smolder_config::Config;
use smolder_remote::Pull;
use smolder_vm_snapshot::files::{CACHED, MEMORY};
use smolder_vm_snapshot::transfer::Report;
use smolder_vm_snapshot::{Checkpoint, Name, SnapshotDir};

use crate::checkpoints::remote::cache::{self, Chunks};
use crate::checkpoints::remote::{fetch_rest, header_of, is_same, repository_of, settings};
use crate::checkpoints::store::Store;
use crate::checkpoints::transfer::Import;
use crate::error::Result;

const RETRY_DELAY: Duration = Duration::from_secs(10);

pub struct Fill {
    pub config: Config,
    pub namespace: String,
    pub name: Name,
    /// The pager's directory, which gets links to the memory.
    pub dir: PathBuf,
    pub chunks: Chunks,
    pub pull: Pull,
}

impl Fill {
    /// Starts a thread for the pull, because unpacking blocks and page faults must not wait for it. The pull begins when
    /// the caller sends a message on the returned channel.
    pub fn spawn(self, memory: Arc<OnceLock<File>>, report: fn(Report)) -> mpsc::Sender<()> {
        let (start, started) = mpsc::channel();
        std::thread::spawn(move || {
            // A clone that ends before the pull begins leaves its chunks, so the ceiling is enforced now as well.
            let _ = block_on(self.make_room());
            if started.recv().is_err() {
                return;
            }
            let file = loop {
                match block_on(self.fill()) {
                    Ok(file) => break file,
                    Err(error) => report(Report::Delayed(error.to_string())),
                }
                std::thread::sleep(RETRY_DELAY);
            };
            memory.get_or_init(|| file);
            let _ = self.chunks.remove_unless_used();
            report(Report::Complete);
        });
        start
    }

    /// Returns the memory file. The checkpoint is kept for later clones if the cache has room and its name is free.
    async fn fill(&self) -> Result<File> {
        let _turn = self.chunks.wait_for_turn()?;
        let header = header_of(&self.pull)?;
        if let Ok(local) = Store::open(&self.config, &self.namespace)?.checkpoints.open(&self.name)
            && is_same(&local, &header)?
        {
            local.make_loadable()?;
            return self.link_memory(&local);
        }
        let has_room = self.make_room().await?;
        let import = Import::check(&self.config, &self.namespace, &header, true).await?;
        let temporary = import.checkpoints().create_temporary()?;
        let pull =
            self.pull.clone().with_repository(repository_of(&self.config, &self.namespace, &self.name)?);
        import.unpack(fetch_rest(&self.config, pull, &temporary, |_, _| {}).await?, &temporary, |_, _| {})?;
        let memory = self.link_memory(&temporary)?;
        if has_room {
            File::create(temporary.files.path(CACHED))?;
            // The clone has its memory, whether or not the checkpoint can be kept.
            let _ = import.commit(temporary, &self.name).await;
        }
        Ok(memory)
    }

    /// Returns whether the cache has room for the checkpoint.
    async fn make_room(&self) -> Result<bool> {
        let limit = settings(&self.config)?.cache_size.0;
        let rest = limit.checked_sub(header_of(&self.pull)?.page_bytes);
        Ok(cache::shrink(&self.config, &self.chunks, rest.unwrap_or(limit)).await? && rest.is_some())
    }

    fn link_memory(&self, checkpoint: &Checkpoint) -> Result<File> {
        checkpoint.files.link_memory_into(&SnapshotDir(self.dir.clone()))?;
        Ok(File::open(self.dir.join(MEMORY))?)
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
