//! The methods that add each kind of node to a workflow.

use std::{collections::BTreeMap, sync::Arc};

use futures::FutureExt;
use lapstrake::{
    AnyObject, BoxError, Context, Error, ErrorKind, Key, Kind, Object, Result, Source,
};

use super::{
    After, Desired, External, Found, NodeBuilder, WorkflowLayer,
    node::{Edge, Id, Value, Values},
    objects::Objects,
    resources::{ONLY_MEMBER, Resources},
    spec::{NodeSpec, Role},
    work::{Job, Work, WorkOutput, work_fn},
    write::WriteMethod,
};

/// Each of these methods adds a node. The node's `name` must be unique, and is stored in the
/// cluster on the objects that the node writes. The node runs once all the nodes in `after` are
/// ready, and receives their values.
impl<K: Object> WorkflowLayer<K> {
    /// Adds a node that keeps an object, or a set of objects, in the state that `desired` returns.
    /// The node writes with server-side apply.
    ///
    /// Each object must have a name, and its namespace defaults to the primary's. The node marks
    /// each object with the primary as its owner, the label [`MANAGED_BY`](lapstrake::MANAGED_BY),
    /// and the node's name in the annotation `lapstrake.dev/node`.
    ///
    /// The node overwrites an existing object only if it belongs to this primary, or was written
    /// under the same name for an earlier primary with the same name, as after a restore.
    /// [`adopt`](NodeBuilder::adopt) also allows any other object that has no controller.
    ///
    /// The node **deletes** an object that it wrote earlier and that `desired` no longer returns.
    /// It first checks that no other node has asked for the object in this reconcile, that the
    /// object still belongs to the primary, and that it is not a copy that someone else has made.
    pub fn apply<A: After, T: AnyObject, V: Send + Sync + 'static, D: Desired<T, V>>(
        &mut self,
        name: impl Into<String>,
        after: A,
        desired: impl Fn(&K, A::Given) -> D + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, V> {
        self.add_writing_node(name.into(), after, desired, WriteMethod::Apply)
    }

    /// Adds a node that creates the objects that `desired` returns, and keeps the contents of any
    /// that already exist. Use it for a generated password, for example.
    ///
    /// The node marks its objects, checks their owner and **deletes** them by the same rules as an
    /// [`apply`](Self::apply) node. In particular, renaming an object deletes the old object.
    ///
    /// An object that is deleted is created again. For a Job that must not run twice, use
    /// [`run_once`](Self::run_once).
    pub fn create_once<A: After, T: AnyObject, V: Send + Sync + 'static, D: Desired<T, V>>(
        &mut self,
        name: impl Into<String>,
        after: A,
        desired: impl Fn(&K, A::Given) -> D + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, V> {
        self.add_writing_node(name.into(), after, desired, WriteMethod::CreateOnce)
    }

    /// Adds a node that reads one object that the primary names, and waits while it is missing.
    ///
    /// `key` returns either the name of an object in the primary's namespace, or a [`Key`].
    /// `source` says what is watched, which is every object of the kind unless the source has a
    /// selector.
    pub fn read<T: AnyObject, N: Into<Key>>(
        &mut self,
        name: impl Into<String>,
        after: impl After,
        source: Source<T>,
        key: impl Fn(&K) -> N + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, T> {
        let key_of = Arc::new(key);
        let kind = source.kind().clone();
        let source = source.named_by({
            let key_of = key_of.clone();
            move |primary| [key_of(primary)]
        });
        let work = work_fn::<K>(move |job| {
            let key_of = key_of.clone();
            let kind = kind.clone();
            async move {
                if let Some(object) = job.read::<T>().await?.pop() {
                    return Ok(WorkOutput::done(Arc::new(object)));
                }
                let key: Key = key_of(job.primary()).into();
                let reason = explain_miss::<T>(job.cx(), &kind, &key).await?;
                Ok(WorkOutput::waiting(format!("{kind} {key} {reason}")))
            }
            .boxed()
        });
        self.add_reading_node(name.into(), after.nodes(), source, work)
    }

    /// Adds a node that reads all the objects that `source` links to the primary. By default, those
    /// are the objects that the primary owns. The node does not wait if there are none.
    pub fn read_all<T: AnyObject>(
        &mut self,
        name: impl Into<String>,
        after: impl After,
        source: Source<T>,
    ) -> NodeBuilder<'_, K, Vec<T>> {
        let work = work_fn::<K>(|job| {
            async move {
                let objects = job.read::<T>().await?;
                Ok(WorkOutput::done(Arc::new(objects)))
            }
            .boxed()
        });
        self.add_reading_node(name.into(), after.nodes(), source, work)
    }

