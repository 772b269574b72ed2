//! Logs, input and terminals.

use smolder_tests::terminal::Terminal;
use smolder_tests::*;

// Under runc, a logger can lose what is printed just before an exit, so these containers run until their
// output has been seen.
scenarios! {
    logs_of_a_detached_run: "start 'echo out; echo err >&2; exec sleep infinity'
        until [ $(nerdctl logs box 2>&1 | wc -l) = 2 ]; do sleep .5; done; nerdctl logs box 2>err; cat err" => "out\nerr";
    logs_follow: r#"start 'for line in first second; do echo $line; until [ -e /w/$line ]; do sleep .2; done; done' -v "$PWD:/w"
        nerdctl logs -f box | while read -r line; do echo $line; touch $line; done"# => "first\nsecond";
    logs_to_a_file: r#"start 'echo out; exec sleep infinity' --log-driver "file://$PWD/log"; await grep out log; cat log"# => "out";
    input_and_its_end: "seq 50000 | once 'wc -l' -i" => "50000";
}

#[test]
fn all_output_is_in_the_log_when_the_exit_is_reported() {
    let script = "start 'seq 3000; printf last' -t; nerdctl wait box; nerdctl logs box > log; wc -l < log; tail -1 log";
    tidy(|| assert_eq!(sh(&crate::with_prelude(Runtime::Smolder, script)), "0\n3000\nlast"));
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
