//! A container whose memory a test can ask about.

use crate::shell::quote;
use crate::{BUSYBOX, Container, Outcome, Runtime};

/// A shell that carries out what it is [`told`], and so keeps variables and open files from step to step.
pub const SERVANT: &str =
    r#"mkfifo /in /out; while :; do read -r order < /in; eval "$order" > /out 2>&1; done"#;

pub fn servant(flags: &str) -> Container {
    servant_in(BUSYBOX, flags)
}

pub fn servant_in(image: &str, flags: &str) -> Container {
    let container = Runtime::Smolder.start_in(image, flags, SERVANT);
    container.exec("until [ -p /out ]; do sleep .1; done").ok();
    container
}

#[track_caller]
pub fn told(container: &Container, order: &str) -> String {
    tell(container, order).ok()
}

pub fn tell(container: &Container, order: &str) -> Outcome {
    container.exec(&format!(
        "until [ -p /out ]; do sleep .1; done; printf '%s\\n' {} > /in; cat /out",
        quote(order)
    ))
}
