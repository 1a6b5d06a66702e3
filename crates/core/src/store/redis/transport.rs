//! A byte stream with optional TLS, and the replies that have been read from it.

use std::io::{self, Read, Write};

use rustls::{ClientConnection, Stream};

use super::error::RedisError;
use super::resp::{Value, parse_value};

const MIN_READ_BYTES: usize = 16 * 1024;

/// `S` is a blocking socket during the handshake, and a non-blocking one after it.
pub(super) struct Transport<S> {
    pub socket: S,
    tls: Option<Box<ClientConnection>>,
    input: Vec<u8>,
    /// The range of `input` that has been read but not parsed.
    unparsed: std::ops::Range<usize>,
}

impl<S: Read + Write> Transport<S> {
    pub fn new(socket: S, tls: Option<ClientConnection>) -> Self {
        Self { socket, tls: tls.map(Box::new), input: Vec::new(), unparsed: 0..0 }
    }

    pub fn map_socket<T>(self, convert: impl FnOnce(S) -> T) -> Transport<T> {
        let Self { socket, tls, input, unparsed } = self;
        Transport { socket: convert(socket), tls, input, unparsed }
    }

    /// Reads once. Returns whether the socket is known to have no more data.
    pub fn read_input(&mut self) -> io::Result<bool> {
        if self.unparsed.start > 0 {
            self.input.copy_within(self.unparsed.clone(), 0);
            self.unparsed = 0..self.unparsed.len();
        }
        if self.input.len() < self.unparsed.end + MIN_READ_BYTES {
            self.input.resize((self.unparsed.end * 2).max(self.unparsed.end + MIN_READ_BYTES), 0);
        }
        let buffer = &mut self.input[self.unparsed.end..];
        let length = match &mut self.tls {
            Some(tls) => Stream::new(&mut **tls, &mut self.socket).read(buffer)?,
            None => self.socket.read(buffer)?,
        };
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.unparsed.end += length;
        // Windows reports readiness again only after a read has failed with `WouldBlock`.
        Ok(cfg!(unix) && self.tls.is_none() && length < buffer.len())
    }

    pub fn take_reply(&mut self) -> Result<Option<Value>, RedisError> {
        let parsed = parse_value(&self.input[self.unparsed.clone()])?;
        Ok(parsed.map(|(value, length)| {
            self.unparsed.start += length;
            value
        }))
    }
}

impl<S: Read + Write> Write for Transport<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => Stream::new(&mut **tls, &mut self.socket).write(bytes),
            None => self.socket.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.socket)?;
        }
        Ok(())
    }
}
