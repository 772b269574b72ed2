//! `smolder install` on models of other distributions' hosts. Each model runs the real containerd, with that distribution's
//! paths and units, and writes its configuration anew at each start as the distribution does.

use smolder_tests::host::{Undo, await_snapshotter};
use smolder_tests::image::{Image, Layer};
use smolder_tests::layers::{archive, entry};
use smolder_tests::*;

const BUNDLE: &str = "/var/tmp/bundle";
const RANCHER_SOCKET: &str = "/run/k3s/containerd/containerd.sock";
const EKS_CONFIG: &str = r#"version = 3
[plugins.'io.containerd.cri.v1.images']
discard_unpacked_layers = true
"#;

/// Returns a command that uninstalls Smolder, once containerd has collected the last container's snapshot.
fn uninstall() -> String {
    format!("until {BUNDLE}/smolder uninstall; do sleep 1; done")
}

/// Removes the lab's own installation, and leaves a bundle of it in `BUNDLE`. Dropping the result installs it again.
fn uninstalled() -> Undo {
    sh(&format!("smolder bundle {BUNDLE} --kernel-root / --firecracker /opt/lab/firecracker"));
    sh(&uninstall());
    Undo(format!(
        "rm -f /etc/containerd/config.toml; systemctl start containerd; {BUNDLE}/smolder install; rm -r {BUNDLE}"
    ))
}

fn assert_nothing_is_installed() {
    let places =
        "/usr/local /etc/containerd /etc/systemd /etc/smolder/* /opt/containerd /var/lib/rancher /var/opt";
    assert_eq!(
        sh(&format!(
            "{{ find {places} -name '*smolder*' -o -lname '*' -path '/etc/smolder/*' || true; }} 2>/dev/null"
        )),
        ""
    );
}

/// Runs containerd as k3s or RKE2 would, as `unit` and from the directory `programs` under their data directory.
fn start_rancher(name: &str, programs: &str, unit: &str) -> Undo {
    let data = format!("/var/lib/rancher/{name}");
    let main = format!("{data}/agent/etc/containerd/config.toml");
    let undo =
        Undo(format!("systemctl stop {unit}; rm -r /var/lib/rancher /run/k3s /run/systemd/system/{unit}.*"));
    sh(&format!(
        r#"systemctl stop containerd; mkdir -p {data}/{programs} $(dirname {main}); ln -s /usr/local/bin/{{containerd,ctr}} {data}/{programs}
        cat > {data}/generated <<END
version = 3
imports = ["$(dirname {main})/config-v3.toml.d/*.toml"]
state = "/run/k3s/containerd"
grpc.address = "{RANCHER_SOCKET}"
END
        cat > /run/systemd/system/{unit}.service <<END
[Service]
Type=notify
KillMode=process
ExecStartPre=cp {data}/generated {main}
ExecStart={data}/{programs}/containerd --config {main}
END
        systemctl start {unit}"#
    ));
    undo
}

fn works_on_rancher(name: &str, programs: &str, unit: &str, prefix: &str) {
    let restore = uninstalled();
    let rancher = start_rancher(name, programs, unit);
    let installed = Undo(uninstall());
    // This PATH shows that a bundle needs no other tool of the host's.
    sh(&format!(
        "mkdir {BUNDLE}/path; ln -s $(type -P systemctl modprobe) {BUNDLE}/path
        PATH={BUNDLE}/path {BUNDLE}/smolder install --prefix {prefix}; systemctl restart {unit}"
    ));
    assert_eq!(sh(&format!("{BUNDLE}/smolder install")), "nothing to do");
    assert!(sh(&format!("{prefix}/bin/smolder doctor --run")).contains("ok    sandbox"));
    let run = Runtime::Smolder.command("", BUSYBOX, "echo ran");
    assert_eq!(
        sh(&format!(
            "export CONTAINERD_ADDRESS={RANCHER_SOCKET}; {run}; {prefix}/bin/smolder prune > /dev/null"
        )),
        "ran"
    );
    drop(installed);
    assert_nothing_is_installed();
    drop((rancher, restore));
    await_snapshotter();
}

#[test]
fn a_bundle_installs_for_k3s() {
    works_on_rancher("k3s", "data/current/bin", "k3s", "/usr/local");
}

#[test]
fn a_bundle_installs_for_an_agent_of_rke2_under_another_prefix() {
    works_on_rancher("rke2", "bin", "rke2-agent", "/var/opt/sandboxes");
}

#[test]
fn the_installation_survives_a_configuration_that_is_rewritten_as_on_eks() {
    let restore = uninstalled();
    let rewrite = || std::fs::write("/etc/containerd/config.toml", EKS_CONFIG).unwrap();
    rewrite();
    sh(&format!("{BUNDLE}/smolder install"));
    rewrite();
    sh("systemctl restart containerd; smolder doctor");
    assert_eq!(Runtime::Smolder.run("", "echo ran").ok(), "ran");
    sh(&uninstall());
    assert_nothing_is_installed();
    assert_eq!(std::fs::read_to_string("/etc/containerd/config.toml").unwrap(), EKS_CONFIG);
    drop(restore);
    await_snapshotter();
}

#[test]
fn an_installation_that_cannot_work_changes_nothing() {
    let install = "/opt/lab/package/smolder install --kernel-root / --firecracker /opt/lab/firecracker";
    for (breakage, flags, message) in [
        ("mount --bind /dev/null /dev/kvm", "--prefix /var/opt/unused", "/dev/kvm is unusable"),
        ("mount --bind -o ro /usr/local /usr/local", "", "name another directory with --prefix"),
        (":", "--prefix '/var/opt/unused %n'", "cannot go into a systemd unit"),
    ] {
        let outcome =
            try_sh(&format!("unshare -m sh -ec {}", shell::quote(&format!("{breakage}; {install} {flags}"))));
        assert_eq!(outcome.stdout, "");
        outcome.fails_with(message);
    }
    assert_eq!(sh("find /var/opt -name 'unused*'"), "");
}

#[test]
fn other_snapshotters_work_while_smolders_daemons_are_down() {
    let restart = Undo("systemctl start smolder-snapshotter".into());
    sh("systemctl stop smolder-snapshotter smolder-diff.service; ! systemctl stop smolder-diff.socket");
    let image =
        Image::new(None, &[Layer::gzip(&archive(&[entry(tar::EntryType::Regular, "file", 0o644, "text")]))]);
    image.import_into("default", "--local --snapshotter overlayfs").ok();
    let committed = Undo("nerdctl rm down; ctr images rm --sync localhost/down:1".into());
    sh(&format!(
        "nerdctl run --name down --network none {BUSYBOX} touch /made; nerdctl commit down localhost/down:1"
    ));
    drop(restart);
    await_snapshotter();
    drop((image, committed));
}
