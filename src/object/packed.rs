//! Stores an object's JSON as its differences from a similar object.
//!
//! Objects with the same fields are nearly alike: the dependents that one node writes differ in little
//! more than their names, uids and times. One of them serves as the *sample*, and the others are
//! compressed with LZ4, using the sample as the dictionary.

use std::borrow::Cow;

use lz4_flex::block::{compress_prepend_size_with_dict, decompress_size_prepended_with_dict};

/// Longer texts are stored as they are. They tend to be unique data, and are slow to unpack for a
/// reader that wants only their labels.
pub(super) const MAX_PACKED_BYTES: usize = 16 << 10;

/// A text, in the smaller of two forms.
#[derive(Clone)]
pub(super) enum Stored {
    Plain(Box<str>),
    Packed(Box<[u8]>),
}

impl Stored {
    /// Stores `text`, and packs it if that saves at least a third.
    pub(super) fn new(text: &str, sample: Option<&str>) -> Self {
        if let Some(sample) = sample {
            let packed = compress_prepend_size_with_dict(text.as_bytes(), sample.as_bytes());
            if packed.len() * 3 <= text.len() * 2 {
                // This copies the bytes on purpose. Shrinking the vector in place would leave a small
                // free fragment of the heap beside each cached object.
                return Self::Packed(packed.as_slice().into());
            }
        }
        Self::Plain(text.into())
    }

    /// Returns the text. `sample` must be the one with which it was stored.
    pub(super) fn text(&self, sample: &str) -> Cow<'_, str> {
        match self {
            Self::Plain(text) => Cow::Borrowed(text),
            Self::Packed(packed) => {
                let bytes = decompress_size_prepended_with_dict(packed, sample.as_bytes());
                let bytes = bytes.expect("a text is unpacked with the sample that packed it");
                Cow::Owned(String::from_utf8(bytes).expect("only text is packed"))
            }
        }
    }
}

impl Default for Stored {
    fn default() -> Self {
        Self::Plain(Box::default())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn any_text_comes_back_whatever_the_sample(
            text in "(abcdefgh|é|\"name\":|.){0,200}",
            sample in "(abcdefgh|é|\"name\":|.){0,200}",
        ) {
            let stored = Stored::new(&text, Some(&sample));
            assert_eq!(stored.text(&sample), text);
        }
    }
}