    /// Adds a node that runs your async function. The function runs in every reconcile that reaches
    /// the node, so it must be idempotent.
    ///
    /// The function's error type is fixed as `BoxError`, so a closure needs no annotation. For a
    /// function with an error type of its own, use [`try_step`](Self::try_step).
    pub fn step<
        A: After,
        V: Send + Sync + 'static,
        F: Future<Output = Result<V>> + Send + 'static,
    >(
        &mut self,
        name: impl Into<String>,
        after: A,
        step: impl Fn(Arc<K>, A::Given, Context) -> F + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, V> {
        self.try_step(name, after, step)
    }

    /// Adds a [`step`](Self::step) whose function may fail with any error type, as a handler's may.
    ///
    /// ```
    /// use lapstrake::{k8s_openapi::api::core::v1::Service as App, prelude::*};
    ///
    /// async fn read_licence(_: Arc<App>, _: (), _: Context) -> std::io::Result<String> {
    ///     std::fs::read_to_string("/etc/app/licence")
    /// }
    ///
    /// let mut flow = WorkflowLayer::<App>::new();
    /// let licence = flow.try_step("licence", (), read_licence).node();
    /// ```
    pub fn try_step<A: After, V: Send + Sync + 'static, F, E>(
        &mut self,
        name: impl Into<String>,
        after: A,
        step: impl Fn(Arc<K>, A::Given, Context) -> F + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, V>
    where
        F: Future<Output = Result<V, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let parents = after.nodes();
        let start = move |job: Job<'_, K>| -> Result<Option<F>> {
            if job.holds_back("the step")? {
                return Ok(None);
            }
            let inputs = parent_values(&after, &job.run.values)?;
            Ok(Some(step(
                job.run.primary.clone(),
                inputs,
                job.cx().clone(),
            )))
        };
        let work = work_fn::<K>(move |job| {
            let started = start(job);
            async move {
                let Some(running) = started? else {
                    return Ok(WorkOutput::default());
                };
                let value = running.await.map_err(Into::into)?;
                Ok(WorkOutput::done(Arc::new(value)))
            }
            .boxed()
        });
        self.add_node(name.into(), parents, Role::Step, work)
    }

    /// Adds a node that keeps one resource outside Kubernetes in the state that `desired` returns.
    ///
    /// The workflow stores the resource's id in a ConfigMap, which is called its state object. The
    /// node polls the resource every minute, unless you set
    /// [`poll_every`](NodeBuilder::poll_every).
    ///
    /// The node **deletes** the resource when the primary is deleted or the node is no longer
    /// wanted. It first checks that the state object was written for this primary's uid, and it
    /// deletes only a resource that [`External::fetch`] returns.
    ///
    /// A copied or restored state object fails the node, because another primary may be using its
    /// resource. The `Ready` condition says how to take the resource over, or to get a new one.
    pub fn external<A: After, E: External>(
        &mut self,
        name: impl Into<String>,
        after: A,
        service: E,
        desired: impl Fn(&K, A::Given) -> Result<E::Spec> + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, Found<E::Live>> {
        let parents = after.nodes();
        let work = Resources {
            service,
            desired: Box::new(move |primary, values| {
                let spec = desired(primary, parent_values(&after, values)?)?;
                Ok(BTreeMap::from([(ONLY_MEMBER.to_owned(), spec)]))
            }),
            to_value: |members| {
                let only = members.into_values().next()?;
                Some(Arc::new(only))
            },
            is_set: false,
        };
        self.add_node(name.into(), parents, Role::External, work)
    }

    /// Adds a node that keeps any number of resources outside Kubernetes, each by the same rules as
    /// an [`external`](Self::external) node.
    ///
    /// `desired` returns the resources by name. A resource's name must stay the same, because the
    /// node **deletes** a resource whose name has left the map.
    pub fn external_set<A: After, E: External>(
        &mut self,
        name: impl Into<String>,
        after: A,
        service: E,
        desired: impl Fn(&K, A::Given) -> Result<BTreeMap<String, E::Spec>> + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, BTreeMap<String, Found<E::Live>>> {
        let parents = after.nodes();
        let work = Resources {
            service,
            desired: Box::new(move |primary, values| {
                desired(primary, parent_values(&after, values)?)
            }),
            to_value: |members| Some(Arc::new(members)),
            is_set: true,
        };
        self.add_node(name.into(), parents, Role::External, work)
    }

    fn add_writing_node<A: After, T: AnyObject, V: Send + Sync + 'static, D: Desired<T, V>>(
        &mut self,
        name: String,
        after: A,
        desired: impl Fn(&K, A::Given) -> D + Send + Sync + 'static,
        method: WriteMethod,
    ) -> NodeBuilder<'_, K, V> {
        let parents = after.nodes();
        let to_value: fn(Vec<T>) -> Option<V> = D::to_value;
        let work = Objects {
            desired: Box::new(move |primary, values| {
                let inputs = parent_values(&after, values)?;
                Ok(desired(primary, inputs).into_state())
            }),
            to_value: Box::new(move |objects| {
                to_value(objects).map(|value| Arc::new(value) as Value)
            }),
            is_set: D::IS_SET,
            method,
        };
        let builder = self.add_node(name, parents, Role::Write, work);
        builder.spec.kind = Kind::if_typed::<T>();
        builder
    }

    fn add_reading_node<T: AnyObject, V>(
        &mut self,
        name: String,
        parents: Vec<Edge>,
        source: Source<T>,
        work: impl Work<K>,
    ) -> NodeBuilder<'_, K, V> {
        let builder = self.add_node(name, parents, Role::Read, work);
        builder.spec.kind = Some(source.kind().clone());
        builder.spec.source = Some(source.into_untyped());
        builder
    }

    pub(super) fn add_node<V>(
        &mut self,
        name: String,
        parents: Vec<Edge>,
        role: Role,
        work: impl Work<K>,
    ) -> NodeBuilder<'_, K, V> {
        let id = Id::new(self.nodes.len());
        let spec = NodeSpec::new(name, id, parents, role, Arc::new(work));
        NodeBuilder::new(self.nodes.push_mut(spec))
    }
}

/// Returns the values of a node's parents, in the form in which the user's function takes them.
pub(super) fn parent_values<A: After>(after: &A, values: &Values) -> Result<A::Given> {
    after
        .values(values)
        .ok_or_else(|| "a node that it comes after has given no value".into())
}

/// Says why the source of a `read` node does not have the object at `key`. The API server is asked
/// only if a selector could have kept the object out of the cache.
async fn explain_miss<T: AnyObject>(
    cx: &Context,
    kind: &Kind,
    key: &Key,
) -> Result<&'static str, Error> {
    let namespace = key.namespace().unwrap_or_default();
    let get = cx
        .get::<T>(key.name())
        .of_kind(kind)
        .in_namespace(namespace);
    match get.snapshot().await {
        Ok(None) => Ok("is not there"),
        Ok(Some(_)) => Ok("exists, but the node's source does not select it"),
        Err(error) if matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::Usage) => {
            Ok("is not among the objects that the node's source selects")
        }
        Err(error) => Err(error),
    }
}
