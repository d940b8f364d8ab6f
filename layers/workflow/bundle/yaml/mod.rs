//! Reads a stream of YAML or JSON documents into JSON values, as kubectl does.
//!
//! This module works on the parser's events and not through serde, for three reasons. kubectl reads
//! scalars by the rules of YAML 1.1, errors have to give lines, and no error may quote a value.

mod scalar;

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    fmt,
};

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput};

/// The size of the largest text that is read.
const MAX_TEXT_BYTES: usize = 32 << 20;

/// How much anchors and aliases may copy in one text, by the measure of [`Node::size`].
const MAX_COPIED_BYTES: usize = 32 << 20;

/// The deepest nesting of a document. Objects that are nested much deeper cannot be decoded.
const MAX_DEPTH: usize = 100;

/// The position of an object or of a mistake. Documents and lines are counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) document: usize,
    pub(super) line: usize,
}

/// One document of the text.
pub(super) struct Document {
    pub(super) value: Value,
    pub(super) place: Place,
    /// The line of each entry of the document's `items`, as far as the lines are known.
    pub(super) item_lines: Vec<usize>,
}

/// Passes each document of `text` to `visit`. An error says what is wrong and where.
pub(super) fn read(
    text: &str,
    mut visit: impl FnMut(Document) -> Result<(), String>,
) -> Result<(), String> {
    if text.len() > MAX_TEXT_BYTES {
        let (length, limit) = (text.len(), MAX_TEXT_BYTES >> 20);
        return Err(format!(
            "it has {length} bytes, and the limit is {limit} MiB"
        ));
    }
    // Files that have been joined may each have brought a byte order mark.
    let mut text = Cow::from(text.trim_start_matches('\u{feff}'));
    if text.contains("\n\u{feff}") {
        text = text.replace("\n\u{feff}", "\n").into();
    }
    if is_json(&text) {
        return read_json(&text, visit);
    }
    let mut reader = Reader {
        parser: Parser::new_from_str(&text),
        place: Place {
            document: 1,
            line: 1,
        },
        anchors: HashMap::new(),
        copied: 0,
        item_lines: Vec::new(),
    };
    while let Some(document) = reader.document()? {
        visit(document)?;
    }
    Ok(())
}

/// Returns `true` if `text` is a series of JSON objects, which is not valid YAML if it has several.
fn is_json(text: &str) -> bool {
    let values = serde_json::Deserializer::from_str(text);
    let mut values = values.into_iter::<serde::de::IgnoredAny>();
    text.trim_start().starts_with('{') && values.all(|value| value.is_ok())
}

fn read_json(
    text: &str,
    mut visit: impl FnMut(Document) -> Result<(), String>,
) -> Result<(), String> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let mut place = Place {
        document: 0,
        line: 1,
    };
    let mut previous_start = 0;
    loop {
        let rest = text.get(values.byte_offset()..).unwrap_or_default();
        let start = text.len() - rest.trim_start().len();
        let passed = text.get(previous_start..start).unwrap_or_default();
        previous_start = start;
        place.document += 1;
        place.line += passed.matches('\n').count();
        let Some(value) = values.next() else {
            return Ok(());
        };
        // serde_json's errors about syntax quote nothing from the text.
        let value = value.map_err(|error| format!("{place}: {error}"))?;
        visit(Document {
            value,
            place,
            item_lines: Vec::new(),
        })?;
    }
}

/// A YAML node that has been converted to JSON.
#[derive(Clone)]
struct Node {
    value: Value,
    /// Roughly how many bytes of memory the value takes.
    size: usize,
    /// How many levels of collections the value has.
    height: usize,
}

impl Node {
    fn new(value: Value) -> Self {
        let size = match &value {
            Value::String(text) => size_of::<Value>() + text.len(),
            // A map allocates room for several entries at once.
            Value::Object(_) => 16 * size_of::<Value>(),
            _ => size_of::<Value>(),
        };
        Self {
            value,
            size,
            height: 0,
        }
    }

    /// Counts `child` as a part of this collection, and returns the child's value.
    fn absorb(&mut self, child: Self) -> Value {
        self.size += child.size;
        self.height = self.height.max(child.height + 1);
        child.value
    }
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    /// The place of the latest event.
    place: Place,
    anchors: HashMap<usize, Node>,
    /// How much anchors and aliases have copied so far.
    copied: usize,
    /// The lines of the entries of the current document's `items`.
    item_lines: Vec<usize>,
}

impl<'a> Reader<'a> {
    /// Reads the next document, or returns `None` at the end of the text.
    fn document(&mut self) -> Result<Option<Document>, String> {
        loop {
            match self.event()? {
                Event::StreamEnd => return Ok(None),
                Event::StreamStart | Event::DocumentStart(..) => {}
                Event::DocumentEnd => self.place.document += 1,
                event => {
                    let place = self.place;
                    let value = self.node(event, 0, false)?.value;
                    self.anchors.clear();
                    return Ok(Some(Document {
                        value,
                        place,
                        item_lines: std::mem::take(&mut self.item_lines),
                    }));
                }
            }
        }
    }

