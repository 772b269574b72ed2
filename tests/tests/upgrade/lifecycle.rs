//! A sandbox in each state in which an upgrade can find one.

use smolder_tests::{BUSYBOX, Runtime, eventually, sh};

use crate::operations::use_in_every_way;
use crate::programs::Version;
use crate::sandbox::Sandbox;

/// A sandbox that runs throughout. The new CLI drives the old shim.
mod running {
    use super::*;

    #[test]
    fn before() {
        let sandbox = Sandbox::create("running", "");
        sandbox.eval("(n=0; while sleep 5; do n=$((n + 1)); echo $n; done) >&4 2>&4 & counter=$!");
        sandbox.await_log("1\n");
        sandbox.keep();
    }

    #[test]
    fn after() {
        let sandbox = Sandbox::open("running");
        sandbox.assert_shim(Version::Release);
        assert_eq!(sandbox.field("sleeps"), 0);

        let count_so_far = sandbox.log().lines().count();
        eventually("the counter goes on", || sandbox.log().lines().count() > count_so_far);
        sandbox.eval("kill $counter; wait");
        for (index, line) in sandbox.log().lines().enumerate() {
            assert_eq!(line, (index + 1).to_string(), "the counter lost or repeated a line");
        }
        use_in_every_way(&sandbox);
    }
}

/// A nerdctl container in standby, which a connection to its published port wakes.
mod standby {
    use super::*;

    const NERDCTL: &str = "nerdctl --snapshotter smolder";

    /// Returns the number of requests that the server has answered, this one included.
    fn request() -> String {
        sh("until head -1 < /dev/tcp/127.0.0.1/8080 | grep .; do sleep .5; done")
    }

    #[test]
    fn before() {
        sh(&format!(
            "{NERDCTL} run -d --runtime io.containerd.smolder.v2 --name web -p 127.0.0.1:8080:80 {BUSYBOX} \
            sh -c 'n=0; while :; do n=$((n + 1)); echo $n | nc -l -p 80; done'"
        ));
        assert_eq!([request(), request()], ["1", "2"]);
        sh("smolder standby web");
    }

    #[test]
    fn after() {
        let sandbox = Sandbox::open(&sh("nerdctl ps -q --no-trunc --filter name=^web$"));
        sandbox.assert_shim(Version::Release);
        assert_eq!(sandbox.field("state"), "standby");
        assert_eq!(request(), "3");
        assert_eq!(sandbox.field("last_wake")["cause"], "packet");

        // The new shim gives the old guest agent a new network to configure.
        sh("smolder standby web");
        sandbox.make_stored();
        sh(&format!("{NERDCTL} start web"));
        sandbox.assert_shim(Version::WorkingTree);
        assert_eq!(request(), "4");
        sh("smolder standby web");
        assert_eq!(request(), "5");
        sh(&format!("{NERDCTL} rm -f web"));
    }
}

/// A paused sandbox, which the old shim resumes and the new shim then continues from a second pause.
mod paused {
    use super::*;

    #[test]
    fn before() {
        let sandbox = Sandbox::create("paused", "");
        sandbox.task("pause").ok();
        sandbox.keep();
    }

    #[test]
    fn after() {
        let sandbox = Sandbox::open("paused");
        sandbox.assert_shim(Version::Release);
        assert_eq!(sandbox.status(), "PAUSED");
        assert_eq!(sandbox.field("state"), "paused");
        sandbox.task("resume").ok();
        sandbox.assert_knows_secret();

        sandbox.task("pause").ok();
        sandbox.make_stored();
        sandbox.start();
        sandbox.assert_knows_secret();
    }
}

/// A sandbox whose shim was killed during standby. The new shim drives the old guest agent.
mod stored {
    use super::*;

    #[test]
    fn before() {
        let sandbox = Sandbox::create("stored", "");
        sh(&sandbox.exec_command("-d", "echo $$ > /exec.pid; exec sleep 1000000"));
        sandbox.exec("until [ -s /exec.pid ]; do sleep .1; done").ok();
        sandbox.smolder("standby").ok();
        sandbox.make_stored();
        sandbox.keep();
    }

    #[test]
    fn after() {
        let sandbox = Sandbox::open("stored");
        assert_eq!(sandbox.field("state"), "stored");
        sandbox.start();
        assert_eq!(sandbox.field("last_wake")["cause"], "start");
        assert_eq!(sandbox.eval("xargs -0 < /proc/$(cat /exec.pid)/cmdline"), "sleep 1000000");
        use_in_every_way(&sandbox);
    }
}

/// A stopped container, of which only the saved files remain.
mod stopped {
    use super::*;

    #[test]
    fn before() {
        let sandbox = Sandbox::create("stopped", "");
        sandbox.eval(
            "cd /work; echo text > file; chown 12:34 file; chmod 640 file; ln file hard; ln -s file soft; \
            truncate -s 64M sparse; echo end >> sparse; echo added:x:7: >> /etc/group; rm /bin/vi",
        );
        sandbox.stop();
        sandbox.keep();
    }

    #[test]
    fn after() {
        let sandbox = Sandbox::open("stopped");
        let changes = [
            "deleted /bin/vi",
            "changed /etc/group",
            "added /work",
            "added /work/file",
            "added /work/hard",
            "added /work/soft",
            "added /work/sparse",
        ];
        assert_eq!(sandbox.diff("/bin /etc /work"), changes);

        sandbox.start();
        assert_eq!(sandbox.diff("/bin /etc /work"), changes);
        let files = sandbox.eval(
            "cd /work; stat -c '%u:%g %a %h' file; readlink soft; cat hard; stat -c %s sparse; tail -c 4 sparse; \
            tail -1 /etc/group; [ -e /bin/vi ] || echo no vi",
        );
        assert_eq!(files, "12:34 640 2\nfile\ntext\n67108868\nend\nadded:x:7:\nno vi");
    }
}

/// A stopped runc container whose files are in Smolder's snapshotter.
mod stopped_under_runc {
    use super::*;

    #[test]
    fn before() {
        let run = Runtime::RuncOnSmolderSnapshots.ctr_run();
        assert_eq!(sh(&format!("{run} {BUSYBOX} under-runc sh -c 'echo >> /runs; wc -l < /runs'")), "1");
    }

    #[test]
    fn after() {
        assert_eq!(Sandbox::open("under-runc").task("start").ok(), "2");
    }
}
