//! A cluster of one node. The control plane runs on the development machine, where it is fast, and kubelet
//! runs in the lab. They reach each other's loopback through the lab's SSH connection.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use smolder_tests::shell::quote;
use smolder_tests::*;
use tempfile::TempDir;

/// Returns the configuration files, which are the same on both machines. One certificate serves every server
/// and client.
fn config_files(dir: &str, api: u16, kubelet: u16) -> [(&'static str, String); 2] {
    let certificate = format!("{dir}/certificate");
    let key = format!("{dir}/key");
    let kubeconfig = serde_json::json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": format!("https://127.0.0.1:{api}"), "certificate-authority": certificate}}],
        "users": [{"name": "lab", "user": {"client-certificate": certificate, "client-key": key}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    });
    let settings = serde_json::json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "address": "127.0.0.1", "port": kubelet, "healthzPort": 0, "tlsCertFile": certificate, "tlsPrivateKeyFile": key,
        "authentication": {"x509": {"clientCAFile": certificate}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "systemd", "makeIPTablesUtilChains": false, "resolvConf": "", "runtimeRequestTimeout": "5m",
        "volumeStatsAggPeriod": "10s", "shutdownGracePeriod": "60s",
    });
    [("kubeconfig", kubeconfig.to_string()), ("kubelet.yaml", settings.to_string())]
}

/// The control plane's servers and the node. Dropping this stops them all.
pub struct Cluster {
    pub dir: TempDir,
    node: Option<Child>,
    servers: Vec<Child>,
}

/// Returns `N` different TCP ports that are free on the loopback.
pub fn free_ports<const N: usize>() -> [u16; N] {
    [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|held| held.local_addr().unwrap().port())
}

fn ssh() -> String {
    format!("ssh -F {}", quote(&std::env::var("LAB_SSH_CONFIG").expect("use hack/test kubernetes")))
}

fn lab_command(script: &str) -> String {
    format!("{} lab {}", ssh(), quote(&format!("exec bash -euo pipefail -c {}", quote(script))))
}

/// Runs `script` in the lab, and returns its output.
#[track_caller]
pub fn on_node(script: &str) -> String {
    sh(&lab_command(script))
}

impl Cluster {
    /// Starts the cluster, and waits until the node is ready.
    pub fn start() -> Self {
        let mut cluster = Self { dir: TempDir::new().unwrap(), node: None, servers: Vec::new() };
        let dir = cluster.dir.path().display().to_string();
        let [etcd, peers, api, kubelet] = free_ports();
        sh(&format!(
            "cd {dir}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate \
                -subj /O=system:masters/CN=lab -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
        ));
        for (name, text) in config_files(&dir, api, kubelet) {
            fs::write(format!("{dir}/{name}"), text).unwrap();
        }
        sh(&format!("tar cC {dir} . | {}", lab_command(&format!("mkdir {dir}; tar xC {dir}"))));
        let node = std::fs::canonicalize(env!("CARGO_BIN_EXE_smolder-node")).unwrap();
        sh(&format!("{} < {node:?}", lab_command("install /dev/stdin /opt/lab/node")));
        // The node gets an SSH connection of its own, so that its forwarded ports close when it ends.
        let ports = format!("-S none -R {api}:127.0.0.1:{api} -L {kubelet}:127.0.0.1:{kubelet}");
        let mut node = Command::new("bash");
        node.args(["-c", &format!("exec {} {ports} lab /opt/lab/node {dir}", ssh())]);
        cluster.node = Some(node.stdin(Stdio::piped()).spawn().unwrap());

        let etcd = format!("http://127.0.0.1:{etcd}");
        cluster.serve(&format!(
            "etcd --unsafe-no-fsync --listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls http://127.0.0.1:{peers}"
        ));
        cluster.serve(&format!(
            "kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --secure-port {api} --advertise-address 10.0.2.2 \
            --endpoint-reconciler-type none --service-cluster-ip-range 10.7.0.0/24 --allow-privileged --authorization-mode RBAC \
            --tls-cert-file certificate --tls-private-key-file key --client-ca-file certificate \
            --service-account-issuer https://lab.invalid --service-account-key-file certificate --service-account-signing-key-file key \
            --kubelet-client-certificate certificate --kubelet-client-key key --kubelet-preferred-address-types Hostname --kubelet-timeout 1m"
        ));
        eventually("the API server is ready", || cluster.try_sh("kubectl get --raw /readyz").status == 0);
        let shared = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0";
        cluster.serve(&format!("kube-scheduler {shared}"));
        cluster.serve(&format!(
            "kube-controller-manager {shared} --root-ca-file certificate --service-account-private-key-file key --node-monitor-grace-period 10m"
        ));
        eventually("the node is ready", || {
            assert!(cluster.node.as_mut().unwrap().try_wait().unwrap().is_none(), "the node's set-up failed");
            cluster.try_sh("sleep 1; ready node/localhost").status == 0
        });
        cluster
    }

    /// Starts one of the control plane's servers.
    fn serve(&mut self, command: &str) {
        let argv: Vec<_> = command.split_whitespace().collect();
        let log = File::create(self.dir.path().join(format!("{}.log", argv[0]))).unwrap();
        let mut server = Command::new(argv[0]);
        server.args(&argv[1..]).current_dir(&self.dir).stdout(Stdio::null()).stderr(log);
        self.servers.push(server.spawn().unwrap());
    }

    /// Runs `script` on the development machine, after `prelude.sh`.
    pub fn try_sh(&self, script: &str) -> Outcome {
        let dir = self.dir.path();
        let repository = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
        let prelude = include_str!("prelude.sh");
        try_sh(&format!("cd {dir:?}; REPO={}\n{prelude}\n{script}", quote(repository)))
    }

    /// Runs `script` as [`Self::try_sh`] does, asserts that it succeeded, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let outcome = self.try_sh(script);
        assert_eq!(outcome.status, 0, "{script}: {outcome:#?}");
        outcome.ok()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // `wait` closes the node's stdin, which tells the node to clean up and end.
        let _ = self.node.as_mut().map(Child::wait);
        for server in &mut self.servers {
            let _ = server.kill().and_then(|()| server.wait());
        }
    }
}
