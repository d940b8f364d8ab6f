//! Parses one page of a list while it arrives. No I/O happens here.
//!
//! A page holds up to 500 objects of any size, so collecting it first could take hundreds of
//! megabytes. This parser hands each object over as soon as it is complete, and so holds little more
//! than the largest object. It reads only the outermost punctuation, and leaves the rest to serde.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::{Deserialize, de::IgnoredAny};

use crate::object::Received;

/// Parsing waits for at least this much, because each attempt wastes its work on a cut-off object.
const MIN_BATCH_BYTES: usize = 64 << 10;
/// The most that is held for one object. `Snapshot` has a lower limit of its own.
const MAX_PENDING_BYTES: usize = 256 << 20;

/// The page is not a complete list. The parser's message is left out, as it may quote a Secret.
#[derive(Debug, thiserror::Error)]
#[error("a list was cut short or malformed")]
pub(super) struct Malformed;

/// The part of the page that the next byte belongs to.
#[derive(Clone, Copy, Default, PartialEq)]
enum Part {
    #[default]
    Start,
    /// The members of the list object, such as `kind` and `metadata`.
    Members,
    /// The elements of the `items` array.
    Items,
    End,
}

/// The state of parsing one page.
#[derive(Default)]
pub(super) struct PageParser {
    /// The bytes that have arrived and are not parsed yet.
    pending: Vec<u8>,
    /// How many bytes the last attempt left over. The next waits until they have doubled, which
    /// keeps the time for a large object linear.
    left_over: usize,
    part: Part,
    metadata: Option<ListMeta>,
}

/// A function that receives each object of a page.
pub(super) trait Each: FnMut(&Received<'_>) -> Result<(), Malformed> {}

impl<F: FnMut(&Received<'_>) -> Result<(), Malformed>> Each for F {}

impl PageParser {
    /// Takes the next `bytes` of the page, and may pass some complete objects to `each`.
    pub(super) fn push(&mut self, bytes: &[u8], each: &mut impl Each) -> Result<(), Malformed> {
        self.pending.extend_from_slice(bytes);
        if self.pending.len() >= MIN_BATCH_BYTES.max(2 * self.left_over) {
            self.parse_pending(each)?;
        }
        if self.pending.len() > MAX_PENDING_BYTES {
            return Err(Malformed);
        }
        Ok(())
    }

    /// Passes the remaining objects to `each`, and returns the metadata of the page.
    pub(super) fn finish(mut self, each: &mut impl Each) -> Result<ListMeta, Malformed> {
        self.parse_pending(each)?;
        if self.part != Part::End || !self.pending.trim_ascii().is_empty() {
            return Err(Malformed);
        }
        self.metadata.ok_or(Malformed)
    }

    /// Parses as much as is complete. Text that is malformed looks incomplete, and so is reported
    /// only at the end of the page.
    fn parse_pending(&mut self, each: &mut impl Each) -> Result<(), Malformed> {
        let mut pending = std::mem::take(&mut self.pending);
        // The bytes can end in the middle of a character.
        let text = match str::from_utf8(&pending) {
            Ok(text) => text,
            Err(error) => str::from_utf8(&pending[..error.valid_up_to()]).map_err(|_| Malformed)?,
        };
        let mut rest = text;
        while let Some(after) = self.step(rest.trim_ascii_start(), each)? {
            rest = after;
        }
        let parsed = text.len() - rest.len();
        pending.drain(..parsed);
        self.left_over = pending.len();
        self.pending = pending;
        Ok(())
    }

    /// Parses the element at the start of `text`, and returns what follows it. Returns `None` if the
    /// element is not complete.
    fn step<'a>(
        &mut self,
        text: &'a str,
        each: &mut impl Each,
    ) -> Result<Option<&'a str>, Malformed> {
        let next_part = match (self.part, text.as_bytes().first()) {
            (Part::Start, Some(b'{')) | (Part::Items, Some(b']')) => Part::Members,
            (Part::Members, Some(b'}')) => Part::End,
            (Part::Members | Part::Items, Some(b',')) => self.part,
            (Part::Members, Some(_)) => return Ok(self.member(text)),
            (Part::Items, Some(_)) => {
                let Some((item, rest)) = value::<Received<'_>>(text) else {
                    return Ok(None);
                };
                each(&item)?;
                return Ok(Some(rest));
            }
            (Part::Start | Part::End, Some(_)) => return Err(Malformed),
            (_, None) => return Ok(None),
        };
        self.part = next_part;
        Ok(text.get(1..))
    }

    /// Parses one member of the list object, or only the start of it if it is the array of items.
    fn member<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let (name, rest) = value::<String>(text)?;
        let rest = rest
            .trim_ascii_start()
            .strip_prefix(':')?
            .trim_ascii_start();
        match name.as_str() {
            "items" if rest.starts_with('[') => {
                self.part = Part::Items;
                rest.get(1..)
            }
            // An empty list may have `null` for its items. Anything else must not pass for empty.
            "items" => rest.strip_prefix("null"),
            "metadata" => {
                let (metadata, rest) = value(rest)?;
                self.metadata = Some(metadata);
                Some(rest)
            }
            _ => {
                let (IgnoredAny, rest) = value(rest)?;
                // A number that reaches to the end of the text may have more digits to come.
                (!rest.is_empty()).then_some(rest)
            }
        }
    }
}

