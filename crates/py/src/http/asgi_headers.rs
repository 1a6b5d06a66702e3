//! Reads ASGI headers, which are any iterable of `(name, value)` pairs of bytes.

use std::borrow::Cow;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};

/// Returns `headers` as a list. Servers and frameworks already use one.
#[inline]
pub fn convert_to_list(headers: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyList>> {
    match headers.cast_exact::<PyList>() {
        Ok(list) => Ok(list.clone()),
        Err(_) => Ok(headers.py().get_type::<PyList>().call1((headers,))?.cast_into()?),
    }
}

/// Returns `pair[index]`. A pair is usually a tuple.
#[inline]
pub fn get_element<'py>(pair: &Bound<'py, PyAny>, index: usize) -> PyResult<Bound<'py, PyAny>> {
    match pair.cast_exact::<PyTuple>() {
        Ok(tuple) => tuple.get_item(index),
        Err(_) => pair.get_item(index),
    }
}

#[inline]
pub fn has_name(header: &Bound<'_, PyAny>, name: &str) -> PyResult<bool> {
    Ok(get_element(header, 0)?.extract::<&[u8]>()?.eq_ignore_ascii_case(name.as_bytes()))
}

/// The headers by lower-case name, with repeated lines joined by commas.
#[pyfunction]
pub fn decode_asgi_headers(headers: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyDict>> {
    let decoded = PyDict::new(headers.py());
    for header in convert_to_list(headers)? {
        let name = get_element(&header, 0)?;
        let mut name = decode_latin1(name.extract()?);
        if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            name.to_mut().make_ascii_lowercase();
        }
        let name = PyString::new(header.py(), &name);
        let value = get_element(&header, 1)?;
        let value = decode_latin1(value.extract()?);
        match decoded.get_item(&name)? {
            Some(previous) => decoded.set_item(name, format!("{previous}, {value}"))?,
            None => decoded.set_item(name, value)?,
        }
    }
    Ok(decoded)
}

fn decode_latin1(bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) if text.is_ascii() => Cow::Borrowed(text),
        _ => bytes.iter().copied().map(char::from).collect(),
    }
}
