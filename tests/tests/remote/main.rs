//! Sandboxes that travel between two hosts through a bucket. `SEED` chooses the requests at which the faults strike.

mod drain;
mod paging;
mod sleepers;
mod transfers;

use smolder_tests::fleet::Fleet;
use smolder_tests::lab::Lab;

/// This process answers each request with the next number, which exists only in its memory.
const COUNTER: &str = "mkfifo /in /out; while read _ < /in; do n=$((n + 1)); echo $n > /out; done";

fn two_hosts() -> Fleet<2> {
    Fleet::start([1, 2].map(Lab::numbered))
}

fn seeded() -> fastrand::Rng {
    fastrand::Rng::with_seed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()))
}
