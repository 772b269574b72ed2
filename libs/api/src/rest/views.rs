//! The JSON objects in which E2B describes a sandbox.

use serde_json::{Value, json};
use smolder_config::MIB;

use crate::record::Record;
use crate::tenant::Tenant;
use crate::time::rfc3339;
use crate::tokens::{Scope, token};

/// The version of envd whose features Smolder has. E2B's SDKs refuse the features of later versions.
const ENVD_VERSION: &str = "0.6.4";

/// Describes a sandbox for a listing.
pub fn summary(record: &Record, is_paused: bool) -> Value {
    let expiry = record.due_unix_millis().filter(|_| record.is_paused() || record.auto_pause.is_none());
    json!({
        "sandboxID": record.id,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "smolder",
        "envdVersion": ENVD_VERSION,
        "state": if is_paused { "paused" } else { "running" },
        "startedAt": rfc3339(record.started_unix_millis),
        "endAt": rfc3339(record.end_unix_millis),
        "expiresAt": expiry.map(rfc3339),
        "pausedRetentionSeconds": record.retention_seconds,
        "cpuCount": record.size.cpus,
        "memoryMB": record.size.memory_mib,
        "diskSizeMB": record.size.disk_bytes / MIB,
        "metadata": record.metadata,
    })
}

/// Describes a sandbox fully, with the tokens that reach it.
pub fn detail(tenant: &Tenant, record: &Record, is_paused: bool) -> Value {
    let mut view = summary(record, is_paused);
    view["domain"] = tenant.domain(record).into();
    view["envdAccessToken"] = token(Scope::Access, &tenant.key, record).into();
    view["trafficAccessToken"] = token(Scope::Traffic, &tenant.key, record).into();
    view["allowInternetAccess"] = record.network.allow_internet_access.into();
    view["network"] = json!(record.network);
    let on_timeout = if record.auto_pause.is_some() { "pause" } else { "kill" };
    view["lifecycle"] = json!({"autoResume": record.auto_resume, "onTimeout": on_timeout});
    view
}
