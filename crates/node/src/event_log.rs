//! The event log's calls. Each leaves its reply, or its call id, in the call buffer.

use napi_derive::napi;
use paceline::{EventLog, NewEvent};

use crate::convert::{Result, to_js_error, to_system_time, to_unix_ms};
use crate::engine::{Engine, Reply};
use crate::store::NativeStore;

/// An exact limit on events that have ids.
#[napi]
pub struct NativeEventLog {
    log: EventLog,
}

#[napi]
impl NativeEventLog {
    /// `kinds` pairs each kind with its limit.
    #[napi(constructor, catch_unwind)]
    pub fn new(
        engine: &Engine,
        limit: String,
        kinds: Vec<(String, String)>,
        name: Option<String>,
        store: Option<&NativeStore>,
        pool_identity: Option<String>,
    ) -> Result<Self> {
        let mut builder = EventLog::builder(limit).scope(engine.state.scope.clone());
        for (kind, limit) in kinds {
            builder = builder.kind(&kind, limit);
        }
        if let Some(name) = &name {
            builder = builder.name(name);
        }
        if let Some(identity) = &pool_identity {
            builder = builder.pool_identity(identity);
        }
        if let Some(store) = store {
            builder = builder.store(store.store.clone());
        }
        Ok(Self { log: builder.build().map_err(to_js_error)? })
    }

    /// Records an event if the limits allow it.
    #[napi(catch_unwind)]
    pub fn add(
        &self,
        engine: &Engine,
        key: String,
        id: String,
        kind: Option<String>,
        at_ms: Option<f64>,
    ) {
        let log = self.log.clone();
        engine.state.spawn(async move {
            let mut event = NewEvent::new(&id);
            if let Some(kind) = &kind {
                event = event.kind(kind);
            }
            if let Some(ms) = at_ms {
                event = event.at(to_system_time(ms));
            }
            let added = log.add_async(&key, event).await?;
            Ok(Reply::Added(*added, added.counted()))
        });
    }

    /// Lists the events in the window, for `take_events`.
    #[napi(catch_unwind)]
    pub fn recent(&self, engine: &Engine, key: String, kind: Option<String>) {
        let log = self.log.clone();
        engine.state.spawn(async move {
            let events = log.recent_async(&key, kind.as_deref()).await?.into_iter();
            let rows = events.map(|event| (event.id, event.kind, to_unix_ms(event.at)));
            Ok(Reply::from_value(Vec::from_iter(rows)))
        });
    }

    /// Removes an event.
    #[napi(catch_unwind)]
    pub fn remove(&self, engine: &Engine, key: String, id: String) {
        let log = self.log.clone();
        engine.state.spawn(async move { log.remove_async(&key, &id).await.map(Reply::Flag) });
    }
}

/// The id, kind and Unix time of each event in the latest reply.
#[napi(catch_unwind)]
pub fn take_events(engine: &Engine) -> Vec<(String, Option<String>, f64)> {
    engine.state.take_value()
}
