//! containerd's Task service over ttrpc, and the task events that go back to containerd.

mod convert;
mod events;
mod service;

pub use self::events::EventPublisher;
pub use self::service::TaskService;
