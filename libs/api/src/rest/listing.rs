//! E2B's routes that list and describe sandboxes. None of them wakes a sandbox.

use std::collections::BTreeSet;

use axum::Json;
use axum::extract::Path;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use smolder_node::{Freshness, sandbox};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::views;
use crate::error::{Error, Result};
use crate::query::Query;
use crate::record::Record;
use crate::sandboxes::not_found;
use crate::tenant::Tenant;

const MAX_PAGE_ITEMS: usize = 100;

/// One item of a listing.
pub struct Item {
    pub unix_millis: u64,
    /// Sets the order among the items of one time.
    pub name: String,
    pub view: Value,
}

pub async fn info(tenant: Tenant, Path(id): Path<String>) -> Result<Json<Value>> {
    let record = tenant.sandboxes.find(&id).await?.ok_or_else(|| not_found(&id))?;
    let status = tenant.sandboxes.containerd().task_status(&id).await?;
    let is_paused = record.is_paused() || status == Some(smolder_containerd::TaskStatus::Paused);
    Ok(Json(views::detail(&tenant, &record, is_paused)))
}

pub async fn list(tenant: Tenant, query: Query) -> Result<Response> {
    tenant.detach(async move |tenant| page(select(&tenant, &query).await?, &query)).await
}

/// The first version of the route has only running sandboxes, and no pages.
pub async fn list_running(tenant: Tenant, query: Query) -> Result<Json<Vec<Value>>> {
    let items = tenant.detach(async move |tenant| select(&tenant, &query).await).await?;
    Ok(Json(items.into_iter().map(|item| item.view).filter(|view| view["state"] == "running").collect()))
}

/// Returns the page that the query asks for. The newest item comes first, unless `order` is `asc`.
pub fn page(items: Vec<Item>, query: &Query) -> Result<Response> {
    let is_ascending = query.get("order") == Some("asc");
    let mut items: Vec<_> = items
        .into_iter()
        .map(|item| (format!("{:020}-{}", item.unix_millis, item.name), item.view))
        .collect();
    items.sort_by(|(a, _), (b, _)| if is_ascending { a.cmp(b) } else { b.cmp(a) });
    if let Some(last) = query.get("nextToken") {
        items.retain(|(token, _)| if is_ascending { **token > *last } else { **token < *last });
    }
    let limit = query.parse("limit")?.unwrap_or(MAX_PAGE_ITEMS).clamp(1, MAX_PAGE_ITEMS);
    let mut headers = HeaderMap::new();
    if items.len() > limit {
        items.truncate(limit);
        headers.insert("x-next-token", items[limit - 1].0.parse().map_err(Error::invalid)?);
    }
    Ok((headers, Json(items.into_iter().map(|(_, view)| view).collect::<Vec<_>>())).into_response())
}

async fn select(tenant: &Tenant, query: &Query) -> Result<Vec<Item>> {
    let is_wanted = filter(query)?;
    let states: Vec<_> = query.all("state").flat_map(|states| states.split(',')).collect();
    let namespace = tenant.sandboxes.namespace()?;
    let described = namespace.node().list(Some(namespace.name()), Freshness::LastKnown).await?;
    let paused = described.iter().filter(|described| described.state == sandbox::State::Paused);
    let paused: BTreeSet<_> = paused.map(|described| described.key.id.as_str()).collect();
    let item = |record: Record| Item {
        view: views::summary(&record, record.is_paused() || paused.contains(&*record.id)),
        unix_millis: record.started_unix_millis,
        name: record.id,
    };
    let items = tenant.sandboxes.records().await?.into_iter().filter(is_wanted).map(item);
    Ok(items
        .filter(|item| states.is_empty() || states.iter().any(|state| item.view["state"] == *state))
        .collect())
}

fn filter(query: &Query) -> Result<impl Fn(&Record) -> bool> {
    // E2B's SDKs encode each key and value once more than a query string needs.
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata = form_urlencoded::parse(query.get("metadata").unwrap_or_default().as_bytes());
    let metadata: Vec<_> = metadata.map(|(key, value)| (decode(&key), decode(&value))).collect();
    let started_after =
        query.get("startedAfter").map(|text| OffsetDateTime::parse(text, &Rfc3339)).transpose();
    let started_after =
        started_after.map_err(|error| Error::invalid(format_args!("startedAfter is not a time: {error}")))?;
    Ok(move |record: &Record| {
        record.is_live()
            && metadata.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
            && query.get("template").is_none_or(|template| template == record.template)
            && started_after.is_none_or(|time| {
                time.unix_timestamp_nanos() / 1_000_000 <= record.started_unix_millis.into()
            })
    })
}
