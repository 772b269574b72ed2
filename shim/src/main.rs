//! `containerd-shim-smolder-v2`: runs one container, or one pod, in a Firecracker microVM.
//!
//! | Module | Job |
//! |---|---|
//! | [`containerd`] | The Task service, its events, and the mounts and FIFOs that containerd hands over |
//! | [`control`] | The control API, for `smolder` and other programs |
//! | [`spec`] | Checks the OCI spec and brings it down to what the agent needs |
//! | [`sandbox`] | The one task that owns the VM and its containers, and its lifecycle |
//! | [`stir`] | What keeps it awake, and wakes it |
//! | [`host`] | What a sandbox holds on the host besides its VM |
//! | [`network`] | Taps, and their way to the interfaces that CNI makes |
//! | [`files`] | Bind mounts, and the host's view of the container's root |
//! | [`vm`] | Templates, snapshots, jails and Firecracker |
//! | [`link`] | Calls and streams to the agent, across snapshots |

mod activity;
mod agent;
mod containerd;
mod control;
mod error;
mod host;
mod network;
mod rootfs;
mod sandbox;
mod shares;
mod spec;
mod stdio;
mod vm;

use smolder_config::names::RUNTIME;

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("-v" | "--version") => println!("containerd-shim-smolder-v2 {}", env!("CARGO_PKG_VERSION")),
        Some(shares::process::VERB) => {
            if let Err(error) = shares::process::run() {
                eprintln!("{error}");
                std::process::exit(1);
            }
        }
        _ => serve_containerd(),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn serve_containerd() {
    // Half a shim would hang its callers. A dead one makes containerd clean up after it.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        std::process::abort();
    }));
    // The crate's reaper would take our children's exit statuses.
    let config = containerd_shim::Config { no_reaper: true, no_sub_reaper: true, ..Default::default() };
    containerd_shim::run::<containerd::Shim>(RUNTIME, Some(config)).await;
}
