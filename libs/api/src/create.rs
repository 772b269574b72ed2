//! Creates sandboxes: finds what a template's name stands for, applies the key's limits, and starts the container.

use smolder_config::{MIB, Settings, Size, VmSize};
use smolder_node::images::{self, Image};
use smolder_node::{Code, checkpoints};

use crate::error::{Error, Result};
use crate::record::{Record, SandboxSize, State};
use crate::spec::{self, Origin, PROFILE};
use crate::tenant::Tenant;
use crate::time::{millis_after, now_millis};
use crate::tokens;

/// Each size of guest needs a template of its own, so a client's size is rounded up to a multiple of this.
const MEMORY_STEP_MIB: u32 = 128;

/// The size that a client has asked for.
#[derive(Clone, Copy, Default)]
pub struct WantedSize {
    pub cpus: Option<u8>,
    pub memory_mib: Option<u32>,
}

impl WantedSize {
    /// Refuses to change the size of a guest that exists.
    pub fn check_equals(self, size: SandboxSize) -> Result<()> {
        if self.cpus.is_some_and(|cpus| cpus != size.cpus)
            || self.rounded_mib().is_some_and(|mib| mib != size.memory_mib)
        {
            return Err(Error::unsupported("changing the size of a sandbox or of a snapshot"));
        }
        Ok(())
    }

    fn rounded_mib(self) -> Option<u32> {
        self.memory_mib.map(|mib| mib.checked_next_multiple_of(MEMORY_STEP_MIB).unwrap_or(mib))
    }
}

/// Finds what `template` stands for, and sizes a sandbox for it. An alias comes before a checkpoint, and a checkpoint
/// before an image.
pub async fn resolve(tenant: &Tenant, template: &str, wanted: WantedSize) -> Result<(Origin, SandboxSize)> {
    let aliased = tenant.sandboxes.server().config().serve.templates.get(template);
    let name = aliased.map_or(template, String::as_str);
    if let Some((origin, size)) = resolve_checkpoint(tenant, name).await? {
        wanted.check_equals(size)?;
        return Ok((origin, size));
    }
    let size = size_for_image(tenant, wanted)?;
    // An alias without these characters may be meant for a checkpoint, and must not fetch a stranger's image of that name.
    let may_always_pull = aliased.is_some() && name.contains(['/', ':', '@']);
    let image = find_image(tenant, name, may_always_pull).await?.ok_or_else(|| no_such_template(template))?;
    Ok((Origin { image, checkpoint: None }, size))
}

/// Returns `None` if the tenant has no such checkpoint.
pub async fn resolve_checkpoint(tenant: &Tenant, name: &str) -> Result<Option<(Origin, SandboxSize)>> {
    let Some(required) = checkpoints::requirements(&tenant.sandboxes.namespace()?, name)? else {
        return Ok(None);
    };
    let VmSize { cpus, memory_mib, upper, .. } = required.size;
    let size = check_size(tenant, SandboxSize { cpus, memory_mib, disk_bytes: upper.size.0 })?;
    let image = images::of_checkpoint(tenant.sandboxes.containerd(), &required.image).await?;
    Ok(Some((Origin { image, checkpoint: Some(name.into()) }, size)))
}

/// Creates and starts a sandbox with the settings in `record`, and returns the record as it is stored. A failure leaves
/// nothing behind. If a sandbox with the record's ID exists, as after a repeated request, that one is returned.
pub async fn create(tenant: &Tenant, origin: &Origin, mut record: Record) -> Result<Record> {
    let sandboxes = &tenant.sandboxes;
    let server = sandboxes.server();
    let namespace = &tenant.key.grant.namespace;
    record.secret = tokens::random_hex::<16>();
    record.state = State::Creating;
    record.started_unix_millis = now_millis();
    record.end_unix_millis = millis_after(record.started_unix_millis, record.timeout_seconds);
    let container = spec::container(server.config(), namespace, &record, origin)?;

    let (lock, existing) = sandboxes.lock_new(&record.id).await?;
    if let Some(existing) = existing {
        return Ok(existing);
    }
    reserve(tenant, &record).await?;
    // The container is created first, because its record lets the next server clean up after a crash.
    if let Err(error) = sandboxes.containerd().create_container(container.clone()).await {
        server.index.remove(&record.id);
        return Err(error.into());
    }
    let mut sandbox = sandboxes.adopt(container, record, lock);
    let start = async {
        let snapshotter = sandboxes.containerd().with_snapshotter(&origin.image.snapshotter);
        snapshotter.prepare_snapshot(&sandbox.id, &origin.image.chain).await?;
        // The time that the start has taken does not count against the sandbox's lifetime.
        sandbox.resume(sandbox.timeout_seconds).await
    };
    if let Err(error) = start.await {
        if let Err(error) = sandbox.kill("failure").await {
            tracing::error!(%error, "cannot remove a sandbox that has failed to start");
        }
        return Err(error);
    }
    let millis = now_millis().saturating_sub(sandbox.started_unix_millis);
    tracing::info!(
        namespace,
        id = sandbox.id,
        key = tenant.key.grant.name,
        template = sandbox.template,
        millis,
        "created"
    );
    Ok(sandbox.clone())
}

