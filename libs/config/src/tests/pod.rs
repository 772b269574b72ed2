//! Tests of the size of a pod's guest.

use crate::{Config, GIB, MIB, PodResources, Settings};

/// The memory overhead that the RuntimeClass declares for each pod.
const OVERHEAD: u64 = 128 * MIB;

/// Returns the vCPUs and the MiB of memory that a pod gets.
fn vm_size(annotations: &[(&str, &str)], pod: PodResources) -> Result<(u8, u32), String> {
    let config = Config::parse("[limits]\ncpus = 8\nmemory = \"16g\"").unwrap();
    let settings = Settings::from_annotations(&config, annotations.iter().copied()).unwrap();
    let vm_size = config.pod_vm_size(&settings, pod).map_err(|error| error.to_string())?;
    Ok((vm_size.cpus, vm_size.memory_mib))
}

/// Returns the resources of a pod whose containers all have memory limits, which come to `memory`.
fn limited(memory: u64) -> PodResources {
    PodResources { memory_limit: Some(memory), ceiling: Some(memory + OVERHEAD), ..Default::default() }
}

#[test]
fn a_guest_fits_under_the_pods_ceiling_and_holds_nearly_all_of_its_limit() {
    for limit in (16 * MIB..12 * GIB).step_by(7_777_777) {
        let guest = u64::from(vm_size(&[], limited(limit)).unwrap().1) * MIB;
        assert!(guest + guest / 256 + 10 * MIB < limit + OVERHEAD && guest > limit, "{limit}: {guest}");
    }
    assert!(vm_size(&[], limited(8 * MIB)).unwrap_err().contains("is 112 MiB, and must be from 128 MiB"));
}

#[test]
fn a_container_with_no_limit_gets_at_least_the_default_memory() {
    assert_eq!(vm_size(&[], PodResources { ceiling: None, ..limited(64 * MIB) }), Ok((1, 2048)));
    assert_eq!(vm_size(&[], PodResources { ceiling: None, ..limited(4 * GIB) }), Ok((1, 4608)));
}

#[test]
fn cpus_follow_the_limit_or_else_the_request() {
    let cpus =
        |cpu_request, cpu_limit| vm_size(&[], PodResources { cpu_request, cpu_limit, ..Default::default() });
    assert_eq!([cpus(1, Some(3)), cpus(4, None), cpus(99, None)], [3, 4, 8].map(|cpus| Ok((cpus, 2048))));
    assert!(cpus(1, Some(9)).unwrap_err().contains("must be from 1 to 8"));
}

#[test]
fn annotations_stay_under_the_pods_ceiling_and_the_configured_limit() {
    let memory = |size| [("smolder.memory", size)];
    assert_eq!(vm_size(&memory("256m"), limited(GIB)), Ok((1, 256)));
    assert!(vm_size(&memory("2g"), limited(GIB)).unwrap_err().contains("in a pod with these memory limits"));
    assert!(vm_size(&memory("17g"), PodResources::default()).unwrap_err().contains("to 16 GiB"));
}

#[test]
fn a_pods_guest_can_grow_by_as_much_as_its_limit() {
    let config = Config::parse("[defaults]\nmemory_max = \"4g\"").unwrap();
    let first = config.pod_vm_size(&Settings::default(), limited(GIB)).unwrap();
    for memory_mib in first.memory_range.unwrap().sizes() {
        let growth = u64::from(memory_mib - first.memory_mib) * MIB;
        assert!(
            crate::VmSize { memory_mib, ..first }.min_ceiling() <= GIB + OVERHEAD + growth,
            "{memory_mib}"
        );
    }
    let small = config.pod_vm_size(&Settings::default(), limited(128 * MIB)).unwrap();
    assert_eq!((small.memory_mib, small.memory_range), (240, None));
}
