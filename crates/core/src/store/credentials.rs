//! Credentials that a callback supplies for each new connection.

use std::fmt;
use std::sync::Arc;

pub(crate) type CallbackError = Box<dyn std::error::Error + Send + Sync>;

/// The result of a [`credentials`](crate::StoreBuilder::credentials) callback.
#[derive(Clone)]
#[cfg_attr(not(feature = "redis"), allow(dead_code))]
pub struct Credentials {
    pub(crate) user: Option<String>,
    pub(crate) password: String,
}

impl Credentials {
    /// A password or token, for the URL's user or else the default user.
    pub fn new(password: impl Into<String>) -> Self {
        Self { user: None, password: password.into() }
    }

    /// Replaces the URL's user.
    #[must_use]
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("user", &self.user).finish_non_exhaustive()
    }
}

/// Compared by identity, so that stores with different callbacks share no connection.
#[derive(Clone)]
pub(crate) struct CredentialsCallback(
    pub Arc<dyn Fn() -> Result<Credentials, CallbackError> + Send + Sync>,
);

impl PartialEq for CredentialsCallback {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
