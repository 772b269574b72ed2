//! Checkpoints as files: `smolder export` and `import`, and containerd's own checkpoint commands.

use std::fs;

use smolder_tests::host::{ROOT, Undo};

use super::*;

const FILE: &str = "/var/tmp/exported";

/// Writes [`FILE`] as `original` with a changed header, and with a valid checksum.
fn rewrite_header(original: &[u8], change: impl FnOnce(&mut Value)) {
    let (line, frame) = original.split_at("smolder-export-1\n".len());
    let parts = zstd::decode_all(frame).unwrap();
    let (length, parts) = parts.split_first_chunk().unwrap();
    let (header, rest) = parts.split_at(usize::from_le_bytes(*length));
    let mut header = serde_json::from_slice(header).unwrap();
    change(&mut header);
    let header = header.to_string();
    let parts = [&header.len().to_le_bytes(), header.as_bytes(), rest].concat();
    fs::write(FILE, [line, &zstd::encode_all(&*parts, -5).unwrap()].concat()).unwrap();
}

#[test]
fn an_export_comes_back_whole_or_is_refused_with_the_cause() {
    test(|| {
        let _file = Undo(format!("rm {FILE}"));
        let source = start_repl("--annotation smolder.memory=256MiB");
        eval(&source, "n=kept; dd if=/dev/urandom of=/bulk bs=1M count=2");
        let sum = eval(&source, "md5sum /bulk");
        source.checkpoint("moved");
        drop(source);
        let exported = try_sh(&format!("smolder export moved {FILE}; stat -c %a {FILE}"));
        assert!(exported.stderr.contains("exported 100% of") && exported.stdout == "600\n", "{exported:?}");
        let whole = fs::read(FILE).unwrap();
        let modules_bytes = fs::metadata("/usr/local/lib/smolder/modules.erofs").unwrap().len();
        assert!((whole.len() as u64) < modules_bytes + (40 << 20), "{}", whole.len());
        let import = || try_sh(&format!("smolder import {FILE}"));
        import().fails_with("already a checkpoint moved");
        sh("smolder forget moved");

        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        for (bytes, cause) in [
            (&flipped[..], "damaged"),
            (&whole[..whole.len() - 2], "cut short"),
            (b"\x1f\x8b", "not an exported"),
            (b"smolder-export-2\n", "later release"),
        ] {
            fs::write(FILE, bytes).unwrap();
            import().fails_with(cause);
        }
        rewrite_header(&whole, |header| {
            (header["manifest"]["host_cpu"], header["manifest"]["host_kernel"]) =
                ("Other/1/2".into(), "4.9.0\x1b[2J".into());
            (header["manifest"]["firecracker"][1], header["record"]["image"]["chain"]) =
                (3.into(), "sha256:00".into());
        });
        let refused = import();
        for cause in [
            "the CPU model \"Other/1/2\"",
            "Firecracker 1.3.",
            r#"kernel "4.9.0\u{1b}[2J""#,
            "needs the image \"localhost/busybox:lab\"",
        ] {
            assert!(
                refused.status == 1 && refused.stderr.contains(cause) && !refused.stderr.contains('%'),
                "{cause}: {refused:?}"
            );
        }
        rewrite_header(&whole, |header| {
            (header["name"], header["disk_sha256"]) = ("../../up".into(), "00".into())
        });
        import().fails_with("cannot name a checkpoint");
        try_sh(&format!("smolder import {FILE} other")).fails_with("differs from this host's");
        rewrite_header(&whole, |header| header["manifest"]["host_cpu_flags"][0] = "avx9000".into());
        import().fails_with("it needs the CPU flags \"avx9000\"");
        rewrite_header(&whole, |header| header["page_bytes"] = 4096.into());
        import().fails_with("out of place");
        assert_eq!(sh(&format!("ls -A {ROOT}/checkpoints/default")), "");

        fs::write(FILE, whole).unwrap();
        assert_eq!(sh(&format!("cat {FILE} | smolder import -")), "moved");
        let clone = clone_of("moved", "");
        assert_eq!(eval(&clone, "echo $n; md5sum /bulk"), format!("kept\n{sum}"));
        clone.checkpoint("further");
        clone.roll_back("further").ok();
        assert_eq!(eval(&clone, "echo $n"), "kept");
    });
}

#[test]
fn ctr_checkpoints_a_container_and_restores_it_as_another() {
    test(|| {
        let _images = Undo(
            "ctr images ls -q | grep -E 'checkpoint|localhost/saved' | xargs -r ctr images rm --sync".into(),
        );
        let source = start_repl("--annotation smolder.memory=256MiB");
        eval(&source, "n=kept; seq 3 > /lines; exec 3< /lines; read line <&3");
        source.task("checkpoint").ok();
        sh(&format!("ctr containers checkpoint --task --rw {} localhost/saved", source.id));
        assert_eq!((eval(&source, "echo $n; n=later"), checkpoint_names()), ("kept".into(), vec![]));
        drop(source);

        let restored = Container::named();
        sh(&format!(
            "ctr containers restore --live --rw {} localhost/saved </dev/null &>/dev/null &",
            restored.id
        ));
        eventually("the task runs", || restored.status() == "RUNNING");
        assert_eq!(eval(&restored, "echo 4 >> /lines; echo $n $(cat <&3)"), "kept 2 3 4");
    });
}

#[test]
fn a_checkpoint_can_end_its_task() {
    test(|| {
        let _dir = Undo("rm -r /var/tmp/image".into());
        let source = start_repl("--annotation smolder.memory=256MiB");
        eval(&source, "n=kept");
        let mut request = containerd_shim_protos::api::CheckpointTaskRequest {
            id: source.id.clone(),
            path: "/var/tmp/image".into(),
            ..Default::default()
        };
        let options = request.options.mut_or_insert_default();
        (options.type_url, options.value) = ("containerd.runc.v1.CheckpointOptions".into(), vec![8, 1]);
        source.shim().checkpoint(container::call_context(), &request).unwrap();
        assert_eq!(source.wait(), 137);
        sh("smolder import /var/tmp/image/checkpoint.smolder ended");
        assert_eq!(eval(&clone_of("ended", ""), "echo $n"), "kept");
    });
}
