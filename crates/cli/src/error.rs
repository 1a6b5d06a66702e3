//! Why a command failed, and its exit code.

use std::{fmt, io};

use paceline::ErrorKind;

/// The store failed, or `doctor` found a problem.
pub const EXIT_FAILURE: u8 = 1;
/// An argument, a name, a limit or a policy file is invalid.
pub const EXIT_USAGE: u8 = 2;

#[derive(Debug)]
pub enum CommandError {
    Usage(String),
    Paceline(paceline::Error),
    Output(io::Error),
}

pub type CommandResult<T> = Result<T, CommandError>;

impl CommandError {
    pub fn get_exit_code(&self) -> u8 {
        match self {
            Self::Paceline(error) if error.kind() == ErrorKind::Store => EXIT_FAILURE,
            Self::Output(_) => EXIT_FAILURE,
            Self::Usage(_) | Self::Paceline(_) => EXIT_USAGE,
        }
    }
}

impl From<paceline::Error> for CommandError {
    fn from(error: paceline::Error) -> Self {
        Self::Paceline(error)
    }
}

impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

impl fmt::Display for CommandError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Usage(message) => f.write_str(message),
            Self::Paceline(error) => error.fmt(f),
            Self::Output(error) => write!(f, "cannot write the output: {error}"),
        }
    }
}
