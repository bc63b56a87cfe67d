//! A partition's unfinished records in offset order, at a constant cost per record.

use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::progress::hole_bits;

const NONE: u32 = u32::MAX;

/// The `previous` of a node that isn't in the list.
const DETACHED: u32 = u32::MAX - 1;

/// A slab in which the *holes* form a doubly linked list, and which keeps count of what they take in a progress map.
///
/// The other nodes are parked records, which commits cover.
pub(super) struct Ledger<T> {
    nodes: Slab<Node<T>>,
    first: u32,
    last: u32,
    bits: usize,
    detached: usize,
}

struct Node<T> {
    offset: i64,
    previous: u32,
    next: u32,
    value: T,
}

impl<T> Ledger<T> {
    pub fn new() -> Self {
        Self { nodes: Slab::new(), first: NONE, last: NONE, bits: 0, detached: 0 }
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    #[inline]
    pub fn hole_count(&self) -> usize {
        self.nodes.len() - self.detached
    }

    #[inline]
    pub fn is_hole(&self, index: u32) -> bool {
        self.nodes[index as usize].previous != DETACHED
    }

    pub fn get(&self, index: u32) -> Option<&T> {
        self.nodes.get(index as usize).map(|node| &node.value)
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// What the offsets would take in a progress map, with `offset` pushed.
    #[inline]
    pub fn bits_with(&self, offset: i64) -> usize {
        self.bits + self.bits_after(self.last, offset)
    }

    #[inline]
    fn bits_after(&self, previous: u32, offset: i64) -> usize {
        hole_bits(self.nodes.get(previous as usize).map_or(1, |previous| offset - previous.offset))
    }

    /// Adds a record whose offset is above all others, and returns its index.
    #[inline]
    pub fn push(&mut self, offset: i64, value: T) -> u32 {
        self.bits = self.bits_with(offset);
        let index = self.nodes.insert(Node { offset, previous: self.last, next: NONE, value }) as u32;
        match self.nodes.get_mut(self.last as usize) {
            Some(last) => last.next = index,
            None => self.first = index,
        }
        self.last = index;
        index
    }

    pub fn insert_detached(&mut self, value: T) -> u32 {
        self.detached += 1;
        self.nodes.insert(Node { offset: 0, previous: DETACHED, next: NONE, value }) as u32
    }

    pub fn detach(&mut self, index: u32) {
        let node = &mut self.nodes[index as usize];
        let (offset, previous, next) = (node.offset, std::mem::replace(&mut node.previous, DETACHED), node.next);
        self.detached += 1;
        self.unlink(offset, previous, next);
    }

    #[inline]
    pub fn remove(&mut self, index: u32) -> T {
        let Node { offset, previous, next, value } = self.nodes.remove(index as usize);
        match previous {
            DETACHED => self.detached -= 1,
            _ => self.unlink(offset, previous, next),
        }
        value
    }

    #[inline]
    fn unlink(&mut self, offset: i64, previous: u32, next: u32) {
        self.bits -= self.bits_after(previous, offset);
        match self.nodes.get_mut(next as usize) {
            Some(node) => {
                node.previous = previous;
                let next_offset = node.offset;
                self.bits = self.bits + self.bits_after(previous, next_offset) - hole_bits(next_offset - offset);
            }
            None => self.last = previous,
        }
        match self.nodes.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => self.first = next,
        }
    }

    /// In offset order, each with its index.
    pub fn holes(&self) -> impl Iterator<Item = (u32, &T)> {
        let node = |index: u32| Some((index, self.nodes.get(index as usize)?));
        std::iter::successors(node(self.first), move |(_, current)| node(current.next))
            .map(|(index, node)| (index, &node.value))
    }

    /// In no order, each with its index.
    pub fn all(&self) -> impl Iterator<Item = (u32, &T)> {
        self.nodes.iter().map(|(index, node)| (index as u32, &node.value))
    }

    pub fn shrink_to_fit(&mut self) {
        self.nodes.shrink_to_fit();
    }
}

impl<T> Index<u32> for Ledger<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        &self.nodes[index as usize].value
    }
}

impl<T> IndexMut<u32> for Ledger<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.nodes[index as usize].value
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_map_and_finishing_a_record_never_grows_the_progress_map() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut ledger, mut model, mut offset) = (Ledger::new(), BTreeMap::new(), 0);
            for _ in 0..200 {
                match rng.choice(model.keys().copied().collect::<Vec<i64>>()).filter(|_| rng.u32(..5) < 2) {
                    Some(finished) => {
                        let before = ledger.bits;
                        assert_eq!(ledger.remove(model.remove(&finished).unwrap()), finished);
                        assert!(ledger.bits <= before);
                    }
                    None => {
                        offset += [1, 1, 2, 1000, 1 << 40][rng.usize(..5)];
                        model.insert(offset, ledger.push(offset, offset));
                    }
                }
                let offsets: Vec<_> = model.keys().copied().collect();
                assert!(ledger.holes().map(|(_, offset)| offset).eq(&offsets));
                let distances =
                    offsets.first().map(|_| 1).into_iter().chain(offsets.windows(2).map(|pair| pair[1] - pair[0]));
                assert_eq!(ledger.bits, distances.map(hole_bits).sum::<usize>());
            }
        }
    }
}
