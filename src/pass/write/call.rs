use std::{any::Any, fmt, marker::PhantomData, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use kube::{api::PropagationPolicy, core::TypeMeta};
use serde_json::{Value, json};
use smol_str::SmolStr;
use tracing::Instrument;

use super::{
    Body, Known, Parts, Write, Written, edit::without_nulls, metadata_mut, ownership::DesiredOwner,
    span,
};
use crate::{
    cache::Query,
    error::{Error, ErrorKind, Recourse},
    object::{AnyObject, Cluster, Key, Kind, Target, Version},
    pass::Context,
};

const MANAGER_BYTES: usize = 128;
/// Patches are filed under a manager of their own. The server tells an apply from the other verbs, but not those
/// from each other, and an apply that inherited what a patch had set would undo it.
const PATCH_SUFFIX: &str = "-patch";

/// A write that has not been sent yet: give it options, then await it.
///
/// ```
/// # use lapstrake::{k8s_openapi::api::core::v1::ConfigMap, prelude::*};
/// # async fn example(settings: ConfigMap, cx: Context) -> Result<()> {
/// let written = cx.apply_owned(settings).adopt().no_force().await?;
/// println!("{:?}: {:?}", written.outcome(), written.object()?.data);
/// # Ok(()) }
/// ```
#[must_use = "a write does nothing until it is awaited"]
pub struct WriteCall<K> {
    draft: Box<Draft>,
    object: PhantomData<fn() -> K>,
}

/// The part of a call that does not depend on its type.
struct Draft {
    cx: Context,
    kind: Result<Kind, Option<TypeMeta>>,
    cluster: Option<Cluster>,
    name: Option<SmolStr>,
    namespace: Option<SmolStr>,
    uid: Option<Arc<str>>,
    version: Option<Version>,
    body: serde_json::Result<Body>,
    status: bool,
    owned: bool,
    adopt: bool,
    annotation: Option<Arc<str>>,
    force: bool,
    manager: Option<String>,
    options: http::Extensions,
}

impl<K: AnyObject> WriteCall<K> {
    pub(crate) fn new(cx: &Context, object: &K, body: serde_json::Result<Body>) -> Self {
        let stated = || {
            serde_json::to_value(object)
                .and_then(serde_json::from_value)
                .ok()
        };
        fn given<'a, T: From<&'a str>>(text: &'a Option<String>) -> Option<T> {
            text.as_deref().filter(|text| !text.is_empty()).map(T::from)
        }
        let meta = object.meta();
        let draft = Draft {
            cx: cx.clone(),
            kind: Kind::if_typed::<K>().ok_or_else(stated),
            cluster: None,
            name: given(&meta.name),
            namespace: given(&meta.namespace),
            uid: given(&meta.uid),
            version: given(&meta.resource_version),
            body,
            status: false,
            owned: false,
            adopt: false,
            annotation: None,
            force: true,
            manager: None,
            options: http::Extensions::new(),
        };
        Self {
            draft: draft.into(),
            object: PhantomData,
        }
    }
}

impl<K> WriteCall<K> {
    /// Writes the status, and nothing else, through the `status` subresource.
    pub fn status(mut self) -> Self {
        self.draft.status = true;
        self
    }

    /// Makes the primary the object's controller, so that the object goes when the primary does. An object with no
    /// name gets the primary's.
    ///
    /// An object that exists must be the primary's already, or have been an earlier namesake's. Otherwise the write
    /// fails with [`ErrorKind::Ownership`]. A controller reference that the caller put in the object means the same.
    pub fn owned(mut self) -> Self {
        self.draft.owned = true;
        self
    }

    /// As [`owned`](Self::owned), where an owner reference cannot reach: the annotation `key` names the primary, as
    /// [`Source::by_annotation`](crate::Source::by_annotation) reads it, and `{key}-kind` and `{key}-uid` say the rest.
    ///
    /// The garbage collector knows nothing of these, so delete the object in a cleanup.
    pub fn owned_by_annotation(mut self, key: &str) -> Self {
        self.draft.annotation = Some(key.into());
        self.owned()
    }

    /// As [`owned`](Self::owned), and also takes over an object that has no controller.
    pub fn adopt(mut self) -> Self {
        self.draft.adopt = true;
        self.owned()
    }

    /// Writes as this field manager. The default is the controller's, with `-patch` added for the two kinds of patch.
    pub fn manager(mut self, manager: impl Into<String>) -> Self {
        self.draft.manager = Some(manager.into());
        self
    }

    /// Makes an apply fail with [`ErrorKind::Conflict`] where it would take a field from another manager.
    pub fn no_force(mut self) -> Self {
        self.draft.force = false;
        self
    }

    /// Says what a delete does to the object's dependents.
    pub fn propagation(mut self, policy: PropagationPolicy) -> Self {
        if let Ok(Body::Delete(propagation)) = &mut self.draft.body {
            *propagation = policy;
        }
        self
    }

    /// Says which kind a `DynamicObject` is. Otherwise the server is asked, once, about the one that it states.
    pub fn of_kind(mut self, kind: &Kind) -> Self {
        self.draft.kind = Ok(kind.clone());
        self
    }

    /// Writes in another cluster, through its client.
    pub fn in_cluster(mut self, cluster: &Cluster) -> Self {
        self.draft.cluster = Some(cluster.clone());
        self
    }

    /// Leaves a value for a layer, which finds it by its type with [`Write::option`].
    pub fn option<T: Any + Clone + Send + Sync>(mut self, value: T) -> Self {
        self.draft.options.insert(value);
        self
    }
}

impl<K: 'static> IntoFuture for WriteCall<K> {
    type Output = Result<Written<K>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.draft
            .send()
            .map(|result| result.map(Written::typed))
            .boxed()
    }
}

