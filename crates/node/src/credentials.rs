//! Passes the results of a store's `credentials` function to the thread that is connecting.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use napi_derive::napi;
use paceline::Credentials;

/// Bounds the life of a connecting thread whose function never settles.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

/// Receives one result of the function.
#[napi]
pub struct CredentialsResponder {
    sender: Sender<Result<Credentials, String>>,
}

#[napi]
impl CredentialsResponder {
    /// Supplies the credentials.
    #[napi(catch_unwind)]
    pub fn resolve(&self, password: String, username: Option<String>) {
        let credentials = Credentials::new(&password);
        self.send(Ok(username.as_deref().into_iter().fold(credentials, Credentials::user)));
    }

    /// Fails the connection attempt.
    #[napi(catch_unwind)]
    pub fn reject(&self, message: String) {
        self.send(Err(message));
    }

    fn send(&self, result: Result<Credentials, String>) {
        // The receiver is gone if the request timed out.
        let _ = self.sender.send(result);
    }
}

/// Passes a responder to `start_request`, and blocks until it is used.
pub fn request_credentials(
    start_request: impl FnOnce(CredentialsResponder),
) -> Result<Credentials, String> {
    let (sender, receiver) = mpsc::channel();
    start_request(CredentialsResponder { sender });
    let result = receiver.recv_timeout(RESPONSE_TIMEOUT);
    result.map_err(|_| format!("it did not settle within {RESPONSE_TIMEOUT:?}"))?
}
