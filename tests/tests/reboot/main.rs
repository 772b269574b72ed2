//! Tests in two halves, `before` and `after`. `hack/test reboot` reboots the lab between the halves of each.

mod pods;
mod power_cut;
mod shutdown;

const NERDCTL: &str = "nerdctl --snapshotter smolder";
