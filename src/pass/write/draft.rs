//! Turns the options of a `WriteCall` into a `Write`, and refuses a call that cannot work.

use std::sync::Arc;

use kube::core::TypeMeta;
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::{
    Body, DesiredOwner, Known, Parts, Write,
    body::metadata_mut,
    edit::without_nulls,
    manager::{check_manager, patch_manager},
    normalize::drop_placeholders,
    ownership::Judge,
};
use crate::{
    error::{Error, ErrorKind},
    object::{AnyObject, Cluster, Key, Kind, Target, Version},
    pass::Context,
};

/// Everything that the caller has said about a write. It does not depend on the object's Rust
/// type, so the code that handles it is compiled once.
pub(super) struct Draft {
    pub(super) cx: Context,
    pub(super) kind: StatedKind,
    pub(super) cluster: Option<Cluster>,
    pub(super) name: Option<SmolStr>,
    namespace: Option<SmolStr>,
    uid: Option<Arc<str>>,
    version: Option<Version>,
    pub(super) body: serde_json::Result<Body>,
    pub(super) is_status: bool,
    pub(super) owned: bool,
    pub(super) adopt: bool,
    /// The key of the annotation that marks the owner, in place of an owner reference.
    pub(super) annotation: Option<Arc<str>>,
    pub(super) judge: Option<Arc<Judge>>,
    pub(super) force: bool,
    pub(super) is_trial: bool,
    /// Whether an apply may replace an object whose immutable fields it would change.
    pub(super) replaces: bool,
    pub(super) manager: Option<String>,
    pub(super) options: http::Extensions,
}

/// What the caller has said about the kind of the object to write.
#[derive(Debug)]
pub(super) enum StatedKind {
    /// The Rust type or `.of_kind(..)` gives the kind.
    Known(Kind),
    /// An untyped object has an `apiVersion` and a `kind`, and discovery must find the resource.
    Named(TypeMeta),
    /// An untyped object has no `apiVersion` or no `kind`.
    Missing,
}

impl StatedKind {
    fn of<K: AnyObject>(object: &K) -> Self {
        if let Some(kind) = Kind::if_typed::<K>() {
            return Self::Known(kind);
        }
        match serde_json::to_value(object).and_then(serde_json::from_value) {
            Ok(types) => Self::Named(types),
            Err(_) => Self::Missing,
        }
    }
}

impl Draft {
    pub(super) fn new<K: AnyObject>(
        cx: &Context,
        object: &K,
        body: serde_json::Result<Body>,
    ) -> Self {
        let meta = object.meta();
        Self {
            cx: cx.clone(),
            kind: StatedKind::of(object),
            cluster: None,
            name: unless_empty(meta.name.as_deref()),
            namespace: unless_empty(meta.namespace.as_deref()),
            uid: unless_empty(meta.uid.as_deref()),
            version: unless_empty(meta.resource_version.as_deref()),
            body,
            is_status: false,
            owned: false,
            adopt: false,
            annotation: None,
            judge: None,
            force: true,
            is_trial: false,
            replaces: false,
            manager: None,
            options: http::Extensions::new(),
        }
    }

    /// Returns the kind of the object, in the cluster that the caller chose.
    pub(super) async fn resolve_kind(&self) -> Result<Kind, Error> {
        let kind = match &self.kind {
            StatedKind::Known(kind) => kind.clone(),
            StatedKind::Named(types) => {
                let own_cluster = &self.cx.pass.controller.cluster;
                let cluster = self.cluster.as_ref().unwrap_or(own_cluster);
                // Discovery is rare, so boxing its future keeps the future of every write small.
                Box::pin(cluster.discover(&types.api_version, &types.kind)).await?
            }
            StatedKind::Missing => {
                let cause = "it does not say what it is";
                let error = Error::cannot(ErrorKind::Usage, "write", "an untyped object", cause);
                return Err(error.remedy("set its apiVersion and kind"));
            }
        };
        Ok(match &self.cluster {
            Some(cluster) => kind.in_cluster(cluster),
            None => kind,
        })
    }

    /// Fills in the defaults for name, namespace, uid and field manager, and validates the result.
    pub(super) fn into_write(self, kind: Kind) -> Result<Write, Error> {
        let cx = &self.cx;
        let primary = cx.primary();
        let mut body = self
            .body
            .map_err(|error| Error::cannot(ErrorKind::Usage, "encode a", &kind, error))?;

        let name = match self.name.as_deref() {
            Some(name) => name,
            None if self.owned && !generates_name(&body) => primary.key.name(),
            None => "",
        };
        let namespace = cx.namespace_for(&kind, self.namespace.as_deref())?;
        let mut target = Target {
            key: Key::new(namespace, name),
            kind,
            uid: if body.is_create() { None } else { self.uid },
        };
        let is_primary = target.is_namesake_of(primary);
        if is_primary && target.uid.is_none() {
            target.uid = primary.uid.clone();
        }

        check_stated_kind(&body, &target)?;
        let required_version = version_in(&body);
        trim(&mut body, &target.kind, self.is_status);

        let owner = DesiredOwner {
            primary: primary.clone(),
            adopt: self.adopt,
            annotation: self.annotation,
            judge: self.judge,
        };
        let mut has_reference = self.owned && owner.annotation.is_none();
        let mut is_owned = self.owned;
        if let Some(object) = body.object_mut() {
            if let Some(reference) = owner.reference_in(object) {
                has_reference = true;
                is_owned |= reference["controller"] == true;
            }
            if self.owned && !self.is_status {
                owner.mark(object);
            }
        }

        let write = Write(Arc::new(Parts {
            target,
            is_primary,
            is_status: self.is_status,
            manager: choose_manager(cx, self.manager, &body)?,
            body: Arc::new(body),
            force: self.force,
            required_version,
            given_version: self.version,
            seeks_proof: false,
            rebuild: None,
            owner: is_owned.then(|| owner.clone()),
            known: Known::Nothing,
            watches: Vec::new(),
            dry_run: self.is_trial || cx.is_dry_run(),
            is_trial: self.is_trial,
            options: self.options,
        }));
        validate(&write, self.owned, self.replaces)?;
        if has_reference {
            owner.check_reference_scope(&write)?;
        }
        Ok(write)
    }
}

