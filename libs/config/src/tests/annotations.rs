//! Tests of what annotations and profiles choose for a single container.

use crate::{Config, GIB, MIB, SettingError, Settings, Size, Upper, VmSize};

/// Sizes the guest of a container that has these annotations and this memory limit.
fn vm_size(annotations: &[(&str, &str)], memory_limit: Option<u64>) -> Result<VmSize, SettingError> {
    let config =
        Config::parse("[defaults]\ncpus = 2\n[profiles.small]\nmemory = \"256m\"\ncpus = 3").unwrap();
    config.vm_size(&Settings::from_annotations(&config, annotations.iter().copied())?, None, memory_limit)
}

#[test]
fn the_default_upper_spills_beyond_half_of_the_guest_or_of_its_limit() {
    let upper = Upper { size: Size(16 * GIB), inodes: 524_288, is_on_disk: false, memory: Some(Size(GIB)) };
    assert_eq!(
        vm_size(&[("other.tool", "x")], None),
        Ok(VmSize { cpus: 2, memory_mib: 2048, memory_range: None, upper })
    );
    assert_eq!(vm_size(&[], Some(64 * MIB)).unwrap().upper.memory, Some(Size(32 * MIB)));
}

#[test]
fn a_low_limit_for_uppers_on_disk_leaves_a_tmpfs_half_of_the_guests_memory() {
    let config = Config::parse("[limits]\ndisk_upper_size = \"512MiB\"").unwrap();
    assert_eq!(config.vm_size(&Settings::default(), None, None).unwrap().upper.size, Size(GIB));
}

#[test]
fn the_annotations_in_the_changelog_give_the_upper_of_release_0_1_0() {
    let annotations = [("smolder.upper.size", "50%"), ("smolder.upper.memory", "100%")];
    let upper = Upper { size: Size(GIB), inodes: 262_144, is_on_disk: false, memory: None };
    assert_eq!(vm_size(&annotations, None).unwrap().upper, upper);
    assert_eq!(vm_size(&annotations, Some(64 * MIB)).unwrap().upper.memory, None);
}

#[test]
fn an_annotation_overrides_its_profile_which_overrides_the_containers_limits() {
    let vm_size = vm_size(&[("smolder.profile", "small"), ("Smolder.CPUs", " 4")], Some(GIB)).unwrap();
    assert_eq!((vm_size.cpus, vm_size.memory_mib), (4, 256));
}

#[test]
fn a_guest_always_has_room_for_the_limit_it_was_sized_for() {
    for limit in (1..30 * GIB).step_by(7_777_777) {
        let vm_size = vm_size(&[], Some(limit)).unwrap();
        assert!(vm_size.container_memory().0 >= limit, "{limit}: {vm_size:?}");
    }
    assert_eq!(vm_size(&[], Some(64 * MIB)).unwrap().memory_mib, 256);
    assert!(vm_size(&[], Some(u64::MAX)).is_err());
}

#[test]
fn the_agent_profile_sleeps_after_15_s_unless_told_otherwise() {
    let after = |file: &str, annotations: &[(&str, &str)]| {
        let config = Config::parse(file).unwrap();
        let settings = Settings::from_annotations(&config, annotations.iter().copied()).unwrap();
        config.schedule(&settings).map(|schedule| schedule.standby_after.map(|after| after.as_secs()))
    };
    let agent = ("smolder.profile", "agent");
    assert_eq!(after("", &[]), Ok(None));
    assert_eq!(after("[profiles.agent]\ncpus = 2", &[agent]), Ok(Some(15)));
    assert_eq!(after("[profiles.agent]\nstandby.after = \"1M\"", &[agent]), Ok(Some(60)));
    assert_eq!(after("", &[agent, ("smolder.standby.after", " Never")]), Ok(None));
    let error = after("", &[("smolder.standby.after", "0s")]).unwrap_err().to_string();
    assert_eq!(error, "smolder.standby.after is 0s, and must be from 100ms to 10years");
}

#[test]
fn no_annotation_lets_a_checkpoint_past_the_limits() {
    let config = Config::default();
    let fits = vm_size(&[], None).unwrap();
    for (key, vm_size) in [
        ("smolder.cpus", VmSize { cpus: 33, ..fits }),
        ("smolder.memory", VmSize { memory_mib: 33 << 10, ..fits }),
        ("smolder.upper.inodes", VmSize { upper: Upper { inodes: 3 << 20, ..fits.upper }, ..fits }),
    ] {
        let settings = Settings::from_annotations(&config, [(key, "18446744073709551615")]).unwrap();
        assert_eq!(settings.check_vm_size(&config, &fits), Ok(()), "{key}");
        assert!(settings.check_vm_size(&config, &vm_size).is_err(), "{key}");
    }
}

