//! E2B's route for metrics. The server keeps no history, so the answer has only the present sample.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use serde_json::{Value, json};
use smolder_node::sandbox::{Sandbox, State};
use smolder_node::{Freshness, Key};

use crate::error::Result;
use crate::query::Query;
use crate::sandboxes::not_found;
use crate::tenant::Tenant;
use crate::time::{now_millis, rfc3339};

/// The time over which the use of the CPU is measured.
const CPU_INTERVAL: Duration = Duration::from_millis(250);
/// A range that has ended this recently still gets the sample, since its client has asked for "until now".
const RANGE_SLACK_SECONDS: u64 = 5;

pub async fn get(tenant: Tenant, Path(id): Path<String>, query: Query) -> Result<Json<Vec<Value>>> {
    tenant.sandboxes.find(&id).await?.ok_or_else(|| not_found(&id))?;
    let now = now_millis() / 1000;
    let start = query.parse::<u64>("start")?.unwrap_or(0).saturating_sub(RANGE_SLACK_SECONDS);
    let end = query.parse::<u64>("end")?.unwrap_or(now).saturating_add(RANGE_SLACK_SECONDS);
    let key = Key::new(&tenant.key.grant.namespace, &id).ok_or_else(|| not_found(&id))?;
    let node = &tenant.sandboxes.quota().node;
    let first = node.describe(&key, Freshness::Current).await?.filter(|_| (start..=end).contains(&now));
    let Some(first) = first.filter(|first| matches!(first.state, State::Running | State::Standby)) else {
        return Ok(Json(Vec::new()));
    };
    tokio::time::sleep(CPU_INTERVAL).await;
    Ok(Json(
        node.describe(&key, Freshness::Current).await?.iter().map(|second| sample(&first, second)).collect(),
    ))
}

fn sample(first: &Sandbox, second: &Sandbox) -> Value {
    let stats = &second.stats;
    let cpus = stats.cpus.unwrap_or(1);
    let used = Duration::from_micros(
        stats.cpu_micros.unwrap_or(0).saturating_sub(first.stats.cpu_micros.unwrap_or(0)),
    );
    let available = (second.observed_at - first.observed_at) * cpus;
    let now = now_millis();
    json!({
        "timestamp": rfc3339(now),
        "timestampUnix": now / 1000,
        "cpuCount": cpus,
        "cpuUsedPct": (100.0 * used.div_duration_f64(available)).min(100.0),
        "memUsed": stats.memory_bytes.unwrap_or(0),
        "memTotal": stats.guest_memory_bytes.unwrap_or(0),
        "memCache": stats.file_memory_bytes.unwrap_or(0),
        "diskUsed": stats.upper_bytes.unwrap_or(0),
        "diskTotal": stats.upper_limit_bytes.unwrap_or(0),
    })
}
