//! Every integration test, in one binary so that it links once.

mod bad_input;
mod calendar_anchors;
mod concurrency;
mod damaged_state;
mod differential;
mod event_log;
mod file_store;
mod formats;
mod http;
mod limit_for;
mod limit_text;
mod memory;
mod metrics;
mod oracles;
mod outgoing;
mod permits;
mod policy;
mod redis_store;
mod scopes;
mod shared_memory;
mod support;
mod tower;
mod usage;
mod vectors;
mod waiting;
mod waiting_model;