/// Parses the JSON value at the start of `text`, and returns it with the text that follows.
fn value<'a, T: Deserialize<'a>>(text: &'a str) -> Option<(T, &'a str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let value = values.next()?.ok()?;
    Some((value, text.get(values.byte_offset()..)?))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Parses `page`, with an attempt after its first `cut` bytes. Returns the items without their
    /// metadata, and the list's resourceVersion.
    fn parse(page: &[u8], cut: usize) -> Result<(Vec<Value>, String), Malformed> {
        let mut items = Vec::new();
        let mut each = |item: &Received<'_>| {
            items.push(item.decode().unwrap());
            Ok(())
        };
        let mut parser = PageParser::default();
        parser.push(&page[..cut], &mut each)?;
        parser.parse_pending(&mut each)?;
        parser.push(&page[cut..], &mut each)?;
        let metadata = parser.finish(&mut each)?;
        Ok((items, metadata.resource_version.unwrap()))
    }

    #[test]
    fn a_page_gives_the_same_objects_wherever_it_is_cut_and_a_part_of_it_is_an_error() {
        let items = vec![
            json!({"data": {"items": ["]}", "\\\"", "é𝄞"]}, "size": -12.5e3}),
            json!({}),
            json!({"flag": true}),
        ];
        let page = json!({
            "count": 1234, "items": items, "kind": "List", "metadata": {"resourceVersion": "7"},
        });
        for text in [format!("{page}"), format!("{page:#}")] {
            let text = text.as_bytes();
            for cut in 0..text.len() {
                assert_eq!(parse(text, cut).unwrap(), (items.clone(), "7".into()));
                assert!(parse(&text[..cut], 0).is_err(), "{cut} bytes");
            }
        }
    }

    #[test]
    fn only_null_or_an_empty_array_passes_for_an_empty_list() {
        let page =
            |items: &str| format!(r#"{{"metadata":{{"resourceVersion":"7"}},"items":{items}}}"#);
        for items in ["null", "[]", "[ ]"] {
            assert!(parse(page(items).as_bytes(), 0).unwrap().0.is_empty());
        }
        for items in ["{}", "3", "[3]", "[{]", "\"\""] {
            assert!(parse(page(items).as_bytes(), 0).is_err(), "{items}");
        }
        for text in ["<html>", r#"{"items":[]}"#, &(page("[]") + "{}")] {
            assert!(parse(text.as_bytes(), 0).is_err(), "{text}");
        }
    }

    #[test]
    fn a_page_of_large_objects_is_never_held_whole() {
        let item = json!({"data": "x".repeat(100_000)});
        let page = json!({"items": vec![item; 50], "metadata": {}}).to_string();
        let mut count = 0;
        let mut each = |_: &Received<'_>| {
            count += 1;
            Ok(())
        };
        let mut parser = PageParser::default();
        for chunk in page.as_bytes().chunks(16 << 10) {
            parser.push(chunk, &mut each).unwrap();
            assert!(parser.pending.capacity() <= 512 << 10);
        }
        parser.finish(&mut each).unwrap();
        assert_eq!(count, 50);
    }
}
