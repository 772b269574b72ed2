//! A diff, apply or undo that cannot go on holds up no other request to the sandbox.

use std::fs::{self, File};
use std::path::PathBuf;

use smolder_proto::Selection;
use smolder_proto::control::sandbox_client::SandboxClient;
use smolder_proto::control::{Changes, DescribeRequest, ReadChangesRequest, Tree};
use smolder_tests::host::{ROOT, list};
use tonic::Streaming;
use tonic::codegen::tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

use super::*;

/// This script writes a file that is larger than all the buffers between the shim and a client.
const WRITE_LARGE_FILE: &str = "yes | head -c 12000000 > /f";

/// A client of the control API. Its runtime runs only inside `block_on`, so between two calls the client
/// neither reads nor writes, like a process that has been stopped.
struct StalledClient {
    runtime: tokio::runtime::Runtime,
    api: SandboxClient<Channel>,
}

impl StalledClient {
    fn connect(container: &Container) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let socket = format!("unix:///run/smolder/sandboxes/default/{}.sock", container.id);
        let api = runtime.block_on(SandboxClient::connect(socket)).unwrap();
        Self { runtime, api }
    }

    /// Asks for every changed file, and reads only the first message. `freeze` is what `smolder apply` sets.
    fn begin_reading(&mut self, freeze: bool) -> Streaming<Changes> {
        let selection = Some(Selection { paths: vec!["/".into()], largest_file: u64::MAX });
        let request = ReadChangesRequest { selection, still: freeze, ..Default::default() };
        let mut changes = self.runtime.block_on(self.api.read_changes(request)).unwrap().into_inner();
        self.runtime.block_on(changes.message()).unwrap();
        changes
    }
}

fn assert_exec_and_stats_answer(container: &Container) {
    assert!(container.task("metrics").ok().contains("pids.current"));
    assert_eq!(container.exec("echo answered").ok(), "answered");
}

#[test]
fn a_stalled_reader_holds_up_neither_exec_nor_stats() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        container.exec(WRITE_LARGE_FILE).ok();
        let mut client = StalledClient::connect(&container);
        let mut changes = client.begin_reading(true);
        assert_exec_and_stats_answer(&container);

        // The stream is whole, so the shim did not answer by giving up on the reader.
        let mut last = None;
        while let Some(message) = client.runtime.block_on(changes.message()).unwrap() {
            last = Some(message);
        }
        assert_eq!(last, Some(Changes::default()));
    });
}

#[test]
fn a_stalled_writer_holds_up_neither_exec_nor_stats() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        let StalledClient { runtime, mut api } = StalledClient::connect(&container);
        let (sender, receiver) = tokio::sync::mpsc::channel(1);
        let mut writer = api.clone();
        let write = runtime.spawn(async move { writer.write_changes(ReceiverStream::new(receiver)).await });
        let root =
            Changes { tree: Some(Tree { path: "/".into(), ..Default::default() }), pieces: Vec::new() };
        runtime.block_on(async {
            sender.send(root).await.unwrap();
            // The channel has room again when the message has gone to the connection, and a later call on
            // that connection is answered only after the shim has received the message.
            drop(sender.reserve().await.unwrap());
            api.describe(DescribeRequest::default()).await.unwrap();
        });
        assert_exec_and_stats_answer(&container);

        // The call succeeds, so the shim did not answer by giving up on the writer.
        let _ = sender.blocking_send(Changes::default());
        drop(sender);
        runtime.block_on(write).unwrap().unwrap();
    });
}

#[test]
fn a_kill_does_not_wait_for_a_stalled_reader_and_the_files_are_saved() {
    tidy(|| {
        let _timeout = host::with_short_guest_timeout();
        let container = Runtime::Smolder.idle("");
        container.exec(WRITE_LARGE_FILE).ok();
        let mut client = StalledClient::connect(&container);
        let _unread = client.begin_reading(false);
        container.stop();
        container.start_again();
        assert_eq!(container.exec("wc -c < /f").ok(), "12000000");
    });
}

#[test]
fn a_kill_does_not_wait_for_a_diff_that_waits_for_a_checkpoints_lock_and_the_files_are_saved() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let _timeout = host::with_short_guest_timeout();
        let container = Runtime::Smolder.idle("");
        container.checkpoint("base");
        container.exec("echo kept > /f").ok();
        let checkpoint = PathBuf::from(format!("{ROOT}/checkpoints/default/base"));
        let shim_fds = format!("/proc/{}/fd", container.pids().shim_pid);

        std::thread::scope(|scope| {
            let lock = File::open(&checkpoint).unwrap();
            lock.lock().unwrap();
            scope.spawn(|| on(&container, "diff", "--since base"));
            eventually("the shim has opened the checkpoint to lock it", || {
                list(&shim_fds).iter().any(|fd| fs::read_link(fd).is_ok_and(|path| path == checkpoint))
            });
            container.task("kill -s KILL");
            assert_eq!(container.wait(), 137);
        });
        container.task("rm").ok();
        container.start_again();
        assert_eq!(container.exec("cat /f").ok(), "kept");
    });
}
