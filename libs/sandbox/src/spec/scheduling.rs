//! Translates a process's scheduling policy and I/O priority.

use oci_spec::runtime::{
    self as oci, IOPriorityClass, LinuxIOPriority, LinuxSchedulerFlag, LinuxSchedulerPolicy,
};
use smolder_proto::Scheduler;

use crate::error::{Error, Result};

pub(super) fn scheduler(spec: &oci::Scheduler) -> Result<Scheduler> {
    let nice = spec.nice().unwrap_or(0);
    if !(-20..=19).contains(&nice) {
        return Err(Error::Invalid(format!("the nice value {nice} is not from -20 to 19")));
    }
    let priority = spec.priority().unwrap_or(0).try_into();
    Ok(Scheduler {
        policy: policy_number(*spec.policy()),
        flags: spec.flags().iter().flatten().fold(0, |flags, &flag| flags | flag_bit(flag)),
        nice,
        priority: priority.map_err(|_| Error::invalid("the scheduling priority is negative"))?,
        runtime: spec.runtime().unwrap_or(0),
        deadline: spec.deadline().unwrap_or(0),
        period: spec.period().unwrap_or(0),
    })
}

/// Returns the number by which `sched_setattr` knows a policy.
fn policy_number(policy: LinuxSchedulerPolicy) -> u32 {
    use LinuxSchedulerPolicy::*;
    match policy {
        SchedOther => 0,
        SchedFifo => 1,
        SchedRr => 2,
        SchedBatch => 3,
        SchedIso => 4,
        SchedIdle => 5,
        SchedDeadline => 6,
    }
}

/// Returns the bit by which `sched_setattr` knows a flag.
fn flag_bit(flag: LinuxSchedulerFlag) -> u64 {
    use LinuxSchedulerFlag::*;
    match flag {
        SchedResetOnFork => 0x01,
        SchedFlagReclaim => 0x02,
        SchedFlagDLOverrun => 0x04,
        SchedFlagKeepPolicy => 0x08,
        SchedFlagKeepParams => 0x10,
        SchedFlagUtilClampMin => 0x20,
        SchedFlagUtilClampMax => 0x40,
    }
}

/// Returns the argument of `ioprio_set`, which has the class above the level.
pub(super) fn io_priority(spec: &LinuxIOPriority) -> Result<u32> {
    const CLASS_SHIFT: u32 = 13;
    let class = match spec.class() {
        IOPriorityClass::IoprioClassRt => 1,
        IOPriorityClass::IoprioClassBe => 2,
        IOPriorityClass::IoprioClassIdle => 3,
    };
    match u32::try_from(spec.priority()) {
        Ok(level @ 0..=7) => Ok(class << CLASS_SHIFT | level),
        _ => Err(Error::Invalid(format!("the I/O priority {} is not from 0 to 7", spec.priority()))),
    }
}
