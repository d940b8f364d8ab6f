//! Runs one reconcile over objects that a test makes up, without an API server.

use std::{fmt, sync::Arc};

use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::oneshot, time::timeout};

use super::{
    DEADLINE, Exchange, Traffic, failed, resolve_key,
    stand_in::{self, StandIn},
};
use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    object::{Key, Kind, Object},
    operator::{Operator, Settings},
    queue::Action,
    source::MANAGED_BY,
    stack::{Next, Request, catch_panic, from_fn},
};

/// Runs one reconcile through an operator's real stack, over objects that the test makes up, and
/// reports the writes. No API server is needed.
///
/// ```
/// use lapstrake::{
///     k8s_openapi::api::core::v1::{ConfigMap, Secret},
///     prelude::*,
///     testkit::Trial,
/// };
///
/// async fn reconcile(_: Arc<ConfigMap>, cx: Context) -> Result<Action> {
///     cx.apply_owned(Secret::default()).await?;
///     Ok(Action::Done)
/// }
///
/// fn operator(client: Client) -> Result<Operator> {
///     let controller = Controller::<ConfigMap>::new("mirror", client).owns::<Secret>();
///     let pipeline = controller.build(ServiceBuilder::new(), reconcile)?;
///     Ok(pipeline.into_operator())
/// }
///
/// # #[tokio::main] async fn main() -> Result<()> {
/// let mut settings = ConfigMap::default();
/// settings.metadata.name = Some("a".into());
///
/// let tried = Trial::new().pass(operator, &settings).await?;
/// assert_eq!(tried.writes(), ["apply secrets a"]);
/// assert_eq!(tried.get::<Secret>("a")?.owner_references().len(), 1);
/// # Ok(()) }
/// ```
///
/// A trial accepts writes as they are, without validating them or filling in defaults. A
/// server-side apply is merged into the object, never removes a field, and is never skipped. A test
/// that depends on any of these needs a [`Sandbox`](super::Sandbox).
#[doc(alias = "fake", alias = "mock")]
#[derive(Clone, Default)]
#[must_use = "a trial does nothing until `pass` is awaited"]
pub struct Trial {
    objects: Vec<InitialObject>,
    /// The kinds that count as installed although no object has them.
    installed: Vec<Kind>,
}

/// An object that exists when a trial's reconcile starts.
#[derive(Clone)]
struct InitialObject {
    kind: Kind,
    key: Key,
    /// The object as JSON, or the reason why it could not be serialised. [`Trial::with`] cannot
    /// return an error, so [`Trial::pass`] reports it.
    json: Result<Value, String>,
}

/// The outcome of the reconcile that a [`Trial`] ran.
#[non_exhaustive]
pub struct Tried {
    /// The action or the error that the controller's stack returned.
    pub result: Result<Action>,
    /// The requests that the reconcile sent, in order and with their bodies. Lists, watches,
    /// discovery requests and requests for Events are left out.
    pub requests: Vec<Exchange>,
    /// The namespace in which [`Tried::get`] looks for a name that has no namespace.
    namespace: String,
    /// The objects as the reconcile left them.
    after: StandIn,
}

impl Trial {
    /// Creates a trial in which no object exists yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an object that exists when the reconcile starts. An object without a namespace is put
    /// in `default`, and an object without a uid is given a uid.
    ///
    /// An object that has the [`MANAGED_BY`] label and no `managedFields` counts as written by the
    /// field manager in that label. To make up a copy, give it the `managedFields` of someone else.
    pub fn with<K: Object>(mut self, object: &K) -> Self {
        self.objects.push(InitialObject::new(object));
        self
    }

    /// Makes `kind` count as installed in the cluster, for an operator that has a bundle or an
    /// optional or untyped source. Without this call, a kind counts as installed only if one of the
    /// trial's objects has that kind.
    pub fn installed(mut self, kind: &Kind) -> Self {
        self.installed.push(kind.clone());
        self
    }

