//! Passes JSON through the user's types and functions.
//!
//! An object's *content* is all of it but `apiVersion`, `kind` and `metadata`.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use serde_json::{Value, json};
use serde_path_to_error::Segment;

use crate::{
    error::Error,
    object::{Kind, Object},
    util::pointer_to,
};

/// The fields of an object that are not its content.
pub(super) const ENVELOPE: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// One version of a kind.
#[derive(Clone)]
pub(crate) struct Version {
    pub(crate) kind: Kind,
    pub(crate) schema: Arc<Value>,
    /// Returns content as it is after the Rust type has read and written it.
    pub(super) reread: fn(&Value) -> Result<Value, Misfit>,
}

/// Converts content, or says why it cannot.
pub(super) type Function = Arc<dyn Fn(&Value) -> Result<Value, String> + Send + Sync>;

/// A version other than the hub.
#[derive(Clone)]
pub(super) struct Spoke {
    pub(super) version: Version,
    pub(super) to_hub: Function,
    pub(super) from_hub: Function,
}

/// The place at which content does not fit a Rust type.
#[derive(Default)]
pub(super) struct Misfit {
    /// A JSON pointer to the value, or to the object that lacks a field.
    pub(super) pointer: String,
    /// serde's message, which may quote the value.
    pub(super) message: String,
}

impl Misfit {
    /// Describes the fault without quoting the value.
    pub(super) fn describe(&self) -> String {
        let path = self.pointer.trim_start_matches('/').replace('/', ".");
        match path.as_str() {
            "" => "it does not fit its Rust type".into(),
            path => format!("`{path}` does not fit its Rust type"),
        }
    }
}

impl Version {
    pub(super) fn of<K: Object>() -> Self {
        Self {
            kind: Kind::of::<K>(),
            schema: Arc::default(),
            reread: |content| {
                let reread = || encode(&decode::<K>(content)?).map_err(|_| Misfit::default());
                catch_unwind(AssertUnwindSafe(reread)).unwrap_or_else(|_| Err(Misfit::default()))
            },
        }
    }

    /// Returns the version without its group, such as `v1`.
    pub(crate) fn name(&self) -> &str {
        self.kind.version()
    }
}

impl Spoke {
    pub(super) fn new<V: Object, Hub: Object>(
        to_hub: impl Fn(V) -> Hub + Send + Sync + 'static,
        from_hub: impl Fn(Hub) -> V + Send + Sync + 'static,
    ) -> Self {
        Self {
            version: Version::of::<V>(),
            to_hub: erase(to_hub),
            from_hub: erase(from_hub),
        }
    }
}

fn erase<A: Object, B: Object>(function: impl Fn(A) -> B + Send + Sync + 'static) -> Function {
    Arc::new(move |content| {
        let call = || {
            let object = decode(content).map_err(|misfit| misfit.describe())?;
            encode(&function(object)).map_err(|error| format!("the result is not JSON: {error}"))
        };
        catch_unwind(AssertUnwindSafe(call))
            .unwrap_or_else(|payload| Err(Error::from_panic(&*payload).to_string()))
    })
}

fn decode<K: Object>(content: &Value) -> Result<K, Misfit> {
    let mut object = content.as_object().cloned().unwrap_or_default();
    object.insert("apiVersion".into(), K::api_version(&()).into());
    object.insert("kind".into(), K::kind(&()).into());
    object.insert("metadata".into(), json!({}));
    serde_path_to_error::deserialize(Value::Object(object)).map_err(|error| {
        let mut pointer = String::new();
        for segment in error.path() {
            pointer = match segment {
                Segment::Seq { index } => format!("{pointer}/{index}"),
                Segment::Map { key } | Segment::Enum { variant: key } => pointer_to(&pointer, key),
                Segment::Unknown => break,
            };
        }
        let message = error.inner().to_string();
        Misfit { pointer, message }
    })
}

fn encode<K: Object>(object: &K) -> serde_json::Result<Value> {
    // By way of text, an `f32` keeps its short form.
    let mut content: Value = serde_json::from_slice(&serde_json::to_vec(object)?)?;
    if let Value::Object(fields) = &mut content {
        fields.retain(|name, _| !ENVELOPE.contains(&name.as_str()));
    }
    write_whole_numbers_as_integers(&mut content);
    Ok(content)
}

/// The API server writes 1.0 as 1, and the two must compare as equal.
fn write_whole_numbers_as_integers(value: &mut Value) {
    match value {
        Value::Object(fields) => fields
            .values_mut()
            .for_each(write_whole_numbers_as_integers),
        Value::Array(items) => items.iter_mut().for_each(write_whole_numbers_as_integers),
        Value::Number(number) if number.is_f64() => {
            let float = number.as_f64().unwrap_or(f64::NAN);
            if float.fract() == 0.0 && float.abs() < 2f64.powi(53) {
                *value = (float as i64).into();
            }
        }
        _ => {}
    }
}
