//! The names under which containerd and systemd know Smolder's programs.

/// The name of the runtime, from which containerd derives the name of the shim's program.
pub const RUNTIME: &str = "io.containerd.smolder.v2";
/// The name of the snapshotter's proxy plugin.
pub const SNAPSHOTTER: &str = "smolder";
/// The systemd unit that puts the sandboxes to sleep when the host shuts down.
pub const SHUTDOWN_UNIT: &str = "smolder-sandboxes.service";
/// The containerd namespace in which Docker keeps its containers.
pub const DOCKER_NAMESPACE: &str = "moby";
