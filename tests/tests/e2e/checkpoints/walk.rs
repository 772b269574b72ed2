//! A seeded walk, against a model of each sandbox's files and of one process's memory.

use std::collections::BTreeMap;

use super::*;

#[derive(Clone, Default)]
struct Model {
    /// Each is one word, on so many lines.
    files: BTreeMap<u8, (u32, u32)>,
    memory: String,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Write,
    Checkpoint,
    Rollback,
    Fork,
    Forget,
    Remove,
}

impl Model {
    #[track_caller]
    fn assert_is(&self, container: &Container, history: &[String]) {
        let files = self.files.iter().map(|(file, (word, lines))| format!("/w/{file} {lines} {word}\n"));
        let shown = told(
            container,
            "mkdir -p /w; for f in $(find /w -type f | sort); do echo $f $(uniq -c $f); done; echo :$memory",
        );
        assert_eq!(shown, format!("{}:{}", files.collect::<String>(), self.memory), "{history:#?}");
    }

    fn write(&mut self, container: &Container, random: &mut fastrand::Rng) {
        let (file, gone, word, lines) =
            (random.u8(..5), random.u8(..10), random.u32(..), random.u32(1..20_000));
        told(
            container,
            &format!(
                "mkdir -p /w; rm -f /w/{gone}; yes {word} | head -n {lines} > /w/{file}; memory=$memory-{word}"
            ),
        );
        self.files.remove(&gone);
        self.files.insert(file, (word, lines));
        self.memory += &format!("-{word}");
    }
}

fn walk(flags: &str, rounds: usize) {
    use Step::*;
    let mut random = fastrand::Rng::with_seed(std::env::var("SEED").map_or(6, |seed| seed.parse().unwrap()));
    let (mut sandboxes, mut history) = (vec![(servant(flags), Model::default())], Vec::new());
    sandboxes[0].0.checkpoint("first");
    let mut kept = vec![("first".to_owned(), Model::default())];
    for _ in 0..rounds {
        let mut steps = [
            Write, Write, Write, Checkpoint, Checkpoint, Checkpoint, Rollback, Rollback, Fork, Forget, Remove,
        ];
        random.shuffle(&mut steps);
        for step in steps {
            let (mut chosen, which) = (random.usize(..sandboxes.len()), random.usize(..kept.len()));
            let ((container, model), (name, then)) = (&mut sandboxes[chosen], kept[which].clone());
            let is_asleep = random.u8(..4) == 0;
            if is_asleep {
                container.smolder("standby").ok();
            }
            history.push(format!("{step:?} {} {name}, asleep: {is_asleep}", container.id));
            match step {
                Write => model.write(container, &mut random),
                Checkpoint => {
                    kept.push((format!("step{}", history.len()), model.clone()));
                    container.checkpoint(&kept.last().unwrap().0);
                }
                Rollback => {
                    container.roll_back(&name).ok();
                    *model = then;
                }
                Fork => {
                    chosen = sandboxes.len();
                    sandboxes.push((clone_of(&name, flags), then));
                }
                Forget if kept.len() > 1 => drop(sh(&format!("smolder forget {}", kept.remove(which).0))),
                Remove if sandboxes.len() > 1 => {
                    sandboxes.remove(chosen);
                    chosen = 0;
                }
                Forget | Remove => {}
            }
            sandboxes[chosen].1.assert_is(&sandboxes[chosen].0, &history);
        }
    }
    sandboxes.iter().for_each(|(container, model)| model.assert_is(container, &history));
    assert_eq!(names(), kept.iter().map(|(name, _)| &**name).collect::<Vec<_>>());
    for (name, model) in &kept {
        sandboxes[0].0.roll_back(name).ok();
        model.assert_is(&sandboxes[0].0, &history);
    }
}

#[test]
fn every_step_matches_the_model() {
    test(|| walk("", 3));
}

/// Such a guest's memory is in two parts, and Linux uses the upper one first.
#[test]
fn every_step_matches_the_model_above_three_gibibytes() {
    test(|| walk("--annotation smolder.memory=4GiB", 1));
}
