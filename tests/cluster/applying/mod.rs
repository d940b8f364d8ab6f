//! An apply reaches a valid desired object whatever the live one holds, or says why it cannot.

mod differential;
mod leftovers;
mod obstacles;
mod pairs;
mod refusals;

use kube::{
    Api,
    api::{Patch, PatchParams, PostParams},
    core::{ApiResource, GroupVersionKind},
};
use lapstrake::{Error, Source};

use crate::support::*;

const POD: &str = "/spec/template/spec";
const CONTAINER: &str = "/spec/template/spec/containers/0";

/// One object, which an operator applies from within a reconcile and other writers edit.
struct Child {
    cx: Context,
    kind: Kind,
    name: String,
    api: Api<DynamicObject>,
}

impl Child {
    fn new(world: &World, cx: &Context, kind: &Kind, name: &str) -> Self {
        let version = kind.api_version().rsplit('/').next().unwrap();
        let types = GroupVersionKind::gvk(kind.group(), version, kind.name());
        let resource = ApiResource::from_gvk_with_plural(&types, kind.plural());
        let api = if kind.is_namespaced() {
            Api::default_namespaced_with(world.admin(), &resource)
        } else {
            Api::all_with(world.admin(), &resource)
        };
        Self {
            cx: cx.clone(),
            kind: kind.clone(),
            name: name.into(),
            api,
        }
    }

    /// Returns `fields` as an object with this child's kind and name.
    fn object(&self, fields: &Value) -> DynamicObject {
        let mut object = fields.clone();
        object["apiVersion"] = self.kind.api_version().into();
        object["kind"] = self.kind.name().into();
        object["metadata"]["name"] = self.name.as_str().into();
        typed(object)
    }

    /// Applies `fields` as the operator, and returns the live object.
    async fn try_apply(&self, fields: &Value) -> Result<Value, Error> {
        let mut call = self.cx.apply(self.object(fields)).of_kind(&self.kind);
        if self.kind.is_namespaced() {
            call = call.owned();
        }
        call.await?;
        Ok(self.live().await)
    }

    async fn apply(&self, fields: &Value) -> Value {
        self.try_apply(fields).await.unwrap()
    }

    async fn live(&self) -> Value {
        json!(self.api.get(&self.name).await.unwrap())
    }

    /// Changes the object as `kubectl edit` would.
    async fn try_edit(&self, change: impl FnOnce(&mut Value)) -> kube::Result<()> {
        let mut object = self.live().await;
        change(&mut object);
        let edited = self
            .api
            .replace(&self.name, &as_user(), &typed(object))
            .await?;
        self.until_cached(&edited).await;
        Ok(())
    }

    async fn edit(&self, pointer: &str, fields: Value) {
        let change = |object: &mut Value| *object = with(object.take(), pointer, fields);
        self.try_edit(change).await.unwrap();
    }

    async fn apply_as(&self, manager: &str, fields: &Value) {
        let params = PatchParams::apply(manager).force();
        let patch = Patch::Apply(self.object(fields));
        let applied = self.api.patch(&self.name, &params, &patch).await;
        self.until_cached(&applied.unwrap()).await;
    }

    /// Creates the object again as a backup tool would, with its owner and without `managedFields`.
    async fn restore(&self) -> kube::Result<()> {
        let mut object: DynamicObject = typed(self.live().await);
        self.delete().await;
        object.metadata.managed_fields = None;
        object.metadata.resource_version = None;
        object.metadata.uid = None;
        let restored = self.api.create(&as_user(), &object).await?;
        self.until_cached(&restored).await;
        Ok(())
    }

    async fn delete(&self) {
        let release = Patch::Merge(json!({"metadata": {"finalizers": null}}));
        let deleted = self
            .api
            .delete(&self.name, &kube::api::DeleteParams::background())
            .await;
        if deleted.is_ok_and(|response| response.is_left()) {
            _ = self
                .api
                .patch(&self.name, &Default::default(), &release)
                .await;
        }
    }

    async fn until_cached(&self, object: &DynamicObject) {
        let version = object.resource_version().unwrap();
        for watch in self
            .cx
            .watches(&self.kind, object.metadata.namespace.as_deref())
        {
            let has_it = || watch.position() >= version.as_str().into();
            until("the cache to have the edit", has_it).await;
        }
    }
}

fn as_user() -> PostParams {
    PostParams {
        field_manager: Some("user".into()),
        ..Default::default()
    }
}

/// Runs `test` within a reconcile of a new operator with `controller`, and gives it a child of
/// `kind`. The child is named after the namespace, so that a cluster-scoped one is unique too.
async fn with_controller<F>(
    world: &'static World,
    kind: Kind,
    controller: Controller<Foo>,
    test: impl FnOnce(Child) -> F + Send + 'static,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let body = move |_, cx: Context| async move {
        test(Child::new(world, &cx, &kind, world.namespace())).await;
        Ok(())
    };
    world.in_pass(controller, filtered(), body).await;
    world.stop_all();
}

/// Does the same with a controller that caches `kind` in full.
async fn with_child<F>(
    world: &'static World,
    kind: Kind,
    test: impl FnOnce(Child) -> F + Send + 'static,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let controller = world.controller_of().watches(Source::untyped(kind.clone()));
    with_controller(world, kind, controller, test).await;
}

/// Returns `document` with `fields` set in the object at `pointer`.
fn with(mut document: Value, pointer: &str, fields: Value) -> Value {
    let object = document.pointer_mut(pointer).unwrap();
    for (name, value) in fields.as_object().unwrap() {
        object[name] = value.clone();
    }
    document
}

fn deployment(pointer: &str, fields: Value) -> Value {
    with(workload("Deployment", "web"), pointer, fields)
}

/// Installs a custom kind that has a union, defaults, a keyed list and the `scale` subresource.
async fn install_gizmos(world: &World) -> Kind {
    world.apply_yaml(include_str!("gizmos.yaml")).await.unwrap();
    Kind::new("applying.example.com/v1", "Gizmo", "gizmos")
}
