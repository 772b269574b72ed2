//! The guest's processes, by the IDs that the shim gave them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use smolder_proto::{
    MAX_SOCKET_CONNECTIONS, Position, ROOTFS_PROXY, SOCKET_CONNECTIONS, Stream, StreamBinding,
};

use crate::child::Channel;
use crate::error::Gone;
use crate::process::Process;

/// Every process that is still to be reaped or forgotten.
#[derive(Default)]
pub struct ProcessTable {
    processes: BTreeMap<u32, Process>,
    /// How many connections to the host's sockets there have been.
    connection_count: u32,
}

impl ProcessTable {
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &Process)> {
        self.processes.iter().map(|(&id, process)| (id, process))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut Process)> {
        self.processes.iter_mut().map(|(&id, process)| (id, process))
    }

    pub fn get(&self, id: u32) -> Option<&Process> {
        self.processes.get(&id)
    }

    pub fn get_mut(&mut self, id: u32) -> Option<&mut Process> {
        self.processes.get_mut(&id)
    }

    /// Returns a process that has not been reaped, or fails with [`Gone`].
    pub fn living(&mut self, id: u32) -> Result<&mut Process> {
        self.get_mut(id).filter(|process| process.is_living()).context(Gone)
    }

    pub fn insert(&mut self, process: Process) {
        self.processes.insert(process.id(), process);
    }

    pub fn remove(&mut self, id: u32) {
        self.processes.remove(&id);
    }

    /// Gives a living process the ID and the streams of `binding`.
    pub fn rebind(&mut self, id: u32, binding: &StreamBinding) -> Result<()> {
        self.living(id)?.rebind(binding.renumbered, &binding.streams);
        let process = self.processes.remove(&id);
        process.into_iter().for_each(|process| self.insert(process));
        Ok(())
    }

    /// Returns whether there is a forwarded connection, or a connection to a socket of the host's.
    pub fn has_connection(&self) -> bool {
        self.processes.values().any(|process| process.is_socket() && process.pid().is_none())
    }

    /// Returns the channel to the command server, if that is running.
    pub fn command_channel(&self) -> Option<&Channel> {
        self.processes.values().find_map(Process::command_channel)
    }

    /// Returns the ID for another connection to a socket of the host's, or `None` if there are too many.
    pub fn new_connection_id(&mut self) -> Option<u32> {
        self.connection_count =
            (self.connection_count + 1) % (SOCKET_CONNECTIONS.end - SOCKET_CONNECTIONS.start);
        let id = SOCKET_CONNECTIONS.start + self.connection_count;
        let has_room = self.processes.range(SOCKET_CONNECTIONS).count() < MAX_SOCKET_CONNECTIONS;
        (has_room && !self.processes.contains_key(&id)).then_some(id)
    }

    /// Forgets the connections to the host's sockets that have ended in both directions.
    pub fn remove_ended_connections(&mut self) {
        self.processes
            .extract_if(SOCKET_CONNECTIONS, |_, process| process.have_streams_ended())
            .for_each(drop);
    }

    /// Carries out a Forget request. Returns the ID of the Exec request that it cancels, if there is one.
    ///
    /// An exited process or a forwarded connection is removed. A living exec is killed, and stays in the
    /// table only until the event loop reaps it. Any other living process is left alone.
    pub fn forget(&mut self, id: u32) -> Result<Option<u64>> {
        match self.get_mut(id) {
            Some(process) if !process.is_living() => self.remove(id),
            Some(process) if process.is_exec() => return process.abort(),
            _ => {}
        }
        Ok(None)
    }

    /// Disowns the processes of a container that is being removed, and drops those that need no reaping.
    pub fn disown_container(&mut self, number: u32) {
        self.processes.retain(|_, process| {
            if process.container() == Some(number) {
                process.disown();
            }
            process.container().is_some() || process.is_living()
        });
    }

    /// Renumbers the living processes for a new task, and drops all others.
    ///
    /// A process that has no binding runs on with its input ended, its output discarded and its exit
    /// unreported. It gets an ID from the top of the range, since the task may use any low ID.
    pub fn reattach(&mut self, bindings: &[StreamBinding]) {
        let ended_input = Position { stream: Stream::Stdin.into(), ended: true, ..Position::default() };
        let mut spare_id = ROOTFS_PROXY;
        for (id, mut process) in std::mem::take(&mut self.processes) {
            if !process.is_living() {
                continue;
            }
            match bindings.iter().find(|binding| binding.process == id) {
                Some(binding) => process.rebind(binding.renumbered, &binding.streams),
                None => {
                    spare_id -= 1;
                    process.rebind(spare_id, &[ended_input]);
                    process.suppress_exit();
                }
            }
            self.insert(process);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read};
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::CommandExt;
    use std::process::{ChildStdout, Command, Stdio};
    use std::time::Duration;

    use rustix::event::{PollFd, PollFlags, poll};
    use rustix::process::{Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open};

    use super::*;
    use crate::process::ProcessEvent;
    use crate::sys::Child;

    const ID: u32 = 7;
    const KILLED: u32 = 128 + 9;
    const TERMINATED: u32 = 128 + 15;
    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Runs a script until it has printed a line. The returned pipe ends when all its processes have exited.
    #[expect(clippy::zombie_processes, reason = "the test reaps the child through its pidfd")]
    fn run(script: &str, leads_group: bool) -> (Child, ChildStdout) {
        let mut command = Command::new("sh");
        command.args(["-c", script]).stdout(Stdio::piped());
        if leads_group {
            command.process_group(0);
        }
        let mut shell = command.spawn().unwrap();
        let mut stdout = shell.stdout.take().unwrap();
        BufReader::new(&mut stdout).read_line(&mut String::new()).unwrap();
        let pid = Pid::from_child(&shell);
        (Child { pid, pidfd: pidfd_open(pid, PidfdFlags::empty()).unwrap() }, stdout)
    }

    fn ends_within(pipe: &ChildStdout, timeout: Duration) -> bool {
        poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&timeout.try_into().unwrap())).unwrap() == 1
    }

    fn table_with(process: Process) -> ProcessTable {
        let mut table = ProcessTable::default();
        table.insert(process);
        table
    }

    /// Checks that the event loop will reap the process and remove it, and will report nothing.
    fn assert_killed_silently(table: &mut ProcessTable) {
        let process = table.get_mut(ID).unwrap();
        assert!(matches!(process.interests()[..], [(ProcessEvent::Exit, ..)]));
        assert_eq!(process.container(), None);
        assert_eq!(process.reap().unwrap(), KILLED);
    }

    #[test]
    fn forget_kills_a_running_exec_with_what_it_forked() {
        let (child, stdout) = run("sleep 30 & echo; wait", true);
        let mut table = table_with(Process::from_child(ID, child, true, None));
        assert_eq!(table.forget(ID).unwrap(), None);
        assert!(ends_within(&stdout, TIMEOUT));
        assert_killed_silently(&mut table);
    }

    #[test]
    fn forget_kills_what_a_signalled_exec_forked() {
        let (child, stdout) = run("sleep 30 & echo; wait", true);
        kill_process(child.pid, Signal::KILL).unwrap();
        poll(&mut [PollFd::new(&child.pidfd, PollFlags::IN)], None).unwrap();
        let mut table = table_with(Process::from_child(ID, child, true, None));
        table.forget(ID).unwrap();
        assert!(ends_within(&stdout, TIMEOUT));
        assert_killed_silently(&mut table);
    }

    #[test]
    fn forget_cancels_an_exec_that_is_still_in_its_setup() {
        let (child, _stdout) = run("echo; exec sleep 30", false);
        let mut table = table_with(Process::from_child(ID, child, true, Some(42)));
        assert_eq!(table.forget(ID).unwrap(), Some(42));
        assert_eq!(table.forget(ID).unwrap(), None);
        assert_killed_silently(&mut table);
    }

    #[test]
    fn forget_removes_an_exited_exec_and_spares_its_daemons() {
        let (child, stdout) = run("sleep 30 & echo", true);
        let group = child.pid;
        let mut table = table_with(Process::from_child(ID, child, true, None));
        assert_eq!(table.living(ID).unwrap().reap().unwrap(), 0);
        assert_eq!(table.forget(ID).unwrap(), None);
        assert!(table.is_empty());
        assert!(!ends_within(&stdout, Duration::from_millis(200)));
        kill_process_group(group, Signal::KILL).unwrap();
    }

    #[test]
    fn forget_spares_a_living_init_process() {
        let (child, _stdout) = run("echo; exec sleep 30", true);
        let pid = child.pid;
        let mut table = table_with(Process::from_child(ID, child, false, None));
        assert_eq!(table.forget(ID).unwrap(), None);
        kill_process(pid, Signal::TERM).unwrap();
        let process = table.living(ID).unwrap();
        assert_eq!(process.container(), Some(0));
        assert_eq!(process.reap().unwrap(), TERMINATED);
    }

    #[test]
    fn forget_closes_a_forwarded_connection() {
        let (agent, mut server) = UnixStream::pair().unwrap();
        let mut table = table_with(Process::from_socket(ID, None, agent.into()).unwrap());
        assert_eq!(table.forget(ID).unwrap(), None);
        assert!(table.is_empty());
        server.set_read_timeout(Some(TIMEOUT)).unwrap();
        assert_eq!(server.read(&mut [0]).unwrap(), 0);
    }

    #[test]
    fn forget_ignores_an_unknown_process() {
        assert_eq!(ProcessTable::default().forget(ID).unwrap(), None);
    }

    #[test]
    fn forget_does_not_reach_an_exec_that_a_new_task_did_not_take_over() {
        let (child, _stdout) = run("echo; exec sleep 30", true);
        let pid = child.pid;
        let mut table = table_with(Process::from_child(ID, child, true, None));
        table.reattach(&[]);
        table.forget(ID).unwrap();
        kill_process(pid, Signal::TERM).unwrap();
        assert_eq!(table.living(ROOTFS_PROXY - 1).unwrap().reap().unwrap(), TERMINATED);
    }
}
