//! Tables, JSON and progress. Keys come from clients, so nothing unprintable reaches the terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::Value;
use unicode_width::UnicodeWidthStr;

const CLEAR_LINE: &str = "\r\x1b[K";

/// A command's result, in both formats.
pub struct Report {
    pub text: String,
    pub json: Value,
    pub has_problems: bool,
}

impl Report {
    pub fn new(text: impl Into<String>, json: impl Into<Value>) -> Self {
        Self { text: text.into(), json: json.into(), has_problems: false }
    }

    pub fn print(&self, is_json: bool) -> io::Result<()> {
        let mut output = io::stdout().lock();
        match is_json {
            true => writeln!(output, "{}", format_json(&self.json))?,
            false => writeln!(output, "{}", self.text)?,
        }
        output.flush()
    }
}

/// False for control, formatting, combining and unassigned characters.
fn is_printable(character: char) -> bool {
    character.escape_debug().len() == 1 || matches!(character, '"' | '\'' | '\\')
}

pub fn escape_unprintable(text: &str) -> String {
    let escape = |character: char| match is_printable(character) {
        true => character.to_string(),
        false => character.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

/// Quotes a key or name that could be mistaken for another.
pub fn quote_if_needed(text: &str) -> String {
    let is_plain = text.chars().all(is_printable) && !text.starts_with('"') && text.trim() == text;
    if is_plain && !text.is_empty() { text.into() } else { format!("{text:?}") }
}

/// JSON itself escapes only the C0 control characters.
fn format_json(value: &Value) -> String {
    let escape = |character: char| match is_printable(character) {
        true => character.to_string(),
        false => character
            .encode_utf16(&mut [0; 2])
            .iter()
            .map(|unit| format!("\\u{unit:04x}"))
            .collect(),
    };
    value.to_string().chars().map(escape).collect()
}

/// Aligns the columns. Each row has as many cells as `headings`.
pub fn format_table(headings: &[&str], rows: Vec<Vec<String>>) -> String {
    let rows = rows.iter().map(|row| row.iter().map(|cell| escape_unprintable(cell)).collect());
    let rows: Vec<Vec<String>> = [headings.iter().map(|heading| heading.to_string()).collect()]
        .into_iter()
        .chain(rows)
        .collect();
    // One very long key must not push every other row's columns off the screen.
    let get_width =
        |index: usize| rows.iter().map(|row| row[index].width()).filter(|width| *width <= 64).max();
    let widths: Vec<_> = (0..headings.len()).map(|index| get_width(index).unwrap_or(0)).collect();
    let format_row = |row: &Vec<String>| {
        let pad = |(cell, width): (&String, &usize)| {
            format!("{cell}{}", " ".repeat(width.saturating_sub(cell.width()) + 2))
        };
        row.iter().zip(&widths).map(pad).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(format_row).collect::<Vec<_>>().join("\n")
}

/// The two largest units, after rounding up to a second. Zero is empty.
pub fn format_duration(duration: Duration) -> String {
    let seconds = duration.as_millis().div_ceil(1000);
    let parts = [
        (seconds / 86_400, "d"),
        (seconds / 3600 % 24, "h"),
        (seconds / 60 % 60, "m"),
        (seconds % 60, "s"),
    ];
    let parts = parts.iter().skip_while(|part| part.0 == 0).take(2).filter(|part| part.0 > 0);
    parts.map(|(count, unit)| format!("{count}{unit}")).collect()
}

/// Reports a long scan on standard error: in place on a terminal, and otherwise in lines.
pub struct Progress {
    subject: String,
    is_terminal: bool,
    /// When the next report is due, and whether there has been one.
    state: Mutex<(Instant, bool)>,
}

impl Progress {
    pub fn new(subject: &str) -> Self {
        let state = Mutex::new((Instant::now() + Duration::from_millis(500), false));
        Self {
            subject: escape_unprintable(subject),
            is_terminal: io::stderr().is_terminal(),
            state,
        }
    }

    pub fn report_count(&self, key_count: u64) {
        let Ok(mut state) = self.state.lock() else { return };
        if Instant::now() >= state.0 {
            let (start, end, interval) =
                if self.is_terminal { (CLEAR_LINE, "", 100) } else { ("", "\n", 5000) };
            let _ = write!(io::stderr(), "{start}scanning {}: {key_count} keys{end}", self.subject);
            *state = (Instant::now() + Duration::from_millis(interval), true);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal && self.state.get_mut().is_ok_and(|state| state.1) {
            let _ = io::stderr().write_all(CLEAR_LINE.as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_duration_rounds_up_and_keeps_two_units() {
        let cases = [(0, ""), (1, "1s"), (59_001, "1m"), (3_725_000, "1h2m"), (86_460_000, "1d")];
        for (milliseconds, expected) in cases {
            assert_eq!(format_duration(Duration::from_millis(milliseconds)), expected);
        }
    }
}
