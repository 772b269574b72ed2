//! Staged directories and bind mounts while the host changes their files.

use std::collections::BTreeMap;

use super::*;

/// Stages [`REPO`] at `/src`, and binds it at `/bound`.
const BOTH: &str = "--mount type=bind,src=/tmp/repo,dst=/src,options=rbind:rw --annotation smolder.staged=/src \
    --mount type=bind,src=/tmp/repo,dst=/bound,options=rbind:rw";
const GIT: &str = "git -c safe.directory=* -c user.name=A -c user.email=a@example.org";

/// Maps each file's path to its one line.
type Files = BTreeMap<String, String>;

fn listing(files: &Files) -> String {
    let mut lines: Vec<_> = files.iter().map(|(path, line)| format!("{path}:{line}")).collect();
    lines.sort();
    lines.join("\n")
}

fn list(dir: &str) -> String {
    format!("cd {dir}; grep -r . * 2>&1 | LC_ALL=C sort")
}

/// What the host has, and what the sandbox has made its own. A path without a line has been deleted.
#[derive(Clone, Default)]
struct Model {
    host: Files,
    own: BTreeMap<String, Option<String>>,
}

impl Model {
    fn staged(&self) -> Files {
        let mut files = self.host.clone();
        for (path, line) in &self.own {
            match line {
                Some(line) => files.insert(path.clone(), line.clone()),
                None => files.remove(path),
            };
        }
        files
    }

    #[track_caller]
    fn check(&self, container: &Container) {
        assert_eq!(sh(&list(REPO)), listing(&self.host));
        for (dir, files) in [("/bound", &self.host), ("/src", &self.staged())] {
            eventually(&format!("{dir} has {files:?}"), || eval(container, &list(dir)) == listing(files));
        }
    }
}

#[test]
fn random_work_on_both_sides_matches_a_model_through_every_verb() {
    test(|| {
        let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
        let mut random = fastrand::Rng::with_seed(seed);
        // The files named `keep` stay, so that neither directory is ever empty.
        sh(&format!("cd {REPO}; mkdir a b; echo 0 | tee a/keep b/keep"));
        let host = Files::from(["a/keep", "b/keep"].map(|path| (path.into(), "0".into())));
        let mut model = Model { host, ..Model::default() };
        let mut container = start_repl(BOTH);
        container.checkpoint("step0");
        let mut checkpoint = ("step0".to_owned(), model.own.clone());
        let mut verbs =
            ["apply", "checkpoint", "standby", "rollback", "fork", "restart", "apply", "undo"].repeat(2);
        random.shuffle(&mut verbs);
        for (step, verb) in (1..).zip(verbs) {
            for edit in 0..6 {
                let path = format!("{}/{}", random.choice(["a", "b"]).unwrap(), random.u8(..4));
                let line = format!("{step}.{edit}");
                let is_on_host = edit >= 3;
                let exists = if is_on_host { model.host.clone() } else { model.staged() }.contains_key(&path);
                let (script, result) = match random.u8(..3) {
                    0 if exists => (format!("rm {path}"), None),
                    1 => (format!("echo {line} > new; mv new {path}"), Some(line)),
                    _ => (format!("echo {line} > {path}"), Some(line)),
                };
                println!("seed {seed}, on the host: {is_on_host}, {script}");
                if is_on_host {
                    sh(&format!("cd {REPO}; {script}"));
                    model.host.remove(&path);
                    model.host.extend(result.map(|line| (path, line)));
                } else {
                    assert_eq!(eval(&container, &format!("cd /src; {script}")), "");
                    // Deleting a file that the host does not have leaves nothing behind.
                    if result.is_some() || model.host.contains_key(&path) {
                        model.own.insert(path, result);
                    } else {
                        model.own.remove(&path);
                    }
                }
            }
            model.check(&container);
            println!("seed {seed}, {verb}");
            match verb {
                "apply" => {
                    on(&container, "apply", "--force").ok();
                    model = Model { host: model.staged(), ..Model::default() };
                }
                "checkpoint" => {
                    checkpoint = (format!("step{step}"), model.own.clone());
                    container.checkpoint(&checkpoint.0);
                }
                "standby" => {
                    container.smolder("standby").ok();
                    sh(&format!("echo {step} > {REPO}/a/keep"));
                    model.host.insert("a/keep".into(), step.to_string());
                }
                "undo" => {
                    on(&container, "undo", "/src/a").ok();
                    model.own.retain(|path, _| !path.starts_with("a/"));
                }
                "restart" => {
                    container.stop();
                    container.start_again();
                    // A start forgets the deletion of a path that the host no longer has either.
                    model.own.retain(|path, line| line.is_some() || model.host.contains_key(path));
                }
                "fork" => {
                    checkpoint = (format!("step{step}"), model.own.clone());
                    container.checkpoint(&checkpoint.0);
                    // The clone has the source's command, so that it can be restarted.
                    container = start_repl(&format!("{BOTH} --annotation smolder.from={}", checkpoint.0));
                }
                _ => {
                    container.roll_back(&checkpoint.0).ok();
                    model.own = checkpoint.1.clone();
                }
            }
            model.check(&container);
        }
    });
}

