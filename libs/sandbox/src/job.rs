//! Slow work. The owner never waits for it, but polls it beside everything else.
//!
//! A *transition* is a job that has the whole sandbox to itself, and there is at most one at a time. This module has
//! the other jobs, of which any number may run at once.

use std::task::Poll;

use crate::handle::Reply;
use crate::id::{ContainerId, ProcessId};
use crate::request::Response;
use crate::task::{BoxFuture, Cancellation};

/// What happens when a transition is due while the job is running.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// The job uses the guest as it is, so a transition waits for the job.
    Shared,
    /// The job only refreshes statistics, so a transition drops the job, and its caller gets the last known statistics.
    Preemptible,
    /// The job does not use the guest, so it goes on during a transition.
    Detached,
}

/// What happens to a job when the task is killed or stops.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnKill {
    /// The job is dropped, and its caller gets an error. This is for work that can take any length of time.
    Cancel,
    /// The task stops only after the job. This is for work that has a timeout, or that must not be left half done.
    Wait,
}

/// Something that only one job at a time may work on. Requests that need it wait in the queue meanwhile.
#[derive(Clone, PartialEq)]
pub(crate) enum Lock {
    Process(ContainerId, ProcessId),
    /// The guest can read only one stream of file changes at a time.
    GuestFiles,
    /// A sandbox has one jail in which to read checkpoints.
    CheckpointJail,
    IdleSample,
    BackgroundSave,
}

pub(crate) struct Job<T> {
    access: Access,
    on_kill: OnKill,
    lock: Option<Lock>,
    future: BoxFuture<T>,
}

impl<T> Job<T> {
    /// Makes a job. `name` appears in what the job logs.
    pub fn new(
        name: &'static str,
        access: Access,
        on_kill: OnKill,
        work: impl Future<Output = T> + 'static,
    ) -> Self {
        Self { access, on_kill, lock: None, future: instrument(name, work) }
    }

    pub fn holding(self, lock: Lock) -> Self {
        Self { lock: Some(lock), ..self }
    }
}

/// Runs `work` in a tracing span that has the job's name.
pub(crate) fn instrument<T>(name: &'static str, work: impl Future<Output = T> + 'static) -> BoxFuture<T> {
    Box::pin(tracing::Instrument::instrument(work, tracing::info_span!("job", job = name)))
}

/// The jobs that are running, each with the caller that waits for it, if there is one.
pub(crate) struct Jobs<T>(Vec<(Job<T>, Option<Reply>)>);

impl<T> Jobs<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn start(&mut self, job: Job<T>, reply: Option<Reply>) {
        self.0.push((job, reply));
    }

    pub fn holds(&self, lock: &Lock) -> bool {
        self.0.iter().any(|(job, _)| job.lock.as_ref() == Some(lock))
    }

    /// Returns whether a transition would have to wait.
    pub fn are_using_guest(&self) -> bool {
        self.0.iter().any(|(job, _)| job.access == Access::Shared)
    }

    /// Drops the [`Access::Preemptible`] jobs, so that a transition can begin.
    pub fn preempt(&mut self) {
        let dropped = self.0.extract_if(.., |(job, _)| job.access == Access::Preemptible);
        dropped.filter_map(|(_, reply)| reply).for_each(|reply| reply.send(Ok(Response::Done)));
    }

    /// Drops the jobs that a kill does not wait for.
    pub fn cancel(&mut self) {
        let dropped = self.0.extract_if(.., |(job, _)| job.on_kill == OnKill::Cancel);
        dropped.filter_map(|(_, reply)| reply).for_each(|reply| reply.send(Err(Cancellation::error())));
    }

    /// Polls every job, and returns the output of the oldest one that has finished.
    pub async fn next_finished(&mut self) -> (T, Option<Reply>) {
        std::future::poll_fn(|context| {
            for index in 0..self.0.len() {
                if let Poll::Ready(output) = self.0[index].0.future.as_mut().poll(context) {
                    return Poll::Ready((output, self.0.remove(index).1));
                }
            }
            Poll::Pending
        })
        .await
    }
}
