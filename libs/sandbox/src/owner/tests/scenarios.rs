//! Orders of events that are rare in a random run, and whose exact outcome matters.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::backend::{GUEST_TIMEOUT, READ_DURATION, STANDBY_AFTER};
use super::harness::{SANDBOX_ID, call, create, exec, kill, run, to_init, wait};
use super::world::{GuestCommand, tell_guest, world};
use crate::activity::WakeReason;
use crate::handle::Handle;
use crate::host_shutdown::prepare_for_host_shutdown;
use crate::id::ProcessId;
use crate::request::{ChangesQuery, ProcessRequest, Request, Response, StatsScope, StorageRequest};
use crate::status::{KILLED, Phase, ProcessState};

/// The guest ID of the first process of a sandbox.
const INIT: u32 = 1;

fn with_running_sandbox(test: impl AsyncFnOnce(Handle)) {
    run(0, async |sandbox, _owner| {
        call(&sandbox, create(SANDBOX_ID, "/nonexistent")).await.unwrap();
        call(&sandbox, to_init(ProcessRequest::Start)).await.unwrap();
        world(|world| world.has_unsaved_files = true);
        test(sandbox).await;
    });
}

fn exec_id() -> ProcessId {
    ProcessId::Exec("a".into())
}

fn to_exec(request: ProcessRequest) -> Request {
    Request::Process(exec_id(), request)
}

fn diff(checkpoint: Option<&str>) -> Request {
    let query = ChangesQuery { checkpoint: checkpoint.map(Into::into), ..ChangesQuery::default() };
    Request::Storage(StorageRequest::ReadChanges(query))
}

#[test]
fn a_kill_cancels_work_that_waits_for_a_lock_and_the_files_are_saved() {
    for request in [diff(Some("locked")), Request::Rollback("locked".into())] {
        with_running_sandbox(async |sandbox| {
            world(|world| world.are_checkpoints_locked = true);
            let stalled = call(&sandbox, request);
            sleep(Duration::from_secs(1)).await;
            let killed_at = Instant::now();
            call(&sandbox, to_init(kill(libc::SIGKILL))).await.unwrap();
            assert_eq!(wait(&sandbox, &ProcessId::Init).await, KILLED);
            assert!(killed_at.elapsed() < Duration::from_secs(1));
            assert_eq!(stalled.await.err().unwrap().to_string(), "the task is stopping");
            assert_eq!(sandbox.status().failure, "");
            assert!(!world(|world| world.has_unsaved_files));
        });
    }
}

#[test]
fn an_exec_runs_and_exits_while_changes_are_read() {
    with_running_sandbox(async |sandbox| {
        let began_at = Instant::now();
        let reading = call(&sandbox, diff(None));
        call(&sandbox, to_exec(exec())).await.unwrap();
        call(&sandbox, to_exec(ProcessRequest::Start)).await.unwrap();
        // The pause has to wait for the read, and the exit and the statistics do not wait for the pause.
        let pausing = call(&sandbox, Request::Pause);
        tell_guest(GuestCommand::Exit(INIT + 1, 7));
        assert_eq!(wait(&sandbox, &exec_id()).await, 7);
        call(&sandbox, Request::Refresh(StatsScope::Pids)).await.unwrap();
        assert_eq!(sandbox.container_status(|container| container.guest_pids.clone()).unwrap(), [INIT]);
        assert!(began_at.elapsed() < READ_DURATION);
        assert!(reading.await.is_ok() && pausing.await.is_ok());
    });
}

#[test]
fn an_exit_while_a_guest_is_being_replaced_ends_the_old_guest_and_never_the_new_one() {
    for request in [Request::Rollback("any".into()), Request::Reset] {
        with_running_sandbox(async |sandbox| {
            let replacing = call(&sandbox, request);
            // By now the replacement has been admitted, and it is not yet past its checks.
            sleep(Duration::from_millis(500)).await;
            tell_guest(GuestCommand::Exit(INIT, 3));
            assert_eq!(replacing.await.err().unwrap().to_string(), "process already finished");
            assert_eq!(wait(&sandbox, &ProcessId::Init).await, 3);
            assert_eq!(world(|world| (world.restores, world.has_unsaved_files)), (1, false));
        });
    }
}

#[test]
fn a_crash_of_the_old_guest_during_a_rollback_does_not_end_the_new_one() {
    with_running_sandbox(async |sandbox| {
        let rolling_back = call(&sandbox, Request::Rollback("any".into()));
        sleep(Duration::from_millis(500)).await;
        tell_guest(GuestCommand::Crash);
        rolling_back.await.unwrap();
        sleep(Duration::from_secs(1)).await;
        assert_eq!(sandbox.status().phase, Phase::Running);
    });
}

