//! Commands that reach a container's files from the host.

use smolder_tests::*;

scenarios! {
    cp_while_running: r#"idle; mkdir -p tree/sub; head -c 700000 /dev/urandom > tree/sub/big; ln -s sub/big tree/link; chmod 750 tree/sub
        nerdctl cp tree box:/tree; inside 'stat -c %a /tree/sub; echo more > /tree/new'
        nerdctl cp box:/tree back; cat back/new; readlink back/link; cmp back/sub/big tree/sub/big"# => "750\nmore\nsub/big";
    cp_never_reaches_the_hosts_files: r#"echo host > secret; idle; inside "mkdir -p $PWD; echo guest > $PWD/secret; ln -s $PWD /link"
        nerdctl cp box:/link/secret got; echo new > new; nerdctl cp new box:/link/secret; cat got secret; inside "cat $PWD/secret"
        nerdctl cp box:/etc/os-release . 2>/dev/null"# => "guest\nhost\nnew", exits 1;
    cp_while_paused: "idle; inside 'echo out > /out'; quietly pause box; nerdctl cp box:/out .; echo in > in; nerdctl cp in box:/in
        quietly unpause box; inside 'cat /in; echo later > /in'; quietly stop box; nerdctl cp box:/in .; cat out in" => "in\nout\nlater";
    cp_while_stopped: "later nerdctl rm box; run --name box --network none $BUSYBOX sh -c 'cat /in /out 2>/dev/null; echo out > /out'
        nerdctl cp box:/out got; cat got; echo in > in; nerdctl cp in box:/in; nerdctl start -a box" => "out\nin\nout";
    commit: "idle; inside 'echo new > /made; rm /bin/vi; rm -r /etc/group /var; mkdir /var; touch /var/only'; IMAGE=localhost/committed:1
        later ctr images rm --sync $IMAGE; quietly commit box $IMAGE; once 'cat /made; ls /var; ls /bin /etc | grep -xE \"vi|group|sh\"'" => "new\nonly\nsh";
    diff: "idle; inside 'echo new > /made; rm /bin/vi; echo >> /etc/group'; changes() { nerdctl diff box | grep -E 'made|vi|group|more'; }
        changes; inside 'mv /made /more'; changes | tail -1" => "D /bin/vi\nC /etc/group\nA /made\nA /more";
    export: "idle; inside 'echo new > /made; rm /bin/vi'; nerdctl export -o all.tar box; tar xOf all.tar made; tar tf all.tar | grep -xE 'bin/(vi|sh)'" => "new\nbin/sh";
}

#[test]
fn a_container_that_is_removed_on_exit_saves_nothing() {
    // The first event in the snapshot's directory is either the save or the directory's removal.
    let script = r#"cat > watch.py <<'PY'
import ctypes, os, sys
libc = ctypes.CDLL(None)
events, created_or_renamed, deleted = libc.inotify_init(), 0x180, 0x400
watch = libc.inotify_add_watch(events, sys.argv[1].encode(), created_or_renamed | deleted)
open("go", "w")
assert watch > 0
print(b"upper.journal" in os.read(events, 4096))
PY
        script='touch /f /w/up; until [ -e /w/go ]; do sleep .2; done'
        watch() { await ls up; python3 watch.py $(ls -d /var/lib/smolder/{snapshots,converted/containers}/*/sandboxes/.. 2>/dev/null); rm go up; }
        watch & once "$script" -v "$PWD:/w"; wait $!
        start "$script" -v "$PWD:/w" --log-driver none --annotation smolder.upper.sync=1h; watch"#;
    tidy(|| assert_eq!(sh(&crate::with_prelude(Runtime::Smolder, script)), "False\nTrue"));
}
