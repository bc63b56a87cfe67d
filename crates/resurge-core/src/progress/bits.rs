//! Packs numbers into bits, most significant bit first.

#[derive(Default)]
pub(super) struct BitWriter {
    bytes: Vec<u8>,
    /// The bits that don't fill a byte yet, at the low end.
    pending: u128,
    pending_count: u32,
}

impl BitWriter {
    /// Writes `value` in `width` bits, or the largest number that fits.
    pub fn fixed(&mut self, value: u64, width: u32) {
        self.pending = self.pending << width | u128::from(value).min((1 << width) - 1);
        self.pending_count += width;
        while self.pending_count >= 8 {
            self.pending_count -= 8;
            self.bytes.push((self.pending >> self.pending_count) as u8);
        }
    }

    /// Writes `value + 1` in Elias gamma code, which is short for small numbers.
    pub fn number(&mut self, value: u64) {
        let zeros = (value + 1).ilog2();
        self.fixed(0, zeros);
        self.fixed(value + 1, zeros + 1);
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.fixed(0, (8 - self.pending_count) % 8);
        self.bytes
    }
}

/// The bits that [`BitWriter::number`] takes for `value`.
#[inline]
pub(super) fn number_bits(value: u64) -> usize {
    2 * (value + 1).ilog2() as usize + 1
}

pub(super) struct BitReader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> BitReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn fixed(&mut self, width: u32) -> Option<u64> {
        (0..width).try_fold(0, |value, _| {
            let bit = self.bytes.get(self.position / 8)? >> (7 - self.position % 8) & 1;
            self.position += 1;
            Some(value << 1 | u64::from(bit))
        })
    }

    pub fn number(&mut self) -> Option<u64> {
        let mut zeros = 0;
        while self.fixed(1)? == 0 {
            zeros += 1;
        }
        Some((1_u64.checked_shl(zeros)? | self.fixed(zeros)?) - 1)
    }
}
