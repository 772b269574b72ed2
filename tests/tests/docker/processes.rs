//! Running, reaching and ending a container's processes.

scenarios! {
    output_and_exit_status: "once 'echo out; echo err >&2; exit 7' 2>err || echo $?; cat err" => "out\n7\nerr";
    stdin: "echo in | once cat -i" => "in";
    a_terminal: r#"python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' docker run --runtime "$RUNTIME" --rm -it --network none $BUSYBOX tty < /dev/null |
        grep -o /dev/pts/0"# => "/dev/pts/0";
    user_environment_and_directory: "once 'id -u; id -G; echo $A $PWD; hostname' -u 7:8 --group-add 9 -e A=1 -w /tmp -h named" => "7\n8 9\n1 /tmp\nnamed";
    limits_and_capabilities: "once 'cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/pids.max; ulimit -n; grep CapEff /proc/self/status | cut -f2' \
        -m 64m --pids-limit 30 --ulimit nofile=99 --cap-drop ALL --cap-add CHOWN" => "67108864\n30\n99\n0000000000000001";
    init_and_a_read_only_root: "once 'cat /proc/1/comm; touch /t/f; ! touch /f 2>/dev/null' --init --read-only --tmpfs /t" => "docker-init";
    privileged: "once 'mount -t tmpfs none /home; echo mounted' --privileged" => "mounted";
    exec: r#"idle; inside 'echo new:x:7:7::/:/bin/sh >> /etc/passwd'
        echo in | docker exec -i -u new -e A=1 -w /tmp box sh -c 'cat; id -u; echo $A $PWD; exit 3'"# => "in\n7\n1 /tmp", exits 3;
    logs: "start 'echo out; echo err >&2; exec sleep infinity'; await bash -c 'docker logs box 2>&1 | grep err'; docker logs box 2>/dev/null" => "out";
    kill_and_wait: r#"start 'trap "exit 42" USR1; touch /w/up; sleep infinity & wait' -v "$PWD:/w"
        await ls up; quietly kill -s USR1 box; docker wait box"# => "42";
    pause_unpause_and_rm_f: "idle; state() { docker ps -a --format '{{.State}}'; }
        quietly pause box; state; quietly unpause box; inside 'echo awake'; quietly pause box; quietly rm -f box; state" => "paused\nawake";
    update_and_stats: "idle -m 64m; quietly update -m 48m --memory-swap 48m --pids-limit 20 box; inside 'cat /sys/fs/cgroup/pids.max'
        docker stats --no-stream --format '{{.PIDs}} {{.MemUsage}}' box | cut -d' ' -f1,4" => "20\n2 48MiB";
    a_health_check: r#"idle --health-cmd 'test -e /ok' --health-interval 3s --health-retries 99; inside 'touch /ok'
        await bash -c "docker ps | grep '(healthy)'"; echo healthy"# => "healthy";
    a_restart_policy_keeps_files: r#"start 'echo run >> /runs; wc -l < /runs >> /w/seen; grep -q 2 /w/seen' --restart on-failure -v "$PWD:/w"
        await grep 2 seen; cat seen"# => "1\n2";
}
