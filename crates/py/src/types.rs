//! The classes that other modules refer to. Their methods are in `limiter`, `decision` and
//! `permit`.

use paceline::{EventLog, Permit, Receipt, Verdict};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::object_cache::ObjectCache;

/// The base class of `paceline.Limiter`.
#[pyclass(frozen, subclass, module = "paceline._native")]
pub struct Limiter {
    pub core: paceline::Limiter,
    /// Whether it has a `limit_for` or an `on_refusal` function.
    pub has_callbacks: bool,
    decisions: ObjectCache<Decision>,
}

impl Limiter {
    pub fn with_core(core: paceline::Limiter, has_callbacks: bool) -> Self {
        Self { core, has_callbacks, decisions: ObjectCache::default() }
    }

    /// Converts a decision of this limiter.
    #[inline(always)]
    pub fn convert_decision(
        &self,
        py: Python<'_>,
        decision: paceline::Decision<'_>,
    ) -> PyResult<Py<Decision>> {
        let (object, value) = match self.decisions.find_unused(py) {
            Some(unused) => unused,
            None => self.add_unused_decision(py)?,
        };
        // SAFETY: nothing else references the object, and this runs no Python code.
        let value = unsafe { &mut *value };
        let (verdict, receipt) = decision.into_parts();
        value.verdict = verdict;
        match (value.charge.get_mut(), receipt) {
            (Some(Charge::Permits(_, previous)), Some(receipt)) => *previous = receipt,
            (charge, receipt) => *charge = receipt.map(|it| Charge::Permits(self.core.clone(), it)),
        }
        Ok(object)
    }

    #[cold]
    fn add_unused_decision(&self, py: Python<'_>) -> PyResult<(Py<Decision>, *mut Decision)> {
        let placeholder = Decision::new(Verdict::from_numbers([0; 7]), None);
        self.decisions.insert(py, Py::new(py, placeholder)?);
        Ok(self.decisions.find_unused(py).expect("only the cache references the new object"))
    }
}

/// Identifies one event of one key in one log.
pub struct EventReference {
    pub log: EventLog,
    pub key: String,
    pub id: String,
}

/// Identifies an admitted call for `refund` and `settle`.
pub enum Charge {
    Permits(paceline::Limiter, Receipt),
    Event(Box<EventReference>),
}

/// The result of one call. It is true if the call was allowed.
///
/// With several rules it shows the refusing rule with the longest wait, or else the rule with the
/// least remaining.
#[pyclass(frozen, subclass, module = "paceline")]
pub struct Decision {
    pub verdict: Verdict,
    pub charge: Mutex<Option<Charge>>,
}

impl Decision {
    #[inline]
    pub fn new(verdict: Verdict, charge: Option<Charge>) -> Self {
        Self { verdict, charge: Mutex::new(charge) }
    }

    /// Refunds a decision whose caller was cancelled before it received the result.
    pub fn refund_unclaimed(self) {
        // An event is kept: a retry with the same id is not counted again.
        if let Some(Charge::Permits(limiter, receipt)) = self.charge.into_inner() {
            limiter.refund_detached(receipt);
        }
    }
}

/// The result of an all-or-none call. Its fields are those of the most restrictive part.
#[pyclass(frozen, extends = Decision, module = "paceline")]
pub struct Decisions(pub Vec<Py<Decision>>);

impl Decisions {
    pub fn create(py: Python<'_>, combined: Verdict, parts: Vec<Decision>) -> PyResult<Py<Self>> {
        let parts = parts.into_iter().map(|part| Py::new(py, part)).collect::<PyResult<_>>()?;
        let base = PyClassInitializer::from(Decision::new(combined, None));
        Py::new(py, base.add_subclass(Self(parts)))
    }
}

/// The native half of `paceline.Permit`. Dropping it releases the permit.
#[pyclass(frozen, module = "paceline._native")]
pub struct PermitHandle {
    pub core: Permit,
    pub decisions: Py<Decisions>,
}

impl PermitHandle {
    /// `limiters` are those of the permit's items, in order.
    pub fn create(
        py: Python<'_>,
        mut core: Permit,
        limiters: Vec<paceline::Limiter>,
    ) -> PyResult<Self> {
        let parts = take_decisions(&mut core, limiters);
        Ok(Self { decisions: Decisions::create(py, *core, parts)?, core })
    }
}

/// Moves the rate charge of each item of `permit` into a `Decision`.
pub fn take_decisions(permit: &mut Permit, limiters: Vec<paceline::Limiter>) -> Vec<Decision> {
    let parts = permit.parts().iter_mut().zip(limiters);
    let decisions = parts.map(|(part, limiter)| {
        let charge = part.take_receipt().map(|receipt| Charge::Permits(limiter, receipt));
        Decision::new(**part, charge)
    });
    decisions.collect()
}
