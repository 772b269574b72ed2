//! A sandbox for the tests of the commands' output.

use smolder_node::Key;
use smolder_node::sandbox::Sandbox;
use smolder_proto::control::{Description, Phase, State, Wakening};

/// Returns a sandbox in standby that has woken twice.
pub fn sandbox(id: &str, name: &str) -> Sandbox {
    let phases = [("load", 1500), ("agent", 500)].map(|(name, micros)| Phase { name: name.into(), micros });
    let description = Description {
        name: name.into(),
        state: State::Standby.into(),
        memory_bytes: 3 << 20,
        cpu_micros: 2_500_000,
        upper_limit_bytes: 1 << 30,
        wakes: 2,
        last_wake: Some(Wakening { cause: "packet".into(), at_unix_millis: 7, phases: phases.into() }),
        ..Description::default()
    };
    Sandbox::from_description(Key::new("default", id).unwrap(), description)
}
