//! Two labs that share a bucket on this machine.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use smolder_tests::shell::{Outcome, quote};
use smolder_tests::{eventually, sh, try_sh};
use tempfile::TempDir;

const SECRET: &str = "only-for-tests";
/// Each script begins with this.
const PRELUDE: &str = r#"
export SSL_CERT_FILE=/run/roots.pem
run() { ctr run -d --snapshotter smolder --runtime io.containerd.smolder.v2 "$@"; }
inside() { ctr task exec --exec-id "e$RANDOM" "$1" sh -c "$2"; }
remove() { ctr task rm -f "$1" 2>/dev/null; ctr container rm "$1"; }
"#;

/// An S3 server, and the two hosts that are configured to use it.
pub struct Fleet {
    pub hosts: [Host; 2],
    server: Child,
    dir: TempDir,
    port: u16,
}

/// A lab, by its number.
pub struct Host(u32);

impl Host {
    fn ssh(&self) -> String {
        format!("ssh -F $CACHE/lab{}/ssh_config", self.0)
    }

    pub fn try_sh(&self, script: &str) -> Outcome {
        let command = format!("exec bash -euo pipefail -c {}", quote(&format!("{PRELUDE}{script}")));
        try_sh(&format!("{} lab {}", self.ssh(), quote(&command)))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).ok()
    }
}

impl Fleet {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("data/bucket")).unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut minio = Command::new(std::env::var("SMOLDER_MINIO").expect("use hack/test remote"));
        minio
            .args(["server", "--quiet", "--address", &format!("127.0.0.1:{port}"), "data"])
            .current_dir(&dir);
        minio.envs([("MINIO_ROOT_USER", SECRET), ("MINIO_ROOT_PASSWORD", SECRET)]).env("HOME", dir.path());
        minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        let server = minio.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let fleet = Self { hosts: [Host(1), Host(2)], server, dir, port };
        for host in &fleet.hosts {
            // The client needs root certificates even for plain HTTP, and the lab has none.
            sh(&format!("{} lab 'cat > /run/roots.pem' < /etc/ssl/certs/ca-certificates.crt", host.ssh()));
            sh(&format!("{} -O forward -R 9000:127.0.0.1:{port} lab", host.ssh()));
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

    /// Counts the chunks in the bucket. The server has a directory for each object.
    pub fn chunks(&self) -> usize {
        self.dir.path().join("data/bucket/fleet/default/chunks").read_dir().map_or(0, Iterator::count)
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        for host in &self.hosts {
            host.try_sh(
                "cd /etc/smolder; mv config.before config.toml; rm -r remote.key ~/.aws; smolder prune --all",
            );
            try_sh(&format!("{} -O cancel -R 9000:127.0.0.1:{} lab", host.ssh(), self.port));
        }
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
