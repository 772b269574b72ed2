//! `containerd-shim-smolder-v2`: runs one container in a Firecracker microVM.
//!
//! | Module | Job |
//! |---|---|
//! | [`containerd`] | The Task service, its events, and the mounts and FIFOs that containerd hands over |
//! | [`spec`] | Checks the OCI spec and brings it down to what the agent needs |
//! | [`sandbox`] | The one task that owns the container, and its lifecycle |
//! | [`host`] | What a sandbox holds on the host besides its VM |
//! | [`vm`] | Templates, snapshots, jails and Firecracker |
//! | [`link`] | Calls and streams to the agent, across snapshots |

mod containerd;
mod error;
mod host;
mod link;
mod sandbox;
mod spec;
mod vm;

use smolder_config::names::RUNTIME;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if std::env::args().nth(1).is_some_and(|flag| matches!(&*flag, "-v" | "--version")) {
        return println!("containerd-shim-smolder-v2 {}", env!("CARGO_PKG_VERSION"));
    }
    // Half a shim would hang its callers. A dead one makes containerd clean up after it.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::abort();
    }));
    // The crate's reaper would take our children's exit statuses.
    let config = containerd_shim::Config { no_reaper: true, no_sub_reaper: true, ..Default::default() };
    containerd_shim::run::<containerd::Shim>(RUNTIME, Some(config)).await;
}
