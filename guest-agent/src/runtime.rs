//! Runs the containers, as runc would on a host: it starts, signals and removes their processes.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use rustix::event::PollFlags;
use rustix::process::Pid;
use rustix::thread::{
    LinkNameSpaceType, ThreadNameSpaceType, move_into_link_name_space, move_into_thread_name_spaces,
};
use smolder_proto::{
    Dial, EXIT_RESERVE, Exited, OutOfMemory, ROOTFS_PROXY, Response, Signal, SocketConnection, StreamBinding,
    to_host,
};

use crate::child::{Init, Role};
use crate::connection::Outbox;
use crate::container::Container;
use crate::container_table::ContainerTable;
use crate::error::Gone;
use crate::pod_uppers::PodUpper;
use crate::process::{Process, ProcessEvent};
use crate::process_table::ProcessTable;
use crate::{bake, kmsg, network, rootfs_proxy, sys};

/// The process ID of a new command server. Neither the shim nor a connection gets this ID.
const COMMAND_SERVER: u32 = smolder_proto::SOCKET_CONNECTIONS.end;

/// The guest's containers and processes. Each table keeps its own invariants, and the methods here combine the two.
#[derive(Default)]
pub struct Runtime {
    pub containers: ContainerTable,
    pub processes: ProcessTable,
}

impl Runtime {
    /// Forks the init process of a container that has been configured.
    pub fn create(
        &mut self,
        request_id: u64,
        number: u32,
        spec: &smolder_proto::Container,
        init: &smolder_proto::Process,
    ) -> Result<()> {
        let init_pidfd = |number| {
            let pidfd = self.init_of(number).ok().and_then(Process::pidfd);
            pidfd.context("the container whose namespaces it is to join has ended")
        };
        let container = self.containers.get(number)?;
        let role = Role::Init(Init {
            container: spec,
            inherited: container.inherited(),
            rootfs: &container.rootfs().path(),
            sandbox_container: if number > 0 { Some(init_pidfd(0)?) } else { None },
            pid_namespace: spec.pids_of.map(init_pidfd).transpose()?,
        });
        let process = Process::spawn(request_id, number, init, role, container.cgroup().as_fd())?;
        self.processes.insert(process);
        Ok(())
    }

    pub fn start(&mut self, number: u32) -> Result<()> {
        let container = self.containers.get_mut(number)?;
        if container.is_held() {
            return container.release();
        }
        container.rootfs_mut().pod_upper_mut().into_iter().for_each(PodUpper::note_start);
        self.processes.living(container.init_id().context(Gone)?)?.start()
    }

    /// Keeps a container frozen, and sends the output that its processes have written.
    pub fn hold(&mut self, number: u32, outbox: &mut Outbox) -> Result<()> {
        self.containers.get_mut(number)?.hold()?;
        let mut processes =
            self.processes.iter_mut().filter(|(_, process)| process.container() == Some(number));
        processes.try_for_each(|(_, process)| process.pump_outputs(outbox, EXIT_RESERVE))
    }

    /// Hands the init process of a held container to a new task. Fails with [`Gone`] if that process has exited.
    pub fn adopt(&mut self, number: u32, binding: &StreamBinding) -> Result<()> {
        let container = self.containers.get_mut(number)?;
        self.processes.rebind(container.init_id().context(Gone)?, binding)?;
        container.reattach(binding.renumbered);
        Ok(())
    }

    pub fn exec(&mut self, request_id: u64, number: u32, spec: &smolder_proto::Process) -> Result<()> {
        self.spawn_exec(request_id, number, spec, false)
    }

    fn spawn_exec(
        &mut self,
        request_id: u64,
        number: u32,
        spec: &smolder_proto::Process,
        is_command_server: bool,
    ) -> Result<()> {
        let init = self.init_of(number)?.pidfd().context(Gone)?;
        let container = self.containers.get(number)?;
        let role = Role::Exec { init, inherited: container.inherited(), is_command_server };
        let nested = container.cgroup().open_for_exec(self.init_of(number)?.pid().context(Gone)?)?;
        let cgroup = nested.as_ref().map_or(container.cgroup().as_fd(), AsFd::as_fd);
        let process = Process::spawn(request_id, number, spec, role, cgroup)?;
        self.processes.insert(process);
        Ok(())
    }

