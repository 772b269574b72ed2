//! Runs, under libFuzzer, the target that `SMOLDER_FUZZ_TARGET` names. The target's seeds are first written
//! to the directory `SMOLDER_FUZZ_CORPUS`.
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
    // libFuzzer's panic hook aborts on the thread that panics. That thread may have another root directory,
    // in which libFuzzer could not save the input.
    drop(std::panic::take_hook());
    let Some(corpus) = env::var_os("SMOLDER_FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        fs::write(corpus.join(format!("seed{index}")), seed).expect("cannot write to SMOLDER_FUZZ_CORPUS");
    }
}

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| {
    (TARGET.run)(input);
});
