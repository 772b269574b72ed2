//! The names under which containerd knows Smolder's programs.

pub const RUNTIME: &str = "io.containerd.smolder.v2";
pub const SNAPSHOTTER: &str = "smolder";
