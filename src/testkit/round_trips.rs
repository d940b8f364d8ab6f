//! Tries a conversion on objects that are drawn from the schemas of its CRDs.

use std::collections::BTreeSet;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use super::samples::Sampler;
use crate::{
    deploy::Schema,
    error::{Error, ErrorKind},
    object::Object,
    util::pointer_to,
    webhook::{AnyConversion, Conversion, ConvertedVersion as Version},
};

/// How many objects are drawn for each ordered pair of versions.
const SAMPLES: u64 = 200;

/// Checks `conversion` on objects that are drawn from the schemas in `crds`. It needs no API server,
/// and draws the same objects each time.
///
/// For every two versions, in both directions:
///
/// - Each object fits its Rust type, and no function panics.
/// - The result is valid under the other version's schema, and the API server would prune none of it.
/// - The object comes back as it was.
/// - The functions agree with each other: without the annotations that keep lost fields, a second
///   round trip changes nothing more than the first did. Swapped fields and wrong units fail this.
///
/// It returns the fields that come back only by way of an annotation, such as `v1 spec.tls`. Compare
/// them with those that you expect, to catch a field that a function has forgotten.
///
/// CEL rules are not evaluated, so an object may be drawn that one of them would refuse.
///
/// # Errors
///
/// Fails with [`ErrorKind::Testkit`] and a small object that shows the fault, or if no valid object can
/// be drawn. For a required string with a rare `pattern`, give the schema an `example`. Fails with
/// [`ErrorKind::Config`] if `conversion` and `crds` do not have the same versions.
pub fn check_round_trips<Hub: Object>(
    conversion: &Conversion<Hub>,
    crds: impl IntoIterator<Item = CustomResourceDefinition>,
) -> Result<Vec<String>, Error> {
    let mut conversion = conversion.erased.clone();
    for crd in crds {
        conversion.learn(&crd);
    }
    conversion.check()?;
    let mut kept = BTreeSet::new();
    for from in conversion.versions() {
        for to in conversion.versions().filter(|to| to.kind != from.kind) {
            let trip = Trip {
                conversion: &conversion,
                from,
                to,
                source: Schema::new((*from.schema).clone()),
                target: Schema::new((*to.schema).clone()),
            };
            kept.extend(trip.check_samples()?);
        }
    }
    Ok(Vec::from_iter(kept))
}

/// The way from one version to another and back.
struct Trip<'a> {
    conversion: &'a AnyConversion,
    from: &'a Version,
    to: &'a Version,
    source: Schema,
    target: Schema,
}