#[test]
fn applied_paths_follow_the_host_again_even_if_the_sandbox_slept_or_had_stopped() {
    test(|| {
        let container = start_repl(STAGED);
        for state in ["running", "asleep", "stopped"] {
            sh(&format!("cd {REPO}; echo old | tee edited deleted"));
            eventually("the sandbox has the host's files", || eval(&container, "cat /src/*") == "old\nold");
            eval(&container, "echo new > /src/edited; rm /src/deleted");
            match state {
                "asleep" => drop(container.smolder("standby").ok()),
                "stopped" => container.stop(),
                _ => {}
            }
            assert_eq!(
                on(&container, "apply", "--force /src/deleted /src/edited").ok(),
                "deleted /src/deleted\nchanged /src/edited"
            );
            if state == "asleep" {
                assert_eq!(container.field("state"), "standby");
            }
            sh(&format!("cd {REPO}; echo {state} | tee edited deleted"));
            if state == "stopped" {
                container.start_again();
            }
            let expected = format!("{state}\n{state}");
            eventually("the sandbox follows the host", || eval(&container, "cat /src/*") == expected);
            assert_eq!(on(&container, "diff", "/src").ok(), "");
        }
    });
}

#[test]
fn a_file_that_is_written_again_after_the_host_has_removed_it_is_a_change() {
    test(|| {
        let container = start_repl(STAGED);
        eval(&container, "echo text > /src/f");
        on(&container, "apply", "").ok();
        sh(&format!("rm {REPO}/f"));
        eventually("the sandbox follows the host", || eval(&container, "ls /src").is_empty());
        eval(&container, "echo text > /src/f; touch /src/other");
        on(&container, "apply", "").fails_with("the host has changed /src/f meanwhile");
        on(&container, "apply", "--exclude f").ok();
        assert_eq!(on(&container, "apply", "--force").ok(), "added   /src/f");
    });
}

#[test]
fn stores_to_a_mapping_of_a_staged_file_reach_an_apply_a_sync_and_a_stop() {
    test(|| {
        let program = "import mmap, os, signal
file = open('/src/f', 'a+b'); file.truncate(1 << 20); mapping = mmap.mmap(file.fileno(), 0)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
for letter in 'ab':
    mapping[:] = letter.encode() * len(mapping)
    if letter == 'b': os.sync()
    print('stored', letter, flush=True)
    signal.sigwait([signal.SIGUSR1])";
        let container =
            Runtime::Smolder.start_in(PYTHON, STAGED, &format!("exec python3 -Sc {}", quote(program)));
        let applied = || {
            on(&container, "apply", "").ok();
            sh(&format!("tr -s ab < {REPO}/f"))
        };
        container.await_log("stored a");
        assert_eq!(applied(), "a");
        container.task("kill -s USR1").ok();
        container.await_log("stored b");
        container.crash();
        assert_eq!(applied(), "b");
        container.start_again();
        eventually("the program has begun again", || container.log().matches("stored a").count() == 2);
        container.stop();
        assert_eq!(applied(), "a");
    });
}

