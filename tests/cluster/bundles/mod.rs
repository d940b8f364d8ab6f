//! Bundles of rendered manifests.