    /// Builds an operator with `build`, and runs the first reconcile of `primary` in the first of
    /// the operator's controllers whose primaries have the type `K`.
    ///
    /// To test a deletion, give `primary` a `deletionTimestamp` and a finalizer.
    ///
    /// # Errors
    ///
    /// A failure of the reconcile itself is not an error here, and is in [`Tried::result`]. This
    /// method fails with [`ErrorKind::Testkit`] if:
    ///
    /// - an object cannot be serialised, has no name, or has a `deletionTimestamp` but no
    ///   finalizer;
    /// - `build` fails, or the operator has no controller for `K` or cannot start;
    /// - no reconcile of `primary` ends within 60 seconds, as happens when `primary` is outside the
    ///   controller's namespaces or selector.
    pub async fn pass<K: Object>(
        self,
        build: impl FnOnce(Client) -> Result<Operator>,
        primary: &K,
    ) -> Result<Tried, Error> {
        let primary = InitialObject::new(primary);
        let primary_key = primary.key.clone();
        let mut stand_in = StandIn::new(self.installed);
        for object in self.objects {
            object.insert_into(&mut stand_in)?;
        }
        primary.insert_into(&mut stand_in)?;

        let stand_in = Arc::new(Mutex::new(stand_in));
        let traffic = Traffic::default();
        let client = traffic.wrap(stand_in::client(stand_in.clone()));
        let operator = build(client).map_err(failed("build the operator"))?;
        let result = reconcile_once::<K>(operator, &primary_key).await?;

        let mut requests = traffic.requests();
        requests.retain(is_reported);
        let after = stand_in.lock().clone();
        Ok(Tried {
            result,
            requests,
            namespace: primary_key.namespace().unwrap_or("default").into(),
            after,
        })
    }
}

impl InitialObject {
    fn new<K: Object>(object: &K) -> Self {
        let kind = Kind::of::<K>();
        let namespace = object.meta().namespace.as_deref().unwrap_or("default");
        let name = object.meta().name.as_deref().unwrap_or_default();
        Self {
            key: Key::new(kind.is_namespaced().then_some(namespace), name),
            kind,
            json: serde_json::to_value(object).map_err(|error| error.to_string()),
        }
    }

    /// Stores the object in `stand_in`. Fails if the object could not exist in a real cluster.
    fn insert_into(self, stand_in: &mut StandIn) -> Result<(), Error> {
        let Self { kind, key, json } = self;
        let mut json = json.map_err(failed(format!("encode {kind} {key}")))?;
        credit_manager(&mut json, &kind);
        stand_in.insert(&kind, key.clone(), json);
        // The stand-in at once removes an object that has a deletionTimestamp and no finalizer.
        let was_removed = stand_in.get(&kind, key.clone()).is_none();
        if key.name().is_empty() || was_removed {
            return Err(Error::cannot(
                ErrorKind::Testkit,
                "make up",
                format!("{kind} {key}"),
                "it has no name, or has a deletion mark and no finalizer",
            ));
        }
        Ok(())
    }
}

/// Gives `object` a `managedFields` entry for the manager in its [`MANAGED_BY`] label, unless it has
/// entries already. A workflow takes an object that lacks such an entry for a copy.
fn credit_manager(object: &mut Value, kind: &Kind) {
    let metadata = &object["metadata"];
    let Some(manager) = metadata["labels"][MANAGED_BY].as_str() else {
        return;
    };
    if !metadata["managedFields"].is_null() {
        return;
    }
    let entry = json!({
        "manager": manager,
        "operation": "Apply",
        "apiVersion": kind.api_version(),
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:metadata": {"f:labels": {format!("f:{MANAGED_BY}"): {}}}},
    });
    json_patch::merge(object, &json!({"metadata": {"managedFields": [entry]}}));
}

