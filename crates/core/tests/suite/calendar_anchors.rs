//! `calendar from`, against date arithmetic that uses no calendar library.

use fastrand::Rng;
use paceline::{Claim, Limit};

use crate::support::{
    MEMORY, StoreFixture, create_clock_at, for_each_store, list_backend_urls, secs,
};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const ZONES: [&str; 3] = ["UTC", "Europe/Paris", "America/New_York"];

fn count_days_in_month(year: i64, month: i64) -> i64 {
    let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
    [31, 28 + i64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month as usize - 1]
}

/// Seconds from 1970-01-01 to the date's midnight, with no zone.
fn convert_date(year: i64, month: i64, day: i64) -> i64 {
    let months = (1970..=year).flat_map(|year| (1..=12).map(move |month| (year, month)));
    let earlier = months.filter(|&other| other < (year, month));
    (earlier.map(|(year, month)| count_days_in_month(year, month)).sum::<i64>() + day - 1) * DAY
}

fn find_sunday_on_or_after(year: i64, month: i64, day: i64) -> i64 {
    let date = convert_date(year, month, day);
    // 1970-01-04 was a Sunday.
    date + (3 * DAY - date).rem_euclid(7 * DAY)
}

/// A skipped local time has the offset before the gap; a repeated one is its first occurrence.
fn convert_to_unix(local: i64, year: i64, zone: &str) -> i64 {
    let sunday = |month, day| find_sunday_on_or_after(year, month, day);
    let (standard_offset, daylight_saving) = match zone {
        "Europe/Paris" => (HOUR, sunday(3, 25) + 3 * HOUR..sunday(10, 25) + 3 * HOUR),
        "America/New_York" => (-5 * HOUR, sunday(3, 8) + 3 * HOUR..sunday(11, 1) + 2 * HOUR),
        _ => (0, 0..0),
    };
    local - standard_offset - HOUR * i64::from(daylight_saving.contains(&local))
}

/// The boundaries of a monthly rule from 2027 to 2029, which has the leap day of 2028.
fn list_monthly_boundaries(day: i64, time: i64, zone: &str) -> Vec<i64> {
    let months = (2027..=2029).flat_map(|year| (1..=12).map(move |month| (year, month)));
    let compute_boundary = |(year, month)| {
        let day = day.min(count_days_in_month(year, month));
        convert_to_unix(convert_date(year, month, day) + time, year, zone)
    };
    months.map(compute_boundary).collect()
}

/// Uses up a limit of 1 in each window, and checks the seconds on both sides of each boundary.
fn assert_boundaries(url: &str, limit: &str, boundaries: &[i64]) {
    let fixture = StoreFixture::with_clock(url, create_clock_at(boundaries[0] as u64));
    let limiter = fixture.limiter(limit);
    for pair in boundaries.windows(2) {
        let length = (pair[1] - pair[0]) as u64;
        let decision = limiter.try_acquire("key").unwrap();
        let actual = (decision.allowed(), decision.reset_after());
        assert_eq!(actual, (true, secs(length)), "{limit} at {} on {url}", pair[0]);
        fixture.advance(secs(length - 1));
        assert_eq!(limiter.try_acquire("key").unwrap().retry_after(), secs(1), "{limit} on {url}");
        fixture.advance(secs(1));
    }
}

#[test]
fn monthly_boundaries_are_clamped_to_the_month_end_on_every_backend() {
    for url in list_backend_urls() {
        // In Paris, 02:30 is skipped on 2027-03-28 and repeated on 2027-10-31.
        for (day, zone) in (28..=31).flat_map(|day| ZONES.map(|zone| (day, zone))) {
            // The first year's boundaries precede the anchor.
            let limit = format!("1/month calendar from 2028-01-{day}T02:30 {zone}");
            assert_boundaries(&url, &limit, &list_monthly_boundaries(day, 5 * HOUR / 2, zone));
        }
    }
}

#[test]
fn yearly_anchor_on_a_leap_day_falls_on_february_28_in_other_years() {
    let boundaries: Vec<_> =
        (2027..=2033).map(|year| convert_date(year, 2, count_days_in_month(year, 2))).collect();
    for url in list_backend_urls() {
        assert_boundaries(&url, "1/year calendar from 2024-02-29", &boundaries);
    }
}

#[test]
fn random_anchors_set_the_phase_of_every_shorter_unit() {
    let mut random = Rng::with_seed(3);
    for _ in 0..30 {
        let (month, day) = (random.i64(1..=12), random.i64(1..=28));
        let (hour, minute, second) = (random.i64(0..4), random.i64(0..60), random.i64(0..60));
        let anchor = format!("2027-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}");
        let local = convert_date(2027, month, day) + hour * HOUR + minute * 60 + second;
        let zone = ZONES[random.usize(..3)];
        for (unit, length) in [("minute", 60), ("hour", HOUR), ("day", DAY), ("week", 7 * DAY)] {
            let first = convert_date(2027, 3, 1);
            let first = first + (local - first).rem_euclid(length);
            let boundaries: Vec<_> =
                (0..40).map(|index| convert_to_unix(first + index * length, 2027, zone)).collect();
            assert_boundaries(
                MEMORY,
                &format!("1/{unit} calendar from {anchor} {zone}"),
                &boundaries,
            );
        }
    }
}

#[test]
fn usage_belongs_to_the_phase_and_not_to_the_count_or_anchor_month() {
    for_each_store(|fixture| {
        let limiter = fixture.limiter("10/month calendar from 2027-01-31");
        let reset_after = limiter.try_acquire(("key", 7)).unwrap().reset_after();
        assert_eq!(reset_after, secs((15 * DAY + 16 * HOUR) as u64));
        let peek_with = |text: &str| {
            let limit: Limit = text.parse().unwrap();
            *limiter.peek(Claim::new("key").limit(&limit)).unwrap()
        };
        let upgraded = peek_with("500/month calendar from 2025-05-31");
        assert_eq!((upgraded.remaining(), upgraded.reset_after()), (493, reset_after));
        for phase in ["2027-01-30", "2027-01-31T00:01", "2027-01-31 Europe/Paris"] {
            assert_eq!(peek_with(&format!("10/month calendar from {phase}")).used(), 0, "{phase}");
        }
    });
}

#[test]
fn anchor_at_midnight_on_the_first_is_the_plain_monthly_rule() {
    let parse = |text: &str| text.parse::<Limit>().unwrap();
    assert_eq!(parse("5/month calendar from 2031-07-01"), parse("5/month calendar"));
}
