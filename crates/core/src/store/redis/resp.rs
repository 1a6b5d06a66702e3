//! The RESP2 wire format, with no I/O.

use super::error::{RedisError, ServerError};

/// No reply that Paceline requests is nested deeper.
const MAX_DEPTH: usize = 8;

#[derive(Debug, PartialEq)]
pub(super) enum Value {
    Nil,
    Integer(i64),
    /// A simple or bulk string.
    Bytes(Vec<u8>),
    Array(Vec<Value>),
    Error(ServerError),
}

impl Value {
    pub fn into_result(self) -> Result<Self, RedisError> {
        match self {
            Self::Error(error) => Err(RedisError::Server(error)),
            value => Ok(value),
        }
    }

    pub fn as_array(&self) -> Option<&[Self]> {
        if let Self::Array(values) = self { Some(values) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Bytes(bytes) = self { str::from_utf8(bytes).ok() } else { None }
    }

    /// An integer reply, or a string of digits.
    pub fn to_integer<T: TryFrom<i64>>(&self) -> Option<T> {
        let integer = match self {
            Self::Integer(integer) => *integer,
            other => other.as_str()?.parse().ok()?,
        };
        integer.try_into().ok()
    }

    /// The value of a `name:value` line in the reply of `INFO` or `CLUSTER INFO`.
    pub fn get_info_field(&self, name: &str) -> Option<&str> {
        self.as_str()?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }
}

fn write_header(output: &mut Vec<u8>, marker: u8, length: usize) {
    output.push(marker);
    output.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    output.extend_from_slice(b"\r\n");
}

/// Starts a command. `argument_count` includes the command's name.
pub(super) fn start_command(output: &mut Vec<u8>, argument_count: usize) {
    write_header(output, b'*', argument_count);
}

pub(super) fn write_argument(output: &mut Vec<u8>, argument: &[u8]) {
    write_header(output, b'$', argument.len());
    output.extend_from_slice(argument);
    output.extend_from_slice(b"\r\n");
}

pub(super) fn write_command(output: &mut Vec<u8>, arguments: &[&str]) {
    start_command(output, arguments.len());
    arguments.iter().for_each(|argument| write_argument(output, argument.as_bytes()));
}

enum ParseError {
    Incomplete,
    Invalid,
}

/// Returns the first value of `input` and its length in bytes, or `None` if it is incomplete.
pub(super) fn parse_value(input: &[u8]) -> Result<Option<(Value, usize)>, RedisError> {
    let mut remaining = input;
    match read_value(&mut remaining, MAX_DEPTH) {
        Ok(value) => Ok(Some((value, input.len() - remaining.len()))),
        Err(ParseError::Incomplete) => Ok(None),
        Err(ParseError::Invalid) => Err(RedisError::InvalidProtocol),
    }
}

fn read_value(input: &mut &[u8], max_depth: usize) -> Result<Value, ParseError> {
    let marker = *input.split_off_first().ok_or(ParseError::Incomplete)?;
    if !b"+-:$*".contains(&marker) || max_depth == 0 {
        return Err(ParseError::Invalid);
    }
    let line_length = input.windows(2).position(|pair| pair == b"\r\n");
    let line = read_line(input, line_length.ok_or(ParseError::Incomplete)?)?;
    match marker {
        b'+' => return Ok(Value::Bytes(line.to_vec())),
        b'-' => return Ok(Value::Error(ServerError::new(String::from_utf8_lossy(line).into()))),
        _ => {}
    }
    let integer = str::from_utf8(line).ok().and_then(|digits| digits.parse::<i64>().ok());
    let integer = integer.ok_or(ParseError::Invalid)?;
    Ok(match (marker, usize::try_from(integer)) {
        (b':', _) => Value::Integer(integer),
        (_, Err(_)) => Value::Nil,
        (b'$', Ok(length)) => Value::Bytes(read_line(input, length)?.to_vec()),
        (_, Ok(length)) => {
            let values = (0..length).map(|_| read_value(input, max_depth - 1));
            Value::Array(values.collect::<Result<_, _>>()?)
        }
    })
}

/// Reads `length` bytes and the CRLF after them.
fn read_line<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], ParseError> {
    let line = input.split_off(..length.saturating_add(2)).ok_or(ParseError::Incomplete)?;
    line.strip_suffix(b"\r\n").ok_or(ParseError::Invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_value_waits_for_every_byte_of_a_nested_reply() {
        let input = b"*4\r\n:-7\r\n$4\r\na\r\nb\r\n*2\r\n$-1\r\n+OK\r\n-ERR no\r\n";
        assert!((0..input.len()).all(|length| parse_value(&input[..length]).unwrap().is_none()));
        let expected = Value::Array(vec![
            Value::Integer(-7),
            Value::Bytes(b"a\r\nb".into()),
            Value::Array(vec![Value::Nil, Value::Bytes(b"OK".into())]),
            Value::Error(ServerError::new("ERR no".into())),
        ]);
        let with_next_reply = [&input[..], b":1\r\n"].concat();
        assert_eq!(parse_value(&with_next_reply).unwrap(), Some((expected, input.len())));
    }

    #[test]
    fn parse_value_rejects_other_protocols_and_deep_nesting() {
        for input in ["HTTP/1.1 400", ":x\r\n", "$1\r\nab\r\n", &"*1\r\n".repeat(100)] {
            assert!(parse_value(input.as_bytes()).is_err(), "{input}");
        }
    }
}
