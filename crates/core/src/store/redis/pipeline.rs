//! An established connection, and the script calls that await its replies.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Interest, Token};

use super::error::RedisError;
use super::handshake::Handshake;
use super::job::{Batch, ClockOffset, Job};
use super::keys::KeyGrouping;
use super::resp::{Value, write_command};
use super::script::Script;
use super::transport::Transport;
use crate::runtime::clock::Clock;
use crate::runtime::reactor::IoContext;

/// Script calls that were written together.
struct InFlightPipeline {
    sent_at: Instant,
    work: usize,
    /// The batches that have no reply yet.
    batches: VecDeque<Batch>,
}

pub(super) struct PipelinedConnection {
    /// `None` if the handshake could not determine it.
    pub grouping: Option<KeyGrouping>,
    /// Set to close the connection once its replies have arrived.
    pub is_draining: bool,
    /// The duration of the last completed pipeline.
    pub round_trip: Duration,
    transport: Transport<TcpStream>,
    token: Token,
    output: Vec<u8>,
    is_write_blocked: bool,
    pipelines: VecDeque<InFlightPipeline>,
    has_asking_reply: bool,
    loaded_scripts: Vec<&'static Script>,
}

impl PipelinedConnection {
    pub fn new(handshake: Handshake, context: &IoContext<'_>) -> Result<Self, RedisError> {
        let transport = handshake.connection.transport;
        transport.socket.set_nonblocking(true).map_err(RedisError::Runtime)?;
        let (mut transport, token) =
            (transport.map_socket(TcpStream::from_std), context.create_token());
        let registered =
            context.registry.register(&mut transport.socket, token, Interest::READABLE);
        registered.map_err(RedisError::Runtime)?;
        Ok(Self {
            grouping: handshake.grouping,
            is_draining: false,
            round_trip: Duration::ZERO,
            transport,
            token,
            output: Vec::new(),
            is_write_blocked: false,
            pipelines: VecDeque::new(),
            has_asking_reply: false,
            loaded_scripts: Vec::new(),
        })
    }

    pub fn pipeline_count(&self) -> usize {
        self.pipelines.len()
    }

    pub fn get_in_flight_work(&self) -> usize {
        self.pipelines.iter().map(|pipeline| pipeline.work).sum()
    }

    pub fn get_oldest_send_time(&self) -> Option<Instant> {
        self.pipelines.front().map(|pipeline| pipeline.sent_at)
    }

    pub fn jobs_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.pipelines
            .iter_mut()
            .flat_map(|pipeline| &mut pipeline.batches)
            .flat_map(|batch| &mut batch.0)
    }

    /// Makes the next call of each script send its source.
    pub fn forget_scripts(&mut self) {
        self.loaded_scripts.clear();
    }

    /// Encodes `batches` for the next [`write_output`](Self::write_output).
    pub fn add_pipeline(
        &mut self,
        batches: Vec<Batch>,
        work: usize,
        clock: &Clock,
        clock_offset: &ClockOffset,
    ) {
        for batch in &batches {
            if batch.0[0].is_asking {
                write_command(&mut self.output, &["ASKING"]);
            }
            let script = batch.0[0].request.get_script();
            let is_loaded = self.loaded_scripts.iter().any(|loaded| std::ptr::eq(*loaded, script));
            self.loaded_scripts.extend((!is_loaded).then_some(script));
            script.write_call(&mut self.output, is_loaded, &batch.encode(clock, clock_offset));
        }
        self.pipelines.push_back(InFlightPipeline {
            sent_at: Instant::now(),
            work,
            batches: batches.into(),
        });
    }

    /// Writes as much as the socket accepts. The task runs again when it accepts more.
    pub fn write_output(&mut self, context: &IoContext<'_>) -> Result<(), RedisError> {
        let mut unwritten = &self.output[..];
        let result = loop {
            if unwritten.is_empty() {
                break self.transport.flush();
            }
            match self.transport.write(unwritten) {
                Ok(0) => break Err(io::ErrorKind::WriteZero.into()),
                Ok(length) => unwritten = &unwritten[length..],
                Err(error) => break Err(error),
            }
        };
        self.output.drain(..self.output.len() - unwritten.len());
        let is_blocked = match result {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => true,
            result => result.map(|()| false).map_err(RedisError::from_transport)?,
        };
        if is_blocked != self.is_write_blocked {
            self.is_write_blocked = is_blocked;
            let interest = if is_blocked {
                Interest::READABLE | Interest::WRITABLE
            } else {
                Interest::READABLE
            };
            let registered =
                context.registry.reregister(&mut self.transport.socket, self.token, interest);
            registered.map_err(RedisError::Runtime)?;
        }
        Ok(())
    }

    /// Appends each batch whose reply has arrived to `replies`, also when it then fails.
    pub fn read_replies(
        &mut self,
        context: &IoContext<'_>,
        replies: &mut Vec<(Batch, Value)>,
    ) -> Result<(), RedisError> {
        if context.get_events(self.token).next().is_none() {
            return Ok(());
        }
        let is_closing = context.get_events(self.token).any(|event| event.is_read_closed());
        let result = loop {
            match self.transport.read_input() {
                Ok(is_drained) if is_drained && !is_closing => break Ok(()),
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break Ok(()),
                Err(error) => break Err(RedisError::from_transport(error)),
            }
        };
        while let Some(reply) = self.transport.take_reply()? {
            let pipeline = self.pipelines.front_mut().ok_or(RedisError::InvalidProtocol)?;
            self.has_asking_reply = pipeline.batches[0].0[0].is_asking && !self.has_asking_reply;
            if self.has_asking_reply {
                continue;
            }
            replies.extend(pipeline.batches.pop_front().map(|batch| (batch, reply)));
            if pipeline.batches.is_empty() {
                self.round_trip = pipeline.sent_at.elapsed();
                self.pipelines.pop_front();
            }
        }
        result
    }
}
