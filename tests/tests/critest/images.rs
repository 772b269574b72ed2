//! Stand-ins for the images that critest pulls. Each has only what critest looks at.

use serde_json::json;
use smolder_tests::cri::{Registry, script};
use smolder_tests::layers::entry;
use smolder_tests::sh;
use tar::EntryType::{Directory, Regular};

const PASSWD: &str = "root:x:0:0::/root:/bin/sh\nwww-data:x:33:33::/:/bin/false\ndefault-user:x:1000:1000::/:/bin/sh\nnobody:x:65534:65534::/home:/bin/false\n";
const GROUP: &str = "root:x:0:\nwww-data:x:33:\ndefault-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\nnogroup:x:65534:\n";

pub fn add_all(registry: &Registry) {
    let tools = [script("bin/pgrep", r#"exec pidof "$@""#), script("bin/ipcs", "exec cat /proc/sysvipc/shm")];
    registry.add("e2e-test-images/busybox", &["1.29-2"], &tools, json!({}));

    for (name, tag, port) in [
        ("e2e-test-images/nginx", "1.14-2", 80),
        ("e2e-test-images/httpd", "2.4.39-4", 80),
        ("k8s-staging-cri-tools/hostnet-nginx-amd64", "latest", 12003),
    ] {
        let serve = format!(
            "echo $$ > /var/run/nginx.pid; echo httpd; httpd -f -p {port} -h /var/run & trap exit TERM; wait"
        );
        let page =
            [entry(Directory, "var/run", 0o755, ""), entry(Regular, "var/run/index.html", 0o644, "a page")];
        let files = [&page[..], &[script("bin/nginx", &serve)]].concat();
        registry.add(name, &[tag], &files, json!({"Cmd": ["nginx", "master process"]}));
    }

    // Busybox drops a set-user-ID privilege, so this image has the lab's own `id` and its libraries.
    let libraries = sh("ldd /usr/bin/id | grep -o '/[^ ]*'");
    let copy = |path: &str, mode| entry(Regular, &path[1..], mode, std::fs::read(path).unwrap());
    let files: Vec<_> =
        libraries.lines().map(|path| copy(path, 0o755)).chain([copy("/usr/bin/id", 0o4755)]).collect();
    let report = json!({"Cmd": ["sh", "-c", "echo Effective uid: $(/usr/bin/id -u)"]});
    registry.add("e2e-test-images/nonewprivs", &["1.3"], &files, report);

    let add = |name: &str, tags: &[&str], files: &[_], settings| {
        registry.add(&format!("k8s-staging-cri-tools/test-image-{name}"), tags, files, settings)
    };
    let accounts = [entry(Regular, "etc/passwd", 0o644, PASSWD), entry(Regular, "etc/group", 0o644, GROUP)];
    for (name, user) in [
        ("user-uid", "1002"),
        ("user-username", "www-data"),
        ("user-uid-group", "1003:1004"),
        ("user-username-group", "www-data:1004"),
        ("predefined-group", "1000"),
    ] {
        add(name, &["latest"], &accounts, json!({"User": user}));
    }
    let latest = ["1", "2", "3", "latest"].map(|name| (name, &["latest"][..]));
    for (name, tags) in
        latest.into_iter().chain([("tags", &["1", "2", "3"][..]), ("tag", &["test"]), ("tag", &["all"])])
    {
        add(name, tags, &[entry(Regular, format!("{name}-{}", tags[0]), 0o644, "")], json!({}));
    }
}
