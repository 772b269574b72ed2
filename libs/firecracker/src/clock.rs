//! Whether KVM can advance a guest's clocks by the time for which the guest has slept.

use std::fs;

use crate::version::Version;

/// Why the clocks of a guest stand still while it sleeps.
#[derive(Debug, thiserror::Error)]
pub enum ClockLimitation {
    /// KVM records the host's time in a snapshot only from Linux 5.16.
    #[error("the host's kernel is older than 5.16")]
    OldKernel,
    /// KVM records the host's time in a snapshot only if the host's clock is based on the TSC.
    #[error("the host's clock source is {0}, and not the TSC")]
    ClockSource(String),
}

/// Fails if this host's KVM cannot advance a restored guest's clocks.
pub fn check_clock_advances() -> Result<(), ClockLimitation> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    if Version::find_in(&read("/proc/sys/kernel/osrelease")).is_some_and(|kernel| kernel < Version(5, 16, 0))
    {
        return Err(ClockLimitation::OldKernel);
    }
    match read("/sys/devices/system/clocksource/clocksource0/current_clocksource").trim() {
        "tsc" | "hyperv_clocksource_tsc_page" => Ok(()),
        other => Err(ClockLimitation::ClockSource(other.into())),
    }
}
