//! Turns the files of a container's cgroup in the guest into containerd's cgroup v2 metrics.

use std::collections::BTreeMap;

use containerd_shim::protos::cgroups_v2::metrics::{IOEntry, IOStat, MemoryStat, Metrics, PidsStat};
use containerd_shim::protos::protobuf::{MessageField, MessageFull};

/// Fills a message from `pairs` of names and numbers. The message's fields have the names of the kernel's counters,
/// and a pair that matches no field is ignored.
fn counters<'a, M: MessageFull>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> M {
    use containerd_shim::protos::protobuf::reflect::RuntimeFieldType::Singular;
    use containerd_shim::protos::protobuf::reflect::RuntimeType::U64;
    let mut message = M::new();
    let descriptor = M::descriptor();
    for (name, value) in pairs {
        if let (Some(field), Ok(value)) = (descriptor.field_by_name(name), value.parse::<u64>())
            && matches!(field.runtime_field_type(), Singular(U64))
        {
            field.set_singular_field(&mut message, value.into());
        }
    }
    message
}

/// Parses cgroup files, by name. The guest wrote them, so whatever is malformed counts as zero.
pub fn parse(files: &BTreeMap<String, String>) -> Metrics {
    let text = |name| files.get(name).map_or("", |text| text.trim());
    let lines = |name| text(name).lines().filter_map(|line| line.split_once(' '));
    let number = |name| if text(name) == "max" { u64::MAX } else { text(name).parse().unwrap_or(0) };
    let device = |(device, rest): (&str, &str)| {
        let (major, minor) = device.split_once(':')?;
        let pairs = rest.split(' ').filter_map(|pair| pair.split_once('='));
        Some(counters::<IOEntry>(pairs.chain([("major", major), ("minor", minor)])))
    };
    Metrics {
        cpu: MessageField::some(counters(lines("cpu.stat"))),
        io: MessageField::some(IOStat {
            usage: lines("io.stat").filter_map(device).take(64).collect(),
            ..IOStat::new()
        }),
        memory: MessageField::some(MemoryStat {
            usage: number("memory.current"),
            usage_limit: number("memory.max"),
            max_usage: number("memory.peak"),
            ..counters(lines("memory.stat"))
        }),
        memory_events: MessageField::some(counters(lines("memory.events"))),
        pids: MessageField::some(PidsStat {
            current: number("pids.current"),
            limit: number("pids.max"),
            ..PidsStat::new()
        }),
        ..Metrics::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_land_in_their_fields_and_malformed_lines_are_ignored() {
        let files = [
            ("cpu.stat", "usage_usec 12\npsi 3\nnew_counter 4\nuser_usec -1\n"),
            ("io.stat", "254:0 rbytes=4096 wios=2\n"),
            ("memory.stat", "anon 7\n"),
            ("memory.max", "max\n"),
            ("pids.current", "3\n"),
        ];
        let metrics = parse(&files.map(|(name, text)| (name.into(), text.into())).into());
        assert_eq!((metrics.cpu.usage_usec, metrics.cpu.user_usec), (12, 0));
        assert_eq!((metrics.io.usage[0].major, metrics.io.usage[0].rbytes), (254, 4096));
        assert_eq!((metrics.memory.anon, metrics.memory.usage_limit, metrics.pids.current), (7, u64::MAX, 3));
    }
}
