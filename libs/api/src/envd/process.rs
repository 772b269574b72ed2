//! envd's service `process.Process`.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderMap;
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message;
use serde::Deserialize;
use serde_json::{Value, json};
use smolder_node::Code;
use smolder_proto::MAX_EVENT_BYTES;
use smolder_proto::commands::request::Kind;
use smolder_proto::commands::selector::By;
use smolder_proto::commands::{self as proto, Command, Empty, Exit, TerminalSize, event};
use tokio_util::io::StreamReader;

use super::connect;
use super::guest::{Guest, unexpected_event};
use crate::body;
use crate::error::{Error, Result};

/// The longest command with its arguments and variables. A listing has each command in one event.
const MAX_COMMAND_BYTES: usize = MAX_EVENT_BYTES - 1024;

#[derive(Deserialize)]
struct Start {
    process: Process,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u32,
    rows: u32,
}

/// Any request about one command. Each method uses only some of the fields.
#[derive(Default, Deserialize)]
#[serde(default)]
struct About {
    process: Option<Selector>,
    pty: Pty,
    input: Input,
    signal: Value,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Default, Deserialize)]
struct Input {
    stdin: Option<String>,
    pty: Option<String>,
}

/// One message of `StreamInput`. A keepalive has neither field.
#[derive(Deserialize)]
struct InputEvent {
    start: Option<About>,
    data: Option<About>,
}

pub async fn call(guest: Guest, method: &str, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let keepalive = json!({"event": {"keepalive": {}}});
    let streamed = match method {
        "Start" => start(&guest, connect::read_only_envelope(body).await?, &head.headers)?,
        "Connect" => Kind::Attach(selector(connect::read_only_envelope::<About>(body).await?.process)),
        "List" => {
            return connect::list(guest.call(Kind::List(Empty {})).await?, "processes", listed_command).await;
        }
        "StreamInput" => return stream_input(&guest, body).await,
        _ => {
            guest.ask(unary_request(method, connect::read_message(body).await?)?).await?;
            return Ok(connect::unary(json!({})));
        }
    };
    Ok(connect::events(guest.call(streamed).await?, &head.headers, &keepalive, process_event))
}

/// Refuses variables that an environment cannot hold as they are.
pub fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    match env
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        Some((name, _)) => {
            Err(Error::invalid(format_args!("the environment variable {name:?} is not valid")))
        }
        None => Ok(()),
    }
}

fn start(guest: &Guest, request: Start, headers: &HeaderMap) -> Result<Kind> {
    let Process { cmd: program, args, envs: env, cwd } = request.process;
    check_env(&env)?;
    let command = Command { program, args, env, cwd, tag: request.tag, pid: 0 };
    if command.encoded_len() > MAX_COMMAND_BYTES {
        return Err(Error::invalid(
            "the command and its variables are larger than 255 KiB; write them to a file",
        ));
    }
    Ok(Kind::Start(proto::Start {
        command: Some(command),
        terminal: request.pty.map(terminal_size),
        has_stdin: request.stdin.unwrap_or(true),
        timeout_millis: connect::timeout_millis(headers)?,
        sandbox_env: guest.env(),
    }))
}

fn unary_request(method: &str, about: About) -> Result<Kind> {
    let command = Some(selector(about.process));
    Ok(match method {
        "SendInput" => Kind::Input(proto::Input { command, bytes: about.input.decode()?, closes: false }),
        "CloseStdin" => Kind::Input(proto::Input { command, bytes: Vec::new(), closes: true }),
        "SendSignal" => Kind::Signal(proto::Signal { command, signal: signal_number(&about.signal)? }),
        "Update" => Kind::Resize(proto::Resize { command, size: Some(terminal_size(about.pty)) }),
        _ => return Err(Error::unsupported(format_args!("the method {method} of envd"))),
    })
}

async fn stream_input(guest: &Guest, body: Body) -> Result<Response> {
    let mut reader = StreamReader::new(body::pieces(body));
    let mut process = None;
    while let Some(InputEvent { start, data }) = connect::read_envelope(&mut reader).await? {
        process = start.map_or(process, |start| start.process);
        if let Some(data) = data {
            guest.ask(unary_request("SendInput", About { process: process.clone(), ..data })?).await?;
        }
    }
    Ok(connect::only_envelope(&json!({})))
}

impl Input {
    fn decode(self) -> Result<Vec<u8>> {
        STANDARD
            .decode(self.stdin.or(self.pty).unwrap_or_default())
            .map_err(|_| Error::invalid("the input is not base64"))
    }
}

fn selector(selector: Option<Selector>) -> proto::Selector {
    let by = selector.map(|selector| match selector {
        Selector::Pid(pid) => By::Pid(pid),
        Selector::Tag(tag) => By::Tag(tag),
    });
    proto::Selector { by }
}

fn terminal_size(Pty { size }: Pty) -> TerminalSize {
    TerminalSize { columns: size.cols, rows: size.rows }
}

/// Protobuf's JSON has an enum's value as a name or as a number.
fn signal_number(signal: &Value) -> Result<i32> {
    match signal.as_str() {
        Some("SIGNAL_SIGKILL") => Ok(9),
        Some("SIGNAL_SIGTERM") => Ok(15),
        _ => i32::deserialize(signal).map_err(|_| Error::invalid(format_args!("{signal} is not a signal"))),
    }
}

fn listed_command(event: event::Kind) -> Result<Value> {
    let event::Kind::Command(Command { program, args, env, cwd, tag, pid }) = event else {
        return Err(unexpected_event());
    };
    Ok(json!({"config": {"cmd": program, "args": args, "envs": env, "cwd": cwd}, "pid": pid, "tag": tag}))
}

fn process_event(event: event::Kind) -> Result<Value> {
    let event = match event {
        event::Kind::Started(pid) => json!({"start": {"pid": pid}}),
        event::Kind::Stdout(bytes) => json!({"data": {"stdout": STANDARD.encode(bytes)}}),
        event::Kind::Stderr(bytes) => json!({"data": {"stderr": STANDARD.encode(bytes)}}),
        event::Kind::Terminal(bytes) => json!({"data": {"pty": STANDARD.encode(bytes)}}),
        event::Kind::Exited(exit) => json!({"end": end_event(exit)?}),
        _ => return Err(unexpected_event()),
    };
    Ok(json!({"event": event}))
}

/// As in E2B, a command that a signal has killed has the exit code -1.
fn end_event(exit: Exit) -> Result<Value> {
    if exit.has_timed_out {
        return Err(Error::new(Code::DeadlineExceeded, "the command was killed at its timeout"));
    }
    let (code, status) = match exit.signal {
        0 => (exit.code, format!("exit status {}", exit.code)),
        signal => (-1, format!("killed by signal {signal}")),
    };
    Ok(
        json!({"exitCode": code, "exited": exit.signal == 0, "status": status, "error": (code != 0).then_some(&status)}),
    )
}
