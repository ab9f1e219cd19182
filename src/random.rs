//! Randomness without state.

/// A point in a tree of random numbers, reached from the seed by a purpose and then by indices
/// such as the step and the sample. A resume therefore stores no generator. Stored runs depend on
/// these exact numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    pub fn new(seed: u64) -> Self {
        Self(0).mix(seed)
    }

    pub fn purpose(self, name: &str) -> Self {
        name.bytes().fold(self, |key, byte| key.mix(byte.into())).mix(u64::MAX)
    }

    pub fn with(self, index: usize) -> Self {
        self.mix(index as u64)
    }

    /// SplitMix64 (Steele, Lea and Flood): output number `value` of the stream that starts here.
    fn mix(self, value: u64) -> Self {
        let mut x = self.0.wrapping_add(value.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        Self(x ^ (x >> 31))
    }

    /// Uniform on [0, 1).
    pub fn uniform(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Uniform on 0..count.
    pub fn below(self, count: usize) -> usize {
        ((u128::from(self.0) * count as u128) >> 64) as usize
    }

    /// Element `index` of a random permutation of 0..count, which is never stored: a Feistel
    /// network permutes the next power of four, and is applied until the result is in range.
    pub fn permute(self, mut index: usize, count: usize) -> usize {
        let half = count.next_power_of_two().ilog2().div_ceil(2).max(3);
        let mask = (1 << half) - 1;
        loop {
            let (mut left, mut right) = (index >> half, index & mask);
            for round in 0..6 {
                (left, right) = (right, left ^ (self.with(round).with(right).0 as usize & mask));
            }
            index = left << half | right;
            if index < count {
                return index;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_is_splitmix64() {
        assert_eq!([0, 1].map(|seed| Key::new(seed).0), [0xE220_A839_7B1D_CDAF, 0x6E78_9E6A_A1B9_65F4]);
    }

    #[test]
    fn permutations_are_whole_and_even() {
        for count in [1, 2, 7, 64, 65, 1000] {
            let mut seen: Vec<usize> = (0..count).map(|index| Key::new(3).permute(index, count)).collect();
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..count));
        }
        let mut firsts = [0; 5];
        (0..5000).for_each(|seed| firsts[Key::new(seed).permute(0, 5)] += 1);
        assert!(firsts.iter().all(|count| (900..1100).contains(count)), "{firsts:?}");
    }
}
