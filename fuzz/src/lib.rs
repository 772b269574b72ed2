//! Fuzz targets. `hack/fuzz` runs them under libFuzzer, and `cargo test` briefly without it.
//!
//! An input is a short recipe from which its target builds the real thing, with lengths and checksums
//! that hold, so that changes to it reach what lies behind those. A target panics if a property fails.

mod annotations;
mod files;
mod import;
mod layers;

pub struct Target {
    /// Returns whether all of the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Each of them is.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "annotations" => Self { run: annotations::run, seeds: annotations::seeds },
            "files" => Self { run: files::run, seeds: files::seeds },
            "import" => Self { run: import::run, seeds: import::seeds },
            "layers" => Self { run: layers::run, seeds: layers::seeds },
            _ => return None,
        })
    }
}

fn lines(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    input.split(|&byte| byte == b'\n')
}

/// A line's first fields, which are separated by `|`. Those that it lacks are empty.
fn fields<const N: usize>(line: &[u8]) -> [&[u8]; N] {
    let mut fields = line.splitn(N, |&byte| byte == b'|');
    std::array::from_fn(|_| fields.next().unwrap_or_default())
}

fn number<T: std::str::FromStr + Default>(field: &[u8]) -> T {
    str::from_utf8(field).ok().and_then(|digits| digits.parse().ok()).unwrap_or_default()
}

/// Overwrites as much as fits, from `at` modulo the length.
fn patch(bytes: &mut [u8], at: usize, with: &[u8]) {
    let at = at.checked_rem(bytes.len()).unwrap_or(0);
    bytes[at..].iter_mut().zip(with).for_each(|(old, new)| *old = *new);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exercise(name: &str, rounds: usize) {
        // Until its exec, a child of `import` has all of this process's files, and so keeps the locks of `files`.
        static ALONE: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _alone = ALONE.lock();
        let (Target { run, seeds }, mut random) = (Target::named(name).unwrap(), fastrand::Rng::with_seed(1));
        let seeds = seeds();
        seeds.iter().for_each(|seed| assert!(run(seed), "{} is refused", seed.escape_ascii()));
        let change_and_run = |&seed: &&Vec<u8>| {
            let mut input = seed.clone();
            for _ in 0..random.u8(1..4) {
                let bytes =
                    [random.u8(..), random.u8(..8), random.u8(b'0'..=b'9'), seed[random.usize(..seed.len())]];
                patch(&mut input, random.usize(..), &[random.choice(bytes).unwrap()]);
            }
            run(&input)
        };
        let accepted = seeds.iter().cycle().take(rounds).filter(change_and_run).count();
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
}
