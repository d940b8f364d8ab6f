//! Makes content fit its Rust type by filling in the fields that it lacks.
//!
//! It makes two copies, with different placeholders. Whatever differs between the conversions of the
//! two has come from a placeholder.

use serde_json::{Value, json};

use super::typed::{Misfit, Version};
use crate::util::pointer_to;

/// How many times content is decoded before it is given up on. Each missing field takes a few.
const MAX_ATTEMPTS: usize = 512;

/// How many changed values a type may refuse before [`vary`] leaves all strings alone.
const MAX_REFUSALS: usize = 16;

/// Content that fits its type.
pub(super) struct Completed {
    pub(super) first: Value,
    /// The same with other placeholders, or `None` if there are none.
    pub(super) second: Option<Value>,
    /// `first` as the type has read it, which leaves out the fields that the type does not know.
    pub(super) reread: Value,
    /// Whether a field was missing that the type has no default for.
    pub(super) is_partial: bool,
}

/// A field that is missing at each of `pointers`, which differ only in the indexes of lists.
struct Gap {
    pointers: Vec<String>,
    /// The pairs of placeholders that the type has not refused yet. The last is in use.
    candidates: Vec<[Value; 2]>,
}

impl Gap {
    fn fill(&self, content: &mut Value, copy: usize) {
        let Some(placeholder) = self.candidates.last().and_then(|pair| pair.get(copy)) else {
            return;
        };
        for pointer in &self.pointers {
            set(content, pointer, Some(placeholder.clone()));
        }
    }

    /// Inside a flattened struct, serde reports a fault at the parent of the field.
    fn explains(&self, misfit: &Misfit) -> bool {
        let at = &misfit.pointer;
        let mut pointers = self.pointers.iter();
        pointers.any(|pointer| is_within(pointer, at) || is_within(at, pointer))
    }
}

fn candidates() -> Vec<[Value; 2]> {
    vec![
        [json!("192.0.2.1"), json!("192.0.2.2")],
        [json!("2000-01-01T00:00:00Z"), json!("2001-01-01T00:00:00Z")],
        [json!([]), json!([])],
        [json!({}), json!({})],
        [json!(false), json!(true)],
        [json!(1), json!(2)],
        [json!("1"), json!("2")],
    ]
}

/// Fills in what `content` lacks. Fails if it has a value that the type cannot hold.
pub(super) fn complete(version: &Version, content: &Value) -> Result<Completed, Misfit> {
    let mut first = content.clone();
    let mut gaps: Vec<Gap> = Vec::new();
    let mut attempts = 0;
    let reread = loop {
        let misfit = match (version.reread)(&first) {
            Ok(reread) => break reread,
            Err(misfit) => misfit,
        };
        attempts += 1;
        if attempts > MAX_ATTEMPTS || !mend(&mut first, &mut gaps, &misfit) {
            return Err(misfit);
        }
    };

    let mut defaulted = Vec::new();
    find_defaults(&first, &reread, "", &mut defaulted);
    let mut second = None;
    if !gaps.is_empty() || !defaulted.is_empty() {
        let mut other = reread.clone();
        for gap in &gaps {
            gap.fill(&mut other, 1);
        }
        second = Some(vary(version, other, &defaulted));
    }
    Ok(Completed {
        first,
        second,
        reread,
        is_partial: !gaps.is_empty(),
    })
}

/// Changes `content` so that it may get past `misfit`. Returns `false` if nothing can be done.
fn mend(content: &mut Value, gaps: &mut Vec<Gap>, misfit: &Misfit) -> bool {
    if misfit.message.starts_with("missing field")
        && let Some(name) = quoted(&misfit.message).next()
    {
        let mut pointers = Vec::new();
        let steps: Vec<&str> = misfit.pointer.split('/').skip(1).collect();
        find_gaps(content, &steps, name, "", &mut pointers);
        let gap = Gap {
            pointers,
            candidates: candidates(),
        };
        gap.fill(content, 0);
        let is_found = !gap.pointers.is_empty();
        gaps.push(gap);
        return is_found;
    }
    // Server-side apply leaves `null` where it has removed every field of an object.
    if content.pointer(&misfit.pointer) == Some(&Value::Null) {
        return set(content, &misfit.pointer, None);
    }
    let Some(gap) = gaps.last_mut().filter(|gap| gap.explains(misfit)) else {
        return false;
    };
    gap.candidates.pop();
    let variants = variants_in(misfit);
    if let (Some(&one), Some(&other)) = (variants.first(), variants.last()) {
        gap.candidates = vec![
            [json!({one: "1"}), json!({one: "2"})],
            [json!({one: {}}), json!({one: {}})],
            [json!(one), json!(other)],
        ];
    }
    gap.fill(content, 0);
    !gap.candidates.is_empty()
}