impl Draft {
    async fn send(self: Box<Self>) -> Result<Written, Error> {
        let cx = self.cx.clone();
        let kind = match &self.kind {
            Ok(kind) => kind.clone(),
            Err(Some(types)) => {
                let cluster = self.cluster.as_ref().unwrap_or(&cx.pass.controller.cluster);
                Box::pin(cluster.discover(&types.api_version, &types.kind)).await?
            }
            Err(None) => {
                return Err(Error::cannot(
                    ErrorKind::Usage,
                    "write",
                    "an untyped object",
                    "it does not say what it is",
                )
                .remedy("set its apiVersion and kind"));
            }
        };
        let kind = self.cluster.iter().fold(kind, Kind::in_cluster);
        let mut write = self.finish(kind)?;
        cx.pass.ensure_running(&write)?;

        let Parts {
            target,
            status,
            body,
            lock,
            given_version,
            known,
            watches,
            ..
        } = write.parts_mut();
        let Target { kind, key, .. } = &*target;
        let mut current = Vec::new();
        for watch in cx.watches(kind, key.namespace()) {
            match watch.until_up_to_date().await {
                Ok(()) => current.push(Some(watch.clone())),
                // It says nothing of the object, and yet its next list may be older than this write.
                Err(error) if error.recourse() == Recourse::RetrySoon => {}
                Err(_) => continue,
            }
            watches.push(watch);
        }
        if !current.is_empty() && !matches!(**body, Body::Create(_)) {
            let query = Query::Name(key.name().into());
            *known = cx
                .read_through(current, kind, key.namespace(), &query)
                .await?
                .pop()
                .into();
        }
        {
            let write_log = cx.pass.write_log.lock();
            *known = write_log.latest(target, std::mem::replace(known, Known::Nothing));
            for version in [lock, given_version] {
                *version = version
                    .take()
                    .map(|version| write_log.carry(target, version, *status));
            }
        }

        let span = span::open(&write);
        let sent = cx.writer.send(write.clone()).instrument(span.clone());
        let result = sent.await.map_err(|error| Error::unbox(error, &write));
        span::close(&span, &result);
        for observer in cx.pass.observers() {
            observer(&write, result.as_ref());
        }
        result
    }

