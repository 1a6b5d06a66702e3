//! `paceline._native`: converts values and errors between Python and the core.

mod batch;
mod builder;
mod callbacks;
mod caller;
mod client;
mod command;
mod decision;
mod driver;
mod errors;
mod event_log;
mod http;
mod limiter;
mod logs;
mod object_cache;
mod operation;
mod pending_call;
mod permit;
mod pool;
mod store;
mod testing;
mod types;
mod values;

#[pyo3::pymodule(name = "_native", gil_used = true)]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        batch::{acquire_all, acquire_permit_all, try_acquire_all},
        builder::{LimiterHandle, LookupResponder, Policy, build_limiter},
        callbacks::register_wait_callbacks,
        client::{ClientPolicy, OutgoingRequest, format_host_key},
        command::run_command,
        driver::Driver,
        event_log::EventLog,
        http::{
            HttpPolicy, RequestContext, SendWithHeaders, convert_key, decode_asgi_headers,
            format_route_name, normalize_method,
        },
        limiter::{check_cost, check_timeout},
        logs::{call_at_next_flush, flush},
        pending_call::PendingCall,
        pool::{join_pool, remove_ended_pools},
        store::{ManualClock, Store},
        testing::{ScopeGuard, disabled, isolated},
        types::{Decision, Decisions, Limiter, PermitHandle},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::callbacks::check_single_interpreter(module.py())?;
        crate::logs::install_sink();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
