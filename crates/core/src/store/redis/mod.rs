//! The Redis store. Calls that are queued together share one script call.
//!
//! `client` submits jobs to the `dispatcher`, a task of the process's reactor, which routes them to
//! a `node` for each master. Connection setup and topology queries block, on short-lived threads.

mod blocking;
mod client;
mod config;
mod connection;
mod cross_slot;
mod discovery;
mod dispatcher;
mod endpoint;
mod error;
mod events;
mod handshake;
mod health;
mod inspector;
mod job;
mod keys;
mod limits;
mod node;
mod pipeline;
mod queue;
mod resp;
mod scan;
mod script;
mod tls;
mod topology;
mod transport;
mod url_options;
mod values;

use std::sync::{Arc, LazyLock};

use super::backend::{Backend, EventRequest, KeyPage, SharingScope, StoreSettings};
use super::inspector::Inspector;
use super::operation::{IoMode, Operation, StoreItem, StoreResponses};
use crate::algorithm::event_log::EventResult;
use crate::runtime::fork::PerProcess;
use crate::runtime::log::{Level, log};
use crate::{Error, Result};
use config::Config;
use endpoint::Endpoint;
use events::EventLogRequest;
use job::{Request, Response};
use keys::KeyPrefix;
use limits::{LimitRequest, OwnedItem};
use scan::Scanner;

pub(crate) struct RedisBackend {
    endpoint: Endpoint,
    scanner: PerProcess<Scanner>,
}

impl RedisBackend {
    pub fn open(settings: &StoreSettings) -> Result<Arc<Self>> {
        if settings.max_bytes.is_some() {
            return Err(Error::config(
                "max_bytes does not apply to Redis: set maxmemory on the server",
            ));
        }
        // `fork` waits for a store that is being opened. If it interrupted this initialization in a
        // call instead, the child would wait for it for ever.
        LazyLock::force(&limits::SCRIPT);
        LazyLock::force(&events::SCRIPT);
        LazyLock::force(&values::SCRIPT);
        Ok(Arc::new(Self {
            endpoint: Endpoint {
                config: Arc::new(Config::parse(settings)?),
                client: PerProcess::new(),
            },
            scanner: PerProcess::new(),
        }))
    }
}

fn build_request(operation: &Operation, items: &[StoreItem<'_, KeyPrefix>]) -> LimitRequest {
    let to_owned = |item: &StoreItem<'_, KeyPrefix>| OwnedItem {
        key: item.keyspace.format_key(item.key, ""),
        limit: item.limit.clone(),
        params: item.params,
    };
    LimitRequest { operation: operation.clone(), items: items.iter().map(to_owned).collect() }
}

impl Backend for RedisBackend {
    type Keyspace = KeyPrefix;

    fn get_sharing_scope(&self) -> SharingScope {
        SharingScope::Network
    }

    fn open_keyspace(self: &Arc<Self>, prefix: &str, name: &str) -> Arc<KeyPrefix> {
        Arc::new(KeyPrefix::new(prefix, name))
    }

    async fn execute(
        &self,
        operation: &Operation,
        items: &[StoreItem<'_, KeyPrefix>],
        io_mode: IoMode,
    ) -> Result<StoreResponses> {
        let _pause_guard = self.endpoint.config.clock.manual().map(|clock| clock.pause());
        cross_slot::execute_request(
            &*self.endpoint.get_client()?,
            build_request(operation, items),
            io_mode,
        )
        .await
    }

    fn execute_detached(&self, operation: &Operation, item: StoreItem<'_, KeyPrefix>) {
        match self.endpoint.get_client() {
            Ok(client) => client.send_detached(Request::Limits(build_request(operation, &[item]))),
            Err(error) => log(Level::Warning, &error.to_string()),
        }
    }

    async fn execute_event_operation(
        &self,
        keyspace: &KeyPrefix,
        request: EventRequest<'_>,
        io_mode: IoMode,
    ) -> Result<EventResult> {
        let EventRequest { key, list_configs, operation } = request;
        let suffixes = [&format!(":events:{}", list_configs[0].ttl), ":kinds"];
        let keys = suffixes.map(|suffix| keyspace.format_key(key, suffix));
        let request = EventLogRequest { keys, list_configs: list_configs.clone(), operation };
        match self.endpoint.get_client()?.call(Request::Events(request), io_mode).await? {
            (_, Response::Events(result)) => Ok(result),
            _ => unreachable!("an event request has only an event response"),
        }
    }

    async fn scan_keys(
        &self,
        keyspace: &KeyPrefix,
        cursor: &[u8],
        max_count: usize,
    ) -> Result<KeyPage> {
        let scanner = self.scanner.get(Scanner::default);
        let page = scanner
            .scan_page(self.endpoint.config.clone(), keyspace.clone(), cursor, max_count)
            .await;
        page.map_err(|cause| self.endpoint.config.build_error(cause))
    }

    fn get_inspector(&self) -> Option<&dyn Inspector> {
        Some(&self.endpoint)
    }

    fn close(&self) {
        self.endpoint.client.current().into_iter().for_each(|client| client.close());
    }
}
