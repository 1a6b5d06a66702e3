//! A client key is normalized, and an untrusted `X-Forwarded-For` value cannot change it.

#![no_main]

use paceline::http::Clients;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (peer, untrusted) = text.split_once('|').unwrap_or((text, ""));
    let direct = Clients::new();
    let key = direct.key(Some(peer), None);
    assert_eq!(direct.key(Some(peer), Some(untrusted)), key);

    let unmasked = Clients::new().ipv6_prefix(128).unwrap();
    let address = unmasked.key(Some(peer), None);
    assert_eq!(unmasked.key(Some(address.trim_end_matches("/128")), None), address);

    let forwarded = format!("{untrusted}, 192.0.2.7");
    let by_range = Clients::new().trust_ranges(["10.0.0.0/8"]).unwrap();
    for proxied in [Clients::new().trust_hops(1), by_range] {
        assert_eq!(&*proxied.key(Some("10.0.0.1"), Some(&forwarded)), "192.0.2.7");
        proxied.key(Some("10.0.0.1"), Some(untrusted));
    }
    let _ = Clients::new().trust_ranges([peer]);
});
