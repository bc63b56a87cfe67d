//! A slab that grows and shrinks by pages. One that doubled would take a million slots' memory twice over meanwhile.

use std::ops::{Index, IndexMut};

use slab::Slab;

const PAGE_LENGTH: usize = 1024;

pub struct Pages<T> {
    pages: Vec<Slab<T>>,
    /// The pages that have room.
    open: Vec<usize>,
    length: usize,
}

impl<T> Pages<T> {
    pub fn new() -> Self {
        Self { pages: Vec::new(), open: Vec::new(), length: 0 }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// How many it has memory for.
    pub fn capacity(&self) -> usize {
        self.pages.iter().map(Slab::capacity).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn insert(&mut self, value: T) -> usize {
        if self.open.is_empty() {
            self.open.push(self.pages.len());
            self.pages.push(Slab::with_capacity(if self.pages.is_empty() { 0 } else { PAGE_LENGTH }));
        }
        let number = self.open[self.open.len() - 1];
        let place = self.pages[number].insert(value);
        self.open.pop_if(|_| self.pages[number].len() == PAGE_LENGTH);
        self.length += 1;
        number * PAGE_LENGTH + place
    }

    pub fn remove(&mut self, key: usize) -> T {
        let page = &mut self.pages[key / PAGE_LENGTH];
        self.open.extend((page.len() == PAGE_LENGTH).then_some(key / PAGE_LENGTH));
        self.length -= 1;
        page.remove(key % PAGE_LENGTH)
    }

    pub fn get(&self, key: usize) -> Option<&T> {
        self.pages.get(key / PAGE_LENGTH)?.get(key % PAGE_LENGTH)
    }

    pub fn keys(&self) -> impl Iterator<Item = usize> {
        let pages = self.pages.iter().enumerate();
        pages.flat_map(|(number, page)| page.iter().map(move |(place, _)| number * PAGE_LENGTH + place))
    }

    /// Gives back the memory of the pages that are empty.
    pub fn shrink(&mut self) {
        self.pages.iter_mut().filter(|page| page.is_empty()).for_each(|page| *page = Slab::new());
    }
}

impl<T> Index<usize> for Pages<T> {
    type Output = T;

    #[inline]
    fn index(&self, key: usize) -> &T {
        &self.pages[key / PAGE_LENGTH][key % PAGE_LENGTH]
    }
}

impl<T> IndexMut<usize> for Pages<T> {
    #[inline]
    fn index_mut(&mut self, key: usize) -> &mut T {
        &mut self.pages[key / PAGE_LENGTH][key % PAGE_LENGTH]
    }
}
