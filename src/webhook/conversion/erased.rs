//! A conversion with its Rust types erased, which converts whole objects as JSON.

use std::{iter::once, sync::Arc};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::{Value, json};

use super::{
    kept::{self, Annotations},
    partial::Leg,
    schema,
    typed::{ENVELOPE, Spoke, Version},
};
use crate::{
    error::{Error, ErrorKind},
    object::{Key, Kind, Object},
};

const DEFAULT_MIGRATION_RATE: u32 = 50;

#[derive(Clone)]
pub(crate) struct AnyConversion {
    pub(crate) hub: Version,
    pub(super) spokes: Vec<Spoke>,
    pub(crate) stored: Kind,
    pub(crate) unserved: Vec<Kind>,
    pub(crate) migration_rate: u32,
    /// The versions in the CRDs that the operator ships for the kind, with their schemas.
    shipped: Vec<(String, Arc<Value>)>,
}

/// An object at another version.
pub(super) struct Converted {
    pub(super) object: Value,
    /// Why the object lacks some of what it should have, if it does.
    pub(super) fault: Option<Error>,
}

/// An object that has been taken apart for conversion.
struct Parts {
    name: String,
    content: Value,
    annotations: Annotations,
    fault: Option<String>,
}

impl AnyConversion {
    pub(super) fn new<Hub: Object>() -> Self {
        Self {
            hub: Version::of::<Hub>(),
            spokes: Vec::new(),
            stored: Kind::of::<Hub>(),
            unserved: Vec::new(),
            migration_rate: DEFAULT_MIGRATION_RATE,
            shipped: Vec::new(),
        }
    }