/// Converts a metadata field, and treats an empty one as missing, as the API server does.
fn unless_empty<'a, T: From<&'a str>>(text: Option<&'a str>) -> Option<T> {
    text.filter(|text| !text.is_empty()).map(T::from)
}

fn generates_name(body: &Body) -> bool {
    matches!(body, Body::Create(object) if object["metadata"].get("generateName").is_some())
}

/// Returns the resourceVersion that the caller put in the body, which makes it a precondition.
fn version_in(body: &Body) -> Option<Version> {
    match body {
        Body::Update(sent) | Body::Apply(sent) | Body::MergePatch(sent) => {
            unless_empty(sent["metadata"]["resourceVersion"].as_str())
        }
        Body::Create(_) | Body::JsonPatch(_) | Body::Delete(_) | Body::Subresource(_) => None,
    }
}

fn choose_manager(cx: &Context, given: Option<String>, body: &Body) -> Result<Arc<str>, Error> {
    if let Some(given) = given {
        check_manager(&given)?;
        return Ok(given.into());
    }
    let default = &cx.pass.controller.manager;
    Ok(match body {
        Body::JsonPatch(_) | Body::MergePatch(_) | Body::Subresource(_) => patch_manager(default),
        _ => default.clone(),
    })
}

/// Refuses an object that says that it is of another kind than the one that it is written as.
///
/// Relabelling it would create an object of the wrong kind from whichever of its fields fit. Another
/// API version of the same kind is accepted.
fn check_stated_kind(body: &Body, target: &Target) -> Result<(), Error> {
    let (Body::Create(object) | Body::Update(object) | Body::Apply(object)) = body else {
        return Ok(());
    };
    let kind = &target.kind;
    let stated = |field, default| unless_empty(object[field].as_str()).unwrap_or(default);
    let name: &str = stated("kind", kind.name());
    let api_version: &str = stated("apiVersion", kind.api_version());
    // An object from a metadata-only watch has this kind, whatever it really is.
    if kind.is(api_version, name) || name == "PartialObjectMetadata" {
        return Ok(());
    }
    let cause = format!(
        "it says that it is a {name} ({api_version}), but is written as a {} ({})",
        kind.name(),
        kind.api_version()
    );
    let error = Error::cannot(ErrorKind::Usage, body.verb(), target, cause);
    Err(error.remedy("make the object agree with `.of_kind(..)`"))
}

/// Removes from `body` what the write must not send, and sets its `apiVersion` and `kind`.
fn trim(body: &mut Body, kind: &Kind, is_status: bool) {
    match body {
        Body::JsonPatch(edit) => edit.status_only = is_status,
        Body::Apply(object) => drop_placeholders(object, kind),
        Body::MergePatch(Value::Object(patch)) if is_status => {
            patch.retain(|name, _| name == "status");
        }
        _ => {}
    }
    let Some(object) = body.object_mut() else {
        return;
    };
    if is_status {
        let status = object.get_mut("status").map(Value::take);
        *object = without_nulls(json!({"status": status}));
    }
    // An object that the caller has read and edited still has the fields that the API server sets.
    // The server refuses an apply that has `managedFields`, and the other two are sent separately,
    // as preconditions.
    if let Some(metadata) = metadata_mut(object) {
        for name in ["managedFields", "resourceVersion", "uid"] {
            metadata.remove(name);
        }
    }
    if let Some(fields) = object.as_object_mut() {
        for (name, value) in [("apiVersion", kind.api_version()), ("kind", kind.name())] {
            if fields.get(name).is_none_or(|stated| stated != value) {
                fields.insert(name.into(), value.into());
            }
        }
    }
}

/// Refuses a combination of verb, target and options that makes no sense. `owned` says whether the
/// caller asked for the primary to be made the object's owner.
fn validate(write: &Write, owned: bool, replaces: bool) -> Result<(), Error> {
    let refuse = |cause, remedy| Err(write.error(ErrorKind::Usage, cause).remedy(remedy));
    let body = write.body();
    if write.target().key.name().is_empty() && !generates_name(body) {
        return refuse(
            "it has no name",
            "set metadata.name, or for a create metadata.generateName",
        );
    }
    if write.is_status() && (body.is_create() || body.is_delete()) {
        return refuse(
            "a status is neither created nor deleted",
            "leave `.status()` out",
        );
    }
    if write.is_status() && body.subresource().is_some() {
        return refuse("one write goes to one subresource", "leave `.status()` out");
    }
    if write.parts().is_primary && (body.is_create() || owned) {
        return refuse(
            "that is the primary itself",
            "give the object a name of its own",
        );
    }
    // The layers that keep the primary's status and finalizers take each write to it as stored.
    if write.parts().is_trial && write.parts().is_primary {
        return refuse("that is the primary itself", "leave `.dry_run()` out");
    }
    if replaces && (!body.is_apply() || write.is_status() || write.parts().owner.is_none()) {
        return refuse(
            "only an object that the primary owns is replaced, and only by an apply",
            "use `apply_owned`, or leave `.replace_if_immutable()` out",
        );
    }
    Ok(())
}
