//! Writes the shim's log lines, in logfmt, to the FIFO from which containerd copies them into its own log.

use std::fmt::{self, Write};
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::SystemTime;

use smolder_sandbox::TaskId;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::registry::LookupSpan;

/// The FIFO is in the bundle, which is the shim's working directory.
const FIFO: &str = "log";

/// Sends all later `tracing` events of level info and above to containerd. Each line names `task`.
pub fn init(task: TaskId) {
    // The shim is also a reader of the FIFO, so lines wait there while containerd restarts. Once the FIFO is full,
    // further lines are dropped, and never block the shim.
    let Ok(fifo) = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(FIFO) else {
        return;
    };
    let subscriber = tracing_subscriber::fmt().log_internal_errors(false).with_writer(Arc::new(fifo));
    let _ = tracing::subscriber::set_global_default(subscriber.event_format(Logfmt(task)).finish());
}

struct Logfmt(TaskId);

/// The message of an event, and its other fields as text.
#[derive(Default)]
struct Fields {
    message: String,
    others: String,
}

/// Shows a value in quotes unless it is one plain word, so that no text can begin another field or another line.
struct Value<'a>(&'a str);

impl fmt::Display for Value<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |character: char| character.is_ascii_alphanumeric() || "-._/".contains(character);
        if !self.0.is_empty() && self.0.chars().all(is_plain) {
            formatter.write_str(self.0)
        } else {
            write!(formatter, "{:?}", self.0)
        }
    }
}

impl Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.into(),
            name => write!(self.others, " {name}={}", Value(value)).expect("writing to a string cannot fail"),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl<S, N> FormatEvent<S, N> for Logfmt
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let level = *event.metadata().level();
        write!(line, "time=\"{}\"", humantime::format_rfc3339_nanos(SystemTime::now()))?;
        write!(line, " level={} msg={}", level.as_str().to_lowercase(), Value(&fields.message))?;
        write!(line, " namespace={} id={}{}", Value(&self.0.namespace), Value(&self.0.id), fields.others)?;
        // An info line names its own operation. A warning or an error also says which job it came from.
        if let Some(job) = context.lookup_current().filter(|_| level < Level::INFO)
            && let Some(fields) = job.extensions().get::<FormattedFields<N>>()
        {
            write!(line, " {fields}")?;
        }
        writeln!(line)
    }
}

#[cfg(test)]
mod tests {
    use super::Value;

    #[test]
    fn text_cannot_begin_another_field_or_line() {
        assert_eq!(Value("web-1.a").to_string(), "web-1.a");
        assert_eq!(Value("").to_string(), r#""""#);
        assert_eq!(Value("a level=error\n\"\x1b").to_string(), r#""a level=error\n\"\u{1b}""#);
    }
}
