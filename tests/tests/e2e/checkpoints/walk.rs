//! Seeded random steps, checked against a model of each sandbox's files and of one process's memory.

use std::collections::BTreeMap;

use super::*;

#[derive(Clone, Default)]
struct Model {
    /// Maps each file's number to the word that it repeats, and to its number of lines.
    files: BTreeMap<u8, (u32, u32)>,
    /// The value of a variable in the container's shell.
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
    fn assert_matches(&self, container: &Container, history: &[String]) {
        let files = self.files.iter().map(|(file, (word, lines))| format!("/w/{file} {lines} {word}\n"));
        let shown = eval(
            container,
            "mkdir -p /w; for f in $(find /w -type f | sort); do echo $f $(uniq -c $f); done; echo :$memory",
        );
        assert_eq!(shown, format!("{}:{}", files.collect::<String>(), self.memory), "{history:#?}");
    }

    fn write(&mut self, container: &Container, random: &mut fastrand::Rng) {
        let file = random.u8(..5);
        let gone = random.u8(..10);
        let word = random.u32(..);
        let lines = random.u32(1..20_000);
        eval(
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
    let mut sandboxes = vec![(start_repl(flags), Model::default())];
    let mut history = Vec::new();
    sandboxes[0].0.checkpoint("first");
    let mut checkpoints = vec![("first".to_owned(), Model::default())];
    for _ in 0..rounds {
        let mut steps = [
            Write, Write, Write, Checkpoint, Checkpoint, Checkpoint, Rollback, Rollback, Fork, Forget, Remove,
        ];
        random.shuffle(&mut steps);
        for step in steps {
            let mut sandbox_index = random.usize(..sandboxes.len());
            let checkpoint_index = random.usize(..checkpoints.len());
            let (container, model) = &mut sandboxes[sandbox_index];
            let (name, checkpoint_model) = checkpoints[checkpoint_index].clone();
            let is_asleep = random.u8(..4) == 0;
            if is_asleep {
                container.smolder("standby").ok();
            }
            history.push(format!("{step:?} {} {name}, asleep: {is_asleep}", container.id));
            match step {
                Write => model.write(container, &mut random),
                Checkpoint => {
                    checkpoints.push((format!("step{}", history.len()), model.clone()));
                    container.checkpoint(&checkpoints.last().unwrap().0);
                }
                Rollback => {
                    container.roll_back(&name).ok();
                    *model = checkpoint_model;
                }
                Fork => {
                    sandbox_index = sandboxes.len();
                    sandboxes.push((clone_of(&name, flags), checkpoint_model));
                }
                Forget if checkpoints.len() > 1 => {
                    drop(sh(&format!("smolder forget {}", checkpoints.remove(checkpoint_index).0)))
                }
                Remove if sandboxes.len() > 1 => {
                    sandboxes.remove(sandbox_index);
                    sandbox_index = 0;
                }
                Forget | Remove => {}
            }
            sandboxes[sandbox_index].1.assert_matches(&sandboxes[sandbox_index].0, &history);
        }
    }
    sandboxes.iter().for_each(|(container, model)| model.assert_matches(container, &history));
    assert_eq!(checkpoint_names(), checkpoints.iter().map(|(name, _)| &**name).collect::<Vec<_>>());
    for (name, model) in &checkpoints {
        sandboxes[0].0.roll_back(name).ok();
        model.assert_matches(&sandboxes[0].0, &history);
    }
}

#[test]
fn every_step_matches_the_model() {
    test(|| walk("", 3));
}

/// Above 3 GiB a guest's memory is in two regions, and Linux uses the higher one first.
#[test]
fn every_step_matches_the_model_above_three_gibibytes() {
    test(|| walk("--annotation smolder.memory=4GiB", 1));
}
