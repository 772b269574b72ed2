//! Converts between containerd's ttrpc types and the sandbox's own.

use std::time::SystemTime;

use containerd_shim::protos::api::{self, CreateTaskRequest};
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::protobuf::{MessageField, MessageFull};
use containerd_shim::protos::ttrpc;
use smolder_sandbox::{Code, CreateRequest, Error, Exit, Mount, ProcessId, ProcessState, Stdio};

/// Returns the ttrpc status for an error. containerd's own errors end in the name of their class and scripts match on
/// that, so the same names are added here.
pub fn status(error: Error) -> ttrpc::Error {
    let (code, class) = match error.code() {
        Code::InvalidArgument => (ttrpc::Code::INVALID_ARGUMENT, ""),
        Code::Unimplemented => (ttrpc::Code::UNIMPLEMENTED, ": not implemented"),
        Code::NotFound => (ttrpc::Code::NOT_FOUND, ": not found"),
        Code::AlreadyExists => (ttrpc::Code::ALREADY_EXISTS, ""),
        Code::FailedPrecondition => (ttrpc::Code::FAILED_PRECONDITION, ": failed precondition"),
        Code::ResourceExhausted => (ttrpc::Code::RESOURCE_EXHAUSTED, ""),
        Code::Unknown => (ttrpc::Code::UNKNOWN, ""),
    };
    ttrpc::error::get_rpc_status(code, format!("{error}{class}"))
}

/// Packs a message as containerd does, with its bare name as the type URL.
pub fn any<M: MessageFull>(message: &M) -> Any {
    let value = message.write_to_bytes().expect("proto3 has no required fields");
    Any { type_url: M::descriptor().full_name().into(), value, ..Any::default() }
}

/// Unpacks a part of the OCI spec, which containerd sends as JSON.
pub fn from_json<T: serde::de::DeserializeOwned>(any: &Any, name: &str) -> ttrpc::Result<Box<T>> {
    serde_json::from_slice(&any.value).map_err(|error| status(Error::Invalid(format!("bad {name}: {error}"))))
}

/// containerd names a task's init process by an empty exec ID.
pub fn process_id(exec_id: String) -> ProcessId {
    if exec_id.is_empty() { ProcessId::Init } else { ProcessId::Exec(exec_id) }
}

/// Returns a process's exit status and exit time, which are zero and unset while it has not exited.
pub fn exit_fields<T: From<SystemTime>>(state: ProcessState) -> (u32, MessageField<T>) {
    match state {
        ProcessState::Stopped(Exit { status, at }) => (status, MessageField::some(at.into())),
        ProcessState::Created | ProcessState::Running => (0, MessageField::none()),
    }
}

pub fn create_request(request: CreateTaskRequest) -> CreateRequest {
    let CreateTaskRequest { id, bundle, rootfs, stdin, stdout, stderr, terminal, checkpoint, .. } = request;
    let mount =
        |api::Mount { type_, source, target, options, .. }| Mount { kind: type_, source, target, options };
    CreateRequest {
        id,
        bundle,
        rootfs: rootfs.into_iter().map(mount).collect(),
        stdio: Stdio { stdin, stdout, stderr, terminal },
        checkpoint: (!checkpoint.is_empty()).then(|| checkpoint.into()),
    }
}

pub fn mount_message(Mount { kind, source, target, options }: Mount) -> api::Mount {
    api::Mount { type_: kind, source, target, options, ..api::Mount::new() }
}
