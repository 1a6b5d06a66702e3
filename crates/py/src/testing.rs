//! The scopes behind `paceline.testing`.

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::store::ManualClock;

/// Keeps a scope active until `close`.
#[pyclass(frozen, module = "paceline._native")]
pub struct ScopeGuard(Mutex<Option<paceline::testing::Guard>>);

#[pymethods]
impl ScopeGuard {
    fn close(&self) {
        self.0.lock().take();
    }
}

#[pyfunction]
pub fn isolated(clock: Option<&Bound<'_, ManualClock>>) -> ScopeGuard {
    let clock = clock.map(|clock| clock.get().0.clone());
    ScopeGuard(Mutex::new(Some(paceline::testing::isolated(clock))))
}

#[pyfunction]
pub fn disabled() -> ScopeGuard {
    ScopeGuard(Mutex::new(Some(paceline::testing::disabled())))
}
