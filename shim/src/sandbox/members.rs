//! A pod's members, from their Create to their end. Each has one of the guest's drives for that long.
//!
//! Whatever becomes of a member, the VM goes on. Kubernetes never starts a container twice, so a
//! member's files are not saved when it ends.

use containerd_shim::api::CreateTaskRequest;
use smolder_proto::{FindFreeSlot, Remove, Root, SHARES_DIR, Setting, request};

use super::container::Container;
use super::order::Order;
use super::owner::{Machine, Sandbox};
use super::processes::Processes;
use super::{FIRST, KILLED, OWN, host_pid};
use crate::containerd::METRIC_FILES;
use crate::error::{Error, Result};
use crate::host::{create_sandbox_dir, remove_tree};
use crate::spec::{self, ContainerSpec};

impl Sandbox {
    pub fn living_members(&self) -> impl Iterator<Item = (&String, &Container)> {
        self.containers.iter().filter(|(key, member)| *key != OWN && !member.has_ended())
    }

    pub async fn add_member(&mut self, request: CreateTaskRequest) -> Result<()> {
        let order = Order::read(&self.name.namespace, request, &self.config)?;
        if !order.request.checkpoint.is_empty() {
            return Err(Error::Unsupported(
                "restoring one container of a pod; give the pod smolder.from".into(),
            ));
        }
        if !self.is_pod || spec::pod::sandbox_id(&order.spec) != Some(&self.name.id) {
            return Err(Error::Unsupported("a second container in a sandbox that is not its pod".into()));
        }
        let number_of = |pid| {
            let mut living = self.containers.values().filter(|container| !container.has_ended());
            living
                .find(|container| container.processes.pid() == Some(pid))
                .map(|found| found.link.container())
        };
        let mut blueprint =
            spec::pod_container(&order.spec, &self.vm_size, number_of, order.rootfs.root, &order.stdio)?;
        self.verify_image(&order.rootfs.disk, &order.rootfs.disk_name()).await?;
        let (key, link) = (order.name.id.clone(), self.link.for_container(self.vacancy().await?));
        let processes =
            Processes::new(&key, order.name.clone(), self.published.clone(), self.events.about(&key));
        let (mut member, first) =
            order.begin(&mut blueprint, processes, link, &self.config, &self.vm_size).await?;
        member.cpu_sets = std::mem::take(&mut blueprint.resources.host);
        self.containers.insert(key.clone(), member);
        self.network.reset_probes();
        match self.install(&key, blueprint, &order).await {
            Ok(pid) => {
                order.conclude(self.container(&key), first, host_pid(pid), pid);
                Ok(())
            }
            Err(error) => {
                self.end_member(&key, KILLED).await;
                Err(error)
            }
        }
    }

    async fn vacancy(&self) -> Result<u32> {
        let (slots, number) = (
            self.devices().pod_slots,
            self.link.call(request::Kind::FindFreeSlot(FindFreeSlot {})).await?.free_slot,
        );
        let is_taken = self.living_members().any(|(_, member)| member.link.container() == number);
        if !(1..=slots).contains(&number) || is_taken {
            return Err(Error::Invalid(format!(
                "a pod can run {slots} containers at once, one for each drive of its VM, and all are in use"
            )));
        }
        Ok(number)
    }

    /// Returns its first process's PID in the guest.
    async fn install(&mut self, key: &str, mut blueprint: ContainerSpec, order: &Order) -> Result<u32> {
        let (Machine::Awake(vm), Some(roster)) = (&mut self.machine, &mut self.attachments.roster) else {
            unreachable!("it is a pod, and has been woken")
        };
        let member = self.containers.get_mut(key).expect("just added");
        let number = member.link.container();
        member.hooks.run_create_hooks(self.host.placeholder.pid).await?;
        let binds = blueprint.container.mounts.iter_mut();
        let binds = binds.filter(|mount| mount.r#type == "bind" && mount.source.starts_with(SHARES_DIR));
        for (mount, (place, share)) in binds.zip(&mut member.shares) {
            *place = roster.add(share, number).await?;
            mount.source = format!("{SHARES_DIR}/{place}");
        }
        blueprint.root.disk_bytes = vm.insert(&self.snapshot, number, &order.rootfs.disk, &self.link).await?;
        create_sandbox_dir(&member.folder())?;
        member.snapshotter = Some(member.upper.listen()?);
        self.follow_members()?;
        let root = Root { swap_bytes: self.beginning.root.swap_bytes, ..blueprint.root };
        let guest_pid = self.containers[key].enter_the_guest(root, blueprint.container).await?;
        if !self.storage.arrangement.gates.is_empty() {
            self.apply_gates().await?;
        }
        Ok(guest_pid)
    }

    /// The VM may run wherever any member may, and is as safe from the host's OOM killer as the safest.
    /// The sandbox's own score would shield every pod.
    pub fn follow_members(&mut self) -> Result<()> {
        if let Some(score) = self.living_members().map(|(_, member)| member.oom_score_adj).min() {
            self.host.oom_score_adj = score;
            if let Machine::Awake(vm) = &self.machine {
                vm.set_oom_score(score)?;
            }
        }
        let unite = |name: &str| {
            let of = |member: &Container| {
                Some(member.cpu_sets.iter().rfind(|set| set.name == name)?.value.clone())
            };
            let sets: Vec<_> = self.living_members().map(|(_, member)| of(member)).collect();
            let is_asked_for = sets.iter().any(Option::is_some);
            let value = sets.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default().join(",");
            is_asked_for.then(|| Setting { name: name.into(), value })
        };
        self.host
            .cleanup
            .cgroup
            .limit(&Vec::from_iter(["cpuset.cpus", "cpuset.mems"].into_iter().filter_map(unite)))
    }

    pub async fn end_member(&mut self, key: &str, status: u32) {
        if self.containers[key].has_ended() {
            return;
        }
        // Its Create failed, or was cut short by the end of the VM.
        if self.containers[key].processes.life(FIRST).is_none() {
            self.release_member(key).await;
            self.containers.remove(key).expect("it exists").hooks.run_poststop().await;
            return drop(self.follow_members());
        }
        // containerd may hear of the exit before the OOM kill, and then asks for these.
        if status == KILLED && self.containers[key].overdue.is_none() {
            let _ = self.inspect(key, &METRIC_FILES, false).await;
        }
        self.release_member(key).await;
        self.container(key).processes.all_exited(status).await;
        self.restart_idleness();
        // It fails only if the VM is ending too.
        let _ = self.follow_members();
    }

    async fn release_member(&mut self, key: &str) {
        self.notify(key, request::Kind::Remove(Remove {}));
        let member = self.containers.get_mut(key).expect("it exists");
        (member.snapshotter, member.overdue) = (None, None);
        member.upper.note_failure("those of a pod's container end with it");
        let mut released = remove_tree(&member.folder());
        if let Some(roster) = &mut self.attachments.roster {
            released = released.and(roster.release(member.link.container(), None).await);
        }
        if let Err(error) = released {
            tracing::warn!("{error}");
        }
    }
}
