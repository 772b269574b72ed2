//! What a user of Docker sees. `hack/test docker` runs these [scenarios](smolder_tests::scenario) against a real dockerd
//! in the lab.

use smolder_tests::scenario::compare;

macro_rules! scenarios {
    ($($name:ident: $script:literal => $output:literal $(, exits $status:literal)?;)*) => {$(
        #[test]
        fn $name() {
            crate::compare(concat!("CLIENT=docker; ", $script), $output, 0 $(+ $status)?);
        }
    )*};
}

mod checkpoints;
mod files;
mod install;
mod networks;
mod processes;
