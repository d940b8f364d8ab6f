//! The kinds of node.

use std::{collections::BTreeMap, sync::Arc};

use futures::FutureExt;
use lapstrake::{AnyObject, Context, Key, Kind, Object, Result, Source};

use super::{
    After, Desired, External, Found, NodeBuilder, WorkflowLayer,
    external::Externals,
    graph::{Role, Spec},
    node::{Id, Value, Values},
    objects::Objects,
    work::{Made, Work, work_fn},
};

/// Each node has a `name`, which is stored in the cluster with what it writes. It runs once all that it comes `after`
/// are ready, and gets their values.
impl<K: Object> WorkflowLayer<K> {
    /// Keeps an object, or a set of them, as `desired` says, by server-side apply.
    ///
    /// Each must have a name, and goes by default in the primary's namespace. It gets an owner, the label
    /// [`MANAGED_BY`](lapstrake::MANAGED_BY), and the node's name in the annotation `lapstrake.dev/node`. One that the
    /// node no longer wants is deleted.
    pub fn apply<A: After, T: AnyObject, V: Send + Sync + 'static, D: Desired<T, V>>(
        &mut self,
        name: impl Into<String>,
        after: A,
        desired: impl Fn(&K, A::Given) -> D + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, V> {
        self.objects(name.into(), after, desired, false)
    }

    /// As [`apply`](Self::apply), but an object that exists keeps its contents: for a generated password, say.
    pub fn create_once<A: After, T: AnyObject, V: Send + Sync + 'static, D: Desired<T, V>>(
        &mut self,
        name: impl Into<String>,
        after: A,
        desired: impl Fn(&K, A::Given) -> D + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, V> {
        self.objects(name.into(), after, desired, true)
    }

    /// Reads the object that the primary names, and waits while there is none. `key` gives a name in the primary's
    /// namespace, or a [`Key`]. `source` says what is watched: the whole kind, unless it has a selector.
    pub fn read<T: AnyObject, N: Into<Key>>(
        &mut self,
        name: impl Into<String>,
        after: impl After,
        source: Source<T>,
        key: impl Fn(&K) -> N + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, T> {
        let (key, kind) = (Arc::new(key), source.kind().clone());
        let named = key.clone();
        let work = work_fn::<K>(move |job| {
            let (key, kind) = (key.clone(), kind.clone());
            async move {
                Ok(match job.read::<T>().await?.pop() {
                    Some(object) => Made::of(Arc::new(object)),
                    None => {
                        Made::waiting(format!("{kind} {} is not there", key(job.primary()).into()))
                    }
                })
            }
            .boxed()
        });
        self.reading(
            name.into(),
            after.nodes(),
            source.named_by(move |primary| [named(primary)]),
            work,
        )
    }

    /// Reads all the objects that `source` links to the primary: by default, those that it owns.
    pub fn read_all<T: AnyObject>(
        &mut self,
        name: impl Into<String>,
        after: impl After,
        source: Source<T>,
    ) -> NodeBuilder<'_, K, Vec<T>> {
        let work = work_fn::<K>(|job| {
            async move { Ok(Made::of(Arc::new(job.read::<T>().await?))) }.boxed()
        });
        self.reading(name.into(), after.nodes(), source, work)
    }

    /// Runs async code in every pass that reaches it, so it must be idempotent.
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
        let parents = after.nodes();
        let work = work_fn::<K>(move |job| {
            let step = given(&after, &job.run.values)
                .map(|given| step(job.run.primary.clone(), given, job.cx().clone()));
            async move { Ok(Made::of(Arc::new(step?.await?))) }.boxed()
        });
        self.push(name.into(), parents, Role::Step, work)
    }

    /// Keeps one resource outside Kubernetes as `desired` says, and deletes it with the primary. Its id is kept in a
    /// state object, and it is polled every minute.
    pub fn external<A: After, E: External>(
        &mut self,
        name: impl Into<String>,
        after: A,
        service: E,
        desired: impl Fn(&K, A::Given) -> Result<E::Spec> + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, Found<E::Live>> {
        let parents = after.nodes();
        let work = Externals {
            service,
            desired: Box::new(move |primary, values| {
                Ok([(String::new(), desired(primary, given(&after, values)?)?)].into())
            }),
            gather: |found| {
                found
                    .into_values()
                    .next()
                    .map(|found| Arc::new(found) as Value)
            },
            is_set: false,
        };
        self.push(name.into(), parents, Role::External, work)
    }

    /// As [`external`](Self::external), for any number of resources, each under a name that stays the same.
    pub fn external_set<A: After, E: External>(
        &mut self,
        name: impl Into<String>,
        after: A,
        service: E,
        desired: impl Fn(&K, A::Given) -> Result<BTreeMap<String, E::Spec>> + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, BTreeMap<String, Found<E::Live>>> {
        let parents = after.nodes();
        let work = Externals {
            service,
            desired: Box::new(move |primary, values| desired(primary, given(&after, values)?)),
            gather: |found| Some(Arc::new(found)),
            is_set: true,
        };
        self.push(name.into(), parents, Role::External, work)
    }

    fn objects<A: After, T: AnyObject, V: Send + Sync + 'static, D: Desired<T, V>>(
        &mut self,
        name: String,
        after: A,
        desired: impl Fn(&K, A::Given) -> D + Send + Sync + 'static,
        once: bool,
    ) -> NodeBuilder<'_, K, V> {
        let (parents, gather): (_, fn(_) -> _) = (after.nodes(), D::gather);
        let work = Objects {
            desired: Box::new(move |primary, values| {
                Ok(desired(primary, given(&after, values)?).into_wish())
            }),
            gather: Box::new(move |objects| gather(objects).map(|value| Arc::new(value) as Value)),
            is_set: D::IS_SET,
            once,
        };
        let builder = self.push(name, parents, Role::Write, work);
        builder.spec.kind = Kind::if_typed::<T>();
        builder
    }

    fn reading<T: AnyObject, V>(
        &mut self,
        name: String,
        parents: Vec<Id>,
        source: Source<T>,
        work: impl Work<K>,
    ) -> NodeBuilder<'_, K, V> {
        let builder = self.push(name, parents, Role::Read, work);
        (builder.spec.kind, builder.spec.source) =
            (Some(source.kind().clone()), Some(source.into_untyped()));
        builder
    }

    fn push<V>(
        &mut self,
        name: String,
        after: Vec<Id>,
        role: Role,
        work: impl Work<K>,
    ) -> NodeBuilder<'_, K, V> {
        let id = Id::new(self.nodes.len());
        NodeBuilder::new(
            self.nodes
                .push_mut(Spec::new(name, id, after, role, Arc::new(work))),
        )
    }
}

fn given<A: After>(after: &A, values: &Values) -> Result<A::Given> {
    after
        .values(values)
        .ok_or_else(|| "a node that it comes after has given no value".into())
}
