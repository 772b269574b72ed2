//! Fuzz targets. `hack/fuzz` runs them under libFuzzer, and `cargo test` runs them briefly without it.
//!
//! An input is a short recipe, from which its target builds the real thing with correct lengths and
//! checksums. So a mutation of the recipe reaches the code that lies behind those checks. A target panics
//! if a property does not hold.
#![deny(missing_docs)]

mod annotations;
mod files;
mod import;
mod layers;
mod manifest;
mod recipe;
mod states;

/// One fuzz target.
pub struct Target {
    /// Runs one input, and returns whether the code under test accepted all of it.
    pub run: fn(&[u8]) -> bool,
    /// Returns the inputs from which fuzzing starts. The code under test accepts each of them.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Returns the target that `hack/fuzz` knows by this name.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "annotations" => Self { run: annotations::run, seeds: annotations::seeds },
            "files" => Self { run: files::run, seeds: files::seeds },
            "import" => Self { run: import::run, seeds: import::seeds },
            "layers" => Self { run: layers::run, seeds: layers::seeds },
            "manifest" => Self { run: manifest::run, seeds: manifest::seeds },
            "states" => Self { run: states::run, seeds: states::seeds },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::Target;
    use crate::recipe::patch;

    /// Keeps the targets from running at once. Until its exec, a child process of `import` has all of this
    /// process's descriptors, and so would keep the locks that `files` has released.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

    /// Returns `seed` with up to three of its bytes changed.
    fn mutate(seed: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
        let mut input = seed.to_vec();
        for _ in 0..random.u8(1..4) {
            let bytes =
                [random.u8(..), random.u8(..8), random.u8(b'0'..=b'9'), seed[random.usize(..seed.len())]];
            patch(&mut input, random.usize(..), &[random.choice(bytes).unwrap()]);
        }
        input
    }

    /// Runs a target on its seeds, and then on `rounds` mutations, of which some but not all must be accepted.
    fn exercise(name: &str, rounds: usize) {
        let _guard = ONE_AT_A_TIME.lock();
        let Target { run, seeds } = Target::named(name).unwrap();
        let seeds = seeds();
        for seed in &seeds {
            assert!(run(seed), "{} is refused", seed.escape_ascii());
        }
        let mut random = fastrand::Rng::with_seed(1);
        let accepted =
            seeds.iter().cycle().take(rounds).filter(|seed| run(&mutate(seed, &mut random))).count();
        assert!(0 < accepted && accepted < rounds, "{accepted} of {rounds} were accepted");
    }

    #[test]
    fn annotations() {
        exercise("annotations", 5000);
    }

    #[test]
    fn files() {
        exercise("files", 100);
    }

    #[test]
    fn import() {
        exercise("import", 30);
    }

    #[test]
    fn layers() {
        exercise("layers", 200);
    }

    #[test]
    fn manifest() {
        exercise("manifest", 500);
    }

    #[test]
    fn states() {
        exercise("states", 200);
    }
}
