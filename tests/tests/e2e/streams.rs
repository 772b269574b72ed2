//! Standard streams and terminals.

use smolder_tests::terminal::Terminal;
use smolder_tests::*;

under_both! {
    fn stdin_arrives_whole_and_its_end_is_seen(runtime) {
        let input = tempfile::NamedTempFile::new().unwrap();
        let input = input.path().display();
        sh(&format!("head -c 3000000 /dev/urandom > {input}"));
        sh(&format!("{} < {input} | cmp - {input}", runtime.command("", BUSYBOX, "cat")));

        let container = runtime.idle("");
        sh(&format!("{} < {input} 2>&1 >/dev/null | cmp - {input}", container.exec_command("--user 1000", "cat > /dev/stderr")));
    }

    fn output_that_nobody_reads_blocks_only_its_writer(runtime) {
        let container = Container::named();
        sh(&format!("{} -d {BUSYBOX} {} yes >/dev/null", runtime.ctr_run(), container.id));
        assert_eq!(container.exec("echo still here").ok(), "still here");
        sh(&format!("ctr task pause {0}; ctr task resume {0}; ctr task kill -s KILL {0}", container.id));
        assert_eq!(container.wait(), 137);
    }

    fn a_slow_reader_still_gets_the_last_byte(runtime) {
        let command = runtime.command("", BUSYBOX, "head -c 400000 /dev/zero");
        assert_eq!(sh(&format!("{command} | {{ read -rn1 -d ''; sleep 4; wc -c; }}")), "399999");
    }

    fn a_terminal_has_its_size_and_job_control(runtime) {
        let session = "echo ready; exec sh -i";
        let use_terminal = |command: String| {
            let mut terminal = Terminal::run(&command, 31, 101);
            terminal.expect("ready");
            for (rows, columns) in [(31, 101), (44, 122)] {
                terminal.resize(rows, columns);
                terminal.type_in(&format!("until [ \"$(stty size)\" = '{rows} {columns}' ]; do sleep .1; done; echo on $(tty)\n"));
                terminal.expect("on /dev/pts/0");
            }
            terminal.type_in("sh -c 'echo napping $((6 * 7)); exec sleep 1000'\n");
            terminal.expect("napping 42");
            terminal.type_in("\x03");
            terminal.expect("# ");
            terminal.type_in("exit $?\n");
            assert_eq!(terminal.status(), Some(128 + 2));
        };
        use_terminal(runtime.command("-t", BUSYBOX, session));
        let container = runtime.idle("");
        use_terminal(container.exec_command("-t", session));
    }
}

/// While the shim is stopped, Firecracker finds its socket full in the middle of a message from the guest.
#[test]
fn output_is_whole_after_the_shim_was_slow_to_read() {
    tidy(|| {
        let container = Runtime::Smolder.start("", "seq 100000 > /lines; echo ready; exec sleep infinity");
        container.await_log("ready");
        let shim = container.pids().shim_pid;
        let exec = container.exec_command("", "echo; sleep 2; cat /lines /lines");
        let _continue = host::Undo(format!("kill -CONT {shim}"));
        sh(&format!(
            "{exec} | {{ read -r; kill -STOP {shim}; sleep 5; kill -CONT {shim}; cmp - <(seq 100000; seq 100000); }}"
        ));
    });
}

under_both! {
    fn a_process_that_waits_in_splice_holds_up_nothing_else(runtime) {
        let script = "import os, socket; server = socket.create_server(('127.0.0.1', 0)); \
            client = socket.create_connection(server.getsockname()); peer = server.accept()[0]; client.send(b'spliced'); \
            [os.splice(peer.fileno(), 1, 99) for _ in range(2)]";
        let container = runtime.start_in(PYTHON, "", &format!("exec python3 -S -c {}", shell::quote(script)));
        eventually("the process waits in splice", || container.exec("cut -d' ' -f1 /proc/1/syscall").ok() == "275");
        if runtime == Runtime::Smolder {
            container.await_log("spliced");
            container.cycle();
        }
        assert_eq!(container.exec("cut -d' ' -f1 /proc/1/syscall").ok(), "275");
    }
}
