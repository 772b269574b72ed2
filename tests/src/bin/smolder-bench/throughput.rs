//! Throughput of a bind mount and a CNI network, against a virtio disk and a tap in a guest of bare
//! Firecracker.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};

use smolder_tests::host::{ROOT, Undo, with_cni};
use smolder_tests::{Runtime, eventually, sh};

use crate::bare::{self, BareVm};
use crate::{Row, time_steps};

const ROUNDS: usize = 7;
const MIB: u64 = 32;
/// A server that gives each connection a shell. The shell reads one command, and any data follows that line.
pub const SERVER: &str = r#"exec nc -ll -p 7 -e sh -c 'read -r command; eval "$command"'"#;

/// Runs `command` through [`SERVER`] with `input` bytes on stdin, and returns how many bytes it printed.
pub fn run_in_guest(address: &str, command: &str, input: u64) -> io::Result<u64> {
    let mut shell = TcpStream::connect((address, 7))?;
    shell.write_all(format!("{command}\n").as_bytes())?;
    io::copy(&mut io::repeat(1).take(input), &mut io::BufWriter::with_capacity(1 << 20, &shell))?;
    shell.shutdown(Shutdown::Write)?;
    io::copy(&mut io::BufReader::with_capacity(1 << 20, shell), &mut io::sink())
}

pub fn measure() -> Vec<Row> {
    let dir = format!("{ROOT}/bench");
    let _cleanup = (with_cni(), Undo(format!("rm -r {dir}")));
    sh(&format!("mkdir -p {dir}/share; truncate -s {MIB}M {dir}/drive {dir}/share/file"));
    let _bare = BareVm::boot(&dir, SERVER);
    let _container = Runtime::Smolder
        .start(&format!("--cni --mount type=bind,src={dir}/share,dst=/mnt,options=rbind"), SERVER);
    let sides = [(bare::ADDRESS, "/dev/vda"), ("10.9.0.2", "/mnt/file")];
    for (address, _) in sides {
        eventually("the guest listens", || run_in_guest(address, "true", 0).is_ok());
    }

    // Neither guest keeps a file in its page cache after writing it, so each read goes to the host.
    let [write, read, receive, send] = time_steps(ROUNDS, |side, step| {
        let (address, file) = sides[side];
        let bytes = MIB << 20;
        let (command, input, output) = match step {
            0 => (format!("dd if=/dev/zero of={file} bs=1M count={MIB} conv=notrunc,fsync && echo"), 0, 1),
            1 => (format!("dd if={file} of=/dev/null bs=1M && echo"), 0, 1),
            2 => ("dd of=/dev/null bs=1M && echo".into(), bytes, 1),
            _ => (format!("dd if=/dev/zero bs=1M count={MIB}"), 0, bytes),
        };
        assert_eq!(
            run_in_guest(address, &format!("exec 2>/dev/null; {command}"), input).unwrap(),
            output,
            "{command}"
        );
    });
    vec![
        Row::Ratio("write 32 MiB", write, Some(2.5)),
        Row::Ratio("read 32 MiB", read, Some(2.5)),
        Row::Ratio("receive 32 MiB", receive, None),
        Row::Ratio("send 32 MiB", send, None),
    ]
}
