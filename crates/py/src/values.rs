//! Reads keys, costs, limits and times from Python values.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use paceline::Limit;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyType};

use crate::errors::{BadKeyError, ConfigError, build_type_error, to_py_error};

/// The core accepts no string of this length. Rejecting it here avoids encoding and copying it.
const STRING_LENGTH_LIMIT: usize = 64 * 1024;

#[inline(always)]
fn count_characters(text: &Bound<'_, PyAny>) -> usize {
    // SAFETY: the object is alive, and every caller has checked that it is a `str`.
    unsafe { pyo3::ffi::PyUnicode_GetLength(text.as_ptr()) as usize }
}

#[inline(always)]
fn is_oversized(text: &Bound<'_, PyAny>) -> bool {
    count_characters(text) >= STRING_LENGTH_LIMIT
}

/// A key or an event id: a string, borrowed, or an integer, in decimal.
pub struct Key<'a>(pub Cow<'a, str>);

impl<'a> FromPyObject<'a, '_> for Key<'a> {
    type Error = PyErr;

    #[inline(always)]
    fn extract(value: Borrowed<'a, '_, PyAny>) -> PyResult<Self> {
        if value.is_exact_instance_of::<PyString>()
            && !is_oversized(&value)
            && let Ok(text) = value.extract()
        {
            return Ok(Self(Cow::Borrowed(text)));
        }
        Self::extract_slow_path(value)
    }
}

impl<'a> Key<'a> {
    pub const EMPTY: Self = Self(Cow::Borrowed(""));

    pub fn into_string(self) -> String {
        self.0.into_owned()
    }

    #[inline(never)]
    fn extract_slow_path(value: Borrowed<'a, '_, PyAny>) -> PyResult<Self> {
        if value.is_instance_of::<PyString>() {
            if is_oversized(&value) {
                return Err(BadKeyError::new_err(format_length_error("key", &value)));
            }
            return value.extract().map(|text| Self(Cow::Borrowed(text))).map_err(|_: PyErr| {
                BadKeyError::new_err("key must be valid Unicode, got a lone surrogate")
            });
        }
        let number = extract_integer(&value, "key must be a str or an int")?;
        let digits = match number.extract::<i64>() {
            Ok(small) => small.to_string(),
            Err(_) => match number.str() {
                Ok(digits) => digits.to_string(),
                Err(_) => {
                    return Err(BadKeyError::new_err(
                        "key is an int with too many digits to convert to a str",
                    ));
                }
            },
        };
        Ok(Self(Cow::Owned(digits)))
    }
}

/// Any integer type, such as an `IntEnum` or NumPy's, but not `bool`.
fn extract_integer<'py>(value: &Bound<'py, PyAny>, expected: &str) -> PyResult<Bound<'py, PyInt>> {
    if let Ok(number) = value.cast_exact::<PyInt>() {
        return Ok(number.clone());
    }
    let index = intern!(value.py(), "__index__");
    if value.is_instance_of::<PyBool>() || !value.hasattr(index)? {
        return Err(build_type_error(expected, value));
    }
    Ok(value.call_method0(index)?.cast_into()?)
}

/// A non-negative integer. The core checks the upper bound.
#[derive(Clone, Copy)]
pub struct Count(pub u64);

impl Count {
    pub const ONE: Self = Self(1);
}

pub fn extract_count(name: &str, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    let count = match value.cast::<PyFloat>().map(|float| float.value()) {
        Ok(float) => Some(float as u64).filter(|&count| count as f64 == float),
        Err(_) => extract_integer(value, &format!("{name} must be an int"))?.extract().ok(),
    };
    count.ok_or_else(|| {
        // Formatting the float keeps the message short for an int of any length.
        let approximation = value.extract::<f64>().unwrap_or(f64::INFINITY);
        ConfigError::new_err(format!(
            "{name} must be a non-negative integer below 2^64, got {approximation:?}"
        ))
    })
}

/// A count that saturates where `usize` is smaller than 64 bits.
pub fn extract_size(name: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(extract_count(name, value)?.try_into().unwrap_or(usize::MAX))
}

impl FromPyObject<'_, '_> for Count {
    type Error = PyErr;

    #[inline]
    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if value.is_exact_instance_of::<PyInt>()
            && let Ok(count) = value.extract()
        {
            return Ok(Self(count));
        }
        extract_count("cost", &value).map(Self)
    }
}

/// A waiter's priority. Higher goes first.
#[derive(Clone, Copy)]
pub struct Priority(pub i32);

impl Priority {
    pub const DEFAULT: Self = Self(0);
}

impl FromPyObject<'_, '_> for Priority {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let priority = extract_integer(&value, "priority must be an int")?;
        priority.extract().map(Self).map_err(|_| {
            let approximation = priority.extract::<f64>().unwrap_or(f64::INFINITY);
            ConfigError::new_err(format!("priority must fit in 32 bits, got {approximation:?}"))
        })
    }
}

