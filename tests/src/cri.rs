//! Makes the lab a node that runs pods: a network, and a registry on the loopback that stands in for
//! every other. Its images are the lab's busybox with one more layer.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tar::EntryType::Regular;

use crate::host::Undo;
use crate::image::{Layer, digest};
use crate::layers::{Entry, archive, entry};
use crate::shell::{eventually, sh, try_sh};

const STORE: &str = "/var/tmp/stand-ins";
const REGISTRY: &str =
    "{version: 0.1, log: {level: error, accesslog: {disabled: true}}, http: {addr: '127.0.0.1:5001'},
    storage: {filesystem: {rootdirectory: /var/tmp/stand-ins}}}";
const NETWORK: &str = r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [
    {"type": "bridge", "bridge": "pods0", "isGateway": true, "ipam": {"type": "host-local",
        "dataDir": "/run/pod-addresses", "ranges": [[{"subnet": "10.8.0.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]}},
    {"type": "portmap", "capabilities": {"portMappings": true}}]}"#;

const CONFIG: &str = "/etc/containerd/config.toml";

pub struct Registry {
    busybox: Layer,
}

fn put(path: &str, bytes: &[u8]) {
    let path = Path::new(STORE).join("docker/registry/v2").join(path);
    fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
}

pub fn script(path: &str, text: &str) -> Entry {
    entry(Regular, path, 0o755, format!("#!/bin/sh\n{text}\n"))
}

impl Registry {
    /// It serves until the `Undo` is dropped.
    pub fn start(systemd_cgroups: bool) -> (Self, Undo) {
        let undo = Undo(format!(
            "systemctl stop stand-ins; rm -r {STORE} /etc/containerd/certs.d /etc/cni/net.d/0-pods.conflist /opt/cni
            rm -rf /run/pod-addresses; ip link del pods0 || true
            sed -i '/# stand-ins$/d' {CONFIG}; systemctl restart containerd"
        ));
        sh(&format!(
            "mkdir -p {STORE} /etc/containerd/certs.d/_default /etc/cni/net.d /opt/cni; ln -sfT /usr/lib/cni /opt/cni/bin
            echo 'server = \"http://127.0.0.1:5001\"' > /etc/containerd/certs.d/_default/hosts.toml
            tar xf /opt/lab/images/busybox.tar -C {STORE}"
        ));
        fs::write("/etc/cni/net.d/0-pods.conflist", NETWORK).unwrap();
        fs::write(format!("{STORE}/config.yml"), REGISTRY).unwrap();
        let settings = format!(
            "[plugins.'io.containerd.cri.v1.images'.registry]
            config_path = '/etc/containerd/certs.d'
            [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]
            SystemdCgroup = {systemd_cgroups}\n"
        );
        fs::write(
            CONFIG,
            fs::read_to_string(CONFIG).unwrap_or("version = 3\n".into())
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
        [&version, "3.9"].iter().for_each(|tag| registry.add("pause", &[tag], &[], pause.clone()));
        eventually("the registry answers", || try_sh("curl -sf 127.0.0.1:5001/v2/").status == 0);
        (registry, undo)
    }

    /// `settings` are those of an image's configuration, such as `Cmd`.
    pub fn add(&self, name: &str, tags: &[&str], files: &[Entry], mut settings: Value) {
        let own = (!files.is_empty()).then(|| Layer::plain(&archive(files)));
        let layers: Vec<_> = [&self.busybox].into_iter().chain(&own).collect();
        let link = |folder: &str, digest: &str| {
            put(&format!("repositories/{name}/{folder}/link"), digest.as_bytes())
        };
        let blob = |kind: &str, bytes: &[u8], folder: &str| {
            let digest = digest(bytes);
            let hash = &digest["sha256:".len()..];
            put(&format!("blobs/sha256/{}/{hash}/data", &hash[..2]), bytes);
            link(&format!("{folder}/sha256/{hash}"), &digest);
            json!({"mediaType": kind, "digest": digest, "size": bytes.len()})
        };
        settings["Env"] = json!(["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]);
        settings["Labels"] = json!({"stands-in-for": format!("{name}:{}", tags[0])});
        settings.as_object_mut().unwrap().entry("Cmd").or_insert(json!(["sh"]));
        let rootfs =
            json!({"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|layer| &layer.diff_id))});
        let config = json!({"architecture": "amd64", "os": "linux", "config": settings, "rootfs": rootfs});
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": kind,
            "config": blob("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes(), "_layers"),
            "layers": Vec::from_iter(layers.iter().map(|layer| blob(layer.media_type, &layer.bytes, "_layers"))),
        });
        let manifest = blob(kind, manifest.to_string().as_bytes(), "_manifests/revisions");
        for tag in tags {
            link(&format!("_manifests/tags/{tag}/current"), manifest["digest"].as_str().unwrap());
        }
    }
}
