//! Root filesystems that do not come from Smolder's snapshotter.

use smolder_tests::host::{ROOT, Undo, collect_garbage, list, with_checkpoints};
use smolder_tests::*;

const OVERLAYFS: Runtime = Runtime::SmolderOn("overlayfs");
const SHOWS_FILES: &str = "cat /made /etc/group; ls /bin/vi /home 2>/dev/null | xargs";

/// Runs `script` on the host, in a mount of the container's containerd snapshot.
fn in_snapshot(snapshotter: &str, container: &Container, script: &str) -> String {
    let mount = format!("ctr snapshots --snapshotter {snapshotter} mounts /mnt {}", container.id);
    sh(&format!("eval \"$({mount})\"; trap 'cd /; umount /mnt' EXIT; cd /mnt; {script}"))
}

fn does_everything_on(snapshotter: &'static str) {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        sh(&format!("ctr images import --local --snapshotter {snapshotter} /opt/lab/images/busybox.tar"));
        let container = Runtime::SmolderOn(snapshotter).idle("");
        container.exec("echo first > /made; echo g > /etc/group; rm /bin/vi; touch /home/a").ok();
        container.checkpoint("first");
        container.exec("echo second > /made; rm -r /home; touch /bin/vi").ok();
        container.smolder("standby").ok();
        assert_eq!(container.exec(SHOWS_FILES).ok(), "second\ng\n/bin/vi");

        container.stop();
        assert!(container.smolder("diff").ok().contains("/made"));
        container.start_again();
        assert_eq!(container.exec(SHOWS_FILES).ok(), "second\ng\n/bin/vi");
        container.roll_back("first").ok();
        assert_eq!(container.exec(SHOWS_FILES).ok(), "first\ng\n/home: a");

        let clone = Container::named();
        sh(&format!("smolder fork {} {}", container.id, clone.id));
        assert_eq!(clone.exec(SHOWS_FILES).ok(), "first\ng\n/home: a");
    });
}

#[test]
fn everything_works_on_overlayfs() {
    does_everything_on("overlayfs");
}

#[test]
fn everything_works_on_erofs() {
    let config = "/etc/containerd/conf.d/smolder.toml";
    let _restore = Undo(format!("mv /tmp/drop-in {config}; systemctl restart containerd"));
    sh(&format!(
        "cp {config} /tmp/drop-in; sed -i '/^default = /s/\\[/[\"erofs\", /' {config}; systemctl restart containerd"
    ));
    does_everything_on("erofs");
}

#[test]
fn everything_works_on_native() {
    does_everything_on("native");
}

#[test]
fn the_host_sees_the_guests_files_and_the_guest_the_hosts() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = OVERLAYFS.idle("");
        let on_host = |script| in_snapshot("overlayfs", &container, script);
        container.checkpoint("empty");
        container.exec("echo new > /made; echo changed > /etc/group; rm /bin/vi").ok();
        assert_eq!(on_host("ls | grep made; cat etc/group; ! ls bin/vi 2>/dev/null"), "made\nchanged");
        container.roll_back("empty").ok();
        assert_eq!(on_host("ls | grep made || true; head -1 etc/group; ls bin/vi"), "root:x:0:\nbin/vi");

        container.exec("echo guest | tee /kept /removed").ok();
        container.pause();
        on_host("echo host > added; rm removed");
        container.resume();
        assert_eq!(
            container.exec("cat /added /kept; ! ls /removed 2>/dev/null; rm /added; sync").ok(),
            "host\nguest"
        );
        container.crash();
        assert_eq!(on_host("cat kept; ! ls added 2>/dev/null; echo stopped > kept"), "guest");
        container.start_again();
        assert_eq!(container.exec("cat /kept").ok(), "stopped");
    });
}

#[test]
fn a_killed_shims_files_reach_the_host_and_its_sleeper_continues() {
    tidy(|| {
        let container = OVERLAYFS.idle("");
        container.exec("echo kept > /made; echo memory > /dev/shm/f").ok();
        container.smolder("standby").ok();
        container.kill_shim();
        assert_eq!(in_snapshot("overlayfs", &container, "cat made"), "kept");
        assert_eq!(container.field("state"), "stored");
        container.start_again();
        assert_eq!(container.exec("cat /made /dev/shm/f").ok(), "kept\nmemory");
    });
}

