//! Applies and lifts the rate limiters of one Firecracker process.

use std::time::Duration;

use smolder_firecracker::models::RateLimiter;
use smolder_firecracker::{Api, ApiError};
use tokio::sync::{mpsc, oneshot};

use super::rates::{Device, Limited};
use crate::error::{Error, Result};
use crate::task::with_timeout;

/// The handle of a task that changes the limiters, in the order in which it is asked to. The default is for a VM without limits.
///
/// The task has its own connection to Firecracker. A change therefore goes on even if nobody waits for its result.
#[derive(Default)]
pub(super) struct Throttle {
    changes: Option<mpsc::UnboundedSender<Change>>,
    timeout: Duration,
}

struct Change {
    limited: Limited,
    result: oneshot::Sender<Result<(), ApiError>>,
}

impl Throttle {
    /// Starts the task, which ends when the handle is dropped. No limiter is applied yet.
    ///
    /// `api` must have no timeout, because a request that timed out would close its connection, and no later change could be made.
    /// `timeout` is how long [`Self::set`] waits.
    pub fn start(mut api: Api, limiters: Vec<(Device, RateLimiter)>, timeout: Duration) -> Self {
        let (sender, mut changes) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut is_applied = vec![false; limiters.len()];
            while let Some(Change { limited, result }) = changes.recv().await {
                let changed = set_limiters(&mut api, &limiters, &mut is_applied, limited).await;
                // If nobody waits for the result, only Firecracker's refusals are logged. Other errors mean that it has ended.
                if let Err(Err(error @ ApiError::Fault(_))) = result.send(changed) {
                    tracing::error!("cannot change the rate limits: {}", Error::from(error));
                }
            }
        });
        Self { changes: Some(sender), timeout }
    }

    /// Limits these devices and no others. The change is queued before the future is polled.
    pub fn set(&self, limited: Limited) -> impl Future<Output = Result<()>> + use<> {
        let changed = self.changes.as_ref().map(|changes| {
            let (result, changed) = oneshot::channel();
            let _ = changes.send(Change { limited, result });
            changed
        });
        let timeout = self.timeout;
        async move {
            let Some(changed) = changed else { return Ok(()) };
            let changed = async { Ok(changed.await.expect("the task answers every change")?) };
            with_timeout(timeout, "changing the rate limits", changed).await
        }
    }
}

/// A new limiter has a full bucket, so a device whose limit is already as it should be is left alone.
async fn set_limiters(
    api: &mut Api,
    limiters: &[(Device, RateLimiter)],
    is_applied: &mut [bool],
    limited: Limited,
) -> Result<(), ApiError> {
    for ((device, limiter), is_applied) in limiters.iter().zip(is_applied) {
        let is_wanted = limited.includes(device);
        if is_wanted == *is_applied {
            continue;
        }
        let limiter = if is_wanted { *limiter } else { RateLimiter::default() };
        match device {
            Device::Disk(name) => api.limit_drive(name, limiter).await?,
            Device::Nic(name) => api.limit_network_interface(name, limiter).await?,
        }
        *is_applied = is_wanted;
    }
    Ok(())
}
