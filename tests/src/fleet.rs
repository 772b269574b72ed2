//! Labs that share a bucket on the development machine.

use smolder_test_s3::{SECRET, Server};

use crate::lab::Lab;
use crate::shell::{Outcome, eventually, sh, try_sh};

/// Each script begins with this.
const PRELUDE: &str = r#"
run() { ctr run -d --snapshotter smolder --runtime io.containerd.smolder.v2 "$@"; }
inside() { ctr task exec --exec-id "e$RANDOM" "$1" sh -c "$2"; }
remove() { ctr task rm -f "$1" 2>/dev/null || true; ctr container rm "$1"; }
field() { smolder inspect --json "$1" | python3 -c "import json, sys; print(json.load(sys.stdin)['$2'] or '')"; }
await() { until "$@" &>/dev/null; do sleep .5; done; }
"#;
/// The client needs root certificates even for plain HTTP, and the lab has none.
const ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

/// An S3 server, and the hosts that are configured to use it. Dropping this removes the hosts' containers and checkpoints.
pub struct Fleet<const HOSTS: usize> {
    /// The hosts.
    pub hosts: [Host; HOSTS],
    /// The server, whose prefix `fleet` the hosts use.
    pub server: Server,
}

/// A lab whose scripts have the shell functions `run`, `inside`, `remove`, `field` and `await`.
pub struct Host(pub Lab);

impl Host {
    /// Runs `script` in the lab.
    pub fn try_sh(&self, script: &str) -> Outcome {
        try_sh(&self.0.command(&format!("{PRELUDE}{script}")))
    }

    /// Runs `script` in the lab, asserts that it succeeded, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).ok()
    }

    /// Adds a line to the end of the configuration file, which is in its section `[remote]`.
    pub fn configure(&self, line: &str) {
        self.sh(&format!("echo '{line}' >> /etc/smolder/config.toml"));
    }
}

impl<const HOSTS: usize> Fleet<HOSTS> {
    /// Starts a server, and configures `labs` to use it with an encryption key.
    pub fn start(labs: [Lab; HOSTS]) -> Self {
        let fleet = Self { hosts: labs.map(Host), server: Server::start() };
        for host in &fleet.hosts {
            sh(&format!("{} < {ROOTS}", host.0.command(&format!("install -D /dev/stdin {ROOTS}"))));
            sh(&format!("{} -O forward -R 9000:{} lab", host.0.ssh(), fleet.server.address()));
            host.sh(&format!(
                r#"mkdir -p /etc/smolder ~/.aws; cd /etc/smolder; touch config.toml; cp config.toml config.before
                printf '[default]\naws_access_key_id = {SECRET}\naws_secret_access_key = {SECRET}\n' > ~/.aws/credentials
                echo key | sha256sum | cut -c1-64 > remote.key
                printf '[remote]\nurl = "s3://bucket/fleet"\nendpoint = "http://127.0.0.1:9000"\n' >> config.toml
                echo 'key_file = "/etc/smolder/remote.key"' >> config.toml"#
            ));
            eventually("the server is ready", || {
                host.try_sh("curl -f 127.0.0.1:9000/minio/health/cluster").status == 0
            });
        }
        fleet
    }
}

impl<const HOSTS: usize> Drop for Fleet<HOSTS> {
    fn drop(&mut self) {
        self.server.plan(None);
        for host in &self.hosts {
            host.try_sh(&format!(
                "set +e; for id in $(ctr containers ls -q); do remove $id; done; smolder tidy; cd /etc/smolder
                mv config.before config.toml; rm -rf remote.key ~/.aws {ROOTS} /var/lib/smolder/states; smolder prune --all"
            ));
            try_sh(&format!("{} -O cancel -R 9000:{} lab", host.0.ssh(), self.server.address()));
        }
    }
}
