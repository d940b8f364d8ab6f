use std::{fmt, hash::Hasher, ops::Range, str::FromStr};

use crate::error::{Error, ErrorKind};

/// One of `n` equal ranges of the 64-bit FNV-1a hash of a uid, as in Kubernetes' sharded list and watch (KEP-5866).
/// It is written `i/n`, counting from 0.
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
    fn range(self) -> Range<u128> {
        let bound = |index: u32| (u128::from(index) << 64) / u128::from(self.count);
        bound(self.index)..bound(self.index + 1)
    }

    pub(crate) fn holds(self, uid: &str) -> bool {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(uid.as_bytes());
        self.range().contains(&hasher.finish().into())
    }

    /// The value of the `shardSelector` parameter.
    pub(crate) fn selector(self) -> String {
        let Range { start, end } = self.range();
        format!("shardRange(object.metadata.uid, '0x{start:016x}', '0x{end:016x}')")
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (index, count) = text.split_once('/')?;
            Some(Self {
                index: index.trim().parse().ok()?,
                count: count.trim().parse().ok()?,
            })
        };
        parse()
            .filter(|shard| shard.index < shard.count)
            .ok_or_else(|| {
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
        let [low, high]: [Shard; 2] = ["0/2", "1/2"].map(|text| text.parse().unwrap());
        assert_eq!(
            low.selector(),
            "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"
        );
        assert_eq!(
            high.selector(),
            "shardRange(object.metadata.uid, '0x8000000000000000', '0x10000000000000000')"
        );
        // FNV-1a of "a" is 0xaf63dc4c8601ec8c, which is in the 176th of 256 parts.
        let holders: Vec<u32> = (0..256)
            .filter(|&index| Shard { index, count: 256 }.holds("a"))
            .collect();
        assert_eq!(holders, [0xaf]);
    }
}
