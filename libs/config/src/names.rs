//! The names under which containerd knows Smolder's programs.

/// The name of the runtime, from which containerd derives the name of the shim's program.
pub const RUNTIME: &str = "io.containerd.smolder.v2";
/// The name of the snapshotter's proxy plugin.
pub const SNAPSHOTTER: &str = "smolder";
