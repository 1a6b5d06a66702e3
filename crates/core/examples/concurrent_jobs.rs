//! Runs jobs under a `concurrent` rule and prints how many lost their permit. Each job holds a
//! connection to a local port, so a server there can count the jobs of several processes.

use std::error::Error;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use paceline::{Limiter, Store};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Returns whether the job's permit was lost.
fn run_job(limiter: &Limiter, port: u16, duration: Duration) -> Result<bool> {
    let permit = limiter.acquire_permit("")?;
    let mut connection = TcpStream::connect(("127.0.0.1", port))?;
    std::thread::sleep(duration);
    connection.write_all(b".")?;
    connection.read_exact(&mut [0])?;
    permit.release();
    Ok(permit.is_lost())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, limit, ttl_ms, port, durations_ms @ ..] = &arguments[..] else {
        return Err(
            "usage: concurrent_jobs STORE_URL LIMIT PERMIT_TTL_MS PORT DURATION_MS...".into()
        );
    };
    let store = Store::builder(url).timeout(Duration::from_secs(30)).build()?;
    let builder = Limiter::builder(limit).name("jobs").store(store);
    let (limiter, port) =
        (builder.permit_ttl(Duration::from_millis(ttl_ms.parse()?)).build()?, port.parse()?);
    let mut jobs = Vec::new();
    for duration_ms in durations_ms {
        let (limiter, duration) = (limiter.clone(), Duration::from_millis(duration_ms.parse()?));
        jobs.push(std::thread::spawn(move || run_job(&limiter, port, duration)));
    }
    let mut lost_count = 0;
    for job in jobs {
        lost_count += u32::from(job.join().expect("a job does not panic")?);
    }
    println!("{lost_count}");
    Ok(())
}
