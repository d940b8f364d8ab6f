//! Adapts users' typed functions to the untyped snapshots that caches hold.

use std::sync::Arc;

use crate::{
    cache::{Index, guarded},
    error::{Error, ErrorKind},
    object::{AnyObject, Key, Kind, Snapshot},
};

/// A function that takes an object and returns the keys of the objects that are related to it.
pub(crate) type Mapper = dyn Fn(&Snapshot) -> Vec<Key> + Send + Sync;

/// Wraps a user's function from an object of type `K` to keys as a [`Mapper`].
pub(super) fn mapper<K: AnyObject, I: IntoIterator<Item: Into<Key>>>(
    keys: impl Fn(&K) -> I + Send + Sync + 'static,
) -> Arc<Mapper> {
    Arc::new(move |object| decode_and_collect(object, "mapping", &keys))
}

/// Decodes `object`, calls a user's `function` on it, and collects the results.
///
/// If decoding fails or the function panics, the result is empty, and a warning names the
/// function's `role`.
pub(super) fn decode_and_collect<K: AnyObject, I: IntoIterator<Item: Into<T>>, T>(
    object: &Snapshot,
    role: &str,
    function: &impl Fn(&K) -> I,
) -> Vec<T> {
    let call = || {
        let decoded: K = object.decode()?;
        Ok(function(&decoded).into_iter().map(Into::into).collect())
    };
    guarded(object, role, call).unwrap_or_default()
}

/// Wraps `mapper`, which returns keys of objects of `kind`, so that each key has a namespace
/// exactly when that kind needs one.
///
/// A key with no namespace gets the namespace of the object that was mapped. A key of a
/// cluster-scoped kind loses its namespace.
pub(super) fn with_default_namespace(mapper: Arc<Mapper>, kind: &Kind) -> Arc<Mapper> {
    let kind = kind.clone();
    Arc::new(move |object| {
        let complete = |key: Key| key.completed(&kind, object.key());
        mapper(object).into_iter().map(complete).collect()
    })
}

/// Returns an index that finds each object under the keys to which `mapper` maps it, so that the
/// mapping can be followed in reverse.
pub(super) fn index_by_keys(mapper: &Arc<Mapper>) -> Index {
    let mapper = mapper.clone();
    Index::of(move |object| mapper(object).iter().map(Key::to_string).collect())
}

/// Applies a user's `transform` to `whole`, and returns the JSON of the result.
///
/// The metadata by which the runtime tracks the object is put back, whatever the transform did.
pub(super) fn transformed_json<K: AnyObject>(
    whole: &Snapshot,
    transform: &impl Fn(&mut K),
) -> Result<String, Error> {
    let mut object: K = whole.decode()?;
    let original = object.meta().clone();
    transform(&mut object);
    let meta = object.meta_mut();
    meta.name = original.name;
    meta.namespace = original.namespace;
    meta.uid = original.uid;
    meta.resource_version = original.resource_version;
    meta.deletion_timestamp = original.deletion_timestamp;
    meta.finalizers = original.finalizers;
    serde_json::to_string(&object)
        .map_err(|error| Error::cannot(ErrorKind::Usage, "encode", whole.target(), error))
}