/// Limit text given with a call.
pub struct CallLimit(pub Limit);

impl FromPyObject<'_, '_> for CallLimit {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Limit::cached(extract_str("limit", &value)?).map(Self).map_err(to_py_error)
    }
}

pub fn extract_str<'a>(name: &str, value: &'a Bound<'_, PyAny>) -> PyResult<&'a str> {
    let Ok(text) = value.cast::<PyString>() else {
        return Err(build_type_error(&format!("{name} must be a str"), value));
    };
    if is_oversized(text) {
        return Err(ConfigError::new_err(format_length_error(name, text)));
    }
    text.to_str().map_err(|_| {
        ConfigError::new_err(format!("{name} must be valid Unicode, got a lone surrogate"))
    })
}

fn format_length_error(name: &str, text: &Bound<'_, PyAny>) -> String {
    let length = count_characters(text);
    format!("{name} must be shorter than {STRING_LENGTH_LIMIT} characters, got {length}")
}

/// HTTP headers: a mapping or an iterable of pairs, of `str` or `bytes`.
pub struct HeaderList(pub Vec<(String, Vec<u8>)>);

impl FromPyObject<'_, '_> for HeaderList {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let extract_bytes = |field: Bound<'_, PyAny>| match field.cast::<PyString>() {
            Ok(text) => Ok(text.to_string_lossy().into_owned().into_bytes()),
            Err(_) => field.extract::<&[u8]>().map(Vec::from).map_err(|_| {
                build_type_error("a header's name and value must be str or bytes", &field)
            }),
        };
        let items = intern!(value.py(), "items");
        let pairs =
            if value.hasattr(items)? { value.call_method0(items)? } else { value.to_owned() };
        let headers = pairs.try_iter()?.map(|pair| {
            let pair = pair?;
            if pair.is_instance_of::<PyString>() || pair.len().ok() != Some(2) {
                return Err(build_type_error("a header must be a (name, value) pair", &pair));
            }
            let name = String::from_utf8_lossy(&extract_bytes(pair.get_item(0)?)?).into_owned();
            Ok((name, extract_bytes(pair.get_item(1)?)?))
        });
        headers.collect::<PyResult<_>>().map(Self)
    }
}

/// A store's URL, for a parameter that has a default.
pub struct Url(pub String);

impl FromPyObject<'_, '_> for Url {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        extract_str("url", &value).map(|url| Self(url.into()))
    }
}

/// Seconds of either sign, from a number or a `timedelta`.
pub fn extract_signed_seconds(name: &str, value: &Bound<'_, PyAny>) -> PyResult<f64> {
    static TIMEDELTA: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let seconds = match value.extract::<f64>() {
        Ok(seconds) if !value.is_instance_of::<PyBool>() => seconds,
        _ if value.is_instance(TIMEDELTA.import(value.py(), "datetime", "timedelta")?)? => {
            value.call_method0("total_seconds")?.extract()?
        }
        _ => {
            return Err(build_type_error(&format!("{name} must be seconds or a timedelta"), value));
        }
    };
    if seconds.is_nan() {
        return Err(ConfigError::new_err(format!("{name} must not be NaN")));
    }
    Ok(seconds)
}

/// Rounds to the core's resolution. Infinity saturates, at more than half a million years.
pub fn to_duration(seconds: f64) -> Duration {
    Duration::from_micros((seconds * 1e6).round() as u64)
}

pub fn extract_duration(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    match extract_signed_seconds(name, value)? {
        seconds @ 0.0.. => Ok(to_duration(seconds)),
        seconds => {
            Err(ConfigError::new_err(format!("{name} must not be negative, got {seconds} s")))
        }
    }
}

/// A wait's timeout. `None` and infinity both mean no timeout.
pub fn extract_timeout(value: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Duration>> {
    let timeout = value.map(|value| extract_duration("timeout", value)).transpose()?;
    Ok(timeout.filter(|&timeout| timeout < to_duration(f64::INFINITY)))
}

/// A timestamp, from Unix time or a `datetime`.
pub fn extract_timestamp(name: &str, value: &Bound<'_, PyAny>) -> PyResult<SystemTime> {
    static DATETIME: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let since_epoch =
        if value.is_instance(DATETIME.import(value.py(), "datetime", "datetime")?)? {
            extract_duration(name, &value.call_method0("timestamp")?)?
        } else {
            extract_duration(name, value)?
        };
    SystemTime::UNIX_EPOCH.checked_add(since_epoch).ok_or_else(|| {
        ConfigError::new_err(format!("{name} is out of range, got {since_epoch:?} since 1970"))
    })
}

pub fn to_unix_time(timestamp: SystemTime) -> f64 {
    timestamp.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / 1e6
}
