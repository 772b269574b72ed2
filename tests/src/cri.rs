//! Makes the lab a node that runs pods.
//!
//! The node gets a CNI network, and a registry on the loopback that stands in for every other registry. Each
//! of that registry's images is the lab's busybox with at most one more layer.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tar::EntryType::Regular;

use crate::host::Undo;
use crate::image::{CONFIG_MEDIA_TYPE, Layer, MANIFEST_MEDIA_TYPE, digest};
use crate::layers::{Entry, archive, entry};
use crate::shell::{eventually, sh, try_sh};

/// The registry's storage directory.
const STORE: &str = "/var/tmp/stand-ins";
const REGISTRY_CONFIG: &str =
    "{version: 0.1, log: {level: error, accesslog: {disabled: true}}, http: {addr: '127.0.0.1:5001'},
    storage: {filesystem: {rootdirectory: /var/tmp/stand-ins}}}";
const NETWORK: &str = r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [
    {"type": "bridge", "bridge": "pods0", "isGateway": true, "ipam": {"type": "host-local",
        "dataDir": "/run/pod-addresses", "ranges": [[{"subnet": "10.8.0.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
    {"type": "portmap", "capabilities": {"portMappings": true}}]}"#;

const CONTAINERD_CONFIG: &str = "/etc/containerd/config.toml";

/// The shell functions for tests of `smolder.resume`.
pub const RESUME_PRELUDE: &str = include_str!("resume.sh");
/// A script that removes what the functions of [`RESUME_PRELUDE`] have made.
pub const RESUME_CLEAN_UP: &str = "crictl -t 5m rmp -af; rmdir /sys/fs/cgroup/resume; rm -rf /var/tmp/{pods,smolder-moved} /var/lib/smolder/{states,checkpoints/k8s.io}";

/// The registry on the loopback, which containerd uses in place of every other.
pub struct Registry {
    busybox: Layer,
}

/// Writes a file straight into the registry's storage, which is faster than a push.
fn write_to_store(path: &str, bytes: &[u8]) {
    let path = Path::new(STORE).join("docker/registry/v2").join(path);
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
}

/// Returns a tar entry for an executable shell script.
pub fn script(path: &str, text: &str) -> Entry {
    entry(Regular, path, 0o755, format!("#!/bin/sh\n{text}\n"))
}

impl Registry {
    /// Sets the node up and starts the registry. Dropping the [`Undo`] takes both down again.
    pub fn start(systemd_cgroups: bool) -> (Self, Undo) {
        let undo = Undo(format!(
            "systemctl stop stand-ins; rm -r {STORE} /etc/containerd/certs.d /etc/cni/net.d/0-pods.conflist /opt/cni
            rm -rf /run/pod-addresses; ip link del pods0 || true
            sed -i '/# stand-ins$/d' {CONTAINERD_CONFIG}; systemctl restart containerd"
        ));
        sh(&format!(
            "mkdir -p {STORE} /etc/containerd/certs.d/_default /etc/cni/net.d /opt/cni; ln -sfT /usr/lib/cni /opt/cni/bin
            echo 'server = \"http://127.0.0.1:5001\"' > /etc/containerd/certs.d/_default/hosts.toml
            tar xf /opt/lab/images/busybox.tar -C {STORE}"
        ));
        fs::write("/etc/cni/net.d/0-pods.conflist", NETWORK).unwrap();
        fs::write(format!("{STORE}/config.yml"), REGISTRY_CONFIG).unwrap();
        let settings = format!(
            "[plugins.'io.containerd.cri.v1.images'.registry]
            config_path = '/etc/containerd/certs.d'
            [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]
            SystemdCgroup = {systemd_cgroups}\n"
        );
        fs::write(
            CONTAINERD_CONFIG,
            fs::read_to_string(CONTAINERD_CONFIG).unwrap_or("version = 3\n".into())
                + &settings.replace('\n', " # stand-ins\n"),
        )
        .unwrap();
        sh(&format!(
            "systemd-run --collect -qu stand-ins docker-registry serve {STORE}/config.yml; systemctl restart containerd"
        ));

        let config: Value =
            serde_json::from_slice(&fs::read(format!("{STORE}/config.json")).unwrap()).unwrap();
        let registry = Self {
            busybox: Layer {
                media_type: "application/vnd.oci.image.layer.v1.tar+gzip",
                bytes: fs::read(format!("{STORE}/busybox.layer.gz")).unwrap(),
                diff_id: config["rootfs"]["diff_ids"][0].as_str().unwrap().into(),
            },
        };
        let version = sh(r"containerd config dump | grep -oP -m1 'sandbox = .*/pause:\K[0-9.]+'");
        let pause =
            json!({"Entrypoint": ["/bin/busybox", "sleep", "infinity"], "Cmd": [], "User": "65535:65535"});
        for tag in [&version, "3.9"] {
            registry.add("pause", &[tag], &[], pause.clone());
        }
        eventually("the registry answers", || try_sh("curl -sf 127.0.0.1:5001/v2/").status == 0);
        (registry, undo)
    }

    /// Also serves the images over TLS as `host`, for a client that cannot be given a mirror. `tls_dir` has the files
    /// `certificate` and `key`. Dropping the [`Undo`] ends that.
    pub fn serve_as(&self, host: &str, tls_dir: &str) -> Undo {
        let undo = Undo("systemctl stop stand-ins-tls; sed -i '/# stand-ins$/d' /etc/hosts".into());
        sh(&format!(
            "echo '127.0.0.1 {host} # stand-ins' >> /etc/hosts
            systemd-run --collect -qu stand-ins-tls -E REGISTRY_HTTP_ADDR=127.0.0.1:443 \
                -E REGISTRY_HTTP_TLS_CERTIFICATE={tls_dir}/certificate -E REGISTRY_HTTP_TLS_KEY={tls_dir}/key \
                docker-registry serve {STORE}/config.yml"
        ));
        eventually("the registry answers over TLS", || try_sh("curl -ksf https://127.0.0.1/v2/").status == 0);
        undo
    }

    /// Adds an image of busybox and `files`. `settings` go into the image's configuration, as `Cmd` does.
    pub fn add(&self, name: &str, tags: &[&str], files: &[Entry], mut settings: Value) {
        let top_layer = (!files.is_empty()).then(|| Layer::plain(&archive(files)));
        let layers: Vec<_> = [&self.busybox].into_iter().chain(&top_layer).collect();
        let link = |dir: &str, digest: &str| {
            write_to_store(&format!("repositories/{name}/{dir}/link"), digest.as_bytes())
        };
        let blob = |media_type: &str, bytes: &[u8], dir: &str| {
            let digest = digest(bytes);
            let hash = &digest["sha256:".len()..];
            write_to_store(&format!("blobs/sha256/{}/{hash}/data", &hash[..2]), bytes);
            link(&format!("{dir}/sha256/{hash}"), &digest);
            json!({"mediaType": media_type, "digest": digest, "size": bytes.len()})
        };
        settings["Env"] = json!(["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]);
        settings["Labels"] = json!({"stands-in-for": format!("{name}:{}", tags[0])});
        settings.as_object_mut().unwrap().entry("Cmd").or_insert(json!(["sh"]));
        let rootfs =
            json!({"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|layer| &layer.diff_id))});
        let config = json!({"architecture": "amd64", "os": "linux", "config": settings, "rootfs": rootfs});
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_MEDIA_TYPE,
            "config": blob(CONFIG_MEDIA_TYPE, config.to_string().as_bytes(), "_layers"),
            "layers": Vec::from_iter(layers.iter().map(|layer| blob(layer.media_type, &layer.bytes, "_layers"))),
        });
        let manifest = blob(MANIFEST_MEDIA_TYPE, manifest.to_string().as_bytes(), "_manifests/revisions");
        for tag in tags {
            link(&format!("_manifests/tags/{tag}/current"), manifest["digest"].as_str().unwrap());
        }
    }
}
