//! Four workers consume a queue, limited to 100 inserts a second in total.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use paceline::Limiter;

const ROW_COUNT: u32 = 100;

/// Returns the number of rows inserted, and the elapsed time.
fn consume_queue() -> paceline::Result<(usize, Duration)> {
    // A small burst absorbs late wake-ups, which would otherwise lower the rate.
    let inserts = Limiter::new("100/s burst 2")?;
    let (queue, table) = (Mutex::new(0..ROW_COUNT), Mutex::new(Vec::new()));
    let next_row = || queue.lock().unwrap().next();
    let work = || -> paceline::Result<()> {
        while let Some(row) = next_row() {
            inserts.acquire("")?;
            table.lock().unwrap().push(row);
        }
        Ok(())
    };
    let start = Instant::now();
    thread::scope(|scope| {
        let workers = [(); 4].map(|()| scope.spawn(work));
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })?;
    Ok((table.into_inner().unwrap().len(), start.elapsed()))
}

fn main() -> paceline::Result<()> {
    let (row_count, elapsed) = consume_queue()?;
    println!("inserted {row_count} rows in {elapsed:.2?}");
    Ok(())
}

#[test]
fn all_rows_are_inserted_no_faster_than_the_limit() {
    let (row_count, elapsed) = consume_queue().unwrap();
    assert!(row_count == 100 && elapsed > Duration::from_millis(979), "{row_count} in {elapsed:?}");
}
