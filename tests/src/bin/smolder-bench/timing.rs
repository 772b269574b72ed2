//! Timing the sides by turns, so that whatever else the machine does weighs on both.

use std::time::Instant;

/// Seconds, from the least to the most.
#[derive(Clone)]
pub struct Times(Vec<f64>);

impl Times {
    pub fn new(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        Self(seconds)
    }

    /// By nearest rank, so it is a time that was measured.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() * percent).div_ceil(100) - 1]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    pub fn rounds(&self) -> usize {
        self.0.len()
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// The times of each step of a round, on each side. One more round comes first, and only warms up.
pub fn medians<const STEPS: usize>(rounds: usize, mut take: impl FnMut(usize, usize)) -> [[Times; 2]; STEPS] {
    medians_of(rounds, |side, step| seconds(|| take(side, step)))
}

/// The same, for steps that say how long they took.
pub fn medians_of<const STEPS: usize, const SIDES: usize>(
    rounds: usize,
    mut take: impl FnMut(usize, usize) -> f64,
) -> [[Times; SIDES]; STEPS] {
    let mut times = [(); STEPS].map(|()| [(); SIDES].map(|()| Vec::new()));
    for round in 0..=rounds {
        for side in (0..SIDES).map(|turn| (round + turn) % SIDES) {
            for (step, times) in times.iter_mut().enumerate() {
                let time = take(side, step);
                times[side].extend((round > 0).then_some(time));
            }
        }
    }
    times.map(|sides| sides.map(Times::new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sides_take_turns_and_the_first_round_does_not_count() {
        let mut order = Vec::new();
        let [[baseline, smolder]] = medians_of(21, |side, _| {
            order.push(side);
            if order.len() <= 2 { 1e9 } else { ((order.len() - 1) / 2 * [1, 10][side]) as f64 }
        });
        assert_eq!(order[..6], [0, 1, 1, 0, 0, 1]);
        assert_eq!(
            [baseline.median(), baseline.percentile(95), baseline.percentile(100)],
            [11.0, 20.0, 21.0]
        );
        assert_eq!(smolder.median(), 110.0);
    }
}
