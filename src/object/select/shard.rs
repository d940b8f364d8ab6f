//! Divides objects among replicas by the hash of their uids.

use std::{fmt, hash::Hasher, ops::Range, str::FromStr};

use crate::error::{Error, ErrorKind};

/// One of `n` equal parts into which objects are divided by their uids.
///
/// A shard is a range of the 64-bit FNV-1a hash of the uid, as in Kubernetes' sharded list and
/// watch (KEP-5866). It is written `i/n`, where `i` counts from 0. Parsing any other text, or an
/// `i` that is not below `n`, fails with [`ErrorKind::Config`].
///
/// ```
/// let shard: lapstrake::Shard = "0/3".parse()?;
/// # Ok::<_, lapstrake::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shard {
    pub(crate) index: u32,
    pub(crate) count: u32,
}

impl Shard {
    /// Returns the hashes that belong to this shard. The range of the last shard ends at 2^64,
    /// which does not fit in a `u64`.
    fn range(self) -> Range<u128> {
        let bound = |index: u32| (u128::from(index) << 64) / u128::from(self.count);
        bound(self.index)..bound(self.index + 1)
    }

    /// Returns `true` if the object with this uid belongs to this shard.
    pub(crate) fn holds(self, uid: &str) -> bool {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(uid.as_bytes());
        self.range().contains(&hasher.finish().into())
    }

    /// Returns the value of the `shardSelector` query parameter that asks the API server for only
    /// this shard.
    pub(crate) fn selector(self) -> String {
        let Range { start, end } = self.range();
        format!("shardRange(object.metadata.uid, '0x{start:016x}', '0x{end:016x}')")
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).ok_or_else(|| {
            Error::cannot(
                ErrorKind::Config,
                "read the shard",
                format!("{text:?}"),
                "it is not i/n with i below n",
            )
            .remedy("count from 0: three shards are 0/3, 1/3 and 2/3")
        })
    }
}

/// Parses `i/n`. Returns `None` unless both are numbers and `i` is below `n`.
fn parse(text: &str) -> Option<Shard> {
    let (index, count) = text.split_once('/')?;
    let index = index.trim().parse().ok()?;
    let count = count.trim().parse().ok()?;
    (index < count).then_some(Shard { index, count })
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_cover_the_hashes_once() {
        let low: Shard = "0/2".parse().unwrap();
        let high: Shard = "1/2".parse().unwrap();
        assert_eq!(
            low.selector(),
            "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"
        );
        assert_eq!(
            high.selector(),
            "shardRange(object.metadata.uid, '0x8000000000000000', '0x10000000000000000')"
        );
        // The FNV-1a hash of "a" is 0xaf63dc4c8601ec8c. Among 256 shards, the first byte of the
        // hash is the index of its shard.
        let holders: Vec<u32> = (0..256)
            .filter(|&index| Shard { index, count: 256 }.holds("a"))
            .collect();
        assert_eq!(holders, [0xaf]);
    }
}
