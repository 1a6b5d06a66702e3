//! Three calls a second: the fourth and fifth are refused, and the sixth waits for a permit.

use std::time::Instant;

use paceline::Limiter;

fn main() -> paceline::Result<()> {
    let limiter = Limiter::new("3/s")?;
    println!("Rust, limited to {}", limiter.limit());
    for call in 1..=5 {
        let decision = limiter.try_acquire("alice")?;
        if decision.allowed() {
            println!("  call {call}: allowed, {} left", decision.remaining());
        } else {
            println!("  call {call}: refused, retry after {:.2?}", decision.retry_after());
        }
    }
    let start = Instant::now();
    limiter.acquire("alice")?;
    println!("  call 6: allowed after waiting {:.2?}", start.elapsed());
    Ok(())
}