#[test]
fn a_bad_annotation_is_named() {
    for (key, value, message) in [
        ("smolder.memroy", "1g", "unknown annotation \"smolder.memroy\""),
        ("smolder.memory", "1m", "smolder.memory is 1 MiB, and must be from 128 MiB to 32 GiB"),
        ("smolder.cpus", "0", "smolder.cpus is 0, and must be from 1 to 32"),
        ("smolder.cpus", "1.5", "smolder.cpus: \"1.5\" is not a whole number"),
        ("smolder.upper.size", "65g", "smolder.upper.size is 65 GiB, and must be from 1 MiB to 64 GiB"),
        ("smolder.upper.memory", "1k", "smolder.upper.memory is 1 KiB, and must be from 1 MiB"),
        ("smolder.upper.sync", "soon", "smolder.upper.sync: \"soon\" is not a duration"),
        ("smolder.upper.size", "1m,mode=777", "smolder.upper.size: \"1m,mode=777\" is not a size"),
        ("smolder.upper.inodes", "0", "smolder.upper.inodes is 0"),
        ("smolder.upper", "tape", "smolder.upper: \"tape\" is not \"tmpfs\" or \"disk\""),
        ("smolder.volume.../x", "/a", "smolder.volume.../x: \"../x\" is not a name"),
        ("smolder.drive.a", "a", "smolder.drive.a: \"a\" is not an absolute path"),
        ("smolder.drive.a", "/a/../b", "smolder.drive.a: \"/a/../b\" is not an absolute path"),
        ("smolder.drive.a", "//:RO", "smolder.drive.a: it cannot take the place of the root"),
        ("smolder.volume.a", "/a:noexec", "smolder.volume.a: \"/a:noexec\" is not /path"),
        ("smolder.staged", " ", "smolder.staged: it takes from 1 to 16 paths"),
        ("smolder.swap", "lots", "smolder.swap: \"lots\" is not a size"),
        ("smolder.ttl", "60", "smolder.ttl: \"60\" is not a duration"),
        ("smolder.standby.cpu", "101%", "smolder.standby.cpu: \"101%\" is not a whole percentage"),
        ("smolder.profile", "huge", "smolder.profile: the configuration has no profile \"huge\""),
    ] {
        let error = vm_size(&[(key, value)], None).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
    assert!(vm_size(&[("smolder.cpus", "1"), ("SMOLDER.cpus", "2")], None).is_err());
}

#[test]
fn an_annotation_can_lower_the_operators_network_rate_and_cannot_raise_it() {
    let config =
        Config::parse("[defaults]\nnetwork.rate = \"8m\"\n[profiles.slow]\nnetwork.rate = \"4 MiB\"")
            .unwrap();
    let rate = |annotations: &[(&str, &str)]| {
        config.network_rate(&Settings::from_annotations(&config, annotations.iter().copied()).unwrap())
    };
    assert_eq!(rate(&[("smolder.network.rate", "1g")]), Ok(Some(8 * MIB)));
    assert_eq!(rate(&[("smolder.network.rate", "1g"), ("smolder.profile", "slow")]), Ok(Some(4 * MIB)));
    assert_eq!(rate(&[("smolder.network.rate", "1M"), ("smolder.profile", "slow")]), Ok(Some(MIB)));
    assert!(rate(&[("smolder.network.rate", "0")]).unwrap_err().to_string().contains("must be from 1 KiB"));
}

#[test]
fn a_guest_can_grow_up_to_its_largest_size_within_the_operators_limit() {
    let sizes = |memory, max| {
        let vm_size = vm_size(&[("smolder.memory", memory), ("smolder.memory.max", max)], None);
        vm_size.map(|size| (size.memory_mib, size.max_memory_mib())).map_err(|error| error.to_string())
    };
    assert_eq!(sizes("512m", "2g"), Ok((512, 2048)));
    assert_eq!(sizes("512m", "700m"), Ok((512, 640)));
    assert_eq!(sizes("512m", "512m"), Ok((512, 512)));
    for (memory, max) in [("1g", "512m"), ("1g", "33g"), ("256m", "1g")] {
        assert!(sizes(memory, max).unwrap_err().contains("smolder.memory.max"), "{memory} to {max}");
    }
    // A container is started again with the limit that `update` has raised.
    assert_eq!(vm_size(&[("smolder.memory.max", "1200m")], Some(GIB)).unwrap().max_memory_mib(), 1200);
}

#[test]
fn a_clone_may_grow_only_as_far_as_its_own_annotations_allow() {
    let config = Config::default();
    let growing = [("smolder.memory", "512m"), ("smolder.memory.max", "2g")];
    let grown = VmSize { memory_mib: 1024, ..vm_size(&growing, None).unwrap() };
    let fits = |annotations: &[(&str, &str)]| {
        let settings = Settings::from_annotations(&config, annotations.iter().copied()).unwrap();
        settings.check_vm_size(&config, &grown).is_ok()
    };
    assert!(fits(&[]) && fits(&growing) && fits(&[("smolder.memory", "2g")]));
    assert!(!fits(&[("smolder.memory", "1g")]) && !fits(&[("smolder.memory.max", "1g")]));
}
