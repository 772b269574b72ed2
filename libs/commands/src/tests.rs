//! Runs the server in a thread, and talks to it as `smolder serve` does.

use std::fs;
use std::io::{IoSlice, Write as _};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use smolder_proto::commands::event::Kind as Reply;
use smolder_proto::commands::request::Kind;
use smolder_proto::commands::selector::By;
use smolder_proto::commands::*;
use tempfile::TempDir;

use crate::client::Client;

struct Server {
    channel: UnixStream,
    dir: TempDir,
}

struct Call {
    socket: UnixStream,
    replies: Client,
}

impl Server {
    fn start(env: &[&str]) -> Self {
        let (channel, theirs) = UnixStream::pair().unwrap();
        let dir = tempfile::tempdir().unwrap();
        let working_dir = dir.path().to_owned();
        let user = format!("SMOLDER_USER={}", rustix::process::geteuid().as_raw());
        let env: Vec<_> = env.iter().map(|&entry| entry.into()).chain([user]).collect();
        std::thread::spawn(move || crate::serve(theirs.as_fd(), &env, working_dir).unwrap());
        Self { channel, dir }
    }

    fn call(&self, kind: Kind) -> Call {
        let (socket, theirs) = UnixStream::pair().unwrap();
        let rights = [theirs.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&rights));
        sendmsg(&self.channel, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
        let mut call = Call { replies: Client::new(socket.try_clone().unwrap()).unwrap(), socket };
        call.replies.set_blocking().unwrap();
        call.send(&Request { user: String::new(), kind: Some(kind) });
        call
    }

    /// Starts a script, and returns its selector with the call that has its output.
    fn run(&self, script: &str, timeout_millis: u64) -> (Selector, Call) {
        let args = ["-l", "-c", script].map(Into::into).into();
        let command = Some(Command { program: "/bin/bash".into(), args, ..Command::default() });
        let mut call =
            self.call(Kind::Start(Start { command, has_stdin: true, timeout_millis, ..Start::default() }));
        let Reply::Started(pid) = call.next() else { panic!("the command did not start") };
        (Selector { by: Some(By::Pid(pid)) }, call)
    }

    fn close_stdin(&self, command: &Selector) {
        let input = Input { command: Some(command.clone()), closes: true, ..Input::default() };
        assert_eq!(self.call(Kind::Input(input)).next(), Reply::Done(Empty {}));
    }
}

impl Call {
    fn send(&mut self, message: &impl prost::Message) {
        let mut frame = Vec::new();
        smolder_proto::encode(message, &mut frame).unwrap();
        self.socket.write_all(&frame).unwrap();
    }

    fn next(&mut self) -> Reply {
        self.replies.receive::<Event>().unwrap().kind.unwrap()
    }

    fn wait(&mut self) -> (String, Exit) {
        let mut stdout = Vec::new();
        loop {
            match self.next() {
                Reply::Stdout(bytes) => stdout.extend(bytes),
                Reply::Exited(exit) => return (String::from_utf8(stdout).unwrap(), exit),
                Reply::Started(_) | Reply::Stderr(_) => {}
                other => panic!("{other:?}"),
            }
        }
    }
}

const SERVER_ENV: [&str; 2] = ["PATH=/opt/tools:/usr/bin:/bin", "HOME=/nonexistent"];

#[test]
fn a_slow_client_gets_every_byte_and_the_images_path_survives_the_profile() {
    let server = Server::start(&SERVER_ENV);
    let (_, mut slow) = server.run("seq 500000; exit 3", 0);
    assert_eq!(server.run("echo ${PATH%%:*}", 0).1.wait().0, "/opt/tools\n");
    let (stdout, exit) = slow.wait();
    assert!(stdout.lines().map(|line| line.parse::<u32>().unwrap()).eq(1..=500_000));
    assert_eq!(exit.code, 3);
}

#[test]
fn a_command_that_ends_with_no_client_keeps_its_latest_output_and_its_exit() {
    let server = Server::start(&SERVER_ENV);
    let (command, call) = server.run("cat; seq 500000; exit 4", 0);
    drop(call);
    server.close_stdin(&command);
    while server.call(Kind::List(Empty {})).next() != Reply::Done(Empty {}) {}
    let (stdout, exit) = server.call(Kind::Attach(command.clone())).wait();
    assert!(stdout.ends_with("499999\n500000\n") && stdout.len() <= 256 << 10);
    assert_eq!(exit.code, 4);
    let again = server.call(Kind::Attach(command)).next();
    assert!(matches!(again, Reply::Failure(failure) if failure.errno == Errno::NOENT.raw_os_error()));
}

#[test]
fn a_signal_reaches_every_group_of_the_session_and_a_timeout_kills() {
    let server = Server::start(&SERVER_ENV);
    let (command, mut call) = server.run("exec 3>lock; flock 3; set -m; sleep 600 & echo; wait", 0);
    while !matches!(call.next(), Reply::Stdout(_)) {}
    server.call(Kind::Signal(Signal { command: Some(command), signal: 9 })).next();
    assert_eq!(call.wait().1, Exit { code: 0, signal: 9, has_timed_out: false });
    assert_eq!(server.run("flock -w 60 lock echo free", 0).1.wait().0, "free\n");
    assert!(server.run("sleep 600", 100).1.wait().1.has_timed_out);
}

#[test]
fn a_daemon_neither_holds_up_its_command_nor_loses_its_pipe() {
    let server = Server::start(&SERVER_ENV);
    let script = "mkfifo go done; (read <go; echo late && echo alive >done) & echo first";
    assert_eq!(server.run(script, 0).1.wait().0, "first\n");
    assert_eq!(server.run("echo >go; cat done", 60_000).1.wait().0, "alive\n");
}

#[test]
fn an_upload_that_breaks_off_leaves_no_new_file() {
    let server = Server::start(&SERVER_ENV);
    let upload = |path: &str, chunks: &[&str]| {
        let mut call = server.call(Kind::Write(Write { path: path.into(), ..Write::default() }));
        chunks.iter().for_each(|&text| call.send(&Chunk { bytes: text.into() }));
        call.socket.shutdown(std::net::Shutdown::Write).unwrap();
        while call.replies.receive::<Event>().is_some() {}
        fs::read_to_string(server.dir.path().join(path)).ok()
    };
    assert_eq!(upload("a/whole", &["one", "two", ""]).as_deref(), Some("onetwo"));
    assert_eq!(upload("a/whole", &[]).as_deref(), Some("onetwo"));
    assert_eq!(upload("a/half", &["one"]), None);
}

#[test]
fn a_recursive_watcher_follows_new_and_renamed_directories() {
    let server = Server::start(&SERVER_ENV);
    let watch = Watch { is_recursive: true, is_polled: true, ..Watch::default() };
    let Reply::Watcher(number) = server.call(Kind::Watch(watch)).next() else { panic!("no watcher") };
    let created_by = |script| {
        server.run(script, 0).1.wait();
        let mut call = server.call(Kind::PollWatcher(number));
        let changes =
            std::iter::from_fn(|| if let Reply::Change(change) = call.next() { Some(change) } else { None });
        let created = changes.filter(|change| change.kind() == ChangeKind::Create).map(|change| change.name);
        Vec::from_iter(created.collect::<std::collections::BTreeSet<_>>())
    };
    assert_eq!(created_by("mkdir -p a/b; touch a/b/c"), ["a", "a/b", "a/b/c"]);
    assert_eq!(created_by("mv a z"), ["z", "z/b", "z/b/c"]);
    assert_eq!(created_by("touch z/b/d"), ["z/b/d"]);
}
