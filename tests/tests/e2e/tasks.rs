//! The Task calls: running, exec, signals, exits and events.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use containerd_shim_protos::api;
use smolder_tests::container::call_context;
use smolder_tests::*;

under_both! {
    fn output_and_the_exit_code_come_back(runtime) {
        let script = "echo $$ $PWD $HOME $GREETING $(hostname) $(umask); echo trouble >&2; exit 7";
        let outcome = runtime.run("--cwd /new/place --env GREETING=no --env GREETING=hi --hostname ember", script);
        assert_eq!((outcome.status, &*outcome.stdout), (7, "1 /new/place /root hi ember 0022\n"));
        assert!(outcome.stderr.starts_with("trouble\n"), "{outcome:?}");
    }

    fn an_exec_joins_the_container_and_has_its_own_exit(runtime) {
        let container = runtime.idle("--hostname ember");
        container.exec("echo shared > /note; (sleep infinity >/dev/null 2>&1 &)").ok();
        let script = "cat /note /proc/1/comm; hostname; id -u; pwd; pidof sleep | wc -w";
        assert_eq!(sh(&container.exec_command("--user 65534 --cwd /tmp", script)), "shared\nsleep\nember\n65534\n/tmp\n2");
        assert_eq!(container.exec("exit 3").status, 3);
        assert_eq!(container.exec("kill -SEGV $$").status, 128 + 11);
        try_sh(&format!("ctr task exec --exec-id x {} nonesuch", container.id)).fails_with("executable file not found");
        assert_eq!(container.status(), "RUNNING");
    }

    fn signals_reach_the_process_they_are_for(runtime) {
        let container = runtime.start("", "trap 'echo got USR1' USR1; trap 'exit 42' TERM; echo ready; while :; do sleep 1000 & wait $!; done");
        container.await_log("ready");
        container.task("kill -s USR1").ok();
        container.await_log("got USR1");

        let exec = format!("ctr task exec -d --exec-id background {} sleep 1000", container.id);
        let wait = api::WaitRequest { id: container.id.clone(), exec_id: "background".into(), ..Default::default() };
        sh(&exec);
        try_sh(&exec).fails_with("already exists");
        container.task("kill -s 40 --exec-id background").ok();
        assert_eq!(container.shim().wait(call_context(), &wait).unwrap().exit_status, 128 + 40);
        container.task("kill --exec-id background").fails_with("process already finished");

        container.task("rm").fails_with("failed precondition");
        container.task("kill --all").ok();
        assert_eq!(container.wait(), 42);
        container.task("kill").fails_with("not found");
        container.exec("true").fails_with("stopped");
        container.assert_removed_with(42);
    }

    fn the_exit_of_the_init_process_ends_every_exec(runtime) {
        let container = runtime.idle("");
        let exec = container.exec_command("", "echo up; exec sleep 1000");
        let id = &container.id;
        assert_eq!(try_sh(&format!("{exec} | {{ read -r; ctr task kill -s KILL {id}; }}")).status, 137);
        assert_eq!(container.wait(), 137);
    }

    fn a_task_that_was_only_created_can_be_deleted(runtime) {
        let container = Container::named();
        let create = runtime.ctr_run().replacen("run", "container create", 1);
        let id = &container.id;
        sh(&format!("{create} {BUSYBOX} {id} touch /ran"));
        // ctr writes the PID file between Create and Start, and deletes the task if it cannot.
        container.task("start --null-io --pid-file /nonesuch/pid").fails_with("/nonesuch");
        container.task("rm -f");
        assert_eq!(container.status(), "ABSENT");
    }

    fn deleting_an_exec_that_never_started_gives_status_0(runtime) {
        let container = runtime.idle("");
        let mut exec = api::ExecProcessRequest { id: container.id.clone(), exec_id: "unused".into(), ..Default::default() };
        let spec = exec.spec.mut_or_insert_default();
        spec.type_url = "types.containerd.io/opencontainers/runtime-spec/1/Process".into();
        spec.value = r#"{"user": {"uid": 0, "gid": 0}, "args": ["/bin/false"], "cwd": "/"}"#.into();
        container.shim().exec(call_context(), &exec).unwrap();

        let delete = api::DeleteRequest { id: exec.id, exec_id: exec.exec_id, ..Default::default() };
        assert_eq!(container.shim().delete(call_context(), &delete).unwrap().exit_status, 0);
    }

    fn pids_lists_every_process_and_names_the_execs(runtime) {
        let container = runtime.start("", "sleep 1000 & echo ready; wait");
        container.await_log("ready");
        sh(&format!("ctr task exec -d --exec-id background {} sleep 1000", container.id));
        let listed = container.task("ps").ok();
        let pids: Vec<_> = listed.lines().skip(1).map(|row| row.split_whitespace().next().unwrap()).collect();
        assert_eq!((pids.len(), listed.matches("background").count()), (3, 1), "{listed}");
        assert!(pids.contains(&&*container.pids().task_pid.to_string()), "{listed}");
    }

    fn events_come_in_order(runtime) {
        let container = Container::named();
        let mut listener = Command::new("timeout").args(["300", "ctr", "events"]).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(listener.stdout.take().unwrap()).lines().map(Result::unwrap);
        // Only an event shows that the listener has subscribed.
        let mut event_source = Command::new("bash").args(["-c", "while sleep 1; do ctr namespaces label default probe=; done"]).spawn().unwrap();
        lines.next();
        event_source.kill().and(event_source.wait()).unwrap();

        let id = &container.id;
        sh(&format!("{} -d --null-io {BUSYBOX} {id} sleep 1000; ctr task exec --exec-id quick {id} true", runtime.ctr_run()));
        sh(&format!("ctr task pause {id}; ctr task resume {id}; ctr task kill -s KILL {id}"));
        container.wait();
        container.assert_removed_with(137);

        // containerd itself sends the event for this removal, so that event marks the end whatever the shim
        // has sent.
        sh(&format!("ctr container rm {id}"));
        let lines = lines.filter(|line| line.contains(id.as_str())).take_while(|line| !line.contains(" /containers/delete"));

        let mut events = Vec::new();
        for line in lines.filter(|line| line.contains(" /tasks/")) {
            let (topic, body) = line.split_once(" /tasks/").unwrap().1.split_once(' ').unwrap();
            let status = serde_json::from_str::<serde_json::Value>(body).unwrap()["exit_status"].as_u64();
            events.push(format!("{topic}{}", status.map_or(String::new(), |status| format!(":{status}"))));
        }
        sh(&format!("kill {}", listener.id()));
        listener.wait().unwrap();
        // runc's shim can exit before it has sent its last event.
        let last = if runtime == Runtime::Runc && events.len() == 8 { "" } else { " delete:137" };
        assert_eq!(events.join(" "), format!("create start exec-added exec-started exit paused resumed exit:137{last}"));
    }

    fn a_missing_entrypoint_is_named(runtime) {
        for (command, message) in [
            ("nonesuch", "\"nonesuch\": executable file not found in $PATH"),
            ("/nonesuch", "no such file or directory"),
            ("/etc/passwd", "permission denied"),
        ] {
            try_sh(&format!("{} --rm {BUSYBOX} {} {command}", runtime.ctr_run(), container::unique("once"))).fails_with(message);
        }
    }
}

#[test]
fn an_exec_whose_start_timed_out_does_not_run() {
    tidy(|| {
        let _timeout = host::with_short_guest_timeout();
        let container = Runtime::Smolder.idle("");
        container.with_vmm_stopped(|| container.exec("exec sleep 4242")).fails_with("the guest's answer");
        // The guest agent takes requests in order, so it has seen the failed exec before it starts this one.
        let script =
            "for try in $(seq 20); do ps | grep -q 'sleep 424[2]' || exit 0; sleep .5; done; ps; exit 1";
        container.exec(script).ok();
    });
}