    /// Returns the next event that is not a comment.
    fn event(&mut self) -> Result<Event<'a>, String> {
        loop {
            match self.parser.next_event() {
                None => return Ok(Event::StreamEnd),
                Some(Ok((event, span))) if is_structural(&event) => {
                    self.place.line = span.start.line();
                    return Ok(event);
                }
                Some(Ok(_)) => {}
                Some(Err(error)) => {
                    self.place.line = error.marker().line();
                    // This is the only message of the parser that quotes a part of a value.
                    const QUOTING: &str = "unexpected character";
                    let message = error.info();
                    let is_quoting = message.starts_with(QUOTING);
                    return Err(self.fault(if is_quoting { QUOTING } else { &message }));
                }
            }
        }
    }

    /// Reads the node that starts with `event`, below `depth` collections. `is_items` says whether
    /// the node is the value of the document's `items`.
    fn node(&mut self, event: Event<'a>, depth: usize, is_items: bool) -> Result<Node, String> {
        self.check_depth(depth)?;
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                let is_plain = style == ScalarStyle::Plain;
                let value = scalar::resolve(&text, is_plain, tag.as_deref());
                (Node::new(value.map_err(|why| self.fault(why))?), anchor)
            }
            Event::SequenceStart(_, anchor, _) => (self.sequence(depth, is_items)?, anchor),
            Event::MappingStart(_, anchor, _) => (self.mapping(depth)?, anchor),
            Event::Alias(anchor) => return self.alias(anchor, depth),
            _ => return Err(self.fault("a value is missing")),
        };
        if anchor != 0 {
            self.charge(node.size)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn alias(&mut self, anchor: usize, depth: usize) -> Result<Node, String> {
        let Some(node) = self.anchors.get(&anchor) else {
            return Err(self.fault("an alias refers to no finished anchor of its document"));
        };
        let node = node.clone();
        self.check_depth(depth + node.height)?;
        self.charge(node.size)?;
        Ok(node)
    }

    fn sequence(&mut self, depth: usize, is_items: bool) -> Result<Node, String> {
        let mut node = Node::new(Value::Null);
        let mut items = Vec::new();
        loop {
            let event = self.event()?;
            if event == Event::SequenceEnd {
                node.value = items.into();
                return Ok(node);
            }
            if is_items {
                self.item_lines.push(self.place.line);
            }
            items.push(node.absorb(self.node(event, depth + 1, false)?));
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<Node, String> {
        let mut node = Node::new(Map::new().into());
        let mut fields = Map::new();
        // The keys whose values have come from a merge key, and may be replaced.
        let mut inherited = HashSet::new();
        loop {
            let event = self.event()?;
            if event == Event::MappingEnd {
                break;
            }
            let place = self.place;
            let is_merge = event.scalar() == Some(("<<", ScalarStyle::Plain));
            let key = match node.absorb(self.node(event, depth + 1, false)?) {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                _ => {
                    let cause = "a key is not text, as when a template's `{{ .. }}` is left in";
                    return Err(format!("{place}: {cause}"));
                }
            };
            let event = self.event()?;
            let is_items = depth == 0 && key == "items";
            let value = node.absorb(self.node(event, depth + 1, is_items)?);
            if is_merge {
                // In kubectl, a merge key also replaces the entries that stand before it.
                for (key, value) in merged(value).map_err(|cause| format!("{place}: {cause}"))? {
                    inherited.insert(key.clone());
                    fields.insert(key, value);
                }
            } else if !inherited.remove(&key)
                && fields.get(&key).is_some_and(|earlier| *earlier != value)
            {
                // kubectl would keep the later value. If a `---` is missing, that drops an object.
                let hint = if depth == 0 {
                    "; is a `---` missing?"
                } else {
                    ""
                };
                return Err(format!(
                    "{place}: a key is repeated with another value{hint}"
                ));
            } else {
                fields.insert(key, value);
            }
        }
        node.value = fields.into();
        Ok(node)
    }

    fn check_depth(&self, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(self.fault(format!("it is nested deeper than {MAX_DEPTH} levels")));
        }
        Ok(())
    }

    /// Counts a copy of `size` bytes against the limit, which stops aliases that multiply.
    fn charge(&mut self, size: usize) -> Result<(), String> {
        self.copied += size;
        if self.copied > MAX_COPIED_BYTES {
            let limit = MAX_COPIED_BYTES >> 20;
            return Err(self.fault(format!("its aliases expand to more than {limit} MiB")));
        }
        Ok(())
    }

    fn fault(&self, cause: impl fmt::Display) -> String {
        format!("{}: {cause}", self.place)
    }
}

fn is_structural(event: &Event<'_>) -> bool {
    event.is_node()
        || matches!(
            event,
            Event::StreamEnd | Event::DocumentEnd | Event::SequenceEnd | Event::MappingEnd
        )
}

/// Returns the entries that the value of a merge key stands for. Of several mappings, the first wins.
fn merged(source: Value) -> Result<Map<String, Value>, &'static str> {
    let mut fields = Map::new();
    let sources = match source {
        Value::Array(sources) => sources,
        source => vec![source],
    };
    for source in sources {
        let Value::Object(source) = source else {
            return Err("`<<` needs a mapping or a list of mappings");
        };
        for (key, value) in source {
            fields.entry(key).or_insert(value);
        }
    }
    Ok(fields)
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "document {}, line {}", self.document, self.line)
    }
}
