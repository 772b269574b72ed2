//! The shim as containerd sees it.

pub mod events;
pub mod metrics;
mod service;

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use containerd_shim::api::DeleteResponse;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::types::introspection::RuntimeInfo;
use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{Config, ExitSignal, Flags, StartOpts};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

pub use self::metrics::METRIC_FILES;
use crate::host::{CleanupRecord, Hooks};
use crate::sandbox::{self, KILLED};

/// In the bundle: the shim's socket, which `containerd_shim` removes when the shim ends.
const ADDRESS: &str = "address";

pub struct Shim {
    namespace: String,
    id: String,
    bundle: PathBuf,
    socket: String,
    exit: Arc<ExitSignal>,
}

fn failed(error: impl ToString) -> containerd_shim::Error {
    containerd_shim::Error::Other(error.to_string())
}

/// A shim that still serves this name is one that containerd gave up on in the middle of a Create, and has
/// told to shut down. The crate would hand it the new task. Returns when it has gone, or is taking too long.
async fn await_predecessor(address: &str) {
    let Ok(mut socket) = UnixStream::connect(address.trim_start_matches("unix://")).await else { return };
    let Ok(config) = smolder_config::Config::load() else { return };
    let _ = tokio::time::timeout(config.timeouts.boot.0, socket.read(&mut [0])).await;
}

#[async_trait::async_trait]
impl containerd_shim::Shim for Shim {
    type T = service::Service;

    async fn new(_: &str, flags: &Flags, _: &mut Config) -> Self {
        let (namespace, id) = (flags.namespace.clone(), flags.id.clone());
        Self {
            namespace,
            id,
            bundle: flags.bundle.clone().into(),
            socket: flags.socket.clone(),
            exit: Arc::default(),
        }
    }

    /// Kubelet offers `recursiveReadOnly` only for a runtime that lists this option.
    fn runtime_info(name: &str, _: Option<&Any>) -> containerd_shim::Result<RuntimeInfo> {
        let features = Any {
            type_url: "types.containerd.io/opencontainers/runtime-spec/1/features/Features".into(),
            value: br#"{"mountOptions": ["rro"]}"#.into(),
            ..Any::default()
        };
        Ok(RuntimeInfo { name: name.into(), features: Some(features).into(), ..RuntimeInfo::default() })
    }

    async fn start_shim(&mut self, options: StartOpts) -> containerd_shim::Result<String> {
        await_predecessor(&options.socket_address(&self.id)).await;
        let address = containerd_shim::spawn(options, &self.id, Vec::new()).await?;
        std::fs::write(ADDRESS, &address).map_err(failed)?;
        Ok(address)
    }

    /// Runs after every shim, and has work only after one that was killed.
    async fn delete_shim(&mut self) -> containerd_shim::Result<DeleteResponse> {
        if let Some(footprint) = CleanupRecord::recorded_in(&self.bundle).map_err(failed)? {
            if let Ok(address) = std::fs::read_to_string(self.bundle.join(ADDRESS)) {
                let _ = std::fs::remove_file(address.trim_start_matches("unix://"));
            }
            footprint.release().map_err(failed)?;
            // containerd puts this in its log.
            let loss = if footprint.has_suspended_vm() {
                "its next start continues where it slept"
            } else {
                "what it wrote to its own filesystem since the last save is lost"
            };
            eprintln!("the shim of {} was killed, and its task with it; {loss}", self.id);
        }
        if let Ok(config) = smolder_config::Config::load() {
            let name =
                crate::stdio::logger::TaskId { namespace: self.namespace.clone(), id: self.id.clone() };
            let _ = std::fs::remove_file(crate::control::socket(&config, &name));
        }
        if let Ok(spec) = crate::spec::read(&self.bundle) {
            Hooks::of(&spec, &self.id, &self.bundle).run_poststop().await;
        }
        // The crate would write the response without flushing it.
        let exited_at = Some(SystemTime::now().into()).into();
        let response = DeleteResponse { exit_status: KILLED, exited_at, ..Default::default() };
        let mut stdout = std::io::stdout();
        stdout.write_all(&response.write_to_bytes()?).and_then(|()| stdout.flush()).map_err(failed)?;
        std::process::exit(0)
    }

    /// After a Create that containerd gave up on, the bundle is gone by now, and with it the
    /// address that the crate would remove. A later shim of the same name may have taken that over.
    async fn wait(&mut self) {
        let socket = self.socket.trim_start_matches("unix://");
        let inode = || std::fs::metadata(socket).map(|status| status.ino()).ok();
        let ours = inode();
        self.exit.wait().await;
        if inode() == ours {
            let _ = std::fs::remove_file(socket);
        }
    }

    async fn create_task_service(&self, unordered: RemotePublisher) -> Self::T {
        let events = events::Events::start(&unordered.address, &self.namespace, &self.id);
        let name = crate::stdio::logger::TaskId { namespace: self.namespace.clone(), id: self.id.clone() };
        let (sandbox, owner) = sandbox::Handle::new(name, events);
        let exit = Arc::clone(&self.exit);
        tokio::spawn(async move {
            owner.await;
            exit.signal();
        });
        service::Service { id: self.id.clone(), sandbox }
    }
}
