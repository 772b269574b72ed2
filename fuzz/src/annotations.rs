//! Fuzzes the annotations, and the sizing of a guest.
//!
//! Each line of an input is `KEY=VALUE`. Besides Smolder's annotations, the keys `cpus`, `memory`, `pod` and
//! `ceiling` stand for a container's or a pod's resources, and `resize` stands for `smolder resize`. Whatever
//! is accepted must be within the ranges of `docs/configuration.md`.

use std::path::{Component, Path};
use std::sync::LazyLock;
use std::time::Duration;

use smolder_config::{Config, GIB, MIB, PodResources, Schedule, Settings, Size, Storage, Upper, VmSize};

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text =
        "[limits]\ncpus = 8\nmemory = '16g'\n[profiles.big]\nmemory = '8g'\nupper.kind = 'disk'\nswap = '9%'";
    std::fs::write(&file, text).unwrap();
    Config::read(file.path()).unwrap()
});

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "smolder.cpus=2\nSmolder.Memory=1.5GiB\nsmolder.upper.size=25%\nsmolder.upper.inodes=5000\nresize=1g",
        "smolder.upper=disk\nsmolder.upper.size=20g\nsmolder.swap=512m\ncpus=3\nmemory=1073741824\nresize=30g",
        "smolder.profile=agent\nsmolder.standby.after=1h30m\nsmolder.standby.cpu=7%\nsmolder.ttl=never",
        "smolder.profile=big\nsmolder.ttl=9years 1.5s 999999999ns\nsmolder.from=a\nsmolder.memory=8589934592",
        "smolder.volume.a=/data:ro\nsmolder.drive.B-1=/x//y/.\nsmolder.staged=/a,/b:/c",
        "pod=2\ncpus=4\nmemory=536870912\nceiling=671088640\nsmolder.upper=tmpfs",
    ]
    .map(Vec::from)
    .into()
}

pub fn run(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let pairs: Vec<_> = text.split('\n').filter_map(|line| line.split_once('=')).collect();
    let forwards = Settings::from_annotations(&CONFIG, pairs.iter().copied()).ok();
    let backwards = Settings::from_annotations(&CONFIG, pairs.iter().rev().copied()).ok();
    assert_eq!(forwards.is_some(), backwards.is_some(), "the order of annotations matters");
    let Some((forwards, backwards)) = forwards.zip(backwards) else { return false };

    let vm_size = check(&forwards, &pairs);
    assert_eq!(vm_size, check(&backwards, &pairs), "the order of annotations matters");
    vm_size.is_some()
}

/// Checks all that follows from `settings`. Returns the guest's size, unless some step refuses the settings.
fn check(settings: &Settings, pairs: &[(&str, &str)]) -> Option<VmSize> {
    let value = |key| pairs.iter().find(|pair| pair.0 == key).map(|pair| pair.1);
    let number = |key| value(key)?.parse().ok();
    check_storage(&settings.storage);
    check_oversized_clones_are_refused(settings);
    check_schedule(CONFIG.schedule(settings).ok()?);

    let cpu_limit = number("cpus");
    let memory_limit = number("memory");
    let ceiling = number("ceiling");
    let pod = number("pod").map(|cpu_request| PodResources { cpu_request, cpu_limit, memory_limit, ceiling });
    let vm_size = match pod {
        Some(pod) => CONFIG.pod_vm_size(settings, pod).ok()?,
        None => CONFIG.vm_size(settings, cpu_limit, memory_limit).ok()?,
    };
    let memory = u64::from(vm_size.memory_mib) * MIB;
    assert!((1..=8).contains(&vm_size.cpus) && (128 * MIB..=16 * GIB).contains(&memory), "{vm_size:?}");
    assert!(pod.and(ceiling).is_none_or(|ceiling| memory < ceiling), "{vm_size:?}");
    assert!(vm_size.container_memory().0 < memory && vm_size.scratch_capacity().0 <= memory, "{vm_size:?}");
    check_upper(vm_size.upper, memory);
    assert_eq!(
        Settings::default().check_vm_size(&CONFIG, &vm_size),
        Ok(()),
        "its checkpoint could not be imported"
    );
    assert_eq!(
        settings.check_vm_size(&CONFIG, &vm_size),
        Ok(()),
        "a clone with the same annotations would be refused"
    );

    if let Some(upper) =
        value("resize").and_then(|size| CONFIG.resize_upper(&vm_size, size.parse().ok()?).ok())
    {
        check_upper(upper, memory);
    }
    let swap = CONFIG.swap(settings, &vm_size).ok()?;
    assert!(swap == 0 || (MIB..=2 * memory).contains(&swap), "{swap}");
    Some(vm_size)
}

fn check_storage(storage: &Storage) {
    assert!(storage.volumes.len() <= 6 && storage.drives.len() <= 32 && storage.staged.len() <= 16);
    for path in &storage.staged {
        check_path(path);
    }
    for attachment in storage.volumes.iter().chain(&storage.drives) {
        let name = attachment.name.to_string();
        assert!((1..=60).contains(&name.len()) && !name.starts_with('.') && !name.contains(['/', '\0']));
        assert_ne!(attachment.path, Path::new("/"));
        check_path(&attachment.path);
    }
}

/// A clone has its checkpoint's size, and no annotation may let that size past the operator's limits.
fn check_oversized_clones_are_refused(settings: &Settings) {
    let upper = Upper { size: Size(MIB), inodes: 64, is_on_disk: false, memory: None };
    let too_many_inodes = Upper { inodes: 128 * 1024 + 1, ..upper };
    for (cpus, memory_mib, upper) in [(9, 128, upper), (1, 16 * 1024 + 1, upper), (1, 128, too_many_inodes)] {
        let vm_size = VmSize { cpus, memory_mib, memory_range: None, upper };
        assert!(settings.check_vm_size(&CONFIG, &vm_size).is_err(), "{vm_size:?} is allowed");
    }
}

fn check_schedule(schedule: Schedule) {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(10 * 31_557_600);
    assert!([schedule.standby_after, schedule.ttl].iter().flatten().all(|delay| allowed.contains(delay)));
    assert!((1..=100).contains(&schedule.idle_cpu));
}

fn check_path(path: &Path) {
    let bytes = path.as_os_str().as_encoded_bytes();
    assert!(path.is_absolute() && bytes.len() < 4096 && !bytes.contains(&0), "{path:?}");
    assert!(path.components().all(|component| component != Component::ParentDir), "{path:?}");
}

fn check_upper(upper: Upper, memory: u64) {
    let (sizes, max_inodes) = if upper.is_on_disk {
        (16 * MIB..=64 * GIB, upper.size.0 / 4096)
    } else {
        (MIB..=if upper.memory.is_some() { 64 * GIB } else { memory }, memory / 1024)
    };
    assert!(sizes.contains(&upper.size.0) && (64..=max_inodes).contains(&upper.inodes), "{upper:?}");
}
