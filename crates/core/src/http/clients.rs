//! Selects a request's client address from its peer and `X-Forwarded-For`.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use ipnet::IpNet;

use super::address::{ClientKey, parse_address};
use crate::error::quote_truncated;
use crate::runtime::log::{Level, log};
use crate::{Error, Result};

/// Finds the default key of a request, in a way that the client cannot choose.
///
/// ```
/// let clients = paceline::http::Clients::new().trust_ranges(["10.0.0.0/8"])?;
/// assert_eq!(&*clients.key(Some("10.0.0.5"), Some("1.1.1.1, 192.0.2.7:50123")), "192.0.2.7");
/// assert_eq!(&*clients.key(Some("[2001:db8::1]:443"), None), "2001:db8::/56");
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Debug)]
pub struct Clients {
    trust: TrustedProxies,
    ipv6_prefix: u8,
    has_warned: AtomicBool,
}

#[derive(Debug)]
enum TrustedProxies {
    Hops(usize),
    Ranges(Vec<IpNet>),
}

impl Default for Clients {
    fn default() -> Self {
        Self::new()
    }
}

impl Clients {
    /// Trusts no proxy, and groups IPv6 clients by /56.
    pub fn new() -> Self {
        Self { trust: TrustedProxies::Hops(0), ipv6_prefix: 56, has_warned: AtomicBool::new(false) }
    }

    /// Trusts the nearest `hops` proxies, whatever their addresses. A Unix socket's peer is one.
    pub fn trust_hops(self, hops: usize) -> Self {
        Self { trust: TrustedProxies::Hops(hops), ..self }
    }

    /// Trusts proxies at these addresses or in these ranges, such as `10.0.0.0/8`.
    pub fn trust_ranges(self, ranges: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let ranges: Result<_> =
            ranges.into_iter().map(|range| parse_proxy_range(range.as_ref())).collect();
        Ok(Self { trust: TrustedProxies::Ranges(ranges?), ..self })
    }

    /// Groups IPv6 clients by their first `bits` bits, from 1 to 128.
    pub fn ipv6_prefix(self, bits: u32) -> Result<Self> {
        match bits {
            1..=128 => Ok(Self { ipv6_prefix: bits as u8, ..self }),
            _ => Err(Error::config(format!("the IPv6 prefix must be from 1 to 128, got {bits}"))),
        }
    }

    /// The key of a request from `peer`. `forwarded_for` is its `X-Forwarded-For` header, with
    /// repeated lines joined by commas.
    pub fn key(&self, peer: Option<&str>, forwarded_for: Option<&str>) -> ClientKey {
        self.key_of(peer.and_then(parse_address), forwarded_for.map(str::as_bytes))
    }

    /// Like [`key`](Self::key), for a parsed peer and the raw `X-Forwarded-For` lines in order.
    pub fn key_of<'h>(
        &self,
        peer: Option<IpAddr>,
        forwarded_for: impl IntoIterator<Item = &'h [u8], IntoIter: DoubleEndedIterator>,
    ) -> ClientKey {
        let entries = forwarded_for.into_iter().rev().flat_map(|line| line.rsplit(|&b| b == b','));
        let mut client = peer;
        for (hop, entry) in entries.filter(|entry| !entry.trim_ascii().is_empty()).enumerate() {
            if !self.is_trusted(hop, client) {
                if hop == 0 {
                    self.report_ignored_forwarding();
                }
                break;
            }
            // Entries left of an invalid one are unverified, so the key is the last proxy's.
            let Some(sender) = str::from_utf8(entry).ok().and_then(parse_address) else { break };
            client = Some(sender);
        }
        ClientKey::from_address(client, self.ipv6_prefix)
    }

    /// Logs, the first time only, that an `X-Forwarded-For` header was ignored. Adapters call
    /// this when their framework resolves proxies by itself.
    pub fn report_ignored_forwarding(&self) {
        if !self.has_warned.load(Ordering::Relaxed)
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            log(
                Level::Warning,
                "ignoring X-Forwarded-For from a peer that is not a trusted proxy: if this app is \
                 behind a proxy, all clients share one limit until you set the trusted proxies \
                 (in Express, \"trust proxy\")",
            );
        }
    }

    fn is_trusted(&self, hop: usize, sender: Option<IpAddr>) -> bool {
        match &self.trust {
            TrustedProxies::Hops(hops) => hop < *hops,
            // Only the mapped form is unwrapped here: a 6to4 or Teredo sender chooses its IPv4 part.
            TrustedProxies::Ranges(ranges) => sender.is_some_and(|sender| {
                ranges
                    .iter()
                    .any(|net| net.contains(&sender.to_canonical()) || net.contains(&sender))
            }),
        }
    }
}

fn parse_proxy_range(text: &str) -> Result<IpNet> {
    let trimmed = text.trim();
    let parse_single = |_| trimmed.parse().map(|address: IpAddr| address.to_canonical().into());
    match trimmed.parse::<IpNet>().or_else(parse_single) {
        Ok(range) if range.prefix_len() > 0 => Ok(range),
        Ok(_) => Err(Error::config(format!(
            "trusting {text:?} would let every client choose its key: give a hop count instead"
        ))),
        Err(_) => Err(Error::config(format!(
            "bad trusted proxy {}: write an address, or a range such as 10.0.0.0/8",
            quote_truncated(text)
        ))),
    }
}
