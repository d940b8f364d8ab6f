//! The forms in which a node can say what objects it wants.

use std::{fmt, marker::PhantomData, sync::Arc};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use lapstrake::{AnyObject, BoxError, Context, Result};

/// What the function of an `apply` or `create_once` node returns, for objects of type `T`. The node's value is a `V`.
///
/// | It returns | `V` |
/// |---|---|
/// | `T`, `Result<T, E>` or [`compute(..)`](compute) | `T` |
/// | `Vec<T>`, `Result<Vec<T>, E>` or [`compute_all(..)`](compute_all) | `Vec<T>` |
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say what objects a node wants",
    note = "return a Kubernetes object, a `Vec` of them, or a `Result` of either; for async code, use `compute`"
)]
pub trait Desired<T, V>: Wished<T, V> {}

#[diagnostic::do_not_recommend]
impl<T, V, D: Wished<T, V>> Desired<T, V> for D {}

/// Keeps the workings of [`Desired`] private.
pub trait Wished<T, V> {
    const IS_SET: bool;

    fn into_wish(self) -> Wish<T>;

    fn gather(objects: Vec<T>) -> Option<V>;
}

type Computation<T> = dyn FnOnce(Context, Vec<Arc<T>>) -> BoxFuture<'static, Result<Vec<T>>> + Send;

/// Desired objects, or the way to them from the live ones.
#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub enum Wish<T> {
    Known(Result<Vec<T>>),
    Computed(Box<Computation<T>>),
}

/// The desired state that [`compute`] or [`compute_all`] makes.
pub struct Computed<T, V>(Box<Computation<T>>, PhantomData<fn() -> V>);

/// A desired object that takes async code, the [`Context`], or the node's live object to work out.
///
/// The write lands only on the live object that `work` saw. If that has changed, `work` is made and run again.
///
/// ```
/// use lapstrake::{k8s_openapi::api::core::v1::ConfigMap, kube::api::ObjectMeta, layers::workflow::compute, prelude::*};
///
/// # type App = lapstrake::k8s_openapi::api::core::v1::Service;
/// # let mut flow = WorkflowLayer::<App>::new();
/// flow.apply("origin", (), |app, ()| {
///     let metadata = ObjectMeta { name: Some(app.name_any()), ..Default::default() };
///     compute(|cx, live: Option<Arc<ConfigMap>>| async move {
///         let fresh = [("first-served-by".into(), cx.state::<String>()?.to_string())].into();
///         let data = live.and_then(|live| live.data.clone()).or(Some(fresh));
///         Ok(ConfigMap { metadata, data, ..Default::default() })
///     })
/// });
/// ```
pub fn compute<T: AnyObject, F>(
    work: impl FnOnce(Context, Option<Arc<T>>) -> F + Send + 'static,
) -> Computed<T, T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    Computed(
        Box::new(|cx, mut live| work(cx, live.pop()).map_ok(|object| vec![object]).boxed()),
        PhantomData,
    )
}

/// As [`compute`], for a set.
pub fn compute_all<T: AnyObject, F>(
    work: impl FnOnce(Context, Vec<Arc<T>>) -> F + Send + 'static,
) -> Computed<T, Vec<T>>
where
    F: Future<Output = Result<Vec<T>>> + Send + 'static,
{
    Computed(Box::new(|cx, live| work(cx, live).boxed()), PhantomData)
}

macro_rules! wished {
    (<$($error:ident)?> $from:ty => $value:ty, $is_set:literal, $wish:expr, $gather:expr) => {
        impl<T: AnyObject, $($error: Into<BoxError>)?> Wished<T, $value> for $from {
            const IS_SET: bool = $is_set;

            fn into_wish(self) -> Wish<T> {
                $wish(self)
            }

            fn gather(objects: Vec<T>) -> Option<$value> {
                $gather(objects)
            }
        }
    };
}

wished!(<> T => T, false, |object| Wish::Known(Ok(vec![object])), only);
wished!(<E> Result<T, E> => T, false, |result: Self| known(result.map(|object| vec![object])), only);
wished!(<> Computed<T, T> => T, false, |computed: Self| Wish::Computed(computed.0), only);
wished!(<> Vec<T> => Vec<T>, true, |objects| Wish::Known(Ok(objects)), Some);
wished!(<E> Result<Vec<T>, E> => Vec<T>, true, known, Some);
wished!(<> Computed<T, Vec<T>> => Vec<T>, true, |computed: Self| Wish::Computed(computed.0), Some);

fn known<T>(objects: Result<Vec<T>, impl Into<BoxError>>) -> Wish<T> {
    Wish::Known(objects.map_err(Into::into))
}

fn only<T>(mut objects: Vec<T>) -> Option<T> {
    objects.pop()
}

impl<T, V> fmt::Debug for Computed<T, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Computed").finish_non_exhaustive()
    }
}
