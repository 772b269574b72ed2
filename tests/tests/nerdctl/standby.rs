//! Standby, as a user of nerdctl has it.

use smolder_tests::*;

fn smolder(script: &str) -> String {
    sh(&crate::with_prelude(Runtime::Smolder, script))
}

#[test]
fn a_sleeping_web_server_answers_at_the_first_try_fifty_times() {
    let script = r#"cat > count.py <<'PY'
import http.server, itertools
visits = itertools.count()
class Handler(http.server.SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Visit", next(visits))
        super().end_headers()
http.server.test(Handler, http.server.ThreadingHTTPServer, bind="0.0.0.0")
PY
        echo page > index.html
        IMAGE=$PYTHON NET=bridge start 'cd /w; exec python3 count.py' -v "$PWD:/w" -p 127.0.0.1:8080:8000 --log-driver none \
            --annotation smolder.standby.after=2s
        await curl -f 127.0.0.1:8080
        until [[ $(smolder ls) == *standby* ]]; do sleep .5; done
        # That sleep came by itself. The others are by hand, and the last packet of a visit may undo one.
        for visit in $(seq 50); do
            [[ $(curl -sf -w '%header{visit}' 127.0.0.1:8080) == page$'\n'$visit ]]
            while pgrep firecracker >/dev/null; do smolder standby box; done
        done
        echo $visit"#;
    tidy(|| assert_eq!(smolder(script), "50"));
}

#[test]
fn cp_wakes_a_sandbox_and_inspecting_does_not() {
    let script = "idle; inside 'echo kept > /f'; smolder standby box
        quietly ps; quietly inspect box; quietly top box; quietly stats --no-stream; quietly diff box
        smolder ls | awk 'NR > 1 {print $2, $3}'; nerdctl cp box:/f .; cat f; smolder inspect box | grep -o '(files)'";
    tidy(|| assert_eq!(smolder(script), "box standby\nkept\n(files)"));
}

/// A host that shuts down stops the container's systemd scope, which kills every process in the scope.
#[test]
fn a_suspended_sandbox_continues_on_a_new_address_with_its_open_files_and_locks() {
    let script = r#"cat > server.py <<'PY'
import fcntl, socket
log, server = open("/w/log", "a", 1), socket.create_server(("", 7))
fcntl.flock(log, fcntl.LOCK_EX)
print("before", file=log)
while True:
    with server.accept()[0] as client:
        print("after", file=log)
        client.send(socket.gethostbyname(socket.gethostname()).encode())
PY
        IMAGE=$PYTHON NET=bridge start 'exec python3 /w/server.py' -v "$PWD:/w"
        address() { nerdctl inspect -f '{{.NetworkSettings.IPAddress}}' box; }
        await grep before log; old=$(address); smolder standby box
        systemctl kill -s KILL 'nerdctl-*.scope'; nerdctl wait box; quietly start box
        new=$(address); [[ $new != "$old" ]]; await bash -c "[[ \$(cat < /dev/tcp/$new/7) == $new ]]"
        uniq log; flock -n log true || echo locked; inside "grep -c $old /proc/net/fib_trie || true""#;
    tidy(|| assert_eq!(smolder(script), "137\nbefore\nafter\nlocked\n0"));
}

#[test]
fn under_network_rules_a_published_port_answers_and_the_guest_cannot_choose_a_trusted_name_server() {
    let script = "NET=bridge start 'echo page > /tmp/index.html; exec httpd -f -h /tmp' -p 127.0.0.1:8080:80 --log-driver none \
            --annotation smolder.network.deny=all,192.0.2.1 --dns 10.4.0.53
        await curl -f 127.0.0.1:8080; smolder standby box; curl -sf 127.0.0.1:8080
        inside 'nc 10.4.0.1 22 2>&1 | grep -o refused; echo nameserver 10.4.0.54 > /etc/resolv.conf'
        quietly restart -t 0 box; smolder network box --json | grep -o '10.4.0.5.'";
    tidy(|| assert_eq!(smolder(script), "page\nrefused\n10.4.0.53"));
}
