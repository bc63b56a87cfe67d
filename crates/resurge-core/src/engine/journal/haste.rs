//! What operators' orders do to the records that only the retry topic has.

use super::Journal;
use super::index::{NONE, Slot, Turn};
use crate::time::Time;

/// The due time of a held record that is to get a call once it has been read back.
pub(super) const RECALLED: Time = Time::from_micros(1);

impl Journal {
    fn heads_away(&self, is_meant: impl Fn(&Slot) -> bool) -> Vec<u32> {
        let is_away = |slot: &Slot| slot.entry == NONE && slot.turn == Turn::Head && is_meant(slot);
        self.index.slots.keys().filter(|&slot| is_away(&self.index.slots[slot])).map(|slot| slot as u32).collect()
    }

    fn reschedule(&mut self, slot: u32, due: Time) {
        (self.index[slot].due, self.has_work) = (due, true);
        self.index.put_on_agenda(slot);
    }

    /// Makes the records at this offset due, or all. Returns how many of them were held.
    pub fn hasten(&mut self, offset: Option<i64>, now: Time) -> usize {
        let slots = self.heads_away(|slot| slot.due > now && offset.is_none_or(|offset| slot.offset == offset));
        let held = slots.iter().filter(|&&slot| self.index[slot].due == Time::MAX).count();
        for slot in slots {
            self.reschedule(slot, if self.index[slot].due == Time::MAX { RECALLED } else { now });
        }
        held
    }

    /// Has the held records judged again, and returns how many there are.
    pub fn release_held(&mut self, now: Time) -> usize {
        self.heads_away(|slot| slot.due == Time::MAX).into_iter().map(|slot| self.reschedule(slot, now)).count()
    }

    /// Has the records at these offsets read back, whenever they are due. Returns whether there are any.
    pub fn summon(&mut self, offsets: &[i64]) -> bool {
        self.sweep.summoned = self.heads_away(|slot| offsets.contains(&slot.offset));
        self.has_work |= !self.sweep.summoned.is_empty();
        !self.sweep.summoned.is_empty()
    }
}