#[test]
fn the_hosts_changes_reach_inotify_on_a_bind_mount() {
    test(|| {
        let watcher = r#"import ctypes, os, struct
libc = ctypes.CDLL(None); fd = libc.inotify_init()
names = {0x8: "written", 0x80: "moved", 0x100: "created", 0x200: "deleted"}
libc.inotify_add_watch(fd, b"/bound", sum(names))
print("ready", flush=True)
while events := os.read(fd, 4096):
    while events:
        _, mask, _, length = struct.unpack_from("iIII", events)
        print(names[mask], events[16:16 + length].rstrip(b"\0").decode(), flush=True)
        events = events[16 + length:]"#;
        let container =
            Runtime::Smolder.start_in(PYTHON, BOTH, &format!("exec python3 -Sc {}", quote(watcher)));
        container.await_log("ready");
        for (script, event) in [
            ("touch a", "created a"),
            ("mv a b", "moved b"),
            ("echo 1 > b", "written b"),
            ("rm b", "deleted b"),
        ] {
            sh(&format!("cd {REPO}; {script}"));
            container.await_log(event);
        }
        assert_eq!(sh(&format!("ls {REPO}")), "");
    });
}

#[test]
fn git_works_in_three_clones_while_the_owner_switches_branches_and_applies_one() {
    test(|| {
        // The lab has no git, so the owner runs the image's under runc.
        let as_owner = |script: &str| {
            let flags = format!("--user 1000:1000 --mount type=bind,src={REPO},dst=/w,options=rbind:rw");
            let script = quote(&format!("set -ef; cd /w; {script}"));
            sh(&format!("{} --rm {flags} {PYTHON} owner sh -c {script}", Runtime::Runc.ctr_run()))
        };
        sh(&format!("chown 1000:1000 {REPO}"));
        as_owner(&format!(
            "mkdir old; echo 1 > old/f; echo 1 > notes; git init -qb main; git add -A; {GIT} commit -qm first
            git checkout -qb other; echo 2 > notes; {GIT} commit -qam other; git checkout -q main"
        ));
        let source = Runtime::Smolder.start_in(PYTHON, STAGED, "exec sleep infinity");
        let inside =
            |container: &Container, script: &str| container.exec(&format!("set -ef; cd /src; {script}")).ok();
        inside(&source, &format!("{GIT} mv old new; {GIT} commit -qm moved"));
        let clones = [(); 3].map(|()| Container::named());
        on(&source, "fork", &clones.each_ref().map(|clone| &*clone.id).join(" ")).ok();
        for (number, clone) in clones.iter().enumerate() {
            inside(clone, &format!("echo try {number} > new/f; {GIT} commit -qam 'try {number}'"));
        }

        as_owner("git checkout -q other");
        eventually("the clones have the other branch's file", || inside(&clones[0], "cat notes") == "2");
        as_owner("git checkout -q main");
        // Each checkout has added to the log of HEAD, to which the clone has added too. That is no conflict.
        on(&clones[1], "apply", "").ok();
        assert_eq!(inside(&clones[1], "grep -c 'try 1' .git/logs/HEAD"), "1");
        let script =
            format!("echo 3 > notes; {GIT} commit -qam owner; git fsck --no-progress; git log --format=%s");
        assert_eq!(as_owner(&script), "owner\ntry 1\nmoved\nfirst");

        let status = format!("{GIT} log -1 --format=%s; {GIT} status --short");
        eventually("the applied clone has the owner's commit", || inside(&clones[1], &status) == "owner");
        for (container, last) in [(&source, "moved"), (&clones[0], "try 0"), (&clones[2], "try 2")] {
            assert_eq!(inside(container, &status), format!("{last}\n M notes"));
        }
    });
}
