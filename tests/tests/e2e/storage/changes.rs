//! `smolder diff`, `undo`, `apply` and `reset`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::Value;

use super::*;

/// Maps each path of a tree to a description of its file, as `trees.py` prints them.
type Listing = BTreeMap<String, Value>;

/// Returns the command that runs `trees.py` with `arguments`.
fn trees(arguments: &str) -> String {
    format!("python3 -BI -c {} {arguments}", quote(include_str!("trees.py")))
}

/// Returns the lines that [`diff`] should give for two listings.
fn differences(before: &Listing, after: &Listing) -> BTreeSet<String> {
    let classify = |path: &String| match (before.get(path), after.get(path)) {
        (None, _) => Some(format!("added {path}")),
        (_, None) => Some(format!("deleted {path}")),
        (old, new) => (old != new).then(|| format!("changed {path}")),
    };
    before.keys().chain(after.keys()).filter_map(classify).collect()
}

/// Runs `smolder diff`, and returns each change as `CHANGE PATH`.
fn diff(container: &Container, flags: &str) -> BTreeSet<String> {
    let rows = json(&format!("smolder diff --json {} {flags}", container.id));
    let line = |row: &Value| format!("{} {}", row["change"].as_str().unwrap(), row["path"].as_str().unwrap());
    rows.as_array().unwrap().iter().map(line).collect()
}

/// Changes a container's files at random, and checks `diff`, `undo` and `apply` against listings of the
/// files.
fn check_random_changes(flags: &str) {
    let seed: u32 = std::env::var("SEED").map_or(7, |seed| seed.parse().unwrap());
    let _outside = Undo("rmdir /tmp/outside".into());
    sh(&format!("mkdir /tmp/outside; {}", trees(&format!("mutate {seed} {REPO}"))));
    assert_eq!(sh("ls -A /tmp/outside"), "");
    let container = Runtime::Smolder.start_in(PYTHON, &format!("{STAGED} {flags}"), "exec sleep infinity");
    let parse = |text: String| serde_json::from_str::<Listing>(&text).unwrap();
    let in_guest = |verb: &str| parse(container.exec(&trees(&format!("{verb} /etc /srv /src"))).ok());
    let on_host = || parse(sh(&trees(&format!("list {REPO}"))).replace(REPO, "/src"));
    let image = in_guest("list");
    let host = on_host();
    let first = in_guest(&format!("mutate {}", seed + 1));
    container.checkpoint("first");
    let second = in_guest(&format!("mutate {}", seed + 2));
    assert!(differences(&first, &second).len() > 20);
    assert_eq!(diff(&container, ""), differences(&image, &second));
    container.smolder("standby").ok();
    assert_eq!(diff(&container, "--since first"), differences(&first, &second));
    assert_eq!(container.field("state"), "standby");

    on(&container, "undo", "/ --to first").ok();
    assert_eq!(in_guest("list"), first);
    on(&container, "undo", "/").ok();
    assert_eq!((in_guest("list"), diff(&container, ""), on_host()), (image, BTreeSet::new(), host));

    for round in 3..5 {
        let mut view = in_guest(&format!("mutate {}", seed + round));
        view.retain(|path, _| path.starts_with("/src"));
        on(&container, "apply", "").ok();
        assert_eq!((on_host(), diff(&container, "/src")), (view, BTreeSet::new()));
    }
}

#[test]
fn diff_undo_and_apply_agree_with_the_trees() {
    test(|| check_random_changes(""));
}

#[test]
fn diff_undo_and_apply_agree_with_the_trees_on_disk() {
    test(|| check_random_changes("--annotation smolder.upper=disk"));
}

