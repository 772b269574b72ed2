//! The support library of the end-to-end tests and the benchmarks.
//!
//! The tests run as root in the lab, one at a time, and drive the real `ctr` and `nerdctl`. A helper that
//! returns no [`Outcome`] panics when it fails, which fails the test.

#![deny(missing_docs)]

pub mod cluster;
pub mod container;
pub mod cri;
pub mod daemons;
pub mod fleet;
pub mod host;
pub mod image;
pub mod lab;
pub mod layers;
pub mod model;
pub mod repl;
pub mod scenario;
pub mod shell;
pub mod terminal;

pub use container::{BUSYBOX, Container, PYTHON, Runtime};
pub use host::tidy;
pub use shell::{Outcome, eventually, sh, try_sh};

/// Defines a test twice: under runc, which proves the test, and under Smolder.
#[macro_export]
macro_rules! under_both {
    ($(fn $name:ident($runtime:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn test($runtime: $crate::Runtime) $body

            #[test]
            fn runc() {
                $crate::tidy(|| test($crate::Runtime::Runc));
            }

            #[test]
            fn smolder() {
                $crate::tidy(|| test($crate::Runtime::Smolder));
            }
        }
    )*};
}
