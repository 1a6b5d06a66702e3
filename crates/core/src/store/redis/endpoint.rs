//! A store's configuration, with this process's client of it.

use std::sync::Arc;

use super::client::Client;
use super::config::Config;
use crate::error::Result;
use crate::runtime::fork::PerProcess;

pub(super) struct Endpoint {
    pub config: Arc<Config>,
    pub client: PerProcess<Client>,
}

impl Endpoint {
    pub fn get_client(&self) -> Result<Arc<Client>> {
        self.client.try_get(|| Client::new(&self.config))
    }
}
