//! Stores an object's JSON as its differences from a similar object.
//!
//! Objects with the same fields are nearly alike: the dependents that one node writes differ in little
//! more than their names, uids and times. One of them serves as the [`Sample`], and each of the others
//! is stored as a list of steps that rebuild it. A step adds some literal bytes, and then copies a run
//! from the sample, from the text so far, or from the [`Uids`] that the object keeps anyway:
//!
//! ```text
//! LITERAL_LENGTH (u8)  RUN_LENGTH (u8)  RUN_START (u16)  LITERAL_BYTES
//! ```
//!
//! `RUN_START` is an offset in the sample followed by the text, or else names one of the uids. A general
//! compressor would index the sample again for each object, which takes longer than parsing the object.
//! Here the sample is indexed once. Packed texts never leave the process, so the format is free to
//! change.

use std::borrow::Cow;

/// Longer texts are stored as they are. They tend to be unique data, and are slow to unpack for a
/// reader that wants only their labels. The limit also keeps every offset within a `u16`.
pub(super) const MAX_PACKED_BYTES: usize = 16 << 10;

/// Runs are found by their first eight bytes, which are called a word.
const WORD: usize = 8;

/// The most literal bytes in one step, and also the longest run.
const MAX_LENGTH: usize = u8::MAX as usize;

/// The `RUN_START` of the first of the [`Uids`]. It is beyond any offset in a sample and a text.
const FIRST_UID: usize = 2 * MAX_PACKED_BYTES;

/// The uids of an object and of its first owner. They are half of what sets a dependent apart from the
/// sample, and a snapshot holds them beside its text.
pub(super) type Uids<'a> = [&'a str; 2];

/// A text that others are packed against, with an index of its words.
pub(super) struct Sample {
    text: Box<[u8]>,
    /// The offset of a word in `text`, by the word's [`slot`]. Of words that collide, one is kept.
    offsets: Box<[u16]>,
}

impl Sample {
    /// Indexes `text`, which must be at most [`MAX_PACKED_BYTES`] long.
    pub(super) fn new(text: &str) -> Self {
        let text = text.as_bytes();
        let mut offsets = vec![0; text.len().next_power_of_two()];
        for offset in 0..text.len() {
            if let Some(word) = word_at(text, offset) {
                let slot = slot(word, offsets.len());
                offsets[slot] = offset as u16;
            }
        }
        Self {
            text: text.into(),
            offsets: offsets.into(),
        }
    }

    /// Returns the steps that rebuild `text`, which must be at most [`MAX_PACKED_BYTES`] long.
    fn pack(&self, text: &[u8], uids: Uids<'_>) -> Vec<u8> {
        let uid_words = uids.map(|uid| word_at(uid.as_bytes(), 0));
        let mut steps = Vec::with_capacity(512);
        // This indexes the literal bytes, because a name or a time occurs several times in one object.
        let mut own_offsets = [0_u16; 256];
        // The steps so far rebuild `text[..done]`, and the last run from the sample ended at `resume`.
        let (mut done, mut resume) = (0, 0);
        let mut at = 0;
        while let Some(word) = word_at(text, at) {
            let own_slot = slot(word, own_offsets.len());
            // Uids and times keep their length, so the sample usually goes on just after its own value.
            let aligned = resume + (at - done);
            let indexed = usize::from(self.offsets[slot(word, self.offsets.len())]);
            let earlier = usize::from(own_offsets[own_slot]);
            let run = if word_at(&self.text, aligned) == Some(word) {
                Run::between(&self.text, aligned, &text[at..])
            } else if let Some(index) = uid_words.iter().position(|first| *first == Some(word)) {
                let run = Run::between(uids[index].as_bytes(), 0, &text[at..]);
                let start = FIRST_UID + index;
                Run { start, ..run }
            } else if word_at(&self.text, indexed) == Some(word) {
                Run::between(&self.text, indexed, &text[at..])
            } else if word_at(&text[..at], earlier) == Some(word) {
                let run = Run::between(&text[..at], earlier, &text[at..]);
                let start = self.text.len() + run.start;
                Run { start, ..run }
            } else {
                own_offsets[own_slot] = at as u16;
                // The longer nothing has matched, the further the search jumps.
                at += 1 + (at - done) / 64;
                continue;
            };
            push_steps(&mut steps, &text[done..at], run);
            at += run.length;
            done = at;
            resume = if run.start < self.text.len() {
                run.start + run.length
            } else {
                aligned + run.length
            };
        }
        push_steps(&mut steps, &text[done..], Run::default());
        steps
    }

    /// Rebuilds the text for which [`pack`](Self::pack) has returned `steps`.
    fn unpack(&self, mut steps: &[u8], uids: Uids<'_>) -> Vec<u8> {
        let mut text = Vec::with_capacity(self.text.len() + 64);
        while let Some((&[literal_length, length, low, high], rest)) = steps.split_first_chunk() {
            let (literal, rest) = rest.split_at(literal_length.into());
            text.extend_from_slice(literal);
            let start = usize::from(u16::from_le_bytes([low, high]));
            let length = usize::from(length);
            if let Some(index) = start.checked_sub(FIRST_UID) {
                text.extend_from_slice(&uids[index].as_bytes()[..length]);
            } else if let Some(start) = start.checked_sub(self.text.len()) {
                text.extend_from_within(start..start + length);
            } else {
                text.extend_from_slice(&self.text[start..start + length]);
            }
            steps = rest;
        }
        text
    }
}