#[test]
fn a_diff_is_safe_to_show_and_an_undo_keeps_to_its_paths() {
    test(|| {
        let container = start_repl("--annotation smolder.upper.size=8m");
        // A new time copies none of the file's data.
        eval(&container, "touch /bin/busybox");
        assert_eq!(on(&container, "diff", "/bin").ok(), "");
        eval(&container, "cp -p /bin/busybox /copy; mv /copy /bin/busybox");
        eval(
            &container,
            r"n=alive; exec 3< /etc/passwd; touch $(printf '/\033[2J\377'); echo x >> /etc/group; rm -r /home",
        );
        let size = json(&format!("smolder diff --json {} /bin", container.id))[0]["bytes"].as_u64().unwrap();
        assert_eq!(
            on(&container, "diff", "").ok(),
            format!(
                "added          0 B  /\\u{{1b}}[2J\\xff\n\
                same    {:>6.1} MiB  /bin/busybox  (copied up whole)\n\
                changed       29 B  /etc/group\ndeleted             /home/\nadded               /in\nadded               /out",
                size as f64 / 1_048_576.0
            )
        );
        assert_eq!(
            on(&container, "diff", "--patch /etc").ok(),
            "diff --git a/etc/group b/etc/group\n--- a/etc/group\n+++ b/etc/group\n@@ -1,2 +1,3 @@\n root:x:0:\n nogroup:x:65534:\n+x"
        );
        for (arguments, message) in [
            ("/etc/group /nothing", "\"/nothing\" is not in the sandbox"),
            ("/etc/group /proc/1", "is on a mount"),
            ("etc", "is not an absolute path"),
            ("/etc --to nothing", "there is no checkpoint nothing"),
        ] {
            on(&container, "undo", arguments).fails_with(message);
        }
        assert_eq!(on(&container, "undo", "/home/").ok(), "restored /home");
        assert_eq!(
            eval(&container, "echo $n; head -c4 <&3; ls -d /home; tail -1 /etc/group"),
            "alive\nroot/home\nx"
        );

        eval(&container, "mkdir /work; touch /work/a /work/b");
        assert_eq!(
            (on(&container, "undo", "/work/a").ok(), eval(&container, "ls /work")),
            ("removed  /work/a".into(), "b".into())
        );

        eval(&container, "head -c 4000000 /dev/urandom > /big");
        container.checkpoint("big");
        eval(&container, "mv /big /moved");
        on(&container, "undo", "/big --to big").fails_with("are free; see `smolder resize`");
        on(&container, "undo", "/big /moved --to big").ok();
        assert_eq!(
            eval(&container, "wc -c /big; ls /moved"),
            "4000000 /big\nls: /moved: No such file or directory"
        );
    });
}

#[test]
fn staged_changes_stay_with_the_container_until_they_are_applied() {
    test(|| {
        let host = || sh(&format!("cd {REPO}; grep -r . | sort | xargs"));
        sh(&format!("cd {REPO}; mkdir d; for f in a b c d/e; do echo old > $f; done"));
        let container = start_repl(STAGED);
        eval(&container, "echo new | tee /src/a /src/b /src/c; cp /bin/busybox /src/su; chmod u+s /src/su");
        container.checkpoint("edited");
        assert_eq!(eval(&container, "rm -rf /src/*; ls /src"), "");
        assert_eq!(host(), "a:old b:old c:old d/e:old");
        container.roll_back("edited").ok();
        let clone = clone_of("edited", STAGED);
        assert_eq!(eval(&clone, "echo clone > /src/a; cat /src/b /src/d/e"), "new\nold");

        sh(&format!("cd {REPO}; echo mine > b; rm c"));
        on(&container, "apply", "")
            .fails_with("nothing is applied, because the host has changed /src/b, /src/c meanwhile");
        on(&container, "apply", "/etc").fails_with("is in no staged directory");
        assert_eq!(on(&container, "apply", "/src/a").ok(), "changed /src/a");
        on(&clone, "apply", "/src/a").fails_with("the host has changed /src/a");
        assert_eq!(host(), "a:new b:mine d/e:old");

        eval(&container, "rm -r /src/d; echo last > /src/f");
        container.stop();
        assert_eq!(
            Vec::from_iter(diff(&container, "/src/d /src/f")),
            ["added /src/f", "deleted /src/d", "deleted /src/d/e"]
        );
        on(&container, "apply", "/src/f").ok();
        container.start_again();
        assert_eq!(container.exec("ls /src | xargs").ok(), "a b c f su");
        assert!(
            on(&container, "apply", "--force")
                .stderr
                .contains("/src/su is a device, a socket or a set-ID program")
        );
        assert_eq!(host(), "a:new b:new c:new f:last");
        Runtime::Smolder
            .run("--annotation smolder.staged=/src", "true")
            .fails_with("is not where a directory of the host's is mounted");
    });
}

