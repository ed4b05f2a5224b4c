//! When a loader looks at what the target has been asked, such as a `skip` or a `resync`.
//!
//! No batch goes out during a look, which takes a round trip. So a busy loader looks more rarely
//! the further away its target is.

use std::time::{Duration, Instant};

use txferry_core::Position;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// Looks then delay fewer than one commit in a hundred.
const ROUND_TRIPS_PER_PAUSE: u32 = 200;

#[derive(Default)]
pub struct Poll {
    looked_at: Option<Instant>,
    /// When a look was last considered, and how far the loader had come then.
    considered: Option<(Instant, Position)>,
    /// The shortest time that a look has taken.
    round_trip: Option<Duration>,
}

impl Poll {
    /// `position` is the loader's.
    pub fn is_due(&mut self, position: Position, now: Instant) -> bool {
        let (Some(looked_at), Some((considered_at, earlier))) = (self.looked_at, self.considered)
        else {
            self.considered = Some((now, position));
            return true;
        };
        if now < considered_at + SHORTEST_PAUSE {
            return false;
        }
        self.considered = Some((now, position));
        let pause = self.round_trip.unwrap_or_default() * ROUND_TRIPS_PER_PAUSE;
        position == earlier || now >= looked_at + pause.min(LONGEST_PAUSE)
    }

    pub fn looked(&mut self, started: Instant, taken: Duration) {
        self.looked_at = Some(started);
        self.round_trip = Some(self.round_trip.map_or(taken, |old| old.min(taken)));
    }

    /// Makes the next look due at once.
    pub fn hurry(&mut self) {
        self.looked_at = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tenths of a second, out of the first hundred, at which a loader looks.
    fn looks(round_trip_ms: u64, busy_tenths: u64) -> Vec<u64> {
        let (mut poll, start) = (Poll::default(), Instant::now());
        let looks_at = |tenth: &u64| {
            let now = start + Duration::from_millis(tenth * 100);
            let is_due = poll.is_due(Position(busy_tenths.min(*tenth)), now);
            if is_due {
                poll.looked(now, Duration::from_millis(round_trip_ms));
            }
            is_due
        };
        (0..100).filter(looks_at).collect()
    }

    #[test]
    fn only_a_busy_loader_with_a_distant_target_looks_rarely() {
        let each_half_second = Vec::from_iter((0..100).step_by(5));
        assert_eq!(looks(1, 100), each_half_second);
        assert_eq!(looks(20, 0), each_half_second);
        assert_eq!(looks(10, 100), [0, 20, 40, 60, 80]);
        assert_eq!(looks(300, 100), [0, 40, 80]);
        assert_eq!(looks(20, 83), [0, 40, 80, 90, 95]);
    }
}
