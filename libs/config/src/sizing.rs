//! The size of a pod's guest.

use crate::file::Config;
use crate::settings::{LEAST_MEMORY, SettingError, Settings, VmSize, within};
use crate::units::{MIB, Size};

/// What kubelet says of a pod's containers taken together, in whole CPUs and bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct PodResources {
    pub cpu_request: u64,
    /// These two leave out the containers that have no limit.
    pub cpu_limit: Option<u64>,
    pub memory_limit: Option<u64>,
    /// Of the pod's cgroup on the host. It has one if every container has a limit.
    pub ceiling: Option<u64>,
}

/// The largest guest that can use all of its memory without the host killing Firecracker. The rest
/// is for that, the file server, and two sets of page tables.
fn room_under(ceiling: u64) -> Size {
    const STEP: u64 = 16 * MIB;
    Size((ceiling - ceiling / 128).saturating_sub(12 * MIB) / STEP * STEP)
}

impl Config {
    pub fn pod_vm_size(&self, settings: &Settings, pod: PodResources) -> Result<VmSize, SettingError> {
        let (room, limited) = (pod.ceiling.map(room_under), pod.memory_limit.map(VmSize::memory_for));
        if let Some((asked, room)) = settings.memory.zip(room) {
            within("smolder.memory, in a pod with these memory limits,", asked, LEAST_MEMORY, room)?;
        }
        let memory = match room {
            Some(room) => limited.unwrap_or(room).min(room),
            None => limited.unwrap_or(Size(0)).max(self.default_memory()),
        };
        let mut chosen = settings.clone();
        chosen.memory = Some(match settings.memory {
            Some(asked) => asked,
            None => within(
                "the guest for this pod's memory limits and overhead",
                memory,
                LEAST_MEMORY,
                self.limits.memory,
            )?,
        });
        let requested = pod.cpu_request.min(self.limits.cpus.into());
        let cpus = requested.max(pod.cpu_limit.or(self.defaults.cpus).unwrap_or(1));
        self.vm_size(&chosen, Some(cpus), None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::GIB;

    /// The RuntimeClass's.
    const OVERHEAD: u64 = 128 * MIB;

    fn vm_size(annotations: &[(&str, &str)], pod: PodResources) -> Result<(u8, u32), String> {
        let config = Config::parse("[limits]\ncpus = 8\nmemory = \"16g\"").unwrap();
        let settings = Settings::from_annotations(&config, annotations.iter().copied()).unwrap();
        let vm_size = config.pod_vm_size(&settings, pod).map_err(|error| error.to_string())?;
        Ok((vm_size.cpus, vm_size.memory_mib))
    }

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
    fn a_container_with_no_limit_is_not_squeezed_into_its_neighbours() {
        assert_eq!(vm_size(&[], PodResources { ceiling: None, ..limited(64 * MIB) }), Ok((1, 2048)));
        assert_eq!(vm_size(&[], PodResources { ceiling: None, ..limited(4 * GIB) }), Ok((1, 4608)));
    }

    #[test]
    fn cpus_follow_the_limit_or_else_the_request() {
        let cpus = |cpu_request, cpu_limit| {
            vm_size(&[], PodResources { cpu_request, cpu_limit, ..Default::default() })
        };
        assert_eq!([cpus(1, Some(3)), cpus(4, None), cpus(99, None)], [3, 4, 8].map(|cpus| Ok((cpus, 2048))));
        assert!(cpus(1, Some(9)).unwrap_err().contains("must be from 1 to 8"));
    }

    #[test]
    fn annotations_stay_under_the_pods_ceiling_and_the_operators() {
        let memory = |size| [("smolder.memory", size)];
        assert_eq!(vm_size(&memory("256m"), limited(GIB)), Ok((1, 256)));
        assert!(
            vm_size(&memory("2g"), limited(GIB)).unwrap_err().contains("in a pod with these memory limits")
        );
        assert!(vm_size(&memory("17g"), PodResources::default()).unwrap_err().contains("to 16 GiB"));
    }
}
