//! The Rust worker of `benches/soak/run.py`, which describes it.

use std::time::{Duration, Instant};

use paceline::{Limiter, Store};

/// A distinct `timeout` keeps the store from reusing the connections of an earlier one.
fn use_temporary_limiter(limit: &str, url: &str, iteration: u64) -> paceline::Result<()> {
    let timeout = Duration::from_millis(5000 + iteration);
    let store = Store::builder(url).prefix(&format!("rust{iteration}")).timeout(timeout).build()?;
    let limiter = Limiter::builder(limit).name("temporary").store(store).build()?;
    assert!(limiter.try_acquire("")?.allowed());
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let workload = std::env::args().nth(1).ok_or("the workload argument is missing")?;
    let (limit, loads): (String, Vec<(String, u32)>) = serde_json::from_str(&workload)?;
    let (pacer, mut key_index) = (Limiter::new("10/s burst 1")?, 0_usize);
    let mut limiters = Vec::new();
    for (url, calls) in &loads {
        let limiter = Limiter::builder(&limit).name("rust").store(Store::open(url)?).build()?;
        limiters.push((limiter, *calls));
    }
    for iteration in 0.. {
        pacer.acquire("")?;
        if iteration % 5 == 0 {
            loads.iter().try_for_each(|(url, _)| use_temporary_limiter(&limit, url, iteration))?;
        }
        let mut time_call = |limiter: &Limiter| {
            key_index += 1;
            let key = format!(
                "{}:{key_index}",
                ["user", "a-key-that-is-too-long-to-be-stored-inline"][key_index % 2]
            );
            let start = Instant::now();
            assert!(limiter.try_acquire(&key).unwrap().allowed());
            start.elapsed().as_nanos()
        };
        let times: Vec<Vec<_>> = limiters
            .iter()
            .map(|(limiter, calls)| (0..*calls).map(|_| time_call(limiter)).collect())
            .collect();
        println!("{}", serde_json::to_string(&times)?);
    }
    Ok(())
}