#[test]
fn an_exec_whose_start_timed_out_does_not_run_on() {
    with_running_sandbox(async |sandbox| {
        call(&sandbox, to_exec(exec())).await.unwrap();
        tell_guest(GuestCommand::Stall(GUEST_TIMEOUT + Duration::from_secs(1)));
        assert!(call(&sandbox, to_exec(ProcessRequest::Start)).await.is_err());
        sleep(Duration::from_secs(2)).await;
        assert_eq!(world(|world| Vec::from_iter(world.processes.clone())), [INIT]);
        assert!(call(&sandbox, to_exec(ProcessRequest::Start)).await.is_err());
        call(&sandbox, to_exec(ProcessRequest::Delete)).await.unwrap();
    });
}

#[test]
fn an_exec_that_never_started_is_deleted_with_status_0() {
    for container_stops in [false, true] {
        with_running_sandbox(async |sandbox| {
            call(&sandbox, to_exec(exec())).await.unwrap();
            if container_stops {
                tell_guest(GuestCommand::Exit(INIT, 3));
                wait(&sandbox, &ProcessId::Init).await;
            }
            let Ok(Response::Process(deleted)) = call(&sandbox, to_exec(ProcessRequest::Delete)).await else {
                panic!("the delete failed")
            };
            assert!(matches!(deleted.state, ProcessState::Stopped(exit) if exit.status == 0));
        });
    }
}

#[test]
fn an_idle_sandbox_goes_into_standby_and_a_packet_wakes_it() {
    with_running_sandbox(async |sandbox| {
        sleep(STANDBY_AFTER - Duration::from_millis(100)).await;
        assert_eq!(sandbox.status().phase, Phase::Running);
        sleep(Duration::from_secs(2)).await;
        assert_eq!((sandbox.status().phase, world(|world| world.vms)), (Phase::Standby, 0));

        world(|world| world.packet.notify_one());
        sleep(Duration::from_secs(1)).await;
        assert_eq!(sandbox.status().phase, Phase::Running);
        assert_eq!(sandbox.status().last_wake.as_ref().unwrap().reason, WakeReason::Packet);
    });
}

#[test]
fn a_kill_of_a_guest_that_never_answers_ends_the_task_after_the_timeout() {
    with_running_sandbox(async |sandbox| {
        tell_guest(GuestCommand::Stall(Duration::MAX));
        let killed_at = Instant::now();
        call(&sandbox, to_init(kill(libc::SIGKILL))).await.unwrap();
        assert_eq!(wait(&sandbox, &ProcessId::Init).await, KILLED);
        assert_eq!(killed_at.elapsed().as_secs(), GUEST_TIMEOUT.as_secs());
        assert_eq!(sandbox.status().failure, "the guest did not carry out SIGKILL in time");
    });
}

#[test]
fn a_read_of_changes_is_finished_although_the_init_process_exits_meanwhile() {
    with_running_sandbox(async |sandbox| {
        let reading = call(&sandbox, diff(None));
        sleep(READ_DURATION / 2).await;
        tell_guest(GuestCommand::Exit(INIT, 3));
        assert!(matches!(reading.await, Ok(Response::Changes(_))));
        assert_eq!(wait(&sandbox, &ProcessId::Init).await, 3);
    });
}

#[test]
fn the_first_metrics_wait_for_a_transition_because_no_earlier_ones_are_known() {
    with_running_sandbox(async |sandbox| {
        let resizing =
            call(&sandbox, Request::Resize(crate::NewSizes { upper: "64m".into(), ..Default::default() }));
        call(&sandbox, Request::Refresh(StatsScope::Metrics)).await.unwrap();
        assert!(sandbox.container_status(|container| !container.cgroup_files.is_empty()).unwrap());
        resizing.await.unwrap();
    });
}

#[test]
fn before_a_shutdown_of_the_host_a_sandbox_sleeps_and_no_packet_wakes_it() {
    for earlier in [Request::Wake, Request::Standby, Request::Pause] {
        with_running_sandbox(async |sandbox| {
            call(&sandbox, earlier).await.unwrap();
            prepare_for_host_shutdown(&sandbox).await.unwrap();
            world(|world| world.packet.notify_one());
            sleep(Duration::from_secs(10)).await;
            assert_eq!(sandbox.status().phase, Phase::Paused);
            assert!(world(|world| world.has_suspended_vm));
        });
    }
}

#[test]
fn before_a_shutdown_of_the_host_a_sandbox_that_cannot_sleep_is_stopped_and_saved() {
    with_running_sandbox(async |sandbox| {
        world(|world| world.do_suspends_fail = true);
        let error = prepare_for_host_shutdown(&sandbox).await.unwrap_err().to_string();
        assert!(error.starts_with("the task was stopped, because it could not be put to sleep"), "{error}");
        assert!(!world(|world| world.has_unsaved_files));
    });
}