impl Trip<'_> {
    fn check_samples(&self) -> Result<BTreeSet<String>, Error> {
        let cannot = |cause: String| {
            let (from, to) = (self.from.name(), self.to.name());
            let what = format!("{} from {from} to {to} and back", self.from.kind);
            Error::cannot(ErrorKind::Testkit, "take", what, cause)
        };
        let mut kept = BTreeSet::new();
        let mut tried = 0;
        for seed in 0..SAMPLES {
            let drawn = Sampler::new(seed).draw(&self.from.schema);
            let Some(object) = drawn.and_then(|content| self.admitted(content)) else {
                continue;
            };
            tried += 1;
            match self.check(&object) {
                Ok(fields) => kept.extend(fields),
                Err(fault) => {
                    let (object, fault) = self.shrink(object, fault);
                    return Err(cannot(format!(
                        "{fault}. The object is {}",
                        content(&object)
                    )));
                }
            }
        }
        if tried == 0 {
            let error = cannot("no valid object could be drawn from the schema".into());
            return Err(error.remedy("give each required string that has a `pattern` an `example`"));
        }
        Ok(kept)
    }

    /// Returns the object as the API server would store it, or `None` if it would refuse it.
    fn admitted(&self, content: Value) -> Option<Value> {
        let mut object = content.as_object()?.clone();
        object.insert("apiVersion".into(), self.from.kind.api_version().into());
        object.insert("kind".into(), self.from.kind.name().into());
        object.insert("metadata".into(), json!({"name": "sample"}));
        let mut object = Value::Object(object);
        self.source
            .objection(&mut object)
            .is_none()
            .then_some(object)
    }

    /// Returns the fields of `object` that only annotations preserve, or says what is wrong.
    fn check(&self, object: &Value) -> Result<Vec<String>, String> {
        let convert = |object: &Value, to: &Version| {
            let converted = self.conversion.convert(object, to.kind.api_version());
            converted.map_err(|error| error.to_string())
        };
        let there = convert(object, self.to)?;
        if let Some(objection) = self.target.objection(&mut there.clone()) {
            let version = self.to.name();
            return Err(format!(
                "at {version} it is {}, but {objection}",
                content(&there)
            ));
        }
        let back = content(&convert(&there, self.from)?);
        if back != content(object) {
            return Err(format!("it comes back as {back}"));
        }

        let bare_trip = |object: &Value| {
            let there = without_annotations(convert(object, self.to)?);
            convert(&there, self.from).map(without_annotations)
        };
        let once = bare_trip(object)?;
        let twice = bare_trip(&once)?;
        if once != twice {
            let (once, twice) = (content(&once), content(&twice));
            return Err(format!(
                "the functions disagree, as one round trip gives {once} and the next {twice}"
            ));
        }
        let mut lost = Vec::new();
        find_lost(object, &once, "", &mut lost);
        let name = |path: String| format!("{} {}", self.from.name(), path.trim_start_matches('.'));
        Ok(lost.into_iter().map(name).collect())
    }

    /// Removes fields and items from `object` for as long as it stays valid and still has a fault.
    fn shrink(&self, mut object: Value, mut fault: String) -> (Value, String) {
        loop {
            let whole = content(&object);
            let mut pointers = Vec::new();
            find_parts(&whole, "", &mut pointers);
            let smaller = pointers.into_iter().find_map(|(parent, name)| {
                let mut smaller = whole.clone();
                match smaller.pointer_mut(&parent)? {
                    Value::Array(items) => drop(items.remove(name.parse().ok()?)),
                    other => drop(other.as_object_mut()?.remove(&name)),
                }
                // A default may put back what has been removed.
                let smaller = self.admitted(smaller)?;
                if content(&smaller).to_string().len() >= whole.to_string().len() {
                    return None;
                }
                let fault = self.check(&smaller).err()?;
                Some((smaller, fault))
            });
            match smaller {
                Some(next) => (object, fault) = next,
                None => return (object, fault),
            }
        }
    }
}

fn content(object: &Value) -> Value {
    let mut content = object.as_object().cloned().unwrap_or_default();
    content.retain(|name, _| !["apiVersion", "kind", "metadata"].contains(&name.as_str()));
    content.into()
}

fn without_annotations(mut object: Value) -> Value {
    object["metadata"] = json!({"name": "sample"});
    object
}

/// Collects each field and item of `value`, as the JSON pointer of its parent and its name or index.
fn find_parts(value: &Value, at: &str, found: &mut Vec<(String, String)>) {
    let parts: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, it)| (name.clone(), it)).collect(),
        Value::Array(items) => (0..)
            .map(|index: usize| index.to_string())
            .zip(items)
            .collect(),
        _ => return,
    };
    for (name, part) in parts {
        found.push((at.into(), name.clone()));
        find_parts(part, &pointer_to(at, &name), found);
    }
}

/// Collects the paths at which `returned` lacks or has changed a value of `original`.
fn find_lost(original: &Value, returned: &Value, at: &str, found: &mut Vec<String>) {
    match (original, returned) {
        (Value::Object(fields), Value::Object(_)) => {
            for (name, value) in fields {
                find_lost(value, &returned[name], &format!("{at}.{name}"), found);
            }
        }
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => {
            for (item, other) in items.iter().zip(others) {
                find_lost(item, other, &format!("{at}[*]"), found);
            }
        }
        _ if original != returned => found.push(at.into()),
        _ => {}
    }
}
