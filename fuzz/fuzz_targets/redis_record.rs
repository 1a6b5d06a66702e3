//! Damaged values in Redis. The fuzzer has no coverage of the scripts, but detects hangs and errors.

#![no_main]

use std::cell::RefCell;

use paceline_fuzz::RecordDamage;
use redis::{Commands, Connection};

const LIMITER_KEY: &str = "paceline:v1:api:{:key}";
const KINDS_KEY: &str = "paceline:v1:posts:{:key}:kinds";

fn get_url() -> String {
    std::env::var("FUZZ_REDIS").expect("fuzz/run starts a Redis")
}

fn open_connection() -> Connection {
    redis::Client::open(get_url()).unwrap().get_connection().unwrap()
}

thread_local!(static REDIS: RefCell<Connection> = open_connection().into());

fn rewrite_records(redis: &mut Connection, damage: &RecordDamage) -> redis::RedisResult<()> {
    let (field, events): (Vec<u8>, _) = redis.hgetall(KINDS_KEY)?;
    let mut values = [redis.get(LIMITER_KEY)?, events];
    damage.edit_values(&mut values);
    redis::pipe().set(LIMITER_KEY, &values[0]).hset(KINDS_KEY, field, &values[1]).exec(redis)
}

libfuzzer_sys::fuzz_target!(|damage: RecordDamage| REDIS.with_borrow_mut(|redis| {
    redis::cmd("FLUSHDB").exec(redis).unwrap();
    damage.check_store(&get_url(), || rewrite_records(redis, &damage).unwrap());
}));
