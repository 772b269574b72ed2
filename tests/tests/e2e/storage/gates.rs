//! `smolder gate`: path rules that make a container's files read-only, or deny access to them.

use super::*;

/// One directory on each kind of storage: the upper, a tmpfs, a volume, a staged directory and a bind mount.
const DIRS: [&str; 5] = ["/opt", "/dev/shm", "/v", "/src", "/host"];

/// A script that tries each way to reach a gated file, from inside and outside its directory, and prints the
/// ways that worked.
const ATTEMPTS: &str = r#"import os, subprocess, sys
def write(path): open(path, "a").close()
for top in sys.argv[1:]:
    kept = top + "/above/kept"
    os.chdir(kept)
    attempts = {
        "read": lambda: open("file").read(), "list": lambda: os.listdir(), "write": lambda: write("file"),
        "create": lambda: write("new"), "chmod": lambda: os.chmod("file", 0o777), "truncate": lambda: os.truncate("file", 0),
        "symlink": lambda: write(top + "/way"), "link": lambda: os.link("file", top + "/second"),
        "replace": lambda: os.rename(top + "/other", "file"), "mkdir": lambda: os.mkdir("dir"),
        "os.remove": lambda: os.remove("file"), "rm": lambda: subprocess.run(["rm", "file"], stderr=subprocess.DEVNULL, check=True),
        "rename": lambda: os.rename(kept, top + "/moved"), "parent": lambda: os.rename(top + "/above", top + "/moved"),
        "beside": lambda: write(top + "/above/beside"),
    }
    def works(attempt):
        try: attempt(); return True
        except (PermissionError, subprocess.CalledProcessError): return False
    print(*(name for name, attempt in attempts.items() if works(attempt)))"#;

fn gate(container: &Container, arguments: &str) {
    on(container, "gate", arguments).ok();
}

#[test]
fn a_gate_stops_every_way_to_a_file_on_every_kind_of_storage() {
    test(|| {
        let _host = Undo("rm -r /tmp/host".into());
        sh("mkdir /tmp/host");
        let flags = format!(
            "{STAGED} --annotation smolder.volume.data=/v --mount type=bind,src=/tmp/host,dst=/host,options=rbind:rw"
        );
        let container = start_repl_in(PYTHON, &flags);
        let dirs = DIRS.join(" ");
        eval(
            &container,
            &format!(
                "for top in {dirs}; do cd $top; mkdir -p above/kept; echo text | tee other > above/kept/file; ln -s above/kept/file way; done"
            ),
        );
        eval(&container, "exec 3>> /opt/above/kept/file 4>> /host/above/kept/file");
        let attempts = || container.exec(&format!("python3 -BI -c {} {dirs}", quote(ATTEMPTS))).ok();
        for (access, possible) in [("ro", "read list beside"), ("DENY", "beside")] {
            DIRS.iter().for_each(|top| gate(&container, &format!("{top}/above/kept {access}")));
            assert_eq!(attempts(), [possible; 5].join("\n"));
            container.smolder("standby").ok();
        }
        assert_eq!(
            eval(&container, "for fd in 3 4; do echo more 2>/dev/null >&$fd || echo refused; done"),
            "refused\nrefused"
        );

        let log = json(&format!("smolder gate --json --log {}", container.id));
        let has = |fields: [&str; 4]| {
            log.as_array().unwrap().iter().any(|row| {
                ["by", "operation", "gate", "name"].map(|field| row[field].as_str().unwrap()) == fields
            })
        };
        assert!(
            has(["guest", "remove", "/opt/above/kept", "file"])
                && has(["host", "remove", "/host/above/kept", "file"]),
            "{log:#}"
        );
        assert!(
            has(["guest", "rename", "/v/above", "above"]) && log.to_string().contains(r#""program":"rm""#),
            "{log:#}"
        );

        DIRS.iter().for_each(|top| gate(&container, &format!("{top}/above/kept allow")));
        assert_eq!(on(&container, "gate", "").ok(), "");
        let files = format!("for top in {dirs}; do cat $top/way; mv $top/above $top/moved; done");
        assert_eq!(eval(&container, &files), ["text"; 5].join("\n"));
    });
}

#[test]
fn gates_nest_and_survive_a_clone_a_rollback_and_a_restart() {
    test(|| {
        sh(&format!("echo secret > {REPO}/.env"));
        let flags =
            format!("--cap-add CAP_SYS_ADMIN --mount type=bind,src={REPO},dst=/var/host,options=rbind:rw");
        let container = Runtime::Smolder.idle(&flags);
        let probe = "for f in /f /tmp/f /dev/shm/f /var/host/f /dev/null; do (: > $f) 2>/dev/null && echo $f; done; cat /var/host/.env 2>&1 || true";
        let expected = "/tmp/f\n/dev/null\ncat: can't open '/var/host/.env': Permission denied";
        container.exec("mkdir /tmp/d").ok();
        container.checkpoint("before");
        container.exec("ln -s var/host /link; mkdir -p /tmp/d/later").ok();
        for (arguments, message) in [("/proc/1 deny", "has no gates"), ("/tmp rw", "invalid value")] {
            on(&container, "gate", arguments).fails_with(message);
        }
        ["/ ro", "/tmp allow", "/link/.env deny", "/tmp/d/later ro"]
            .iter()
            .for_each(|arguments| gate(&container, arguments));
        assert_eq!(
            on(&container, "gate", "").ok(),
            "ro    /\nallow /tmp\nro    /tmp/d/later\ndeny  /var/host/.env"
        );
        assert_eq!(container.exec(probe).ok(), expected);
        // The host enforces the rules on its own files, so neither a new mount in the guest nor a new file of
        // the same name gets past them.
        sh(&format!("cd {REPO}; echo other > new; mv new .env"));
        container
            .exec("mkdir /tmp/again; mount --bind /var/host /tmp/again; cat /tmp/again/.env")
            .fails_with("Permission denied");

        container.checkpoint("after");
        assert_eq!(clone_of("after", &flags).exec(probe).ok(), expected);
        container.roll_back("before").ok();
        assert_eq!(container.exec(probe).ok(), expected);
        container.exec("rmdir /tmp/d || mkdir /tmp/d/later").fails_with("can't create directory");
        container.stop();
        container.start_again();
        assert_eq!(container.exec(probe).ok(), expected);
    });
}

#[test]
fn a_gate_can_name_a_path_that_does_not_exist_yet() {
    test(|| {
        let bound = format!("--mount type=bind,src={REPO},dst=/bound,options=rbind:rw");
        let container = Runtime::Smolder.idle(&format!("{STAGED} {bound}"));
        for path in ["/src/.env", "/bound/.env", "/later/secret"] {
            gate(&container, &format!("{path} deny"));
            container.exec(&format!("mkdir -p /later; echo 1 > {path}")).fails_with("Permission denied");
        }
        sh(&format!("cd {REPO}; echo secret > .env; echo public > other"));
        eventually("the sandbox has the host's files", || {
            container.exec("cat /src/other /bound/other").status == 0
        });
        for path in ["/src/.env", "/bound/.env"] {
            container.exec(&format!("cat {path}")).fails_with("Permission denied");
        }
        // The guest has this file cached under both of its paths.
        gate(&container, "/bound/other deny");
        container.exec("cat /src/other").fails_with("Permission denied");
    });
}
