//! Draws what each kind of rule admits from the same calls:
//! `cargo run --example kinds_picture > docs/kinds.svg`.

use std::error::Error;
use std::fmt::Write;
use std::time::{Duration, UNIX_EPOCH};

use paceline::{Limiter, ManualClock, Store};

const LIMITS: [&str; 4] =
    ["10/minute", "10/minute burst 5", "10/minute fixed", "10/minute calendar"];

/// One call, a pause, and then a call every second and a half. In milliseconds.
fn list_call_times() -> impl Iterator<Item = u64> {
    [20_000].into_iter().chain((45_000..180_000).step_by(1500))
}

fn convert_to_x(millis: u64) -> u64 {
    170 + millis * 3 / 1000
}

fn draw_chart() -> Result<String, Box<dyn Error>> {
    let mut svg = String::new();
    let format_text = |x, y, label: &str| format!(r#"<text x="{x}" y="{y}">{label}</text>"#);
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 740 220" font-family="sans-serif" font-size="14">"#
    )?;
    writeln!(svg, r#"<rect width="740" height="220" fill="white"/>"#)?;
    writeln!(
        svg,
        "{}",
        format_text(
            convert_to_x(0),
            20,
            "The same calls: tall marks are admitted, short ones refused"
        )
    )?;
    for minute in 0..=3 {
        let x = convert_to_x(minute * 60_000);
        writeln!(
            svg,
            r#"<path d="M{x} 32v162" stroke="gainsboro"/>{}"#,
            format_text(x - 14, 210, &format!("{minute}:00"))
        )?;
    }
    for (limit, y) in LIMITS.into_iter().zip((64..).step_by(40)) {
        let clock = ManualClock::new(UNIX_EPOCH)?;
        let store = Store::builder("memory://").clock(clock.clone()).build()?;
        let limiter = Limiter::builder(limit).store(store).build()?;
        let (mut admitted, mut refused) = (String::new(), String::new());
        for millis in list_call_times() {
            clock
                .advance(Duration::from_millis(millis) - clock.now().duration_since(UNIX_EPOCH)?)?;
            match limiter.try_acquire("")?.allowed() {
                true => write!(admitted, "M{} {y}v-24", convert_to_x(millis))?,
                false => write!(refused, "M{} {y}v-6", convert_to_x(millis))?,
            }
        }
        writeln!(svg, "{}", format_text(10, y - 4, limit))?;
        for (marks, colour) in [(admitted, "teal"), (refused, "darkgray")] {
            writeln!(svg, r#"<path d="{marks}" stroke="{colour}" stroke-width="2"/>"#)?;
        }
    }
    Ok(svg + "</svg>\n")
}

fn main() -> Result<(), Box<dyn Error>> {
    print!("{}", draw_chart()?);
    Ok(())
}

#[test]
fn manual_contains_current_chart() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/kinds.svg");
    assert_eq!(std::fs::read_to_string(path).unwrap(), draw_chart().unwrap());
}