/// Runs `operator` until its first controller for `K` has reconciled `primary` once, and returns
/// the result of that reconcile. The operator's other controllers do not run.
async fn reconcile_once<K: Object>(
    mut operator: Operator,
    primary: &Key,
) -> Result<Result<Action>, Error> {
    let cannot_reconcile = |cause: &str| {
        let object = format!("{} {primary}", Kind::of::<K>());
        Error::cannot(ErrorKind::Testkit, "try a pass over", object, cause)
    };

    // This layer goes on top of the controller's stack. It lets through only the first reconcile
    // of the primary, which takes the sender, and it skips every other reconcile.
    let (sender, receiver) = oneshot::channel();
    let sender = Arc::new(Mutex::new(Some(sender)));
    let primary_key = primary.clone();
    let only_once = from_fn(move |req: Request<K>, next: Next<K>| {
        let is_primary = *req.snapshot().key() == primary_key;
        let sender = if is_primary {
            sender.lock().take()
        } else {
            None
        };
        async move {
            if let Some(sender) = sender {
                let result = catch_panic(async { next.run(req).await }).await;
                _ = sender.send(result);
            }
            Result::<_>::Ok(Action::Skipped)
        }
    });
    let pipeline = operator
        .pipelines
        .iter()
        .find_map(|pipeline| pipeline.with_outer_layer(&only_once))
        .ok_or_else(|| cannot_reconcile("the operator has no controller of that type"))?;
    operator.pipelines = vec![pipeline];
    operator.tasks.clear();

    tokio::select! {
        ended = operator.settings(Settings::default()).run_until(std::future::pending()) => {
            let cause = ended.err().map(|error| error_chain(&error)).unwrap_or_default();
            Err(cannot_reconcile(&cause))
        }
        received = timeout(DEADLINE, receiver) => match received {
            Ok(Ok(result)) => Ok(result),
            _ => Err(cannot_reconcile(
                "no pass ended; is it in the controller's namespaces and selector?",
            )),
        },
    }
}

/// Returns `true` if `request` belongs in [`Tried::requests`].
///
/// Lists, watches and discovery requests are how the operator fills its caches. Events are
/// published in the background, so they may or may not have been sent when the reconcile ends.
fn is_reported(request: &Exchange) -> bool {
    let is_list_or_watch = matches!(request.verb, "list" | "watch");
    let is_discovery = request.resource.is_empty();
    !is_list_or_watch && !is_discovery && request.resource != "events"
}

impl Tried {
    /// Returns the verb, the resource and the name of each write that the reconcile sent, in order.
    /// Examples are `apply configmaps settings` and `patch sites/status blog`.
    pub fn writes(&self) -> Vec<String> {
        let describe = |write: &Exchange| {
            let without_code = Exchange {
                code: None,
                ..write.clone()
            };
            without_code.to_string()
        };
        let writes = self.requests.iter().filter(|request| request.is_write());
        writes.map(describe).collect()
    }

    /// Returns an object as the reconcile left it. A name without a namespace is looked up in the
    /// primary's namespace, or in `default` if the primary is cluster-scoped.
    ///
    /// # Errors
    ///
    /// Fails with [`ErrorKind::Gone`] if the object does not exist, and with [`ErrorKind::Testkit`]
    /// if it cannot be decoded as a `K`.
    pub fn get<K: Object>(&self, key: impl Into<Key>) -> Result<K, Error> {
        let kind = Kind::of::<K>();
        let key = resolve_key(&kind, &key.into(), &self.namespace);
        let Some(object) = self.after.get(&kind, key.clone()) else {
            let object = format!("{kind} {key}");
            let cause = "it does not exist";
            return Err(Error::cannot(ErrorKind::Gone, "get", object, cause));
        };
        K::deserialize(object).map_err(failed(format!("decode {kind} {key}")))
    }
}

/// Shows only the kind and the key of each object, because an object may be a Secret.
impl fmt::Debug for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let objects = self
            .objects
            .iter()
            .map(|object| (&object.kind, &object.key));
        f.debug_list().entries(objects).finish()
    }
}

/// Shows neither the bodies of the requests nor the stored objects, because they may be Secrets.
impl fmt::Debug for Tried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tried")
            .field("result", &self.result)
            .field("requests", &self.requests)
            .finish_non_exhaustive()
    }
}