    /// Returns the kind at each version, with the hub first.
    pub(crate) fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.versions().map(|version| &version.kind)
    }

    pub(crate) fn versions(&self) -> impl Iterator<Item = &Version> {
        once(&self.hub).chain(self.spokes.iter().map(|spoke| &spoke.version))
    }

    pub(crate) fn needs_webhook(&self) -> bool {
        !self.spokes.is_empty()
    }

    pub(crate) fn crd_name(&self) -> String {
        format!("{}.{}", self.hub.kind.plural(), self.hub.kind.group())
    }

    pub(crate) fn is_for(&self, group: &str, kind: &str) -> bool {
        self.hub.kind.group() == group && self.hub.kind.name() == kind
    }

    /// Takes the schemas from `crd`, if it is for this kind.
    pub(crate) fn learn(&mut self, crd: &CustomResourceDefinition) {
        if !self.is_for(&crd.spec.group, &crd.spec.names.kind) {
            return;
        }
        for shipped in &crd.spec.versions {
            let schema = Arc::new(schema::of(shipped));
            let spokes = self.spokes.iter_mut().map(|spoke| &mut spoke.version);
            for version in once(&mut self.hub).chain(spokes) {
                if version.name() == shipped.name {
                    version.schema = schema.clone();
                }
            }
            self.shipped.push((shipped.name.clone(), schema));
        }
    }

    /// Fails with [`ErrorKind::Config`] if the versions contradict each other or the CRDs.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let refuse = |cause: String, remedy: &str| {
            Err(Error::cannot(ErrorKind::Config, "convert", self.crd_name(), cause).remedy(remedy))
        };
        let add_version = "add it with `Conversion::version`";
        let is_shipped = |kind: &Kind| self.shipped.iter().any(|(it, _)| it == kind.version());
        for kind in self.kinds().chain([&self.stored]).chain(&self.unserved) {
            if !self.is_for(kind.group(), kind.name()) {
                let cause = format!("{kind:?} is not a version of that kind");
                return refuse(cause, "give every version one group and one kind");
            }
            if !is_shipped(kind) {
                let cause = format!("the operator has no CRD with version {}", kind.version());
                return refuse(cause, "give that to `Operator::crd`");
            }
            if self.kinds().filter(|other| *other == kind).count() > 1 {
                let cause = format!("version {} is declared twice", kind.version());
                return refuse(cause, "declare it once");
            }
        }
        for (name, schema) in &self.shipped {
            let is_declared = self.versions().any(|version| version.name() == name);
            if !is_declared && (self.needs_webhook() || *schema != self.hub.schema) {
                return refuse(format!("version {name} has no conversion"), add_version);
            }
        }
        if self.unserved.contains(&self.hub.kind) {
            let cause = "the hub is not served".into();
            return refuse(cause, "make a version that is served the hub");
        }
        Ok(())
    }

    /// Converts `object` to `api_version`, as the webhook would.
    ///
    /// Fails with [`ErrorKind::Decode`] if either version is unknown, and also where the webhook would
    /// only log the fault: the object does not fit its type, a function panics, or there is no room
    /// for what must be kept.
    pub(crate) fn convert(&self, object: &Value, api_version: &str) -> Result<Value, Error> {
        let converted = self.convert_at_any_cost(object, api_version)?;
        converted.fault.map_or(Ok(converted.object), Err)
    }

    /// Converts `object` as far as that is possible. Fails only if a version is unknown, or if the
    /// result would overwrite fields that there was no room to keep.
    pub(super) fn convert_at_any_cost(
        &self,
        object: &Value,
        api_version: &str,
    ) -> Result<Converted, Error> {
        let name = describe(object);
        let cannot = |cause: String| {
            let what = format!("{name} to {api_version}");
            Error::cannot(ErrorKind::Decode, "convert", what, cause)
        };
        let metadata = &object["metadata"];
        if object["kind"] != self.hub.kind.name() || !(metadata.is_object() || metadata.is_null()) {
            return Err(cannot(format!("it is not a {}", self.hub.kind)));
        }
        let source = object["apiVersion"].as_str().unwrap_or_default();
        let from = self.spoke(source).map_err(cannot)?;
        let to = self.spoke(api_version).map_err(cannot)?;

        let mut content = object.as_object().cloned().unwrap_or_default();
        content.retain(|name, _| !ENVELOPE.contains(&name.as_str()));
        let annotations = metadata["annotations"].as_object();
        let mut parts = Parts {
            name: name.clone(),
            content: content.into(),
            annotations: annotations.cloned().unwrap_or_default(),
            fault: None,
        };
        if let Some(spoke) = from.filter(|_| source != api_version) {
            let [inward, outward] = self.legs(spoke);
            self.step(&mut parts, inward, outward).map_err(cannot)?;
        }
        if let Some(spoke) = to.filter(|_| source != api_version) {
            let [inward, outward] = self.legs(spoke);
            self.step(&mut parts, outward, inward).map_err(cannot)?;
        }

        let mut metadata = metadata.as_object().cloned().unwrap_or_default();
        if !parts.annotations.is_empty() {
            metadata.insert("annotations".into(), parts.annotations.into());
        } else if annotations.is_some_and(|had| !had.is_empty()) {
            metadata.remove("annotations");
        }
        let mut converted = parts.content.as_object().cloned().unwrap_or_default();
        converted.insert("apiVersion".into(), api_version.into());
        converted.insert("kind".into(), self.hub.kind.name().into());
        converted.insert("metadata".into(), metadata.into());
        Ok(Converted {
            object: converted.into(),
            fault: parts.fault.map(cannot),
        })
    }

    /// Returns the spoke for `api_version`, or `None` if objects at that version are like the hub's.
    fn spoke(&self, api_version: &str) -> Result<Option<&Spoke>, String> {
        let mut spokes = self.spokes.iter();
        let spoke = spokes.find(|spoke| spoke.version.kind.api_version() == api_version);
        let is_alike = |(name, _): &(String, _)| {
            !self.needs_webhook() && api_version == format!("{}/{name}", self.hub.kind.group())
        };
        let is_hub =
            api_version == self.hub.kind.api_version() || self.shipped.iter().any(is_alike);
        if spoke.is_none() && !is_hub {
            return Err(format!("the operator knows no version {api_version:?}"));
        }
        Ok(spoke)
    }

    /// Returns the way from `spoke` to the hub, and the way back.
    fn legs<'a>(&'a self, spoke: &'a Spoke) -> [Leg<'a>; 2] {
        let leg = |from, to, function| Leg { from, to, function };
        [
            leg(&spoke.version, &self.hub, &spoke.to_hub),
            leg(&self.hub, &spoke.version, &spoke.from_hub),
        ]
    }

    /// Takes `parts` along `forth`. It restores what was kept for the target, and keeps what the way
    /// `back` would not restore.
    fn step(&self, parts: &mut Parts, forth: Leg<'_>, back: Leg<'_>) -> Result<(), String> {
        let (source, target) = (forth.from.name(), forth.to.name());
        let mut annotations = parts.annotations.clone();
        let found = kept::take(&mut annotations, target);
        if found.has_overflowed && forth.to.kind == self.stored {
            return Err(format!(
                "it has fields that {source} cannot hold and that are too large for its \
                 annotations, so it can be written only at {target}"
            ));
        }
        for annotation in &found.damaged {
            tracing::warn!(
                object = parts.name,
                annotation,
                "dropping a damaged annotation"
            );
        }
        // An object at a version holds that version's fields itself, so annotations for them are
        // copies. The exception is one that has only stood in for an object of the target version.
        if found.unconverted.is_none() {
            kept::take(&mut annotations, source);
        }

        let content = &parts.content;
        let (converted, has_room) = match forth.carry(content) {
            Ok(plain) => {
                let mut converted = restore(plain, &found.kept, content, back);
                let is_stand_in = found.unconverted.is_some();
                // The user's own way back may fail on this object, and then everything is kept.
                let returned = back.carry(&converted).unwrap_or_else(|_| json!({}));
                let mut has_room = true;
                if !is_stand_in || *content != json!({}) {
                    kept::take(&mut annotations, source);
                    let losses = kept::losses(content, &returned, &forth.from.schema);
                    has_room = kept::put(&mut annotations, source, &losses);
                }
                if let (Some(whole), Value::Object(fields)) = (found.unconverted, &mut converted) {
                    for (name, value) in whole {
                        fields.entry(name).or_insert(value);
                    }
                }
                (converted, has_room)
            }
            Err(fault) => {
                parts.fault = Some(fault);
                annotations = parts.annotations.clone();
                kept::take(&mut annotations, source);
                let has_room = kept::put_unconverted(&mut annotations, source, content);
                (json!({}), has_room)
            }
        };
        if !has_room {
            let fault = format!("its annotations have no room for what {target} cannot hold");
            parts.fault.get_or_insert(fault);
        }
        parts.content = converted;
        parts.annotations = annotations;
        Ok(())
    }
}

/// Adds those `kept` fields to `plain` with which it still converts `back` to the `source` that it was
/// made from. The others have been contradicted by an edit, or do not fit the Rust type.
fn restore(plain: Value, kept: &[kept::Kept], source: &Value, back: Leg<'_>) -> Value {
    if kept.is_empty() {
        return plain;
    }
    let expected = back.carry(&plain).ok();
    kept::restore_consistent(&plain, kept, |candidate| match back.carry(candidate) {
        Ok(returned) => returned == *source || Some(returned) == expected,
        Err(_) => false,
    })
}

/// Returns the kind and the name of `object`.
pub(super) fn describe(object: &Value) -> String {
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str().unwrap_or_default();
    let key = Key::new(metadata["namespace"].as_str(), name);
    format!("{} {key}", object["kind"].as_str().unwrap_or("object"))
}
