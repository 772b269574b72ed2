//! Keeps a stalled process from sending a request that was only safe while the process held a lock.
//!
//! S3 refuses a request whose signature is too old. A request that is signed before a deadline therefore takes effect within
//! [`SIGNATURE_LIFETIME`] of that deadline, or never. The HTTP client here checks the deadline after the request has been signed.

use std::time::{Duration, SystemTime};

use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};

use crate::error::Error;

/// S3 accepts a signature whose time is within 15 minutes of its own clock. A host whose clock is that far ahead gets twice as long.
pub const SIGNATURE_LIFETIME: Duration = Duration::from_secs(if cfg!(test) { 5 } else { 30 * 60 });

tokio::task_local! {
    static DEADLINE: SystemTime;
}

/// Runs `work`, whose requests fail without being sent once `deadline` has passed.
pub async fn until<T>(deadline: SystemTime, work: impl Future<Output = T>) -> T {
    DEADLINE.scope(deadline, work).await
}

/// Makes the HTTP clients that [`until`] applies to.
#[derive(Debug)]
pub struct Connector;

#[derive(Debug)]
struct Client(HttpClient);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Client(ReqwestConnector::default().connect(options)?)))
    }
}

#[async_trait::async_trait]
impl HttpService for Client {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if DEADLINE.try_get().is_ok_and(|deadline| SystemTime::now() > deadline) {
            return Err(HttpError::new(HttpErrorKind::Unknown, Error::LockLost));
        }
        self.0.execute(request).await
    }
}