#[test]
fn a_link_that_the_guest_has_made_never_leads_a_write_back_to_the_hosts_files() {
    tidy(|| {
        let outside = tempfile::tempdir().unwrap();
        let container = OVERLAYFS.idle("");
        container.exec(&format!("ln -s {} /link", outside.path().display())).ok();
        container.cycle();
        container.exec("rm /link; mkdir /link; touch /link/file").ok();
        container.stop();
        assert_eq!(in_snapshot("overlayfs", &container, "ls link"), "file");
        assert!(list(&outside).is_empty());
    });
}

#[test]
fn a_directory_serves_as_a_root_and_gets_the_changes() {
    tidy(|| {
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        let root = dir.path().display();
        sh(&format!("tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C {root}"));
        let ctr_run = "ctr run --runtime io.containerd.smolder.v2 --rootfs";
        let run = |script: &str| try_sh(&format!("{ctr_run} --rm {root} plain /bin/sh -c '{script}'"));
        run("echo one > /made; rm /bin/vi").ok();
        assert_eq!(
            sh(&format!("cat {root}/made; echo two >> {root}/made; ! ls {root}/bin/vi 2>/dev/null")),
            "one"
        );
        assert_eq!(run("cat /made").ok(), "one\ntwo");

        let container = Container::named();
        sh(&format!("{ctr_run} -d {root} {} /bin/sleep infinity", container.id));
        run("true").fails_with("another sandbox is using the root filesystem");
    });
}

#[test]
fn a_directory_with_mounts_is_refused_and_each_of_its_containers_keeps_its_own_state() {
    tidy(|| {
        let [root, staged] = [(); 2].map(|()| tempfile::tempdir_in("/var/tmp").unwrap());
        let (path, source) = (root.path().display(), staged.path().display());
        sh(&format!("tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C {path}"));
        let run = |flags: &str, id: &str, script: &str| {
            try_sh(&format!(
                "ctr run --runtime io.containerd.smolder.v2 {flags} --rootfs {path} {id} /bin/sh -c '{script}'"
            ))
        };
        let first = Container::named();
        let flags =
            format!("--mount type=bind,src={source},dst=/src,options=rbind --annotation smolder.staged=/src");
        run(&flags, &first.id, "echo work > /src/f").ok();
        run("--rm", "second", "true").ok();
        sh(&format!("smolder prune; smolder apply {}; test -s {source}/f", first.id));
        drop(first);
        sh("smolder prune");

        let mounted = Undo(format!("umount {path}/home"));
        sh(&format!("mount -t tmpfs none {path}/home"));
        run("--rm", "third", "true").fails_with("other mounts inside it");
        drop(mounted);
    });
}

#[test]
fn a_write_back_that_has_failed_is_finished_later_and_keeps_the_hosts_writes() {
    tidy(|| {
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        let root = dir.path().display();
        let unmount = Undo(format!("umount -l {root}"));
        sh(&format!(
            "mount -t tmpfs -o size=8m none {root}; tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C {root}"
        ));
        let container = Container::named();
        let script = "if [ -e /large ]; then rm /large; touch /small; elif [ -e /small ]; then cat /fix; else yes | head -c 9000000 > /large; fi";
        let id = &container.id;
        sh(&format!("ctr run --runtime io.containerd.smolder.v2 --rootfs {root} {id} /bin/sh -c '{script}'"));
        assert!(try_sh("smolder prune").stderr.contains("is out of date"));
        sh(&format!(
            "ln -s /etc/group {root}/fix; ctr task start {id}; test -e {root}/small -a ! -e {root}/large"
        ));
        assert!(sh(&format!("ctr task start {id}")).starts_with("root:"));
        drop((container, unmount));
        sh("smolder prune");
    });
}