    /// Fills in the defaults, and refuses what cannot work.
    fn finish(self, kind: Kind) -> Result<Write, Error> {
        let (cx, primary) = (&self.cx, self.cx.primary());
        let mut body = self
            .body
            .map_err(|error| Error::cannot(ErrorKind::Usage, "encode a", &kind, error))?;
        let is_create = matches!(body, Body::Create(_));
        let generated = matches!(&body, Body::Create(object) if object["metadata"].get("generateName").is_some());
        let name = self
            .name
            .as_deref()
            .or((self.owned && !generated).then(|| primary.key.name()));
        let key = Key::new(
            cx.namespace_for(&kind, self.namespace.as_deref())?,
            name.unwrap_or_default(),
        );
        let mut target = Target {
            kind,
            key,
            uid: self.uid.filter(|_| !is_create),
        };
        let is_primary = target.is_namesake_of(primary);
        if is_primary && target.uid.is_none() {
            target.uid = primary.uid.clone();
        }

        let lock = match &body {
            Body::Update(sent) | Body::Apply(sent) | Body::MergePatch(sent) => {
                sent["metadata"]["resourceVersion"]
                    .as_str()
                    .filter(|text| !text.is_empty())
                    .map(Version::from)
            }
            _ => None,
        };
        shape(&mut body, &target.kind, self.status);
        let owner = DesiredOwner {
            primary: primary.clone(),
            adopt: self.adopt,
            annotation: self.annotation,
        };
        let reference = body
            .object_mut()
            .and_then(|object| owner.find_in(object))
            .map(|found| found["controller"] == true);
        if let Some(object) = body.object_mut().filter(|_| self.owned && !self.status) {
            owner.stamp(object);
        }
        let manager = match (self.manager, &body) {
            (Some(manager), _) => check_manager(&manager).map(|()| manager.into())?,
            (None, Body::JsonPatch(_) | Body::MergePatch(_)) => {
                patch_manager(&cx.pass.controller.manager)
            }
            (None, _) => cx.pass.controller.manager.clone(),
        };
        let write = Write(Arc::new(Parts {
            target,
            status: self.status,
            body: Arc::new(body),
            manager,
            force: self.force,
            lock,
            given_version: self.version,
            prove: false,
            rebuild: None,
            owner: (self.owned || reference == Some(true)).then(|| owner.clone()),
            known: Known::Nothing,
            watches: Vec::new(),
            dry_run: cx.is_dry_run(),
            options: self.options,
        }));

        let refuse = |cause, remedy| Err(write.error(ErrorKind::Usage, cause).remedy(remedy));
        if name.is_none() && !generated {
            return refuse(
                "it has no name",
                "set metadata.name, or for a create metadata.generateName",
            );
        }
        if write.0.status && matches!(write.body(), Body::Create(_) | Body::Delete(_)) {
            return refuse(
                "a status is neither created nor deleted",
                "leave `.status()` out",
            );
        }
        if is_primary && (is_create || self.owned) {
            return refuse(
                "that is the primary itself",
                "give the object a name of its own",
            );
        }
        if self.owned && owner.annotation.is_none() || reference.is_some() {
            owner.check_reach(&write)?;
        }
        Ok(write)
    }
}

/// Cuts a body down to what the write is about.
fn shape(body: &mut Body, kind: &Kind, status: bool) {
    match body {
        Body::JsonPatch(edit) => edit.status_only = status,
        Body::MergePatch(Value::Object(patch)) if status => {
            patch.retain(|name, _| name == "status")
        }
        _ => {}
    }
    let Some(object) = body.object_mut() else {
        return;
    };
    if status {
        *object = without_nulls(json!({"status": object.get_mut("status").map(Value::take)}));
    }
    if let Some(metadata) = metadata_mut(object) {
        // The server's own fields, in an object that was read and edited. It refuses an apply with `managedFields`.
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

fn patch_manager(manager: &str) -> Arc<str> {
    let stem = manager
        .get(..manager.floor_char_boundary(MANAGER_BYTES - PATCH_SUFFIX.len()))
        .unwrap_or(manager);
    format!("{stem}{PATCH_SUFFIX}").into()
}

pub(crate) fn check_manager(manager: &str) -> Result<(), Error> {
    // The server takes only what Go calls printable, which among spaces is the plain one alone.
    let unprintable = |c: char| c.is_control() || c.is_whitespace() && c != ' ';
    if manager.trim().is_empty() || manager.len() > MANAGER_BYTES || manager.contains(unprintable) {
        return Err(Error::cannot(
            ErrorKind::Config,
            "write as field manager",
            format!("{manager:?}"),
            "the server would refuse it",
        )
        .remedy(format!(
            "choose a name of 1 to {MANAGER_BYTES} bytes, all printable"
        )));
    }
    Ok(())
}

impl<K> fmt::Debug for WriteCall<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteCall")
            .field("kind", &self.draft.kind)
            .field("name", &self.draft.name)
            .finish_non_exhaustive()
    }
}
