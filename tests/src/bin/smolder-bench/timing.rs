//! Times the sides of a comparison in turns, so that other load on the machine affects them equally.

use std::time::Instant;

/// Measured times in seconds, in ascending order.
#[derive(Clone)]
pub struct Times(Vec<f64>);

impl Times {
    pub fn new(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        Self(seconds)
    }

    /// Returns a percentile by nearest rank, so the result is a time that was measured.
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

/// Runs `work`, and returns the seconds that it took.
pub fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// Times `run_step(side, step)` for each step on two sides, `rounds` times after one round that only warms
/// up.
pub fn time_steps<const STEPS: usize>(
    rounds: usize,
    mut run_step: impl FnMut(usize, usize),
) -> [[Times; 2]; STEPS] {
    collect_times(rounds, |side, step| seconds(|| run_step(side, step)))
}

/// Works as [`time_steps`] does, for any number of sides and for steps that return their own time.
pub fn collect_times<const STEPS: usize, const SIDES: usize>(
    rounds: usize,
    mut run_step: impl FnMut(usize, usize) -> f64,
) -> [[Times; SIDES]; STEPS] {
    let mut times = [(); STEPS].map(|()| [(); SIDES].map(|()| Vec::new()));
    for round in 0..=rounds {
        for side in (0..SIDES).map(|turn| (round + turn) % SIDES) {
            for (step, times) in times.iter_mut().enumerate() {
                let time = run_step(side, step);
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
        let [[baseline, smolder]] = collect_times(21, |side, _| {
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
