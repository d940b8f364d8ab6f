//! The types that the function of an `apply` or `create_once` node may return.

use std::{fmt, marker::PhantomData, sync::Arc};

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use lapstrake::{AnyObject, BoxError, Context, Result};

/// A type that the function of an `apply` or `create_once` node may return.
///
/// `T` is the type of the node's objects, and `V` is the type of the node's value.
///
/// | The function returns | `V` |
/// |---|---|
/// | `T`, `Result<T, E>` or [`compute(..)`](compute) | `T` |
/// | `Vec<T>`, `Result<Vec<T>, E>` or [`compute_all(..)`](compute_all) | `Vec<T>` |
/// | `Option<T>` or `Result<Option<T>, E>` | `Option<T>` |
///
/// A node that returns `None` **deletes** the object that it wrote before. It is still ready, so the
/// nodes after it go on.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say what objects a node wants",
    note = "return a Kubernetes object, an `Option` or `Vec` of them, or a `Result` of those; \
            for async code, use `compute`"
)]
pub trait Desired<T, V>: Wished<T, V> {}

#[diagnostic::do_not_recommend]
impl<T, V, D: Wished<T, V>> Desired<T, V> for D {}

/// The methods behind [`Desired`]. This trait is not exported, so users cannot implement `Desired`.
pub trait Wished<T, V> {
    /// Whether the node manages a `Vec` of objects rather than exactly one.
    const IS_SET: bool;

    /// Converts what the user's function returned to the one form that nodes work with.
    fn into_state(self) -> DesiredState<T>;

    /// Turns the node's objects into the node's value. Returns `None` if the value is a single
    /// object and `objects` is empty.
    fn to_value(objects: Vec<T>) -> Option<V>;
}

/// An async function from a node's live objects to its desired objects.
type Computation<T> = dyn FnOnce(Context, Vec<Arc<T>>) -> BoxFuture<'static, Result<Vec<T>>> + Send;

/// The objects that a node wants. A single object is held as a `Vec` with one element.
#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub enum DesiredState<T> {
    /// The user's function returned the objects, or an error.
    Known(Result<Vec<T>>),
    /// The objects have yet to be computed from the node's live objects.
    Computed(Box<Computation<T>>),
}

/// A node's desired objects that have yet to be computed. [`compute`] and [`compute_all`] return
/// this type.
pub struct Computed<T, V>(Box<Computation<T>>, PhantomData<fn() -> V>);

/// Describes a desired object that needs async code, the [`Context`] or the node's live object.
///
/// `work` receives the live object, or `None` if there is none yet. The write carries that object's
/// resourceVersion as a precondition, so it never overwrites a change that `work` has not seen. If
/// the object has changed, the node's function is called again and its new `work` runs. After five
/// attempts, the node fails with [`ErrorKind::Conflict`](lapstrake::ErrorKind::Conflict).
///
/// ```
/// use lapstrake::{
///     k8s_openapi::api::core::v1::ConfigMap, kube::api::ObjectMeta, layers::workflow::compute,
///     prelude::*,
/// };
///
/// # type App = lapstrake::k8s_openapi::api::core::v1::Service;
/// # let mut flow = WorkflowLayer::<App>::new();
/// flow.apply("origin", (), |app, ()| {
///     let metadata = ObjectMeta {
///         name: Some(app.name_any()),
///         ..Default::default()
///     };
///     compute(|cx, live: Option<Arc<ConfigMap>>| async move {
///         let fresh = [("first-served-by".into(), cx.state::<String>()?.to_string())].into();
///         let data = live.and_then(|live| live.data.clone()).or(Some(fresh));
///         Ok(ConfigMap {
///             metadata,
///             data,
///             ..Default::default()
///         })
///     })
/// });
/// ```
pub fn compute<T: AnyObject, F>(
    work: impl FnOnce(Context, Option<Arc<T>>) -> F + Send + 'static,
) -> Computed<T, T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let computation: Box<Computation<T>> =
        Box::new(|cx, mut live| work(cx, live.pop()).map_ok(|object| vec![object]).boxed());
    Computed(computation, PhantomData)
}

/// Describes a set of desired objects that needs async code, the [`Context`] or the node's live
/// objects.
///
/// `work` receives all of the node's live objects. Each write to one of them has a resourceVersion
/// precondition, and a conflict repeats the computation, as [`compute`] describes.
pub fn compute_all<T: AnyObject, F>(
    work: impl FnOnce(Context, Vec<Arc<T>>) -> F + Send + 'static,
) -> Computed<T, Vec<T>>
where
    F: Future<Output = Result<Vec<T>>> + Send + 'static,
{
    Computed(Box::new(|cx, live| work(cx, live).boxed()), PhantomData)
}

impl<T: AnyObject> Wished<T, T> for T {
    const IS_SET: bool = false;

    fn into_state(self) -> DesiredState<T> {
        DesiredState::Known(Ok(vec![self]))
    }

    fn to_value(mut objects: Vec<T>) -> Option<T> {
        objects.pop()
    }
}

impl<T: AnyObject, E: Into<BoxError>> Wished<T, T> for Result<T, E> {
    const IS_SET: bool = false;

    fn into_state(self) -> DesiredState<T> {
        DesiredState::Known(self.map(|object| vec![object]).map_err(Into::into))
    }

    fn to_value(mut objects: Vec<T>) -> Option<T> {
        objects.pop()
    }
}

impl<T: AnyObject> Wished<T, T> for Computed<T, T> {
    const IS_SET: bool = false;

    fn into_state(self) -> DesiredState<T> {
        DesiredState::Computed(self.0)
    }

    fn to_value(mut objects: Vec<T>) -> Option<T> {
        objects.pop()
    }
}

impl<T: AnyObject> Wished<T, Option<T>> for Option<T> {
    const IS_SET: bool = false;

    fn into_state(self) -> DesiredState<T> {
        DesiredState::Known(Ok(Vec::from_iter(self)))
    }

    fn to_value(mut objects: Vec<T>) -> Option<Option<T>> {
        Some(objects.pop())
    }
}

impl<T: AnyObject, E: Into<BoxError>> Wished<T, Option<T>> for Result<Option<T>, E> {
    const IS_SET: bool = false;

    fn into_state(self) -> DesiredState<T> {
        DesiredState::Known(self.map(Vec::from_iter).map_err(Into::into))
    }

    fn to_value(mut objects: Vec<T>) -> Option<Option<T>> {
        Some(objects.pop())
    }
}

impl<T: AnyObject> Wished<T, Vec<T>> for Vec<T> {
    const IS_SET: bool = true;

    fn into_state(self) -> DesiredState<T> {
        DesiredState::Known(Ok(self))
    }

    fn to_value(objects: Vec<T>) -> Option<Vec<T>> {
        Some(objects)
    }
}

impl<T: AnyObject, E: Into<BoxError>> Wished<T, Vec<T>> for Result<Vec<T>, E> {
    const IS_SET: bool = true;

    fn into_state(self) -> DesiredState<T> {
        DesiredState::Known(self.map_err(Into::into))
    }

    fn to_value(objects: Vec<T>) -> Option<Vec<T>> {
        Some(objects)
    }
}

impl<T: AnyObject> Wished<T, Vec<T>> for Computed<T, Vec<T>> {
    const IS_SET: bool = true;

    fn into_state(self) -> DesiredState<T> {
        DesiredState::Computed(self.0)
    }

    fn to_value(objects: Vec<T>) -> Option<Vec<T>> {
        Some(objects)
    }
}

impl<T, V> fmt::Debug for Computed<T, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Computed").finish_non_exhaustive()
    }
}
