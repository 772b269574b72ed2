//! The target that `SMOLDER_FUZZ_TARGET` names, under libFuzzer. Its seeds go to `SMOLDER_FUZZ_CORPUS` first.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use smolder_fuzz::Target;

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = env::var("SMOLDER_FUZZ_TARGET").unwrap_or_default();
    Target::named(&name).expect("SMOLDER_FUZZ_TARGET names no target; use hack/fuzz")
});

fn prepare() {
    // That hook aborts on the thread that panics, which may have another root, and so could not save the input.
    drop(std::panic::take_hook());
    let Some(corpus) = env::var_os("SMOLDER_FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (n, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(corpus.join(format!("seed{n}")), seed).expect("cannot write to SMOLDER_FUZZ_CORPUS");
    }
}

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| {
    (TARGET.run)(input);
});
