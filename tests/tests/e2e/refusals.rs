//! Bad input, and requests that a VM cannot honour. Each gets an error that names it, and leaves nothing
//! behind.

use smolder_tests::host::Undo;
use smolder_tests::*;

#[test]
fn a_bad_annotation_or_an_impossible_request_is_named() {
    tidy(|| {
        for (flags, message) in [
            ("--annotation smolder.memroy=1g", "unknown annotation \"smolder.memroy\""),
            ("--annotation smolder.cpus=99", "smolder.cpus is 99, and must be from 1 to 32"),
            ("--annotation smolder.ttl=60", "is not a duration"),
            ("--net-host", "the host's net namespace"),
            ("--mount type=bind,src=/nonesuch,dst=/mnt,options=rbind", "cannot bind \"/nonesuch\""),
            (
                "--mount type=bind,src=/etc,dst=/etc/passwd,options=rbind",
                "cannot mount bind on \"/etc/passwd\"",
            ),
            ("--mount type=tmpfs,src=tmpfs,dst=/mnt,options=nonsense", "cannot mount tmpfs on \"/mnt\""),
            ("--cpuset-cpus 99", "cannot set cpuset.cpus"),
            ("--log-uri binary-v2:///bin/true", "the logger ended before it was ready"),
        ] {
            Runtime::Smolder.run(flags, "true").fails_with(message);
        }
    });
}

#[test]
fn a_typo_in_the_configuration_is_named_by_every_program() {
    tidy(|| {
        let _restore = Undo("mv /tmp/config.toml /etc/smolder/config.toml".into());
        sh("cp /etc/smolder/config.toml /tmp; echo '[limits]\nmemroy = 1' > /etc/smolder/config.toml");
        let message = "/etc/smolder/config.toml: line 2: unknown field `memroy`";
        Runtime::Smolder.run("", "true").fails_with(message);
        try_sh("smolder-snapshotter").fails_with(message);
        try_sh("smolder doctor >&2").fails_with(message);
    });
}
