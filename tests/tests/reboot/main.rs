//! Tests in two halves, `before` and `after`. `hack/test reboot` reboots the lab between the halves of each.

mod power_cut;
mod shutdown;

const NERDCTL: &str = "nerdctl --snapshotter smolder";
