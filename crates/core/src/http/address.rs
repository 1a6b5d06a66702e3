//! Parses one address and formats it as a key.

use std::fmt::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Deref;

use arrayvec::ArrayString;

/// A client's key, stored inline: `192.0.2.7`, `2001:db8::/56`, or `unknown` for a peer with no IP
/// address. It dereferences to `str`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientKey(ArrayString<44>);

impl ClientKey {
    pub(super) fn from_address(address: Option<IpAddr>, ipv6_prefix: u8) -> Self {
        let mut key = ArrayString::new();
        match address.map(extract_ipv4) {
            None => key.push_str("unknown"),
            Some(IpAddr::V4(address)) => {
                for octet in address.octets() {
                    key.push_str(itoa::Buffer::new().format(octet));
                    key.push('.');
                }
                key.pop();
            }
            Some(IpAddr::V6(address)) => {
                let network = address & Ipv6Addr::from_bits(u128::MAX << (128 - ipv6_prefix));
                write!(key, "{network}/{ipv6_prefix}").expect("the longest network has 43 bytes");
            }
        }
        Self(key)
    }
}

impl Deref for ClientKey {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

/// Parses an address with or without brackets, a port and an interface (`%eth0`).
pub(super) fn parse_address(text: &str) -> Option<IpAddr> {
    let text = text.trim_ascii();
    text.parse().or_else(|_| text.parse().map(|socket: SocketAddr| socket.ip())).ok().or_else(
        || {
            let host = text.strip_prefix('[').unwrap_or(text).split([']', '%']).next()?;
            host.parse().map(IpAddr::V6).ok()
        },
    )
}

/// The IPv4 address embedded in `address`, if any. Grouping these forms by prefix would give all
/// IPv4 clients one key, or one client many keys.
fn extract_ipv4(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    let bits = v6.to_bits();
    let embedded = match v6.segments() {
        // Mapped, translated, NAT64, and the compatible form (of which `::1` is not one).
        [0, 0, 0, 0, 0, 0xffff, ..]
        | [0, 0, 0, 0, 0xffff, 0, ..]
        | [0x64, 0xff9b, 0, 0, 0, 0, ..]
        | [0, 0, 0, 0, 0, 0, 0x100..=0xffff, _] => bits,
        // 6to4.
        [0x2002, ..] => bits >> 80,
        // Teredo.
        [0x2001, 0, ..] => !bits,
        _ => return address,
    };
    Ipv4Addr::from_bits(embedded as u32).into()
}
