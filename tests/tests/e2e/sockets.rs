//! The host's Unix sockets in bind mounts.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::{fs, thread};

use smolder_tests::host::with_checkpoints;
use smolder_tests::shell::quote;
use smolder_tests::*;

/// Defines `connect`, and `ask`, which returns a server's whole answer or the name of the error.
const CLIENT: &str = "import errno, os, socket
def connect(path):
    client = socket.socket(socket.AF_UNIX); client.connect(path); return client
def ask(path, data=b'hello'):
    try: client = connect(path)
    except OSError as error: return errno.errorcode[error.errno]
    client.sendall(data); client.shutdown(socket.SHUT_WR)
    return client.makefile().read()
";

/// Answers each connection when its input has ended, with the peer's UID, a space and that input.
fn serve(path: &Path) {
    let listener = UnixListener::bind(path).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
    let answer = |mut client: UnixStream| {
        let uid = rustix::net::sockopt::socket_peercred(&client)?.uid.as_raw();
        let input = io::read_to_string(&client)?;
        write!(client, "{uid} {input}")
    };
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(thread::spawn(move || answer(client))))
    });
}

fn bind(source: &Path, destination: &str, mode: &str) -> String {
    format!("--mount type=bind,src={},dst={destination},options=rbind:{mode}", source.display())
}

fn python(program: &str) -> String {
    format!("exec python3 -uSc {}", quote(&format!("{CLIENT}{program}")))
}

under_both! {
    fn a_bound_socket_and_one_in_a_bound_directory_lead_to_the_hosts_server(runtime) {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o777)).unwrap();
        serve(&dir.path().join("server"));
        drop(UnixListener::bind(dir.path().join("ended")).unwrap());
        let flags = format!("{} {}", bind(&dir.path().join("server"), "/one", "ro"), bind(dir.path(), "/all", "rw"));
        let program = "print(ask('/one'), ask('/all/server'), ask('/all/ended'), sep='\\n')
print(ask('/one', b'x' * 1000000) == '0 ' + 'x' * 1000000)
print({ask('/all/server') for _ in range(300)})
own = socket.socket(socket.AF_UNIX); own.bind('/all/own'); own.listen()
connect('/all/own').send(b'own'); print(own.accept()[0].recv(9))
os.seteuid(1234); print(ask('/one'))";
        assert_eq!(
            sh(&runtime.command(&flags, PYTHON, &python(program))),
            "0 hello\n0 hello\nECONNREFUSED\nTrue\n{'0 hello'}\nb'own'\n1234 hello"
        );
    }

    fn what_a_container_sends_to_a_socket_just_before_it_exits_arrives(runtime) {
        let dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(dir.path().join("s")).unwrap();
        let program = "connect('/all/s').sendall(b'last words'); os._exit(0)";
        sh(&runtime.command(&bind(dir.path(), "/all", "rw"), PYTHON, &python(program)));
        assert_eq!(io::read_to_string(listener.accept().unwrap().0).unwrap(), "last words");
    }

    fn each_side_of_a_socket_learns_that_the_other_has_gone(runtime) {
        let dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(dir.path().join("s")).unwrap();
        let program = "client = connect('/all/s')
try:
    while True: client.send(bytes(10000))
except ConnectionError: print('closed by the host')
connect('/all/s').close(); import signal; signal.pause()";
        let container = runtime.start_in(PYTHON, &bind(dir.path(), "/all", "rw"), &python(program));
        drop(listener.accept().unwrap());
        container.await_log("closed by the host");
        let error = io::copy(&mut io::repeat(0), &mut listener.accept().unwrap().0).unwrap_err();
        assert!(matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset), "{error}");

        drop(listener);
        assert_eq!(container.exec(&python("print(ask('/all/s'))")).ok(), "ECONNREFUSED");
        fs::remove_file(dir.path().join("s")).unwrap();
        serve(&dir.path().join("s"));
        eventually("the new server answers", || container.exec(&python("print(ask('/all/s'))")).ok() == "0 hello");
    }
}

#[test]
fn a_servers_answer_wakes_the_sandbox_and_a_rollback_closes_its_connections() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("s");
        let listener = UnixListener::bind(&socket).unwrap();
        let program = "while True:
    for line in connect('/s').makefile(): print(line.strip())";
        let container = Runtime::Smolder.start_in(PYTHON, &bind(&socket, "/s", "rw"), &python(program));
        let (mut first, _) = listener.accept().unwrap();
        container.checkpoint("connected");
        container.smolder("standby").ok();
        writeln!(first, "after standby").unwrap();
        container.await_log("after standby");

        container.roll_back("connected").ok();
        assert_eq!(io::read_to_string(&first).unwrap(), "");
        let (mut second, _) = listener.accept().unwrap();
        writeln!(second, "after the rollback").unwrap();
        second.shutdown(Shutdown::Write).unwrap();
        container.await_log("after the rollback");
    });
}

#[test]
fn connections_that_are_made_during_checkpoints_lose_no_byte() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let dir = tempfile::tempdir().unwrap();
        serve(&dir.path().join("s"));
        let program = "print('ready')
while not os.path.exists('/stop'): assert ask('/all/s') == '0 hello'
print('all were answered')";
        let container = Runtime::Smolder.start_in(
            PYTHON,
            &bind(dir.path(), "/all", "rw"),
            &python(&format!("{program}; import signal; signal.pause()")),
        );
        container.await_log("ready");
        for number in 0..6 {
            container.checkpoint(&format!("step{number}"));
        }
        container.exec("touch /stop").ok();
        container.await_log("all were answered");
    });
}

#[test]
fn no_socket_in_a_read_only_staged_or_gated_directory_leads_to_the_host() {
    tidy(|| {
        let dir = tempfile::tempdir().unwrap();
        serve(&dir.path().join("s"));
        let mounts = [("/ro", "ro"), ("/staged", "rw"), ("/rw", "rw")]
            .map(|(path, mode)| bind(dir.path(), path, mode));
        let flags = format!("{} --annotation smolder.staged=/staged", mounts.join(" "));
        let container = Runtime::Smolder.start_in(PYTHON, &flags, "exec sleep infinity");
        let answers = || container.exec(&python("print(ask('/ro/s'), ask('/staged/s'), ask('/rw/s'))")).ok();
        assert_eq!(answers(), "ECONNREFUSED ECONNREFUSED 0 hello");
        sh(&format!("smolder gate {} /rw/s ro", container.id));
        assert_eq!(answers(), "ECONNREFUSED ECONNREFUSED ECONNREFUSED");

        let _server = UnixDatagram::bind(dir.path().join("log")).unwrap();
        Runtime::Smolder
            .run(&bind(&dir.path().join("log"), "/log", "rw"), "true")
            .fails_with("a datagram socket");
    });
}
