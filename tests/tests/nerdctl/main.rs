//! What a user of nerdctl sees. `hack/test nerdctl` runs these [scenarios](smolder_tests::scenario) in the lab.

use smolder_tests::scenario::{compare, with_prelude};

macro_rules! scenarios {
    ($($name:ident: $script:literal => $output:literal $(, exits $status:literal)?;)*) => {$(
        #[test]
        fn $name() {
            crate::compare($script, $output, 0 $(+ $status)?);
        }
    )*};
}

mod checkpoints;
mod files;
mod flags;
mod lifecycle;
mod mounts;
mod networks;
mod rates;
mod refusals;
mod standby;
mod storage;
mod streams;
