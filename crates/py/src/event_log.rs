//! The calls behind `paceline.EventLog`.

use pyo3::prelude::*;

use crate::errors::to_py_error;
use crate::operation::Operation;
use crate::pending_call::PendingCall;
use crate::store::StoreOption;
use crate::types::EventReference;
use crate::values::{self, Key};

#[pyclass(frozen, module = "paceline._native")]
pub struct EventLog {
    core: paceline::EventLog,
    #[pyo3(get)]
    is_on_shared_store: bool,
}

#[pymethods]
impl EventLog {
    #[new]
    fn new(
        limit: &Bound<'_, PyAny>,
        kinds: Vec<(Bound<'_, PyAny>, Bound<'_, PyAny>)>,
        name: Option<&Bound<'_, PyAny>>,
        store: Option<StoreOption>,
    ) -> PyResult<Self> {
        let mut builder = paceline::EventLog::builder(values::extract_str("limit", limit)?);
        for (kind, limit) in &kinds {
            builder = builder.kind(
                values::extract_str("kind", kind)?,
                values::extract_str("a limit in kinds", limit)?,
            );
        }
        if let Some(name) = name {
            builder = builder.name(values::extract_str("name", name)?);
        }
        let is_on_shared_store = store.as_ref().is_some_and(|StoreOption(store)| store.is_shared());
        if let Some(StoreOption(store)) = store {
            builder = builder.store(store);
        }
        Ok(Self { core: builder.build().map_err(to_py_error)?, is_on_shared_store })
    }

    fn set_pool_identity(&self, py: Python<'_>, identity: &str) {
        py.detach(|| self.core.set_pool_identity(identity));
    }

    fn add(
        &self,
        key: Key<'_>,
        id: Key<'_>,
        kind: Option<&Bound<'_, PyAny>>,
        at: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<PendingCall> {
        let at = at.map(|at| values::extract_timestamp("at", at)).transpose()?;
        Ok(PendingCall::new(Operation::Add(self.build_reference(key, id), extract_kind(kind)?, at)))
    }

    fn recent(&self, key: Key<'_>, kind: Option<&Bound<'_, PyAny>>) -> PyResult<PendingCall> {
        Ok(PendingCall::new(Operation::Recent(
            self.core.clone(),
            key.into_string(),
            extract_kind(kind)?,
        )))
    }

    fn remove(&self, key: Key<'_>, id: Key<'_>) -> PendingCall {
        PendingCall::new(Operation::Remove(self.build_reference(key, id)))
    }
}

impl EventLog {
    fn build_reference(&self, key: Key<'_>, id: Key<'_>) -> Box<EventReference> {
        Box::new(EventReference {
            log: self.core.clone(),
            key: key.into_string(),
            id: id.into_string(),
        })
    }
}

fn extract_kind(kind: Option<&Bound<'_, PyAny>>) -> PyResult<Option<String>> {
    kind.map(|kind| values::extract_str("kind", kind).map(String::from)).transpose()
}
