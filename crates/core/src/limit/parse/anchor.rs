//! The text after `calendar`: `[from DATE[TTIME]] [ZONE]`.

use jiff::civil::{Date, DateTime, Time};

use super::scanner::{ParseResult, Scanner};

pub(super) fn parse_anchor_and_zone<'t>(
    scanner: &mut Scanner<'t>,
) -> ParseResult<(Option<DateTime>, &'t str)> {
    let mut anchor = None;
    if scanner.take_keyword("from") {
        let token = scanner.take_token();
        // `Date.prototype.toISOString` ends with Z.
        if let Some(utc_text) = token.strip_suffix(['Z', 'z']) {
            return Ok((Some(parse_anchor(utc_text)?), "UTC"));
        }
        anchor = Some(parse_anchor(token)?);
    }
    Ok((anchor, Some(scanner.take_token()).filter(|zone| !zone.is_empty()).unwrap_or("UTC")))
}

/// A fraction of a second is dropped.
fn parse_anchor(text: &str) -> ParseResult<DateTime> {
    let (date, time) = text.split_once(['T', 't']).unwrap_or((text, "00:00"));
    // jiff would accept an offset and then ignore it.
    let time = Some(time)
        .filter(|time| time.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b':' | b'.')))
        .and_then(|time| time.parse::<Time>().ok()?.with().subsec_nanosecond(0).build().ok());
    let date =
        Some(date).filter(|date| date.len() == 10).and_then(|date| date.parse::<Date>().ok());
    date.zip(time).map(|(date, time)| date.to_datetime(time)).ok_or_else(|| {
        format!(
            "the anchor must be a valid date with an optional time and no offset, got {text:?}: \
             write from 2027-01-31 or from 2027-01-31T09:30 Europe/Paris"
        )
    })
}
