//! Bundle nodes, which keep the objects of rendered YAML in their desired state.
//!
//! A bundle writes and deletes through the code of `apply` nodes. For each of its kinds it derives
//! the settings that an `apply` node of that kind would have, which are called a *view*.

mod containers;
mod install;
mod inventory;
mod manifest;
mod memory;
mod plan;
mod removal;
mod sample;
mod stage;
mod tally;
mod views;
mod yaml;

use std::{borrow::Cow, hash::BuildHasher, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use kube::api::DynamicObject;
use lapstrake::{BoxError, Context, Declaration, Error, ErrorKind, Object, Result};
use manifest::Manifest;
use memory::Memory;
use views::Catalog;
pub(super) use {
    inventory::{ID_LABEL, PART_OF_LABEL},
    sample::Sample,
};

use super::{
    After, NodeBuilder, WorkflowLayer,
    add::parent_values,
    node::Values,
    spec::{NodeSpec, Role},
    work::{Job, Work, WorkOutput},
};

/// The length of the longest text that is parsed without making way for other reconciles.
const MAX_INLINE_BYTES: usize = 64 << 10;

/// A type that the function of a [`bundle`](WorkflowLayer::bundle) node may return: a `String`, a
/// `&'static str`, or a `Result` of either.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the rendered YAML of a bundle",
    note = "return a `String`, a `&'static str`, or a `Result` of either"
)]
pub trait Rendered: sealed::Sealed {}

#[diagnostic::do_not_recommend]
impl<R: sealed::Sealed> Rendered for R {}

mod sealed {
    /// Keeps users from implementing `Rendered`.
    pub trait Sealed {
        fn into_text(self) -> lapstrake::Result<std::borrow::Cow<'static, str>>;
    }
}

impl sealed::Sealed for String {
    fn into_text(self) -> Result<Cow<'static, str>> {
        Ok(self.into())
    }
}

impl sealed::Sealed for &'static str {
    fn into_text(self) -> Result<Cow<'static, str>> {
        Ok(self.into())
    }
}

impl<T: Into<Cow<'static, str>>, E: Into<BoxError>> sealed::Sealed for Result<T, E> {
    fn into_text(self) -> Result<Cow<'static, str>> {
        self.map(Into::into).map_err(Into::into)
    }
}

impl<K: Object> WorkflowLayer<K> {
    /// Adds a node that keeps all the objects in the YAML that `render` returns in their desired
    /// state. The objects can be of any kinds, and the node's value holds them all.
    ///
    /// The node needs a [`sample`](NodeBuilder::sample), from which its RBAC permissions are
    /// derived, and a `FinalizerLayer` above the workflow. It is ready when its objects are
    /// [`settled`](super::ready::settled).
    ///
    /// ```
    /// use lapstrake::prelude::*;
    /// # use lapstrake::k8s_openapi::api::core::v1::Service as App;
    ///
    /// const MONITORING: &str = "
    /// apiVersion: v1
    /// kind: ConfigMap
    /// metadata: {name: APP-dashboard}
    /// ---
    /// apiVersion: monitoring.coreos.com/v1
    /// kind: ServiceMonitor
    /// metadata: {name: 'APP'}
    /// spec: {selector: {matchLabels: {app: 'APP'}}, endpoints: [{port: metrics}]}
    /// ";
    ///
    /// let mut flow = WorkflowLayer::<App>::new();
    /// flow.bundle("monitoring", (), |app, ()| MONITORING.replace("APP", &app.name_any()))
    ///     .sample(MONITORING)
    ///     .if_installed();
    /// ```
    ///
    /// The node marks its objects, checks their owner and **deletes** them by the same rules as an
    /// [`apply`](Self::apply) node. It deletes a CRD or a Namespace only if nothing else would be
    /// deleted with it, and never deletes an object with the annotation
    /// `lapstrake.dev/retain: "true"`.
    ///
    /// The node fails without writing or deleting anything if the text is not valid, has no
    /// objects, or has one twice. The error gives the document and the line.
    #[doc(alias("helm", "kustomize", "manifests", "ApplySet"))]
    pub fn bundle<A: After, R: Rendered>(
        &mut self,
        name: impl Into<String>,
        after: A,
        render: impl Fn(&K, A::Given) -> R + Send + Sync + 'static,
    ) -> NodeBuilder<'_, K, Vec<DynamicObject>> {
        let parents = after.nodes();
        let work = Bundle {
            render: Box::new(move |primary, values| {
                render(primary, parent_values(&after, values)?).into_text()
            }),
            catalog: Catalog::default(),
            hasher: foldhash::quality::RandomState::default(),
        };
        let builder = self.add_node(name.into(), parents, Role::Write, work);
        builder.spec.bundle = Some(Sample::default());
        builder
    }
}

