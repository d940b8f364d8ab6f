//! One pass over made-up objects, with no server.

use std::{fmt, sync::Arc};

use kube::Client;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::oneshot, time::timeout};

use super::{
    DEADLINE, Exchange, Traffic, failed,
    stand_in::{self, StandIn},
};
use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    object::{Key, Kind, Object},
    operator::{Operator, Settings},
    queue::Action,
    stack::{Next, Request, from_fn},
};

/// Runs one pass of a real stack over made-up objects, with no server, and gives its writes.
///
/// ```
/// use lapstrake::{k8s_openapi::api::core::v1::{ConfigMap, Secret}, kube::api::ObjectMeta, prelude::*, testkit::Trial};
///
/// fn operator(client: Client) -> Result<Operator> {
///     let reconcile = async |_, cx: Context| cx.apply_owned(Secret::default()).await.map(|_| Action::Done);
///     let controller = Controller::<ConfigMap>::new("mirror", client).owns::<Secret>();
///     Ok(controller.build(ServiceBuilder::new(), reconcile)?.into_operator())
/// }
///
/// # #[tokio::main] async fn main() -> Result<()> {
/// let settings = ConfigMap { metadata: ObjectMeta { name: Some("a".into()), ..Default::default() }, ..Default::default() };
/// let pass = Trial::new().pass(operator, &settings).await?;
/// assert_eq!(pass.writes(), ["apply secrets a"]);
/// assert_eq!(pass.get::<Secret>("a")?.owner_references().len(), 1);
/// # Ok(()) }
/// ```
///
/// Writes are accepted as they are: nothing is validated or defaulted, and an apply is merged in, removes no field and
/// is never skipped. What depends on those needs a [`Sandbox`](super::Sandbox).
#[derive(Clone, Default)]
#[must_use = "a trial does nothing until `pass` is awaited"]
pub struct Trial {
    objects: Vec<(Kind, Key, Result<Value, String>)>,
    installed: Vec<Kind>,
}

/// How a [`Trial`]'s pass went.
#[non_exhaustive]
pub struct Tried {
    /// What the stack answered.
    pub result: Result<Action>,
    /// The pass's requests other than lists and watches, in order and with their bodies.
    pub requests: Vec<Exchange>,
    namespace: String,
    after: StandIn,
}

impl Trial {
    /// A trial in which nothing exists yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an object that exists. With no namespace it is in `default`, and with no uid it gets one.
    pub fn with<K: Object>(mut self, object: &K) -> Self {
        let (kind, meta) = (Kind::of::<K>(), object.meta());
        let namespace = kind
            .is_namespaced()
            .then(|| meta.namespace.as_deref().unwrap_or("default"));
        let key = Key::new(namespace, meta.name.as_deref().unwrap_or_default());
        self.objects.push((
            kind,
            key,
            serde_json::to_value(object).map_err(|error| error.to_string()),
        ));
        self
    }

    /// Says that an optional or untyped kind is installed. Otherwise it is only if one of the objects has it.
    pub fn installed(mut self, kind: &Kind) -> Self {
        self.installed.push(kind.clone());
        self
    }

    /// Runs the first pass over `primary`, in the first controller of its kind in the operator that `build` makes.
    ///
    /// It is terminating if it has a `deletionTimestamp` and a finalizer. A failure of the pass is in [`Tried::result`].
    pub async fn pass<K: Object>(
        self,
        build: impl FnOnce(Client) -> Result<Operator>,
        primary: &K,
    ) -> Result<Tried, Error> {
        let Self { objects, installed } = self.with(primary);
        let (mut stand_in, mut primary) = (StandIn::default(), Key::from(""));
        stand_in.kinds = installed;
        for (kind, key, object) in objects {
            let object = object.map_err(failed(format!("encode {kind} {key}")))?;
            stand_in.insert(&kind, key.clone(), object);
            if key.name().is_empty() || stand_in.get(&kind, key.clone()).is_none() {
                let cause = "it has no name, or has a deletion mark and no finalizer";
                return Err(Error::cannot(
                    ErrorKind::Testkit,
                    "make up",
                    format!("{kind} {key}"),
                    cause,
                ));
            }
            primary = key;
        }
        let (stand_in, traffic) = (Arc::new(Mutex::new(stand_in)), Traffic::default());
        let mut operator = build(traffic.wrap(stand_in::client(stand_in.clone())))
            .map_err(failed("build the operator"))?;

        let (sender, receiver) = oneshot::channel();
        let (sender, chosen) = (Arc::new(Mutex::new(Some(sender))), primary.clone());
        let once = from_fn(move |req: Request<K>, next: Next<K>| {
            let sender = sender.lock().take_if(|_| *req.snapshot().key() == chosen);
            async move {
                if let Some(sender) = sender {
                    _ = sender.send(crate::stack::catch_panic(async { next.run(req).await }).await);
                }
                Result::<_>::Ok(Action::Skipped)
            }
        });
        let pipeline = operator
            .pipelines
            .iter()
            .find_map(|pipeline| pipeline.below(&once));
        let refuse = |cause: &str| {
            Error::cannot(
                ErrorKind::Testkit,
                "try a pass over",
                format!("{} {primary}", Kind::of::<K>()),
                cause,
            )
        };
        operator.pipelines =
            vec![pipeline.ok_or_else(|| refuse("the operator has no controller of that type"))?];
        let result = tokio::select! {
            ended = operator.settings(Settings::default()).run_until(std::future::pending()) => {
                return Err(refuse(&ended.err().map(|error| error_chain(&error)).unwrap_or_default()));
            }
            result = timeout(DEADLINE, receiver) => result.ok().and_then(Result::ok),
        };
        let result = result.ok_or_else(|| {
            refuse("no pass ended; is it in the controller's namespaces and selector?")
        })?;

        let mut requests = traffic.requests();
        // Events are published beside the pass, and so may or may not have gone out.
        requests.retain(|request| {
            !matches!(request.verb, "list" | "watch")
                && !matches!(&*request.resource, "" | "events")
        });
        let after = stand_in.lock().clone();
        Ok(Tried {
            result,
            requests,
            namespace: primary.namespace().unwrap_or("default").into(),
            after,
        })
    }
}

impl Tried {
    /// Its writes, as in `apply configmaps settings` or `patch sites/status blog`.
    pub fn writes(&self) -> Vec<String> {
        let writes = self.requests.iter().filter(|request| request.is_write());
        writes
            .map(|write| {
                Exchange {
                    code: None,
                    ..write.clone()
                }
                .to_string()
            })
            .collect()
    }

    /// An object as the pass left it. A bare name is looked for in the primary's namespace.
    pub fn get<K: Object>(&self, key: impl Into<Key>) -> Result<K, Error> {
        let (kind, key) = (Kind::of::<K>(), key.into());
        let key = Key::new(
            kind.is_namespaced()
                .then(|| key.namespace().unwrap_or(&self.namespace)),
            key.name(),
        );
        let object = self.after.get(&kind, key.clone());
        let object = object.ok_or_else(|| {
            Error::cannot(
                ErrorKind::Gone,
                "get",
                format!("{kind} {key}"),
                "it does not exist",
            )
        })?;
        K::deserialize(object).map_err(failed(format!("decode {kind} {key}")))
    }
}

/// Like the next, it shows no contents, which may be a Secret's.
impl fmt::Debug for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.objects.iter().map(|(kind, key, _)| (kind, key)))
            .finish()
    }
}

impl fmt::Debug for Tried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tried")
            .field("result", &self.result)
            .field("requests", &self.requests)
            .finish_non_exhaustive()
    }
}
