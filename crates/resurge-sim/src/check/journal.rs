//! What a journal holds, as any reader of its stored records would find it.

use std::collections::BTreeMap;

use resurge_core::journal::{Read, Reader};
use resurge_core::policy::History;
use resurge_core::progress::Standing;
use resurge_core::record::Fetched;
use resurge_core::time::Time;

#[derive(Default)]
pub(super) struct Journal {
    reader: Reader,
    /// The source offset of each live entry, by its position.
    live: BTreeMap<i64, i64>,
    /// The failures of each parked record, by its source offset.
    pub parked: BTreeMap<i64, Option<(History, Standing)>>,
}

/// What a stored record or a trim has done.
#[derive(Default)]
pub(super) struct Change {
    /// The source offset of the record that it parks.
    pub parks: Option<i64>,
    /// Those of the records that the journal no longer has.
    pub drops: Vec<i64>,
}

impl Journal {
    pub fn append(&mut self, record: &Fetched, of: (&str, &str)) -> Change {
        let (cancels, parked): (Vec<_>, _) = match self.reader.read(record, of, Time::MAX) {
            Ok(Read::Parked(_, parked)) => (parked.replaces.into_iter().collect(), Some(parked)),
            // In a share group it is the source of its partition's owner instead.
            Ok(Read::Request(request)) if request.delivery_count == 0 => (Vec::new(), Some(request.parked)),
            Ok(Read::Done(_, positions)) => (positions.iter().collect(), None),
            _ => (Vec::new(), None),
        };
        let mut drops: Vec<_> = cancels.iter().filter_map(|position| self.live.remove(position)).collect();
        drops.iter().for_each(|offset| _ = self.parked.remove(offset));
        if let Some(parked) = parked {
            self.live.insert(record.offset, parked.offset);
            self.parked.insert(parked.offset, parked.failed);
            drops.retain(|&offset| offset != parked.offset);
        }
        Change { parks: parked.map(|parked| parked.offset), drops }
    }

    pub fn trim(&mut self, before: i64) -> Change {
        let drops: Vec<_> = self.live.extract_if(..before, |_, _| true).map(|(_, offset)| offset).collect();
        drops.iter().for_each(|offset| _ = self.parked.remove(offset));
        Change { parks: None, drops }
    }
}
