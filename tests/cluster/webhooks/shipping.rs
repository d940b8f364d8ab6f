//! The manifests of an operator with webhooks.
