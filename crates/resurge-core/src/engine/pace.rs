//! Holds intake back while a hot key catches up.
//!
//! A lane runs one record in each turn of the driver, and intake takes hundreds. Left alone, it would fill the hot
//! key's partition until that was paused, and what the client had fetched for it would be fetched again.

use std::time::Duration;

use crate::time::Time;

/// With more followers than this, a partition is behind.
const FOLLOWERS_MAX: usize = 128;

/// The first step comes with a whole turn's calls, so it says nothing of the lane's own speed.
const FIRST_STEP_MAX: Duration = Duration::from_micros(500);

/// Only a lane whose steps are quicker than this is waited for, so a slow handler's hot key holds up nobody.
const STEP_MAX: Duration = Duration::from_micros(50);

const WAIT_MAX: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Pace {
    taken_at: Time,
    stepped_at: Time,
    /// The wait is over unless there is another step by then.
    step_due: Time,
}

impl Pace {
    pub fn note_intake(&mut self, now: Time) {
        *self = Self { taken_at: now, stepped_at: Time::EPOCH, step_due: now + FIRST_STEP_MAX };
    }

    /// A record has made way for its follower, in a partition that has this many.
    #[inline]
    pub fn note_step(&mut self, followers: usize, now: Time) {
        if followers > FOLLOWERS_MAX && now < self.step_due {
            (self.stepped_at, self.step_due) = (now, (now + STEP_MAX).min(self.taken_at + WAIT_MAX));
        }
    }

    /// Whether a turn at this time is left to the lanes.
    pub fn holds_intake(&self, now: Time) -> bool {
        self.stepped_at == now
    }

    /// When to look again, should the follower's call be slow. It stays the same through a wait, which spares a timer.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        let later = [self.taken_at + FIRST_STEP_MAX, self.taken_at + WAIT_MAX].into_iter().find(|&time| time > now);
        later.filter(|_| self.holds_intake(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many microseconds intake waits, if a lane with this many followers steps this often.
    fn wait(followers: usize, step: u64) -> u64 {
        let (start, mut pace) = (Time::from_millis(1), Pace::default());
        pace.note_intake(start);
        let holds = |micros: &u64| {
            let now = start + Duration::from_micros(*micros);
            pace.note_step(followers, now);
            assert_eq!(pace.holds_intake(now), pace.next_deadline(now).is_some_and(|deadline| deadline > now));
            pace.holds_intake(now)
        };
        (1..).map(|steps| steps * step).take_while(holds).last().unwrap_or(0)
    }

    #[test]
    fn intake_waits_only_for_a_quick_lane_that_is_behind_and_not_for_long() {
        assert_eq!([wait(1000, 10), wait(1000, 100), wait(1000, 10_000), wait(100, 10)], [4990, 100, 0, 0]);
    }
}
