//! Converts between the control API's messages and the sandbox's own types.

use std::time::Duration;

use smolder_config::{Attachment, MIB};
use smolder_egress::{Denial, Filter, RuleSet};
use smolder_proto::control::{self, CheckpointResponse, Description, ReadChangesRequest, State, Wakening};
use smolder_sandbox::{
    Changes, ChangesQuery, CheckpointReport, Code, Error, Phase, SandboxStatus, TaskId, Tree, WakeInfo,
};
use tonic::Status;

use crate::metrics;

/// Returns the gRPC status for an error.
pub fn status(error: Error) -> Status {
    let code = match error.code() {
        Code::InvalidArgument => tonic::Code::InvalidArgument,
        Code::Unimplemented => tonic::Code::Unimplemented,
        Code::NotFound => tonic::Code::NotFound,
        Code::AlreadyExists => tonic::Code::AlreadyExists,
        Code::FailedPrecondition => tonic::Code::FailedPrecondition,
        Code::ResourceExhausted => tonic::Code::ResourceExhausted,
        Code::Unknown => tonic::Code::Unknown,
    };
    Status::new(code, error.to_string())
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// Describes a sandbox's network rules, and what they have denied.
pub fn network(filter: &Filter) -> control::NetworkDescription {
    fn texts(items: &[impl ToString]) -> Vec<String> {
        items.iter().map(ToString::to_string).collect()
    }
    let set = |RuleSet { source, rules }: &RuleSet| control::NetworkRuleSet {
        source: source.to_string(),
        allow: texts(&rules.allow),
        deny: texts(&rules.deny),
    };
    let denial = |Denial { time, count, protocol, destination, reason }| {
        let unix_millis = micros(time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default()) / 1000;
        control::NetworkDenial { unix_millis, count, protocol, destination, reason }
    };
    let policy = filter.policy();
    control::NetworkDescription {
        sets: policy.sets.iter().map(set).collect(),
        metadata: texts(&policy.metadata),
        allows_spoofing: policy.allows_spoofing,
        resolvers: texts(filter.resolvers()),
        denials: filter.log().entries().cloned().map(denial).collect(),
    }
}

/// Describes a sandbox whose task has the PID `pid`.
pub fn description(task: &TaskId, pid: u32, sandbox: &SandboxStatus) -> Description {
    let state = match sandbox.phase {
        Phase::Created | Phase::Pending => State::Created,
        Phase::Running | Phase::Pausing => State::Running,
        Phase::Standby => State::Standby,
        Phase::Paused => State::Paused,
        Phase::Stopped | Phase::Absent => State::Stopped,
    };
    let mut description = Description {
        namespace: task.namespace.clone(),
        id: task.id.clone(),
        name: sandbox.name.clone(),
        state: state.into(),
        pid,
        host_memory_bytes: sandbox.host_memory_bytes(),
        snapshot_bytes: sandbox.snapshot_bytes(),
        standby_after_millis: sandbox.standby_after.and_then(|after| after.as_millis().try_into().ok()),
        awake_reason: sandbox.awake_reason().unwrap_or_default().into(),
        deadline_unix_millis: sandbox.deadline_unix_millis,
        upper_sync_millis: sandbox.upper_sync.and_then(|interval| interval.as_millis().try_into().ok()),
        files_as_of_unix_millis: sandbox.files_as_of_unix_millis,
        spill_bytes: sandbox.spill_bytes(),
        sleeps: sandbox.suspends,
        wakes: sandbox.wakes,
        network_denials: sandbox.egress.as_ref().map(|egress| egress.lock().log().total()),
        last_wake: sandbox.last_wake.as_ref().map(wakening),
        failure: sandbox.failure.clone(),
        checkpoint: sandbox.checkpoint.clone(),
        swap_bytes: sandbox.swap_bytes,
        peak_scratch_bytes: sandbox.peak_scratch_bytes,
        peak_process_bytes: sandbox.peak_process_bytes,
        gates: sandbox.gates.clone(),
        volumes: sandbox.volumes.iter().map(attachment).collect(),
        drives: sandbox.drives.iter().map(attachment).collect(),
        staged: sandbox.staged.iter().map(|path| path.to_string_lossy().into()).collect(),
        ..Description::default()
    };
    if let Some(size) = sandbox.vm_size {
        description.cpus = size.cpus.into();
        description.guest_memory_bytes = u64::from(size.memory_mib) * MIB;
        description.guest_memory_min_bytes = size.memory_range.map(|range| u64::from(range.min_mib()) * MIB);
        description.guest_memory_max_bytes = size.memory_range.map(|range| u64::from(range.max_mib()) * MIB);
        description.upper_limit_bytes = size.upper.size.0;
        description.upper_limit_inodes = size.upper.inodes;
        description.upper_is_on_disk = size.upper.is_on_disk;
        description.upper_memory_bytes = size.upper.memory.map(|memory| memory.0);
    }
    for container in sandbox.containers.values() {
        let metrics = metrics::parse(&container.cgroup_files);
        for (sum, part) in [
            (&mut description.memory_bytes, metrics.memory.usage),
            (&mut description.file_memory_bytes, metrics.memory.file),
            (&mut description.cpu_micros, metrics.cpu.usage_usec),
            (&mut description.upper_bytes, container.upper_bytes),
            (&mut description.upper_inodes, container.upper_inodes),
        ] {
            *sum = sum.saturating_add(part);
        }
    }
    description
}

fn wakening(wake: &WakeInfo) -> Wakening {
    let phase =
        |&(name, duration): &(&str, Duration)| control::Phase { name: name.into(), micros: micros(duration) };
    Wakening {
        cause: wake.reason.name().into(),
        at_unix_millis: wake.unix_millis,
        phases: wake.steps.iter().map(phase).collect(),
    }
}

fn attachment(attachment: &Attachment) -> control::Attachment {
    control::Attachment {
        name: attachment.name.to_string(),
        path: attachment.path.to_string_lossy().into(),
        readonly: attachment.readonly,
    }
}

pub fn checkpoint_response(report: CheckpointReport) -> CheckpointResponse {
    let CheckpointReport { name, stopped_for, removed, removed_count, warnings } = report;
    CheckpointResponse { name, stop_micros: micros(stopped_for), removed, removed_count, warnings }
}

pub fn changes_query(request: ReadChangesRequest) -> ChangesQuery {
    ChangesQuery {
        checkpoint: Some(request.checkpoint).filter(|name| !name.is_empty()),
        selection: request.selection.unwrap_or_default(),
        only_staged: request.only_staged,
        freeze: request.still,
    }
}

pub fn changes_message(changes: Changes) -> control::Changes {
    match changes {
        Changes::Tree(Tree { path, base, baseline, mount_points, bytes }) => control::Changes {
            tree: Some(control::Tree { path, base, survey: baseline, mount_points, bytes }),
            pieces: Vec::new(),
        },
        Changes::Pieces(pieces) => control::Changes { tree: None, pieces },
    }
}

/// Converts one message of a client's stream of changes. For a tree, only the path and the size are kept.
pub fn changes(message: control::Changes) -> Changes {
    match message.tree {
        Some(control::Tree { path, bytes, .. }) => Changes::Tree(Tree { path, bytes, ..Tree::default() }),
        None => Changes::Pieces(message.pieces),
    }
}
