//! Changes a container's limits, within the guest that it has.

use oci_spec::runtime::LinuxResources;
use smolder_config::{MIB, Size};
use smolder_proto::request;

use super::OWN;
use super::owner::Sandbox;
use crate::error::{Error, Result};
use crate::spec::{self, Bandwidth};

impl Sandbox {
    pub async fn update(&mut self, key: &str, resources: &LinuxResources) -> Result<()> {
        let resources = spec::resources(resources, self.containers[key].bandwidth)?;
        let spec::Resources { guest, host, bandwidth, memory } =
            if key == OWN { resources } else { resources.for_pod_container() };
        self.check_room(key, bandwidth, memory)?;
        if key == OWN {
            self.host.cleanup.cgroup.limit(&host)?;
        } else {
            let sets = &mut self.container(key).cpu_sets;
            sets.retain(|old| host.iter().all(|new| new.name != old.name));
            sets.extend(host);
            self.follow_members()?;
        }
        self.send(key, request::Kind::Update(guest.clone())).await?;
        let container = self.container(key);
        container.limits.retain(|old| guest.files.iter().all(|new| new.name != old.name));
        container.limits.extend(guest.files);
        (container.bandwidth, container.memory_limit) = (bandwidth, memory.or(container.memory_limit));
        Ok(())
    }

    /// A limit that grows must fit the guest by itself, and together with those of a pod's other containers.
    fn check_room(&self, key: &str, bandwidth: Bandwidth, memory: Option<u64>) -> Result<()> {
        let before = &self.containers[key];
        let grown = |new: Option<u64>, old: Option<u64>| new.filter(|_| old.is_none() || new > old);
        let millicpus = grown(bandwidth.millicpus(), before.bandwidth.millicpus());
        let memory = grown(memory, before.memory_limit);
        let others =
            || self.living_members().filter(|(other, _)| key != OWN && *other != key).map(|(_, other)| other);
        let all_millicpus = millicpus.map(|own| {
            others().filter_map(|other| other.bandwidth.millicpus()).fold(own, u64::saturating_add)
        });
        let all_memory =
            memory.map(|own| others().filter_map(|other| other.memory_limit).fold(own, u64::saturating_add));
        let (most_cpus, most_memory) = (self.vm_size.cpus, self.vm_size.container_memory());
        // A pod's guest is sized for the sum of its limits, with less to spare than a container's.
        if all_millicpus > Some(u64::from(most_cpus) * 1000)
            || memory.map(Size) > Some(most_memory)
            || all_memory > Some(u64::from(self.vm_size.memory_mib) * MIB)
        {
            return Err(Error::Invalid(format!(
                "this guest has room for {most_cpus} CPUs and {most_memory}, and cannot grow; \
                 create the container with smolder.cpus or smolder.memory to leave room"
            )));
        }
        Ok(())
    }
}