/// Counts the sandbox against the key's limit.
async fn reserve(tenant: &Tenant, record: &Record) -> Result<()> {
    let index = &tenant.sandboxes.server().index;
    let grant = &tenant.key.grant;
    if index.set_within(&grant.namespace, record, grant.max_sandboxes) {
        return Ok(());
    }
    // The operator may have removed some sandboxes with other tools.
    let stored = tenant.sandboxes.records().await?;
    for id in index.ids_in(&grant.namespace) {
        if stored.iter().all(|record| record.id != id) {
            tenant.sandboxes.lock_any(&id).await?;
        }
    }
    if index.set_within(&grant.namespace, record, grant.max_sandboxes) {
        return Ok(());
    }
    let message =
        format!("this key's limit of {} sandboxes has been reached; kill one first", grant.max_sandboxes);
    Err(Error::new(Code::ResourceExhausted, message))
}

/// Unless the client asks for a size, a sandbox has the host's default size, or the key's limit if that is less.
fn size_for_image(tenant: &Tenant, wanted: WantedSize) -> Result<SandboxSize> {
    let config = tenant.sandboxes.server().config();
    let grant = &tenant.key.grant;
    let default = Settings::from_annotations(config, [PROFILE])
        .and_then(|settings| config.vm_size(&settings, None, None));
    let default = default.map_err(|error| Error::new(Code::Internal, error))?;
    let max_mib = (grant.max_memory_bytes / MIB).try_into().unwrap_or(u32::MAX);
    let rounded_mib =
        wanted.rounded_mib().map(|mib| mib.min(max_mib).max(wanted.memory_mib.unwrap_or_default()));
    let size = SandboxSize {
        cpus: wanted.cpus.unwrap_or(default.cpus.min(grant.max_cpus)),
        memory_mib: rounded_mib.unwrap_or(default.memory_mib.min(max_mib)),
        disk_bytes: default.upper.size.0.min(grant.max_disk_bytes),
    };
    check_size(tenant, size)
}

fn check_size(tenant: &Tenant, size: SandboxSize) -> Result<SandboxSize> {
    let grant = &tenant.key.grant;
    let limit = if size.cpus == 0 || size.memory_mib == 0 {
        return Err(Error::invalid("cpuCount and memoryMB must be at least 1"));
    } else if size.cpus > grant.max_cpus {
        format!("{} vCPUs", grant.max_cpus)
    } else if u64::from(size.memory_mib) * MIB > grant.max_memory_bytes {
        format!("{} of memory", Size(grant.max_memory_bytes))
    } else if size.disk_bytes > grant.max_disk_bytes {
        format!("{} of disk", Size(grant.max_disk_bytes))
    } else {
        return Ok(size);
    };
    Err(Error::invalid(format_args!("this key's sandboxes can have at most {limit}")))
}

/// Finds an image in the namespace. A missing one is pulled if `may_always_pull` is true or `serve.pull` allows it.
async fn find_image(tenant: &Tenant, name: &str, may_always_pull: bool) -> Result<Option<Image>> {
    let containerd = tenant.sandboxes.containerd();
    let Some(reference) = images::normalize(name) else { return Ok(None) };
    for candidate in [&*reference, name] {
        if let Some(image) = images::find(containerd, candidate).await? {
            return Ok(Some(image));
        }
    }
    let allowed = &tenant.sandboxes.server().config().serve.pull;
    if !may_always_pull && !allowed.iter().any(|prefix| is_beneath(&reference, prefix)) {
        return Ok(None);
    }
    tracing::info!(namespace = tenant.key.grant.namespace, reference, "pulling");
    match containerd.images().pull(&reference).await {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        Err(error) => Err(Error::invalid(format_args!("cannot pull {reference}: {error}"))),
        Ok(()) => Ok(images::find(containerd, &reference).await?),
    }
}

/// Returns whether a complete reference is in the registry, the directory or the repository `prefix`.
fn is_beneath(reference: &str, prefix: &str) -> bool {
    let prefix = prefix.trim().trim_end_matches('/').to_lowercase();
    // After a registry's name, a colon would begin a port, and so name another registry.
    let separators: &[char] = if prefix.contains('/') { &['/', ':', '@'] } else { &['/'] };
    reference.strip_prefix(&prefix).is_some_and(|rest| rest.starts_with(separators))
}

fn no_such_template(name: &str) -> Error {
    if name.starts_with("code-interpreter") {
        return Error::unsupported("E2B's code interpreter; run code with commands instead");
    }
    let advice = "name an image or a snapshot that this key's namespace has, or have the operator add it to serve.templates or serve.pull";
    Error::new(Code::NotFound, format_args!("the template {name:?} was not found; {advice}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_allows_only_whole_parts_of_a_reference() {
        for prefix in ["example.org", "Example.org/", "example.org/team", "example.org/team/tool"] {
            assert!(is_beneath("example.org/team/tool:1", prefix), "{prefix}");
        }
        for reference in ["example.org.test/team/tool:1", "example.org:81/team/tool:1"] {
            assert!(!is_beneath(reference, "example.org"), "{reference}");
        }
        assert!(
            !is_beneath("example.org/teams/tool:1", "example.org/team")
                && !is_beneath("example.org/tool:1", "")
        );
    }
}
