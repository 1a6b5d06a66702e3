//! The methods of `PermitHandle`.

use pyo3::prelude::*;

use crate::logs;
use crate::pending_call::find_gevent_wait;
use crate::types::{Decision, Decisions, PermitHandle};

#[pymethods]
impl PermitHandle {
    /// The `Decision` of a single item, or else the `Decisions`.
    #[getter]
    fn decision(&self, py: Python<'_>) -> Py<Decision> {
        let decisions = self.decisions.bind(py);
        match decisions.get().0.as_slice() {
            [only] => only.clone_ref(py),
            _ => decisions.as_super().clone().unbind(),
        }
    }

    #[getter]
    fn decisions(&self) -> &Py<Decisions> {
        &self.decisions
    }

    #[getter]
    fn lost(&self, py: Python<'_>) -> bool {
        let is_lost = self.core.is_lost();
        logs::flush(py);
        is_lost
    }

    /// Waits for the store, unless that would block other greenlets.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        match find_gevent_wait(py)? {
            Some(_) => self.core.release_detached(),
            None => py.detach(|| self.core.release()),
        }
        logs::flush(py);
        Ok(())
    }

    fn release_detached(&self) {
        self.core.release_detached();
    }
}
