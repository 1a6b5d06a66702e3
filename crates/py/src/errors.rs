//! Converts the core's errors to the package's exceptions.

use paceline::{Error, ErrorKind};
use pyo3::exceptions::PyTypeError;
use pyo3::import_exception;
use pyo3::prelude::*;

use crate::types::Decision;

import_exception!(paceline._errors, BadKeyError);
import_exception!(paceline._errors, ConfigError);
import_exception!(paceline._errors, RateLimited);
import_exception!(paceline._errors, StoreError);

#[cold]
pub fn to_py_error(error: Error) -> PyErr {
    if let Some(verdict) = error.verdict() {
        return RateLimited::new_err((Decision::new(verdict, None),));
    }
    match error.kind() {
        ErrorKind::Key => BadKeyError::new_err(error.to_string()),
        ErrorKind::Store => StoreError::new_err(error.to_string()),
        _ => ConfigError::new_err(error.to_string()),
    }
}

#[cold]
pub fn build_type_error(expected: &str, value: &Bound<'_, PyAny>) -> PyErr {
    match value.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("{expected}, got {name}")),
        Err(error) => error,
    }
}
