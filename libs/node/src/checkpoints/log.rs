//! Lists checkpoints with their ancestry.

use std::collections::BTreeSet;

use serde::Serialize;
use smolder_sparse::UsageCounter;
use smolder_vm_snapshot::{Lineage, Name, Record};

use super::store::Store;
use crate::error::Result;
use crate::names::{self, Named};
use crate::namespace::{KUBERNETES_NAMESPACE, Namespace};
use crate::sandbox::Sandbox;
use crate::warning::Listing;

/// A checkpoint as it is listed. Serialized, it is the released `--json` object.
#[derive(Debug, Serialize)]
pub struct LogEntry {
    /// The checkpoint's name.
    pub name: String,
    /// The name of the nearest ancestor that still exists.
    pub parent: Option<String>,
    /// The index of that ancestor in the listing.
    #[serde(skip)]
    pub parent_index: Option<usize>,
    /// The disk space that the checkpoint adds to the older ones in the listing.
    pub bytes: u64,
    /// When the checkpoint was made.
    pub created_unix_millis: u64,
    /// The ID of the sandbox that the checkpoint was made of.
    pub sandbox: String,
    /// The name of that sandbox.
    pub sandbox_name: Option<String>,
    /// The reference of the container's image.
    pub image: String,
    /// Whether the checkpoint is baked.
    pub baked: bool,
    /// Whether this is the checkpoint that the listed sandbox last made, was rolled back to, or started from.
    pub current: bool,
}

/// Lists checkpoints, oldest first: all in the namespace, or those that share a root with one of `sandbox`'s.
/// That sandbox need not exist any more.
pub async fn log(namespace: &Namespace<'_>, sandbox: Option<&str>) -> Result<Listing<LogEntry>> {
    let is_pod = sandbox.is_some_and(|name| name.contains('/'));
    let store_namespace = if is_pod { KUBERNETES_NAMESPACE } else { namespace.name().as_str() };
    let store = Store::open(namespace.config(), store_namespace)?.checkpoints;
    let with_name = |(name, record): (Name, std::io::Result<Record>)| {
        (name.to_string(), record.map(|record| (name, record)))
    };
    let Listing { items: mut checkpoints, warnings } = Listing::new(store.list()?.into_iter().map(with_name));

    let mut current = None;
    if let Some(name) = sandbox {
        let described = namespace.describe(name).await;
        let roots = lineage_roots(&checkpoints, name, described.as_ref().ok())?;
        checkpoints.retain(|(_, record)| roots.contains(&lineage_root(record)));
        match described {
            Ok(sandbox) => current = sandbox.stats.checkpoint,
            Err(error) if checkpoints.is_empty() => return Err(error),
            Err(_) => {}
        }
    }

    let lineages: Vec<_> = checkpoints.iter().map(|(_, record)| &record.metadata.lineage).collect();
    let mut counter = UsageCounter::default();
    let mut items = Vec::new();
    for ((name, record), parent_index) in checkpoints.iter().zip(Lineage::parents(&lineages)) {
        items.push(LogEntry {
            name: name.to_string(),
            parent: parent_index.map(|index| checkpoints[index].0.to_string()),
            parent_index,
            bytes: store.disk_usage(name, &mut counter)?,
            created_unix_millis: record.origin.unix_millis,
            sandbox: record.id().into(),
            sandbox_name: record.name().map(Into::into),
            image: record.image.reference.clone(),
            baked: record.origin.is_baked,
            current: current == Some(name.to_string()),
        });
    }
    Ok(Listing { items, warnings })
}

/// Returns the roots of the trees that hold a sandbox's checkpoints. If no such sandbox exists, `name` is
/// matched against the sandboxes that the checkpoints were made of.
fn lineage_roots(
    checkpoints: &[(Name, Record)],
    name: &str,
    sandbox: Option<&Sandbox>,
) -> Result<BTreeSet<Option<String>>> {
    let Some(sandbox) = sandbox else {
        let records = names::best_matches(checkpoints.iter().map(|(_, record)| record), name)?;
        return Ok(records.into_iter().map(lineage_root).collect());
    };
    let belongs = |(name, record): &&(Name, Record)| {
        record.id() == sandbox.id() || sandbox.stats.checkpoint == Some(name.to_string())
    };
    Ok(checkpoints.iter().filter(belongs).map(|(_, record)| lineage_root(record)).collect())
}

fn lineage_root(record: &Record) -> Option<String> {
    record.metadata.lineage.root().map(str::to_owned)
}