#[test]
fn a_pending_write_back_goes_only_to_its_own_directory_and_before_any_later_container() {
    tidy(|| {
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        let root = format!("{}/root", dir.path().display());
        let mount = format!("mount -o loop {root}.img {root}");
        let unmount = Undo(format!("umount -l {root}"));
        sh(&format!(
            "mkdir {root}; truncate -s 32M {root}.img; mkfs.ext4 -q {root}.img; {mount}
            tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C {root}; fallocate -l 16M {root}/filler
            python3 -c 'import os; os.setxattr(\"{root}\", \"trusted.mark\", b\"1\")'"
        ));
        let run = |id: &str, script: &str| {
            try_sh(&format!(
                "ctr run --runtime io.containerd.smolder.v2 --rootfs {root} {id} /bin/sh -c '{script}'"
            ))
        };
        let [first, refused, later] = [(); 3].map(|()| Container::named());
        run(&first.id, "echo first > /file; yes | head -c 16000000 > /large").ok();
        run(&refused.id, "true").fails_with("cannot be written back");
        let read_only =
            format!("ctr run --rm --read-only --runtime io.containerd.smolder.v2 --rootfs {root}");
        try_sh(&format!("{read_only} {} /bin/true", container::unique("reader")))
            .fails_with("cannot be written back");

        sh(&format!("rm {root}/filler; umount {root}"));
        assert!(try_sh("smolder prune").stderr.contains("is no longer the directory"));
        assert_eq!(sh(&format!("ls {root}; {mount}")), "");
        run(&later.id, "echo later >> /file").ok();
        assert_eq!(sh(&format!("smolder prune >/dev/null; cat {root}/file")), "first\nlater");
        sh(&format!("python3 -c 'import os; os.getxattr(\"{root}\", \"trusted.mark\")'"));
        drop((first, refused, later));
        sh("smolder prune");
        drop(unmount);
    });
}

#[test]
fn layers_are_converted_once_and_go_with_their_images() {
    tidy(|| {
        let count = |name| list(format!("{ROOT}/converted/{name}")).len();
        OVERLAYFS.run("", "true").ok();
        let (blobs, images) = (count("blobs"), count("images"));
        let nerdctl = "nerdctl --snapshotter overlayfs";
        let image = "localhost/derived:1";
        let remove = Undo(format!("ctr images rm --sync {image}"));
        sh(&format!(
            "{nerdctl} run --name base --network none --runtime io.containerd.smolder.v2 {BUSYBOX} touch /layer
            {nerdctl} commit base {image}; nerdctl rm base"
        ));
        for _ in 0..2 {
            assert_eq!(sh(&OVERLAYFS.command("", image, "ls /layer")), "/layer");
            assert_eq!((count("blobs"), count("images")), (blobs + 1, images + 1));
        }
        drop(remove);
        collect_garbage();
        eventually("the layer is collected", || (count("blobs"), count("images")) == (blobs, images));
    });
}

#[test]
fn an_export_is_imported_on_another_snapshotters_image() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = OVERLAYFS.idle("");
        container.exec("echo kept > /made").ok();
        container.checkpoint("moved");
        sh("smolder export moved /tmp/moved; smolder prune --all; smolder import /tmp/moved; rm /tmp/moved");
        assert_eq!(OVERLAYFS.idle("--annotation smolder.from=moved").exec("cat /made").ok(), "kept");
    });
}

#[test]
fn a_sandbox_runs_while_the_snapshotter_is_down() {
    tidy(|| {
        let restart = Undo("systemctl start smolder-snapshotter".into());
        sh("systemctl stop smolder-snapshotter");
        assert_eq!(OVERLAYFS.run("", "echo ran").ok(), "ran");
        drop(restart);
        host::await_snapshotter();
    });
}

#[test]
fn a_directorys_container_inherits_nothing_from_a_removed_one_with_its_id() {
    tidy(|| {
        let [root, staged] = [(); 2].map(|()| tempfile::tempdir_in("/var/tmp").unwrap());
        let (path, source) = (root.path().display(), staged.path().display());
        sh(&format!("tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C {path}"));
        let flags =
            format!("--mount type=bind,src={source},dst=/src,options=rbind --annotation smolder.staged=/src");
        let script = "echo run | tee -a /runs >> /src/runs; wc -l < /runs; wc -l < /src/runs";
        let run = format!(
            "ctr run --runtime io.containerd.smolder.v2 {flags} --rootfs {path} twice /bin/sh -c '{script}'"
        );
        let remove = Undo("ctr container rm twice; smolder prune".into());
        assert_eq!(sh(&format!("{run}; ctr task start twice")), "1\n1\n2\n2");
        assert_eq!(sh(&format!("ctr container rm twice; {run}")), "3\n1");
        drop(remove);
    });
}

