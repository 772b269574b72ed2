//! Logs, input and terminals.

use smolder_tests::terminal::Terminal;
use smolder_tests::*;

scenarios! {
    logs_of_a_detached_run: "start 'seq 3000; echo err >&2; printf last'; nerdctl wait box; nerdctl logs box 2>err >out; wc -l < out; cat err; tail -1 out" => "0\n3000\nerr\nlast";
    logs_follow: r#"start 'echo first; until [ -e /w/go ]; do sleep .2; done; echo second' -v "$PWD:/w"
        nerdctl logs -f box | { read -r line; echo $line; touch go; cat; }"# => "first\nsecond";
    logs_to_a_file: r#"start 'echo out; echo err >&2' --log-driver "file://$PWD/log"; nerdctl wait box; sort log"# => "0\nerr\nout";
    logs_of_a_terminal: r#"start 'tty' -t; nerdctl wait box; nerdctl logs box | tr -d '\r'"# => "0\n/dev/pts/0";
    input_and_its_end: "seq 50000 | once 'wc -l' -i" => "50000";
}

under_both! {
    fn a_terminal_can_be_left_and_attached_again(runtime) {
        let script = "later nerdctl rm -f box; run -it --name box --network none $BUSYBOX sh; echo left; nerdctl attach box";
        let mut terminal = Terminal::run(&crate::with_prelude(runtime, script), 30, 100);
        terminal.expect("# ");
        terminal.type_in("kept=$((6 * 7)); until [ \"$(stty size)\" = '30 100' ]; do sleep .1; done; echo on $(tty)\n");
        terminal.expect("on /dev/pts/0");
        terminal.type_in("\x10\x11");
        terminal.expect("left");
        terminal.type_in("echo still $kept\n");
        terminal.expect("still 42");
        terminal.type_in("exit 5\n");
        assert_eq!(terminal.status(), Some(5));
    }
}
