//! Commands that act on an existing container.

scenarios! {
    exec: r#"idle; inside 'echo new:x:7:7::/:/bin/sh >> /etc/passwd'
        echo in | nerdctl exec -i -u new -e A=1 -w /tmp box sh -c 'cat; id -u; echo $A $PWD; exit 3' 2>&1 | grep -oE '^.{1,6}$|exit code 3'"# => "in\n7\n1 /tmp\nexit code 3", exits 1;
    kill_and_wait: r#"start 'trap "exit 42" USR1; touch /w/up; sleep infinity & wait' -v "$PWD:/w"
        await ls up; quietly kill -s USR1 box; nerdctl wait box"# => "42";
    pause_unpause_and_rm_f: "idle; state() { nerdctl ps -a --format '{{.Status}}'; }
        quietly pause box; state; quietly unpause box; inside 'echo awake'; quietly pause box; quietly rm -f box; state" => "Paused\nawake";
    // With --no-stream nerdctl prints zeros if its second sample takes over half a second, as it can in the lab.
    update_and_stats: "idle --memory 64m --cpu-shares 2; cat /sys/fs/cgroup/system.slice/nerdctl-*/cpu.weight; quietly update --memory 48m --memory-swap 48m --pids-limit 20 box
        inside 'cat /sys/fs/cgroup/pids.max'; between_steps stats
        { timeout 60 nerdctl stats --format 'pids {{.PIDs}} {{.MemUsage}}' box || true; } | grep -m1 -o 'pids [1-9].*' | cut -d' ' -f2,5" => "1\n20\n2 48MiB";
    stop_and_start_keep_files: r#"idle
        inside 'mkdir /d; echo kept > /d/f; ln /d/f /d/g; chmod 4750 /d/f; chown 7 /d; rm /bin/vi; rm -r /home; ln -s d /home; truncate -s 1G /holes'
        quietly stop box; quietly start box
        inside 'cat /home/g; stat -c "%a %h %u" /d/f /d | cut -c1-6; stat -c %s:%b /holes; ! ls /bin/vi'"# => "kept\n4750 2\n755 2 \n1073741824:0";
    restart_keeps_files: r#"start 'echo run >> /runs; wc -l < /runs >> /w/seen; trap exit TERM; sleep infinity & wait' -v "$PWD:/w"
        await grep 1 seen; quietly restart box; await grep 2 seen; cat seen"# => "1\n2";
    restart_policy_keeps_files: r#"start 'echo run >> /runs; wc -l < /runs >> /w/seen; grep -q 2 /w/seen' --restart on-failure -v "$PWD:/w"
        await grep 2 seen; cat seen"# => "1\n2";
    killing_a_paused_container_keeps_its_files: "idle; inside 'echo kept > /f'; quietly pause box; quietly kill box
        nerdctl wait box; nerdctl cp box:/f .; cat f" => "137\nkept";
    pull_from_a_registry: r#"printf 'version: 0.1\nstorage: {filesystem: {rootdirectory: %s}}\nhttp: {addr: "127.0.0.1:5000"}' "$PWD" > registry.yml
        docker-registry serve registry.yml &>/dev/null & later "kill $!"; await curl -f 127.0.0.1:5000/v2/
        IMAGE=127.0.0.1:5000/pulled:1; run --name box --network none --log-driver none $BUSYBOX sh -c 'echo pulled > /f'
        quietly commit box $IMAGE; quietly rm box; quietly push $IMAGE; ctr images rm --sync $IMAGE >/dev/null
        later "ctr images rm --sync $IMAGE"; quietly pull -q $IMAGE; once 'cat /f' --pull never"# => "pulled";
}