#[test]
fn a_directorys_guest_has_only_the_trusted_attributes_that_it_can_remove() {
    tidy(|| {
        let dir = tempfile::tempdir_in("/var/tmp").unwrap();
        let root = dir.path().display();
        sh(&format!(
            "for layer in base etc python; do tar xOf /opt/lab/images/python.tar $layer.layer.gz | tar xz -C {root}; done"
        ));
        rustix::fs::setxattr(
            dir.path().join("etc/group"),
            "trusted.host",
            b"",
            rustix::fs::XattrFlags::empty(),
        )
        .unwrap();
        let run = |code: &str| {
            let program = format!(
                "/usr/bin/python3 -c 'from os import *; f = \"/etc/group\"; print(listxattr(f)); {code}'"
            );
            sh(&format!(
                "ctr run --rm --privileged --runtime io.containerd.smolder.v2 --rootfs {root} plain {program}"
            ))
        };
        assert_eq!(run(r#"setxattr(f, "trusted.own", b"")"#), "[]");
        assert_eq!(run(r#"removexattr(f, "trusted.own")"#), "['trusted.own']");
        let on_host = sh(&format!("python3 -c 'import os; print(os.listxattr(\"{root}/etc/group\"))'"));
        assert_eq!(on_host, "['trusted.host']");
    });
}

#[test]
fn nothing_reads_an_overlay_whose_last_write_back_has_failed() {
    tidy(|| {
        let nerdctl = "nerdctl --snapshotter overlayfs";
        let _remove = Undo("nerdctl rm -f stale; nerdctl rmi committed".into());
        sh(&format!(
            "{nerdctl} run -d --name stale --network none --stop-signal KILL --runtime io.containerd.smolder.v2 {BUSYBOX} sleep infinity
            nerdctl exec stale sh -c 'echo old > /home/f'; nerdctl pause stale; nerdctl unpause stale"
        ));
        let upper =
            sh("ctr snapshots mounts / $(nerdctl inspect -f '{{.ID}}' stale) | grep -oP 'upperdir=\\K[^,]+'");
        let immutable = Undo(format!("chattr -i {upper}/home/f"));
        sh(&format!(
            "chattr +i {upper}/home/f; nerdctl exec stale sh -c 'echo new > /home/f'; nerdctl stop stale"
        ));
        try_sh(&format!("{nerdctl} commit stale committed")).fails_with("invalid argument");
        assert_ne!(try_sh(&format!("{nerdctl} cp stale:/home/f /tmp/stale")).status, 0);
        assert!(sh("smolder diff stale").contains("/home/f"));

        assert!(try_sh("smolder prune").stderr.contains("is out of date"));
        assert_ne!(try_sh(&format!("{nerdctl} cp stale:/home/f /tmp/stale")).status, 0);
        sh(&format!(
            "smolder prune --allow-stale; {nerdctl} cp stale:/home/f /tmp/stale; grep old /tmp/stale; rm /tmp/stale"
        ));

        drop(immutable);
        sh(&format!("smolder prune; {nerdctl} commit stale committed"));
        assert_eq!(
            sh(&format!(
                "{nerdctl} run --rm --network none committed sh -c 'cat /home/f; ls -A / | grep -c smolder || :'"
            )),
            "new\n0"
        );
    });
}

#[test]
fn a_full_store_gives_up_the_conversions_that_no_container_uses() {
    tidy(|| {
        let images = || list(format!("{ROOT}/converted/images")).len();
        let running = OVERLAYFS.idle("");
        sh(&OVERLAYFS.command("", PYTHON, "true"));
        collect_garbage();
        let unused_bytes =
            1024 * sh(&format!("du -s {ROOT}/converted/blobs | cut -f1")).parse::<u64>().unwrap();
        assert!(images() > 1 && unused_bytes > 64 << 20);
        let reserve = std::fs::metadata(format!("{ROOT}/reserve")).unwrap().len();
        let _full = host::fill_disk(reserve - (16 << 20));
        assert_eq!(OVERLAYFS.run("", "echo ran").ok(), "ran");
        assert_eq!(images(), 1);
        running.exec("cat /bin/busybox > /dev/null").ok();
    });
}
