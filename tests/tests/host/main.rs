//! Tests that need no VM, and so run on the development machine and not in the lab.
//!
//! They need root. Each starts a containerd and a snapshotter of its own, from the programs that
//! `SMOLDER_CONTAINERD_DIR` and `SMOLDER_SNAPSHOTTER` name. `hack/test host` sets both.

mod layers;

use std::path::PathBuf;

use smolder_tests::daemons::{Daemons, Options, Programs};

fn start_daemons() -> Daemons {
    let path = |variable: &str| {
        let value = std::env::var_os(variable);
        PathBuf::from(value.unwrap_or_else(|| panic!("{variable} is not set; use hack/test host")))
    };
    let programs = Programs {
        snapshotter: path("SMOLDER_SNAPSHOTTER"),
        containerd: path("SMOLDER_CONTAINERD_DIR").join("containerd"),
    };
    Daemons::start(&programs, &Options::default())
}
