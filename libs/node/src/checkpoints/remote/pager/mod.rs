//! The *pager*: the process that lets one clone start before its checkpoint has arrived.
//!
//! The pager first fetches all of the checkpoint but its memory, and the memory's working set. It then answers the VM's page
//! faults for as long as the VM lives. Meanwhile a thread does an ordinary pull, after which the pages come from the local file.
//! The pagers of one checkpoint share its chunks, and only one of them pulls at a time.

mod faults;
mod fill;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use smolder_config::Config;
use smolder_remote::{Pages, Pull};
use smolder_store::layout::proc_fd_path;
use smolder_vm_snapshot::transfer::{PARTIAL_CHECKPOINT, Report, SOCKET};
use smolder_vm_snapshot::{Checkpoint, Name};
use tokio::net::UnixListener;
use tokio::sync::mpsc;

use self::faults::FaultHandler;
use self::fill::Fill;
use super::cache::Chunks;
use super::{fetch_rest, header_of, repository_of, settings};
use crate::checkpoints::transfer::Import;
use crate::error::{Error, Result};

/// The pull would slow a start down, so it waits for the start to end, but at most for this long.
const MAX_START_TIME: Duration = Duration::from_secs(30);
/// For how long a pager outlives its clone in order to record the working set.
const LAST_RECORD_TIMEOUT: Duration = Duration::from_secs(5);

/// Does [`Job::Page`](super::transfer::Job::Page). `input` has an item for each byte of stdin, and closes with stdin. This fails
/// as soon as the VM needs a page that cannot be fetched.
pub async fn page(
    config: &Config,
    namespace: &str,
    name: &str,
    dir: &Path,
    mut input: mpsc::UnboundedReceiver<()>,
    report: fn(Report),
) -> Result<()> {
    let name = Name::parse(name)?;
    let chunks = Chunks::open(config, namespace, &name)?;
    let prepare = async {
        let pull = Pull::start(&repository_of(config, namespace, &name)?, name.local(), chunks.dir()).await?;
        let pages = prepare(config, namespace, pull.clone(), dir).await?;
        Ok::<_, Error>((pull, pages))
    };
    let (pull, pages) = tokio::select! {
        prepared = prepare => prepared?,
        None = input.recv() => return Ok(()),
    };
    let listener = listen(dir)?;
    let handler = FaultHandler::new(pages);
    let fill =
        Fill { config: config.clone(), namespace: namespace.into(), name, dir: dir.into(), chunks, pull };
    let start_fill = fill.spawn(handler.local_memory(), report);
    report(Report::Ready);

    let follow_start = async {
        let is_running = tokio::select! {
            _ = tokio::time::timeout(MAX_START_TIME, handler.quiet()) => true,
            byte = input.recv() => byte.is_some(),
        };
        if is_running {
            let _ = start_fill.send(());
        }
        // A host may lack the permission to write, and a working set only saves time.
        let _ = tokio::time::timeout(LAST_RECORD_TIMEOUT, handler.record_working_set()).await;
        while input.recv().await.is_some() {}
    };
    tokio::select! {
        served = handler.serve(listener) => Ok(served?),
        () = follow_start => Ok(()),
    }
}

/// Checks the checkpoint against this host, puts all but its memory in `dir`, and fetches its working set.
async fn prepare(config: &Config, namespace: &str, pull: Pull, dir: &Path) -> Result<Pages> {
    let header = header_of(&pull)?;
    let import = Import::check(config, namespace, &header, settings(config)?.any_kernel).await?;
    let mut partial = Checkpoint::create_temporary(dir.join(PARTIAL_CHECKPOINT))?;
    let mut without_memory = pull.clone();
    without_memory.omit(Pages::FILE);
    let (reader, pages) = tokio::try_join!(
        fetch_rest(config, without_memory, &partial, |_, _| {}),
        Pages::open(pull, header.memory_bytes())
    )?;
    import.unpack(reader, &partial, |_, _| {})?;
    // This memory file holds only zeros, and no guest may ever be loaded from it.
    partial.files.remove_memory()?;
    partial.persist();
    Ok(pages)
}

/// Any user may connect to the socket, but only Firecracker's jail gets a link to it.
fn listen(dir: &Path) -> Result<UnixListener> {
    let open_dir = fs::File::open(dir)?;
    let listener = UnixListener::bind(proc_fd_path(&open_dir, SOCKET))?;
    fs::set_permissions(dir.join(SOCKET), Permissions::from_mode(0o666))?;
    Ok(listener)
}
