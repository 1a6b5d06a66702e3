//! Calls one key as fast as it can and prints how many calls were admitted. Run several at once on
//! a shared store: their total is the limit.

use std::error::Error;

use paceline::{Limiter, Store};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, name, limit, key, call_count] = &arguments[..] else {
        return Err("usage: flood STORE_URL NAME LIMIT KEY CALLS".into());
    };
    let limiter = Limiter::builder(limit).name(name).store(Store::open(url)?).build()?;
    let mut admitted = 0_u64;
    for _ in 0..call_count.parse::<u64>()? {
        admitted += u64::from(limiter.try_acquire(key)?.allowed());
    }
    println!("{admitted}");
    Ok(())
}
