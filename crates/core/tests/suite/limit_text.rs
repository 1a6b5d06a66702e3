use std::time::Duration;

use fastrand::Rng;
use paceline::{ErrorKind, Limit, Rule};

use crate::support::{assert_error, get_items, load_vectors};

#[test]
fn valid_texts_parse_to_their_canonical_form() {
    for entry in get_items(&load_vectors("limits")["good"]) {
        for text in get_items(&entry["texts"]) {
            let limit: Limit = text.as_str().unwrap().parse().unwrap();
            assert_eq!(limit.to_string(), entry["canonical"]);
            assert_eq!(limit.to_string().parse::<Limit>().unwrap(), limit);
        }
    }
}

#[test]
fn invalid_text_error_quotes_the_text_and_suggests_a_fix() {
    for entry in get_items(&load_vectors("limits")["bad"]) {
        let text = entry["text"].as_str().unwrap();
        assert_error(
            text.parse::<Limit>(),
            ErrorKind::Config,
            entry["error_contains"].as_str().unwrap(),
        );
        assert_error(text.parse::<Limit>(), ErrorKind::Config, &format!("{text:?}"));
    }
}

#[test]
fn oversized_text_is_truncated_in_the_error() {
    let message = "键".repeat(1 << 20).parse::<Limit>().unwrap_err().to_string();
    assert!(message.contains("at most 4096") && message.len() < 200, "{message}");
}

#[test]
fn random_rules_round_trip_through_text() {
    let mut random = Rng::with_seed(1);
    for _ in 0..20_000 {
        let unit = [1, 1000, 1_000_000, 60_000_000][random.usize(..4)];
        let max_multiple = 3653 * 86_400_000_000_u64 / 10_u64.pow(random.u32(..7)) / unit;
        let period = Duration::from_micros((random.u64(..=max_multiple) * unit).max(1000));
        let count = random.u64(1..=paceline::MAX_COUNT);
        let limit = Limit::from(Rule::bucket(count, period, random.u64(1..=count)).unwrap());
        assert_eq!(limit.to_string().parse::<Limit>().unwrap(), limit);
    }
}

#[test]
fn random_text_is_rejected_or_round_trips() {
    let fragments: Vec<_> =
        "10/s|1/|0|7|000|999999999999|.|,|_|;| |/|per|ms|h|day|month| burst | fixed| \
        calendar|UTC|unlimited|k|rpm|req|=|30m| concurrent| from 2027-01-31|T09:30|Z|-|é|\u{a0}|\0"
            .split('|')
            .collect();
    let mut random = Rng::with_seed(2);
    let mut accepted = 0;
    for _ in 0..100_000 {
        let text: String =
            (0..random.u8(..7)).map(|_| fragments[random.usize(..fragments.len())]).collect();
        if let Ok(limit) = text.parse::<Limit>() {
            assert_eq!(limit.to_string().parse::<Limit>().unwrap(), limit, "{text:?}");
            accepted += 1;
        }
    }
    assert!(accepted > 300, "{accepted}");
}

#[test]
fn time_zone_database_is_bundled() {
    assert!(jiff::tz::TimeZoneDatabase::bundled().get("Asia/Shanghai").is_ok());
}

#[test]
fn concurrent_rule_is_separate_from_rate_rules() {
    let limit: Limit = "8 concurrent; 5/s".parse().unwrap();
    assert_eq!((limit.max_concurrent(), limit.rules().len()), (Some(8), 1));
    assert_ne!(limit, "5/s".parse().unwrap());
    assert_eq!(Limit::from(Rule::concurrent(8).unwrap()), "8 concurrent".parse().unwrap());
    let event_log = paceline::EventLog::builder(limit).build();
    assert_error(event_log, ErrorKind::Config, "8 concurrent");
}

#[test]
fn parse_duration_accepts_periods_of_fixed_length() {
    use paceline::bindings::parse_duration;

    assert_eq!(parse_duration(" 1h30m").unwrap(), Duration::from_secs(5400));
    assert_eq!(parse_duration("0s").unwrap(), Duration::ZERO);
    for text in ["", "15", "-1s", "1 month", "1s later", "999999999999999999999999w"] {
        assert_error(parse_duration(text), ErrorKind::Config, "such as 90s");
    }
}
