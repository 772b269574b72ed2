//! Keeps a stalled process from sending a request that was only safe while the process held a lock.
//!
//! S3 refuses a request whose signature is too old. A request that is signed before a deadline therefore takes effect within
//! [`SIGNATURE_LIFETIME`] of that deadline, or never. The HTTP client here checks the deadline after the request has been signed.

use std::cell::Cell;
use std::time::{Duration, SystemTime};

use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};

use crate::error::Error;

/// S3 accepts a signature whose time is within 15 minutes of its own clock. A host whose clock is that far ahead gets twice as long.
pub const SIGNATURE_LIFETIME: Duration = Duration::from_secs(if cfg!(test) { 5 } else { 30 * 60 });

struct Scope {
    deadline: SystemTime,
    has_unanswered: Cell<bool>,
}

tokio::task_local! {
    static SCOPE: Scope;
}

/// Runs `work`, whose requests fail without being sent once `deadline` has passed. If any attempt at a request gets no answer, this fails
/// with [`Error::Unanswered`] even if a later attempt succeeds, because the server could still carry out the first.
pub async fn until<T, E: Into<Error>>(
    deadline: SystemTime,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, Error> {
    let checked = async {
        let outcome = work.await.map_err(Into::into);
        if SCOPE.with(|scope| scope.has_unanswered.get()) { Err(Error::Unanswered) } else { outcome }
    };
    SCOPE.scope(Scope { deadline, has_unanswered: false.into() }, checked).await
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
        if SCOPE.try_with(|scope| SystemTime::now() > scope.deadline) == Ok(true) {
            return Err(HttpError::new(HttpErrorKind::Unknown, Error::LockLost));
        }
        let response = self.0.execute(request).await;
        if response.as_ref().is_err_and(|error| error.kind() != HttpErrorKind::Connect) {
            let _ = SCOPE.try_with(|scope| scope.has_unanswered.set(true));
        }
        response
    }
}