    /// Connects the streams of `process` to container 0's command server. Returns `None` if the server has just been
    /// started. Its set-up report then answers the request.
    pub fn dial_commands(&mut self, request_id: u64, process: u32) -> Result<Option<Response>> {
        let was_running = self.processes.command_channel().is_some();
        if !was_running {
            let init = self.containers.get(0)?.init_spec().context(Gone)?.clone();
            let spec =
                smolder_proto::Process { id: COMMAND_SERVER, terminal: None, streams: Vec::new(), ..init };
            self.spawn_exec(request_id, 0, &spec, true)?;
        }
        let (ours, theirs) = UnixStream::pair()?;
        let channel = self.processes.command_channel().context(Gone)?;
        channel.send_connection(theirs.as_fd()).context("the command server takes no connection")?;
        self.processes.insert(Process::from_socket(process, None, ours.into())?);
        Ok(was_running.then(Response::default))
    }

    pub fn signal(&mut self, number: u32, Signal { process, signal, all }: Signal) -> Result<()> {
        let pids: Vec<_> = if all {
            let pids = self.containers.get(number)?.cgroup().pids();
            pids.iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())).collect()
        } else {
            self.processes.living(process)?.pid().into_iter().collect()
        };
        for pid in pids {
            match sys::kill(pid, signal) {
                // The process has exited since the cgroup listed it.
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                result => result.with_context(|| format!("cannot send signal {signal}"))?,
            }
        }
        Ok(())
    }

    pub fn dial(&mut self, dial: Dial) -> Result<()> {
        let socket = network::connect_to_loopback(dial.port.try_into()?)?;
        self.processes.insert(Process::from_socket(dial.process, None, socket)?);
        Ok(())
    }

    /// Has the shim carry a connection to a socket of the host's. If there are too many, the connection is closed.
    pub fn connect_to_host(
        &mut self,
        connection: SocketConnection,
        socket: OwnedFd,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let Some(process) = self.processes.new_connection_id() else { return Ok(()) };
        self.processes.insert(Process::from_socket(process, None, socket)?);
        outbox.send(to_host::Kind::SocketConnection(SocketConnection { process, ..connection }))
    }

    pub fn start_rootfs_proxy(&mut self) {
        let Some(init_pid) = self.init_of(0).ok().and_then(Process::pid) else { return };
        let bare_root = self.containers.get(0).ok().and_then(Container::root_for_proxy);
        match rootfs_proxy::start(
            &bare_root.unwrap_or_else(|| format!("/proc/{}/root", init_pid.as_raw_pid())),
        ) {
            Ok(proxy) => self.processes.insert(proxy),
            // The container may have used up the guest's memory or PIDs. The host's request then times out.
            Err(error) => kmsg::log(&format!("cannot serve the container's files: {error:#}")),
        }
    }

    pub fn remove_container(&mut self, number: u32) -> Result<()> {
        self.processes.disown_container(number);
        self.containers.remove(number)
    }

    pub fn report_oom(&mut self, container: u32, outbox: &mut Outbox) -> Result<()> {
        if self.containers.get_mut(container)?.has_new_oom_kill()? {
            outbox.send(to_host::Kind::OutOfMemory(OutOfMemory { container }))?;
        }
        Ok(())
    }

    /// Moves bytes for one of a process's streams, or reaps the process.
    pub fn handle_event(
        &mut self,
        id: u32,
        event: ProcessEvent,
        flags: PollFlags,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let process = self.processes.get_mut(id).context("an event names an unknown process")?;
        match event {
            ProcessEvent::SetupReport => bail!("a running process reported on its set-up"),
            ProcessEvent::Input if flags.contains(PollFlags::HUP) => process.close_input(outbox),
            ProcessEvent::Input => process.pump_input(outbox),
            ProcessEvent::Output(index) => process.pump_output(index, outbox),
            ProcessEvent::Exit => {
                let status = process.reap()?;
                let Some(number) = process.container() else {
                    self.processes.remove(id);
                    return Ok(());
                };
                self.report_exit(id, number, status, outbox)
            }
        }
    }

    /// Sends the last output of a process that has exited, then any OOM kill, and then the exit.
    fn report_exit(&mut self, id: u32, number: u32, status: u32, outbox: &mut Outbox) -> Result<()> {
        // A container ends with its init process, and the unread output of its execs would end with it.
        let is_init = self.containers.find_by_init(id).is_some();
        for (other_id, process) in self.processes.iter_mut() {
            if other_id == id || (is_init && process.container() == Some(number)) {
                process.pump_outputs(outbox, EXIT_RESERVE)?;
            }
        }
        if is_init {
            self.containers.get_mut(number)?.record_exit(status);
        }
        self.report_oom(number, outbox)?;
        outbox.send(to_host::Kind::Exited(Exited { process: id, status }))
    }

    /// Removes the containers' temporary files, and frees the buffers that still hold their data.
    pub fn bake(&mut self) -> Result<Response> {
        let mut report = Response::default();
        for (number, container) in self.containers.iter() {
            let init_pid = self.init_of(number)?.pid().context(Gone)?;
            let upper = container.rootfs().upper_path();
            bake::clean_files(init_pid, &upper, &container.cgroup().pids(), &mut report)?;
        }
        // The allocator zeroes what it frees, so freeing the buffers erases the data that passed through.
        for (_, process) in self.processes.iter_mut() {
            process.scrub();
        }
        for (_, container) in self.containers.iter_mut() {
            container.rootfs_mut().scrub();
        }
        Ok(report)
    }

    /// Hands the processes in `bindings` to a new task.
    pub fn reattach(&mut self, bindings: &[StreamBinding], outbox: &mut Outbox) -> Result<()> {
        if let Some(proxy) = self.processes.get_mut(ROOTFS_PROXY) {
            // The agent must not wait for the proxy to exit: the proxy may be waiting for a share, whose
            // messages only the agent relays.
            if let Some(pid) = proxy.pid() {
                sys::kill(pid, libc::SIGKILL)?;
            }
            proxy.disown();
        }
        self.reattach_containers(bindings, outbox)?;
        self.processes.reattach(bindings);
        Ok(())
    }

    /// Renumbers the init process of each container that the task takes over, and removes the others.
    fn reattach_containers(&mut self, bindings: &[StreamBinding], outbox: &mut Outbox) -> Result<()> {
        let numbers: Vec<_> = self.containers.iter().map(|(number, _)| number).collect();
        for number in numbers {
            let container = self.containers.get_mut(number)?;
            let Some(binding) = bindings.iter().find(|binding| Some(binding.process) == container.init_id())
            else {
                self.remove_container(number)?;
                continue;
            };
            container.reattach(binding.renumbered);
            if let Some(status) = container.exit_status() {
                outbox.send(to_host::Kind::Exited(Exited { process: binding.renumbered, status }))?;
            }
        }
        Ok(())
    }

    /// Sets the hostname in container 0's UTS namespace. If that container has ended, no namespace is left
    /// to name, and nothing happens.
    pub fn set_hostname(&self, hostname: &str) -> Result<()> {
        let Some(init) = self.init_of(0).ok().and_then(Process::pidfd) else { return Ok(()) };
        let own_namespace = File::open("/proc/self/ns/uts")?;
        move_into_thread_name_spaces(init, ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME)?;
        let result = rustix::system::sethostname(hostname.as_bytes());
        move_into_link_name_space(own_namespace.as_fd(), Some(LinkNameSpaceType::HostNameAndNISDomainName))?;
        Ok(result?)
    }

    /// Returns a container's init process, which may have exited.
    fn init_of(&self, number: u32) -> Result<&Process> {
        let id = self.containers.get(number)?.init_id().context(Gone)?;
        self.processes.get(id).context(Gone)
    }
}
