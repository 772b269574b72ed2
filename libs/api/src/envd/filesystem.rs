//! envd's service `filesystem.Filesystem`.

use std::path::Path;
use std::time::{Duration, SystemTime};

use axum::extract::Request;
use axum::response::Response;
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Value, json};
use smolder_node::Code;
use smolder_proto::commands::request::Kind;
use smolder_proto::commands::{Change, Entry, ListDir, Move, Watch, event};

use super::connect;
use super::guest::{Guest, unexpected_event};
use crate::error::{Error, Result};

/// The request of any method. Each method uses only some of the fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Arguments {
    path: String,
    depth: u32,
    source: String,
    destination: String,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

pub async fn call(guest: Guest, method: &str, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    if method == "WatchDir" {
        let call =
            guest.call(connect::read_only_envelope::<Arguments>(body).await?.into_watch(false)).await?;
        return Ok(connect::events(call, &head.headers, &json!({"keepalive": {}}), watch_event));
    }
    let arguments: Arguments = connect::read_message(body).await?;
    let request = match method {
        "ListDir" => {
            let call =
                guest.call(Kind::ListDir(ListDir { path: arguments.path, depth: arguments.depth })).await?;
            return connect::list(call, "entries", |event| Ok(entry_info(&entry_of(Some(event))?))).await;
        }
        "GetWatcherEvents" => {
            return connect::list(
                guest.call(Kind::PollWatcher(arguments.watcher()?)).await?,
                "events",
                change,
            )
            .await;
        }
        "Stat" => Kind::Stat(arguments.path),
        "MakeDir" => Kind::MakeDir(arguments.path),
        "Move" => Kind::Move(Move { source: arguments.source, destination: arguments.destination }),
        "Remove" => Kind::Remove(arguments.path),
        "CreateWatcher" => arguments.into_watch(true),
        "RemoveWatcher" => Kind::RemoveWatcher(arguments.watcher()?),
        _ => return Err(Error::unsupported(format_args!("the method {method} of envd"))),
    };
    Ok(connect::unary(match guest.ask(request).await? {
        None => json!({}),
        Some(event::Kind::Watcher(number)) => json!({"watcherId": number.to_string()}),
        event => json!({"entry": entry_info(&entry_of(event)?)}),
    }))
}

impl Arguments {
    fn into_watch(self, is_polled: bool) -> Kind {
        Kind::Watch(Watch {
            path: self.path,
            is_recursive: self.recursive,
            includes_entries: self.include_entry,
            is_polled,
        })
    }

    fn watcher(&self) -> Result<u64> {
        self.watcher_id.parse().map_err(|_| Error::new(Code::NotFound, "there is no such watcher"))
    }
}

pub fn entry_of(event: Option<event::Kind>) -> Result<Entry> {
    let Some(event::Kind::Entry(entry)) = event else { return Err(unexpected_event()) };
    Ok(entry)
}

pub fn file_name(entry: &Entry) -> &str {
    Path::new(&entry.path).file_name().and_then(|name| name.to_str()).unwrap_or(&entry.path)
}

fn entry_info(entry: &Entry) -> Value {
    let is_dir = FileType::from_raw_mode(entry.mode).is_dir();
    let modified = SystemTime::UNIX_EPOCH + Duration::from_nanos(entry.modified_unix_nanos);
    let mut info = json!({
        "name": file_name(entry),
        "type": if is_dir { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "path": entry.path,
        "size": entry.size.to_string(),
        "mode": entry.mode & 0o777,
        "permissions": permissions(entry, is_dir),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": humantime::format_rfc3339_nanos(modified).to_string(),
        "metadata": entry.metadata,
    });
    if let Some(target) = &entry.target {
        info["symlinkTarget"] = target.as_str().into();
        info["isSymlink"] = true.into();
    }
    info
}

/// Writes a mode as Go does, since envd is written in Go.
fn permissions(entry: &Entry, is_dir: bool) -> String {
    let kind = match entry.target {
        Some(_) => 'L',
        None if is_dir => 'd',
        None => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(index, letter)| if entry.mode & (0o400 >> index) == 0 { '-' } else { letter });
    [kind].into_iter().chain(bits).collect()
}

fn change(event: event::Kind) -> Result<Value> {
    let event::Kind::Change(change) = event else { return Err(unexpected_event()) };
    let kind = format!("EVENT_TYPE_{}", change.kind().as_str_name());
    let Change { name, entry, .. } = change;
    Ok(json!({"name": name, "type": kind, "entry": entry.as_ref().map(entry_info)}))
}

fn watch_event(event: event::Kind) -> Result<Value> {
    Ok(match event {
        event::Kind::Watcher(_) => json!({"start": {}}),
        event => json!({"filesystem": change(event)?}),
    })
}