impl<K, V> NodeBuilder<'_, K, V> {
    /// Derives the RBAC permissions of a [`bundle`](WorkflowLayer::bundle) node from `yaml`, which
    /// should have an object of each kind that the node can render. Further calls add to the sample.
    ///
    /// The node gets the permissions of an `apply` node for each kind, and these in addition:
    ///
    /// | The sample has | The operator may |
    /// |---|---|
    /// | A Role or a ClusterRole | `escalate` that kind, and so write any rule |
    /// | A binding | `bind` the role that it names, or any role of that kind if the sample has it |
    /// | A CRD that is not retained | `list` its kind in all namespaces |
    /// | A Namespace that is not retained | `list` **every resource, Secrets included** |
    ///
    /// The plural and the scope of a custom kind are guessed from its name, unless the sample has
    /// its CRD. Use [`of_kind`](Self::of_kind) to state them.
    ///
    /// `Controller::build` fails if `yaml` is not valid, or if the node is not a bundle.
    pub fn sample(self, yaml: impl AsRef<str>) -> Self {
        let added = match &mut self.spec.bundle {
            Some(sample) => sample.add_text(yaml.as_ref()),
            None => Err("`sample` is only for a bundle".into()),
        };
        self.spec.faults.extend(added.err());
        self
    }
}

/// The user's function, wrapped so that it takes the values of all nodes and picks its own inputs.
type RenderFn<K> = dyn Fn(&K, &Values) -> Result<Cow<'static, str>> + Send + Sync;

/// The work of a bundle node.
struct Bundle<K> {
    render: Box<RenderFn<K>>,
    catalog: Catalog,
    /// Hashes rendered texts, so that an unchanged text is not parsed again.
    hasher: foldhash::quality::RandomState,
}

impl<K: Object> Work<K> for Bundle<K> {
    fn apply<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        let install = async move {
            let manifest = self.manifest(job).await?;
            install::install(job, &self.catalog, &manifest).await
        };
        install.inspect(|result| self.learn_from(result)).boxed()
    }

    fn remove<'a>(&'a self, job: Job<'a, K>) -> BoxFuture<'a, Result<WorkOutput>> {
        let remove = removal::remove(job, &self.catalog);
        remove.inspect(|result| self.learn_from(result)).boxed()
    }

    fn declare(&self, node: &NodeSpec<K>, declaration: Declaration) -> Declaration {
        match &node.bundle {
            Some(sample) => sample.declare(node, declaration),
            None => declaration,
        }
    }

    fn applies(&self) -> bool {
        true
    }

    fn suspend(&self, cx: &Context, node: usize) {
        Memory::of_node(cx, node)
            .lock()
            .release_sources(cx, |_| false);
    }
}

impl<K: Object> Bundle<K> {
    /// Renders the node's text, and parses it unless it is the same as in the last reconcile.
    async fn manifest(&self, job: Job<'_, K>) -> Result<Arc<Manifest>> {
        let text = (self.render)(job.primary(), &job.run.values)?;
        let hash = self.hasher.hash_one(&text);
        let memory = Memory::of(job);
        if let Some((known_hash, manifest)) = &memory.lock().parsed
            && *known_hash == hash
        {
            return Ok(manifest.clone());
        }
        let parsed = if text.len() > MAX_INLINE_BYTES {
            tokio::task::spawn_blocking(move || Manifest::parse(&text)).await?
        } else {
            Manifest::parse(&text)
        };
        let manifest = Arc::new(parsed.map_err(refusal)?);
        // A template that has failed quietly looks like one that wants everything deleted.
        if manifest.members.is_empty() {
            let remedy = "to delete all of the bundle's objects, switch it off with `only_if`";
            return Err(refusal("it has no objects").remedy(remedy).into());
        }
        memory.lock().parsed = Some((hash, manifest.clone()));
        Ok(manifest)
    }

    /// Forgets what discovery has said if a request has shown that a kind is no longer served.
    fn learn_from(&self, result: &Result<WorkOutput>) {
        let error = result
            .as_ref()
            .err()
            .and_then(|error| Error::find(&**error));
        if error.is_some_and(|error| error.kind() == ErrorKind::UnknownKind) {
            self.catalog.clear();
        }
    }
}

/// Returns the error for a rendered text that is refused before anything is written.
fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::cannot(ErrorKind::Usage, "use", "the rendered YAML", cause)
}
