//! The operations on checkpoints. A sandbox's shim makes a checkpoint. The other operations work directly on the
//! checkpoint store, since a checkpoint outlives its sandbox.

mod log;
mod lookup;
mod prune;
pub mod remote;
mod store;
mod transfer;

use smolder_proto::control::CheckpointResponse;
use smolder_vm_snapshot::Name;

pub use self::log::{LogEntry, log};
pub use self::lookup::{Requirements, origins, requirements};
pub use self::prune::{Forgotten, PruneOptions, Pruned, forget, prune, prune_after, remove_unused};
pub use self::transfer::{Export, import};
use crate::error::{Context, Result};
use crate::namespace::Namespace;

/// Makes a checkpoint of a sandbox. With no `name`, the shim chooses one, and [`prune`] may remove the checkpoint.
pub async fn create(
    namespace: &Namespace<'_>,
    sandbox: &str,
    name: Option<&str>,
) -> Result<CheckpointResponse> {
    // An empty name is refused here. To the shim it means no name, so an unset shell variable would make a
    // checkpoint that is pruned.
    let name = name.map(Name::parse).transpose()?.map(|name| name.to_string()).unwrap_or_default();
    let request = async { namespace.connect(sandbox).await?.checkpoint(name, false).await };
    request.await.context(format!("checkpoint {sandbox}"))
}

/// Makes a baked checkpoint, which is cleaned of temporary files and freed memory.
pub async fn bake(namespace: &Namespace<'_>, sandbox: &str, name: &str) -> Result<CheckpointResponse> {
    let name = Name::parse(name)?.to_string();
    let request = async { namespace.connect(sandbox).await?.checkpoint(name, true).await };
    request.await.context(format!("bake {sandbox}"))
}
