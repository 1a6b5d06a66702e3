//! Any text gives an error, or a limit that round-trips through `to_string` and is enforced.

#![no_main]

use paceline::{ErrorKind, Limit, Limiter};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let limit: Limit = match text.parse() {
        Ok(limit) => limit,
        Err(error) => return assert_eq!(error.kind(), ErrorKind::Config),
    };
    assert_eq!(limit.to_string().parse::<Limit>().unwrap(), limit);
    let limiter = Limiter::builder(limit.clone())
        .store(paceline_fuzz::build_store("memory://").0.build().unwrap());
    let limiter = limiter.build().unwrap();
    let remaining = limiter.peek("").unwrap().remaining();
    if !limit.rules().is_empty() && limit.max_concurrent().is_none() {
        assert_eq!(limiter.try_acquire(("", remaining)).unwrap().allowed(), remaining > 0);
        assert!(!limiter.try_acquire("").unwrap().allowed());
    }
});
