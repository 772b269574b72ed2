//! How a shim has `smolder` use the bucket for it.
//!
//! A shim has no S3 client, which would add to the memory of every idle sandbox. It runs `smolder transfer JOB` instead, with a
//! [`Job`] in JSON. That *transfer process* exits with 0 when the job is done, and otherwise writes the reason to stderr. It also
//! exits when its stdin closes. A shim keeps its own release of `smolder` open, so nothing here is a stored format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The subcommand of `smolder`.
pub const COMMAND: &str = "transfer";
/// The entry of a pager's directory that holds all of the checkpoint but its memory.
pub const PARTIAL_CHECKPOINT: &str = "checkpoint";
/// The socket in a pager's directory to which Firecracker connects.
pub const SOCKET: &str = "uffd";

/// The work of a transfer process.
#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Be the *pager* of a clone: serve a checkpoint's pages on demand, and fetch the rest in the background. The pager prints each
    /// [`Report`] as a line. Any byte on its stdin has it fetch the rest without further delay.
    Page {
        /// The containerd namespace.
        namespace: String,
        /// The checkpoint's name.
        name: String,
        /// The pager's directory, which exists and is empty.
        dir: PathBuf,
    },
    /// Remove a cached checkpoint if the bucket has another under its name.
    Revalidate {
        /// The containerd namespace.
        namespace: String,
        /// The checkpoint's name.
        name: String,
    },
    /// Move the memory of the sleeping sandbox in this directory to the bucket.
    Offload {
        /// The containerd namespace.
        namespace: String,
        /// The snapshot's directory.
        dir: PathBuf,
    },
    /// Undo [`Job::Offload`].
    Fetch {
        /// The containerd namespace.
        namespace: String,
        /// The snapshot's directory.
        dir: PathBuf,
    },
    /// Delete the offloaded memory with this ID from the bucket, unless its sandbox still needs it. This job ignores its stdin.
    Discard(String),
    /// Take the bucket's claim to a pod state, and fetch the state. The caller has locked the state's directory.
    Claim {
        /// The state's name.
        name: String,
        /// The name of the pod that takes the claim.
        pod: String,
    },
    /// Push the pod state of this name if the bucket lacks it, and give the claim up. The caller has locked the state's directory.
    Release(String),
}

/// What a pager tells its shim.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The directory has [`PARTIAL_CHECKPOINT`] and [`SOCKET`].
    Ready,
    /// An attempt to fetch the rest has failed for this reason. The pager will try again.
    Delayed(String),
    /// The directory has the checkpoint's whole memory file, with its checksums.
    Complete,
}
