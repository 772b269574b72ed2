//! A bind mount against a virtio drive, and a CNI network against a tap, both in a guest of bare Firecracker.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};

use smolder_tests::host::{ROOT, Undo, with_cni};
use smolder_tests::{Runtime, eventually, sh};

use crate::bare::{self, Bare};
use crate::{Row, medians};

const ROUNDS: usize = 7;
const MIB: u64 = 32;
/// Each connection gets a shell, which reads its command before any data follows.
const SERVER: &str = r#"exec nc -ll -p 7 -e sh -c 'read -r command; eval "$command"'"#;

/// Returns how many bytes the command printed.
fn ask(address: &str, command: &str, input: u64) -> io::Result<u64> {
    let mut shell = TcpStream::connect((address, 7))?;
    shell.write_all(format!("{command}\n").as_bytes())?;
    io::copy(&mut io::repeat(1).take(input), &mut io::BufWriter::with_capacity(1 << 20, &shell))?;
    shell.shutdown(Shutdown::Write)?;
    io::copy(&mut io::BufReader::with_capacity(1 << 20, shell), &mut io::sink())
}

pub fn measure() -> Vec<Row> {
    let folder = format!("{ROOT}/bench");
    let _cleanup = (with_cni(), Undo(format!("rm -r {folder}")));
    sh(&format!("mkdir -p {folder}/share; truncate -s {MIB}M {folder}/drive {folder}/share/file"));
    let _bare = Bare::boot(&folder, SERVER);
    let _container = Runtime::Smolder
        .start(&format!("--cni --mount type=bind,src={folder}/share,dst=/mnt,options=rbind"), SERVER);
    let sides = [(bare::ADDRESS, "/dev/vda"), ("10.9.0.2", "/mnt/file")];
    for (address, _) in sides {
        eventually("the guest listens", || ask(address, "true", 0).is_ok());
    }

    // Both kinds of file leave the guest's page cache between one open and the next.
    let [write, read, receive, send] = medians(ROUNDS, |side, step| {
        let ((address, file), bytes) = (sides[side], MIB << 20);
        let (command, input, output) = match step {
            0 => (format!("dd if=/dev/zero of={file} bs=1M count={MIB} conv=notrunc,fsync && echo"), 0, 1),
            1 => (format!("dd if={file} of=/dev/null bs=1M && echo"), 0, 1),
            2 => ("dd of=/dev/null bs=1M && echo".into(), bytes, 1),
            _ => (format!("dd if=/dev/zero bs=1M count={MIB}"), 0, bytes),
        };
        assert_eq!(
            ask(address, &format!("exec 2>/dev/null; {command}"), input).unwrap(),
            output,
            "{command}"
        );
    });
    vec![
        Row::Ratio("write 32 MiB", write, None),
        Row::Ratio("read 32 MiB", read, None),
        Row::Ratio("receive 32 MiB", receive, None),
        Row::Ratio("send 32 MiB", send, None),
    ]
}