/// Bytes that a step copies.
#[derive(Clone, Copy, Default)]
struct Run {
    start: usize,
    length: usize,
}

impl Run {
    /// Returns the longest run at `start` in `source` with which `wanted` begins.
    fn between(source: &[u8], start: usize, wanted: &[u8]) -> Self {
        let source = &source[start..source.len().min(start + MAX_LENGTH)];
        let words = source.chunks_exact(WORD).zip(wanted.chunks_exact(WORD));
        let whole = WORD * words.take_while(|(ours, theirs)| ours == theirs).count();
        let bytes = source[whole..].iter().zip(&wanted[whole..]);
        let length = whole + bytes.take_while(|(ours, theirs)| ours == theirs).count();
        Self { start, length }
    }
}

/// Appends the steps that add `literal` and then copy `run`.
fn push_steps(steps: &mut Vec<u8>, mut literal: &[u8], run: Run) {
    while let Some((first, rest)) = literal.split_at_checked(MAX_LENGTH) {
        steps.extend([u8::MAX, 0, 0, 0]);
        steps.extend_from_slice(first);
        literal = rest;
    }
    let [low, high] = (run.start as u16).to_le_bytes();
    steps.extend([literal.len() as u8, run.length as u8, low, high]);
    steps.extend_from_slice(literal);
}

fn word_at(text: &[u8], offset: usize) -> Option<u64> {
    let word: &[u8; WORD] = text.get(offset..)?.first_chunk()?;
    Some(u64::from_le_bytes(*word))
}

/// Hashes `word` to one of `slots` places. `slots` must be a power of two.
fn slot(word: u64, slots: usize) -> usize {
    (word.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48) as usize & (slots - 1)
}

/// A text, in the smaller of two forms.
#[derive(Clone)]
pub(super) enum Stored {
    Plain(Box<str>),
    Packed(Box<[u8]>),
}

impl Stored {
    /// Stores `text`, and packs it if that saves at least a third.
    pub(super) fn new(text: &str, sample: Option<&Sample>, uids: Uids<'_>) -> Self {
        if let Some(sample) = sample {
            let packed = sample.pack(text.as_bytes(), uids);
            if packed.len() * 3 <= text.len() * 2 {
                // This copies the bytes on purpose. Shrinking the vector in place would leave a small
                // free fragment of the heap beside each cached object.
                return Self::Packed(packed.as_slice().into());
            }
        }
        Self::Plain(text.into())
    }

    /// Returns the text. `sample` and `uids` must be those with which it was stored.
    pub(super) fn text(&self, sample: Option<&Sample>, uids: Uids<'_>) -> Cow<'_, str> {
        match self {
            Self::Plain(text) => Cow::Borrowed(text),
            Self::Packed(packed) => {
                let sample = sample.expect("a text is unpacked with the sample that packed it");
                let text = sample.unpack(packed, uids);
                Cow::Owned(String::from_utf8(text).expect("only text is packed"))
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

    const NO_UIDS: Uids<'_> = ["", ""];

    fn assert_comes_back(text: &str, sample: &str, uids: Uids<'_>) -> usize {
        let sample = Sample::new(sample);
        let packed = sample.pack(text.as_bytes(), uids);
        assert_eq!(sample.unpack(&packed, uids), text.as_bytes());
        packed.len()
    }

    /// Returns hexadecimal digits that no other seed gives.
    fn noise(seed: u64, length: usize) -> String {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..length).map(|_| random.digit(16)).collect()
    }

    #[test]
    fn a_similar_text_takes_little_more_than_its_own_values_once() {
        let object = |seed, name: &str| {
            let (uid, shared) = (noise(seed, 36), [100, 101, 102].map(|it| noise(it, 300)));
            let [first, second, third] = shared;
            format!("{first}{uid}{second}{name}{third}{uid}")
        };
        let (text, sample) = (object(1, "a-longer-name"), object(2, "short"));
        let packed = assert_comes_back(&text, &sample, NO_UIDS);
        assert!(packed < 36 + 13 + 50, "{packed}");
        // A uid that the snapshot holds is not stored again.
        let packed = assert_comes_back(&text, &sample, ["", &noise(1, 36)]);
        assert!(packed < 13 + 50, "{packed}");
    }

    #[test]
    fn the_longest_text_can_copy_from_its_own_end() {
        let text = noise(1, MAX_PACKED_BYTES - 200);
        let sample = text.clone() + &noise(2, 200);
        let packed = assert_comes_back(&(text + &noise(3, 50).repeat(4)), &sample, NO_UIDS);
        assert!(packed < 400, "{packed}");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn any_text_comes_back_whatever_the_sample(
            text in "(abcdefgh|é|\"name\":|x{250,260}|[0-9]{250,260}|.){0,40}",
            sample in "(abcdefgh|é|\"name\":|x{250,260}|.){0,40}",
            uids in ["(abcdefgh|é|x{250,260}|.){0,4}"; 2],
        ) {
            let [own, owner] = &uids;
            assert_comes_back(&text, &sample, [own, owner]);
            let mixed = format!("{sample:.900}{owner}{text:.900}{own:.9}{sample:.900}{own}");
            assert_comes_back(&mixed, &sample, [own, owner]);
        }
    }
}
