//! A Kubernetes cluster. The control plane runs on the development machine, where it is fast, and each lab
//! runs a kubelet. They reach each other's loopback through the labs' SSH connections.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::lab::Lab;
use crate::shell::{Outcome, eventually, quote, sh, try_sh};

/// The names of the nodes. The API server reaches each kubelet under its node's name.
pub const NODE_NAMES: [&str; 2] = ["localhost", "127.0.0.1"];

/// Whether a cluster's nodes have Smolder when they join.
#[derive(Clone, Copy, PartialEq)]
pub enum Smolder {
    /// They keep the lab's installation.
    Installed,
    /// The lab's installation is removed first.
    Absent,
}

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

/// The control plane's servers and the nodes. Dropping this stops them all.
pub struct Cluster {
    dir: TempDir,
    nodes: Vec<Child>,
    servers: Vec<Child>,
}

/// Returns `N` different TCP ports that are free on the loopback.
pub fn free_ports<const N: usize>() -> [u16; N] {
    [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|held| held.local_addr().unwrap().port())
}

impl Cluster {
    /// Starts a cluster with a node in each of `labs`, and waits until the nodes are ready. `node_program` is `smolder-node`.
    pub fn start(node_program: &str, labs: &[Lab], smolder: Smolder) -> Self {
        let mut cluster = Self { dir: TempDir::new().unwrap(), nodes: Vec::new(), servers: Vec::new() };
        let dir = cluster.dir.path().display().to_string();
        let [etcd, peers, api, kubelets @ ..] = free_ports::<{ 3 + NODE_NAMES.len() }>();
        sh(&format!(
            "cd {dir}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate \
                -subj /O=system:masters/CN=lab -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
        ));
        let flag = if smolder == Smolder::Absent { "--without-smolder" } else { "" };
        for ((lab, name), kubelet) in labs.iter().zip(NODE_NAMES).zip(kubelets) {
            for (file, text) in config_files(&dir, api, kubelet) {
                fs::write(format!("{dir}/{file}"), text).unwrap();
            }
            sh(&format!("tar cC {dir} . | {}", lab.command(&format!("mkdir {dir}; tar xC {dir}"))));
            sh(&format!("{} < {}", lab.command("install /dev/stdin /opt/lab/node"), quote(node_program)));
            // The node gets an SSH connection of its own, so that its forwarded ports close when it ends.
            let ports = format!("-S none -R {api}:127.0.0.1:{api} -L {kubelet}:127.0.0.1:{kubelet}");
            let mut node = Command::new("bash");
            node.args(["-c", &format!("exec {} {ports} lab /opt/lab/node {dir} {name} {flag}", lab.ssh())]);
            cluster.nodes.push(node.stdin(Stdio::piped()).spawn().unwrap());
        }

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
        for (index, name) in NODE_NAMES.into_iter().enumerate().take(labs.len()) {
            eventually("the node is ready", || {
                assert!(cluster.nodes[index].try_wait().unwrap().is_none(), "the node's set-up failed");
                cluster.try_sh(&format!("sleep 1; ready node/{name}")).status == 0
            });
        }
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

    /// Runs `script` on the development machine, after `kubectl.sh`.
    pub fn try_sh(&self, script: &str) -> Outcome {
        let dir = self.dir.path();
        let repository = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
        let prelude = include_str!("kubectl.sh");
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
        // The end of its stdin tells a node to clean up and end.
        self.nodes.iter_mut().for_each(|node| drop(node.stdin.take()));
        // A node's SSH client stays for as long as the API server keeps a forwarded connection open, so the servers end first.
        for server in &mut self.servers {
            let _ = server.kill().and_then(|()| server.wait());
        }
        self.nodes.iter_mut().for_each(|node| drop(node.wait()));
    }
}
