//! A cluster of one node. The control plane runs here, where it is fast, and kubelet in the lab. They
//! reach each other's loopback by way of the lab's SSH connection.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use smolder_tests::shell::quote;
use smolder_tests::*;
use tempfile::TempDir;

/// The same here and in the lab, with one certificate for every server and client.
fn files(folder: &str, api: u16, kubelet: u16) -> [(&'static str, String); 2] {
    let (certificate, key) = (format!("{folder}/certificate"), format!("{folder}/key"));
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
    });
    [("kubeconfig", kubeconfig.to_string()), ("kubelet.yaml", settings.to_string())]
}

pub struct Cluster {
    pub folder: TempDir,
    node: Option<Child>,
    servers: Vec<Child>,
}

pub fn free_ports<const N: usize>() -> [u16; N] {
    [(); N].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|held| held.local_addr().unwrap().port())
}

fn ssh() -> String {
    format!("ssh -F {}", quote(&std::env::var("LAB_SSH_CONFIG").expect("use hack/test kubernetes")))
}

fn lab_command(script: &str) -> String {
    format!("{} lab {}", ssh(), quote(&format!("exec bash -euo pipefail -c {}", quote(script))))
}

#[track_caller]
pub fn on_node(script: &str) -> String {
    sh(&lab_command(script))
}

impl Cluster {
    pub fn start() -> Self {
        let mut cluster = Self { folder: TempDir::new().unwrap(), node: None, servers: Vec::new() };
        let (folder, [etcd, peers, api, kubelet]) =
            (cluster.folder.path().display().to_string(), free_ports());
        sh(&format!(
            "cd {folder}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate \
                -subj /O=system:masters/CN=lab -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
        ));
        for (name, text) in files(&folder, api, kubelet) {
            fs::write(format!("{folder}/{name}"), text).unwrap();
        }
        sh(&format!("tar cC {folder} . | {}", lab_command(&format!("mkdir {folder}; tar xC {folder}"))));
        let node = std::fs::canonicalize(env!("CARGO_BIN_EXE_smolder-node")).unwrap();
        sh(&format!("{} < {node:?}", lab_command("install /dev/stdin /opt/lab/node")));
        // A connection of its own, so that its ports close with it.
        let ports = format!("-S none -R {api}:127.0.0.1:{api} -L {kubelet}:127.0.0.1:{kubelet}");
        let mut node = Command::new("bash");
        node.args(["-c", &format!("exec {} {ports} lab /opt/lab/node {folder}", ssh())]);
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

    fn serve(&mut self, command: &str) {
        let words: Vec<_> = command.split_whitespace().collect();
        let log = File::create(self.folder.path().join(format!("{}.log", words[0]))).unwrap();
        let mut server = Command::new(words[0]);
        server.args(&words[1..]).current_dir(&self.folder).stdout(Stdio::null()).stderr(log);
        self.servers.push(server.spawn().unwrap());
    }

    /// With `prelude.sh` before it.
    pub fn try_sh(&self, script: &str) -> Outcome {
        let (folder, repository) = (self.folder.path(), concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
        let prelude = include_str!("prelude.sh");
        try_sh(&format!("cd {folder:?}; REPO={}\n{prelude}\n{script}", quote(repository)))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let outcome = self.try_sh(script);
        assert_eq!(outcome.status, 0, "{script}: {outcome:#?}");
        outcome.ok()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes its stdin.
        let _ = self.node.as_mut().map(Child::wait);
        for server in &mut self.servers {
            let _ = server.kill().and_then(|()| server.wait());
        }
    }
}
