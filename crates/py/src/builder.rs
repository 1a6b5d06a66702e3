//! Builds core limiters, from options or from a policy file.

use std::path::PathBuf;

use paceline::testing::Scope;
use paceline::{Builder, Verdict};
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::caller;
use crate::errors::{build_type_error, to_py_error};
use crate::store::StoreOption;
use crate::types::Decision;
use crate::values::{extract_duration, extract_size, extract_str};

/// A core limiter, as the argument of the native `Limiter` constructor.
#[pyclass(frozen, module = "paceline._native")]
pub struct LimiterHandle {
    pub core: paceline::Limiter,
    pub has_callbacks: bool,
}

#[pyfunction]
pub fn build_limiter(
    limit: &Bound<'_, PyAny>,
    options: &Bound<'_, PyDict>,
) -> PyResult<LimiterHandle> {
    build_with_options(paceline::Limiter::builder(extract_str("limit", limit)?), options)
}

/// `options` are those of `Limiter`, except that `limit_for` is a weak reference to a `LookupRunner`
/// and `on_refusal` one to a `RefusalNotifier`.
fn build_with_options(
    mut builder: Builder,
    options: &Bound<'_, PyDict>,
) -> PyResult<LimiterHandle> {
    let mut has_callbacks = false;
    for (option, value) in options {
        let option = option.extract::<&str>()?;
        builder = match option {
            "on_store_error" => {
                builder.on_store_error(extract_str(option, &value)?.parse().map_err(to_py_error)?)
            }
            "lease" => builder.lease(
                value.extract().map_err(|_| build_type_error("lease must be a bool", &value))?,
            ),
            _ if value.is_none() => builder,
            "name" => builder.name(extract_str(option, &value)?),
            "store" => builder.store(value.extract::<StoreOption>()?.0),
            "block_for" => builder.block_for(extract_duration(option, &value)?),
            "limit_ttl" => builder.limit_ttl(extract_duration(option, &value)?),
            "limit_timeout" => builder.limit_timeout(extract_duration(option, &value)?),
            "permit_ttl" => builder.permit_ttl(extract_duration(option, &value)?),
            "max_waiting" => builder.max_waiting(extract_size(option, &value)?),
            "on_refusal" => {
                has_callbacks = true;
                let notifier = value.unbind();
                builder.on_refusal(move |key, verdict| notify_refusal(&notifier, key, *verdict))
            }
            "limit_for" => {
                has_callbacks = true;
                let runner = value.unbind();
                builder.limit_for_with(move |key, responder| start_lookup(&runner, key, responder))
            }
            _ => return Err(PyTypeError::new_err(format!("unknown option {option:?}"))),
        };
    }
    Ok(LimiterHandle { core: builder.build().map_err(to_py_error)?, has_callbacks })
}

/// Runs on the calling Python thread, which may have detached. Dropping `responder` fails the lookup.
fn start_lookup(lookup_runner: &Py<PyAny>, key: &str, responder: paceline::Answer) {
    Python::try_attach(|py| {
        let responder = LookupResponder(Mutex::new(Some(responder)));
        let arguments = (key, responder, !caller::is_polling(), caller::get_context(py));
        if let Err(error) = lookup_runner.bind(py).call0().and_then(|start| start.call1(arguments))
        {
            error.write_unraisable(py, None);
        }
    });
}

fn notify_refusal(notifier: &Py<PyAny>, key: &str, verdict: Verdict) {
    Python::try_attach(|py| {
        let arguments = (key, Decision::new(verdict, None), caller::get_context(py));
        if let Err(error) = notifier.bind(py).call0().and_then(|notify| notify.call1(arguments)) {
            error.write_unraisable(py, None);
        }
    });
}

/// Receives the result of one `limit_for` lookup.
#[pyclass(frozen, module = "paceline._native")]
pub struct LookupResponder(Mutex<Option<paceline::Answer>>);

#[pymethods]
impl LookupResponder {
    fn send_limit(&self, limit: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let limit = limit.map(|limit| extract_str("the result of limit_for", limit)).transpose()?;
        self.send_result(Ok(limit.map(String::from)));
        Ok(())
    }

    fn send_error(&self, cause: String) {
        self.send_result(Err(cause));
    }
}

impl LookupResponder {
    fn send_result(&self, result: Result<Option<String>, String>) {
        let responder = self.0.lock().take();
        if let Some(responder) = responder {
            responder.send(result);
        }
    }
}

#[pyclass(frozen, module = "paceline._native")]
pub struct Policy(paceline::Policy);

#[pymethods]
impl Policy {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, store: Option<StoreOption>) -> PyResult<Self> {
        let store = store.map(|StoreOption(store)| store);
        let policy = py.detach(|| paceline::Policy::load_with(path, store, Scope::global()));
        policy.map(Self).map_err(to_py_error)
    }

    fn create_limiter(
        &self,
        name: &Bound<'_, PyAny>,
        options: &Bound<'_, PyDict>,
    ) -> PyResult<LimiterHandle> {
        build_with_options(
            self.0.builder(extract_str("name", name)?).map_err(to_py_error)?,
            options,
        )
    }
}