#[test]
fn staged_work_is_reviewed_and_applied_for_the_directorys_owner() {
    test(|| {
        sh(&format!(
            r"cd {REPO}; mkdir -p .git/hooks; echo '[core]' > .git/config; echo '*.o' > .gitignore
            seq 3 > old; echo 1 > touched; chown -R 1000:1000 ."
        ));
        let container = start_repl(STAGED);
        eval(
            &container,
            "cd /src; mv old new; echo 2 > touched; touch a.o a.log .git/ORIG_HEAD .git/hooks/pre-push",
        );
        eval(&container, "echo '[user] name = A' >> /src/.git/config");
        sh(&format!("touch {REPO}/touched"));
        let unapplied = || json("smolder ls --unapplied --json")[0]["unapplied"].clone();
        assert_eq!(unapplied(), 8);
        container.smolder("standby").ok();
        assert_eq!((unapplied(), container.field("state")), (8.into(), "standby".into()));
        container.smolder("wake").ok();

        let scope = "/src --gitignore --exclude '*.log'";
        assert_eq!(
            on(&container, "diff", scope).ok(),
            "changed       23 B  /src/.git/  (2 paths)  (staged)\n\
            added          0 B  /src/.git/hooks/pre-push  (staged, held back)\n\
            renamed        6 B  /src/old -> /src/new  (staged)\n\
            changed        2 B  /src/touched  (staged)"
        );
        let stat = on(&container, "diff", &format!("{scope} --stat")).ok();
        assert!(stat.ends_with(" 5 files changed, 2 insertions(+), 1 deletion(-)"), "{stat}");

        let dry_run = on(&container, "apply", &format!("{scope} --dry-run"));
        let digest = dry_run.stderr.split_whitespace().last().unwrap().to_owned();
        on(&container, "apply", &format!("/src --expect {digest}"))
            .fails_with("not those that --expect names");
        let applied = on(&container, "apply", &format!("{scope} --expect {digest}"));
        assert!(applied.stderr.contains("/src/.git/hooks/pre-push could make git"), "{applied:?}");
        assert_eq!(applied.ok(), dry_run.ok());
        assert_eq!(sh(&format!("ls {REPO}; ls {REPO}/.git/hooks")), "new\ntouched");
        assert_eq!(sh(&format!(r"find {REPO} -printf '%U:%G\n' | sort -u")), "1000:1000");

        container.stop();
        assert_eq!(unapplied(), 3);
        on(&container, "apply", "--allow-hooks").ok();
        assert_eq!(sh("smolder ls --unapplied -q"), "");
    });
}

#[test]
fn hard_links_are_applied_as_links() {
    test(|| {
        let container = start_repl(STAGED);
        eval(&container, "cd /src; echo 1 > a; ln a b; ln a c");
        on(&container, "apply", "/src/a /src/b").ok();
        container.stop();
        on(&container, "apply", "").ok();
        assert_eq!(sh(&format!("cd {REPO}; stat -c %h a b c")), "3\n3\n3");
    });
}

#[test]
fn a_reset_starts_the_command_afresh_for_the_same_client() {
    test(|| {
        let container = Container::named();
        let script = r#"echo "start $(cat /f /src/f /v/f 2>/dev/null)"; while read -r word; do echo $word | tee /f /src/f /v/f; done"#;
        let flags = format!("{STAGED} --annotation smolder.volume.data=/v");
        let run = format!(
            "exec {} {flags} {BUSYBOX} {} sh -c {}",
            Runtime::Smolder.ctr_run(),
            container.id,
            quote(script)
        );
        let mut client = Command::new("sh")
            .args(["-c", &run])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = client.stdin.take().unwrap();
        let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
        let mut next = || lines.next().unwrap().unwrap();
        assert_eq!(next(), "start ");
        let pid = container.field("pid");
        for (word, sleeps) in [("one", false), ("two", true)] {
            writeln!(input, "{word}").unwrap();
            assert_eq!(next(), word);
            container.exec("until [ -s /v/f ]; do sleep .1; done").ok();
            if sleeps {
                container.smolder("standby").ok();
            }
            container.smolder("reset").ok();
            assert_eq!(next(), format!("start {word}"));
        }
        assert_eq!((container.field("pid"), diff(&container, "")), (pid, BTreeSet::new()));
        drop(input);
        assert!(client.wait().unwrap().success());
    });
}