/// Collects the places where the object at `steps` lacks the field `name`. It looks at every item of
/// each list on the way, so that a long list takes no more attempts than a short one.
fn find_gaps(value: &Value, steps: &[&str], name: &str, at: &str, found: &mut Vec<String>) {
    match (value, steps) {
        (Value::Object(fields), []) if !fields.contains_key(name) => {
            found.push(pointer_to(at, name));
        }
        (Value::Object(_), [step, rest @ ..]) => {
            if let Some(child) = value.pointer(&format!("/{step}")) {
                find_gaps(child, rest, name, &format!("{at}/{step}"), found);
            }
        }
        (Value::Array(items), [_, rest @ ..]) => {
            for (index, item) in items.iter().enumerate() {
                find_gaps(item, rest, name, &format!("{at}/{index}"), found);
            }
        }
        _ => {}
    }
}

/// Collects the places of the values in `reread` that the type has supplied by itself.
fn find_defaults(stated: &Value, reread: &Value, at: &str, found: &mut Vec<String>) {
    match reread {
        Value::Null => {}
        Value::Object(fields) if !fields.is_empty() => {
            for (name, value) in fields {
                find_defaults(&stated[name], value, &pointer_to(at, name), found);
            }
        }
        Value::Array(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                find_defaults(&stated[index], item, &format!("{at}/{index}"), found);
            }
        }
        _ if stated.is_null() => found.push(at.into()),
        _ => {}
    }
}

/// Gives the scalars of `content` at `pointers` other values, as far as the type accepts that.
pub(crate) fn vary(version: &Version, content: Value, pointers: &[String]) -> Value {
    let varied = |with_strings: bool| {
        let mut varied = content.clone();
        for pointer in pointers {
            let other = match content.pointer(pointer) {
                Some(Value::Bool(flag)) => json!(!flag),
                Some(Value::Number(number)) => {
                    json!(if number.as_i64() == Some(1) { 2 } else { 1 })
                }
                Some(Value::String(text)) if with_strings => json!(format!("1{text}")),
                _ => continue,
            };
            set(&mut varied, pointer, Some(other));
        }
        varied
    };
    let mut attempt = varied(true);
    for _ in 0..MAX_REFUSALS {
        let Err(misfit) = (version.reread)(&attempt) else {
            return attempt;
        };
        let Some(original) = content.pointer(&misfit.pointer) else {
            break;
        };
        let other_variant = variants_in(&misfit).into_iter().find(|one| original != one);
        let next = other_variant.map_or_else(|| original.clone(), Value::from);
        set(&mut attempt, &misfit.pointer, Some(next));
    }
    varied(false)
}

/// Sets or removes the field at `pointer`. Returns `false` if its parent is not an object.
fn set(content: &mut Value, pointer: &str, value: Option<Value>) -> bool {
    if let (Some(place), Some(value)) = (content.pointer_mut(pointer), &value) {
        *place = value.clone();
        return true;
    }
    let (parent, name) = pointer.rsplit_once('/').unwrap_or_default();
    let Some(Value::Object(fields)) = content.pointer_mut(parent) else {
        return false;
    };
    let name = name.replace("~1", "/").replace("~0", "~");
    match value {
        Some(value) => fields.insert(name, value),
        None => fields.remove(&name),
    };
    true
}

fn is_within(inner: &str, outer: &str) -> bool {
    let rest = inner.strip_prefix(outer);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Returns the variants that serde lists when it meets an unknown one.
fn variants_in(misfit: &Misfit) -> Vec<&str> {
    match misfit.message.rsplit_once(", expected ") {
        Some((fault, list)) if fault.starts_with("unknown variant") => quoted(list).collect(),
        _ => Vec::new(),
    }
}

fn quoted(message: &str) -> impl Iterator<Item = &str> {
    message.split('`').skip(1).step_by(2)
}
